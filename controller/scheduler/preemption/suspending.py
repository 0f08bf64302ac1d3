"""Which of a draft's victims need only be suspended. Such a pod frees its GPU, and keeps all else."""

import dataclasses

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.reservations import gpus_of
from controller.scheduler.snapshot import Snapshot
from gpu_core import booking
from gpu_core.api.suspension import SUSPEND_SECONDS
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps

# From a suspension that has come to nothing until the pod has been killed.
_EVICTION_SECONDS = 5


def deadline(now: float, free_by: float) -> float:
    """When suspending is given up, so that an eviction can still free the GPU in time."""
    return now + min(SUSPEND_SECONDS, max((free_by - now) / 2, free_by - now - _EVICTION_SECONDS))


def too_slow(policy: PreemptionPolicy, draft: Draft) -> list[tuple[Pod, float]]:
    """The suspensions under way that could make a guarantee late, each with a deadline that cannot."""
    now, owed = policy.now, policy.prospects.deadline
    under_way = policy.forecast.suspending if policy.is_guaranteed else ()
    slow = (pod for pod in under_way if (pod.suspends_by or now) > owed.free_by(now))
    latest = max(owed.protections_end, deadline(now, now + owed.margin))
    return [(placed.pod, latest) for placed in slow if _is_counted_on(policy, draft, placed)]


def _is_counted_on(policy: PreemptionPolicy, draft: Draft, pod: PlacedPod) -> bool:
    if policy.team.shares_a_limit_with(policy.state.teams.of(pod.namespace)):
        return True
    node, wanted = (
        policy.state.snapshot.node(pod.node),
        gpus_of(a.plan.spot for a in draft.assignments),
    )
    return any(
        (pod.node, gpu) in wanted for gpu, _ in (node.shares_of(pod.claim_keys) if node else ())
    )


def kept_by(victim: Victim) -> list[Spot]:
    return [dataclasses.replace(spot, shares=()) for spot in victim.spots]


def with_suspensions(policy: PreemptionPolicy, draft: Draft) -> Steps[Draft | None]:
    """None if a victim that may only be suspended would have to be evicted."""
    can_suspend = policy.state.lookups.can_suspend
    lone = (v for v in draft.taken.victims if len(v.pods) == len(v.running) == 1)
    candidates = [v for v in lone if v not in draft.replacements and can_suspend(v.pods[0].pod)]
    if not candidates:
        return draft
    room, around, suspended = draft.trial.fork(), Draft.begin(policy).trial, set[Victim]()
    for victim in draft.taken.victims:
        victim.leave(around)
    # Where the node has room for only some to stay, those with the most to lose do.
    for victim in sorted(candidates, key=lambda v: (-v.bare_pods, v.since)):
        kept = kept_by(victim)
        if _leaves_room(draft, victim, kept, room) and (
            yield from _is_borne(draft, victim, around)
        ):
            room.take(kept)
            suspended.add(victim)
        elif policy.must_suspend(victim.pods[0]):
            return None
        yield
    return dataclasses.replace(draft, suspended=frozenset(suspended))


def _leaves_room(draft: Draft, victim: Victim, kept: list[Spot], room: Snapshot) -> bool:
    """Whether those who come to its node need none of what it keeps."""
    name = victim.pods[0].node
    coming = (a.plan.spot for a in (*draft.assignments, *draft.replacements.values()))
    gpus = {gpu for spot in victim.spots for gpu, _ in spot.shares}
    devices = {device for spot in kept for device in spot.devices}
    if (node := room.node(name)) is None:
        return False
    free = node.plus(kept).free
    for spot in (spot for spot in coming if spot.node == name):
        needs_mig = any(g in gpus and booking.mode_of(s) == "MIG" for g, s in spot.shares)
        is_short = any(free.get(resource, 0) < 0 for resource, _ in spot.resources)
        if needs_mig or is_short or devices.intersection(spot.devices):
            return False
    return True


def _is_borne(draft: Draft, victim: Victim, around: Snapshot) -> Steps[bool]:
    """Whether the rules of affinity and ports let the others come with it there. If so, it stays."""
    pod = victim.pods[0]
    # A gang's members are not in `around`, so rules that they meet for each other fail both times.
    before = yield from _count_vetoes(draft, around)
    around.put_pod(pod.key, pod)
    if (yield from _count_vetoes(draft, around)) > before:
        around.put_pod(pod.key, None)
        return False
    return True


def _count_vetoes(draft: Draft, around: Snapshot) -> Steps[int]:
    count = 0
    for workload, plan in (*draft.assignments, *draft.replacements.values()):
        vetoes = yield from workload.vetoes(around.neighbours)
        count += sum(veto(plan.node.name) is not None for veto in vetoes)
    return count
