"""Remembers the owners of pods that others were evicted for, so that no work is lost to them in vain."""

import contextlib
from typing import NamedTuple

from controller.engine import LiveEngine
from controller.scheduler.events import AllocationChanged
from controller.scheduler.explaining import clock_time
from controller.scheduler.placement.neighbours import PlacedPod
from gpu_core.api import hold, time_limits
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.k8s.pod import Pod

_AT_ONCE_SECONDS = 60
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 300, 24 * 3600
_MAX_OWNERS = 10_000


class Pause(NamedTuple):
    """A time in which nobody is evicted for a pod."""

    seconds_left: float
    hindrance: str


class _Record(NamedTuple):
    """An owner's last pod that ran in room which evictions had made, and ended at once."""

    ended: Pod | None
    """None once we have looked up how it ended."""
    at: float
    pause_seconds: float = 0
    until: float = 0


class Owners:
    """Has an ended pod's room kept for its owner's next, and pauses an owner whose pods fail at once."""

    def __init__(self, client: Client, engine: LiveEngine) -> None:
        self._client = client
        self._engine = engine
        self._cache = engine.cache
        self._records: dict[str, _Record] = {}
        """By the owner's UID, the oldest first."""
        engine.cache.watches.pods.subscribe(self._on_pod)
        engine.state.events.subscribe(AllocationChanged, self._on_allocation)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if not old or old.finished or (new and not new.finished) or not old.metadata.owner:
            return
        cache, owner = self._cache, old.metadata.owner.uid
        placed = cache.state.snapshot.neighbours.get(old.key)
        if placed is None or not old.spec.node_name or not old.spec.resource_claims:
            return
        if cache.clock.seconds() - placed.since > _AT_ONCE_SECONDS:
            self._records.pop(owner, None)
        elif placed.won_by and not placed.terminating:
            before = self._records.pop(owner, _Record(None, 0))
            self._records[owner] = before._replace(ended=new or old, at=cache.clock.now())
            if len(self._records) > _MAX_OWNERS:
                del self._records[next(iter(self._records))]
        self._keep_room(old, placed)

    def _on_allocation(self, change: AllocationChanged) -> None:
        """A bound pod's claim is freed only once it has ended, and the claims' watch may tell first."""
        if change.after or not change.before:
            return
        for placed in self._cache.state.snapshot.neighbours.using_claim(change.before.claim_key):
            pod = self._cache.watches.pods.get(placed.key)
            if pod and pod.spec.node_name and not pod.finished:
                self._keep_room(pod, placed)

    def _keep_room(self, pod: Pod, placed: PlacedPod) -> None:
        if not pod.condition("DisruptionTarget"):
            self._engine.keep_for_successor(placed, self._cache.clock.seconds())

    async def pause_of(self, pod: Pod) -> Pause | None:
        return self._after_no_binding(pod) or await self._after_failures(pod)

    def _after_no_binding(self, pod: Pod) -> Pause | None:
        """It goes by how long the pod had existed, so it grows, and a new leader comes to the same."""
        won_at = None if pod.gated else hold.evicted_for_at(pod)
        if won_at is None or (age := self._cache.clock.seconds() - won_at) < -_AT_ONCE_SECONDS:
            return None
        seconds = max(_FIRST_PAUSE_SECONDS, 4 * (won_at - pod.metadata.created_at))
        cause = "pods were evicted for it, and it was then not bound"
        return self._pause(cause, min(_LONGEST_PAUSE_SECONDS, seconds) - age)

    async def _after_failures(self, pod: Pod) -> Pause | None:
        owner = pod.metadata.owner.uid if pod.metadata.owner else ""
        if (record := self._records.get(owner)) and record.ended:
            has_failed = await self._has_failed(record.ended)
            if self._records.get(owner) is record:
                self._records[owner] = _after(record) if has_failed else _Record(None, 0)
        if (record := self._records.get(owner)) is None:
            return None
        cause = "pods were evicted for its owner's last pod, which failed at once"
        return self._pause(cause, record.until - self._cache.clock.now())

    async def _has_failed(self, pod: Pod) -> bool:
        """The watch is of unfinished pods, and does not say how one has ended."""
        if not pod.finished:
            with contextlib.suppress(KubeError):
                namespace, fields = pod.metadata.namespace, f"metadata.name={pod.metadata.name}"
                found, _ = await self._client.list(
                    resources.PODS, namespace=namespace, fields=fields
                )
                pod = next((p for p in found if p.metadata.uid == pod.metadata.uid), pod)
        return pod.status.phase == "Failed" and not time_limits.has_run_out(pod)

    def _pause(self, cause: str, seconds_left: float) -> Pause | None:
        if seconds_left <= 0:
            return None
        moment = clock_time(round(self._cache.clock.seconds() + seconds_left, -1))
        return Pause(seconds_left, f"{cause}, so no more are evicted for it until {moment}")


def _after(record: _Record) -> _Record:
    """After a failure. Those during a pause used room that was kept, and cost nobody anything."""
    if record.at < record.until:
        return record._replace(ended=None)
    seconds = min(_LONGEST_PAUSE_SECONDS, max(_FIRST_PAUSE_SECONDS, 2 * record.pause_seconds))
    return _Record(None, record.at, seconds, record.at + seconds)
