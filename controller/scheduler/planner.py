"""Keeps the timetable: gives the first in the queue their starts, and brings those forward.

A start that has been given moves back only for a higher claim, or when its room is lost.
"""

import math
from collections.abc import Callable, Sequence

import structlog

from controller.scheduler import feasibility
from controller.scheduler.backfill import Claimant
from controller.scheduler.earliest import Search
from controller.scheduler.endings import OVERDUE_SECONDS, seconds_of
from controller.scheduler.preemption import starvation
from controller.scheduler.queue import order
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.quota import users
from controller.scheduler.quota.costs import Price
from controller.scheduler.start_times import can_be_planned
from controller.scheduler.state import ClusterState
from controller.scheduler.timetable import PlannedStart, horizon_for
from controller.scheduler.workload import Workload
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Job, Steps, batches

log = structlog.get_logger()

FIRST_PLACES = 32
"""Of the queue. Those further back get their starts as they move up."""
# Those that have been overtaken keep their starts, so there can be more than that.
_MAX_PLANNED = 128
_EVERY_SECONDS = 1.0
# A round rests four times as long as it took, and a workload twenty times as long as its search.
_ROUND_REST, _SEARCH_REST = 4, 20
_MAX_SEARCH_SECONDS = 5.0
# Even if nothing changes, since a start that was too far ahead comes nearer.
_AGAIN_SECONDS = 3600
# An earlier start is looked for once this part of the wait has passed, and taken if it saves as much.
_PART_OF_THE_WAIT, _LEAST_GAIN_SECONDS, _LEAST_REST_SECONDS = 1 / 10, 300, 10


class Planner:
    """Works in rounds, at most once a second, and takes a fifth of the controller's time at most."""

    def __init__(self, state: ClusterState, queue: PendingQueue, cpu: Callable[[], float]) -> None:
        self._state = state
        self._queue = queue
        self._cpu = cpu
        self._brings_forward = True
        self._round: Job[None] | None = None
        self._seen = (-1, -1)
        self._rests_until = -math.inf
        self._timer = math.inf
        self._not_before: dict[str, float] = {}
        """By workload, when it may be searched for again."""
        self._searched_at: dict[str, tuple[int, float]] = {}
        """By workload, the version of the state in which it last was, and when."""
        self._doubted: set[PlannedStart] = set()
        """Those that seemed to have lost their room in the last round."""

    @property
    def is_busy(self) -> bool:
        return self._round is not None

    def due_at(self) -> float:
        state = self._state
        if not state.timetable and (not state.endings or self._queue.is_empty()):
            return math.inf
        has_changed = self._seen != (state.version, self._queue.version)
        return max(self._rests_until, -math.inf if has_changed else self._timer)

    def keep_starts(self) -> None:
        self._brings_forward = False

    def restart(self) -> None:
        """For a wall clock that has been set."""
        self._round, self._not_before, self._searched_at = None, {}, {}
        self._rests_until = self._timer = -math.inf

    def advance(self, now: float, seconds: float) -> bool:
        """Works for that long, if a round is due or under way. Returns whether it was."""
        if self._round is None and self.due_at() <= now:
            self._round = Job(self.run(now), self._cpu)
        if (job := self._round) is None:
            return False
        self._round, self._rests_until = None, now + _EVERY_SECONDS  # in case it fails
        job.advance(seconds)
        self._rests_until = now + max(_EVERY_SECONDS, _ROUND_REST * job.seconds)
        self._round = None if job.done else job
        return True

    def run(self, now: float) -> Steps[None]:
        """One round."""
        self._seen, self._timer = (self._state.version, self._queue.version), math.inf
        for memory in (self._not_before, self._searched_at):
            for owner in [owner for owner in memory if not self._queue.class_of(owner)]:
                del memory[owner]
        yield from self._review(now)
        for planned in self._state.timetable if self._brings_forward else ():
            yield from self._bring_forward(planned, now)
        if self._state.endings:
            yield from self._plan_the_first(now)

    def _remind(self, moment: float) -> None:
        self._timer = min(self._timer, moment)

    def _review(self, now: float) -> Steps[None]:
        state, kept = self._state, list[PlannedStart]()
        doubted, self._doubted = self._doubted, set()
        for planned in state.timetable:
            is_wanted = self._is_wanted(planned) and not self._has_lapsed(planned, now)
            if is_wanted and (yield from feasibility.can_start(state, planned, kept, now)):
                kept.append(planned)
                is_due = now >= planned.starts_by
                self._remind(planned.starts_by + (OVERDUE_SECONDS if is_due else 0))
            elif is_wanted and planned not in doubted:
                # A node's bookings can be out of step with its claims until it is next rebuilt.
                self._doubted.add(planned)
                self._remind(now)
            elif state.timetable.get(planned.owner) is planned:
                self._drop(planned)
            yield

    def _has_lapsed(self, planned: PlannedStart, now: float) -> bool:
        """A higher claim can keep it away by affinity or a host port, and take none of its room."""
        queued = self._queue.class_of(planned.owner)
        is_vetoed = queued and queued.is_inadmissible and queued.failure.vetoed
        if is_vetoed and feasibility.is_kept_away(self._state, planned, now):
            return True
        return now >= planned.starts_by + OVERDUE_SECONDS

    def _is_wanted(self, planned: PlannedStart) -> bool:
        """Whether its pods still wait for this room, and for no longer than was planned."""
        state, reservation = self._state, planned.reservation
        eq_class = self._queue.class_of(planned.owner)
        members = eq_class.members if eq_class else {}
        pods = [place.pod for place in reservation.places if place.pod]
        # A new leader takes a while to queue them, and a pod leaves the queue for each write.
        if not all(pod.key in members or state.lookups.is_waiting(pod) for pod in pods):
            return False
        if eq_class and eq_class.is_whole:
            workloads = [member.workload for member in eq_class.front()]
            is_same = {w.key for w in workloads if not w.is_awaited} == set(reservation.pod_keys)
            if not is_same or seconds_of(workloads) > planned.seconds:
                return False
            if eq_class.has_failed and (
                eq_class.is_hopeless or not eq_class.failure.calls_for_room
            ):
                return False
        return reservation.is_valid(state.snapshot, members)

    def _drop(self, planned: PlannedStart) -> None:
        self._state.timetable.release(planned.owner)
        self._not_before.pop(planned.owner, None)
        self._searched_at.pop(planned.owner, None)
        self._queue.single_out(planned.owner)

    def _bring_forward(self, planned: PlannedStart, now: float) -> Steps[None]:
        """Pods mostly end before their limits, and others would otherwise use up all that time."""
        state, eq_class = self._state, self._queue.class_of(planned.owner)
        if not eq_class or not eq_class.is_whole or not self._is_due(planned.owner, now):
            return
        step = max(_LEAST_GAIN_SECONDS, (planned.starts_by - now) * _PART_OF_THE_WAIT)
        others = [other for other in state.timetable if other is not planned]
        found = yield from self._search(eq_class, planned.starts_by - step, [others], now)
        # Large ones are few, and their room is what others would fill meanwhile.
        rest = _LEAST_REST_SECONDS if planned.is_large else step
        self._not_before[planned.owner] = max(self._not_before[planned.owner], now + rest)
        if found and state.timetable.get(planned.owner) is planned:
            yield from self._adopt(found.as_old_as(planned), (), now)

    def _is_due(self, owner: str, now: float) -> bool:
        not_before = self._not_before.get(owner, now)
        version, searched_at = self._searched_at.get(owner, (None, now))
        if version == self._state.version:
            not_before = max(not_before, searched_at + _AGAIN_SECONDS)
        if now < not_before:
            self._remind(not_before)
        return now >= not_before

    def _plan_the_first(self, now: float) -> Steps[None]:
        state, queue = self._state, self._queue
        classes = []
        for batch in batches(queue.classes()):
            for eq_class in batch:
                has_start = eq_class.owner and state.timetable.get(eq_class.owner)
                if (has_start and eq_class.is_whole) or can_be_planned(eq_class):
                    yield from eq_class.priced(state.snapshot)
                    classes.append(eq_class)
            yield
        first = yield from order.first_in_order(classes, state, FIRST_PLACES)
        behind = {planned.owner for planned in state.timetable}
        in_vain: set[EquivalenceClass] = set()
        for eq_class, head, *_ in first:
            owner = eq_class.owner or head.key
            behind.discard(owner)
            if eq_class in in_vain or not self._needs_a_start(eq_class, owner):
                continue
            if len(state.timetable) >= _MAX_PLANNED:
                return
            alone = eq_class if eq_class.owner else _alone(head)
            price = yield from eq_class.priced(state.snapshot)
            yielding = self._yielding_to(alone, price, behind)
            firm = [planned for planned in state.timetable if planned not in yielding]
            # Nobody behind it is planned either, or that would take its turn.
            if self._has_enough_planned(alone.namespace, price, firm, yielding):
                return
            found = None
            if self._is_due(owner, now):
                choices = [list(state.timetable), firm] if yielding else [firm]
                before = now + horizon_for(price.gpus)
                found = yield from self._search(alone, before, choices, now)
            if found and self._needs_a_start(eq_class, owner):
                yield from self._adopt(found, yielding, now)
            else:
                in_vain.add(eq_class)

    def _needs_a_start(self, eq_class: EquivalenceClass, owner: str) -> bool:
        reservation = self._state.reservations.get(owner)
        if self._state.timetable.get(owner) or (reservation and reservation.is_promised):
            return False
        return self._queue.class_of(owner) is eq_class and eq_class.is_whole

    def _yielding_to(
        self, eq_class: EquivalenceClass, price: Price, behind: set[str]
    ) -> list[PlannedStart]:
        """Those that it outranks, and those that it has overtaken by coming to the queue.

        Nothing overtakes a larger workload whose start is its team's first, or has several GPUs.
        """
        state, head, found, teams = self._state, eq_class.head, [], set[str]()
        claimant = Claimant.of(state, eq_class.namespace, head.priority, price.with_closed)
        for planned in state.timetable:
            other, kept = self._claimant_of(planned), planned.reservation
            is_first = other.team.name not in teams
            teams.add(other.team.name)
            is_firm = (is_first or planned.is_large) and price.least.memory < planned.least_memory
            is_later = head.waiting_since >= int(kept.since)
            is_overtaken = planned.owner in behind and is_later and self._takes_turns(head, planned)
            if claimant.is_above(other) or (
                is_overtaken and not is_firm and not other.is_guaranteed
            ):
                found.append(planned)
        return found

    def _takes_turns(self, workload: Workload, planned: PlannedStart) -> bool:
        """Whether they have different users. One user's pods of one second are in order of name."""
        teams, namespace = self._state.teams, workload.asks.namespace
        if teams.of(namespace) is not teams.of(planned.namespace):
            return True
        user = users.user_of(teams, namespace, workload.labels)
        pods = (pod for pod, _ in planned.reservation.places if pod)
        return all(users.user_of(teams, planned.namespace, p.metadata.labels) != user for p in pods)

    def _claimant_of(self, planned: PlannedStart) -> Claimant:
        """As it would be judged with no start. Otherwise two could displace each other for ever."""
        state, queued = self._state, self._queue.class_of(planned.owner)
        if queued is None or queued.price is None:
            return Claimant.behind(state, planned.reservation)
        return Claimant.of(state, queued.namespace, queued.head.priority, queued.least_cost)

    def _has_enough_planned(
        self,
        namespace: str,
        price: Price,
        firm: Sequence[PlannedStart],
        yielding: Sequence[PlannedStart],
    ) -> bool:
        """Large starts keep GPUs from others, so past its first a team gets as many as holds may have.

        It may also take the places of those that yield to it, which would else go before their turn.
        """
        state, team = self._state, self._state.teams.of(namespace)
        kept = sum(p.gpus for p in firm if p.is_large and state.teams.of(p.namespace) is team)
        most = max(starvation.most_gpus(state), price.gpus)
        yielded = sum(planned.gpus for planned in yielding if planned.is_large)
        return price.gpus > 1 and kept + price.gpus > most + yielded

    def _search(
        self,
        eq_class: EquivalenceClass,
        before: float,
        choices: Sequence[Sequence[PlannedStart]],
        now: float,
    ) -> Steps[PlannedStart | None]:
        owner, found = eq_class.head_key, None
        self._searched_at[owner] = (self._state.version, now)
        job = Job(Search(self._state, eq_class, now).run(before, choices), self._cpu)
        try:
            # The workload may start, or go, while the search is paused.
            while eq_class.members and not job.done and job.seconds < _MAX_SEARCH_SECONDS:
                job.advance(0)
                yield
            found = job.result if job.done else None
        except InputError:
            pass  # the cycle tells the pod
        except Exception as error:  # whatever it is, the others must get their starts
            log.error("a start could not be planned", key=owner, exc_info=error)
        self._not_before[owner] = now + _SEARCH_REST * job.seconds
        self._remind(now + _AGAIN_SECONDS)
        return found

    def _adopt(
        self, found: PlannedStart, yielding: Sequence[PlannedStart], now: float
    ) -> Steps[None]:
        """Enters it, if it still fits, and drops those of `yielding` that it leaves no room."""
        state, owner = self._state, found.owner
        others = [p for p in state.timetable if p.owner != owner and p not in yielding]
        is_feasible = yield from feasibility.fits_among(state, found, others, now)
        if not is_feasible or not self._is_wanted(found):
            return
        state.timetable.put(found)
        if (held := state.reservations.get(owner)) and not held.is_promised:
            state.reservations.release(owner)
        self._queue.single_out(owner)
        others.append(found)
        for planned in (p for p in yielding if state.timetable.get(p.owner) is p):
            if (yield from feasibility.fits_among(state, planned, others, now)):
                others.append(planned)
            elif state.timetable.get(planned.owner) is planned:
                self._drop(planned)


def _alone(workload: Workload) -> EquivalenceClass:
    eq_class = EquivalenceClass(workload.asks, workload.key)
    eq_class.add(workload)
    return eq_class
