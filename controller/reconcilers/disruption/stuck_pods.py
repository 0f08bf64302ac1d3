"""Bound pods that cannot start or work, or run without their limits: nothing stays stuck for good."""

import bisect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from controller.cache import Cache
from controller.reconcilers.disruption.disruptor import RETRY_SECONDS, Disruptor
from controller.reconcilers.disruption.rounds import Rounds
from controller.reconcilers.writes import Writes
from controller.scheduler.decisions import Eviction, EvictionReason
from gpu_core import names
from gpu_core.api import healing
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.healing import Trouble
from gpu_core.api.inventory import GpuNode
from gpu_core.api.reasons import SEPARATOR, Reason
from gpu_core.client.errors import DisruptionBudgetError
from gpu_core.k8s.pod import Pod

_REMINDER_SECONDS = (5, 10, 20, 40)  # after the binding


@dataclass(frozen=True)
class Departure:
    """What becomes of a running pod that is in trouble: when it is evicted, or why it stays."""

    trouble: Trouble
    outcome: str
    """What the pod is told of it."""
    at: float | None = None
    """When it is evicted, in seconds since the epoch. None if it stays."""


def _why_it_stays(pod: Pod) -> str | None:
    if not pod.would_be_recreated:
        return "nothing would recreate it, so delete it and create it again"
    return (
        "it is system-critical, so it is not evicted; delete it" if pod.is_system_critical else None
    )


def _departure(
    pod: Pod, trouble: Trouble, after_seconds: float | None, believed_since: float | None
) -> Departure:
    since = trouble.since.timestamp()
    if after_seconds is None:
        return Departure(trouble, "it is not evicted, as health.evictAfterSeconds is null")
    # A pod in others' memory harms them by staying. The rest only suffer themselves.
    if trouble.reason != healing.MEMORY_OVERRUN and (why_it_stays := _why_it_stays(pod)):
        return Departure(trouble, why_it_stays)
    if trouble.reason == healing.GPU_DEAD:
        if believed_since is None:
            outcome = "it is not evicted, as so many GPUs seem dead that the driver may be wrong"
            return Departure(trouble, outcome)
        # A false alarm ends node by node, and the last ones need their time too.
        since = max(since, believed_since)
    at = since + after_seconds
    moment = f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return Departure(trouble, f"unless that ends, it is evicted at {moment}", at)


def first_departure(
    pod: Pod, troubles: Iterable[Trouble], after_seconds: float | None, believed_since: float | None
) -> Departure | None:
    """The soonest. `believed_since` is when dead GPUs came to be believed, or None if they are not."""
    found = [_departure(pod, trouble, after_seconds, believed_since) for trouble in troubles]
    return min(found, key=lambda departure: departure.at or math.inf, default=None)


class StuckPods:
    """Evicts stuck pods, so that their owners make new ones. A bare pod goes only if it harms others."""

    def __init__(
        self,
        cache: Cache,
        writes: Writes,
        disruptor: Disruptor,
        evict_after_seconds: float,
        heal_after_seconds: float | None,
    ) -> None:
        self._cache = cache
        self._watches = cache.watches
        self._writes = writes
        self._disruptor = disruptor
        self._rounds = Rounds(cache)
        self._evict_after_seconds = evict_after_seconds
        self._heal_after_seconds = heal_after_seconds

    async def reconcile(self, pod: Pod) -> float | None:
        gpu_node = self._watches.gpu_nodes.get(pod.spec.node_name)
        claims = filter(None, self._watches.claims_of(pod))
        ours = {c.metadata.uid: found for c in claims if (found := self._cache.ledger.get(c))}
        if not ours or pod.metadata.deletion_timestamp:
            return None
        # A plugin can only accuse pods of its own node that have our claims.
        status = gpu_node.status if gpu_node else None
        if status and status.cgpu and pod.metadata.uid in status.cgpu.unconfined_pods:
            return await self._evict(pod, "it runs without its cGPU quota")
        if status and status.hard_limits and pod.metadata.uid in status.hard_limits.unconfined_pods:
            return await self._evict(pod, "its node cannot give it the hard limit that it requires")
        heal_in = None
        # A node that has no GPU driver says nothing of its GPUs, so the last word stands.
        if gpu_node and gpu_node.status.gpus:
            heal_in = await self._heal(pod, ours.values(), gpu_node)
        current = self._watches.pods.get(pod.key)
        if current is None or current.metadata.deletion_timestamp:
            return None
        look_in = await self._see_to_start(current, ours, gpu_node)
        return min((delay for delay in (heal_in, look_in) if delay is not None), default=None)

    async def _heal(
        self, pod: Pod, ours: Iterable[AllocatedClaim], gpu_node: GpuNode
    ) -> float | None:
        """Tells the pod of its trouble in a condition, which its tenant can read, and then evicts it."""
        grants = (grant for allocated in ours for grant in allocated.grants)
        troubles = healing.troubles_of(pod.metadata.uid, grants, gpu_node.status)
        departure = first_departure(
            pod, troubles, self._heal_after_seconds, self._cache.dead_gpus.believed_since
        )
        if departure is None:
            if pod.condition(names.HEALTH_CONDITION):
                await self._writes.set_health(pod, True, "Recovered", "its trouble has ended")
            return None
        reason = departure.trouble.reason
        cause = f"on node {gpu_node.key}, {departure.trouble.message}"
        await self._writes.set_health(pod, False, reason, cause + SEPARATOR + departure.outcome)
        self._writes.warn(pod, reason, f"{cause}; {departure.outcome}")
        if departure.at is None:
            return None
        left = departure.at - self._cache.clock.seconds()
        return left if left > 0 else await self._evict(pod, cause)

    async def _see_to_start(
        self, pod: Pod, ours: Mapping[str, AllocatedClaim], gpu_node: GpuNode | None
    ) -> float | None:
        away = next((found for found in ours.values() if found.node != pod.spec.node_name), None)
        if away and not pod.started:
            if seconds := self._rounds.seconds_to_wait(away.claim_key, pod):
                return seconds
            return await self._replace(
                pod, f"it is bound to {pod.spec.node_name}, but its GPUs are on {away.node}"
            )
        for claim in () if pod.started else filter(None, self._watches.claims_of(pod)):
            if claim.metadata.uid in ours and (device := self._cache.others.lost(claim)):
                return await self._evict(pod, f"another claim has its device {'/'.join(device)}")
        failures = [
            f for f in (gpu_node.status.prepare_failures if gpu_node else ()) if f.claim_uid in ours
        ]
        if failures and not pod.started:
            await self._writes.set_condition(pod, False, Reason.PREPARE_FAILED, failures[0].message)
            evict_at = failures[0].since.timestamp() + self._evict_after_seconds
            if (left := evict_at - self._cache.clock.seconds()) <= 0:
                return await self._replace(pod, failures[0].message)
            return min(left, await self._remind(pod) or left)
        condition = pod.condition(names.POD_CONDITION)
        if condition and condition.status == "False" and not self._cache.pods.asks_to_resume(pod):
            await self._writes.set_condition(
                pod, True, "Granted", f"its GPUs are on node {pod.spec.node_name}"
            )
        return await self._remind(pod)

    async def _remind(self, pod: Pod) -> float | None:
        """The kubelet waits over a minute after a failed prepare, unless the pod changes.

        A pod that arrives while the plugin restarts fails so, and only the kubelet knows.
        """
        bound, sandbox = pod.condition("PodScheduled"), pod.condition("PodReadyToStartContainers")
        if pod.started or not sandbox or sandbox.status == "True":
            return None
        if not bound or not bound.last_transition_time:
            return None
        age = self._cache.clock.seconds() - bound.last_transition_time.timestamp()
        if due := bisect.bisect(_REMINDER_SECONDS, age):
            await self._writes.annotate(pod, names.REMINDED, str(due))
        return _REMINDER_SECONDS[due] - age if due < len(_REMINDER_SECONDS) else None

    async def _replace(self, pod: Pod, cause: str) -> float | None:
        if (remedy := _why_it_stays(pod)) is None:
            return await self._evict(pod, cause)
        self._writes.warn(pod, "CannotStart", f"{cause}; {remedy}")
        return None

    async def _evict(self, pod: Pod, cause: str) -> float | None:
        refusal = await self._disruptor.evict([Eviction((pod,), EvictionReason.STUCK, cause)])
        if isinstance(refusal, DisruptionBudgetError):
            self._writes.warn(pod, "EvictionBlocked", f"{cause}, but a disruption budget keeps it")
            return RETRY_SECONDS
        if refusal:
            raise refusal
        return None
