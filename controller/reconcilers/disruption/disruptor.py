"""Carries out the planner's decisions: stores the hold, and only then evicts."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence

import structlog

from controller.reconcilers import metrics
from controller.reconcilers.handle import Handle
from controller.reconcilers.status import stored_holds
from controller.scheduler.preemption.preemptor import Eviction, MakeRoom, PreemptionReason
from controller.scheduler.reservations import Reservation
from gpu_core import names
from gpu_core.client.errors import KubeError, ThrottledError
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import batches

log = structlog.get_logger()

_AT_ONCE = 16
_SPARE_SECONDS = 30
_RETRY_SECONDS = 10.0
_REASONS = {
    PreemptionReason.MOVE: "Moved",
    PreemptionReason.RECLAIM: "Reclaimed",
    PreemptionReason.REBALANCE: "Rebalanced",
    PreemptionReason.PREEMPT: "Preempted",
}
_CAUSES = {
    PreemptionReason.MOVE: "it is movable and fits elsewhere, and {preemptor} needs its room",
    PreemptionReason.RECLAIM: "its team is borrowing, and another team is taking back what it is guaranteed",
    PreemptionReason.REBALANCE: "its team has borrowed more, for its weight, than another team that waits",
    PreemptionReason.PREEMPT: (
        "{preemptor} has a higher priority, and needs its room or its part of the budget"
    ),
}
_FOR_THE_PREEMPTOR = {
    PreemptionReason.MOVE: "to run elsewhere",
    PreemptionReason.RECLAIM: "from teams that borrow, as this is within its team's guarantee",
    PreemptionReason.REBALANCE: "from teams that have borrowed more",
    PreemptionReason.PREEMPT: "of lower priority",
}


def _cause(eviction: Eviction, reservation: Reservation) -> str:
    is_neighbour = reservation.namespace == eviction.pods[0].namespace
    preemptor = (
        f"pod {reservation.pod_keys[0]}" if is_neighbour else "a workload of another namespace"
    )
    cause = _CAUSES[eviction.means].format(preemptor=preemptor)
    return f"{cause}; pods of one gang or claim go together" if len(eviction.pods) > 1 else cause


async def _failures(
    write: Callable[[Pod], Awaitable[None]], pods: Iterable[Pod]
) -> dict[str, KubeError]:
    """Writes for each pod, a few at a time. Returns the errors by pod."""
    failures = {}
    for batch in batches(pods, _AT_ONCE):
        outcomes = await asyncio.gather(*map(write, batch), return_exceptions=True)
        for pod, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, KubeError):
                failures[pod.key] = outcome
            elif outcome is not None:
                raise outcome
    return failures


def _pods_of(evictions: Iterable[Eviction]) -> list[Pod]:
    return [placed.pod for eviction in evictions for placed in eviction.pods]


class Disruptor:
    """Victims count as leaving from the moment of the decision, until it is carried out or dropped."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._unsent: dict[str, list[MakeRoom]] = {}
        self._under_way: set[str] = set()
        """The victims of the decisions that are not carried out yet."""

    def book(self, decision: MakeRoom) -> None:
        handle = self._handle
        for pod in _pods_of(decision.evictions):
            handle.cluster.expect_gone(pod)
            self._under_way.add(pod.key)
        if decision.evictions:
            key = decision.reservation.pod_keys[0]
            self._unsent.setdefault(key, []).append(decision)
            handle.pod_keys.add(key)

    async def write(self, key: str) -> None:
        """Carries out what has been decided for the pod with this key, if anything has."""
        for decision in self._unsent.pop(key, ()):
            staying = decision.evictions
            try:
                if await self._prepare(decision):
                    staying = await self._evict(decision)
            finally:
                self._drop(decision, staying)

    async def _prepare(self, decision: MakeRoom) -> bool:
        """Returns whether the hold is stored and every victim may go, as some alone would not help."""
        handle = self._handle
        claimants = list(filter(None, map(handle.watches.pods.get, decision.reservation.pod_keys)))
        if len(claimants) < len(decision.reservation.pod_keys) or any(
            pod.finished for pod in claimants
        ):
            return False
        dry_run = functools.partial(handle.writes.evict, dry_run=True)
        if refusals := await _failures(dry_run, _pods_of(decision.evictions)):
            self._spare(decision, refusals)
            return False
        if await _failures(functools.partial(stored_holds.store, handle), claimants):
            return False
        return handle.cluster.state.reservations.get(decision.reservation.owner) is not None

    async def _evict(self, decision: MakeRoom) -> tuple[Eviction, ...]:
        """Returns the evictions that did not happen."""
        handle, reservation, staying = self._handle, decision.reservation, []
        for eviction in decision.evictions:
            # With the mark stored, a group is finished off even if this leader is not.
            if len(eviction.pods) > 1:
                reason, cause = _REASONS[eviction.means], _cause(eviction, reservation)
                mark = functools.partial(handle.writes.mark_evicting, reason=reason, message=cause)
                await _failures(mark, _pods_of([eviction]))
        refusals = await _failures(handle.writes.evict, _pods_of(decision.evictions))
        self._spare(decision, refusals)
        counts = dict.fromkeys(PreemptionReason, 0)
        for eviction in decision.evictions:
            if self._is_all_there(eviction, refusals):
                staying.append(eviction)
                continue
            counts[eviction.means] += len(eviction.pods)
            for pod in _pods_of([eviction]):
                log.info(
                    "evicted", pod=pod.key, means=eviction.means.name, preemptor=reservation.owner
                )
                handle.events.warn(pod, _REASONS[eviction.means], _cause(eviction, reservation))
                if pod.key in refusals:
                    handle.pod_keys.add(pod.key)
        self._announce(reservation, {means: count for means, count in counts.items() if count})
        return tuple(staying)

    def _is_all_there(self, eviction: Eviction, refusals: dict[str, KubeError]) -> bool:
        """Whether none of its pods has been evicted, or marked for that."""
        current = filter(None, (self._handle.watches.pods.get(pod.key) for pod in eviction.pods))
        is_marked = any(pod.condition(names.EVICTING_CONDITION) for pod in current)
        return not is_marked and all(pod.key in refusals for pod in eviction.pods)

    def _announce(self, reservation: Reservation, counts: dict[PreemptionReason, int]) -> None:
        for means, count in counts.items():
            metrics.EVICTIONS.labels(_REASONS[means]).inc(count)
        parts = (f"{count} {_FOR_THE_PREEMPTOR[means]}" for means, count in counts.items())
        message = f"pods were evicted for it: {'; '.join(parts)}"
        for pod, _ in reservation.places if counts else ():
            if pod:
                self._handle.events.note(pod, "MadeRoom", message)

    def _spare(self, decision: MakeRoom, refusals: dict[str, KubeError]) -> None:
        """The planner looks for other victims meanwhile."""
        handle = self._handle
        until = handle.clock.wall().timestamp() + _SPARE_SECONDS
        for pod in _pods_of(decision.evictions):
            if (error := refusals.get(pod.key)) and not isinstance(error, ThrottledError):
                log.warning("an eviction was refused", pod=pod.key, error=str(error))
                metrics.EVICTIONS_REFUSED.inc()
                handle.cluster.state.spared[pod.metadata.uid] = until

    def _drop(self, decision: MakeRoom, staying: Sequence[Eviction]) -> None:
        handle, reservations = self._handle, self._handle.cluster.state.reservations
        self._under_way -= {pod.key for pod in _pods_of(decision.evictions)}
        for eviction in staying:
            if eviction.replacement:
                reservations.release(eviction.replacement.owner)
            for pod in _pods_of([eviction]):
                handle.cluster.expect_to_stay(pod)
        # If some have gone, the hold keeps their room while the planner finds the rest.
        if len(staying) == len(decision.evictions):
            reservations.release(decision.reservation.owner)
            if eq_class := handle.pending.line_for(decision.reservation.owner):
                handle.pending.wake(eq_class, None)

    async def finish(self, pod: Pod) -> float | None:
        """For a pod that has to follow the rest of its gang, and is still there."""
        handle, mark = self._handle, pod.condition(names.EVICTING_CONDITION)
        if pod.metadata.deletion_timestamp or not (mark or handle.cluster.is_leaving(pod)):
            return None
        if pod.key in self._under_way:
            return None
        if mark and not handle.cluster.is_leaving(pod):
            # An earlier leader decided this, and may have marked only some.
            group = [pod, *handle.gangs.running(handle.watches.gang_of(pod) or "")]
            for member in group:
                await handle.writes.mark_evicting(member, mark.reason, mark.message)
            for member in group:
                handle.cluster.expect_gone(member)
                handle.events.warn(member, mark.reason, mark.message)
                handle.pod_keys.add(member.key)
        if refusals := await _failures(handle.writes.evict, [pod]):
            message = f"the rest of its gang is evicted, but: {refusals[pod.key]}"
            handle.events.warn(pod, "EvictionBlocked", message)
            return _RETRY_SECONDS
        return None
