"""The scheduling cycle: which workload goes next, and whether it starts, makes room or waits.

Nothing here holds its caller up for more than a few milliseconds. Work that takes longer is paused
and taken up again in a later cycle, after the quick work that has come meanwhile.
"""

import dataclasses
from collections.abc import Callable, Iterator

from controller.scheduler import attempts, explaining
from controller.scheduler.preemption import plan, starvation
from controller.scheduler.preemption.preemptor import MakeRoom, Obstacles, Preemptor
from controller.scheduler.queue import revisits
from controller.scheduler.queue.classes import (
    EquivalenceClass,
    Hit,
    Outcome,
    Planning,
    RequeueOn,
    Unschedulable,
)
from controller.scheduler.queue.order import is_slow
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.queue.revisits import Revisits
from controller.scheduler.quota import resource_quotas
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Admit, Start, Wait
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.runtime.steps import Job, Steps

CpuClock = Callable[[], float]
Decision = Admit | MakeRoom | Wait

BUDGET_SECONDS = 0.004
LIMIT_SECONDS = 5.0
"""For one try, or one explanation, in a cluster of up to 1,000 nodes. It grows with larger ones."""
# After a planning in vain, a line rests for this many times as long as that took.
_REST_FACTOR = 20
# Finding who has a line's room costs more than its reason does. In a backlog, only the first get it.
_MAX_WITH_HOLDERS = 100


class Scheduler:
    """`now` is always in seconds of the wall clock, as the times in objects are."""

    def __init__(self, state: ClusterState, cpu: CpuClock) -> None:
        self.state = state
        self.queue = PendingQueue(state)
        self.revisits = Revisits(self.queue, state)
        self._cpu = cpu
        self._explained = 0
        """The lines that have been taken up since all were last explained."""

    def cycle(self, now: float) -> Iterator[Decision]:
        """Decides until nothing is due or the budget is spent. Act on each decision as it comes."""
        queue = self.queue
        for _ in self._rounds():
            # 1. Make those lines due whose inputs have changed, so that all compete for what is new.
            if not self._wake(now):
                return
            # 2. Take the first of them, in the order of teams, priority and age.
            if (eq_class := queue.to_try.first()) is None:
                return
            # 3. Place its head, or its gang, in a fork. If it does not fit, look for room to make.
            outcome, seconds = self._try(eq_class, now)
            # 4. Book the decision before anything else is decided. The caller sees to the writes.
            match outcome:
                case Hit(starts):
                    yield self._admit(eq_class, starts, now, seconds)
                case MakeRoom():
                    self._make_room(eq_class, outcome, now)
                    yield dataclasses.replace(outcome, seconds=seconds)
                case Unschedulable():
                    # 5. Or park the line. The reason is worked out later, by `explain`.
                    queue.park(eq_class, outcome)
                    yield Wait(seconds)

    def explain(self, now: float) -> Iterator[str]:
        """Works out for one budget why lines wait. Yields each pod that has something to be told."""
        queue = self.queue
        for _ in self._rounds():
            if (eq_class := queue.to_explain.first()) is None:
                return
            if eq_class.explaining is None:
                self._explained += 1
                names_holders = self._explained <= _MAX_WITH_HOLDERS
                steps = explaining.explain_miss(eq_class, queue, self.state, now, names_holders)
                eq_class.explaining = Job(steps, self._cpu)
            job = eq_class.explaining
            queue.to_explain.charge(eq_class, job.advance(BUDGET_SECONDS))
            no_fit = job.result if job.done else _over_limit(job.seconds, self.state.snapshot)
            if job.done or no_fit:
                eq_class.explaining = None
                queue.to_explain.discard(eq_class)
                self._explained = self._explained if queue.to_explain else 0
            if no_fit:
                yield from queue.tell(eq_class, no_fit)

    def is_busy(self) -> bool:
        """Whether the next cycle has work to do already."""
        return bool(self.queue.to_try or self.queue.waking or self.queue.has_changes())

    def _rounds(self) -> Iterator[None]:
        """One round, and more for as long as the budget lasts."""
        deadline = self._cpu() + BUDGET_SECONDS
        yield
        while self._cpu() < deadline:
            yield

    def _wake(self, now: float) -> bool:
        """Returns whether it has got through all the changes."""
        queue = self.queue
        while True:
            if queue.waking is None and queue.has_changes():
                queue.waking = Job(queue.wake_for_changes(), self._cpu)
            elif queue.waking is None and self.revisits.due_at() <= now:
                queue.waking = Job(self.revisits.run(now), self._cpu)
            if (job := queue.waking) is None:
                return True
            job.advance(BUDGET_SECONDS)
            if not job.done:
                return False
            queue.waking = None

    def _try(self, eq_class: EquivalenceClass, now: float) -> tuple[Outcome | None, float]:
        """Gives the line's try one slice. Returns its outcome if it has one yet, and its time so far."""
        queue = self.queue
        if eq_class.trying is None:
            eq_class.trying = Job(self._steps_of_try(eq_class, now), self._cpu)
        job = eq_class.trying
        seconds = job.advance(BUDGET_SECONDS)
        outcome = job.result if job.done else None
        if job.done and outcome is None:
            eq_class.trying = None
        elif outcome is None and (no_fit := _over_limit(job.seconds, self.state.snapshot)):
            # A pod is not to blame for a planning that takes too long, and may yet find free room.
            outcome = eq_class.missed_before_planning or Unschedulable(RequeueOn.NEVER, no_fit)
        if isinstance(outcome, Unschedulable) and eq_class.missed_before_planning:
            eq_class.planning.seconds = job.seconds
            eq_class.planning.not_before = now + max(
                revisits.EVERY_SECONDS, _REST_FACTOR * job.seconds
            )
        # A namespace pays for slow tries and failed ones, and never for quick ones that start a pod.
        if is_slow(job):
            queue.to_try.charge(eq_class, seconds)
        elif isinstance(outcome, Unschedulable):
            queue.to_try.charge(eq_class, job.seconds)
        return outcome, job.seconds

    def _steps_of_try(self, eq_class: EquivalenceClass, now: float) -> Steps[Outcome | None]:
        """None if it has only priced the line, whose turn may not have come after all."""
        state, eq_class.missed_before_planning = self.state, None
        try:
            is_whole = len(eq_class.members) >= eq_class.needed
            if (
                eq_class.price is None
                and is_whole
                and state.teams.of(eq_class.scheduling_key.namespace).guaranteed
            ):
                yield from attempts.price_of(eq_class, state)
                return None
            self.queue.begin_try(eq_class)
            outcome = yield from attempts.place_front(eq_class, state)
            if isinstance(outcome, Hit) or not outcome.calls_for_room or outcome.by_quota:
                return outcome
            if now < eq_class.planning.not_before or not revisits.has_prospects(
                eq_class, state, now
            ):
                return outcome
            eq_class.missed_before_planning = outcome
            return (yield from self._plan(eq_class, now)) or outcome
        except Exception as error:  # whatever it is, the other lines must go on
            return Unschedulable(RequeueOn.HARDWARE, attempts.failure(eq_class, error))

    def _plan(self, eq_class: EquivalenceClass, now: float) -> Steps[MakeRoom | None]:
        state, obstacles = self.state, Obstacles()
        price = yield from attempts.price_of(eq_class, state)
        preemptor, version = Preemptor.of(eq_class.head_key, eq_class.front(), price), state.version
        decision = yield from plan.make_room(state, preemptor, now, obstacles)
        eq_class.planning = Planning(version, obstacles=obstacles)
        self.revisits.remind(obstacles.retry_at)
        # The head may have gone while the planning was paused.
        return decision if eq_class.head_key == preemptor.key else None

    def _admit(
        self, eq_class: EquivalenceClass, starts: tuple[Start, ...], now: float, seconds: float
    ) -> Admit:
        state, queue, owner = self.state, self.queue, eq_class.head_key
        reservation = state.reservations.release(owner)
        purpose = reservation.purpose if reservation else None
        state.reservations.backoffs.pop(owner, None)
        for workload, found in starts:
            if workload.scheduling_key.charge:
                state.quotas.put(
                    workload.key, resource_quotas.under(workload.scheduling_key.charge, found)
                )
            if found:
                state.snapshot.add(found, [claim.key for claim in workload.claims.unallocated])
                if placed := workload.placed_on(found.node.name, now):
                    if purpose and purpose.evicts:
                        placed = dataclasses.replace(placed, won_by=purpose.value)
                    state.snapshot.put_pod(workload.key, placed)
        queue.let_go(eq_class, [workload.key for workload, _ in starts])
        return Admit(starts, seconds, purpose)

    def _make_room(self, eq_class: EquivalenceClass, decision: MakeRoom, now: float) -> None:
        state, snapshot = self.state, self.state.snapshot
        for reservation in decision.yielded:
            state.reservations.release(reservation.owner)
            if loser := self.queue.line_for(reservation.owner):
                self.queue.wake(loser, None)
        load = starvation.load_under(decision.reservation, snapshot)
        state.reservations.put(dataclasses.replace(decision.reservation, load_at_start=load))
        for eviction in decision.evictions:
            if eviction.replacement:
                state.reservations.put(eviction.replacement)
            for pod in eviction.pods:
                ends_by = now + pod.pod.spec.termination_grace_period_seconds
                snapshot.put_pod(pod.key, dataclasses.replace(pod, ends_by=ends_by))
                state.vacating.update(pod.claim_keys)
        for name in {pod.node for eviction in decision.evictions for pod in eviction.pods}:
            snapshot.renew(name)
        self.queue.set_head_apart(eq_class).planning = Planning(
            not_before=now + revisits.EVERY_SECONDS
        )


def _over_limit(seconds: float, snapshot: Snapshot) -> NoFit | None:
    limit = LIMIT_SECONDS * max(1, snapshot.node_count / 1000)
    text = f"placing it takes more than {limit:g} s of work; simplify its selectors and constraints"
    return NoFit(Reason.TOO_COSTLY, (text,)) if seconds > limit else None
