"""The planner's one entrance."""

from collections.abc import Iterator

from controller.scheduler import vetoes
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.preemption import fill_back, starvation
from controller.scheduler.preemption.draft import Assignment, Draft
from controller.scheduler.preemption.policy import PreemptionPolicy, Scope, VictimSet
from controller.scheduler.preemption.preemptor import Eviction, MakeRoom, Obstacles, Preemptor
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.search import Search
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.reservations import (
    SLACK_SECONDS,
    Backoff,
    Purpose,
    Reservation,
    ReservedSpot,
)
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps, finish


def _will_come_true(policy: PreemptionPolicy, reservation: Reservation) -> Steps[bool]:
    """Whether the held room is free once the pods that are leaving have gone."""
    draft = Draft.begin(policy)
    workloads = {member.workload.key: member.workload for member in policy.preemptor.members}
    if set(reservation.pod_keys) != workloads.keys():
        return False
    for pod, spot in reservation.places:
        if pod and spot and not workloads[pod.key].scheduling_key.rules.attracted_by:
            barred = yield from vetoes.all_for(workloads[pod.key], draft.trial.neighbours)
            if any(veto(spot.node) for veto in barred):
                return False
    # Holds against starvation may have come on top since, and wait their turn.
    for other in policy.state.reservations.starving.values():
        other.lift_in(draft.trial)
    return take_all(reservation.spots, draft)


def make_room(
    state: ClusterState, preemptor: Preemptor, now: float, obstacles: Obstacles
) -> Steps[MakeRoom | None]:
    """None leaves the claimant waiting, with any hold that it has. `obstacles` is filled in."""
    not_before = state.reservations.backoffs.get(preemptor.key, Backoff()).not_before
    if preemptor.reach is Reach.WAIT or now < not_before:
        obstacles.note_retry(not_before if now < not_before else obstacles.retry_at)
        return None
    policy = PreemptionPolicy(
        state, (yield from state.forecaster.forecast(now)), preemptor, now, obstacles
    )
    obstacles.note_retry(policy.forecast.valid_until)
    reservation = state.reservations.get(preemptor.key)
    is_starving = reservation is not None and reservation.purpose is Purpose.STARVATION
    if reservation and not is_starving and (yield from _will_come_true(policy, reservation)):
        return None
    if decision := (yield from plan(policy)):
        return decision
    starves_at = preemptor.waiting_since + state.tuning.hold_after_seconds
    if now < starves_at:
        obstacles.note_retry(starves_at)
        return None
    return None if reservation and not is_starving else (yield from starvation.plan(policy))


def _scopes(policy: PreemptionPolicy) -> Iterator[Scope]:
    """The passes, the mildest first."""
    moves = policy.may_move
    if moves or (policy.beaten and not policy.may_evict):
        yield Scope(moves=moves)
    if policy.may_evict or policy.beaten:
        varies = any(shape.varies for shape in policy.preemptor.price.shapes.values())
        is_thrifty = varies and (policy.is_guaranteed or policy.team.has_limit)
        if is_thrifty:
            yield Scope(moves, evicts=True, thrifty=True)
        yield Scope(moves, evicts=True)
        if policy.is_guaranteed and policy.obstacles.guarantee:
            yield Scope(moves, evicts=True, thrifty=is_thrifty, refills=True)


def plan(policy: PreemptionPolicy) -> Steps[MakeRoom | None]:
    """The decision holds at the moment that it is returned."""
    state, preemptor, version = policy.state, policy.preemptor, policy.state.version
    victims, replacements = Victims(state.snapshot), Replacements(policy)
    is_over_limit = not policy.team.affords(policy.committed, preemptor.price.least)
    if is_over_limit and not (yield from fill_back.own_victims(policy, victims)):
        return None
    failed_on = state.reservations.backoffs.get(preemptor.key, Backoff()).failed_on
    for avoid in dict.fromkeys((failed_on, frozenset[str]())):
        for scope in _scopes(policy):
            policy.scope = scope
            draft = yield from Search(policy, victims, replacements, avoid).run()
            if draft and (draft := (yield from fill_back.within_limit(policy, victims, draft))):
                draft = yield from fill_back.trimmed(policy, draft)
                if state.version != version and not _still_holds(policy, draft):
                    policy.obstacles.note_retry(policy.now)
                    return None
                # Room that is on its way goes by the usual order, unless the claimant could evict.
                is_entitled = draft.victim_set.victims or policy.may_evict
                return _decision(policy, draft) if is_entitled else None
    return None


def take_all(spots: list[Spot], draft: Draft) -> bool:
    """Books the spots in the draft's trial, one by one, for as long as they fit."""
    for spot in spots:
        node = draft.trial.node(spot.node)
        if node is None or not node.has_room_for(spot):
            return False
        draft.trial.take([spot])
    return True


def _current(victim: Victim, victims: Victims, policy: PreemptionPolicy) -> Victim | None:
    if victim.reservation:
        return victim
    first = policy.state.snapshot.neighbours.get(victim.pods[0].key)
    found = victims.of_pod(first) if first and not first.terminating else None
    uids = [{pod.pod.metadata.uid for pod in v.pods} for v in (victim, found) if v]
    return found if found and uids[0] == uids[1] and found.cost == victim.cost else None


def _still_holds(old: PreemptionPolicy, draft: Draft) -> bool:
    """The cluster has changed while the search was paused, so all is checked again, in one step."""
    state = old.state
    policy = PreemptionPolicy(
        state, finish(state.forecaster.forecast(old.now)), old.preemptor, old.now, old.obstacles
    )
    policy.scope, victims = old.scope, Victims(state.snapshot)
    current = list(filter(None, (_current(v, victims, policy) for v in draft.victim_set.victims)))
    victim_set = policy.victim_set_of(current, draft.cost)
    if victim_set is None or len(current) < len(draft.victim_set.victims):
        return False
    if len(victim_set.moved) != len(draft.victim_set.moved):
        return False
    fresh = Draft.begin(policy)
    for victim in current:
        victim.leave(fresh.trial)
    spots = [
        assignment.plan.spot for assignment in (*draft.assignments, *draft.replacements.values())
    ]
    return fill_back.is_lawful(policy, victim_set, draft) and take_all(spots, fresh)


def _grace_seconds(victim: Victim) -> int:
    return max((pod.pod.spec.termination_grace_period_seconds for pod in victim.pods), default=0)


def landing_for(
    victim: Victim, assignment: Assignment, now: float, until: float
) -> Reservation | None:
    """The hold that keeps a moved pod's new room for its replacement."""
    meta = victim.pods[0].pod.metadata
    if meta.owner is None:
        return None
    places, cost = (ReservedSpot(None, assignment.plan.spot),), costs.of_plan(assignment.plan)
    return Reservation(
        meta.uid,
        meta.namespace,
        victim.priority,
        Purpose.LANDING,
        places,
        cost,
        now,
        until,
        parent_uid=meta.owner.uid,
    )


def _purpose(policy: PreemptionPolicy, victim_set: VictimSet) -> Purpose:
    """A claimant that is planned for again is still the cause of its earlier evictions."""
    before = policy.state.reservations.get(policy.preemptor.key)
    if victim_set.own_secured or (before and before.purpose is Purpose.RECLAIM):
        return Purpose.RECLAIM
    if victim_set.losses and policy.is_within_guarantee(victim_set, policy.preemptor.price.least):
        return Purpose.RECLAIM
    has_evicted = any(victim.pods for victim in victim_set.victims) or (
        before and before.purpose.evicts
    )
    return Purpose.EVICTION if has_evicted else Purpose.DEPARTURE


def _decision(policy: PreemptionPolicy, draft: Draft) -> MakeRoom:
    state, preemptor, now, victim_set = policy.state, policy.preemptor, policy.now, draft.victim_set
    nodes = {assignment.plan.node.name for assignment in draft.assignments}
    awaited = (
        pod.ends_by or now
        for pod in policy.forecast.leaving
        if pod.node in nodes
        or (policy.team.has_limit and state.teams.of(pod.namespace) is policy.team)
    )
    until = SLACK_SECONDS + max(
        [now, *awaited, *(now + _grace_seconds(v) for v in victim_set.victims)]
    )
    evictions = tuple(
        Eviction(
            victim.pods,
            policy.means_for(victim, victim_set, draft.cost),
            landing_for(victim, draft.replacements[victim], now, until)
            if victim in draft.replacements
            else None,
        )
        for victim in victim_set.victims
        if victim.pods
    )
    reservation = Reservation(
        preemptor.key,
        preemptor.namespace,
        preemptor.priority,
        _purpose(policy, victim_set),
        preemptor.places([assignment.plan for assignment in draft.assignments]),
        draft.cost,
        now,
        until,
        state.reservations.backoffs.get(preemptor.key, Backoff()).lapses,
        nominates=any(not victim.has_gpus and victim.pods for victim in victim_set.victims),
    )
    return MakeRoom(
        reservation,
        evictions,
        tuple(victim.reservation for victim in victim_set.victims if victim.reservation),
    )
