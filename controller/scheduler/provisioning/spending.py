"""Holds the pods that are packed onto imagined nodes to their budgets and quotas."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from controller.scheduler.preemption.draft import Assignment
from controller.scheduler.quota import costs, resource_quotas
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.resource_quotas import Charge, Scope
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import ClusterState


@dataclass(frozen=True)
class Spending:
    """What the packed pods would add to what is in use."""

    state: ClusterState
    by_team: Mapping[str, Cost] = field(default_factory=dict)
    by_scope: Mapping[tuple[str, Scope], Charge] = field(default_factory=dict)

    @classmethod
    def of(cls, state: ClusterState) -> "Spending":
        """A hold against starvation is left out, since its workload is packed like any other."""
        by_team: dict[str, Cost] = {}
        for reservation in state.reservations.by_owner.values():
            if reservation.purpose is not Purpose.STARVATION:
                name = state.teams.of(reservation.namespace).name
                by_team[name] = by_team.get(name, FREE) + reservation.cost
        return cls(state, by_team)

    def plus(self, assignments: Iterable[Assignment]) -> "Spending | None":
        """None if they would pass a limit."""
        spending: Spending | None = self
        for assignment in assignments:
            spending = spending and spending._within_budget(assignment)
            spending = spending and spending._within_quotas(assignment)
        return spending

    def _within_budget(self, assignment: Assignment) -> "Spending | None":
        teams = self.state.teams
        if not (team := teams.of(assignment.workload.scheduling_key.namespace)).has_limit:
            return self
        before, cost = self.by_team.get(team.name, FREE), costs.of_plan(assignment.plan)
        if not team.affords(teams.used(team) + before, cost):
            return None
        return dataclasses.replace(self, by_team={**self.by_team, team.name: before + cost})

    def _within_quotas(self, assignment: Assignment) -> "Spending | None":
        if (charge := assignment.workload.scheduling_key.charge) is None:
            return self
        charge, key = (
            resource_quotas.under(charge, assignment.plan),
            (charge.namespace, charge.scope),
        )
        if before := self.by_scope.get(key):
            charge = charge.plus(before.amounts)
        if self.state.quotas.refusal_of_all([charge]):
            return None
        return dataclasses.replace(self, by_scope={**self.by_scope, key: charge})
