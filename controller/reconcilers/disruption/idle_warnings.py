"""Warns the pods that an idle rule is about to catch. A pod gives way only once it has been told."""

from typing import NamedTuple

from controller.cache import Cache
from controller.reconcilers.writes import Writes
from controller.scheduler.explaining import clock_time
from gpu_core import names
from gpu_core.api import idleness
from gpu_core.k8s import duration
from gpu_core.k8s.pod import Pod

# The wall clock may be set meanwhile.
_LONGEST_SLEEP_SECONDS = 3600


class Notice(NamedTuple):
    """What a pod is to be told now, and when that changes."""

    reason: str
    message: str
    until: float | None = None


def notice_for(
    idle_since: float | None, after_seconds: float | None, fate: str, now: float
) -> Notice:
    if idle_since is None or after_seconds is None:
        return Notice(idleness.BUSY, "no idle rule has a claim on it")
    warned_at, due_at = (
        idle_since + idleness.warned_after(after_seconds),
        idle_since + after_seconds,
    )
    if now < warned_at:
        return Notice(idleness.BUSY, "no idle rule has a claim on it", warned_at)
    text = (
        f"it has computed nothing since {clock_time(idle_since)}, and its team's GpuBudget allows "
        f"{duration.exact(after_seconds)}; from {clock_time(due_at)}, until it computes again, it may be "
        f"{fate} if another workload waits for its GPU"
    )
    return Notice(idleness.SOON, text, due_at) if now < due_at else Notice(idleness.IDLE, text)


class IdleWarnings:
    """Keeps the pods' condition. One that is never idle for long costs no write."""

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes

    async def reconcile(self, pod: Pod) -> float | None:
        """Returns when to look at the pod again."""
        cache, now = self._cache, self._cache.clock.seconds()
        after = cache.state.teams.of(pod.metadata.namespace).idle_after_seconds
        told, found = pod.condition(names.IDLE_CONDITION), cache.pods.suspension_of(pod)
        if (after is None and told is None) or cache.pods.is_leaving(pod):
            return None
        if found and not found.is_over:
            if told:
                await self._writes.set_idle(pod, idleness.SUSPENDED, "it has given up its GPU")
            return None
        is_exempt = pod.is_system_critical or pod.belongs_to_node
        since = None if is_exempt else cache.idle_since(pod)
        # Its node may not have said yet that the pod's idle time has begun anew.
        if since is not None and found and found.resumed_at:
            since = max(since, found.resumed_at.timestamp())
        notice = notice_for(since, after, "suspended" if cache.can_suspend(pod) else "evicted", now)
        if told or notice.reason != idleness.BUSY:
            await self._writes.set_idle(pod, notice.reason, notice.message)
        if notice.reason != idleness.BUSY and (told is None or told.reason != notice.reason):
            self._writes.warn(pod, notice.reason, notice.message)
        return None if notice.until is None else min(_LONGEST_SLEEP_SECONDS, notice.until - now)
