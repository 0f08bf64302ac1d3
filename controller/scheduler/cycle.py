"""The scheduling cycle: which workload goes next, and whether it starts, makes room or waits.

Nothing here holds its caller up for more than a few milliseconds. Work that takes longer is paused
and taken up again in a later cycle, after the quick work that has come meanwhile.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import structlog

from controller.scheduler import attempts, explaining, gang_placer, gangs, kept_room
from controller.scheduler.attempts import Attempt
from controller.scheduler.backfill import Backfill
from controller.scheduler.decisions import Admit, Decision, MakeRoom, Wait
from controller.scheduler.domains import Site
from controller.scheduler.planner import Planner
from controller.scheduler.preemption import plan
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preferences import Preferences
from controller.scheduler.queue import revisits
from controller.scheduler.queue.classes import EquivalenceClass, Outcome, RequeueOn, Unschedulable
from controller.scheduler.queue.order import is_slow
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.queue.revisits import Revisits
from controller.scheduler.state import ClusterState
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Job, Steps

log = structlog.get_logger()

SLICE_SECONDS = 0.004
LIMIT_SECONDS = 5.0
"""For one attempt, or one explanation, in a cluster of up to 1,000 nodes. It grows with larger ones."""
# Finding who has a pod's room costs more than its reason does. In a backlog, only the first get it.
_MAX_WITH_OCCUPANTS = 100
# While workloads are being decided, starts are planned in one slice for so many seconds.
_PLAN_EVERY_SECONDS = 0.05


class Scheduler:
    """Works through the queue. It changes nothing else, so each decision has to be assumed at once."""

    def __init__(self, state: ClusterState, queue: PendingQueue, cpu: Callable[[], float]) -> None:
        self._state = state
        self._queue = queue
        self._cpu = cpu
        self._revisits = Revisits(queue, state, kept_room.move)
        self.planner = Planner(state, queue, cpu)
        self._busy_since = math.inf
        """From when the planner has had to wait for the queue."""
        self._requeuing: Job[None] | None = None
        self._explained = 0
        """The classes that have been taken up since all were last explained."""

    def cycle(self, now: float) -> Iterator[tuple[Decision, float]]:
        """Decides until nothing is due or the slice is spent. Each decision comes with its seconds."""
        queue = self._queue
        for _ in self._rounds():
            # All whom a change could help are requeued first, so that they compete for what is new.
            if not self._requeue(now):
                return
            if self._plan(now):
                continue
            if not queue.active:
                return
            if (eq_class := queue.active.first()) is None:
                continue
            outcome, seconds = self._advance(eq_class, now)
            match outcome:
                case Admit():
                    queue.let_go(eq_class, [workload.key for workload in outcome.workloads])
                    yield outcome, seconds
                case MakeRoom():
                    queue.set_apart(
                        eq_class, outcome.reservation.owner, now + revisits.EVERY_SECONDS
                    )
                    yield outcome, seconds
                case Unschedulable():
                    queue.mark_inadmissible(eq_class, outcome)  # `explain` works out the reason
                    yield Wait(), seconds

    def _plan(self, now: float) -> bool:
        """Gives the planner a slice, if it is its turn and it has work."""
        if self._queue.active:
            self._busy_since = min(self._busy_since, now)
            if now < self._busy_since + _PLAN_EVERY_SECONDS:
                return False
        self._busy_since = math.inf
        return self.planner.advance(now, SLICE_SECONDS)

    def _schedule(self, eq_class: EquivalenceClass, now: float) -> Steps[Outcome | None]:
        """One pod's way, or one gang's. The outcome holds at the moment that it is returned.

        With None, it has to begin again.
        """
        state = self._state
        # 1. A gang waits until all its pods are there, or are known to come once these start.
        if eq_class.is_gang and (no_fit := self._obstacle(eq_class)):
            return Unschedulable(RequeueOn.NEVER, no_fit)
        if isinstance(failure := (yield from self._in_free_room(eq_class, now)), Admit):
            return failure
        # 5. No room is made for a pod whose ResourceQuota might then refuse the GPU that it got.
        is_metered = state.quota.resource_quotas.meter(eq_class.asks.charge)
        if is_metered and (yield from attempts.quota_refusal(state, eq_class.front(), max)):
            return dataclasses.replace(failure, by_quota=True)
        if not failure.calls_for_room or not self._revisits.may_preempt(eq_class, now):
            return failure
        # 6. Room is made for it, by moves, by evictions or by a reservation. Or else it waits.
        eq_class.begin_preemption(failure)
        price = yield from eq_class.priced(state.snapshot)
        preemptor = Preemptor.of(eq_class.head_key, eq_class.front(), price)
        obstacles, version = Obstacles(), state.version
        decision = yield from plan.make_room(state, preemptor, now, obstacles)
        # The head may have gone, or been overtaken, while the search was paused.
        is_usable = decision and (eq_class.owner or preemptor.key in eq_class.members)
        if not is_usable and eq_class.head_key != preemptor.key:
            return None
        eq_class.end_preemption(version, obstacles)
        self._revisits.remind(obstacles.retry_at)
        return decision or failure

    def _in_free_room(self, eq_class: EquivalenceClass, now: float) -> Steps[Admit | Unschedulable]:
        state, preferences = self._state, Preferences()
        reservation = state.room_kept_for(eq_class.head_key)
        places = reservation.places if reservation else ()
        hints = {pod.key: spot.node for pod, spot in places if pod and spot}
        backfill = Backfill(state, eq_class.namespace, eq_class.head_key, now)
        while True:
            # 2. Its budget and its quotas must allow the least that it could cost.
            members, among = eq_class.front(), eq_class.nodes_to_try
            if failure := (yield from attempts.refusal_by_limits(state, eq_class, members)):
                return failure
            if eq_class.asks.demand is None:
                return Admit((eq_class.head,))  # kube-scheduler chooses its GPUs
            # 3. It is placed in a fork of the snapshot, on the best GPUs that those limits allow.
            begin = functools.partial(
                Attempt, state, eq_class, among, hints, window=backfill.window
            )
            begin = functools.partial(begin, preferences=preferences)
            site = Site.of_free_room(state.snapshot, hints.values())
            tries = yield from gang_placer.place_gang(members, begin, site)
            attempt = tries[-1].placer
            if attempt.is_stale() or gangs.is_split(attempt.assignments):
                # With the same nodes first, a large gang is done before the cluster changes again.
                if eq_class.is_gang:
                    hints = {found.workload.key: found.node for found in attempt.assignments}
                continue
            # 4. If it fits, it starts, unless that would delay a planned start.
            if isinstance(outcome := attempt.outcome(), Admit):
                if (yield from backfill.objects_to(outcome.assignments)):
                    continue
                return outcome
            if eq_class.is_gang and preferences.give_way():
                continue  # one member's wish may have taken the only room of another
            if not (yield from backfill.give_way(eq_class.head.priority, eq_class.least_cost)):
                outcomes = (placing.placer.outcome() for placing in tries)
                return Unschedulable.of_all([o for o in outcomes if isinstance(o, Unschedulable)])

    def _obstacle(self, gang: EquivalenceClass) -> NoFit | None:
        # While room is kept for its late members, others of it have just been admitted.
        awaited = 0 if self._state.reservations.awaited_by(gang.owner) else gang.awaited_pods
        return gangs.obstacle(gang.members.values(), gang.needed, awaited)

    def explain(self, now: float) -> None:
        """Works out for one slice why classes wait."""
        queue = self._queue
        for _ in self._rounds():
            if not queue.to_explain:
                return
            if (eq_class := queue.to_explain.first()) is None:
                continue
            if (job := eq_class.explanation) is None:
                self._explained += 1
                steps = self._explain(eq_class, now, self._explained <= _MAX_WITH_OCCUPANTS)
                eq_class.set_explanation(job := Job(steps, self._cpu))
            queue.to_explain.charge(eq_class, job.advance(SLICE_SECONDS))
            no_fit = job.result if job.done else self._too_costly(job.seconds)
            if job.done or no_fit:
                eq_class.set_explanation(None)
                queue.to_explain.discard(eq_class)
                self._explained = self._explained if queue.to_explain else 0
            if no_fit:
                queue.report(eq_class, no_fit)

    def is_busy(self) -> bool:
        """Whether the next cycle has work to do already."""
        has_events = self._requeuing or self._queue.hints.has_events()
        return bool(self._queue.active or has_events or self.planner.is_busy)

    def due_at(self) -> float:
        """When a cycle will have work, if nothing changes."""
        return min(self._revisits.due_at(), self.planner.due_at())

    def restart_timers(self) -> None:
        self._revisits.restart()
        self.planner.restart()

    def _rounds(self) -> Iterator[None]:
        """One round, and more for as long as the slice lasts."""
        deadline = self._cpu() + SLICE_SECONDS
        yield
        while self._cpu() < deadline:
            yield

    def _requeue(self, now: float) -> bool:
        """Returns whether it has got through all the events and timers."""
        hints = self._queue.hints
        while True:
            if self._requeuing is None and hints.has_events():
                self._requeuing = Job(hints.handle_events(), self._cpu)
            elif self._requeuing is None and self._revisits.due_at() <= now:
                self._requeuing = Job(self._revisits.run(now), self._cpu)
            if (job := self._requeuing) is None:
                return True
            job.advance(SLICE_SECONDS)
            if not job.done:
                return False
            self._requeuing = None

    def _advance(self, eq_class: EquivalenceClass, now: float) -> tuple[Outcome | None, float]:
        """Gives the class's attempt one slice. Returns its outcome if it has one yet, and its time."""
        if (job := eq_class.attempt) is None:
            eq_class.set_attempt(job := Job(self._attempt(eq_class, now), self._cpu))
        seconds = job.advance(SLICE_SECONDS)
        outcome = job.result if job.done else None
        if job.done and outcome is None:
            eq_class.set_attempt(None)
        elif outcome is None and (no_fit := self._too_costly(job.seconds)):
            # A pod is not to blame for a preemption that takes too long, and may yet find free room.
            outcome = eq_class.failure_before_preemption or Unschedulable(RequeueOn.NEVER, no_fit)
        if isinstance(outcome, Unschedulable) and eq_class.failure_before_preemption:
            self._revisits.rest(eq_class, job.seconds, now)
        # A namespace pays for slow attempts and failed ones, never for quick ones that start a pod.
        if is_slow(job):
            self._queue.active.charge(eq_class, seconds)
        elif isinstance(outcome, Unschedulable):
            self._queue.active.charge(eq_class, job.seconds)
        return outcome, job.seconds

    def _attempt(self, eq_class: EquivalenceClass, now: float) -> Steps[Outcome | None]:
        """None if there is no outcome yet. Once a class is priced, its turn may not have come after all."""
        try:
            if self._state.teams.budgeted and eq_class.price is None and eq_class.is_whole:
                yield from eq_class.priced(self._state.snapshot)
                return None
            self._queue.begin_attempt(eq_class)
            return (yield from self._schedule(eq_class, now))
        except Exception as error:  # whatever it is, the other classes must go on
            return Unschedulable(RequeueOn.HARDWARE, _failure(eq_class, error))

    def _explain(
        self, eq_class: EquivalenceClass, now: float, names_occupants: bool
    ) -> Steps[NoFit | None]:
        try:
            yield from self._queue.hints.measure(eq_class)
            return (yield from explaining.why_waiting(eq_class, self._state, now, names_occupants))
        except Exception as error:  # whatever it is, the other classes must go on
            return _failure(eq_class, error)

    def _too_costly(self, seconds: float) -> NoFit | None:
        limit = LIMIT_SECONDS * max(1, self._state.snapshot.node_count / 1000)
        if seconds <= limit:
            return None
        text = f"placing it takes more than {limit:g} s of work; simplify its selectors and constraints"
        return NoFit(Reason.TOO_COSTLY, (text,))


def _failure(eq_class: EquivalenceClass, error: Exception) -> NoFit:
    if isinstance(error, InputError):
        return NoFit.of(error)
    log.error("placement failed", key=eq_class.head.key, exc_info=error)
    text = "the controller failed to place this pod; its log says why"
    return NoFit(Reason.INTERNAL_ERROR, (text,))
