"""Why a workload waits: the one answer that its condition, `why`, `fit` and the console all give.

Tenants read it, so it names no pod outside their own namespace.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from datetime import UTC, datetime

from controller.scheduler import domains, endings, gang_placer, gangs, shared_claims, start_times
from controller.scheduler.attempts import Attempt
from controller.scheduler.backfill import Window
from controller.scheduler.domains import Domain, Site
from controller.scheduler.gangs import Member
from controller.scheduler.placement import explain, placer
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.scoring import FirstFit
from controller.scheduler.preemption import starvation
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.reservations import Reservation, gpus_under
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Assignment, Reach
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import some
from gpu_core.runtime.steps import Steps

_MAX_NAMES = 3
_EFFORT = 20


def why_waiting(
    eq_class: EquivalenceClass, state: ClusterState, now: float, names_occupants: bool
) -> Steps[NoFit | None]:
    """Why the class's last attempt failed, or None if it would not fail now."""
    no_fit, demand = eq_class.failure.no_fit, eq_class.asks.demand
    if demand is None or not eq_class.failure.calls_for_room:
        return no_fit
    reservation = state.reservations.get(eq_class.head_key)
    if reservation and reservation.is_promised:
        return NoFit(Reason.MAKING_ROOM, (_of_reservation(reservation),))
    if no_fit is None:
        no_fit = yield from _lacking(eq_class, state, now)
        if no_fit and no_fit.reason.waiting_can_help:
            eq_class.set_nearest(())
            is_free_to_go = not eq_class.owner and not eq_class.asks.topology
            if (
                is_free_to_go
                and no_fit.reason is not Reason.HELD
                and (yield from _fits_but_for_reservations(demand, state))
            ):
                text = "the room that it would fit in is held for another workload"
                no_fit = NoFit(Reason.HELD, (text,))
            elif no_fit.reason is not Reason.HELD and state.snapshot.reserved:
                no_fit = _also(no_fit, "room that is held for waiting workloads counts as taken")
            # A gang always needs the search, which also tells whether it could ever fit.
            if names_occupants or eq_class.is_gang:
                no_fit = yield from _with_occupants(no_fit, eq_class, state, now)
    elif names_occupants:
        in_the_way = start_times.under_the_limit(state, eq_class.namespace)
        no_fit = _unless_planned(no_fit, eq_class, state, in_the_way, now)
    if no_fit is None or not no_fit.reason.waiting_can_help:
        return no_fit
    no_fit = _with_obstacles(no_fit, eq_class.last_preemption.obstacles)
    hindrances = {member.workload.asks.hindrance for member in eq_class.front()}
    for hindrance in sorted(hindrances - {""}):
        no_fit = _also(no_fit, hindrance)
    if planned := state.timetable.get(eq_class.head_key):
        no_fit = _also(no_fit, start_times.promised(planned))
        return dataclasses.replace(no_fit, starts_by=planned.starts_by)
    return _also(no_fit, _of_reservation(reservation)) if reservation else no_fit


def _unless_planned(
    no_fit: NoFit,
    eq_class: EquivalenceClass,
    state: ClusterState,
    in_the_way: Sequence[PlacedPod],
    now: float,
) -> NoFit:
    """Adds why its start is not known."""
    if state.timetable.get(eq_class.head_key) or not start_times.can_be_planned(eq_class):
        return no_fit
    gpus = eq_class.price.gpus if eq_class.price else 1
    return _also(no_fit, start_times.unknown(state, eq_class.namespace, in_the_way, gpus, now))


def clock_time(moment: float) -> str:
    return datetime.fromtimestamp(min(moment, 2**35), UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _also(no_fit: NoFit, text: str) -> NoFit:
    return NoFit(no_fit.reason, (*no_fit.lines, text))


def _pods(count: int) -> str:
    return "1 pod" if count == 1 else f"{count} pods"


def _of_reservation(reservation: Reservation) -> str:
    nodes = some(sorted({spot.node for spot in reservation.spots}), _MAX_NAMES)
    until = clock_time(reservation.until)
    if not reservation.spots:
        return f"it has waited long, so its team's budget is held for it as pods end, until {until}"
    if not reservation.is_promised:
        return f"it has waited long, so GPUs on {nodes} are held for it as pods end, until {until}"
    leaving = "are giving way to it" if reservation.purpose.evicts else "are leaving"
    return f"pods {leaving}, and room on {nodes} is held for it until {until}"


def _of_occupants(draft: Draft, namespace: str, state: ClusterState) -> str | None:
    victims, team = draft.taken.victims, state.teams.of(namespace)
    pods = [pod for victim in victims for pod in victim.pods]
    own = sorted(pod.pod.metadata.name for pod in pods if pod.namespace == namespace)
    of_team = sum(state.teams.of(pod.namespace) is team for pod in pods) if team.name else len(own)
    parts = [f"{some(own, _MAX_NAMES)} in this namespace"] if own else []
    if of_team > len(own):
        parts.append(f"{_pods(of_team - len(own))} in its team's other namespaces")
    if len(pods) > of_team:
        parts.append(f"{_pods(len(pods) - of_team)} of other teams")
    if any(victim.reservation for victim in victims):
        parts.append("a hold for another workload")
    if any(victim.awaited for victim in victims):
        parts.append("a hold for the later pods of a gang that has started")
    if not parts:
        return None
    nodes = some(sorted({assignment.node for assignment in draft.assignments}), _MAX_NAMES)
    return f"the room nearest to free, on {nodes}, is taken by {'; '.join(parts)}"


def _lacking(eq_class: EquivalenceClass, state: ClusterState, now: float) -> Steps[NoFit | None]:
    """Why the first member that finds no room finds none."""
    members: Sequence[Member] = eq_class.front()
    attempt, is_gang, domain = Attempt(state, eq_class), eq_class.is_gang, None
    if is_gang or eq_class.asks.topology:
        begin = functools.partial(Attempt, state, eq_class, None, None)
        tries = yield from gang_placer.place_gang(members, begin, Site.of_free_room(state.snapshot))
        if tries[-1].is_whole:
            return _held_for_a_start(eq_class, state, tries[-1].placer.assignments, now)
        # Those for a preferred domain come first, and say nothing of what it must have.
        tries = [t for t in tries if _is_as_wide(t.domain, tries[-1].domain)]
        attempt, members, domain = max(tries, key=lambda placing: len(placing.placer.assignments))
    if domain and not domain.nodes:
        return _without_domain(members, state, is_gang=is_gang)
    placed, trial = len(attempt.assignments), attempt.trial
    workload, demand = members[placed].workload, members[placed].demand
    if not is_gang and domain:
        trial = Attempt(state, eq_class).trial  # without what the try has joined
    if not is_gang and (no_fit := shared_claims.join_all(workload.asks.joins, trial)):
        return no_fit
    barred = [] if demand.node.bound else (yield from workload.own_vetoes(trial.neighbours))
    if is_gang or eq_class.asks.labels is not None:
        barred += yield from workload.others_vetoes(trial.neighbours)
    nodes = [node for node in trial.nodes() if domain is None or node.name in domain.nodes]
    no_fit = yield from explain.explain(demand, nodes, barred)
    if no_fit is None and state.timetable and (plan := (yield from trial.place(demand, barred))):
        return _held_for_a_start(eq_class, state, [Assignment(workload, plan)], now)
    if no_fit and is_gang:
        text = _of_gang(members, placed, domain)
        return NoFit(no_fit.reason, (text, *no_fit.lines))
    if no_fit and domain:
        return NoFit(no_fit.reason, (f"it has to join its gang in {domain}", *no_fit.lines))
    return no_fit


def _held_for_a_start(
    eq_class: EquivalenceClass, state: ClusterState, assignments: Sequence[Assignment], now: float
) -> NoFit | None:
    """For a workload that would have these places, if no start were planned."""
    seconds = endings.seconds_of(assignment.workload for assignment in assignments)
    window = Window.from_now(state, now, seconds, eq_class.head_key)
    if not window.is_touched_by(assignments):
        return None
    nodes = {assignment.node for assignment in assignments}
    first = min(window.planned, key=lambda p: (nodes.isdisjoint(p.by_node), p.starts_by))
    return NoFit(Reason.HELD, (start_times.held_from(first),))


def _is_as_wide(one: Domain | None, other: Domain | None) -> bool:
    return len(one.values if one else ()) == len(other.values if other else ())


def _in_one_domain(members: Sequence[Member]) -> str:
    """The words for how the gang is confined, with a space before them. Empty if it is not."""
    binding = gangs.topology_of(members).binding
    of_parts = [label for label in gangs.confining_labels(members) if label not in binding]
    text = f" within one {' and '.join(binding)}" if binding else ""
    return text + (f" with a {' and '.join(of_parts)} for each group" if of_parts else "")


def _of_gang(members: Sequence[Member], placed: int, domain: Domain | None) -> str:
    text = f"its gang needs {_pods(len(members))} at once{_in_one_domain(members)}, and "
    if domain:
        part = members[placed].part
        lacking = sum(member.part == part for member in members[placed:])
        text += f"the nearest, {domain}, lacks room for {lacking} of them; "
    text += f"there is room for {placed}"
    return text + (", which count as claims below" if placed else "")


def _without_domain(members: Sequence[Member], state: ClusterState, *, is_gang: bool) -> NoFit:
    labels, nodes = gangs.confining_labels(members), state.snapshot.nodes()
    if unknown := [label for label in labels if not any(label in node.labels for node in nodes)]:
        text = f"no GPU node has the label {unknown[0]}, by which its gang is kept together"
        return NoFit(Reason.NODE_AFFINITY, (f"{text}; label the nodes, or name another label",))
    if is_gang:
        text = f"its gang has to be{_in_one_domain(members)}, and there are too few such domains"
    else:
        text = f"it has to join its gang{_in_one_domain(members)}, and no GPU node is known there"
    return NoFit(Reason.NODE_AFFINITY, (text,))


def _fits_but_for_reservations(demand: Demand, state: ClusterState) -> Steps[bool]:
    for node in filter(None, map(state.snapshot.booked, list(state.snapshot.reserved))):
        if (yield from placer.place_on(FirstFit(), node, demand)):
            return True
        yield
    return False


def _with_occupants(
    no_fit: NoFit, eq_class: EquivalenceClass, state: ClusterState, now: float
) -> Steps[NoFit]:
    """Adds who has the room that is nearest to being free."""
    members, key = eq_class.front(), eq_class.head_key
    preemptor = Preemptor.of(key, members, (yield from eq_class.priced(state.snapshot)))
    policy = yield from PreemptionPolicy.at(now, state, preemptor, Obstacles())
    others = [found for found in state.reservations.all() if found.owner != key]
    others = [found for found in others if not found.goes_with_its_gang]
    draft = yield from starvation.nearest(policy, others, effort=_EFFORT)
    if draft is None:
        # This search can miss room, and a planned start shows that there is some.
        if not eq_class.is_gang or state.timetable.get(key):
            return no_fit
        if (yield from domains.have_too_few_gpus(members, state.snapshot)):
            eq_class.note_too_large()
        where = _in_one_domain(members)
        text = (
            f"its gang of {_pods(len(members))} would not fit{where} even if all other pods ended"
        )
        return NoFit(Reason.TOO_LARGE, (f"{text}, so it holds nothing", *no_fit.lines))
    eq_class.set_nearest([assignment.plan.spot for assignment in reversed(draft.assignments)])
    occupants = _of_occupants(draft, preemptor.namespace, state)
    no_fit = _also(no_fit, occupants) if occupants else no_fit
    needed = gpus_under(assignment.plan.spot for assignment in draft.assignments)
    in_the_way = [pod for victim in draft.taken.victims for pod in victim.pods]
    no_fit = _unless_planned(no_fit, eq_class, state, in_the_way, now)
    if needed > (most := starvation.most_gpus(state)) and not state.timetable.get(key):
        text = f"it needs {needed} GPUs, and at most {most} are ever held for those that wait"
        remedy = "a guarantee, a higher priority or a planned start would get it the room"
        no_fit = _also(no_fit, f"{text}; {remedy}")
    if policy.is_guaranteed and not eq_class.last_preemption.obstacles.any_noted:
        text = (
            "it is within its team's guarantee, and no borrowed room has been found that would do"
        )
        no_fit = _also(no_fit, text) if preemptor.reach is Reach.EVICT else no_fit
    return no_fit


def _with_obstacles(no_fit: NoFit, obstacles: Obstacles) -> NoFit:
    if obstacles.too_new_until < math.inf:
        moment = clock_time(obstacles.too_new_until)
        text = f"pods that it could evict have not run long enough yet; the first has at {moment}"
        no_fit = _also(no_fit, text)
    if obstacles.protected_until < math.inf:
        moment = clock_time(obstacles.protected_until)
        text = f"pods that borrow its team's guarantee are protected, and give way at {moment}"
        no_fit = _also(no_fit, text)
    if obstacles.refused_eviction:
        # The server's own words may name another namespace's pod.
        text = "the API server refused to evict pods for it; the controller's log says why"
        no_fit = _also(no_fit, text)
    if obstacles.disruption_budget:
        text = "a PodDisruptionBudget keeps pods that would otherwise be evicted for it"
        return NoFit(Reason.EVICTION_BLOCKED, (text, *no_fit.lines))
    return no_fit
