"""Completes a draft: adds the victims that the team's limit calls for, and spares the needless ones."""

import dataclasses
from collections.abc import Collection

from controller.scheduler.preemption import draft as drafts
from controller.scheduler.preemption.draft import Arrival, Draft
from controller.scheduler.preemption.policy import Rights, Tally
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.snapshot import Snapshot
from gpu_core.runtime.steps import Steps, batches

_FEW_NODES = 8


def own_victims(rights: Rights, victims: Victims) -> Steps[list[Victim]]:
    """Those that would free some of the claimant's budget, wherever they are."""
    teams, neighbours = rights.view.teams, rights.view.snapshot.neighbours
    holds = (hold for hold in rights.beaten if teams.of(hold.namespace) is rights.team)
    found = dict.fromkeys(map(victims.of_hold, holds))
    for namespace in rights.team.namespaces:
        for batch in batches(neighbours.in_namespace(namespace), 32):
            pods = (
                p for p in batch if p.claim_keys and not p.terminating and rights.may_preempt(p)
            )
            found |= dict.fromkeys(filter(None, map(victims.of_pod, pods)))
            yield
    return [v for v in found if v.cost.memory and v.priority < rights.claimant.priority]


def is_lawful(rights: Rights, tally: Tally, draft: Draft) -> bool:
    is_within_limit = rights.team.affords(rights.committed - tally.own, draft.cost)
    return is_within_limit and rights.allows(tally, draft.cost)


def within_limit(rights: Rights, victims: Victims, draft: Draft) -> Steps[Draft | None]:
    """Takes the team's own lowest priorities until its limit allows the claimant."""
    tally = draft.tally
    if is_lawful(rights, tally, draft):
        return draft

    def order(victim: Victim) -> tuple[object, ...]:
        used = rights.committed - tally.own - victim.cost
        is_enough = rights.team.affords(used, draft.cost)
        size = 0 if is_enough else -victim.cost.memory
        work = victim.cost.memory * (rights.now - victim.since)
        is_secured = rights.is_secured(victim)
        return (
            bool(victim.pods),
            victim.priority,
            is_secured,
            not is_enough,
            size,
            len(victim.pods),
            work,
        )

    for victim in sorted((yield from own_victims(rights, victims)), key=order):
        is_candidate = victim not in tally.victims and not rights.must_move(victim)
        if is_candidate and (more := rights.plus(tally, victim, draft.cost)):
            tally = more
            victim.leave(draft.trial)
            if is_lawful(rights, tally, draft):
                return dataclasses.replace(draft, tally=tally)
        yield
    return None


def trimmed(rights: Rights, draft: Draft) -> Steps[Draft]:
    """Spares each victim that the claimant can do without. The rules hold for what is left."""
    used = {spot.node for victim in draft.tally.victims for spot in victim.spots}
    spread = (v for v in draft.tally.victims if len({spot.node for spot in v.spots}) > 1)
    # Elsewhere than where a victim frees more than was asked of it, there is no room to spare.
    roomy = used if len(used) <= _FEW_NODES else {s.node for v in spread for s in v.spots}
    for victim in sorted(draft.tally.victims, key=lambda v: (-v.priority, v.since)):
        if len(draft.tally.victims) > 1 and _may_be_needless(victim, draft, roomy):
            draft = (yield from _sparing(rights, draft, victim, roomy)) or draft
        yield
    return draft


def _may_be_needless(victim: Victim, draft: Draft, roomy: Collection[str]) -> bool:
    """False where all the GPUs of its nodes end up taken whole, which is quick to see."""
    if not victim.has_gpus or not {spot.node for spot in victim.spots}.issuperset(roomy):
        return True
    for spot in victim.spots:
        node = draft.trial.node(spot.node)
        shares = [usage.held for usage in node.usages] if node else []
        if not all(len(held) == 1 and held[0].whole and not held[0].mig for held in shares):
            return True
    return False


def _sparing(
    rights: Rights, draft: Draft, victim: Victim, roomy: Collection[str]
) -> Steps[Draft | None]:
    """The draft without this victim, if its members can be placed again and the rules still hold."""
    members, nodes = rights.claimant.members, {spot.node for spot in victim.spots}
    landings = {other: arrival for other, arrival in draft.landings.items() if other is not victim}
    displaced = [n for n, arrival in enumerate(draft.arrivals) if arrival.plan.node.name in nodes]
    landed = [arrival for arrival in landings.values() if arrival.plan.node.name in nodes]

    def undo(trial: Snapshot) -> None:
        victim.come_back(trial)
        if own := draft.landings.get(victim):
            own.leave(trial)
        for arrival in (*(draft.arrivals[n] for n in displaced), *landed):
            arrival.leave(trial)

    undo(probe := draft.trial.fork())
    for arrival in landed:
        node = probe.node(arrival.plan.node.name)
        if node is None or not node.has_room_for(arrival.plan.spot):
            return None
        arrival.come(probe)
    arrivals, cost = list(draft.arrivals), draft.cost
    are_tied = any(member.follows is not None for member in members)
    for position in displaced:
        old, member = arrivals[position].plan, members[position]
        among = {old.node.name} if are_tied else {*nodes, *roomy}
        cost -= costs.of_plan(old)
        plan = yield from drafts.place_member(
            rights, probe, member.workload, member.demand, cost, sorted(among)
        )
        if plan is None:
            return None
        arrivals[position], cost = Arrival(member.workload, plan), cost + costs.of_plan(plan)
        arrivals[position].come(probe)
    tally = rights.tally_of((other for other in draft.tally.victims if other is not victim), cost)
    spared = Draft(draft.trial, tally or Tally(), tuple(arrivals), landings, cost)
    if tally is None or not is_lawful(rights, tally, spared):
        return None
    undo(draft.trial)
    for arrival in (*landed, *(arrivals[n] for n in displaced)):
        arrival.come(draft.trial)
    return spared
