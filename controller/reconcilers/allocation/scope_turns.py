"""With kube-scheduler allocating, namespaces take turns to start shares that others may not join.

A claim keeps off the GPUs that a node says are another namespace's. A node says so only once a share
is prepared, so until then no other namespace's pod may be let through.
"""

import contextlib

import anyio

from controller.cache import Cache
from controller.scheduler.events import PodDue
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.wakeup import Wakeup
from gpu_core.scheduler_mode import scopes

_LONGEST_TURN_SECONDS = 10.0
_POLL_SECONDS = 0.2


class ScopeTurns:
    """Lets such pods through for one namespace at a time."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._namespace: str | None = None
        """Whose turn it is."""
        self._passed: dict[str, float] = {}
        """Its pods that were let through, oldest first, and until when each is waited for."""
        self._waiting: dict[str, set[str]] = {}
        """The pods of each namespace that waits, in the order of their turns."""
        self._woken = Wakeup()

    def may_pass(self, pod: Pod) -> bool:
        """If it may not, the pod is reconciled again in its turn, or when its other gates go."""
        claims, namespace = self._cache.watches.claims_of(pod), pod.metadata.namespace
        if pod.key in self._passed or not any(map(scopes.closes_a_gpu, filter(None, claims))):
            return True
        if pod.other_gates:
            return False
        if self._waiting or self._namespace not in (None, namespace):
            self._waiting.setdefault(namespace, set()).add(pod.key)
            self._woken.set()
            return False
        self._pass(namespace, {pod.key})
        return True

    def _pass(self, namespace: str, keys: set[str]) -> None:
        now = self._cache.clock.now()
        while self._passed and self._passed[oldest := next(iter(self._passed))] < now:
            del self._passed[oldest]
        self._namespace = namespace
        self._passed |= dict.fromkeys(keys, now + _LONGEST_TURN_SECONDS)

    async def _in_use_on(self, node: str) -> set[str]:
        """The devices that the node says are in use."""
        fields = f"spec.nodeName={node},spec.driver={names.DRIVER}"
        slices, _ = await self._client.list(resources.WHOLE_SLICES, fields=fields)
        devices = (device for item in slices for device in item.spec.get("devices") or ())
        return {d["name"] for d in devices if scopes.HOLDER in (d.get("attributes") or ())}

    async def _is_published(self, claim: Claim) -> bool:
        results = [result for result in claim.results_of(names.DRIVER) if result.share_id]
        return not results or {r.device for r in results} <= await self._in_use_on(results[0].pool)

    async def _is_settled(self, key: str) -> bool:
        watches = self._cache.watches
        if (pod := watches.pods.get(key)) is None or pod.finished:
            return True
        claims = [claim for claim in watches.claims_of(pod) if claim]
        if not all(claim.status.allocation for claim in claims):
            return scheduler_status.failure(pod) is not None
        with contextlib.suppress(KubeError):
            return all([await self._is_published(claim) for claim in claims])
        return False

    async def run(self) -> None:
        while True:
            await self._woken.wait()
            for key, deadline in list(self._passed.items()):
                while self._cache.clock.now() < deadline and not await self._is_settled(key):
                    await anyio.sleep(_POLL_SECONDS)
            namespace = next(iter(self._waiting))
            keys, self._passed = self._waiting.pop(namespace), {}
            self._pass(namespace, keys)
            for key in keys:
                self._cache.events.publish(PodDue(key))
            if not self._waiting:
                self._woken.clear()
