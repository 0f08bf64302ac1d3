"""Requeues the classes for which preemption may now find something, and reviews the reservations.

Almost any change could give a preemptor a victim, and a search costs far more than an attempt. So
this happens once a second at most, and takes a bounded part of the controller's time. The same
rounds bring outdated reasons up to date.
"""

import enum
import math
from collections.abc import Callable, Sequence

from controller.scheduler.preemption import starvation
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.queue import order
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach, Workload
from gpu_core.runtime.steps import Steps, batches

EVERY_SECONDS = 1.0
_SEARCH_SECONDS = 0.1
"""Of each round, as far as the classes' last searches tell."""
# After a search in vain, a class rests for this many times as long as that took.
_REST_FACTOR = 20
_LEAST_PLACES = 2
_MOST_RETOLD = 20
"""Pods that hear of a changed reason in one round. Each costs a write and an event."""


class _Right(enum.Enum):
    """What a search could get a class."""

    NONE = enum.auto()
    RESERVE = enum.auto()
    """Room that comes free by itself, or that is reserved for another."""
    TAKE = enum.auto()


def _could_use(eq_class: EquivalenceClass | None, reservation: Reservation) -> dict[str, Workload]:
    """The pods that wait for the reservation. There are none if room is not what they lack."""
    if eq_class is None or not eq_class.is_inadmissible:
        return eq_class.members if eq_class else {}
    is_in_vain = eq_class.is_hopeless and not reservation.is_promised
    return eq_class.members if eq_class.failure.calls_for_room and not is_in_vain else {}


class Revisits:
    """The scheduler's one timer, and the choice of who may search for victims when."""

    def __init__(
        self,
        queue: PendingQueue,
        state: ClusterState,
        move: Callable[[ClusterState, Sequence[Reservation], float], Steps[None]],
    ) -> None:
        """`move` finds other room for a gang's awaited members, whose reservations have ended."""
        self._move = move
        self._queue = queue
        self._state = state
        self._last_at = -math.inf
        self._queue_version = self._state_version = -1
        self._top_priority: int | None = None
        """Of the classes that called for room in the last round."""
        self._has_starving = False
        self._timer = math.inf

    def remind(self, moment: float) -> None:
        self._timer = min(self._timer, moment)

    def rest(self, eq_class: EquivalenceClass, seconds: float, now: float) -> None:
        """For a class whose search has taken these seconds in vain."""
        eq_class.pause_preemption(now + max(EVERY_SECONDS, _REST_FACTOR * seconds), seconds)

    def may_preempt(self, eq_class: EquivalenceClass, now: float) -> bool:
        return now >= eq_class.last_preemption.not_before and self._has_prospects(eq_class, now)

    def due_at(self) -> float:
        queue, state = self._queue, self._state
        if queue.is_empty() and state.reservations.is_empty() and state.deadlines.is_idle:
            return math.inf
        has_changed = self._queue_version != queue.version or (
            self._state_version != state.version and self._depends_on_the_state()
        )
        return max(self._last_at + EVERY_SECONDS, -math.inf if has_changed else self._timer)

    def run(self, now: float) -> Steps[None]:
        queue, state = self._queue, self._state
        self._last_at, self._timer = now, math.inf
        self._state_version = state.version
        yield from self._review_reservations(now)
        self._queue_version = queue.version
        # Telling a pod changes the queue's version, so rounds follow until all have been told.
        yield from queue.retell(_MOST_RETOLD)
        self._top_priority, self._has_starving = None, False
        due, owed = [], set[str]()
        for batch in batches(queue.classes(), 512):
            due += [eq_class for eq_class in batch if self._is_due(eq_class, now)]
            owed.update(state.teams.of(c.namespace).name for c in batch if self._is_owed(c))
            yield
        state.deadlines.follow(owed, now)
        yield from self._requeue([eq_class for eq_class in due if eq_class.members], now)

    def _requeue(self, due: list[EquivalenceClass], now: float) -> Steps[None]:
        """Requeues those that have rights, the longest rested first, as far as a round has time."""
        state, verdicts = self._state, dict[object, _Right]()
        borrowing = set[EquivalenceClass]()
        for batch in batches(due):
            borrowing.update(c for c in batch if c.members and order.turn_of(c, state).borrows)
            yield
        due.sort(key=lambda c: (c in borrowing, c.last_preemption.not_before))
        seconds, reserving = 0.0, []
        for eq_class in due:
            if seconds > _SEARCH_SECONDS:
                self.remind(now)
                break
            if eq_class.members:
                right = yield from self._right_of(eq_class, now, verdicts)
                if right is _Right.TAKE:
                    seconds += self._search_again(eq_class)
                elif right is _Right.RESERVE:
                    reserving.append(eq_class)
        # Only a few can get room reserved. One more takes turns, in case those can use none.
        places = max(_LEAST_PLACES, state.snapshot.node_count // 2)
        reserving = [eq_class for eq_class in reserving if eq_class.members]
        first = yield from order.first_in_order(reserving, state, places, heads_only=True)
        for eq_class in dict.fromkeys((*(found.eq_class for found in first), *reserving[:1])):
            self._search_again(eq_class)
        if len(reserving) > places:
            self.remind(now)

    def _search_again(self, eq_class: EquivalenceClass) -> float:
        """Returns the seconds that its last search took."""
        seconds = eq_class.last_preemption.seconds
        if eq_class.members:
            eq_class.pause_preemption(0, seconds)
            self._queue.hints.requeue(eq_class, set())
        return seconds

    def restart(self) -> None:
        """For a wall clock that has been set. No pause or timer from before means anything now."""
        self._last_at = self._timer = -math.inf
        for eq_class in self._queue.classes():
            eq_class.forget_preemption()

    def _is_owed(self, eq_class: EquivalenceClass) -> bool:
        """Whether it is within its team's guarantee, and lacks nothing but room."""
        if not self._state.teams.of(eq_class.namespace).has_guarantee or not eq_class.is_whole:
            return False
        lacks_room = eq_class.failure.calls_for_room and not eq_class.is_hopeless
        is_ready = lacks_room and eq_class.price is not None and eq_class.reach is not Reach.WAIT
        return is_ready and not order.turn_of(eq_class, self._state).borrows

    def _review_reservations(self, now: float) -> Steps[None]:
        queue, reservations = self._queue, self._state.reservations
        reservations.forget_backoffs(queue.class_of)
        of_gangs: dict[str, list[Reservation]] = {}
        for reservation in list(reservations.all()):
            if reservations.get(owner := reservation.owner) is reservation:
                workloads = _could_use(queue.class_of(owner), reservation)
                if (moment := reservations.review(reservation, workloads, now)) is not None:
                    self.remind(moment)
                elif workloads or reservation.gang:
                    queue.requeue(owner if workloads else reservation.gang)
                if moment is None and reservation.awaited:
                    of_gangs.setdefault(reservation.gang, []).append(reservation)
            yield
        for ended in of_gangs.values():
            yield from self._move(self._state, ended, now)

    def _depends_on_the_state(self) -> bool:
        """False where pods' coming and going can give no waiting class a victim or a reservation."""
        if self._state.reservations.all() or self._has_starving:
            return True
        return self._top_priority is not None and self._state.is_contested_by(self._top_priority)

    def _starves_at(self, eq_class: EquivalenceClass) -> float:
        if eq_class.owner and self._state.timetable.get(eq_class.owner):
            return math.inf
        return eq_class.head.waiting_since + self._state.tuning.hold_after_seconds

    def _has_prospects(self, eq_class: EquivalenceClass, now: float) -> bool:
        """False where preemption would certainly find nothing. It is quick."""
        state, head = self._state, eq_class.head
        if eq_class.asks.demand is None or eq_class.reach is Reach.WAIT:
            return False
        if state.is_contested_by(head.priority) or state.reservations.get(eq_class.head_key):
            return True
        return self._may_reserve(eq_class, now)

    def _may_reserve(self, eq_class: EquivalenceClass, now: float) -> bool:
        namespace, since = eq_class.namespace, eq_class.head.waiting_since
        is_starving = now >= self._starves_at(eq_class)
        return is_starving and starvation.has_vacancy(self._state, namespace, since, now)

    def _is_due(self, eq_class: EquivalenceClass, now: float) -> bool:
        last, lacks_room = eq_class.last_preemption, eq_class.failure.calls_for_room
        is_waiting = eq_class.members and eq_class.is_inadmissible
        if not (is_waiting and lacks_room) or eq_class.is_hopeless:
            return False
        if self._top_priority is None or eq_class.head.priority > self._top_priority:
            self._top_priority = eq_class.head.priority
        if (moment := self._starves_at(eq_class)) > now:
            self.remind(moment)
        else:
            self._has_starving = True
            if (rested_at := self._state.reservations.starvation_rests_until) > now:
                self.remind(rested_at)
        if not self._has_prospects(eq_class, now):
            return False
        if last.version == self._state.version and now < last.obstacles.retry_at:
            self.remind(last.obstacles.retry_at)
            return False
        if now < last.not_before:
            self.remind(last.not_before)
        return now >= last.not_before

    def _right_of(
        self, eq_class: EquivalenceClass, now: float, verdicts: dict[object, _Right]
    ) -> Steps[_Right]:
        """A closer look than `_has_prospects`. Classes of one team, priority and size share it."""
        state, namespace, head = self._state, eq_class.namespace, eq_class.head
        is_starving = now >= self._starves_at(eq_class)
        if (
            eq_class.owner
            or (price := eq_class.price) is None
            or (is_starving and eq_class.failure.by_budget)
        ):
            return _Right.TAKE
        rights = (head.priority, eq_class.reach, eq_class.asks.replaces_idle)
        key = (state.teams.of(namespace), price.with_closed.key, *rights)
        if key not in verdicts:
            preemptor = Preemptor.of(head.key, eq_class.front(), price)
            policy = yield from PreemptionPolicy.at(now, state, preemptor, Obstacles())
            if policy.may_evict or policy.may_move:
                verdicts[key] = _Right.TAKE
            else:
                verdicts[key] = _Right.RESERVE if policy.may_await or policy.beaten else _Right.NONE
            yield
        if verdicts[key] is _Right.NONE and self._may_reserve(eq_class, now):
            return _Right.RESERVE
        return verdicts[key]
