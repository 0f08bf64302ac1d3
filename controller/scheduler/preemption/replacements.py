"""Finds new room for the victims that must not simply lose theirs."""

import functools
from collections.abc import Callable, Mapping, Sequence

from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.preemption.draft import Draft, place_in_free_room
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Loss, Victim, VictimSet
from controller.scheduler.preferences import Preferences
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.costs import Cost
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
    suits: Callable[[Cost], bool] | None,
    preferences: Preferences,
    also_barred: Sequence[Veto] = (),
) -> Steps[Assignment | None]:
    """Books a replacement in the trial, if it fits on GPUs that suit it and that it can afford."""

    def affords(cost: Cost) -> bool:
        return account.affords(cost) and (suits is None or suits(cost))

    steps = place_in_free_room(
        trial, workload, workload.demand, affords, also_barred, preferences=preferences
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
            policy, pod, found = self._policy, victim.pods[0], None
            # A pod with no owner is not replaced, and a gang cannot be promised its room pod by pod.
            is_replaced = len(victim.pods) == 1 and pod.pod.would_be_recreated and not pod.gang
            if is_replaced and (
                policy.is_guaranteed or (yield from policy.window.allows_move(pod, victim.cost))
            ):
                found = yield from policy.state.lookups.replacement_of(pod)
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

    def _book(
        self,
        trial: Snapshot,
        victim: Victim,
        taken: VictimSet,
        suits: Callable[[Cost], bool] | None = None,
    ) -> Steps[Assignment | None]:
        policy = self._policy
        if (workload := (yield from self._workload_for(victim))) is None:
            return None
        if (team := policy.state.teams.of(victim.namespace)) is policy.team:
            account = policy.account
        else:
            account = policy.rights.account_of(team)
        # The levels that it shares with the preemptor have to afford both.
        change = [(policy.preemptor.namespace, policy.preemptor.price.least - taken.own)]
        account = account.changed(policy.state.quota.by_level(change)).changed(taken.of_relatives)
        account = account.minus(victim.cost)
        # On a type that it is not guaranteed, it would be a borrower.
        suits = suits or account.as_guaranteed_as(victim.cost)
        return (yield from book(trial, workload, account, suits, self._preferences))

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
        if not self._policy.this_pass.refills:
            return found
        more = yield from self._refill(trial, taken, known)
        return None if more is None else found | more

    def leave_enough_for(self, draft: Draft) -> bool:
        """Whether the limits allow the preemptor beside all the moved pods on their new GPUs.

        Each was placed by itself, and before the preemptor's real cost was known.
        """
        policy, moved = self._policy, draft.taken.moved
        if not moved:
            return True
        extra = ((v.namespace, costs.of_plan(draft.replacements[v].plan) - v.cost) for v in moved)
        account = policy.rights.without(draft.taken).changed(policy.state.quota.by_level(extra))
        return account.affords(draft.cost)

    def _refill(
        self, trial: Snapshot, taken: VictimSet, known: Mapping[Victim, Assignment]
    ) -> Steps[dict[Victim, Assignment] | None]:
        """Replaces other teams' victims until none of the rest is within a guarantee.

        One that was would take its room back, and the two teams would evict each other for ever.
        """
        rights, teams = self._policy.rights, self._policy.state.teams
        used = {
            name: sum((costs.of_plan(known[v].plan) for v in loss.running if v in known), loss.left)
            for name, loss in taken.losses.items()
        }

        def losses_of(victim: Victim) -> list[Loss]:
            names = (level.name for level in teams.of(victim.namespace).levels)
            return [taken.losses[name] for name in names if name in taken.losses]

        def is_guaranteed(victim: Victim, cost: Cost) -> bool:
            return any(
                rights.guarantee_of(level, shared, rights.least).has_room(used[level.name], cost)
                for level, shared, *_ in losses_of(victim)
            )

        running = dict.fromkeys(v for loss in taken.losses.values() for v in loss.running)
        found, stranded = {}, []
        for victim in sorted(running, key=lambda victim: -victim.cost.memory):
            if victim in known or not is_guaranteed(victim, victim.cost):
                continue
            suits = functools.partial(is_guaranteed, victim) if rights.is_by_type else None
            if assignment := (yield from self._book(trial, victim, taken, suits)):
                found[victim] = assignment
                for loss in losses_of(victim):
                    used[loss.level.name] += costs.of_plan(assignment.plan)
            else:
                stranded.append(victim)
        return None if any(is_guaranteed(victim, victim.cost) for victim in stranded) else found
