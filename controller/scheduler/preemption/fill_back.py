"""Completes a draft: adds the victims that the limits call for, and spares the needless ones."""

import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

from controller.scheduler.preemption import shared_limits
from controller.scheduler.preemption.draft import Draft, place_in_free_room
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota.costs import Cost
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Assignment
from gpu_core.runtime.steps import Steps, batches

_FEW_NODES = 8


def own_victims(policy: PreemptionPolicy, victims: Victims) -> Steps[list[Victim]]:
    """Those that would free some of the preemptor's budget, wherever they are."""
    teams, neighbours = policy.state.teams, policy.state.snapshot.neighbours
    kept = (found for found in policy.beaten if teams.of(found.namespace) is policy.team)
    found = dict.fromkeys(map(victims.of_reservation, kept))
    for namespace in policy.team.namespaces:
        for batch in batches(neighbours.in_namespace(namespace), 32):
            live = (p for p in batch if p.claim_keys and not (p.terminating or p.is_off_its_gpu))
            pods = filter(policy.may_preempt, live)
            found |= dict.fromkeys(filter(None, map(victims.of_pod, pods)))
            yield
    lower = [v for v in found if v.priority < policy.preemptor.priority]
    idle = map(victims.of_pod, filter(policy.gives_way, policy.idle.in_teams([policy.team])))
    return [v for v in dict.fromkeys((*lower, *filter(None, idle))) if v.cost.memory]


class _Value(NamedTuple):
    """How much one of the team's own victims is worth sparing."""

    has_pods: bool
    is_busy: bool
    priority: int
    is_secured: bool
    is_not_enough: bool
    minus_memory: int
    pods: int
    work: float


def within_limit(policy: PreemptionPolicy, victims: Victims, draft: Draft) -> Steps[Draft | None]:
    """Takes what relatives have borrowed, and then the team's own lowest priorities, until every
    limit allows the preemptor.
    """
    if not policy.permits(draft.taken, draft.cost):
        draft = yield from shared_limits.take_back(policy, victims, draft)
    if policy.permits(taken := draft.taken, draft.cost):
        return draft

    def value_of(victim: Victim) -> _Value:
        is_enough = policy.rights.without(taken).minus(victim.cost).affords(draft.cost)
        return _Value(
            bool(victim.pods),
            not all(map(policy.gives_way, victim.pods)),
            victim.priority,
            policy.secured_depth(victim, len(policy.team.levels), draft.cost) > 0,
            not is_enough,
            0 if is_enough else -victim.cost.memory,
            len(victim.pods),
            victim.cost.memory * (policy.now - victim.since),
        )

    for victim in sorted((yield from own_victims(policy, victims)), key=value_of):
        is_candidate = victim not in taken.victims and not policy.must_move(victim)
        if is_candidate and (more := policy.plus(taken, victim, draft.cost)):
            taken = more
            victim.leave(draft.trial)
            if policy.permits(taken, draft.cost):
                return dataclasses.replace(draft, taken=taken)
        yield
    return None


def fill_back(policy: PreemptionPolicy, draft: Draft) -> Steps[Draft]:
    """Spares each victim that the preemptor can do without. The rules hold for what is left."""
    used = {spot.node for victim in draft.taken.victims for spot in victim.spots}
    spread = (v for v in draft.taken.victims if len({spot.node for spot in v.spots}) > 1)
    # Elsewhere than where a victim frees more than was asked of it, there is no room to spare.
    roomy = used if len(used) <= _FEW_NODES else {s.node for v in spread for s in v.spots}
    for victim in sorted(draft.taken.victims, key=lambda v: (-v.priority, v.since)):
        if len(draft.taken.victims) > 1 and _may_be_needless(victim, draft, roomy):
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
        if not all(len(own) == 1 and own[0].whole and not own[0].mig for own in shares):
            return True
    return False


def _affords(policy: PreemptionPolicy, others: Cost, cost: Cost) -> bool:
    return policy.affords(others + cost)


def _sparing(
    policy: PreemptionPolicy, draft: Draft, victim: Victim, roomy: Collection[str]
) -> Steps[Draft | None]:
    """The draft without this victim, if its members can be placed again and the rules still hold."""
    members, nodes = draft.members, {spot.node for spot in victim.spots}
    replacements = {
        other: assignment for other, assignment in draft.replacements.items() if other is not victim
    }
    displaced = [n for n, assignment in enumerate(draft.assignments) if assignment.node in nodes]
    moved_here = [assignment for assignment in replacements.values() if assignment.node in nodes]

    def undo(trial: Snapshot) -> None:
        victim.come_back(trial)
        if own := draft.replacements.get(victim):
            own.leave(trial)
        for assignment in (*(draft.assignments[n] for n in displaced), *moved_here):
            assignment.leave(trial)

    undo(probe := draft.trial.fork())
    for assignment in moved_here:
        node = probe.node(assignment.node)
        if node is None or not node.has_room_for(assignment.plan.spot):
            return None
        assignment.come(probe)
    assignments, cost = list(draft.assignments), draft.cost
    are_tied = any(member.follows is not None for member in members)
    for position in displaced:
        old, member = assignments[position].plan, members[position]
        among = {old.node.name} if are_tied else {*nodes, *roomy}
        among &= among if member.among is None else member.among
        cost -= policy.cost_of(old, draft.taken)
        affords = functools.partial(_affords, policy, cost)
        plan = yield from place_in_free_room(
            probe, member.workload, member.demand, affords, among=sorted(among)
        )
        if plan is None:
            return None
        assignments[position] = Assignment(member.workload, plan)
        cost += policy.cost_of(plan, draft.taken)
        assignments[position].come(probe)
    taken = policy.victim_set_of(
        (other for other in draft.taken.victims if other is not victim), cost
    )
    if taken is None or not policy.permits(taken, cost):
        return None
    undo(draft.trial)
    for assignment in (*moved_here, *(assignments[n] for n in displaced)):
        assignment.come(draft.trial)
    return Draft(draft.trial, taken, tuple(assignments), replacements, cost, members)
