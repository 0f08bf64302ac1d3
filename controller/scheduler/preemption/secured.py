"""What a guarantee has won back stays won, for as long as the guarantee covers it all.

No other team takes it, and its own only for a workload that it can cover in its place. Otherwise
two teams could take one GPU from each other in turn, for ever.
"""

import dataclasses

from controller.scheduler.placement.node_state import Booked, occupancy_of
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import ClusterState


class Secured:
    """Each team's secured room at one moment, without the reservation of one preemptor."""

    def __init__(self, state: ClusterState, preemptor_key: str) -> None:
        self._state = state
        self._preemptor_key = preemptor_key
        self._by_team: dict[Team, Cost] = {}

    def includes(self, victim: Victim) -> bool:
        if not victim.has_reclaimed:
            return False
        team = self._state.teams.of(victim.namespace)
        return self._state.quota.entitlements.of(team).covers(self.of(team))

    def of(self, team: Team) -> Cost:
        """All that the team would keep from others, so what it has that cannot be evicted counts too."""
        if team not in self._by_team:
            cost = Cost(self._state.quota.lending.unevictable(team))
            for name, shares in self._reclaimed_shares(team).items():
                if node := self._state.snapshot.node(name):
                    empty = tuple(occupancy_of(info.model, ()) for info in node.gpus)
                    cost += costs.of_adding(dataclasses.replace(node, occupancies=empty), shares)
            for kept in self._state.reservations.all():
                is_other = kept.purpose is Purpose.RECLAIM and kept.owner != self._preemptor_key
                if is_other and self._state.teams.of(kept.namespace) is team:
                    cost += kept.cost
            self._by_team[team] = cost
        return self._by_team[team]

    def _reclaimed_shares(self, team: Team) -> dict[str, list[Booked]]:
        """By node. A gang is one victim, so all of it counts if any member does."""
        snapshot, neighbours = self._state.snapshot, self._state.snapshot.neighbours
        pods = [pod for name in team.namespaces for pod in neighbours.reclaimed_in.members(name)]
        for gang in {pod.gang for pod in pods if pod.gang}:
            pods += (member for member in neighbours.in_gang(gang) if not member.terminating)
        shares: dict[str, list[Booked]] = {}
        evictable = (pod for pod in pods if not pod.is_unevictable)
        for name, key in {(pod.node, key) for pod in evictable for key in pod.claim_keys}:
            if node := snapshot.node(name):
                shares.setdefault(name, []).extend(node.claims.get(key, ()))
        return shares
