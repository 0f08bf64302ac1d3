"""The cluster as it will be once the pods that are leaving have gone, and who could leave next.

Preemption works on this, so that it never evicts for room which is on its way already.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.placement import node_state
from controller.scheduler.placement.neighbours import ORDINARY, PlacedPod, Stake
from controller.scheduler.placement.node_state import NodeState, Spot
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Quota
from controller.scheduler.quota.borrowers import Borrower, Borrowers
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.quota.teams import Team, Teams
from controller.scheduler.reservations import SLACK_SECONDS
from controller.scheduler.snapshot import Snapshot
from gpu_core.k8s.pod import SYSTEM_CRITICAL
from gpu_core.runtime.steps import Steps

# More than any GPU has pods, so that a GPU which is reserved for a workload is the last to count on.
_RESERVED_GPU_PODS = 1000
_MAX_FORECASTS = 8


def _reserved_parts(node: NodeState, reserved: Iterable[Spot]) -> list[float]:
    """Of each GPU."""
    parts, place_of = [0.0] * len(node.gpus), node_state.positions(node.gpus)
    for name, share in (booked for spot in reserved for booked in spot.shares):
        if (gpu := place_of.get(name)) is not None:
            model = node.gpus[gpu].model
            parts[gpu] += costs.taken_by(model, share).memory / costs.size_of(model)
    return parts


def _least_stakes(pods: Iterable[PlacedPod]) -> dict[str, Stake]:
    stakes: dict[str, Stake] = {}
    for pod in sorted((pod for pod in pods if pod.claim_keys), key=lambda pod: pod.stake):
        stakes.setdefault(pod.namespace, pod.stake)
    return stakes


class Residents:
    """One node's possible victims in a few numbers, by which a thousand nodes are ranked in a moment.

    The numbers leave out the node's own pods, system-critical ones, and those that are being deleted
    or suspended.
    """

    __slots__ = (
        "_by_freed",
        "_free_parts",
        "_freed_alone",
        "_most_free",
        "_pods_on_emptiest",
        "cheapest_of",
        "free_gpus",
        "giving_way",
        "last_resorts",
        "node",
        "on_gpu",
        "pods",
        "stakes",
        "suspended",
    )

    def __init__(
        self, node: NodeState, pods: Sequence[PlacedPod], reserved: Iterable[Spot]
    ) -> None:
        self.node = node
        self.last_resorts: list[PlacedPod] = []
        """The pods with GPUs that only a guarantee's deadline can take them from."""
        self.suspended: list[PlacedPod] = []
        live, are_ordinary = [], True
        for pod in pods:
            if pod.is_reserved or pod.priority >= SYSTEM_CRITICAL:
                continue
            if pod.is_off_its_gpu:
                self.suspended += [pod] if pod.is_suspended else []
            elif pod.ends_by is None and not pod.permanent:
                live.append(pod)
                are_ordinary &= pod.stake is ORDINARY or not pod.claim_keys
            elif pod.claim_keys:
                self.last_resorts.append(pod)
        self.pods = sorted(live, key=lambda pod: (pod.priority, -pod.since))
        """Those with the least to lose first, as in all the lists here."""
        self.giving_way = [pod for pod in self.pods if pod.gives_way]
        self.on_gpu: list[list[PlacedPod]] = [[] for _ in node.gpus]
        self.cheapest_of: dict[str, tuple[int, float]] = {}
        """By namespace: the priority, and minus the start, of its first pod with a GPU."""
        parts: list[list[float]] = [[] for _ in node.gpus]
        place_of = node_state.positions(node.gpus)
        for pod in self.pods:
            shares = (booked for key in pod.claim_keys for booked in node.claims.get(key, ()))
            for name, share in shares:
                if (gpu := place_of.get(name)) is not None:
                    model = node.gpus[gpu].model
                    if memory := costs.taken_by(model, share).memory:
                        self.on_gpu[gpu].append(pod)
                        parts[gpu].append(memory / costs.size_of(model))
                    self.cheapest_of.setdefault(pod.namespace, (pod.priority, -pod.since))
        self.stakes = {} if are_ordinary else _least_stakes(self.pods)
        """By namespace. It is empty if all are ordinary."""
        self.free_gpus = sum(max(0, 1 - sum(taken)) for taken in parts)
        """Reserved room included."""
        reserved_parts = _reserved_parts(node, reserved)
        self._free_parts = [
            list(itertools.accumulate(sorted(taken, reverse=True), initial=1 - kept - sum(taken)))
            for taken, kept in zip(parts, reserved_parts, strict=True)
        ]
        """For each GPU: how much of it is free with none, one, two and so on of its largest pods gone."""
        alone = (
            (free[0] + part, pod)
            for free, on_gpu, taken in zip(self._free_parts, self.on_gpu, parts, strict=True)
            for pod, part in zip(on_gpu, taken, strict=True)
        )
        ordered = sorted(alone, key=lambda entry: entry[0])
        self._freed_alone = [part for part, _ in ordered]
        """How much of its GPU is free once one pod has gone, for each pod, the least first."""
        self._by_freed = [pod for _, pod in ordered]
        columns = itertools.zip_longest(*self._free_parts, fillvalue=0.0)
        self._most_free = list(itertools.accumulate(map(max, columns), max))
        counts = sorted(
            _RESERVED_GPU_PODS if kept else len(on_gpu)
            for on_gpu, kept in zip(self.on_gpu, reserved_parts, strict=True)
        )
        self._pods_on_emptiest = list(itertools.accumulate(counts, initial=0))

    def enough_alone(self, size: PodSize) -> list[PlacedPod] | None:
        """The pods that would each leave enough of a GPU free. None if any of them would."""
        if size.devices > 1:
            return []
        start = bisect.bisect_left(self._freed_alone, size.part - 1e-6)
        return self._by_freed[start:] if start else None

    def evictions_for(self, size: PodSize) -> int:
        """An estimate, which knows nothing of strategies or of who may be evicted.

        It is never 0, because room that looks free here has been tried, and did not do.
        """
        if size.devices > 1:
            return self._pods_on_emptiest[min(size.devices, len(self.on_gpu))] or 1
        return bisect.bisect_left(self._most_free, size.part - 1e-6) or 1

    def evictions_on(self, gpu: int, size: PodSize) -> int:
        free, needed = self._free_parts[gpu], size.part - 1e-6
        return bisect.bisect_left(free, needed) if free[-1] >= needed else _RESERVED_GPU_PODS


def _with_suspended(node: NodeState, pod: PlacedPod) -> NodeState:
    shares = node.shares_of(pod.claim_keys)
    left = Spot(node.name, tuple(booked.suspended() for booked in shares))
    return node.minus([Spot(node.name, shares)]).plus([left])


class _Departures(NamedTuple):
    """One node, before and after its leaving pods have gone."""

    before: NodeState
    after: NodeState
    pods: list[PlacedPod]
    suspending: list[PlacedPod]
    freed: dict[str, Cost]
    """By namespace."""
    valid_until: float
    """When the first of the pods counts as stuck."""
    staying: frozenset[str]


@dataclass(frozen=True)
class Forecast:
    """The snapshot without the pods that are leaving, and what each team then uses."""

    snapshot: Snapshot
    """A fork, which its readers must not change."""
    used: Mapping[str, Cost]
    """By the names of the teams' levels."""
    leaving: Mapping[str, PlacedPod]
    suspending: Sequence[PlacedPod]
    """They stay, and only their GPUs count as free."""
    valid_until: float
    borrowers: Sequence[Borrower]
    frees_room: bool
    """Some node has more pods leaving it than it has reservations."""

    def used_by(self, team: Team) -> Cost:
        return self.used.get(team.name, FREE)


class Forecaster:
    """Makes forecasts. It remembers what it has worked out for each node, while that is unchanged."""

    def __init__(
        self, snapshot: Snapshot, teams: Teams, quota: Quota, version: Callable[[], int]
    ) -> None:
        self._snapshot = snapshot
        self._teams = teams
        self._quota = quota
        self._version = version
        self._departures: dict[str, _Departures] = {}
        self._residents: dict[str, Residents] = {}
        self._borrowers = Borrowers()
        self._made_at_version = -1
        self._made: dict[frozenset[str], Forecast] = {}

    def forecast(self, now: float, staying: frozenset[str] = frozenset()) -> Steps[Forecast]:
        """`staying` has the keys of those that are being deleted, and will not be gone in time."""
        snapshot, teams, version = self._snapshot, self._teams, self._version()
        known = self._made.get(staying) if self._made_at_version == version else None
        if known and now < known.valid_until:
            return known
        used = self._quota.used_by_team()
        trial, departures = snapshot.fork(), {}
        changing = {*snapshot.neighbours.terminating_on, *snapshot.neighbours.suspending_on}
        for name in sorted(changing | snapshot.with_unused_claims):
            if node := snapshot.node(name):
                departures[name] = found = self._departures_from(node, now, staying)
                trial.put_node(found.after)
                for pod in found.pods:
                    trial.put_pod(pod.key, None)
                for namespace, cost in found.freed.items():
                    for level in teams.of(namespace).levels:
                        used[level.name] = used.get(level.name, FREE) - cost
            yield
        leaving = {pod.key: pod for found in departures.values() for pod in found.pods}
        valid_until = min((found.valid_until for found in departures.values()), default=math.inf)
        borrowers = self._borrowers.among(teams.all(), used, self._quota.entitlements.of)
        frees_room = any(
            len(d.pods) + len(d.suspending) > len(snapshot.reserved.get(n, ()))
            for n, d in departures.items()
        )
        suspending = [pod for found in departures.values() for pod in found.suspending]
        forecast = Forecast(trial, used, leaving, suspending, valid_until, borrowers, frees_room)
        if self._made_at_version != version or len(self._made) > _MAX_FORECASTS:
            self._made_at_version, self._made = version, {}
        self._departures, self._made[staying] = departures, forecast
        if len(self._residents) > snapshot.node_count:
            self._residents = {n: r for n, r in self._residents.items() if snapshot.node(n)}
        return forecast

    def _departures_from(self, node: NodeState, now: float, staying: frozenset[str]) -> _Departures:
        known, neighbours = self._departures.get(node.name), self._snapshot.neighbours
        if staying:
            staying = staying.intersection(neighbours.terminating_on.get(node.name, ()))
        if known and known.before is node and now < known.valid_until and known.staying == staying:
            return known
        # A pod that is long overdue is stuck, and its room cannot be counted on.
        deadlines = {
            pod.key: (pod.ends_by or 0) + SLACK_SECONDS
            for pod in neighbours.terminating_on.members(node.name)
            if pod.key not in staying
        }
        deadlines = {key: deadline for key, deadline in deadlines.items() if deadline > now}
        pods = list(filter(None, map(neighbours.get, deadlines)))
        spots = [Spot(node.name, resources=pod.requests) for pod in pods]
        spots += [
            Spot(node.name, shares)
            for key, shares in node.claims.items()
            if all(user.key in deadlines for user in neighbours.using_claim(key))
        ]
        spots += [
            Spot(node.name, devices=devices)
            for key, devices in node.others.claims.items()
            if all(user.key in deadlines for user in neighbours.using_claim(key))
        ]
        after = node.minus(spots)
        suspending = []
        for pod in neighbours.suspending_on.members(node.name):
            if not pod.terminating and (deadline := (pod.suspends_by or 0) + SLACK_SECONDS) > now:
                deadlines[pod.key] = deadline
                suspending.append(pod)
                after = _with_suspended(after, pod)
        valid_until, freed = min(deadlines.values(), default=math.inf), costs.between(after, node)
        return _Departures(node, after, pods, suspending, freed, valid_until, staying)

    def residents(self, name: str, node: NodeState) -> Residents:
        """The residents of a node of the snapshot itself."""
        known = self._residents.get(name)
        if known is None or known.node is not node:
            pods = self._snapshot.neighbours.on_node(name)
            reserved = self._snapshot.reserved_on(name)
            known = self._residents[name] = Residents(node, pods, reserved)
        return known
