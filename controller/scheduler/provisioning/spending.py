"""Holds the pods that are packed onto imagined nodes to their budgets and quotas."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from controller.scheduler.preemption.draft import Arrival
from controller.scheduler.quota import costs, resource_quotas
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.resource_quotas import Charge, Scope
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import View


@dataclass(frozen=True)
class Spending:
    """What the packed pods would add to what is in use."""

    view: View
    by_team: Mapping[str, Cost] = field(default_factory=dict)
    by_scope: Mapping[tuple[str, Scope], Charge] = field(default_factory=dict)

    @classmethod
    def of(cls, view: View) -> "Spending":
        """A hold against starvation is left out, since its workload is packed like any other."""
        by_team: dict[str, Cost] = {}
        for hold in view.holds.by_owner.values():
            if hold.purpose is not Purpose.STARVATION:
                name = view.teams.of(hold.namespace).name
                by_team[name] = by_team.get(name, FREE) + hold.cost
        return cls(view, by_team)

    def plus(self, arrivals: Iterable[Arrival]) -> "Spending | None":
        """None if they would pass a limit."""
        spending: Spending | None = self
        for arrival in arrivals:
            spending = spending and spending._within_budget(arrival)
            spending = spending and spending._within_quotas(arrival)
        return spending

    def _within_budget(self, arrival: Arrival) -> "Spending | None":
        teams = self.view.teams
        if not (team := teams.of(arrival.workload.ask.namespace)).has_limit:
            return self
        before, cost = self.by_team.get(team.name, FREE), costs.of_plan(arrival.plan)
        if not team.affords(teams.used(team) + before, cost):
            return None
        return dataclasses.replace(self, by_team={**self.by_team, team.name: before + cost})

    def _within_quotas(self, arrival: Arrival) -> "Spending | None":
        if (charge := arrival.workload.ask.charge) is None:
            return self
        charge, key = resource_quotas.under(charge, arrival.plan), (charge.namespace, charge.scope)
        if before := self.by_scope.get(key):
            charge = charge.plus(before.amounts)
        if self.view.quotas.refusal_of_all([charge]):
            return None
        return dataclasses.replace(self, by_scope={**self.by_scope, key: charge})
