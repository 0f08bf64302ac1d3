"""What the planned starts leave to a workload that would run for some stretch of time."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler import endings
from controller.scheduler.endings import Ending
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Booked, Spot
from controller.scheduler.placement.pod_rules import PodRules
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Account, Spending
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Reservation, gpus_of
from controller.scheduler.shared_claims import Join
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.timetable import PlannedStart
from controller.scheduler.workload import Assignment, Workload
from gpu_core.runtime.steps import Steps

_NO_RULES = PodRules()


class Claimant(NamedTuple):
    """What decides whether a workload has a higher claim than a planned start."""

    team: Team
    priority: int
    is_guaranteed: bool
    evicts: bool = False
    """It may have pods evicted, for its priority or for its team's fair share."""

    @classmethod
    def of(cls, state: ClusterState, namespace: str, priority: int, cost: Cost) -> "Claimant":
        team = state.teams.of(namespace)
        return cls(team, priority, state.quota.to_order(team).is_guaranteed(cost))

    @classmethod
    def behind(cls, state: ClusterState, kept: Reservation) -> "Claimant":
        return cls.of(state, kept.namespace, kept.priority, kept.cost)

    def is_above(self, other: "Claimant") -> bool:
        """Never true both ways. Priorities are compared only within a team, as everywhere."""
        if other.team is not self.team:
            return self.is_guaranteed and not other.is_guaranteed
        return (self.is_guaranteed, self.priority) > (other.is_guaranteed, other.priority)

    def outranks(self, state: ClusterState, planned: PlannedStart) -> bool:
        """Whether it may start now, although that would delay the planned start."""
        if state.teams.of(planned.namespace) is not self.team:
            return self.is_guaranteed or (self.evicts and not planned.is_large)
        return self.is_above(Claimant.behind(state, planned.reservation))


def shares_a_limit(state: ClusterState, team: Team, namespace: str) -> bool:
    return team.has_limit and team.limited[-1] in state.teams.of(namespace).path


def endings_under(state: ClusterState, team: Team, now: float) -> Steps[list[Ending]]:
    """Those that give back some of a limit which binds the team."""
    teams = state.teams.under(team.limited[-1]) if team.has_limit else ()
    return state.endings.of_namespaces({name for one in teams for name in one.namespaces}, now)


def change_by(
    moment: float, ended: Iterable[Ending], planned: Iterable[PlannedStart]
) -> dict[str, Cost]:
    """How much more each namespace uses at that moment than it does now."""
    change: dict[str, Cost] = {}
    for ending in ended:
        change[ending.namespace] = change.get(ending.namespace, FREE) - ending.cost
    for running in (found for found in planned if found.runs_at(moment)):
        change[running.namespace] = change.get(running.namespace, FREE) + running.reservation.cost
    return change


def account_after(state: ClusterState, team: Team, change: Mapping[str, Cost]) -> Account:
    return state.quota.to_order(team).changed(state.quota.by_level(change.items()))


def _peak_on(name: str, changes: Iterable[tuple[float, int, Spot]]) -> Spot:
    """The most of each share and resource that comes to be taken (1) beyond what is freed (-1)."""
    taken: dict[Booked | str, int] = {}
    most: dict[Booked | str, int] = {}
    for _, sign, spot in sorted(changes, key=lambda change: change[:2]):
        amounts: list[tuple[Booked | str, int]] = [(share, 1) for share in spot.shares]
        for what, amount in (*amounts, *spot.resources):
            taken[what] = level = taken.get(what, 0) + sign * amount
            if sign > 0 and level > most.get(what, 0):
                most[what] = level
    shares = (what for what, n in most.items() if isinstance(what, Booked) for _ in range(n))
    resources = ((what, amount) for what, amount in most.items() if isinstance(what, str))
    return Spot(name, tuple(shares), tuple(resources), is_held=True)


@dataclass(frozen=True)
class Window:
    """The time for which one workload would keep its room, and the planned starts within it."""

    state: ClusterState
    now: float
    start: float
    end: float
    planned: Sequence[PlannedStart]
    """Those that it must not delay."""
    own: PlannedStart | None = None
    """Its own start. Room that is promised to it counts as one that comes before all others."""
    future: Snapshot | None = None
    """The cluster at its start, if that is still to come."""
    changes: Sequence[Mapping[str, Cost]] = ({},)
    """For each moment at which use rises, how much more each namespace uses than it does now."""

    @classmethod
    def from_now(cls, state: ClusterState, now: float, seconds: float, owner: str) -> "Window":
        own, end = state.timetable.get(owner), now + seconds
        # One that is a little late must not be kept out by those that were planned to follow it.
        if own and seconds <= own.seconds:
            end = min(end, own.ends_by)
        planned = [p for p in state.timetable if p is not own and p.overlaps(now, end)]
        return cls(state, now, now, end, planned, own)

    @classmethod
    def for_ever(cls, state: ClusterState, now: float, claimant: Claimant, owner: str) -> "Window":
        """For room that is to be reserved, since a reservation does not say when it will be used."""
        return cls.from_now(state, now, math.inf, owner).yielding_to(claimant)

    def yielding_to(self, claimant: Claimant) -> "Window":
        planned = [p for p in self.planned if not claimant.outranks(self.state, p)]
        return dataclasses.replace(self, planned=planned)

    def with_changes(self, team: Team, freeing: Sequence[Ending]) -> "Window":
        """`freeing` are the endings under the team's limits, the earliest first."""
        planned = [p for p in self.planned if shares_a_limit(self.state, team, p.namespace)]
        changes = []
        for moment in self._moments(planned):
            # What is overdue still counts in the present.
            is_to_come = self.future is not None or moment > self.start
            ended = (ending for ending in freeing if is_to_come and ending.at <= moment)
            changes.append(change_by(moment, ended, planned))
        return dataclasses.replace(self, changes=changes)

    def affords(self, team: Team, cost: Cost) -> bool:
        """Whether the team's limits allow this much more throughout."""
        return all(account_after(self.state, team, c).affords(cost) for c in self.changes)

    def allows(self, team: Team, cost: Cost, since: float = -math.inf) -> Steps[bool]:
        """Whether this much more, from then on, leaves the planned starts their part of the limits.

        The present is for the caller to judge, who knows which pods are leaving.
        """
        if team not in self._accounts:
            self._accounts[team] = yield from self._accounts_to_come(team)
        return all(found.affords(cost) for at, found in self._accounts[team].items() if at >= since)

    def allows_move(self, pod: PlacedPod, cost: Cost) -> Steps[bool]:
        """Its replacement has the whole of its time limit again, and so keeps its budget for longer."""
        return self.allows(self.state.teams.of(pod.namespace), cost, endings.end_of(pod))

    @functools.cached_property
    def _accounts(self) -> dict[Team, dict[float, Account]]:
        return {}

    def _accounts_to_come(self, team: Team) -> Steps[dict[float, Account]]:
        """The team's account at each planned start that shares a limit with it."""
        planned = [p for p in self.planned if shares_a_limit(self.state, team, p.namespace)]
        freeing = (yield from endings_under(self.state, team, self.now)) if planned else []
        found = {}
        for moment in {p.starts_by for p in planned if p.starts_by >= self.now}:
            change = change_by(moment, (e for e in freeing if e.at <= moment), planned)
            found[moment] = account_after(self.state, team, change)
            yield
        return found

    def _moments(self, planned: Iterable[PlannedStart]) -> list[float]:
        """Those at which more may be in use than just before."""
        return sorted({self.start, *(max(self.start, p.starts_by) for p in planned)})

    def _follows(self, planned: PlannedStart) -> bool:
        """Whether it was planned with the workload's own start in place, and so leaves room for that."""
        return self.own is not None and planned.starts_by >= self.own.starts_by

    def _spots_of(self, planned: PlannedStart, name: str) -> list[Spot]:
        spots = planned.by_node[name]
        if not (self.own and self._follows(planned) and name in self.own.by_node):
            return spots
        gpus = {gpu for spot in self.own.by_node[name] for gpu, _ in spot.shares}
        # A MIG instance or a NIC is left in, as it is one's alone.
        shares = (b for spot in spots for b in spot.shares if b.gpu not in gpus or b.share.mig)
        return [Spot(name, tuple(shares), devices=tuple(d for s in spots for d in s.devices))]

    def _needs_on(self, name: str, ending: Sequence[Ending]) -> Spot:
        here = [(p, s) for p in self.planned if name in p.by_node for s in self._spots_of(p, name)]
        changes = [(max(self.start, planned.starts_by), 1, spot) for planned, spot in here]
        last = max(moment for moment, *_ in changes)
        changes += ((p.ends_by, -1, spot) for p, spot in here if p.ends_by <= last)
        changes += ((found.at, -1, found.spot) for found in ending if found.at <= last)
        devices = {device: None for _, spot in here for device in spot.devices}
        return dataclasses.replace(_peak_on(name, changes), devices=tuple(devices))

    def nodes(self) -> list[str]:
        return list(dict.fromkeys(name for planned in self.planned for name in planned.by_node))

    def needs(self, among: Collection[str] | None) -> list[Spot]:
        """The most that the planned starts come to need on each node, beyond what it has at first."""
        gone_by, found = self.start if self.future else -math.inf, []
        for name in self.nodes():
            if among is None or name in among:
                ending = [e for e in self.state.endings.on(name, self.now) if e.at > gone_by]
                found.append(self._needs_on(name, ending))
        return found

    def mark_in(self, trial: Snapshot) -> None:
        """Shows the planned pods to the rules of affinity and ports."""
        own_nodes = self.own.by_node if self.own else {}
        for planned in self.planned:
            for marker in planned.markers:
                # One that follows gets along with the workload only where that was planned.
                if not (self._follows(planned) and marker.node in own_nodes):
                    trial.put_pod(marker.key, marker)

    def close_in(self, trial: Snapshot) -> None:
        """Takes all the planned room in a fork, in which pods may then be taken away."""
        trial.take([self._needs_on(name, ()) for name in self.nodes()])
        self.mark_in(trial)

    def charged(self, namespace: str) -> Spending:
        """What the planned starts will take of a namespace's ResourceQuotas."""
        spending = Spending()
        for planned in self.planned:
            if planned.namespace == namespace and not self._follows(planned):
                for charge in planned.spending.charges.values():
                    spending = spending.plus(FREE, charge)
        return spending

    def needs_any(self, spots: Iterable[Spot]) -> bool:
        """Whether a start is planned on one of their GPUs."""
        kept = (spot for p in self.planned for here in p.by_node.values() for spot in here)
        return not gpus_of(spots).isdisjoint(gpus_of(kept))

    def is_delayed_by(self, team: Team, joins: Iterable[Join], growth: Cost = FREE) -> Steps[bool]:
        """Whether a further pod would keep a claim whose GPU, or budget, is planned for another.

        `growth` is how much more the claims cost with that pod.
        """
        for key, name in {join.claim_key: join.grant.node for join in joins}.items():
            node, freed_at = self.state.snapshot.booked(name), self.state.endings.of_claim(key)
            if node and freed_at < self.end:
                shares = node.claims.get(key, ())
                if self.needs_any([Spot(name, shares)]):
                    return True
                cost = costs.of_shares(node, shares) + growth
                if not (yield from self.allows(team, cost, freed_at)):
                    return True
        return False

    def is_touched_by(self, assignments: Sequence[Assignment]) -> bool:
        """False where these certainly delay nobody. It is quick."""
        asks = [assignment.workload.asks for assignment in assignments]
        if not {assignment.node for assignment in assignments}.isdisjoint(self.nodes()):
            return True
        if any(p.keeps_pods_away for p in self.planned) or any(a.rules != _NO_RULES for a in asks):
            return bool(self.planned)
        team = self.state.teams.of(asks[0].namespace)
        if any(a.joins for a in asks) and team.has_limit:
            return bool(self.planned)
        cost = sum((costs.of_plan(assignment.plan) for assignment in assignments), FREE)
        is_affordable = not team.has_limit or self.with_changes(team, ()).affords(team, cost)
        return not is_affordable or bool(self.charged(asks[0].namespace).charges)


class Backfill:
    """Keeps one attempt from delaying planned starts. Most never come near one, and pay nothing."""

    def __init__(self, state: ClusterState, namespace: str, owner: str, now: float) -> None:
        self._state = state
        self._namespace = namespace
        self._owner = owner
        self._now = now
        self._minded: set[PlannedStart] = set()
        self.window: Window | None = None
        """Set once a placing has come near a planned start."""

    def objects_to(self, assignments: Sequence[Assignment]) -> Steps[bool]:
        """Whether the workload has to be placed again, within `window`. It pauses only if so."""
        state = self._state
        if not state.timetable:
            return False
        kept = state.reservations.get(self._owner)
        promised = kept if kept and kept.is_promised else None
        # Promised room, and its budget, were chosen with the planned starts in view. No other was.
        if promised and gpus_of(a.plan.spot for a in assignments) <= gpus_of(promised.spots):
            return False
        workloads = [assignment.workload for assignment in assignments]
        window = Window.from_now(state, self._now, self._seconds_of(workloads), self._owner)
        new = [planned for planned in window.planned if planned not in self._minded]
        if not new or not dataclasses.replace(window, planned=new).is_touched_by(assignments):
            return False
        self._minded.update(new)
        team = state.teams.of(self._namespace)
        if promised:
            first = dataclasses.replace(promised, until=-math.inf)
            window = dataclasses.replace(window, own=PlannedStart(first, math.inf, 0))
        elif any(shares_a_limit(state, team, planned.namespace) for planned in window.planned):
            window = window.with_changes(team, (yield from endings_under(state, team, self._now)))
        self.window = window
        return True

    def _seconds_of(self, workloads: Sequence[Workload]) -> float:
        """What a pod adds to a shared claim is planned to come free with that claim."""
        joins = (join for workload in workloads for join in workload.asks.joins)
        keys = (join.claim_key for join in joins if not join.grant.share.whole)
        # A second short, so that rounding never makes it seem to outlast the claim.
        lasting = (self._state.endings.of_claim(key) - self._now - 1 for key in keys)
        return max([endings.seconds_of(workloads), *lasting])

    def give_way(self, priority: int, cost: Cost) -> Steps[bool]:
        """Leaves out the starts that the workload outranks. Returns whether there were any."""
        if self.window is None:
            return False
        claimant = Claimant.of(self._state, self._namespace, priority, cost)
        window = self.window.yielding_to(claimant)
        if len(window.planned) == len(self.window.planned):
            return False
        freeing = yield from endings_under(self._state, claimant.team, self._now)
        self.window = window.with_changes(claimant.team, freeing)
        return True
