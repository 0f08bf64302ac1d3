"""What a guarantee has won back stays won, for as long as the guarantee covers it all.

No other team takes it, and its own only for a workload that it can cover in its place. Otherwise
two teams could take one GPU from each other in turn, for ever.
"""

import dataclasses
import functools
from collections.abc import Callable

from controller.scheduler.placement.node_state import Booked, occupancy_of
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import ClusterState


class Secured:
    """Each level's secured room at one moment, without the reservation of one preemptor."""

    def __init__(self, state: ClusterState, preemptor_key: str) -> None:
        self._state = state
        self._preemptor_key = preemptor_key
        self._by_level: dict[Team, Cost] = {}

    def depth_of(self, victim: Victim, guarantee_of: Callable[[Team], Guarantee]) -> int:
        """How many of its team's levels there are down to the last that secures it."""
        levels = self._state.teams.of(victim.namespace).levels if victim.has_reclaimed else ()
        for count, level in reversed(list(enumerate(levels, 1))):
            guarantee = guarantee_of(level)
            if guarantee and guarantee.covers(self.of(level), victim.cost.gpus):
                return count
        return 0

    def of(self, level: Team) -> Cost:
        """All that the level would keep from others, so what cannot be evicted counts too."""
        if level not in self._by_level:
            below = self._state.teams.below(level)
            found = sum(map(self._kept_by, below), FREE) if below else self._won_by(level)
            self._by_level[level] = found
        return self._by_level[level]

    def _kept_by(self, child: Team) -> Cost:
        """What is within a child's own guarantee leaves its parent that much less to secure."""
        quota, won = self._state.quota, self.of(child)
        if not (guarantee := quota.entitlements.of(child)):
            return won
        used = quota.used(child) + self._reserved.get(child.name, FREE)
        return guarantee.covered(used) + won - guarantee.covered(won)

    @functools.cached_property
    def _reserved(self) -> dict[str, Cost]:
        won = (kept for kept in self._state.reservations.all() if kept.purpose is Purpose.RECLAIM)
        others = (kept for kept in won if kept.owner != self._preemptor_key)
        return self._state.quota.by_level((kept.namespace, kept.cost) for kept in others)

    def _won_by(self, level: Team) -> Cost:
        cost = self._state.quota.lending.unevictable(level) + self._reserved.get(level.name, FREE)
        for name, shares in self._reclaimed_shares(level).items():
            if node := self._state.snapshot.node(name):
                empty = tuple(occupancy_of(info.model, ()) for info in node.gpus)
                cost += costs.of_adding(dataclasses.replace(node, occupancies=empty), shares)
        return cost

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
