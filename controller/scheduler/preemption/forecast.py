"""The cluster as it will be once the pods that are leaving have gone, and those with holds have come.

The planner works on this, so that it never evicts for room which is on its way already.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.state import NodeState, Spot
from controller.scheduler.preemption.residents import Residents
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team, Teams
from controller.scheduler.reservations import SLACK_SECONDS
from controller.scheduler.snapshot import Snapshot
from gpu_core.runtime.steps import Steps


class _Departures(NamedTuple):
    before: NodeState
    after: NodeState
    pods: list[PlacedPod]
    freed: dict[str, Cost]
    """By namespace."""
    valid_until: float
    """When the first of the pods counts as stuck."""


@dataclass
class Forecast:
    snapshot: Snapshot
    """A fork, which its readers must not change."""
    used: dict[str, Cost] = field(default_factory=dict)
    """By team, without what is held for it."""
    leaving: list[PlacedPod] = field(default_factory=list)
    valid_until: float = math.inf

    def used_by(self, team: Team) -> Cost:
        return self.used.get(team.name, FREE)


class Forecaster:
    """It remembers what it has worked out for each node, for as long as the node is unchanged."""

    def __init__(self, snapshot: Snapshot, teams: Teams) -> None:
        self._snapshot = snapshot
        self._teams = teams
        self.with_unused_claims: set[str] = set()
        """The nodes that have a claim which no pod uses, and which is therefore about to be freed."""
        self._departures: dict[str, _Departures] = {}
        self._residents: dict[str, Residents] = {}
        self._last: tuple[int, Forecast] | None = None

    def forecast(self, now: float) -> Steps[Forecast]:
        snapshot, teams, version = self._snapshot, self._teams, self._snapshot.version
        if self._last and self._last[0] == version and now < self._last[1].valid_until:
            return self._last[1]
        used = {team.name: teams.used(team) for team in teams.all()}
        forecast, departures = Forecast(snapshot.fork(), used), {}
        for name in sorted({*snapshot.neighbours.terminating_on, *self.with_unused_claims}):
            if node := snapshot.node(name):
                departures[name] = found = self._departures_from(node, now)
                self._apply(found, forecast)
            yield
        self._departures, self._last = departures, (version, forecast)
        if len(self._residents) > snapshot.node_count:
            self._residents = {n: r for n, r in self._residents.items() if snapshot.node(n)}
        return forecast

    def _apply(self, departures: _Departures, forecast: Forecast) -> None:
        forecast.snapshot.put_node(departures.after)
        for pod in departures.pods:
            forecast.snapshot.put_pod(pod.key, None)
        forecast.leaving += departures.pods
        forecast.valid_until = min(forecast.valid_until, departures.valid_until)
        for namespace, cost in departures.freed.items():
            team = self._teams.of(namespace)
            forecast.used[team.name] = forecast.used_by(team) - cost

    def _departures_from(self, node: NodeState, now: float) -> _Departures:
        known = self._departures.get(node.name)
        if known and known.before is node and now < known.valid_until:
            return known
        neighbours = self._snapshot.neighbours
        # A pod that is long overdue is stuck, and its room cannot be counted on.
        deadlines = {
            pod.key: (pod.ends_by or 0) + SLACK_SECONDS
            for pod in neighbours.terminating_on.members(node.name)
        }
        deadlines = {key: deadline for key, deadline in deadlines.items() if deadline > now}
        pods = list(filter(None, map(neighbours.get, deadlines)))
        spots = [Spot(node.name, resources=pod.requests) for pod in pods]
        spots += [
            Spot(node.name, shares)
            for key, shares in node.claims.items()
            if all(user.key in deadlines for user in neighbours.using_claim(key))
        ]
        after = node.minus(spots)
        valid_until = min(deadlines.values(), default=math.inf)
        return _Departures(node, after, pods, costs.between(after, node), valid_until)

    def residents(self, name: str, node: NodeState) -> Residents:
        """`node` is of the snapshot itself."""
        known = self._residents.get(name)
        if known is None or known.node is not node:
            pods, held = self._snapshot.neighbours.on_node(name), self._snapshot.held_on(name)
            known = self._residents[name] = Residents(node, pods, held)
        return known
