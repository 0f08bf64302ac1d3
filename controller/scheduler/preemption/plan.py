"""The planner's one entrance."""

from collections.abc import Iterator

from controller.scheduler import vetoes
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.preemption import fill_back, starvation
from controller.scheduler.preemption.draft import Arrival, Draft
from controller.scheduler.preemption.policy import Rights, Scope, Tally
from controller.scheduler.preemption.preemptor import Claimant, Eviction, MakeRoom, Obstacles
from controller.scheduler.preemption.replacements import Landings
from controller.scheduler.preemption.search import Search
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.reservations import SLACK_SECONDS, Backoff, Hold, Place, Purpose
from controller.scheduler.state import View
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps, finish


def _will_come_true(rights: Rights, hold: Hold) -> Steps[bool]:
    """Whether the held room is free once the pods that are leaving have gone."""
    draft = Draft.begin(rights)
    workloads = {member.workload.key: member.workload for member in rights.claimant.members}
    if set(hold.pod_keys) != workloads.keys():
        return False
    for pod, spot in hold.places:
        if pod and spot and not workloads[pod.key].ask.rules.attracted_by:
            barred = yield from vetoes.all_for(workloads[pod.key], draft.trial.neighbours)
            if any(veto(spot.node) for veto in barred):
                return False
    # Holds against starvation may have come on top since, and wait their turn.
    for other in rights.view.holds.starving.values():
        other.lift_in(draft.trial)
    return take_all(hold.spots, draft)


def make_room(
    view: View, claimant: Claimant, now: float, obstacles: Obstacles
) -> Steps[MakeRoom | None]:
    """None leaves the claimant waiting, with any hold that it has. `obstacles` is filled in."""
    not_before = view.holds.backoffs.get(claimant.key, Backoff()).not_before
    if claimant.reach is Reach.WAIT or now < not_before:
        obstacles.note_retry(not_before if now < not_before else obstacles.retry_at)
        return None
    rights = Rights(view, (yield from view.forecaster.forecast(now)), claimant, now, obstacles)
    obstacles.note_retry(rights.forecast.valid_until)
    hold = view.holds.get(claimant.key)
    is_starving = hold is not None and hold.purpose is Purpose.STARVATION
    if hold and not is_starving and (yield from _will_come_true(rights, hold)):
        return None
    if decision := (yield from plan(rights)):
        return decision
    starves_at = claimant.waiting_since + view.tuning.hold_after_seconds
    if now < starves_at:
        obstacles.note_retry(starves_at)
        return None
    return None if hold and not is_starving else (yield from starvation.plan(rights))


def _scopes(rights: Rights) -> Iterator[Scope]:
    """The passes, the mildest first."""
    moves = rights.may_move
    if moves or (rights.beaten and not rights.may_evict):
        yield Scope(moves=moves)
    if rights.may_evict or rights.beaten:
        varies = any(shape.varies for shape in rights.claimant.price.shapes.values())
        is_thrifty = varies and (rights.is_guaranteed or rights.team.has_limit)
        if is_thrifty:
            yield Scope(moves, evicts=True, thrifty=True)
        yield Scope(moves, evicts=True)
        if rights.is_guaranteed and rights.obstacles.guarantee:
            yield Scope(moves, evicts=True, thrifty=is_thrifty, refills=True)


def plan(rights: Rights) -> Steps[MakeRoom | None]:
    """The decision holds at the moment that it is returned."""
    view, claimant, version = rights.view, rights.claimant, rights.view.version
    victims, landings = Victims(view.snapshot), Landings(rights)
    is_over_limit = not rights.team.affords(rights.committed, claimant.price.least)
    if is_over_limit and not (yield from fill_back.own_victims(rights, victims)):
        return None
    failed_on = view.holds.backoffs.get(claimant.key, Backoff()).failed_on
    for avoid in dict.fromkeys((failed_on, frozenset[str]())):
        for scope in _scopes(rights):
            rights.scope = scope
            draft = yield from Search(rights, victims, landings, avoid).run()
            if draft and (draft := (yield from fill_back.within_limit(rights, victims, draft))):
                draft = yield from fill_back.trimmed(rights, draft)
                if view.version != version and not _still_holds(rights, draft):
                    rights.obstacles.note_retry(rights.now)
                    return None
                # Room that is on its way goes by the usual order, unless the claimant could evict.
                is_entitled = draft.tally.victims or rights.may_evict
                return _decision(rights, draft) if is_entitled else None
    return None


def take_all(spots: list[Spot], draft: Draft) -> bool:
    """Books the spots in the draft's trial, one by one, for as long as they fit."""
    for spot in spots:
        node = draft.trial.node(spot.node)
        if node is None or not node.has_room_for(spot):
            return False
        draft.trial.take([spot])
    return True


def _current(victim: Victim, victims: Victims, rights: Rights) -> Victim | None:
    if victim.hold:
        return victim
    first = rights.view.snapshot.neighbours.get(victim.pods[0].key)
    found = victims.of_pod(first) if first and not first.terminating else None
    uids = [{pod.pod.metadata.uid for pod in v.pods} for v in (victim, found) if v]
    return found if found and uids[0] == uids[1] and found.cost == victim.cost else None


def _still_holds(old: Rights, draft: Draft) -> bool:
    """The cluster has changed while the search was paused, so all is checked again, in one step."""
    view = old.view
    rights = Rights(
        view, finish(view.forecaster.forecast(old.now)), old.claimant, old.now, old.obstacles
    )
    rights.scope, victims = old.scope, Victims(view.snapshot)
    current = list(filter(None, (_current(v, victims, rights) for v in draft.tally.victims)))
    tally = rights.tally_of(current, draft.cost)
    if tally is None or len(current) < len(draft.tally.victims):
        return False
    if len(tally.moved) != len(draft.tally.moved):
        return False
    fresh = Draft.begin(rights)
    for victim in current:
        victim.leave(fresh.trial)
    spots = [arrival.plan.spot for arrival in (*draft.arrivals, *draft.landings.values())]
    return fill_back.is_lawful(rights, tally, draft) and take_all(spots, fresh)


def _grace_seconds(victim: Victim) -> int:
    return max((pod.pod.spec.termination_grace_period_seconds for pod in victim.pods), default=0)


def landing_for(victim: Victim, arrival: Arrival, now: float, until: float) -> Hold | None:
    """The hold that keeps a moved pod's new room for its replacement."""
    meta = victim.pods[0].pod.metadata
    if meta.owner is None:
        return None
    places, cost = (Place(None, arrival.plan.spot),), costs.of_plan(arrival.plan)
    return Hold(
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


def _purpose(rights: Rights, tally: Tally) -> Purpose:
    """A claimant that is planned for again is still the cause of its earlier evictions."""
    before = rights.view.holds.get(rights.claimant.key)
    if tally.own_secured or (before and before.purpose is Purpose.RECLAIM):
        return Purpose.RECLAIM
    if tally.losses and rights.is_within_guarantee(tally, rights.claimant.price.least):
        return Purpose.RECLAIM
    has_evicted = any(victim.pods for victim in tally.victims) or (before and before.purpose.evicts)
    return Purpose.EVICTION if has_evicted else Purpose.DEPARTURE


def _decision(rights: Rights, draft: Draft) -> MakeRoom:
    view, claimant, now, tally = rights.view, rights.claimant, rights.now, draft.tally
    nodes = {arrival.plan.node.name for arrival in draft.arrivals}
    awaited = (
        pod.ends_by or now
        for pod in rights.forecast.leaving
        if pod.node in nodes
        or (rights.team.has_limit and view.teams.of(pod.namespace) is rights.team)
    )
    until = SLACK_SECONDS + max([now, *awaited, *(now + _grace_seconds(v) for v in tally.victims)])
    evictions = tuple(
        Eviction(
            victim.pods,
            rights.means_for(victim, tally, draft.cost),
            landing_for(victim, draft.landings[victim], now, until)
            if victim in draft.landings
            else None,
        )
        for victim in tally.victims
        if victim.pods
    )
    hold = Hold(
        claimant.key,
        claimant.namespace,
        claimant.priority,
        _purpose(rights, tally),
        claimant.places([arrival.plan for arrival in draft.arrivals]),
        draft.cost,
        now,
        until,
        view.holds.backoffs.get(claimant.key, Backoff()).lapses,
        nominates=any(not victim.has_gpus and victim.pods for victim in tally.victims),
    )
    return MakeRoom(hold, evictions, tuple(victim.hold for victim in tally.victims if victim.hold))
