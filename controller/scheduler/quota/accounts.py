"""The one owner of what a team uses, whether it may have more, and whether that is borrowed.

There are two kinds of limit: a team's GpuBudget, and a namespace's ResourceQuotas. What counts
against a budget depends on who asks, and `Quota` has a method for each such question.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from controller.scheduler.events import BookingsChanged, BudgetsChanged, Events, UseDropped
from controller.scheduler.placement.demand import Demand, Request
from controller.scheduler.placement.node_state import GpuInfo
from controller.scheduler.placement.placer import Plan
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.lending import Lending
from controller.scheduler.quota.resource_quotas import Charge, ResourceQuotas, Scope
from controller.scheduler.quota.teams import NO_BUDGET, Team, Teams
from gpu_core.api.reasons import NoFit
from gpu_core.k8s.objects import Unparsed
from gpu_core.runtime.steps import Steps

_MAX_VARIANTS = 16


class Reserved(Protocol):
    """What the accounts need to know of a reservation."""

    @property
    def cost(self) -> Cost: ...

    @property
    def is_promised(self) -> bool: ...

    @property
    def gang(self) -> str: ...


class Account(NamedTuple):
    """What counts against one team's budget."""

    team: Team
    committed: Cost
    """Against its limit."""
    standing: Cost
    """Against its guarantee."""

    def plus(self, cost: Cost) -> "Account":
        return Account(self.team, self.committed + cost, self.standing + cost)

    def minus(self, cost: Cost) -> "Account":
        return Account(self.team, self.committed - cost, self.standing - cost)

    def affords(self, cost: Cost) -> bool:
        return self.team.refusal(self.committed, cost) is None

    def is_guaranteed(self, cost: Cost = FREE) -> bool:
        """Whether the team would be within its guarantee with this much more."""
        return self.team.guaranteed > 0 and self.team.covers(self.standing + cost)

    def weighted_share(self, cost: Cost = FREE) -> float:
        return self.team.weighted_share(self.standing + cost)


class Spending(NamedTuple):
    """What some pods of one team would add, in the terms of both kinds of limit."""

    cost: Cost = FREE
    charges: Mapping[tuple[str, Scope], Charge] = {}

    def plus(self, cost: Cost, charge: Charge | None = None) -> "Spending":
        if charge is None:
            return Spending(self.cost + cost, self.charges)
        key = (charge.namespace, charge.scope)
        total = self.charges[key].merged(charge) if key in self.charges else charge
        return Spending(self.cost + cost, {**self.charges, key: total})

    def with_plan(self, plan: Plan, charge: Charge | None) -> "Spending":
        return self.plus(costs.of_plan(plan), charge and charge.under(plan))


class _Sums:
    """Costs by namespace, and the same added up by team."""

    def __init__(self, teams: Teams) -> None:
        self._teams = teams
        self.by_namespace: dict[str, Cost] = {}
        self.by_team: dict[str, Cost] = {}

    def of(self, team: Team) -> Cost:
        return self.by_team.get(team.name, FREE)

    def add(self, namespace: str, cost: Cost) -> None:
        if (total := self.by_namespace.pop(namespace, FREE) + cost) != FREE:
            self.by_namespace[namespace] = total
        team = self._teams.of(namespace)
        if (total := self.by_team.pop(team.name, FREE) + cost) != FREE:
            self.by_team[team.name] = total

    def regroup(self, _: BudgetsChanged) -> None:
        known, self.by_namespace, self.by_team = self.by_namespace, {}, {}
        for namespace, cost in known.items():
            self.add(namespace, cost)


class Quota:
    """Every team's use. It follows the snapshot, so a claim counts once however it came there."""

    def __init__(
        self, teams: Teams, events: Events, quotas_of: Callable[[str], Sequence[Unparsed]]
    ) -> None:
        self._teams = teams
        self._events = events
        self.resource_quotas = ResourceQuotas(events, quotas_of)
        self.lending = Lending(teams, events)
        self._used, self._promised, self._starving = _Sums(teams), _Sums(teams), _Sums(teams)
        events.subscribe(BookingsChanged, self._on_bookings)
        for sums in (self._used, self._promised, self._starving):
            events.subscribe(BudgetsChanged, sums.regroup)

    def used(self, team: Team) -> Cost:
        """What the team's claims cost, and the room of its started gangs' awaited members."""
        return self._used.of(team)

    def used_by_team(self) -> dict[str, Cost]:
        """By name, for the teams that use anything."""
        return dict(self._used.by_team)

    def namespaces_with_gpus(self, team: Team) -> list[str]:
        named = self._used.by_namespace if team is NO_BUDGET else team.namespaces
        return [name for name in named if self._teams.of(name) is team]

    def to_order(self, team: Team) -> Account:
        """For the queue's order, in which only what is used counts."""
        used = self._used.of(team)
        return Account(team, used, used)

    def to_provision(self, team: Team) -> Account:
        """For asking for nodes. A starving workload is left out, as it is packed like any other."""
        return self.to_order(team).plus(self._promised.of(team))

    def to_start(self, team: Team, own: Reserved | None) -> Account:
        """For starting a workload now. It leaves alone the reservations that are ahead of its own."""
        if own is None:
            return self.to_plan(team, self._used.of(team))
        if own.gang:
            return self.to_order(team).minus(own.cost)
        # Promised reservations were planned to be within the limit all together. One against
        # starvation may pass the limit, and has no claim on what victims give up.
        return self.to_order(team) if own.is_promised else self.to_provision(team)

    def to_plan(self, team: Team, used: Cost, own: Reserved | None = None) -> Account:
        """For making room, on top of a forecast of the team's use. All others' reservations count.

        Those against starvation give way to guaranteed workloads, so they use none of the guarantee.
        """
        promised, starving = self._promised.of(team), self._starving.of(team)
        if own and own.is_promised:
            promised -= own.cost
        elif own:
            starving -= own.cost
        return Account(team, used + promised + starving, used + promised)

    def refusal(self, account: Account, spending: Spending) -> NoFit | None:
        """Which limit, of either kind, the spending would pass."""
        by_budget = account.team.refusal(account.committed, spending.cost)
        return by_budget or self.resource_quotas.refusal(spending.charges.values())

    def may_buy_for(self, team: Team, spending: Spending) -> bool:
        """Whether nodes may be asked for with this spending. Here a closed device counts in full."""
        account = self.to_provision(team)
        if self.refusal(account, spending):
            return False
        return not spending.cost.closed.devices or team.may_buy_for(
            account.committed + spending.cost
        )

    def reserve(self, namespace: str, reserved: Reserved, sign: int) -> None:
        sums = self._promised if reserved.is_promised else self._starving
        # Room for a started gang's awaited members is used, and borrowed, as if they ran.
        self._add(self._used if reserved.gang else sums, namespace, reserved.cost * sign)

    def _on_bookings(self, change: BookingsChanged) -> None:
        for namespace, cost in costs.between(change.before, change.after).items():
            self._add(self._used, namespace, cost)

    def _add(self, sums: _Sums, namespace: str, cost: Cost) -> None:
        sums.add(namespace, cost)
        if min(cost.memory, *cost.gpus.values(), *cost.closed.devices.values(), 0) < 0:
            self._events.publish(UseDropped(self._teams.of(namespace).name))


def _without_model(demand: Demand, model: GpuInfo) -> Demand:
    return demand.with_device_needs(
        lambda _, option: dataclasses.replace(option.needs, barred=option.needs.barred | {model})
    )


def _cheaper_variants(demand: Demand, plan: Plan) -> Iterator[Demand]:
    """The demand without each model of the plan, the largest first, and without each alternative."""
    models = dict.fromkeys(plan.node.gpus[pick.gpu].model for pick in plan.fit.picks)
    for model in sorted(models, key=costs.size_of, reverse=True):
        yield _without_model(demand, model)
    chosen = {(pick.claim, pick.option.name) for pick in plan.fit.picks}
    for position, request in enumerate(demand.requests):
        others = tuple(o for o in request.options if (request.claim, o.name) not in chosen)
        if others:
            requests = list(demand.requests)
            requests[position] = Request(request.claim, others)
            yield dataclasses.replace(demand, requests=tuple(requests))


def place_within(
    demand: Demand, place: Callable[[Demand], Steps[Plan | None]], allows: Callable[[Plan], bool]
) -> Steps[Plan | None]:
    """The best plan that the limits allow. Where they refuse one, it looks for cheaper GPUs."""
    untried, seen = [demand], {demand}
    while untried:
        variant = untried.pop(0)
        if (plan := (yield from place(variant))) is None:
            continue
        if allows(plan):
            return plan
        for number, cheaper in enumerate(_cheaper_variants(variant, plan)):
            # Past the bound it only goes on to the next smaller model, of which there are few.
            if cheaper not in seen and (number == 0 or len(seen) < _MAX_VARIANTS):
                seen.add(cheaper)
                untried.append(cheaper)
    return None
