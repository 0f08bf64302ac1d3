"""Voids any allocation that an earlier leader has sent, or is about to, and we have not seen.

Such a write follows the finalizer and carries the claim's version. So changing each of our claims
that has the finalizer and no allocation makes that write fail. The step that resumes a suspended pod
books a GPU too, and carries the pod's version, so each pod that waits for that is changed as well.
"""

import contextlib

import anyio
import structlog

from controller.cache import Cache
from controller.reconcilers.writes import Writes
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.client.errors import ConflictError, RefusedError
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.runtime.steps import Steps, batches

log = structlog.get_logger()

_WORKERS = 8
# Tenants can set the finalizer themselves, so the term does not wait for all such claims for ever.
_PATIENCE_SECONDS = 10


def is_half_written(claim: Claim) -> bool:
    return names.CLAIM_FINALIZER in claim.metadata.finalizers and not claim.status.allocation


class Fencing:
    """Makes an earlier leader's allocations fail, and its resumings, as a term begins."""

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes
        self._keys, self._pod_keys = WorkQueue(), WorkQueue()
        self._left, self._pods_left = set[str](), set[str]()

    def find(self) -> Steps[None]:
        """Queues all that has to be fenced. It must come before `wait`."""
        cache = self._cache
        for claims in batches(cache.watches.claims.items.values()):
            self._left.update(claim.key for claim in claims if is_half_written(claim))
            yield
        for pods in batches(cache.watches.pods.items.values()):
            self._pods_left.update(pod.key for pod in pods if cache.pods.asks_to_resume(pod))
            yield
        for key in self._left:
            self._keys.add(key)
        for key in self._pods_left:
            self._pod_keys.add(key)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._pod_keys.run, self._reconcile_pod, _WORKERS)
            await self._keys.run(self._reconcile, _WORKERS)

    async def wait(self) -> None:
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while self._left or self._pods_left:
                await anyio.sleep(0.01)
        if left := len(self._left) + len(self._pods_left):
            log.warning("serving before all claims and pods are fenced", left=left)

    async def _reconcile_pod(self, key: str) -> None:
        pod = self._cache.watches.pods.get(key)
        if pod and (found := suspension.read(pod)) and found.is_waiting:
            await self._writes.set_suspension(pod, found)  # the condition's time is new
        self._pods_left.discard(key)

    async def _reconcile(self, key: str) -> None:
        claim = self._cache.watches.claims.get(key)
        if claim and is_half_written(claim) and await self._needs_fence(claim):
            try:
                await self._writes.drop_finalizer(claim)
            except ConflictError:
                raise
            except RefusedError as error:
                log.warning("a claim cannot be fenced", key=key, error=str(error))
        self._left.discard(key)

    async def _needs_fence(self, claim: Claim) -> bool:
        # A claim that cannot be resolved was never allocated.
        with contextlib.suppress(InputError):
            is_ours = await self._cache.resolver.is_ours(claim)
            return is_ours and not self._cache.ledger.is_being_written(claim)
        return False
