"""Makes the claims that pods' annotations stand for. Kubernetes deletes each with its pod."""

import contextlib
from typing import NamedTuple

from controller.admission.translation import own_claims
from controller.admission.translation.context import Json
from controller.cache import Cache
from controller.reconcilers.allocation.fencing import is_half_written
from controller.reconcilers.writes import Writes
from gpu_core import names
from gpu_core.api import containers
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.client.errors import ConflictError, NotFoundError, RefusedError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60


class _Try(NamedTuple):
    """The last request to make a claim which the watch has not brought yet."""

    again_at: float
    pause_seconds: float
    refusal: str


def _missing(pod: Pod, cache: Cache) -> list[Json]:
    return [
        own_claims.claim_for(pod, entry.name, name, ask)
        for entry in pod.spec.resource_claims[: containers.MAX_USERS]
        if (name := entry.resource_claim_name)
        and not cache.watches.claims.get(f"{pod.metadata.namespace}/{name}")
        and (ask := own_claims.ask_in(name))
    ]


class OwnClaims:
    """A claim is made with its finalizer, which saves a write if it is allocated at once.

    A new leader has to change each claim that has the finalizer and no allocation, so the claim of
    a pod that waits gives it up.
    """

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes
        self._tries: dict[str, _Try] = {}
        cache.watches.pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            self._tries.pop(old.key, None)

    def seconds_to_next_try(self, pod: Pod) -> float | None:
        last = self._tries.get(pod.key)
        return max(0, last.again_at - self._cache.clock.now()) if last else None

    async def provide(self, pod: Pod) -> bool:
        """Returns whether the pod has all such claims. Raises InputError."""
        last = self._tries.pop(pod.key, None)
        if pod.metadata.deletion_timestamp or not (missing := _missing(pod, self._cache)):
            return True
        if last is None or last.again_at <= self._cache.clock.now():
            pause = 2 * last.pause_seconds if last else _FIRST_PAUSE_SECONDS
            pause, refusal = min(pause, _LONGEST_PAUSE_SECONDS), await self._create(pod, missing)
            last = _Try(self._cache.clock.now() + pause, pause, refusal)
        if self._cache.watches.pods.get(pod.key):
            self._tries[pod.key] = last
        if last.refusal:
            text = f"its ResourceClaim cannot be made: {last.refusal}"
            raise ReasonError(Reason.MISSING_CLAIM, text)
        return False

    async def _create(self, pod: Pod, claims: list[Json]) -> str:
        """Returns the API server's refusal, if any."""
        for claim in claims:
            claim["metadata"]["finalizers"] = [] if pod.other_gates else [names.CLAIM_FINALIZER]
            try:
                await self._writes.create_claim(claim)
            except ConflictError as error:
                if "already exists" not in str(error):
                    raise  # as when two claims are charged to one ResourceQuota at once
            except RefusedError as error:
                return str(error)
        return ""

    async def drop_finalizers(self, pod: Pod) -> None:
        """For a pod that has to wait. An allocation that comes meanwhile makes this write fail."""
        for claim in filter(None, self._cache.watches.claims_of(pod)):
            if is_half_written(claim) and self._is_own_and_idle(claim):
                with contextlib.suppress(ConflictError, NotFoundError):
                    await self._writes.drop_finalizer(claim)

    def _is_own_and_idle(self, claim: Claim) -> bool:
        is_own = own_claims.ask_in(claim.metadata.name) is not None
        return is_own and not self._cache.ledger.is_being_written(claim)
