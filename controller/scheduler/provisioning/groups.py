"""The waiting workloads that a new node might help."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from controller.scheduler import gangs
from controller.scheduler.gangs import Member
from controller.scheduler.queue.classes import EquivalenceClass, RequeueOn
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach, Workload
from gpu_core.runtime.steps import Steps

ColocatedPods = tuple[Member, ...]
"""Pods that have to share a node, as they share a claim. Nearly always it is one pod."""

# One round looks at this much. The rest get their turn as those before them start.
_MAX_LINES = 256
_MAX_LINES_OF_A_TEAM = 64
_MAX_PODS_OF_A_LINE = 4096


@dataclass(frozen=True, eq=False)
class PendingGroup:
    """A gang, or the pods of one line."""

    subject: Hashable
    """What its setbacks are noted under. A pod's replacement has the same."""
    team: str
    """The namespace, where that has no budget."""
    is_gang: bool
    colocated_sets: Sequence[ColocatedPods]
    pod_keys: Sequence[str]
    reservation: Reservation | None


def _lacks_only_room(eq_class: EquivalenceClass, state: ClusterState) -> bool:
    """Limits are left out here, since what a pod costs depends on the GPU that it gets."""
    scheduling_key, reservation = eq_class.scheduling_key, state.reservations.get(eq_class.head_key)
    if (
        scheduling_key.demand is None
        or scheduling_key.demand.node.pinned_to
        or not scheduling_key.demand.requests
    ):
        return False
    if (
        eq_class.miss.until in (RequeueOn.NEVER, RequeueOn.HARDWARE)
        or len(eq_class.members) < eq_class.needed
    ):
        return False
    is_held_up = (
        scheduling_key.reach is Reach.WAIT
        or scheduling_key.history.refused
        or state.teams.of(scheduling_key.namespace).problem
    )
    # Any other hold is for room that is on its way already.
    return not is_held_up and (reservation is None or reservation.purpose is Purpose.STARVATION)


def _gang_bundles(members: Sequence[Member]) -> list[ColocatedPods]:
    colocated_sets: dict[int, list[Member]] = {}
    for position, member in enumerate(members):
        leader = position
        while (follows := members[leader].follows) is not None:
            leader = follows
        colocated_sets.setdefault(leader, []).append(member)
    return [tuple(colocated) for colocated in colocated_sets.values()]


def _lone_bundles(workloads: Iterable[Workload], brought: set[str]) -> list[ColocatedPods]:
    """A claim that several pods name needs its GPUs only once."""
    colocated_sets = []
    for workload in heapq.nsmallest(_MAX_PODS_OF_A_LINE, workloads, lambda w: (w.rank, w.key)):
        keys = [claim.key for claim in workload.claims.unallocated]
        if brought.isdisjoint(keys):
            brought.update(keys)
            colocated_sets.append(tuple(gangs.members_of([workload])))
    return colocated_sets


def _team_of(eq_class: EquivalenceClass, state: ClusterState) -> str:
    return (
        state.teams.of(eq_class.scheduling_key.namespace).name
        or f"namespace/{eq_class.scheduling_key.namespace}"
    )


def needs_of(lines: Iterable[EquivalenceClass], state: ClusterState) -> Steps[list[PendingGroup]]:
    """Teams take turns, and each team's are in its own order."""
    by_team: dict[str, list[EquivalenceClass]] = {}
    for eq_class in lines:
        if (
            eq_class.members
            and (eq_class.is_parked or eq_class.told)
            and _lacks_only_room(eq_class, state)
        ):
            by_team.setdefault(_team_of(eq_class, state), []).append(eq_class)
    firsts = [
        heapq.nsmallest(_MAX_LINES_OF_A_TEAM, own, lambda eq_class: eq_class.head.rank)
        for own in by_team.values()
    ]
    firsts.sort(key=lambda own: min(eq_class.head.waiting_since for eq_class in own))
    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*firsts)))
    groups, brought = [], set[str]()
    for eq_class in itertools.islice(in_turns, _MAX_LINES):
        yield
        if not eq_class.members or len(eq_class.members) < eq_class.needed:
            continue
        scheduling_key, reservation = (
            eq_class.scheduling_key,
            state.reservations.get(eq_class.head_key),
        )
        subject = (
            eq_class.owner
            if eq_class.is_gang
            else (scheduling_key.namespace, scheduling_key.demand, scheduling_key.rules)
        )
        if eq_class.is_gang:
            colocated_sets = _gang_bundles(eq_class.front())
        else:
            colocated_sets = _lone_bundles(eq_class.members.values(), brought)
        if colocated_sets:
            team = _team_of(eq_class, state)
            groups.append(
                PendingGroup(
                    subject,
                    team,
                    eq_class.is_gang,
                    colocated_sets,
                    list(eq_class.members),
                    reservation,
                )
            )
    return groups
