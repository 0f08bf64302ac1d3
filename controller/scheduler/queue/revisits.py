"""Gives waiting lines back to the planner when its answer may have changed, and ends old holds.

Almost any change could give a claimant a victim, and planning costs far more than a try. So this
happens once a second at most, and takes a bounded part of the controller's time.
"""

import dataclasses
import math

from controller.scheduler.preemption import starvation
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.queue import order
from controller.scheduler.queue.classes import EquivalenceClass, Planning
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps, batches

EVERY_SECONDS = 1.0
_PLANNING_SECONDS = 0.1
"""Of each round, as far as the lines' last plannings tell."""
# A new leader takes this long to queue the pods whose holds it has read.
_ORPHAN_SECONDS = 5
_FIRST_PAUSE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 600


def starves_at(eq_class: EquivalenceClass, state: ClusterState) -> float:
    head = eq_class.head
    return -math.inf if head.is_urgent else head.waiting_since + state.tuning.hold_after_seconds


def has_prospects(eq_class: EquivalenceClass, state: ClusterState, now: float) -> bool:
    """False where the planner would certainly find nothing. It is quick."""
    if eq_class.scheduling_key.demand is None or eq_class.scheduling_key.reach is Reach.WAIT:
        return False
    if state.is_contested_by(eq_class.head.priority) or state.reservations.get(eq_class.head_key):
        return True
    return now >= starves_at(eq_class, state) and starvation.has_vacancy(
        state, eq_class.scheduling_key.namespace
    )


class Revisits:
    def __init__(self, queue: PendingQueue, state: ClusterState) -> None:
        self._queue = queue
        self._state = state
        self._last_at = -math.inf
        self._queue_version = self._view_version = -1
        self._top_priority: int | None = None
        """Of the lines that called for room in the last round."""
        self._has_starving = False
        self._timer = math.inf

    def remind(self, moment: float) -> None:
        self._timer = min(self._timer, moment)

    def due_at(self) -> float:
        queue, state = self._queue, self._state
        if queue.is_empty() and not state.reservations.by_owner and not state.reservations.backoffs:
            return math.inf
        has_changed = self._queue_version != queue.version or (
            self._view_version != state.version and self._minds_the_view()
        )
        return max(self._last_at + EVERY_SECONDS, -math.inf if has_changed else self._timer)

    def _minds_the_view(self) -> bool:
        """False where pods' coming and going can give no waiting line a victim or a hold."""
        if self._state.reservations.by_owner or self._has_starving:
            return True
        return self._top_priority is not None and self._state.is_contested_by(self._top_priority)

    def run(self, now: float) -> Steps[None]:
        queue, state = self._queue, self._state
        self._last_at, self._timer = now, math.inf
        yield from self._end_holds(now)
        self._queue_version, self._view_version = queue.version, state.version
        self._top_priority, self._has_starving = None, False
        due = []
        for batch in batches(queue.lines(), 512):
            due += [eq_class for eq_class in batch if self._is_due(eq_class, now)]
            yield
        due = [eq_class for eq_class in due if eq_class.members]
        due.sort(
            key=lambda eq_class: (
                not order.is_guaranteed(eq_class, state.teams),
                eq_class.planning.not_before,
            )
        )
        seconds, verdicts = 0.0, dict[object, bool]()
        for eq_class in due:
            if seconds > _PLANNING_SECONDS:
                self.remind(now)
                return
            if eq_class.members and (yield from self._has_rights(eq_class, now, verdicts)):
                seconds += eq_class.planning.seconds
                eq_class.planning.not_before = 0
                queue.wake(eq_class, set())

    def _is_due(self, eq_class: EquivalenceClass, now: float) -> bool:
        planning, state = eq_class.planning, self._state
        if not eq_class.members or not eq_class.is_parked or not eq_class.miss.calls_for_room:
            return False
        if eq_class.told and eq_class.told.waiting_can_help is False:
            return False
        if self._top_priority is None or eq_class.head.priority > self._top_priority:
            self._top_priority = eq_class.head.priority
        if (moment := starves_at(eq_class, state)) > now:
            self.remind(moment)
        else:
            self._has_starving = True
        if not has_prospects(eq_class, state, now):
            return False
        if planning.version == state.version and now < planning.obstacles.retry_at:
            self.remind(planning.obstacles.retry_at)
            return False
        if now < planning.not_before:
            self.remind(planning.not_before)
        return now >= planning.not_before

    def _has_rights(
        self, eq_class: EquivalenceClass, now: float, verdicts: dict[object, bool]
    ) -> Steps[bool]:
        """A closer look than `has_prospects`. Lines of one team, priority and size share a verdict."""
        state, namespace = self._state, eq_class.scheduling_key.namespace
        if eq_class.owner or (price := eq_class.price) is None:
            return True
        is_starving = now >= starves_at(eq_class, state)
        if is_starving and (eq_class.miss.by_budget or starvation.has_vacancy(state, namespace)):
            return True
        key = (
            state.teams.of(namespace),
            eq_class.head.priority,
            price.least.memory,
            eq_class.scheduling_key.reach,
        )
        if key not in verdicts:
            preemptor = Preemptor.of(eq_class.head.key, eq_class.front(), price)
            policy = PreemptionPolicy(
                state, (yield from state.forecaster.forecast(now)), preemptor, now, Obstacles()
            )
            verdicts[key] = policy.may_evict or policy.may_move or bool(policy.beaten)
            yield
        return verdicts[key] and bool(eq_class.members)

    def _end_holds(self, now: float) -> Steps[None]:
        queue, state, reservations = self._queue, self._state, self._state.reservations
        state.spared = {uid: until for uid, until in state.spared.items() if until > now}
        reservations.backoffs = {
            key: found for key, found in reservations.backoffs.items() if queue.line_for(key)
        }
        for batch in batches(reservations.by_owner.values(), 32):
            for reservation in batch:
                if reservations.get(reservation.owner) is reservation:
                    self._check(reservation, now)
            yield

    def _check(self, reservation: Reservation, now: float) -> None:
        reservations, eq_class = self._state.reservations, self._queue.line_for(reservation.owner)
        is_hopeless = eq_class and eq_class.is_parked and not eq_class.miss.calls_for_room
        if eq_class and eq_class.told and eq_class.told.waiting_can_help is False:
            is_hopeless = is_hopeless or (
                eq_class.is_parked and reservation.purpose is Purpose.STARVATION
            )
        if (eq_class is None or is_hopeless) and not reservation.parent_uid:
            if now >= reservation.since + _ORPHAN_SECONDS:
                reservations.release(reservation.owner)
            self.remind(reservation.since + _ORPHAN_SECONDS)
        elif now < reservation.until:
            self.remind(reservation.until)
        elif not self._renewed(reservation, now):
            pause = min(
                _LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2.0 ** min(reservation.lapses, 10)
            )
            reservations.back_off(reservation, now + pause)
            if eq_class:
                eq_class.planning = Planning()
                self._queue.wake(eq_class, None)

    def _renewed(self, reservation: Reservation, now: float) -> bool:
        """A hold against starvation goes on for as long as its GPUs keep getting emptier."""
        load = starvation.load_under(reservation, self._state.snapshot)
        if (
            reservation.purpose is not Purpose.STARVATION
            or not reservation.spots
            or load >= reservation.load_at_start
        ):
            return False
        until = now + starvation.hold_seconds(reservation.lapses)
        self._state.reservations.put(
            dataclasses.replace(reservation, until=until, load_at_start=load)
        )
        self.remind(until)
        return True
