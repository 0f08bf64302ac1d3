"""Quick estimates of the least harm on each node, by which a search for victims ranks the nodes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from controller.scheduler.forecast import Residents
from controller.scheduler.placement.neighbours import ORDINARY, PlacedPod, Stake
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import LOWEST, PreemptionReason
from controller.scheduler.quota.costs import PodSize
from gpu_core import names

_LAST_RESORT = Stake(grace_seconds=math.inf)


class Outlook(NamedTuple):
    """Roughly the least harm on one node, in the terms and the order of `Harm`."""

    reason: int
    own_priority: float
    stake: Stake
    pods: int
    rest: tuple[object, ...] = ()


Outlooks = Callable[[PreemptionPolicy, Residents, PodSize], Outlook | None]


def outlook_of(policy: PreemptionPolicy, residents: Residents, size: PodSize) -> Outlook | None:
    """None if the node has no victim."""
    found = _by_idle_pods(policy, residents, size) or _by_busy_pods(policy, residents, size)
    if found is None and residents.suspended and policy.suspended_on(residents):
        return Outlook(PreemptionReason.RECLAIM, LOWEST, _LAST_RESORT, 1)
    return found


def _as_idle(policy: PreemptionPolicy, pod: PlacedPod) -> tuple[bool, bool, float] | None:
    """Whether it would be evicted, whether it is bare, and since when it is idle, if it gives way."""
    if (since := policy.state.lookups.idle_since(pod.pod)) is None:
        return None
    # To find out anew whether it can be suspended is too slow for every idle pod of a cluster.
    if policy.this_pass.suspends and pod.pod.has_condition(names.SUSPENDABLE_CONDITION):
        return False, pod.stake.is_bare, since
    if not policy.gives_way(pod):
        return None
    return not policy.must_suspend(pod), pod.stake.is_bare, since


def _by_idle_pods(policy: PreemptionPolicy, residents: Residents, size: PodSize) -> Outlook | None:
    if not (residents.giving_way and policy.this_pass.idles):
        return None
    if not (idle := [found for pod in residents.giving_way if (found := _as_idle(policy, pod))]):
        return None
    # Where there are too few, the node is only as good as its busy pods are.
    lacking = max(0, residents.evictions_for(size) - len(idle))
    if lacking and (by_busy := _by_busy_pods(policy, residents, size)):
        return by_busy._replace(pods=min(lacking, by_busy.pods))
    return Outlook(PreemptionReason.IDLE, LOWEST, ORDINARY, lacking, min(idle))


def _by_busy_pods(policy: PreemptionPolicy, residents: Residents, size: PodSize) -> Outlook | None:
    if not (policy.this_pass.evicts or policy.this_pass.moves):
        return None
    alone, shares = residents.enough_alone(size), policy.shares_of_borrowers()
    lent = [
        (p.stake, shares[p.namespace], p.priority, -p.since)
        for p in alone or ()
        if p.namespace in shares
    ]
    if lent:
        best = min(lent)
        return Outlook(PreemptionReason.RECLAIM, LOWEST, best[0], 1, best[1:])
    count = 1 if alone is None else max(2, residents.evictions_for(size))
    if borrowing := shares.keys() & residents.cheapest_of.keys():
        namespace, stakes = min(borrowing, key=shares.__getitem__), residents.stakes
        stake = min(map(stakes.__getitem__, borrowing)) if stakes else ORDINARY
        first_lent = (shares[namespace], *residents.cheapest_of[namespace])
        return Outlook(PreemptionReason.RECLAIM, LOWEST, stake, count, first_lent)
    if policy.last_resorts(residents):
        return Outlook(PreemptionReason.RECLAIM, LOWEST, _LAST_RESORT, count)
    if (first := _first_to_take(policy, residents)) is None:
        return _by_awaited(policy, residents.node.name, count)
    starts = [p.since for p in alone or () if p.priority == first.priority and policy.may_take(p)]
    count, since = (1, max(starts)) if starts else (count, first.since)
    rest, stake = (LOWEST, first.priority, -since), residents.stakes.get(first.namespace, ORDINARY)
    if policy.may_evict_pod(first):
        return Outlook(PreemptionReason.PREEMPT, first.priority, stake, count, rest)
    return Outlook(PreemptionReason.MOVE, LOWEST, stake, count, rest)


def _by_awaited(policy: PreemptionPolicy, node: str, count: int) -> Outlook | None:
    if (first := min(policy.awaiting_on(node), key=lambda p: p.priority, default=None)) is None:
        return None
    if first.namespace in policy.shares_of_borrowers():
        return Outlook(PreemptionReason.RECLAIM, LOWEST, first.stake, count + 1)
    return Outlook(PreemptionReason.PREEMPT, first.priority, first.stake, count + 1)


def _first_to_take(policy: PreemptionPolicy, residents: Residents) -> PlacedPod | None:
    for pod in residents.pods:
        if policy.may_take(pod):
            return pod
        if pod.priority >= policy.preemptor.priority and not policy.this_pass.moves:
            break
    return None
