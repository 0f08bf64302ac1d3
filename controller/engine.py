"""The one way in to the scheduler: submit, decide, assume and explain.

The leader and `kubectl gpu fit` run a `LiveEngine` on a copy of a cluster, and `kubectl gpu simulate`
runs an `Engine` on a trace. Nothing here writes to the API. Callers outside the controller also take
from here the types in which the engine is asked and answers.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator

from controller.cache import Cache
from controller.cache.pod_states import Phase
from controller.cache.watches import Watches
from controller.scheduler import awaited
from controller.scheduler.cycle import Scheduler
from controller.scheduler.decisions import Admit, Decision, Eviction, EvictionReason, MakeRoom, Wait
from controller.scheduler.events import PodDue, WorkloadSubmitted
from controller.scheduler.placement import free_room
from controller.scheduler.placement.demand import (
    Demand,
    DeviceNeeds,
    NodeNeeds,
    Option,
    Request,
    one_copy,
)
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import (
    NodeState,
    Occupancy,
    gpu_infos_of,
    occupancy_of,
)
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.scoring import BestFit, FirstFit, Score, Scorer
from controller.scheduler.queue import successors
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.quota import costs, faults
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.ceilings import ceiling_of
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.costs import of_plan as cost_of_plan
from controller.scheduler.quota.organisation import Organisation, teams_of
from controller.scheduler.quota.resource_quotas import Scope, covers
from controller.scheduler.quota.teams import Team, gpus_text
from controller.scheduler.quota.users import label_of as user_label_of
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState, Lookups, Tuning
from controller.scheduler.timetable import PlannedStart
from controller.scheduler.workload import (
    Assignment,
    Membership,
    NodeHistory,
    PodClaims,
    Rank,
    Reach,
    SchedulingKey,
    Workload,
)
from gpu_core import names
from gpu_core.api import budget, hold, suspension
from gpu_core.api.hold import HoldRecord
from gpu_core.api.suspension import Cause, Step
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, batches

# fmt: off
__all__ = [
    "FREE", "Account", "Admit", "Assignment", "BestFit", "Cache", "Cost", "Demand", "DeviceNeeds", "Engine",
    "Eviction", "EvictionReason", "FirstFit", "Fragmentation", "LiveEngine", "Lookups", "MakeRoom",
    "Membership", "NodeHistory", "NodeNeeds", "NodeState", "Occupancy", "Option", "Organisation",
    "PlacedPod", "Plan", "PodClaims", "Rank", "Reach", "Request", "SchedulingKey", "Scope", "Score", "Scorer",
    "Team", "Tuning", "Watches", "Workload", "ceiling_of", "cost_of_plan", "costs", "covers", "faults",
    "free_room", "gpu_infos_of", "gpus_text", "occupancy_of", "one_copy", "teams_of", "user_label_of",
]
# fmt: on


def _won_by(admit: Admit) -> Purpose | None:
    """The purpose of its reservation, if pods were evicted for that."""
    purpose = admit.reservation.purpose if admit.reservation else None
    return purpose if purpose and purpose.evicts else None


class Engine:
    """The scheduler with its queue. Each decision is booked before the next one is made."""

    def __init__(self, state: ClusterState, cpu: Callable[[], float]) -> None:
        self.state = state
        self.queue = PendingQueue(state)
        self._scheduler = Scheduler(state, self.queue, cpu)

    @staticmethod
    def offline(
        scorer: Scorer,
        nodes: Iterable[NodeState],
        tuning: Tuning,
        lookups: Lookups,
        cpu: Callable[[], float] = lambda: 0,
    ) -> "Engine":
        """An engine with no API behind it. A clock that stands still gives it all the time it needs."""
        snapshot = Snapshot(scorer)
        engine = Engine(ClusterState(snapshot, tuning, lookups), cpu)
        for node in nodes:
            snapshot.put_node(node)
        return engine

    def submit(self, workload: Workload, *, is_new: bool = True) -> None:
        """Queues a workload. The scorer learns from each new one what kinds of room to leave."""
        if is_new:
            self.learn(workload)
        self.queue.add(workload)
        self.state.events.publish(WorkloadSubmitted())

    def learn(self, workload: Workload) -> None:
        # A pod that only joins allocated claims says nothing of the room that pods need.
        if workload.asks.demand and (workload.claims.unallocated or not workload.claims.allocated):
            self.state.snapshot.scorer.observe(workload.asks.demand)

    def withdraw(self, key: str) -> None:
        self.queue.remove(key)

    def decide(self, now: float) -> Iterator[tuple[Decision, float]]:
        """Runs the cycle for one slice. Each decision comes assumed, and with the seconds it took."""
        self.state.history.advance(now)
        for decision, seconds in self._scheduler.cycle(now):
            if isinstance(decision, MakeRoom):
                self._assume_room(decision, now)
            elif isinstance(decision, Admit):
                stands = self._assume_start(decision, now)
                self._keep_room(decision, now, stands=stands)
                decision = decision.without_awaited() if stands else Wait()
            yield decision, seconds
        self.state.history.advance(now)

    def explain(self, now: float) -> None:
        """Works out for one slice why pods wait. `queue.no_fit` then has the answers."""
        self._scheduler.explain(now)

    def plan(self, now: float) -> Steps[None]:
        """A round of planning starts, for a caller that cannot wait until the cycle gets to it."""
        return self._scheduler.planner.run(now)

    def keep_starts(self) -> None:
        """Brings none forward. It is for a copy, which cannot know when the leader next tries that."""
        self._scheduler.planner.keep_starts()

    def is_busy(self) -> bool:
        return self._scheduler.is_busy()

    def due_at(self) -> float:
        return self._scheduler.due_at()

    def _assume_start(self, admit: Admit, now: float) -> bool:
        """Returns whether the decision stands."""
        snapshot = self.state.snapshot
        if admit.reservation:
            self.state.reservations.release(admit.reservation.owner)
        for planned in filter(None, (self.state.timetable.of_pod(w.key) for w in admit.workloads)):
            self.state.timetable.release(planned.owner)
        for workload in () if admit.assignments else admit.workloads:
            self.state.quota.resource_quotas.put(workload.key, workload.asks.charge)
        for workload, plan in admit.assignments:
            if workload.is_awaited:
                snapshot.add(plan)  # for a moment, as each plan builds on those before it
                continue
            if charge := workload.asks.charge:
                self.state.quota.resource_quotas.put(workload.key, charge.under(plan))
            claim_keys = [claim.key for claim in workload.claims.unallocated]
            if workload.is_resuming:
                self._assume_resumed(workload, plan, _won_by(admit), now)
                continue
            snapshot.add(plan, claim_keys, is_unevictable=workload.asks.is_unevictable)
            if placed := workload.placed_on(plan.node.name, now):
                if won_by := _won_by(admit):
                    placed = dataclasses.replace(placed, won_by=won_by.value)
                snapshot.put_pod(workload.key, placed)
        return True

    def _assume_resumed(
        self, workload: Workload, plan: Plan, won_by: Purpose | None, now: float
    ) -> None:
        snapshot = self.state.snapshot
        if placed := snapshot.neighbours.get(workload.key):
            won = won_by.value if won_by else None
            resumed = dataclasses.replace(placed, is_suspended=False, resumed_at=now, won_by=won)
            snapshot.put_pod(workload.key, resumed)
        claim_key, is_unevictable = workload.claims.unallocated[0].key, workload.asks.is_unevictable
        snapshot.rebook(plan.node.name, claim_key, plan.booked(), is_unevictable=is_unevictable)

    def _keep_room(self, admit: Admit, now: float, *, stands: bool) -> None:
        """Turns the bookings of awaited members into reservations."""
        for assignment in (found for found in admit.assignments if found.workload.is_awaited):
            self.state.snapshot.remove(assignment.plan)
            if stands:
                self.state.reservations.put(
                    awaited.reservation_for(assignment, _won_by(admit), now)
                )

    def _assume_room(self, decision: MakeRoom, now: float) -> None:
        for weaker in decision.yielded:
            self.give_up(weaker)
        self.state.reservations.put(decision.reservation)
        for eviction in (*decision.evictions, *decision.broken_gangs):
            self.assume_eviction(eviction, now)
        for pod, suspends_by in decision.hurried:
            self._hurry(pod, suspends_by)

    def _hurry(self, pod: Pod, suspends_by: float) -> None:
        """Gives a suspension that is under way less time."""
        snapshot = self.state.snapshot
        if (placed := snapshot.neighbours.get(pod.key)) and placed.suspends_by is not None:
            snapshot.put_pod(pod.key, dataclasses.replace(placed, suspends_by=suspends_by))
            snapshot.renew(placed.node)

    def assume_eviction(self, eviction: Eviction, now: float) -> None:
        """Counts its pods as leaving or as being suspended, and reserves room for a replacement."""
        snapshot = self.state.snapshot
        if eviction.replacement:
            self.state.reservations.put(eviction.replacement)
        for pod in eviction.pods:
            if placed := snapshot.neighbours.get(pod.key):
                if eviction.suspends_by is None:
                    placed = dataclasses.replace(placed, ends_by=eviction.end_of(pod, now))
                else:
                    placed = dataclasses.replace(placed, suspends_by=eviction.suspends_by)
                snapshot.put_pod(pod.key, placed)
                snapshot.renew(placed.node)

    def keep_for_successor(self, placed: PlacedPod, now: float) -> None:
        """For a pod that has ended in room which evictions made."""
        if kept := successors.reservation_for(placed, self.state, now):
            self.state.reservations.put(kept)
            for rival in successors.rivals_for(kept, self.state, self.queue.classes()):
                self.queue.requeue(rival.head_key)

    def give_up(self, reservation: Reservation) -> None:
        """Ends a reservation, and lets its owner look for other room."""
        self.state.reservations.release(reservation.owner)
        self.queue.requeue(reservation.owner)


class LiveEngine(Engine):
    """An engine on a cache. What it assumes is booked there too, and so outlasts a node's rebuilding."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.state, cache.clock.cpu)
        self.cache = cache

    def restore_reservations(self) -> Steps[None]:
        """Books those that are stored in pods which still wait, and takes over the teams' deadlines.

        It must come before the first cycle.
        """
        now = self.cache.clock.seconds()
        found: dict[str, list[tuple[Pod, HoldRecord]]] = {}
        for batch in batches(self.cache.watches.pods.items.values(), 512):
            for pod in batch:
                is_placed = self.state.snapshot.neighbours.get(pod.key) and not pod.spec.node_name
                is_pending = pod.status.phase == "Pending" and not is_placed
                if (record := hold.read(pod)) and (
                    is_pending or self.cache.pods.asks_to_resume(pod)
                ):
                    found.setdefault(record.owner, []).append((pod, record))
            yield
        for parts in found.values():
            if parts[0][1].purpose == hold.PLANNED:
                self.state.timetable.put(PlannedStart.from_records(parts, self.state.snapshot, now))
            else:
                reservation = Reservation.from_records(parts, self.state.snapshot, now)
                self.state.reservations.put(reservation)
            yield
        for name, stored in self.cache.watches.budgets.items.items():
            if team := self.state.teams.budgeted.get(name):
                self.state.history.restore(team, stored.status, now)
            if since := budget.waiting_since_in(stored.status):
                self.state.deadlines.restore(name, since.timestamp(), now)

    def shift_clock(self, seconds: float) -> None:
        """For a wall clock that has been set: all that was due in a while still is."""
        self.state.deadlines.shift(seconds)
        self.state.history.shift(seconds)
        self.state.reservations.shift(seconds)
        self.state.timetable.shift(seconds)
        self.state.endings.forget(self.cache.clock.seconds())
        self.cache.pods.shift(seconds)
        self.cache.ledger.shift(seconds)
        self.cache.keeper.shift(seconds)
        self._scheduler.restart_timers()

    def submit(self, workload: Workload, *, is_new: bool = True) -> None:
        """Queues a pod, unless it has gone or been admitted while it was being resolved."""
        pod = self.cache.watches.pods.get(workload.key)
        if pod and not pod.finished and self.cache.pods.get(pod).phase is not Phase.ASSUMED:
            super().submit(workload, is_new=is_new)

    def _assume_start(self, admit: Admit, now: float) -> bool:
        cache = self.cache
        if admit.resumes:
            return self._assume_resuming(admit, now)
        super()._assume_start(admit, now)
        # The snapshot is now rebuilt from what really holds, which also undoes a stale decision.
        for assignment in admit.assignments:
            cache.keeper.recheck_node(assignment.node)
        admit = admit.without_awaited()
        for workload in admit.workloads:
            cache.keeper.recheck_pod(workload.key)
            cache.events.publish(PodDue(workload.key))
        pods = list(filter(None, map(self._unchanged_pod, admit.workloads)))
        if len(pods) < len(admit.workloads):
            return False
        if not admit.assignments:
            cache.pods.of(pods[0]).delegate()
        for pod, assignment in zip(pods, admit.assignments, strict=False):
            for claim, grants in assignment.grants():
                cache.ledger.assume(claim, grants)
            state, limit = cache.pods.of(pod), assignment.workload.asks.time_limit
            state.assume(pod, assignment.node, _won_by(admit), limit, cache.clock.now())
            cache.others.promise(assignment)
        return True

    def _assume_resuming(self, admit: Admit, now: float) -> bool:
        cache, (workload,) = self.cache, admit.workloads
        pod = cache.watches.pods.get(workload.key)
        cache.keeper.recheck_pod(workload.key)
        cache.events.publish(PodDue(workload.key))
        found = cache.pods.suspension_of(pod) if pod else None
        is_same = pod and workload.pod and pod.metadata.uid == workload.pod.metadata.uid
        if not (pod and found and is_same and cache.pods.asks_to_resume(pod)):
            return False
        cache.pods.of(pod).resume(found.resuming(now), _won_by(admit))
        cache.keeper.placed_pods.resume(pod)
        cache.keeper.recheck_node(pod.spec.node_name)
        return super()._assume_start(admit, now)

    def _unchanged_pod(self, workload: Workload) -> Pod | None:
        """The pod as it is now, unless it or its claims have changed since it was resolved."""
        cache, claims = self.cache, workload.claims
        pod, old = cache.watches.pods.get(workload.key), workload.pod
        if not pod or not old or pod.finished or cache.pods.get(pod).phase is Phase.ASSUMED:
            return None
        if pod.metadata.uid != old.metadata.uid or pod.spec.node_name != old.spec.node_name:
            return None
        # The edit of a budget that lets it start reaches the cycle before the pod is resolved again.
        if workload.terms and workload.terms != cache.resolver.terms_of(pod):
            return None
        # Its gang may have been evicted since, and must then start again as a whole.
        if workload.membership and not workload.unstarted_gang:
            with contextlib.suppress(InputError):
                if (membership := cache.gangs.membership(pod)) and membership.needed:
                    return None
        if cache.others.promised_to_others(claims.foreign, pod.key) != claims.promised:
            return None
        for claim, allocated in (*claims.allocated, *((c, None) for c in claims.unallocated)):
            if cache.ledger.is_being_written(claim) or cache.ledger.get(claim) != allocated:
                return None
        return pod if all(map(cache.watches.still_unallocated, claims.numbered())) else None

    def assume_eviction(self, eviction: Eviction, now: float) -> None:
        super().assume_eviction(eviction, now)
        if eviction.suspends_by is not None:
            (pod,), pods = eviction.pods, self.cache.pods
            cause = Cause.IDLE if eviction.reason is EvictionReason.IDLE else Cause.PREEMPTED
            last = pods.suspension_of(self.cache.watches.pods.get(pod.key) or pod)
            step = suspension.begin(last, cause, now, eviction.suspends_by, eviction.ends_by)
            pods.of(pod).propose_suspension(step)
            return
        for pod in eviction.pods:
            self.cache.pods.of(pod).leave(eviction.end_of(pod, now))
        for key in {key for pod in eviction.pods for key in pod.used_claim_keys()}:
            users = self.state.snapshot.neighbours.using_claim(key)
            self.cache.ledger.vacate(key, max((user.ends_by or now for user in users), default=now))

    def _hurry(self, pod: Pod, suspends_by: float) -> None:
        super()._hurry(pod, suspends_by)
        current, pods = self.cache.watches.pods.get(pod.key), self.cache.pods
        if current and (found := pods.suspension_of(current)) and found.step is Step.SUSPENDING:
            state, sooner = pods.of(current), found.due_by(suspends_by)
            (state.propose_suspension if state.proposed_step else state.decide_step)(sooner)
            self.cache.events.publish(PodDue(pod.key))

    def forget_eviction(self, eviction: Eviction) -> None:
        """Takes back an eviction that has not happened."""
        if eviction.suspends_by is not None:
            self.cache.pods.of(eviction.pods[0]).call_off_suspension()
            self.cache.events.publish(PodDue(eviction.pods[0].key))
            return
        if eviction.replacement:
            self.state.reservations.release(eviction.replacement.owner)
        for pod in eviction.pods:
            was_leaving = self.cache.pods.get(pod).ends_by is not None
            self.cache.pods.of(pod).stay()
            self.cache.ledger.keep(pod.used_claim_keys())
            for key in pod.used_claim_keys():
                self.cache.keeper.recheck_pods_of(key)
            # A leaving pod is out of the queue, and has no timers. Its Job may have to get it back.
            if was_leaving or names.JOB_FINALIZER in pod.metadata.finalizers:
                self.cache.events.publish(PodDue(pod.key))
