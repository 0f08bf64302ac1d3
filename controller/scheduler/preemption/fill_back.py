"""Completes a draft: adds the victims that the team's limit calls for, and spares the needless ones."""

import dataclasses
from collections.abc import Collection

from controller.scheduler.preemption import draft as drafts
from controller.scheduler.preemption.draft import Assignment, Draft
from controller.scheduler.preemption.policy import PreemptionPolicy, VictimSet
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.snapshot import Snapshot
from gpu_core.runtime.steps import Steps, batches

_FEW_NODES = 8


def own_victims(policy: PreemptionPolicy, victims: Victims) -> Steps[list[Victim]]:
    """Those that would free some of the claimant's budget, wherever they are."""
    teams, neighbours = policy.state.teams, policy.state.snapshot.neighbours
    reservations = (
        reservation
        for reservation in policy.beaten
        if teams.of(reservation.namespace) is policy.team
    )
    found = dict.fromkeys(map(victims.of_reservation, reservations))
    for namespace in policy.team.namespaces:
        for batch in batches(neighbours.in_namespace(namespace), 32):
            pods = (
                p for p in batch if p.claim_keys and not p.terminating and policy.may_preempt(p)
            )
            found |= dict.fromkeys(filter(None, map(victims.of_pod, pods)))
            yield
    return [v for v in found if v.cost.memory and v.priority < policy.preemptor.priority]


def is_lawful(policy: PreemptionPolicy, victim_set: VictimSet, draft: Draft) -> bool:
    is_within_limit = policy.team.affords(policy.committed - victim_set.own, draft.cost)
    return is_within_limit and policy.allows(victim_set, draft.cost)


def within_limit(policy: PreemptionPolicy, victims: Victims, draft: Draft) -> Steps[Draft | None]:
    """Takes the team's own lowest priorities until its limit allows the claimant."""
    victim_set = draft.victim_set
    if is_lawful(policy, victim_set, draft):
        return draft

    def order(victim: Victim) -> tuple[object, ...]:
        used = policy.committed - victim_set.own - victim.cost
        is_enough = policy.team.affords(used, draft.cost)
        size = 0 if is_enough else -victim.cost.memory
        work = victim.cost.memory * (policy.now - victim.since)
        is_secured = policy.is_secured(victim)
        return (
            bool(victim.pods),
            victim.priority,
            is_secured,
            not is_enough,
            size,
            len(victim.pods),
            work,
        )

    for victim in sorted((yield from own_victims(policy, victims)), key=order):
        is_candidate = victim not in victim_set.victims and not policy.must_move(victim)
        if is_candidate and (more := policy.plus(victim_set, victim, draft.cost)):
            victim_set = more
            victim.leave(draft.trial)
            if is_lawful(policy, victim_set, draft):
                return dataclasses.replace(draft, victim_set=victim_set)
        yield
    return None


def trimmed(policy: PreemptionPolicy, draft: Draft) -> Steps[Draft]:
    """Spares each victim that the claimant can do without. The rules hold for what is left."""
    used = {spot.node for victim in draft.victim_set.victims for spot in victim.spots}
    spread = (v for v in draft.victim_set.victims if len({spot.node for spot in v.spots}) > 1)
    # Elsewhere than where a victim frees more than was asked of it, there is no room to spare.
    roomy = used if len(used) <= _FEW_NODES else {s.node for v in spread for s in v.spots}
    for victim in sorted(draft.victim_set.victims, key=lambda v: (-v.priority, v.since)):
        if len(draft.victim_set.victims) > 1 and _may_be_needless(victim, draft, roomy):
            draft = (yield from _sparing(policy, draft, victim, roomy)) or draft
        yield
    return draft


def _may_be_needless(victim: Victim, draft: Draft, roomy: Collection[str]) -> bool:
    """False where all the GPUs of its nodes end up taken whole, which is quick to see."""
    if not victim.has_gpus or not {spot.node for spot in victim.spots}.issuperset(roomy):
        return True
    for spot in victim.spots:
        node = draft.trial.node(spot.node)
        shares = [occupancy.shares for occupancy in node.occupancies] if node else []
        if not all(len(held) == 1 and held[0].whole and not held[0].mig for held in shares):
            return True
    return False


def _sparing(
    policy: PreemptionPolicy, draft: Draft, victim: Victim, roomy: Collection[str]
) -> Steps[Draft | None]:
    """The draft without this victim, if its members can be placed again and the rules still hold."""
    members, nodes = policy.preemptor.members, {spot.node for spot in victim.spots}
    replacements = {
        other: assignment for other, assignment in draft.replacements.items() if other is not victim
    }
    displaced = [
        n for n, assignment in enumerate(draft.assignments) if assignment.plan.node.name in nodes
    ]
    landed = [
        assignment for assignment in replacements.values() if assignment.plan.node.name in nodes
    ]

    def undo(trial: Snapshot) -> None:
        victim.come_back(trial)
        if own := draft.replacements.get(victim):
            own.leave(trial)
        for assignment in (*(draft.assignments[n] for n in displaced), *landed):
            assignment.leave(trial)

    undo(probe := draft.trial.fork())
    for assignment in landed:
        node = probe.node(assignment.plan.node.name)
        if node is None or not node.has_room_for(assignment.plan.spot):
            return None
        assignment.come(probe)
    assignments, cost = list(draft.assignments), draft.cost
    are_tied = any(member.follows is not None for member in members)
    for position in displaced:
        old, member = assignments[position].plan, members[position]
        among = {old.node.name} if are_tied else {*nodes, *roomy}
        cost -= costs.of_plan(old)
        plan = yield from drafts.place_member(
            policy, probe, member.workload, member.demand, cost, sorted(among)
        )
        if plan is None:
            return None
        assignments[position], cost = Assignment(member.workload, plan), cost + costs.of_plan(plan)
        assignments[position].come(probe)
    victim_set = policy.victim_set_of(
        (other for other in draft.victim_set.victims if other is not victim), cost
    )
    spared = Draft(draft.trial, victim_set or VictimSet(), tuple(assignments), replacements, cost)
    if victim_set is None or not is_lawful(policy, victim_set, spared):
        return None
    undo(draft.trial)
    for assignment in (*landed, *(assignments[n] for n in displaced)):
        assignment.come(draft.trial)
    return spared
