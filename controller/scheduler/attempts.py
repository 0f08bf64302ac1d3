"""One try for the head of a line, or for a gang. It can be paused at any step."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import structlog

from controller.scheduler import gangs, shared_claims, vetoes
from controller.scheduler.gangs import Member
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.queue.classes import EquivalenceClass, Hit, RequeueOn, Unschedulable
from controller.scheduler.quota import costs, resource_quotas
from controller.scheduler.quota.costs import FREE, Cost, Price
from controller.scheduler.quota.resource_quotas import Amount, Charge
from controller.scheduler.reservations import Purpose
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import NodeHistory, Start, Workload
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps

log = structlog.get_logger()

# A gang whose members attract each other is tried in this many places.
_MAX_DOMAINS = 16


def price_of(eq_class: EquivalenceClass, state: ClusterState) -> Steps[Price]:
    if (price := eq_class.price) is None:
        demands = [member.demand for member in eq_class.front()]
        price = eq_class.price = yield from costs.price_of(demands, state.snapshot.models())
    return price


def _likeliest(
    demand: Demand,
    history: NodeHistory,
    trial: Snapshot,
    barred: list[Veto],
    among: Collection[str] | None,
) -> Steps[Plan | None]:
    """Tries the nodes that the pod's scheduler is likeliest to accept before the others."""
    plan = None
    if history.likely:
        plan = yield from trial.place(demand, barred, [history.likely])
    if plan is None and history.timed_out:
        plan = yield from trial.place(demand, barred + vetoes.avoiding(history.timed_out), among)
    return plan or (yield from trial.place(demand, barred, among))


class Trial:
    """Places the members one by one in a fork, and charges their team for the GPUs that they get."""

    def __init__(
        self, state: ClusterState, eq_class: EquivalenceClass, avoid: Collection[str] = ()
    ) -> None:
        self._state = state
        self._team = state.teams.of(eq_class.scheduling_key.namespace)
        self._avoid = avoid
        self.snapshot = state.snapshot.fork()
        self.starts: list[Start] = []
        self._cost = FREE
        self._charges: list[Charge] = []
        self._miss = Unschedulable()
        self._hold = state.reservations.get(eq_class.head_key)
        if self._hold:
            self._hold.lift_in(self.snapshot)
        self._ignored = state.reservations.beside(self._hold) if self._hold else []
        self.snapshot.free(self._ignored)

    def _bookable(self, plan: Plan) -> Plan:
        """The plan as it is with the ignored holds back on its node, where it will be booked."""
        spots = [spot for spot in self._ignored if spot.node == plan.node.name]
        if not spots:
            return plan
        occupancies = plan.node.after(plan.fit.occupancies, ()).plus(spots).occupancies
        return Plan(
            plan.demand,
            plan.node.plus(spots),
            dataclasses.replace(plan.fit, occupancies=occupancies),
        )

    def over_budget(self, more: Cost = FREE) -> NoFit | None:
        if not self._team.has_limit:
            return None
        taken = self._state.teams.used(self._team) + self._held_for_others()
        return self._team.refusal(taken, self._cost + more)

    def over_quota(self, *more: Charge) -> NoFit | None:
        return self._state.quotas.refusal_of_all([*self._charges, *more])

    def _held_for_others(self) -> Cost:
        """The part of its team's holds that it has to leave alone."""
        held = self._state.teams.held(self._team)
        if self._hold is None:
            return held
        # A hold against starvation may pass the limit, and has no claim on what victims give up.
        if self._hold.purpose is Purpose.STARVATION:
            return held - self._state.reservations.starving_cost(self._team)
        # The other kinds were planned to be within the limit all together.
        return FREE

    def run(
        self, members: Sequence[Member], among: Collection[str] | None, hints: Mapping[str, str]
    ) -> Steps[Hit | Unschedulable]:
        """`hints` has the nodes to try first, by pod."""
        for member in members:
            workload, demand = member.workload, member.demand
            if workload.scheduling_key.demand is None:
                return Hit((Start(workload, None),))
            if member.follows is not None and (leader := self.starts[member.follows].plan):
                demand = demand.pinned_to(leader.node.name)
            if miss := self._join(workload):
                return miss
            plan, hint = None, hints.get(workload.key)
            if hint:
                plan = yield from self._place(workload, demand, [hint])
            if (plan := plan or (yield from self._place(workload, demand, among))) is None:
                return self._miss
            self.starts.append(Start(workload, self._bookable(plan)))
            if self._team.has_limit:
                self._cost += costs.of_plan(plan)
            if workload.scheduling_key.charge:
                self._charges.append(resource_quotas.under(workload.scheduling_key.charge, plan))
            if len(members) > 1:
                self.snapshot.add(plan)
                self.snapshot.put_pod(workload.key, workload.placed_on(plan.node.name))
        return Hit(tuple(self.starts))

    def _join(self, workload: Workload) -> Unschedulable | None:
        trial, joins = self.snapshot, workload.scheduling_key.joins
        if not joins:
            return None
        for key in {join.claim_key for join in joins} & self._state.vacating:
            if all(user.terminating for user in trial.neighbours.using_claim(key)):
                text = (
                    f"claim {key} is being freed for another workload, and is then allocated anew"
                )
                return Unschedulable(no_fit=NoFit(Reason.HELD, (text,)))
        before = trial.node(joins[0].grant.node)
        if no_fit := shared_claims.join_all(joins, trial):
            return Unschedulable(no_fit=no_fit)
        self._cost += sum(costs.between(before, trial.node(joins[0].grant.node)).values(), FREE)
        no_fit = self.over_budget()
        return Unschedulable(RequeueOn.BUDGET, no_fit, by_budget=True) if no_fit else None

    def _place(
        self, workload: Workload, demand: Demand, among: Collection[str] | None
    ) -> Steps[Plan | None]:
        """If there is no plan, it notes how it missed."""
        charge, refusal = workload.scheduling_key.charge, None
        if charge is None or not self._state.quotas.meter(charge):
            return (yield from self._place_within_budget(workload, demand, among))
        while plan := (yield from self._place_within_budget(workload, demand, among)):
            if (refusal := self.over_quota(resource_quotas.under(charge, plan))) is None:
                return plan
            if not plan.fit.picks:
                break
            # A smaller GPU may cost less.
            gpus = (plan.node.gpus[pick.gpu] for pick in plan.fit.picks)
            demand = costs.without_model(demand, max(gpus, key=costs.size_of).model)
        if refusal:
            text = "the GPUs that the quota would allow have no room for it"
            self._miss = Unschedulable(
                no_fit=NoFit(Reason.QUOTA_EXCEEDED, (refusal.lines[0], text))
            )
        return None

    def _place_within_budget(
        self, workload: Workload, demand: Demand, among: Collection[str] | None
    ) -> Steps[Plan | None]:
        self._miss = Unschedulable()
        if not self._team.has_limit:
            return (yield from self._place_freely(workload, demand, among))
        found = yield from costs.place_within(
            demand,
            lambda variant: self._place_freely(workload, variant, among),
            lambda cost: not self.over_budget(cost),
        )
        if isinstance(found, Cost):
            self._miss = Unschedulable(no_fit=self.over_budget(found), by_budget=True)
        return found if isinstance(found, Plan) else None

    def _place_freely(
        self, workload: Workload, demand: Demand, among: Collection[str] | None
    ) -> Steps[Plan | None]:
        trial, scheduling_key = self.snapshot, workload.scheduling_key
        # Without the vetoes first. If that fails, no pod's coming or going elsewhere can help.
        plan = yield from trial.place(demand, (), among)
        if plan is None or demand.node.bound:
            return plan
        own = (yield from vetoes.own(scheduling_key, trial.neighbours)) + vetoes.avoiding(
            self._avoid
        )
        others = yield from vetoes.of_others(workload, trial.neighbours)
        has_say = own or others or scheduling_key.history != NodeHistory()
        if has_say or trial.node(plan.node.name) is not plan.node:
            plan = yield from _likeliest(demand, scheduling_key.history, trial, own + others, among)
        if plan is None:
            by_labels = bool(others and (yield from trial.place(demand, own, among)))
            self._miss = Unschedulable(vetoed=True, by_labels=by_labels)
        return plan


def failure(eq_class: EquivalenceClass, error: Exception) -> NoFit:
    if isinstance(error, InputError):
        return NoFit.of(error)
    log.error("placement failed", key=eq_class.head.key, exc_info=error)
    text = "the controller failed to place this pod; its log says why"
    return NoFit(Reason.INTERNAL_ERROR, (text,))


def _quota_refusal(
    state: ClusterState, members: Sequence[Member], extreme: Callable[[list[Amount]], Amount]
) -> Steps[NoFit | None]:
    """With each member on the GPUs that cost it least (`min`), or most (`max`)."""
    bounds = []
    for workload, demand, _ in members:
        if (charge := workload.scheduling_key.charge) and state.quotas.meter(charge):
            charge = yield from resource_quotas.bound(
                charge, demand, state.snapshot.models(), extreme
            )
        bounds.append(charge)
    return state.quotas.refusal_of_all(bounds)


def _refusal(
    eq_class: EquivalenceClass, state: ClusterState, members: Sequence[Member]
) -> Steps[Unschedulable | None]:
    """What can be told without a look at any node."""
    team = state.teams.of(eq_class.scheduling_key.namespace)
    if no_fit := (yield from _quota_refusal(state, members, min)):
        return Unschedulable(RequeueOn.QUOTA, no_fit)
    # A pod whose claims are all allocated has been charged already.
    if not any(member.demand.requests for member in members):
        return None
    if team.problem:
        text = f"{team.problem}; an administrator has to mend it"
        return Unschedulable(RequeueOn.BUDGET, NoFit(Reason.INVALID_BUDGET, (text,)))
    if not team.has_limit:
        return None
    least = (yield from price_of(eq_class, state)).least
    if never := team.refusal(FREE, least):
        return Unschedulable(RequeueOn.BUDGET, NoFit(Reason.TOO_LARGE, never.lines))
    no_fit = Trial(state, eq_class).over_budget(least)
    return Unschedulable(RequeueOn.BUDGET, no_fit, by_budget=True) if no_fit else None


def _nodes_of(starts: Sequence[Start]) -> dict[str, str]:
    return {workload.key: plan.node.name for workload, plan in starts if plan}


def place_front(eq_class: EquivalenceClass, state: ClusterState) -> Steps[Hit | Unschedulable]:
    """The outcome holds for the line's head, and for the view, at the moment that it comes."""
    is_tight = state.quotas.meter(eq_class.scheduling_key.charge) and (
        yield from _quota_refusal(state, eq_class.front(), max)
    )
    outcome = yield from _place_front(eq_class, state)
    if isinstance(outcome, Unschedulable) and is_tight:
        return dataclasses.replace(outcome, by_quota=True)
    return outcome


def _place_front(eq_class: EquivalenceClass, state: ClusterState) -> Steps[Hit | Unschedulable]:
    if eq_class.is_gang and (no_fit := gangs.obstacle(eq_class.members.values(), eq_class.needed)):
        return Unschedulable(RequeueOn.NEVER, no_fit)
    reservation = state.reservations.get(eq_class.head_key)
    hints = {
        pod.key: spot.node
        for pod, spot in (reservation.places if reservation else ())
        if pod and spot
    }
    avoid: set[str] = set()
    domains_left = _MAX_DOMAINS if eq_class.scheduling_key.rules.attracted_by else 0
    while True:
        members = eq_class.front()
        if miss := (yield from _refusal(eq_class, state, members)):
            return miss
        trial = Trial(state, eq_class, avoid)
        outcome = yield from trial.run(
            members, None if eq_class.owner else eq_class.trying_on, hints
        )
        if isinstance(outcome, Unschedulable) and trial.starts and domains_left:
            avoid.update(_nodes_of(trial.starts).values())
            domains_left, hints = domains_left - 1, {}
            continue
        if isinstance(outcome, Unschedulable) and (avoid or trial.starts):
            return Unschedulable(
                outcome.until,
                outcome.no_fit,
                bool(avoid) or outcome.vetoed,
                by_budget=outcome.by_budget,
            )
        head = members[0].workload
        is_same = eq_class.is_gang or eq_class.head.labels == head.labels
        if is_same and trial.snapshot.is_current() and not trial.over_quota():
            if isinstance(outcome, Unschedulable):
                return outcome
            if not trial.over_budget():
                # The line may have got a new head meanwhile, which asks for the same.
                return (
                    outcome
                    if eq_class.is_gang
                    else Hit((Start(eq_class.head, outcome.starts[0].plan),))
                )
        # With the same nodes first, a large gang is done before the cluster changes again.
        hints = _nodes_of(trial.starts) if eq_class.is_gang else hints
