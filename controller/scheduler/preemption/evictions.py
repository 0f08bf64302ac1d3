"""Decides whom to move or evict for a claimant."""

from collections.abc import Iterator

from controller.scheduler.placement.state import Spot
from controller.scheduler.preemption import fill_back
from controller.scheduler.preemption.draft import Arrival, Draft
from controller.scheduler.preemption.policy import Rights, Scope, Tally
from controller.scheduler.preemption.preemptor import Eviction, MakeRoom
from controller.scheduler.preemption.replacements import Landings
from controller.scheduler.preemption.search import Search
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.reservations import SLACK_SECONDS, Backoff, Hold, Place, Purpose
from gpu_core.runtime.steps import Steps, finish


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
