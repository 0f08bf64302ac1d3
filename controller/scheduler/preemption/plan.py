"""One preemption, from the choice of victims to the decision that evicts them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from controller.scheduler.backfill import Window
from controller.scheduler.decisions import Eviction, EvictionReason, MakeRoom
from controller.scheduler.preemption import (
    fill_back,
    replacements,
    search,
    shared_limits,
    starvation,
    suspending,
)
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.passes import Pass
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import PreemptionReason, Victim
from controller.scheduler.reservations import SLACK_SECONDS, Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.api.suspension import SUSPEND_SECONDS
from gpu_core.runtime.steps import Steps, finish

_TOLD = {
    PreemptionReason.IDLE: (
        EvictionReason.IDLE,
        "it has been idle for longer than its team's rule allows, and {preemptor} needs its room",
    ),
    PreemptionReason.MOVE: (
        EvictionReason.MOVED,
        "it is movable and fits elsewhere, and {preemptor} needs its room",
    ),
    PreemptionReason.RECLAIM: (
        EvictionReason.RECLAIMED,
        "its team is borrowing, and another team is taking back what it is guaranteed",
    ),
    PreemptionReason.REBALANCE: (
        EvictionReason.REBALANCED,
        "its team has borrowed more, for its weight, than another team that waits",
    ),
    PreemptionReason.PREEMPT: (
        EvictionReason.PREEMPTED,
        "{preemptor} has a higher priority, and needs its room or its part of the budget",
    ),
}


def make_room(
    state: ClusterState, preemptor: Preemptor, now: float, obstacles: Obstacles
) -> Steps[MakeRoom | None]:
    """One preemption. The decision holds at the moment that it is returned.

    None leaves the preemptor waiting, with any reservation that it has. `obstacles` is filled in.
    """
    # 1. After a reservation that came to nothing, there is a pause.
    backoff, version = state.reservations.backoff(preemptor.key), state.version
    starving = set(state.reservations.starving.values())
    if now < backoff.not_before:
        obstacles.note_retry(backoff.not_before)
    if now < backoff.not_before or preemptor.reach is Reach.WAIT:
        return None
    # 2. Pods that are leaving count as gone, so that the same room is never made twice.
    policy = yield from PreemptionPolicy.at(now, state, preemptor, obstacles)
    obstacles.note_retry(policy.forecast.valid_until)
    own = state.reservations.get(preemptor.key)
    if own and own.is_promised and (yield from _will_come_true(policy, own)):
        return None
    # 3. It leaves planned starts their room. One that evicts takes the place of a small one.
    firm, window = _window(policy, evicts=False), _window(policy, evicts=policy.may_evict)
    joins = [join for member in preemptor.members for join in member.workload.asks.joins]
    if (yield from firm.is_delayed_by(policy.team, joins)):
        return None
    draft = yield from _best_draft(policy, window, backoff.failed_on)
    has_displaced = len(window.planned) < len(firm.planned)
    if has_displaced and draft and not draft.evicts and firm.is_touched_by(draft.assignments):
        draft = yield from _best_draft(policy, window := firm, backoff.failed_on)
    if draft and (yield from window.allows(policy.team, draft.cost - draft.taken.own)):
        # 6. If the cluster has changed while the search was paused, check all of it again.
        if state.version != version and not _still_holds(policy, draft):
            obstacles.note_retry(now)
        # Room that is on its way goes by the usual order, unless it could evict or is guaranteed.
        elif draft.taken.victims or policy.may_await:
            return _decision(policy, draft)
    # 7. With no victims to be had, a workload that has waited long reserves GPUs as they come free.
    if now < (starves_at := preemptor.waiting_since + state.tuning.hold_after_seconds):
        obstacles.note_retry(starves_at)
        return None
    if (own and own.is_promised) or state.timetable.get(preemptor.key):
        return None
    # Small planned starts go ahead under it, or a stream of them would keep it out for ever.
    policy.keep_clear_of(replace(firm, planned=[p for p in firm.planned if p.is_large]))
    decision = yield from starvation.reserve(policy)
    # Another may have reserved the same GPUs during a pause, and each would keep the other out.
    if decision and not starving.issuperset(state.reservations.starving.values()):
        obstacles.note_retry(now)
        return None
    return decision


def _window(policy: PreemptionPolicy, *, evicts: bool) -> Window:
    claimant = policy.claimant._replace(evicts=evicts)
    return Window.for_ever(policy.state, policy.now, claimant, policy.preemptor.key)


def _best_draft(
    policy: PreemptionPolicy, window: Window, failed_on: frozenset[str]
) -> Steps[Draft | None]:
    policy.keep_clear_of(window)
    policy.begin(Pass())
    victims, moves = policy.victims(), Replacements(policy)
    # Past a limit, only pods under that limit can make way for it.
    has_hope = policy.account.affords(policy.preemptor.price.least) or (
        policy.team in policy.idle.teams
        or shared_limits.may_take_back(policy)
        or (yield from fill_back.own_victims(policy, victims))
    )
    for avoid, this_pass in _passes(policy, failed_on) if has_hope else ():
        # 4. Find the least harmful victims, by the mildest means that will do.
        policy.begin(this_pass)
        of_pass = policy.victims() if this_pass.suspends else victims
        draft = yield from search.find(policy, of_pass, moves, avoid)
        if draft := draft and (yield from fill_back.within_limit(policy, of_pass, draft)):
            # 5. Spare each victim that turns out not to be needed, and suspend those that can be.
            draft = yield from fill_back.fill_back(policy, draft)
            draft = yield from suspending.with_suspensions(policy, draft)
            if draft and moves.leave_enough_for(draft):
                return draft
    return None


def _passes(
    policy: PreemptionPolicy, failed_on: frozenset[str]
) -> Iterator[tuple[frozenset[str], Pass]]:
    """The searches to make, the mildest first, each with the nodes that it avoids."""
    moves = policy.may_move
    varies = any(size.varies for size in policy.preemptor.price.sizes.values())
    cheap_first = varies and (policy.is_guaranteed or policy.team.has_limit)
    for avoid in dict.fromkeys((failed_on, frozenset[str]())):
        if policy.idle.exist:
            yield avoid, Pass(idles=True, suspends=True)
            yield avoid, Pass(idles=True)
        if moves or (policy.beaten and not policy.may_await):
            yield avoid, Pass(moves=moves)
        if policy.idle.exist and policy.may_evict_busy:
            yield avoid, Pass(moves, evicts=True, only_cheap_gpus=cheap_first, idles=True)
        # The rest go by rights alone, which hold against protections that the idle rule does not.
        if policy.may_await or policy.beaten:
            if cheap_first:
                yield avoid, Pass(moves, evicts=True, only_cheap_gpus=True)
            if varies and policy.is_guaranteed and shared_limits.may_take_back(policy):
                yield avoid, Pass(moves, evicts=True, only_guaranteed_gpus=True)
            yield avoid, Pass(moves, evicts=True)
            if policy.is_guaranteed and policy.obstacles.guarantee:
                yield avoid, Pass(moves, evicts=True, only_cheap_gpus=cheap_first, refills=True)


def _will_come_true(policy: PreemptionPolicy, reservation: Reservation) -> Steps[bool]:
    """Whether the reserved room is free once the pods that are leaving have gone."""
    draft = Draft.begin(policy)
    members = policy.preemptor.members
    workloads = {m.workload.key: m.workload for m in members if not m.workload.is_awaited}
    if set(reservation.pod_keys) != workloads.keys() or len(reservation.places) != len(members):
        return False
    for pod, spot in reservation.places:
        if pod and spot and not workloads[pod.key].asks.rules.attracted_by:
            barred = yield from workloads[pod.key].vetoes(draft.trial.neighbours)
            if any(veto(spot.node) for veto in barred):
                return False
    # Reservations against starvation may have come on top since, and wait their turn.
    for other in policy.state.reservations.starving.values():
        other.lift_in(draft.trial)
    return draft.take_all(reservation.spots)


def _still_holds(old: PreemptionPolicy, draft: Draft) -> bool:
    """Checks the draft against the cluster as it is now, in one step."""
    policy = finish(PreemptionPolicy.at(old.now, old.state, old.preemptor, old.obstacles))
    policy.begin(old.this_pass)
    policy.keep_clear_of(_window(policy, evicts=draft.evicts))
    victims = policy.victims()
    current = list(filter(None, map(victims.unchanged, draft.taken.victims)))
    taken = policy.victim_set_of(current, draft.cost)
    if taken is None or len(current) < len(draft.taken.victims):
        return False
    if len(taken.moved) != len(draft.taken.moved) or len(taken.idle) != len(draft.taken.idle):
        return False
    if not policy.permits(taken, draft.cost):
        return False
    if not all(policy.state.lookups.can_suspend(v.pods[0].pod) for v in draft.suspended):
        return False
    fresh = Draft.begin(policy)
    for before, victim in zip(draft.taken.victims, current, strict=True):
        victim.leave(fresh.trial)
        if before in draft.suspended:
            fresh.trial.take(suspending.kept_by(victim))
    return fresh.take_all(a.plan.spot for a in (*draft.assignments, *draft.replacements.values()))


def _purpose(policy: PreemptionPolicy, draft: Draft) -> Purpose:
    """A preemptor that is planned for again is still the cause of its earlier evictions."""
    before, taken = policy.state.reservations.get(policy.preemptor.key), draft.taken
    if taken.own_secured.memory or (before and before.purpose is Purpose.RECLAIM):
        return Purpose.RECLAIM
    if policy.has_reclaimed(taken, draft.cost):
        return Purpose.RECLAIM
    has_evicted = any(victim.pods for victim in taken.victims) or (before and before.purpose.evicts)
    return Purpose.EVICTION if has_evicted else Purpose.DEPARTURE


def _eviction(policy: PreemptionPolicy, draft: Draft, victim: Victim, until: float) -> Eviction:
    way, terms = policy.reason_for(victim, draft.taken, draft.cost), policy.terms
    (reason, cause), is_lent = _TOLD[way], not policy.this_pass.refills
    ends_by = terms.limit_for(victim, way) if is_lent else math.inf
    there = (m.workload for m in policy.preemptor.members if not m.workload.is_awaited)
    first = f"pod {next(there).key}"
    is_neighbour = policy.preemptor.namespace == victim.namespace
    whom = first if is_neighbour else "a workload of another namespace"
    cause = cause.format(preemptor=whom)
    if victim.is_suspended:
        cause = f"it is suspended, and {whom} needs what it still keeps of its node"
    if len(victim.pods) > 1:
        cause += "; pods of one gang or claim go together"
    suspends_by = suspending.deadline(policy.now, ends_by) if victim in draft.suspended else None
    if suspends_by is None and policy.state.lookups.can_suspend(victim.pods[0].pod):
        cause += "; suspending it would not do, as it would keep its node, CPU and RAM, and bar MIG"
    if suspends_by is None and ends_by < victim.ends_by(policy.now):
        room = "idle" if way is PreemptionReason.IDLE else "borrowed"
        cause += (
            f"; {room} room is returned in time, so it has {ends_by - policy.now:.0f} s to stop"
        )
    new_place = draft.replacements.get(victim)
    kept = new_place and replacements.reservation_for(victim, new_place, policy.now, until)
    overrides = is_lent and terms.have_run_out(victim, way)
    pods = tuple(placed.pod for placed in victim.pods)
    return Eviction(pods, reason, cause, kept, ends_by, overrides, suspends_by)


def _decision(policy: PreemptionPolicy, draft: Draft) -> MakeRoom:
    state, preemptor, now, victims = policy.state, policy.preemptor, policy.now, draft.taken.victims
    nodes, team = {assignment.node for assignment in draft.assignments}, policy.team
    awaited = (
        pod.ends_by or pod.suspends_by or now
        for pod in (*policy.forecast.leaving.values(), *policy.forecast.suspending)
        if pod.node in nodes or team.shares_a_limit_with(state.teams.of(pod.namespace))
    )
    ends = (policy.terms.ends_by(v, policy.reason_for(v, draft.taken, draft.cost)) for v in victims)
    # If suspending fails, the eviction begins only then.
    delay = SUSPEND_SECONDS if draft.suspended else 0
    until = SLACK_SECONDS + max([now, *awaited, *(end + delay for end in ends)])
    reservation = Reservation(
        preemptor.key,
        preemptor.namespace,
        preemptor.priority,
        _purpose(policy, draft),
        draft.places,
        draft.cost,
        now,
        until,
        state.reservations.backoff(preemptor.key).lapses,
        nominates=any(victim.pods and not victim.has_gpus for victim in victims),
    )
    each = {victim: _eviction(policy, draft, victim, until) for victim in victims if victim.pods}
    evictions = tuple(eviction for victim, eviction in each.items() if not victim.awaited)
    broken_gangs = tuple(eviction for victim, eviction in each.items() if victim.awaited)
    yielded = tuple(kept for victim in victims for kept in victim.reservations)
    hurried = tuple(suspending.too_slow(policy, draft))
    return MakeRoom(reservation, evictions, yielded, broken_gangs, hurried)
