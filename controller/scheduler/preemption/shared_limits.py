"""Takes a parent's limit back from the other teams under it, wherever their pods run."""

import dataclasses
from collections.abc import Iterable

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Victim, Victims, VictimSet
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Reservation
from gpu_core.runtime.steps import Steps, batches

_COMPARED = 32
"""Of the pods that are first in line, so that one large pod may go in place of many small ones."""


def _is_relative(policy: PreemptionPolicy, other: Team) -> bool:
    return other is not policy.team and policy.team.shares_a_limit_with(other)


def _reservations(policy: PreemptionPolicy) -> list[Reservation]:
    teams = policy.state.teams
    return [kept for kept in policy.beaten if _is_relative(policy, teams.of(kept.namespace))]


def may_take_back(policy: PreemptionPolicy) -> bool:
    """At a quick look."""
    teams = (*policy.borrowers, *policy.idle.teams)
    return any(_is_relative(policy, team) for team in teams) or bool(_reservations(policy))


def _pods(policy: PreemptionPolicy) -> Steps[list[PlacedPod]]:
    """Those that relatives may have borrowed or left idle, the first to give way first."""
    neighbours, leaving, found = policy.state.snapshot.neighbours, policy.forecast.leaving, []
    for team, shares in policy.borrowers.items():
        for namespace in team.namespaces if _is_relative(policy, team) else ():
            for batch in batches(neighbours.in_namespace(namespace)):
                pods = (pod for pod in batch if pod.claim_keys and pod.key not in leaving)
                found += [
                    ((pod.permanent, pod.stake, shares, pod.priority, -pod.since), pod)
                    for pod in pods
                    if policy.may_take(pod) and not pod.is_off_its_gpu
                ]
                yield
    relatives = (team for team in policy.idle.teams if _is_relative(policy, team))
    idle = filter(policy.gives_way, policy.idle.in_teams(relatives))
    return [*idle, *(pod for _, pod in sorted(found, key=lambda entry: entry[0]))]


def _with(
    policy: PreemptionPolicy, taken: VictimSet, victim: Victim | None, cost: Cost
) -> VictimSet | None:
    if victim is None or victim in taken.victims or policy.must_move(victim):
        return None
    is_of_use = policy.rights.eases_limit(victim, taken, cost)
    return policy.plus(taken, victim, cost) if is_of_use else None


def _is_enough(policy: PreemptionPolicy, taken: VictimSet, cost: Cost) -> bool:
    """The team's own limit is no matter for its relatives."""
    above = policy.rights.without(taken).above
    return above is None or above.affords(cost)


def _one_by_one(
    policy: PreemptionPolicy, taken: VictimSet, found: Iterable[Victim | None], cost: Cost
) -> Steps[VictimSet]:
    for victim in found:
        if _is_enough(policy, taken, cost):
            break
        taken = _with(policy, taken, victim, cost) or taken
        yield
    return taken


def take_back(policy: PreemptionPolicy, victims: Victims, draft: Draft) -> Steps[Draft]:
    """The draft with as many of the relatives' victims as the limits call for, and the rules allow."""
    cost = draft.cost
    if _is_enough(policy, draft.taken, cost):
        return draft
    held = map(victims.of_reservation, _reservations(policy))
    taken = yield from _one_by_one(policy, draft.taken, held, cost)
    pods = [] if _is_enough(policy, taken, cost) else (yield from _pods(policy))
    tries = []
    for victim in dict.fromkeys(map(victims.of_pod, pods[:_COMPARED])):
        tries.append(_with(policy, taken, victim, cost) or taken)
        yield
    tries.append((yield from _one_by_one(policy, taken, map(victims.of_pod, pods), cost)))
    if not any(_is_enough(policy, found, cost) for found in tries):
        # A small pod that goes first may leave its team too little borrowed to lose a large one.
        each = dict.fromkeys(map(victims.of_pod, pods))
        largest = sorted(filter(None, each), key=lambda victim: -victim.cost.memory)
        tries.append((yield from _one_by_one(policy, taken, largest, cost)))
    enough = (found for found in tries if _is_enough(policy, found, cost))
    taken = min(enough, key=lambda found: found.harm, default=tries[-1])
    for victim in taken.victims[len(draft.taken.victims) :]:
        victim.leave(draft.trial)
    return dataclasses.replace(draft, taken=taken)
