"""The one place where a running pod is disturbed. What to do, and why, comes as data."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import structlog

from controller.engine import LiveEngine
from controller.reconcilers import metrics
from controller.reconcilers.writes import Writes, failures_of
from controller.scheduler.decisions import Eviction, EvictionReason, MakeRoom
from controller.scheduler.events import PodDue
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import Spared
from gpu_core import names
from gpu_core.api import hold
from gpu_core.client.errors import DisruptionBudgetError, KubeError, ThrottledError
from gpu_core.client.evictions import KILL_MARGIN_SECONDS, is_untracked
from gpu_core.k8s.pod import Pod

log = structlog.get_logger()

RETRY_SECONDS = 10.0
_SPARE_SECONDS = 30
# Longer than a request can take, so that the eviction of whoever took the finalizer has ended.
_UNTRACKED_SECONDS = 30
_FOR_THE_PREEMPTOR = {
    EvictionReason.IDLE: "that were idle",
    EvictionReason.MOVED: "to run elsewhere",
    EvictionReason.RECLAIMED: "from teams that borrow, as this is within its team's guarantee",
    EvictionReason.REBALANCED: "from teams that have borrowed more",
    EvictionReason.PREEMPTED: "of lower priority",
}


def _grace_seconds(pod: Pod, ends_by: float, now: float) -> int | None:
    """The grace period by which the pod ends in time, or None if its own will do.

    It is never 0, which would free the claim with the containers still running.
    """
    meta, own_seconds = pod.metadata, pod.spec.termination_grace_period_seconds
    if meta.deletion_timestamp:
        # The API server counts a shorter one from the first deletion.
        own_seconds = meta.deletion_grace_period_seconds or 0
        now = min(now, meta.deletion_timestamp.timestamp() - own_seconds)
    if ends_by >= now + own_seconds - 1:
        return None
    # The kubelet keeps to the period that it began with. Then the plugin kills, a little late.
    late_seconds = KILL_MARGIN_SECONDS + 1 if meta.deletion_timestamp else 0
    return max(1, math.floor(ends_by - now) - late_seconds)


class Disruptor:
    """Evicts or suspends pods, tells them why, and spares those that the API server will not evict."""

    def __init__(self, engine: LiveEngine, writes: Writes) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._writes = writes
        self._to_write: dict[str, list[tuple[Sequence[Eviction], Reservation | None]]] = {}

    def submit(self, decision: MakeRoom) -> None:
        """Notes a decision, which the worker of the preemptor's first pod then carries out."""
        key = decision.reservation.pod_keys[0]
        if decision.evictions:
            self._to_write.setdefault(key, []).append((decision.evictions, decision.reservation))
        if decision.broken_gangs:
            self._to_write.setdefault(key, []).append((decision.broken_gangs, None))

    async def write(self, key: str) -> None:
        """Carries out what has been decided for the pod with this key, if anything has."""
        for evictions, reservation in self._to_write.pop(key, ()):
            await self.evict(evictions, reservation)

    async def evict(
        self, evictions: Sequence[Eviction], reservation: Reservation | None = None
    ) -> KubeError | None:
        """Carries out evictions, and returns one of the API server's refusals if there are any.

        With a reservation they make room together. Then that is stored first, and none is evicted
        unless a dry run says that all may be.
        """
        done: list[Eviction] = []
        try:
            if reservation and not await self._prepare(evictions, reservation):
                return None
            for eviction in evictions:
                # With the mark stored, a group is finished off even if this leader is not.
                if len(eviction.pods) > 1:
                    await self._mark(eviction.pods, eviction.reason, eviction.cause)
            refusals = await self._send(e for e in evictions if e.suspends_by is None)
            done = [eviction for eviction in evictions if self._has_begun(eviction, refusals)]
            preemptor = reservation.owner if reservation else None
            for eviction in done:
                if eviction.suspends_by is None:
                    self._announce(eviction, refusals, preemptor)
                else:
                    self._suspend(eviction, preemptor)
            if reservation and done:
                self._tell_preemptor(reservation, done)
            return next(iter(refusals.values()), None)
        finally:
            begun = set(map(id, done))
            for eviction in evictions:
                if id(eviction) not in begun:
                    self._engine.forget_eviction(eviction)
            # If some have gone, the reservation keeps their room while preemption finds the rest.
            if reservation and not done:
                self._engine.give_up(reservation)

    async def _prepare(self, evictions: Sequence[Eviction], reservation: Reservation) -> bool:
        preemptors = list(filter(None, map(self._cache.watches.pods.get, reservation.pod_keys)))
        if len(preemptors) < len(reservation.pod_keys) or any(pod.finished for pod in preemptors):
            return False
        if await self._send(evictions, dry_run=True):
            return False
        if await failures_of(self.store_reservation, preemptors):
            return False
        return self._engine.state.reservations.get(reservation.owner) is not None

    async def _mark(self, pods: Iterable[Pod], reason: str, cause: str) -> None:
        await failures_of(lambda pod: self._writes.mark_evicting(pod, reason, cause), pods)

    async def _send(
        self, evictions: Iterable[Eviction], *, dry_run: bool = False
    ) -> dict[str, KubeError]:
        """Returns the refusals by pod. Preemption looks for other victims while those are spared."""
        each = [(pod, eviction) for eviction in evictions for pod in eviction.pods]
        refused = await failures_of(lambda one: self._send_one(*one, dry_run=dry_run), each)
        failures = [(pod, error) for (pod, _), error in refused]
        until = self._cache.clock.seconds() + _SPARE_SECONDS
        for pod, error in failures:
            if not isinstance(error, ThrottledError):
                log.warning("an eviction was refused", pod=pod.key, error=str(error))
                metrics.EVICTIONS_REFUSED.inc()
                self._cache.pods.of(pod).spare(
                    Spared(until, isinstance(error, DisruptionBudgetError))
                )
        return {pod.key: error for pod, error in failures}

    async def _send_one(self, pod: Pod, eviction: Eviction, *, dry_run: bool) -> None:
        current = self._cache.watches.pods.get(pod.key)
        pod = current if current and current.metadata.uid == pod.metadata.uid else pod
        if dry_run:
            await self._writes.check_eviction(pod, overrides=eviction.overrides)
            return
        grace_seconds = _grace_seconds(pod, eviction.ends_by, self._cache.clock.seconds())
        await self._writes.evict(pod, grace_seconds=grace_seconds, overrides=eviction.overrides)

    def _has_begun(self, eviction: Eviction, refusals: dict[str, KubeError]) -> bool:
        """Whether one of its pods has been evicted, or marked for that."""
        current = filter(None, (self._cache.watches.pods.get(pod.key) for pod in eviction.pods))
        is_marked = any(pod.condition(names.EVICTING_CONDITION) for pod in current)
        return is_marked or any(pod.key not in refusals for pod in eviction.pods)

    def _announce(
        self, eviction: Eviction, refusals: dict[str, KubeError], preemptor: str | None
    ) -> None:
        for pod in eviction.pods:
            log.info("evicted", pod=pod.key, reason=eviction.reason.value, preemptor=preemptor)
            self._expect_gone(pod, eviction)
            if eviction.reason is EvictionReason.REPLACED:
                self._writes.note(pod, eviction.reason, eviction.cause)
            else:
                self._writes.warn(pod, eviction.reason, eviction.cause)
                metrics.EVICTIONS.labels(eviction.reason.value).inc()
            if pod.key in refusals:
                self._cache.events.publish(PodDue(pod.key))

    def _suspend(self, eviction: Eviction, preemptor: str | None) -> None:
        """The pod's own worker stores each step, so that no two of them cross."""
        (pod,) = eviction.pods
        if step := (state := self._cache.pods.of(pod)).proposed_step:
            state.decide_step(step)
            log.info("suspending", pod=pod.key, reason=eviction.reason.value, preemptor=preemptor)
            self._writes.warn(pod, "Suspending", step.numbered(eviction.cause))
            self._cache.events.publish(PodDue(pod.key))

    def _expect_gone(self, pod: Pod, eviction: Eviction) -> None:
        ends_by = eviction.end_of(pod, self._cache.clock.seconds())
        self._cache.pods.of(pod).leave(ends_by, eviction)

    def _tell_preemptor(self, reservation: Reservation, done: Sequence[Eviction]) -> None:
        counts = Counter(eviction.reason for eviction in done for _ in eviction.pods)
        parts = (f"{counts[key]} {text}" for key, text in _FOR_THE_PREEMPTOR.items() if counts[key])
        ways = {"evicted" if e.suspends_by is None else "suspended" for e in done}
        message = f"pods were {' or '.join(sorted(ways))} for it: {'; '.join(parts)}"
        for pod in filter(None, (place.pod for place in reservation.places)):
            self._writes.note(pod, "MadeRoom", message)

    async def finish(self, pod: Pod) -> float | None:
        """Completes an eviction that was left half-way, or undoes it. Returns when to try again."""
        cache, state = self._cache, self._cache.pods.get(pod)
        if pod.metadata.deletion_timestamp:
            return None
        if (mark := pod.condition(names.EVICTING_CONDITION)) and state.ends_by is None:
            # An earlier leader decided this, and may have marked only some.
            group = (pod, *cache.gangs.running(cache.watches.gang_of(pod) or ""))
            group = tuple(p for p in group if p is pod or not p.is_system_critical)
            for member in group:
                await self._writes.mark_evicting(member, mark.reason, mark.message)
            eviction = self._taken_over(group, mark.reason, mark.message)
            for member in group:
                self._expect_gone(member, eviction)
                self._writes.warn(member, mark.reason, mark.message)
                cache.events.publish(PodDue(member.key))
        if (sent := cache.pods.get(pod).sent_eviction) is None:
            return await self._track_again(pod)
        try:
            await self._send_one(pod, self._by_now(sent), dry_run=False)
        except KubeError as error:
            text = f"the pods that it goes with are evicted, but: {error}"
            self._writes.warn(pod, "EvictionBlocked", text)
            return RETRY_SECONDS
        return None

    def _taken_over(self, pods: tuple[Pod, ...], reason: str, cause: str) -> Eviction:
        """The mark does not give the time that they had. A guarantee will cut it shorter if need be."""
        known = next((r for r in EvictionReason if r == reason), EvictionReason.PREEMPTED)
        if known is EvictionReason.SKIPPED_THE_GATE:
            return Eviction.at_once(pods, known, cause, self._cache.clock.seconds())
        now = self._cache.clock.seconds()
        is_hurried = known in (
            EvictionReason.RECLAIMED,
            EvictionReason.REBALANCED,
            EvictionReason.IDLE,
        )
        ends_by = self._cache.state.deadlines.from_now(now).free_by(now) if is_hurried else math.inf
        return Eviction(pods, known, cause, ends_by=ends_by)

    def _by_now(self, eviction: Eviction) -> Eviction:
        """A disruption budget keeps the rest of a borrower's gang only while it has time left."""
        is_late = self._cache.clock.seconds() + RETRY_SECONDS >= eviction.ends_by
        overrides = eviction.overrides or (is_late and eviction.reason is EvictionReason.RECLAIMED)
        return dataclasses.replace(eviction, overrides=overrides)

    async def _track_again(self, pod: Pod) -> float | None:
        """Gives a Job its pod back, if whoever began to evict that has failed."""
        state, now = self._cache.pods.get(pod), self._cache.clock.now()
        if not is_untracked(pod) or state.ends_by is not None:
            return None
        if (left := self._cache.pods.of(pod).see_untracked(now) + _UNTRACKED_SECONDS - now) > 0:
            return left
        await self._writes.track_again(pod)
        return None

    async def store_reservation(self, pod: Pod) -> None:
        """Makes the pod's condition say what is reserved for it now, for a new leader to read."""
        state = self._engine.state
        if kept := state.reservations.of_pod(pod.key) or state.timetable.of_pod(pod.key):
            record = kept.record_for(pod.key)
            text = record.as_stored()
            await self._writes.set_hold(
                pod, record.purpose, text, record.node if record.nominates else None
            )
        elif won_by := self._cache.pods.get(pod).won_by:
            await self._writes.set_hold(pod, won_by.value, "", None)
        elif pod.has_condition(names.HOLD_CONDITION):
            was_nominated = (before := hold.read(pod)) and before.nominates
            await self._writes.set_hold(pod, hold.ENDED, "", "" if was_nominated else None)
