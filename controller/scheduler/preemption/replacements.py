"""Finds new room for the victims that must not simply lose theirs."""

from collections.abc import Mapping, Sequence

from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.preemption.draft import place_in_free_room
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Victim, VictimSet
from controller.scheduler.preferences import Preferences
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Account
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Assignment, Workload
from gpu_core.runtime.steps import Steps

# Each different demand costs a look at every node.
_MAX_DEMANDS = 64


def book(
    trial: Snapshot,
    workload: Workload,
    account: Account,
    preferences: Preferences,
    also_barred: Sequence[Veto] = (),
) -> Steps[Assignment | None]:
    """Books a replacement in the trial, if it fits and the account can afford it."""
    steps = place_in_free_room(
        trial, workload, workload.demand, account.affords, also_barred, preferences=preferences
    )
    if (plan := (yield from steps)) is None:
        return None
    assignment = Assignment(workload, plan)
    assignment.come(trial)
    return assignment


def reservation_for(
    victim: Victim, new: Assignment, now: float, until: float
) -> Reservation | None:
    """The reservation that keeps a moved pod's new room for its replacement."""
    meta = victim.pods[0].pod.metadata
    if meta.owner is None:
        return None
    return Reservation(
        meta.uid,
        meta.namespace,
        victim.priority,
        Purpose.REPLACEMENT,
        (ReservedSpot(None, new.plan.spot),),
        costs.of_plan(new.plan),
        now,
        until,
        parent_uid=meta.owner.uid,
    )


class Replacements:
    """Places victims' replacements during one preemption, and remembers what each would ask for."""

    def __init__(self, policy: PreemptionPolicy) -> None:
        self._policy = policy
        self._workloads: dict[Victim, Workload | None] = {}
        self._preferences = Preferences()
        self._has_room: dict[Demand, bool] = {}

    def _workload_for(self, victim: Victim) -> Steps[Workload | None]:
        if victim not in self._workloads:
            pod, found = victim.pods[0], None
            # A pod with no owner is not replaced, and a gang cannot be promised its room pod by pod.
            if len(victim.pods) == 1 and pod.pod.would_be_recreated and not pod.gang:
                found = yield from self._policy.state.lookups.replacement_of(pod)
            self._workloads[victim] = found
        return self._workloads[victim]

    def is_possible(self, victim: Victim) -> Steps[bool]:
        """Whether it would fit a second time, with nothing else changed."""
        workload = yield from self._workload_for(victim)
        if workload is None or (demand := workload.asks.demand) is None:
            return False
        if demand not in self._has_room and len(self._has_room) < _MAX_DEMANDS:
            self._has_room[demand] = bool((yield from self._policy.forecast.snapshot.place(demand)))
        return self._has_room.get(demand, False)

    def _book(self, trial: Snapshot, victim: Victim, taken: VictimSet) -> Steps[Assignment | None]:
        policy = self._policy
        if (workload := (yield from self._workload_for(victim))) is None:
            return None
        if (team := policy.state.teams.of(victim.namespace)) is policy.team:
            account = policy.account.minus(taken.own).plus(policy.preemptor.price.least)
        else:
            account = policy.account_of(team)
        return (yield from book(trial, workload, account.minus(victim.cost), self._preferences))

    def find(
        self, trial: Snapshot, taken: VictimSet, known: Mapping[Victim, Assignment]
    ) -> Steps[dict[Victim, Assignment] | None]:
        """Books the replacements that are needed beyond the `known` ones. None if one has no room."""
        found = {}
        for victim in sorted(taken.moved, key=lambda victim: -victim.cost.memory):
            if victim not in known:
                if (assignment := (yield from self._book(trial, victim, taken))) is None:
                    return None
                found[victim] = assignment
        for name in taken.losses if self._policy.this_pass.refills else ():
            if (more := (yield from self._refill(trial, taken, name, known))) is None:
                return None
            found |= more
        return found

    def _refill(
        self, trial: Snapshot, taken: VictimSet, name: str, known: Mapping[Victim, Assignment]
    ) -> Steps[dict[Victim, Assignment] | None]:
        """Replaces a team's victims until none of the rest is within its guarantee.

        One that was would take its room back, and the two teams would evict each other for ever.
        """
        team, loss = self._policy.state.teams.named(name), taken.losses[name]
        used = sum((costs.of_plan(known[v].plan) for v in loss.running if v in known), loss.left)
        found, stranded, covers = {}, [], self._policy.account_of(team).guarantee.covers
        for victim in sorted(loss.running, key=lambda victim: -victim.cost.memory):
            if victim not in known and covers(used + victim.cost):
                if assignment := (yield from self._book(trial, victim, taken)):
                    found[victim] = assignment
                    used += costs.of_plan(assignment.plan)
                else:
                    stranded.append(victim)
        return None if any(covers(used + v.cost) for v in stranded) else found
