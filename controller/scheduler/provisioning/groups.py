"""The waiting workloads that a new node might help."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from controller.scheduler import gangs
from controller.scheduler.gangs import Member
from controller.scheduler.queue.classes import Line, Until
from controller.scheduler.reservations import Hold, Purpose
from controller.scheduler.state import View
from controller.scheduler.workload import Reach, Workload
from gpu_core.runtime.steps import Steps

Bundle = tuple[Member, ...]
"""Pods that have to share a node, as they share a claim. Nearly always it is one pod."""

# One round looks at this much. The rest get their turn as those before them start.
_MAX_LINES = 256
_MAX_LINES_OF_A_TEAM = 64
_MAX_PODS_OF_A_LINE = 4096


@dataclass(frozen=True, eq=False)
class Need:
    """A gang, or the pods of one line."""

    subject: Hashable
    """What its setbacks are noted under. A pod's replacement has the same."""
    team: str
    """The namespace, where that has no budget."""
    is_gang: bool
    bundles: Sequence[Bundle]
    pod_keys: Sequence[str]
    hold: Hold | None


def _lacks_only_room(line: Line, view: View) -> bool:
    """Limits are left out here, since what a pod costs depends on the GPU that it gets."""
    ask, hold = line.ask, view.holds.get(line.claimant_key)
    if ask.demand is None or ask.demand.node.pinned_to or not ask.demand.requests:
        return False
    if line.miss.until in (Until.NEVER, Until.HARDWARE) or len(line.members) < line.needed:
        return False
    is_held_up = (
        ask.reach is Reach.WAIT or ask.history.refused or view.teams.of(ask.namespace).problem
    )
    # Any other hold is for room that is on its way already.
    return not is_held_up and (hold is None or hold.purpose is Purpose.STARVATION)


def _gang_bundles(members: Sequence[Member]) -> list[Bundle]:
    bundles: dict[int, list[Member]] = {}
    for position, member in enumerate(members):
        leader = position
        while (follows := members[leader].follows) is not None:
            leader = follows
        bundles.setdefault(leader, []).append(member)
    return [tuple(bundle) for bundle in bundles.values()]


def _lone_bundles(workloads: Iterable[Workload], brought: set[str]) -> list[Bundle]:
    """A claim that several pods name needs its GPUs only once."""
    bundles = []
    for workload in heapq.nsmallest(_MAX_PODS_OF_A_LINE, workloads, lambda w: (w.rank, w.key)):
        keys = [claim.key for claim in workload.claims.unallocated]
        if brought.isdisjoint(keys):
            brought.update(keys)
            bundles.append(tuple(gangs.members_of([workload])))
    return bundles


def _team_of(line: Line, view: View) -> str:
    return view.teams.of(line.ask.namespace).name or f"namespace/{line.ask.namespace}"


def needs_of(lines: Iterable[Line], view: View) -> Steps[list[Need]]:
    """Teams take turns, and each team's are in its own order."""
    by_team: dict[str, list[Line]] = {}
    for line in lines:
        if line.members and (line.is_parked or line.told) and _lacks_only_room(line, view):
            by_team.setdefault(_team_of(line, view), []).append(line)
    firsts = [
        heapq.nsmallest(_MAX_LINES_OF_A_TEAM, own, lambda line: line.head.rank)
        for own in by_team.values()
    ]
    firsts.sort(key=lambda own: min(line.head.waiting_since for line in own))
    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*firsts)))
    needs, brought = [], set[str]()
    for line in itertools.islice(in_turns, _MAX_LINES):
        yield
        if not line.members or len(line.members) < line.needed:
            continue
        ask, hold = line.ask, view.holds.get(line.claimant_key)
        subject = line.owner if line.is_gang else (ask.namespace, ask.demand, ask.rules)
        if line.is_gang:
            bundles = _gang_bundles(line.front())
        else:
            bundles = _lone_bundles(line.members.values(), brought)
        if bundles:
            team = _team_of(line, view)
            needs.append(Need(subject, team, line.is_gang, bundles, list(line.members), hold))
    return needs
