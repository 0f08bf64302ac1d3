"""Whom a claimant may take room from, and how much harm a set of victims does."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.preemption import victims as disruption_budgets
from controller.scheduler.preemption.forecast import Forecast, Residents
from controller.scheduler.preemption.preemptor import Obstacles, PreemptionReason, Preemptor
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach

_LOWEST = -math.inf
_BYSTANDERS_RISK = 0.5
"""How much of the work of a victim's MPS neighbours counts as lost with its own."""


class Harm(NamedTuple):
    """The least is the best. It only grows as victims are added."""

    means: int = 0
    own_priority: float = _LOWEST
    """The highest that is preempted. As in Kubernetes, it counts for more than the number of pods."""
    breaks_a_guarantee: bool = False
    pods: int = 0
    minus_share: float = _LOWEST
    """Higher for a team that has borrowed less. It comes first, so that priority buys nothing."""
    priority: float = _LOWEST
    work_lost: float = 0


Outlook = tuple[float, ...]
"""Roughly the least harm on one node: the means, own priority and pods of `Harm`, then its rest.

It is a plain tuple, since one is made for every node in each search.
"""


class _Loss(NamedTuple):
    """Another team's victims."""

    memory: int
    smallest: int
    last_started: float
    has_winners: bool = False
    """Some of them got their room by evictions themselves."""


@dataclass(frozen=True, slots=True)
class VictimSet:
    """A set of victims, added up."""

    victims: tuple[Victim, ...] = ()
    moved: tuple[Victim, ...] = ()
    harm: Harm = field(default_factory=Harm)
    own: Cost = FREE
    """What the claimant's own team gives up."""
    own_starving: int = 0
    """The memory of that which was only held against starvation."""
    own_secured: int = 0
    """The memory of that which the team had won back, and the claimant takes over."""
    losses: Mapping[str, _Loss] = field(default_factory=dict)
    disruptions: Mapping[str, int] = field(default_factory=dict)


class Scope(NamedTuple):
    """What one pass of the planner may do."""

    moves: bool = False
    evicts: bool = False
    thrifty: bool = False
    """Take only GPUs that keep the team within its limit, and within its guarantee if any would."""
    refills: bool = False
    """A team may lose more than it has borrowed, if what is guaranteed to it fits elsewhere."""


class PreemptionPolicy:
    """The rules for one claimant at one moment."""

    def __init__(
        self,
        state: ClusterState,
        forecast: Forecast,
        preemptor: Preemptor,
        now: float,
        obstacles: Obstacles,
    ) -> None:
        self.state = state
        self.forecast = forecast
        self.preemptor = preemptor
        self.now = now
        self.obstacles = obstacles
        self.scope = Scope()
        self.team = team = state.teams.of(preemptor.namespace)
        own_reservation = state.reservations.get(preemptor.key)
        held = state.teams.held(team) - (own_reservation.cost if own_reservation else FREE)
        self.committed = forecast.used_by(team) + held
        """What counts against its team's limit."""
        self._standing = self.committed.memory - self._starving_memory(team)
        self.is_guaranteed = team.covers(self._standing + preemptor.price.least.memory)
        self.may_move = preemptor.reach is Reach.EVICT and state.has_movable_pods()
        self._may_evict = preemptor.reach is Reach.EVICT and state.tuning.preemption
        self._may_preempt = self._may_evict and self._has_lower_priorities()
        self._lenders = self._find_borrowers() if self._may_evict else {}
        self.beaten = [
            reservation
            for reservation in state.reservations.by_owner.values()
            if self._beats(reservation)
        ]
        self._reclaimed: dict[Team, int] = {}
        self._in_flight: dict[str, Counter[str]] = {}

    @property
    def may_evict(self) -> bool:
        return self._may_preempt or bool(self._lenders)

    def _starving_memory(self, team: Team) -> int:
        """Such holds give way to the team's guaranteed workloads, so they use none of its guarantee."""
        reservations = (
            h for h in self.state.reservations.starving.values() if h.owner != self.preemptor.key
        )
        return sum(
            reservation.cost.memory
            for reservation in reservations
            if self.state.teams.of(reservation.namespace) is team
        )

    def _has_lower_priorities(self) -> bool:
        priorities, team_of = self.state.snapshot.neighbours.priorities, self.state.teams.of
        lower = (names for value, names in priorities.items() if value < self.preemptor.priority)
        return any(team_of(name) in (self.team, NO_BUDGET) for names in lower for name in names)

    def _find_borrowers(self) -> dict[str, float]:
        """The namespaces of the teams that may have to give some back, each with its modesty."""
        teams, found = self.state.teams, dict[str, float]()
        own_part = self.team.weighted_share(self._standing + self.preemptor.price.least.memory)
        for team in teams.all():
            part = team.weighted_share(self.forecast.used_by(team).memory)
            # Preempting its own pods as well would lower the claimant's part.
            is_ahead = part > own_part or (self._may_preempt and part > 0) or self.is_guaranteed
            if team is not self.team and part > 0 and is_ahead and not team.problem:
                found |= dict.fromkeys(teams.in_use(team), -part)
        return found

    def _beats(self, reservation: Reservation) -> bool:
        if reservation.owner == self.preemptor.key or reservation.purpose is Purpose.LANDING:
            return False
        team = self.state.teams.of(reservation.namespace)
        if team is self.team:
            return reservation.priority < self.preemptor.priority
        if not self.is_guaranteed:
            return False
        memory = self.forecast.used_by(team).memory + self.state.teams.held(team).memory
        if reservation.purpose is not Purpose.STARVATION:
            memory -= self._starving_memory(team)
        return not team.covers(memory)

    def may_preempt(self, pod: PlacedPod) -> bool:
        if not self._may_preempt or pod.priority >= self.preemptor.priority:
            return False
        team = self.state.teams.of(pod.namespace)
        return team is self.team or (team is NO_BUDGET and not pod.claim_keys)

    def _may_evict_pod(self, pod: PlacedPod) -> bool:
        is_lent = bool(pod.claim_keys) and pod.namespace in self._lenders
        return self.scope.evicts and (is_lent or self.may_preempt(pod))

    def may_take(self, pod: PlacedPod) -> bool:
        """A quick first look. `plus` has the last word."""
        is_movable = self.scope.moves and self.state.tuning.lets_move(pod.movable)
        return is_movable or self._may_evict_pod(pod)

    def must_move(self, victim: Victim) -> bool:
        """Whether the only way to take it is to move it."""
        return bool(victim.pods) and not all(map(self._may_evict_pod, victim.pods))

    def outlook(self, residents: Residents, shape: PodSize) -> Outlook | None:
        """None if the node has no victim."""
        alone, lenders = residents.enough_alone(shape), self._lenders if self.scope.evicts else {}
        lent_alone = [
            (lenders[pod.namespace], pod.priority, -pod.since)
            for pod in alone or ()
            if pod.namespace in lenders
        ]
        if lent_alone:
            return PreemptionReason.RECLAIM, _LOWEST, 1, *min(lent_alone)
        count = 1 if alone is None else max(2, residents.evictions_for(shape))
        if lent := lenders.keys() & residents.cheapest_of.keys():
            namespace = min(lent, key=lenders.__getitem__)
            priority, age = residents.cheapest_of[namespace]
            return PreemptionReason.RECLAIM, _LOWEST, count, lenders[namespace], priority, age
        if (first := self._first_to_take(residents)) is None:
            return None
        preempts = self._may_evict_pod(first)
        means, own = (
            (PreemptionReason.PREEMPT, first.priority)
            if preempts
            else (PreemptionReason.MOVE, _LOWEST)
        )
        starts = [p.since for p in alone or () if p.priority == first.priority and self.may_take(p)]
        count, since = (1, max(starts)) if starts else (count, first.since)
        return means, own, count, _LOWEST, first.priority, -since

    def _first_to_take(self, residents: Residents) -> PlacedPod | None:
        for pod in residents.pods:
            if self.may_take(pod):
                return pod
            if pod.priority >= self.preemptor.priority and not self.scope.moves:
                break
        return None

    def is_within_guarantee(self, victim_set: VictimSet, cost: Cost) -> bool:
        return self.team.covers(self._memory_after(victim_set, cost))

    def _memory_after(self, victim_set: VictimSet, cost: Cost) -> int:
        return self._standing - victim_set.own.memory + victim_set.own_starving + cost.memory

    def affords(self, cost: Cost) -> bool:
        """Whether GPUs of this cost are worth making room on."""
        if not self.scope.thrifty and self.scope.evicts:
            return self.team.affords(FREE, cost)
        leaves_guarantee = self.is_guaranteed and not self.is_within_guarantee(VictimSet(), cost)
        is_too_dear = self.scope.thrifty and leaves_guarantee
        return not is_too_dear and self.team.affords(self.committed, cost)

    def allows(self, victim_set: VictimSet, cost: Cost) -> bool:
        """Whether these victims may go for a claimant of this cost."""
        teams = self.state.teams
        if victim_set.own_secured:
            secured = self._reclaimed_by(self.team) - victim_set.own_secured + cost.memory
            if not self.team.covers(secured):
                return False
        return all(self._is_fair(teams.named(name), victim_set, cost) for name in victim_set.losses)

    def _reclaimed_by(self, team: Team) -> int:
        """The memory that the team's guarantee has won it, and that it still has."""
        if team not in self._reclaimed:
            snapshot, memory = self.state.snapshot, 0
            pods = (p for n in team.namespaces for p in snapshot.neighbours.reclaimed_in.members(n))
            for name, key in {(pod.node, key) for pod in pods for key in pod.claim_keys}:
                if node := snapshot.node(name):
                    memory += costs.of_shares(node, node.claims.get(key, ())).memory
            for reservation in self.state.reservations.by_owner.values():
                is_other = (
                    reservation.purpose is Purpose.RECLAIM
                    and reservation.owner != self.preemptor.key
                )
                if is_other and self.state.teams.of(reservation.namespace) is team:
                    memory += reservation.cost.memory
            self._reclaimed[team] = memory
        return self._reclaimed[team]

    def is_secured(self, victim: Victim) -> bool:
        """What a guarantee has won back stays won, for as long as the guarantee covers it all.

        No other team takes it, and its own only for a workload that it can cover in its place.
        Otherwise two teams could take one GPU from each other in turn, for ever.
        """
        team = self.state.teams.of(victim.namespace)
        return victim.has_reclaimed and team.covers(self._reclaimed_by(team))

    def _is_fair(self, team: Team, victim_set: VictimSet, cost: Cost) -> bool:
        loss = victim_set.losses[team.name]
        left = self.forecast.used_by(team).memory - loss.memory
        if self.is_within_guarantee(victim_set, cost):
            # With any one of its victims back, the team would still be borrowing.
            is_all_lent = left + loss.smallest > team.guaranteed
            self.obstacles.guarantee |= not is_all_lent
            return is_all_lent or self.scope.refills
        # The claimant's own victims may find room again. Counting them as gone must not undo an
        # earlier eviction, which could then be made a second time.
        counted = VictimSet() if loss.has_winners else victim_set
        if self.team.weighted_share(self._memory_after(counted, cost)) > team.weighted_share(left):
            return False
        settled_at = loss.last_started + self.state.tuning.rebalance_after_seconds
        if settled_at > self.now:
            self.obstacles.note_too_new(settled_at)
        return settled_at <= self.now and left >= team.guaranteed

    def means_for(self, victim: Victim, victim_set: VictimSet, cost: Cost) -> PreemptionReason:
        if victim.reservation:
            return PreemptionReason.YIELD
        if self.must_move(victim):
            return PreemptionReason.MOVE
        if self.state.teams.of(victim.namespace) is self.team or not victim.has_gpus:
            return PreemptionReason.PREEMPT
        return (
            PreemptionReason.RECLAIM
            if self.is_within_guarantee(victim_set, cost)
            else PreemptionReason.REBALANCE
        )

    def plus(self, victim_set: VictimSet, victim: Victim, cost: Cost) -> VictimSet | None:
        """None if the victim may not be added. Add those of the claimant's own team first."""
        team, means = (
            self.state.teams.of(victim.namespace),
            self.means_for(victim, victim_set, cost),
        )
        if not self._is_open_to(victim, team, means):
            return None
        if (disrupted := self._disruptions(victim, victim_set.disruptions)) is None:
            return None
        own, starving, losses = victim_set.own, victim_set.own_starving, victim_set.losses
        secured = victim_set.own_secured
        minus_share, breaks, memory = _LOWEST, False, victim.cost.memory
        if means in (PreemptionReason.RECLAIM, PreemptionReason.REBALANCE):
            before = losses.get(team.name, _Loss(0, memory, victim.since))
            loss = _Loss(
                before.memory + memory,
                min(before.smallest, memory),
                max(before.last_started, victim.since),
                before.has_winners or any(pod.won_by for pod in victim.pods),
            )
            losses, minus_share = {**losses, team.name: loss}, self._lenders[victim.namespace]
            breaks = self.forecast.used_by(team).memory - loss.memory < team.guaranteed
        elif team is self.team and means is not PreemptionReason.MOVE:
            own += victim.cost
            secured += memory if self.is_secured(victim) else 0
            if victim.reservation and victim.reservation.purpose is Purpose.STARVATION:
                starving += memory
        old = victim_set.harm
        harm = Harm(
            max(old.means, means),
            max(
                old.own_priority, victim.priority if means is PreemptionReason.PREEMPT else _LOWEST
            ),
            old.breaks_a_guarantee or breaks,
            old.pods + len(victim.pods),
            max(old.minus_share, minus_share),
            max(old.priority, victim.priority),
            old.work_lost + self._work_of(victim),
        )
        moved = (*victim_set.moved, victim) if means is PreemptionReason.MOVE else victim_set.moved
        more = VictimSet(
            (*victim_set.victims, victim), moved, harm, own, starving, secured, losses, disrupted
        )
        return more if losses is victim_set.losses or self._is_fair(team, more, cost) else None

    def _work_of(self, victim: Victim) -> float:
        own = max(1, victim.cost.memory) * max(1, self.now - victim.since)
        at_risk = sum(other.memory * max(1, self.now - other.since) for other in victim.bystanders)
        return own + _BYSTANDERS_RISK * at_risk

    def victim_set_of(self, victims: Iterable[Victim], cost: Cost) -> VictimSet | None:
        victim_set: VictimSet | None = VictimSet()
        team_of = self.state.teams.of
        for victim in sorted(victims, key=lambda v: team_of(v.namespace) is not self.team):
            victim_set = victim_set and self.plus(victim_set, victim, cost)
        return victim_set

    def _is_open_to(self, victim: Victim, team: Team, means: PreemptionReason) -> bool:
        if team is not self.team and means is not PreemptionReason.MOVE and self.is_secured(victim):
            return False
        if victim.reservation:
            return victim.reservation in self.beaten
        if means is PreemptionReason.MOVE and not (
            len(victim.pods) == 1 and self.may_take(victim.pods[0])
        ):
            return False
        if team is not self.team:
            if team.problem:
                return False
            if (
                team.min_runtime_seconds
                and (until := victim.since + team.min_runtime_seconds) > self.now
            ):
                self.obstacles.note_too_new(until)
                return False
        spared = (self.state.spared.get(pod.pod.metadata.uid, 0) for pod in victim.pods)
        if (until := max(spared)) > self.now:
            self.obstacles.disruption_budget = True
            self.obstacles.note_retry(until)
        return until <= self.now

    def _disruptions(self, victim: Victim, before: Mapping[str, int]) -> Mapping[str, int] | None:
        """What the set takes of each disruption budget with this victim, or None if that is too much."""
        budgets = self.state.disruption_budgets(victim.namespace) if victim.pods else ()
        if not budgets:
            return before
        if victim.namespace not in self._in_flight:
            leaving = (p for p in self.forecast.leaving if p.namespace == victim.namespace)
            unsent = (pod for pod in leaving if not pod.pod.metadata.deletion_timestamp)
            self._in_flight[victim.namespace] = disruption_budgets.taken_by(unsent, self.state)
        in_flight = self._in_flight[victim.namespace]
        taken = disruption_budgets.taken_by(victim.pods, self.state)
        after = {key: before.get(key, 0) + count for key, count in taken.items()}
        allowed = {budget.key: budget.status.disruptions_allowed for budget in budgets}
        if any(count + in_flight[key] > allowed.get(key, 0) for key, count in after.items()):
            self.obstacles.disruption_budget = True
            return None
        return {**before, **after}
