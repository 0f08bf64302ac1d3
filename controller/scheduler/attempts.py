"""One attempt to place a pod or a gang in the room that is free now. It can be paused at any step."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from controller.scheduler import shared_claims
from controller.scheduler.backfill import Window
from controller.scheduler.decisions import Admit
from controller.scheduler.gangs import Member
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.placer import Plan
from controller.scheduler.preferences import Preferences
from controller.scheduler.queue.classes import EquivalenceClass, RequeueOn, Unschedulable
from controller.scheduler.quota import accounts, costs
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.resource_quotas import Amount
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Assignment, NodeHistory, Workload, avoiding
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.runtime.steps import Steps

_NO_HISTORY = NodeHistory()


def quota_refusal(
    state: ClusterState, members: Sequence[Member], extreme: Callable[[list[Amount]], Amount]
) -> Steps[NoFit | None]:
    """What ResourceQuotas say, with each member on the GPUs that cost least (`min`) or most (`max`)."""
    quotas, kept = state.quota.resource_quotas, state.reservations.of_pod(members[0].workload.key)
    spending = kept.credit() if kept else Spending()
    for member in members:
        if charge := member.workload.asks.charge:
            if quotas.meter(charge):
                charge = yield from charge.bound(member.demand, state.snapshot.models(), extreme)
            spending = spending.plus(FREE, charge)
    return quotas.refusal(spending.charges.values())


def refusal_by_limits(
    state: ClusterState, eq_class: EquivalenceClass, members: Sequence[Member]
) -> Steps[Unschedulable | None]:
    """What the limits say without a look at any node."""
    if no_fit := (yield from quota_refusal(state, members, min)):
        return Unschedulable(RequeueOn.QUOTA, no_fit)
    team = state.teams.of(eq_class.namespace)
    if any(member.workload.asks.is_unevictable for member in members):
        price = yield from eq_class.priced(state.snapshot)
        joins = [join for member in members for join in member.workload.asks.joins]
        joined = shared_claims.evictable_gpus(joins, state.snapshot)
        if no_fit := state.quota.lending.refusal(team, price, joined):
            return Unschedulable(no_fit=no_fit)
    # A pod whose claims are all allocated has been charged already.
    if not any(member.demand.requests for member in members):
        return None
    if team.problem:
        text = f"{team.problem}; an administrator has to mend it"
        return Unschedulable(RequeueOn.BUDGET, NoFit(Reason.INVALID_BUDGET, (text,)))
    if not team.has_limit:
        return None
    least = (yield from eq_class.priced(state.snapshot)).least
    if never := team.too_large(least):
        return Unschedulable(RequeueOn.BUDGET, NoFit(Reason.TOO_LARGE, never.lines))
    account = state.quota.to_start(team, state.room_kept_for(eq_class.head_key))
    no_fit = state.quota.refusal(account, Spending(least))
    return Unschedulable(RequeueOn.BUDGET, no_fit, by_budget=True) if no_fit else None


class Attempt:
    """Places members one by one in a fork, and charges their team for the GPUs that they get."""

    def __init__(
        self,
        state: ClusterState,
        eq_class: EquivalenceClass,
        among: Collection[str] | None = None,
        hints: Mapping[str, str] | None = None,
        avoid: Collection[str] = (),
        preferences: Preferences | None = None,
        window: Window | None = None,
    ) -> None:
        """`among` are the only nodes to look at, and `hints` those to try first, by pod.

        With a `window` it delays no planned start, and may itself be for a moment that is to come.
        """
        self._state = state
        self._class = eq_class
        self._among = among
        self._hints = hints if hints and not avoid else {}
        self._avoid = avoid
        self._team = state.teams.of(eq_class.namespace)
        self._labels = eq_class.head.labels
        self._preferences = preferences or Preferences()
        self._failure: Unschedulable | None = None
        self.assignments: list[Assignment] = []
        self._cost = FREE
        self.trial = ((window and window.future) or state.snapshot).fork()
        self._reservation = reservation = state.reservations.get(eq_class.head_key)
        self._spending = reservation.credit() if reservation else Spending()
        self._kept = state.room_kept_for(eq_class.head_key)
        self._ignored = state.reservations.beside(self._kept) if self._kept else []
        if reservation:
            reservation.lift_in(self.trial)
        self.trial.free(self._ignored)
        if self._kept and self._kept.purpose is Purpose.PLANNED:
            for held in state.reservations.starving.values():
                held.unmark_in(self.trial)
        self._window, self._planned = window, window.needs(among) if window else []
        if window:
            self.trial.take(self._planned)
            window.mark_in(self.trial)
            for charge in window.charged(eq_class.namespace).charges.values():
                self._spending = self._spending.plus(FREE, charge)

    def place(self, member: Member, demand: Demand) -> Steps[bool]:
        workload = member.workload
        self._failure = yield from self._join(workload)
        if self._failure:
            return False
        plan, among = None, self._among if member.among is None else member.among
        if (hint := self._hints.get(workload.key)) and (among is None or hint in among):
            plan = yield from self._within_limits(workload, demand, [hint])
        if not plan and (is_guaranteed := self._on_guaranteed_type(member)):
            plan = yield from self._within_limits(workload, demand, among, is_guaranteed)
        plan = plan or (yield from self._within_limits(workload, demand, among))
        if plan is None:
            return False
        self._failure = None
        self.assignments.append(Assignment(workload, self._bookable(plan)))
        if self._team.has_limit or workload.asks.charge:
            self._spending = self._spending.with_plan(plan, workload.asks.charge)
        if self._class.is_gang:
            self._cost += costs.of_plan(plan)
            self.trial.add(plan)
            self.trial.put_pod(workload.key, workload.placed_on(plan.node.name))
        return True

    def is_stale(self) -> bool:
        """Whether what it rests on has changed while it was paused."""
        if self._failure and (self._avoid or self.assignments):
            return False  # a gang that fits in part is tried again at the next gain anyway
        has_other_head = not self._class.is_gang and self._class.head.labels != self._labels
        if has_other_head or not self.trial.is_current():
            return True
        return self._failure is None and self._refusal(self._spending) is not None

    def outcome(self) -> Admit | Unschedulable:
        if (failure := self._failure) and (self._avoid or self.assignments):
            is_vetoed = failure.vetoed or bool(self._avoid)
            return dataclasses.replace(failure, vetoed=is_vetoed, by_labels=False)
        if failure:
            return failure
        assignments = tuple(self.assignments)
        if not self._class.is_gang:
            # The class may have got a new head meanwhile, which asks for the same.
            assignments = (Assignment(self._class.head, assignments[0].plan),)
        workloads = tuple(assignment.workload for assignment in assignments)
        return Admit(workloads, assignments, self._state.reservations.get(self._class.head_key))

    def _refusal(self, spending: Spending) -> NoFit | None:
        if not self._team.has_limit and not spending.charges:
            return None
        quota = self._state.quota
        for change in self._window.changes if self._window else [None]:
            account = quota.to_start(self._team, self._kept, change)
            if no_fit := quota.refusal(account, spending):
                return no_fit
        return None

    def _bookable(self, plan: Plan) -> Plan:
        """The plan on its node as that really is: with all reservations, and no planned starts."""
        ignored = [spot for spot in self._ignored if spot.node == plan.node.name]
        planned = [spot for spot in self._planned if spot.node == plan.node.name]
        if not ignored and not planned:
            return plan
        after = plan.node.after(plan.fit.occupancies, ()).plus(ignored).minus(planned)
        fit = dataclasses.replace(plan.fit, occupancies=after.occupancies)
        return Plan(plan.demand, plan.node.plus(ignored).minus(planned), fit)

    def _join(self, workload: Workload) -> Steps[Unschedulable | None]:
        """Books the pod's clients in those of its claims that are allocated already."""
        trial, joins = self.trial, workload.asks.joins
        if not joins:
            return None
        for key in filter(self._state.lookups.is_vacating, {join.claim_key for join in joins}):
            if all(user.terminating for user in trial.neighbours.using_claim(key)):
                text = (
                    f"claim {key} is being freed for another workload, and is then allocated anew"
                )
                return Unschedulable(no_fit=NoFit(Reason.HELD, (text,)))
        for key in filter(self._state.lookups.is_suspended, {join.claim_key for join in joins}):
            text = f"claim {key} is suspended with its pod; resume that, or use another claim"
            return Unschedulable(no_fit=NoFit(Reason.HELD, (text,)))
        before = trial.node(joins[0].grant.node)
        no_fit = shared_claims.join_all(joins, trial)
        grown = costs.between(before, trial.node(joins[0].grant.node))
        growth = sum(grown.values(), FREE)
        if self._window and (yield from self._window.is_delayed_by(self._team, joins, growth)):
            return Unschedulable(by_budget=self._team.has_limit)
        if no_fit:
            return Unschedulable(no_fit=no_fit)
        self._spending = self._spending.plus(growth)
        no_fit = self._refusal(Spending(self._spending.cost))
        return Unschedulable(RequeueOn.BUDGET, no_fit, by_budget=True) if no_fit else None

    def _on_guaranteed_type(self, member: Member) -> Callable[[Cost], bool] | None:
        """For a member that could have several types, and is guaranteed only some of them."""
        size = self._class.price.sizes.get(member.demand) if self._class.price else None
        if size is None or not size.cost.undecided or not self._state.quota.entitlements.gpus:
            return None
        account = self._state.quota.to_start(self._team, self._kept).plus(self._cost)
        return account.as_guaranteed_as(size.cost)

    def _within_limits(
        self,
        workload: Workload,
        demand: Demand,
        among: Collection[str] | None,
        suits: Callable[[Cost], bool] | None = None,
    ) -> Steps[Plan | None]:
        """If there is no plan, it notes why."""
        self._failure, charge = Unschedulable(), workload.asks.charge
        place = functools.partial(self._on_best_node, workload, among)
        is_metered = self._state.quota.resource_quotas.meter(charge)
        if not self._team.has_limit and not is_metered and not suits:
            return (yield from place(demand))
        refusals: list[NoFit] = []

        def allows(plan: Plan) -> bool:
            spending = self._spending.with_plan(plan, charge)
            if refusal := self._refusal(spending if is_metered else Spending(spending.cost)):
                refusals.append(refusal)
            return refusal is None and (suits is None or suits(costs.of_plan(plan)))

        if plan := (yield from accounts.place_within(demand, place, allows)):
            return plan
        if by_quota := [found for found in refusals if found.reason is not Reason.BUDGET_LIMIT]:
            text = "the GPUs that the quota would allow have no room for it"
            no_fit = NoFit(Reason.QUOTA_EXCEEDED, (by_quota[-1].lines[0], text))
            self._failure = Unschedulable(no_fit=no_fit)
        elif refusals:
            self._failure = Unschedulable(no_fit=refusals[0], by_budget=True)
        return None

    def _on_best_node(
        self, workload: Workload, among: Collection[str] | None, demand: Demand
    ) -> Steps[Plan | None]:
        trial, history = self.trial, workload.asks.history
        # Without the vetoes first. If that fails, no pod's coming or going elsewhere can help.
        plan = yield from trial.place(demand, (), among)
        if plan is None or demand.node.bound:
            return plan
        own = (yield from workload.own_vetoes(trial.neighbours)) + avoiding(self._avoid)
        others = yield from workload.others_vetoes(trial.neighbours)
        barred, is_current = own + others, trial.node(plan.node.name) is plan.node
        if is_current and not barred and history == _NO_HISTORY:
            return (yield from self._preferences.improve(plan, trial, workload, (), among))
        place = functools.partial(self._preferences.place, trial, workload, demand)
        # The nodes that the pod's scheduler is likeliest to accept come before the others.
        plan = (
            (yield from trial.place(demand, barred, [history.likely])) if history.likely else None
        )
        if plan is None and history.timed_out:
            plan = yield from place(barred + avoiding(history.timed_out), among)
        if (plan := plan or (yield from place(barred, among))) is None:
            by_labels = bool(others and (yield from trial.place(demand, own, among)))
            self._failure = Unschedulable(vetoed=True, by_labels=by_labels)
        return plan
