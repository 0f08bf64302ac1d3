"""Why a line waits. Tenants read this, so it names no pod outside their own namespace."""

import dataclasses
import math
from collections.abc import Sequence
from datetime import UTC, datetime

from controller.scheduler import attempts, shared_claims, vetoes
from controller.scheduler.gangs import Member
from controller.scheduler.placement import explain, placer
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.scoring import FirstFit
from controller.scheduler.preemption import starvation
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.queue import hints
from controller.scheduler.queue.classes import EquivalenceClass, Nearest, Unschedulable
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import some
from gpu_core.runtime.steps import Steps

_MAX_NAMES = 3
_EFFORT = 20


def clock_time(moment: float) -> str:
    return datetime.fromtimestamp(min(moment, 2**35), UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _pods(count: int) -> str:
    return "1 pod" if count == 1 else f"{count} pods"


def _of_hold(reservation: Reservation) -> str:
    nodes = some(sorted({spot.node for spot in reservation.spots}), _MAX_NAMES)
    until = clock_time(reservation.until)
    if not reservation.spots:
        return f"it has waited long, so its team's budget is held for it as pods end, until {until}"
    if reservation.purpose is Purpose.STARVATION:
        return f"it has waited long, so GPUs on {nodes} are held for it as pods end, until {until}"
    leaving = "are being evicted for it" if reservation.purpose.evicts else "are leaving"
    return f"pods {leaving}, and room on {nodes} is held for it until {until}"


def _of_holders(draft: Draft, namespace: str, state: ClusterState) -> str | None:
    pods = [pod for victim in draft.victim_set.victims for pod in victim.pods]
    own = sorted(pod.pod.metadata.name for pod in pods if pod.namespace == namespace)
    team = state.teams.of(namespace)
    of_team = sum(state.teams.of(pod.namespace) is team for pod in pods) if team.name else len(own)
    parts = [f"{some(own, _MAX_NAMES)} in this namespace"] if own else []
    if of_team > len(own):
        parts.append(f"{_pods(of_team - len(own))} in its team's other namespaces")
    if len(pods) > of_team:
        parts.append(f"{_pods(len(pods) - of_team)} of other teams")
    if any(victim.reservation for victim in draft.victim_set.victims):
        parts.append("a hold for another workload")
    nodes = some(
        sorted({assignment.plan.node.name for assignment in draft.assignments}), _MAX_NAMES
    )
    return (
        f"the room nearest to free, on {nodes}, is taken by {'; '.join(parts)}" if parts else None
    )


def _lacking(
    eq_class: EquivalenceClass, state: ClusterState, members: Sequence[Member]
) -> Steps[NoFit | None]:
    """Why the first member that finds no room finds none."""
    trial = attempts.Trial(state, eq_class)
    if eq_class.is_gang and not isinstance(
        (yield from trial.run(members, None, {})), Unschedulable
    ):
        return None
    member = members[len(trial.starts)]
    workload, demand, snapshot = member.workload, member.demand, trial.snapshot
    if not eq_class.is_gang and (
        no_fit := shared_claims.join_all(workload.scheduling_key.joins, snapshot)
    ):
        return no_fit
    barred = (
        []
        if demand.node.bound
        else (yield from vetoes.own(workload.scheduling_key, snapshot.neighbours))
    )
    if eq_class.is_gang or eq_class.scheduling_key.labels is not None:
        barred += yield from vetoes.of_others(workload, snapshot.neighbours)
    no_fit = yield from explain.explain(demand, snapshot.nodes(), barred)
    if no_fit and eq_class.is_gang:
        text = f"its gang needs {_pods(len(members))} at once, and there is room for {len(trial.starts)}"
        return NoFit(no_fit.reason, (text, *no_fit.lines))
    return no_fit


def _fits_but_for_holds(demand: Demand, state: ClusterState) -> Steps[bool]:
    for node in filter(None, map(state.snapshot.booked, list(state.snapshot.reserved))):
        if (yield from placer.place_on(FirstFit(), node, demand)):
            return True
        yield
    return False


def _with_holders(
    no_fit: NoFit, eq_class: EquivalenceClass, state: ClusterState, now: float
) -> Steps[NoFit]:
    members = eq_class.front()
    preemptor = Preemptor.of(
        eq_class.head_key, members, (yield from attempts.price_of(eq_class, state))
    )
    policy = PreemptionPolicy(
        state, (yield from state.forecaster.forecast(now)), preemptor, now, Obstacles()
    )
    others = [
        reservation
        for reservation in state.reservations.by_owner.values()
        if reservation.owner != preemptor.key
    ]
    draft = yield from starvation.nearest(policy, others, effort=_EFFORT)
    if draft is None:
        if not eq_class.is_gang:
            return no_fit
        text = f"its gang of {_pods(len(members))} would not fit even if all other pods ended"
        return NoFit(Reason.TOO_LARGE, (f"{text}, so it holds nothing", *no_fit.lines[1:]))
    spot = draft.assignments[-1].plan.spot
    eq_class.nearest = Nearest(spot.node, tuple(dict.fromkeys(gpu for gpu, _ in spot.shares)))
    holders = _of_holders(draft, preemptor.namespace, state)
    return NoFit(no_fit.reason, (*no_fit.lines, holders)) if holders else no_fit


def _with_obstacles(no_fit: NoFit, obstacles: Obstacles) -> NoFit:
    if obstacles.too_new_until < math.inf:
        moment = clock_time(obstacles.too_new_until)
        text = f"pods that it could evict have not run long enough yet; the first has at {moment}"
        no_fit = dataclasses.replace(no_fit, lines=(*no_fit.lines, text))
    if obstacles.disruption_budget:
        text = "a PodDisruptionBudget keeps pods that would otherwise be evicted for it"
        return NoFit(Reason.EVICTION_BLOCKED, (text, *no_fit.lines))
    return no_fit


def _explain(
    eq_class: EquivalenceClass,
    queue: PendingQueue,
    state: ClusterState,
    now: float,
    names_holders: bool,
) -> Steps[NoFit | None]:
    no_fit, demand = eq_class.miss.no_fit, eq_class.scheduling_key.demand
    if demand is None or not eq_class.miss.calls_for_room:
        return no_fit
    if not eq_class.is_gang:
        queue.set_footprint(eq_class, (yield from hints.footprint(demand, state.snapshot.models())))
    reservation = state.reservations.get(eq_class.head_key)
    if reservation and reservation.purpose is not Purpose.STARVATION:
        return NoFit(Reason.MAKING_ROOM, (_of_hold(reservation),))
    if no_fit is None:
        no_fit = yield from _lacking(eq_class, state, eq_class.front())
        if no_fit and no_fit.reason.waiting_can_help:
            eq_class.nearest = None
            if not eq_class.owner and (yield from _fits_but_for_holds(demand, state)):
                text = "the room that it would fit in is held for another workload"
                no_fit = NoFit(Reason.HELD, (text,))
            # A gang always needs the search, which also tells whether it could ever fit.
            if names_holders or eq_class.is_gang:
                no_fit = yield from _with_holders(no_fit, eq_class, state, now)
    if no_fit is None or not no_fit.reason.waiting_can_help:
        return no_fit
    no_fit = _with_obstacles(no_fit, eq_class.planning.obstacles)
    return NoFit(no_fit.reason, (*no_fit.lines, _of_hold(reservation))) if reservation else no_fit


def explain_miss(
    eq_class: EquivalenceClass,
    queue: PendingQueue,
    state: ClusterState,
    now: float,
    names_holders: bool,
) -> Steps[NoFit | None]:
    """Why the line waits, or None if it need not. It also works out the line's footprint."""
    try:
        return (yield from _explain(eq_class, queue, state, now, names_holders))
    except Exception as error:  # whatever it is, the other lines must go on
        return attempts.failure(eq_class, error)
