"""The one owner of what a team uses, whether it may have more, and whether that is borrowed.

There are two kinds of limit: a team's GpuBudget, and a namespace's ResourceQuotas. What counts
against a budget depends on who asks, and `Quota` has a method for each such question.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from controller.scheduler.events import (
    BookingsChanged,
    BudgetsChanged,
    Events,
    UseChanged,
    UseDropped,
)
from controller.scheduler.placement.demand import Demand, Request
from controller.scheduler.placement.node_state import GpuInfo
from controller.scheduler.placement.placer import Plan
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.entitlements import Entitlements
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.lending import Lending
from controller.scheduler.quota.resource_quotas import Charge, ResourceQuotas, Scope
from controller.scheduler.quota.teams import NO_BUDGET, Team, Teams, gpus_by_type
from gpu_core.api.budget import Amount, BudgetStatus, quantity_of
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
    """What counts against one budget, and through `above` against each of its ancestors'."""

    team: Team
    committed: Cost
    """Against its limit."""
    standing: Cost
    """Against its guarantee."""
    guarantee: Guarantee
    above: "Account | None" = None

    @property
    def levels(self) -> tuple["Account", ...]:
        """From the root down to itself, as in `Team.levels`."""
        return (*self.above.levels, self) if self.above else (self,)

    def plus(self, cost: Cost) -> "Account":
        """At every level."""
        if cost is FREE:
            return self
        committed = self.committed + cost
        standing = committed if self.standing is self.committed else self.standing + cost
        above = self.above and self.above.plus(cost)
        return Account(self.team, committed, standing, self.guarantee, above)

    def minus(self, cost: Cost) -> "Account":
        return self if cost is FREE else self.plus(cost * -1)

    def changed(self, changes: Mapping[str, Cost]) -> "Account":
        """With other teams' changes, which `by_level` has added up."""
        if not changes:
            return self
        change = changes.get(self.team.name, FREE)
        committed, standing = self.committed + change, self.standing + change
        above = self.above and self.above.changed(changes)
        return Account(self.team, committed, standing, self.guarantee, above)

    def unreserved(self, held: Mapping[str, Cost]) -> "Account":
        """Without some reservations against starvation, which `by_level` has added up."""
        committed = self.committed - held.get(self.team.name, FREE)
        return self._replace(committed=committed, above=self.above and self.above.unreserved(held))

    def refusal(self, cost: Cost) -> NoFit | None:
        """The nearest limit that this much more would pass."""
        own = self.team.refusal(self.committed, cost)
        return own or (self.above.refusal(cost) if self.above else None)

    def affords(self, cost: Cost) -> bool:
        return self.refusal(cost) is None

    def has_room(self, cost: Cost = FREE) -> bool:
        """Whether this much more would be within this one level's guarantee."""
        return self.guarantee.has_room(self.standing, cost)

    def is_guaranteed(self, cost: Cost = FREE) -> bool:
        """Whether this much more would be within its guarantee, or an ancestor's."""
        return self.has_room(cost) or (self.above is not None and self.above.is_guaranteed(cost))

    def guaranteed_levels(self, cost: Cost) -> int:
        """How many levels there are down to the last that has room for this much more."""
        if self.has_room(cost):
            return len(self.team.path)
        return self.above.guaranteed_levels(cost) if self.above else 0

    def as_guaranteed_as(self, other: Cost) -> Callable[[Cost], bool] | None:
        """Tests whether a cost is guaranteed as well as this other one. None if no type would matter."""
        if self.guarantee.spare and (depth := self.guaranteed_levels(other)):
            return lambda cost: self.guaranteed_levels(cost) >= depth
        return None

    def borrowed(self, cost: Cost = FREE) -> int:
        """By this one level, in bytes, with this much more."""
        return self.guarantee.borrowed(self.standing + cost)

    def weighted_share(self, cost: Cost = FREE) -> float:
        """What this one level borrows, over its weight. Lending keeps that even among siblings."""
        return self.borrowed(cost) / self.team.weight

    def status(self) -> BudgetStatus:
        """What this one level uses and borrows, as users are shown it."""
        used, by_type = self.standing, self.guarantee.borrowed_gpus(self.standing)
        return BudgetStatus(
            used=Amount(memory=quantity_of(used.memory), gpus=gpus_by_type(used.gpus)),
            borrowed=Amount(memory=quantity_of(self.borrowed()), gpus=gpus_by_type(by_type)),
        )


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


def by_level(by_team: Iterable[tuple[Team, Cost]]) -> dict[str, Cost]:
    """Adds up costs for each level of their teams, by its name."""
    sums: dict[str, Cost] = {}
    for team, cost in by_team:
        for level in team.levels:
            sums[level.name] = sums.get(level.name, FREE) + cost
    return sums


class _Sums:
    """Costs by namespace, and the same added up for each of their teams' levels."""

    def __init__(self, teams: Teams) -> None:
        self._teams = teams
        self.by_namespace: dict[str, Cost] = {}
        self.by_team: dict[str, Cost] = {}

    def of(self, team: Team) -> Cost:
        return self.by_team.get(team.name, FREE)

    def add(self, namespace: str, cost: Cost) -> None:
        if (total := self.by_namespace.pop(namespace, FREE) + cost) != FREE:
            self.by_namespace[namespace] = total
        for team in self._teams.of(namespace).levels:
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
        self.entitlements = Entitlements(teams, events)
        self.lending = Lending(teams, self.entitlements, events)
        self._used, self._promised, self._starving = _Sums(teams), _Sums(teams), _Sums(teams)
        self._to_order: dict[Team, Account] = {}
        events.subscribe(BookingsChanged, self._on_bookings)
        events.subscribe(BudgetsChanged, lambda _: self._to_order.clear())
        for sums in (self._used, self._promised, self._starving):
            events.subscribe(BudgetsChanged, sums.regroup)

    def used(self, team: Team) -> Cost:
        """What the team's claims cost, and the room of its started gangs' awaited members.

        A parent's includes its descendants'.
        """
        return self._used.of(team)

    def promised(self, team: Team) -> Cost:
        """The room that has been made for workloads which have not started yet."""
        return self._promised.of(team)

    def used_by_team(self) -> dict[str, Cost]:
        """By name, for the teams' levels that use anything."""
        return dict(self._used.by_team)

    def by_level(self, by_namespace: Iterable[tuple[str, Cost]]) -> dict[str, Cost]:
        """As the function of that name, for namespaces."""
        return by_level((self._teams.of(namespace), cost) for namespace, cost in by_namespace)

    def counts(self, namespace: str) -> bool:
        """Whether the namespace uses or reserves anything."""
        return any(
            namespace in s.by_namespace for s in (self._used, self._promised, self._starving)
        )

    def namespaces_with_gpus(self, team: Team) -> list[str]:
        named = self._used.by_namespace if team is NO_BUDGET else team.namespaces
        return [name for name in named if self._teams.of(name) is team]

    def of_subtree(self, team: Team) -> Account:
        """What the team and its descendants use."""
        if (known := self._to_order.get(team)) is None:
            used, above = self._used.of(team), self.of_subtree(team.above) if team.above else None
            known = Account(team, used, used, self.entitlements.of(team), above)
            self._to_order[team] = known
        return known

    def to_order(self, team: Team) -> Account:
        """For the queue's order, in which only what is used counts."""
        return self.of_subtree(team.levels[-1])

    def to_provision(self, team: Team) -> Account:
        """For asking for nodes. A starving workload is left out, as it is packed like any other."""
        return self.to_order(team).changed(self._promised.by_team)

    def to_start(
        self, team: Team, own: Reserved | None, changes: Mapping[str, Cost] | None = None
    ) -> Account:
        """For starting a workload now. It leaves alone the reservations that are ahead of its own.

        `changes` has what each namespace is to use more, or less, than it does.
        """
        if changes:
            return self.to_start(team, own).changed(self.by_level(changes.items()))
        if own is None:
            return self.to_plan(team, self._used.by_team)
        if own.gang:
            return self.to_order(team).minus(own.cost)
        # Promised reservations were planned to be within the limit all together. One against
        # starvation may pass the limit, and has no claim on what victims or planned starts need.
        return self.to_order(team) if own.is_promised else self.to_provision(team)

    def to_plan(
        self,
        team: Team,
        used: Mapping[str, Cost],
        own: Reserved | None = None,
        standing: Mapping[str, Cost] | None = None,
    ) -> Account:
        """For making room, on top of a forecast of each level's use. Others' reservations count.

        Those against starvation give way to guaranteed workloads, so they use none of the guarantee.
        Nor do they count against each other, or each could keep the others from making room.
        `standing` has the use that counts against the guarantees, where that is more.
        """
        account = None
        for level in team.levels:
            promised, starving = self._promised.of(level), self._starving.of(level)
            if own and own.is_promised:
                promised -= own.cost
            elif own:
                starving = FREE
            kept = used.get(level.name, FREE) + promised
            counted = kept if standing is None else standing.get(level.name, FREE) + promised
            account = Account(level, kept + starving, counted, self.entitlements.of(level), account)
        assert account
        return account

    def refusal(self, account: Account, spending: Spending) -> NoFit | None:
        """Which limit, of either kind, the spending would pass."""
        by_budget = account.refusal(spending.cost)
        return by_budget or self.resource_quotas.refusal(spending.charges.values())

    def may_buy_for(self, account: Account, spending: Spending) -> bool:
        """Whether nodes may be asked for with this spending. Here a closed device counts in full."""
        if self.refusal(account, spending):
            return False
        return not spending.cost.closed.devices or all(
            level.team.may_buy_for(level.committed + spending.cost) for level in account.levels
        )

    def reserve(self, namespace: str, reserved: Reserved, sign: int) -> None:
        sums = self._promised if reserved.is_promised else self._starving
        # Room for a started gang's awaited members is used, and borrowed, as if they ran.
        self._add(self._used if reserved.gang else sums, namespace, reserved.cost * sign)

    def _on_bookings(self, change: BookingsChanged) -> None:
        self._to_order.clear()  # what is spare of a type may have changed too
        for namespace, cost in costs.between(change.before, change.after).items():
            self._add(self._used, namespace, cost)

    def _add(self, sums: _Sums, namespace: str, cost: Cost) -> None:
        sums.add(namespace, cost)
        self._to_order.clear()
        if sums is self._used:
            self._events.publish(UseChanged(self._teams.of(namespace).name))
        if min(cost.memory, *cost.gpus.values(), *cost.closed.devices.values(), 0) < 0:
            for team in self._teams.of(namespace).path:
                self._events.publish(UseDropped(team.name))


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
