"""Whom a preemptor may take room from, and in what way."""

from collections.abc import Iterable
from typing import NamedTuple

from controller.scheduler.forecast import Forecast, Residents
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preemption.victims import (
    LOWEST,
    Disruptions,
    Harm,
    Loss,
    PreemptionReason,
    Victim,
    VictimSet,
)
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps

_BYSTANDERS_RISK = 0.5
"""How much of the work of a victim's MPS neighbours counts as lost with its own."""


class Outlook(NamedTuple):
    """Roughly the least harm on one node, in the terms and the order of `Harm`."""

    reason: int
    own_priority: float
    pods: int
    rest: tuple[float, ...] = ()


class Pass(NamedTuple):
    """What one search for victims may do."""

    moves: bool = False
    evicts: bool = False
    only_cheap_gpus: bool = False
    """Take only GPUs that keep the team within its limit, and within its guarantee if any would."""
    refills: bool = False
    """A team may lose more than it has borrowed, if what is guaranteed to it fits elsewhere."""


class PreemptionPolicy:
    """The rules of preemption, for one preemptor at one moment."""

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
        self.this_pass = Pass()
        self.team = team = state.teams.of(preemptor.namespace)
        own = state.reservations.get(preemptor.key)
        self.account = state.quota.to_plan(team, forecast.used_by(team), own)
        self.is_guaranteed = self.account.is_guaranteed(preemptor.price.least.memory)
        self.may_move = preemptor.reach is Reach.EVICT and state.has_movable_pods()
        self._may_evict = preemptor.reach is Reach.EVICT and state.tuning.preemption
        self._may_preempt = self._may_evict and self._has_lower_priorities()
        self._borrowers = self._find_borrowers() if self._may_evict else {}
        self.beaten = list(filter(self._beats, state.reservations.all()))
        """The reservations that would give way to it."""
        self._reclaimed: dict[Team, int] = {}
        self._disruptions = Disruptions(state, forecast.leaving)

    @classmethod
    def at(
        cls, now: float, state: ClusterState, preemptor: Preemptor, obstacles: Obstacles
    ) -> Steps["PreemptionPolicy"]:
        return cls(state, (yield from state.forecaster.forecast(now)), preemptor, now, obstacles)

    def begin(self, this_pass: Pass) -> None:
        self.this_pass = this_pass

    @property
    def may_evict(self) -> bool:
        return self._may_preempt or bool(self._borrowers)

    def account_of(self, other: Team) -> Account:
        return self.state.quota.to_plan(other, self.forecast.used_by(other))

    def _has_lower_priorities(self) -> bool:
        priorities, team_of = self.state.snapshot.neighbours.priorities, self.state.teams.of
        lower = (names for value, names in priorities.items() if value < self.preemptor.priority)
        return any(team_of(name) in (self.team, NO_BUDGET) for names in lower for name in names)

    def _find_borrowers(self) -> dict[str, float]:
        """The namespaces of the teams that may have to give some back, each with minus its weighted share."""
        teams, found = self.state.teams, dict[str, float]()
        own_share = self.account.weighted_share(self.preemptor.price.least.memory)
        for team in teams.all():
            share = team.weighted_share(self.forecast.used_by(team).memory)
            # Preempting its own pods as well would lower the preemptor's share.
            is_ahead = share > own_share or (self._may_preempt and share > 0) or self.is_guaranteed
            if team is not self.team and share > 0 and is_ahead and not team.problem:
                found |= dict.fromkeys(self.state.quota.namespaces_with_gpus(team), -share)
        return found

    def _beats(self, reservation: Reservation) -> bool:
        if reservation.owner == self.preemptor.key or reservation.purpose is Purpose.REPLACEMENT:
            return False
        team = self.state.teams.of(reservation.namespace)
        if team is self.team:
            return reservation.priority < self.preemptor.priority
        if not self.is_guaranteed:
            return False
        account = self.account_of(team)
        return not team.covers(
            account.standing if reservation.is_promised else account.committed.memory
        )

    def may_preempt(self, pod: PlacedPod) -> bool:
        if not self._may_preempt or pod.priority >= self.preemptor.priority:
            return False
        team = self.state.teams.of(pod.namespace)
        return team is self.team or (team is NO_BUDGET and not pod.claim_keys)

    def _may_evict_pod(self, pod: PlacedPod) -> bool:
        is_lent = bool(pod.claim_keys) and pod.namespace in self._borrowers
        return self.this_pass.evicts and (is_lent or self.may_preempt(pod))

    def may_take(self, pod: PlacedPod) -> bool:
        """Whether the pod could be a victim, at a quick look. `plus` has the last word."""
        is_movable = self.this_pass.moves and self.state.tuning.lets_move(pod.movable)
        return is_movable or self._may_evict_pod(pod)

    def must_move(self, victim: Victim) -> bool:
        """Whether the only way to take it is to move it."""
        return bool(victim.pods) and not all(map(self._may_evict_pod, victim.pods))

    def outlook(self, residents: Residents, size: PodSize) -> Outlook | None:
        """An estimate by which nodes are ranked. None if the node has no victim."""
        alone = residents.enough_alone(size)
        shares = self._borrowers if self.this_pass.evicts else {}
        lent = [
            (shares[p.namespace], p.priority, -p.since)
            for p in alone or ()
            if p.namespace in shares
        ]
        if lent:
            return Outlook(PreemptionReason.RECLAIM, LOWEST, 1, min(lent))
        count = 1 if alone is None else max(2, residents.evictions_for(size))
        if borrowing := shares.keys() & residents.cheapest_of.keys():
            namespace = min(borrowing, key=shares.__getitem__)
            rest = (shares[namespace], *residents.cheapest_of[namespace])
            return Outlook(PreemptionReason.RECLAIM, LOWEST, count, rest)
        if (first := self._first_to_take(residents)) is None:
            return None
        starts = [p.since for p in alone or () if p.priority == first.priority and self.may_take(p)]
        count, since = (1, max(starts)) if starts else (count, first.since)
        rest = (LOWEST, first.priority, -since)
        if self._may_evict_pod(first):
            return Outlook(PreemptionReason.PREEMPT, first.priority, count, rest)
        return Outlook(PreemptionReason.MOVE, LOWEST, count, rest)

    def _first_to_take(self, residents: Residents) -> PlacedPod | None:
        for pod in residents.pods:
            if self.may_take(pod):
                return pod
            if pod.priority >= self.preemptor.priority and not self.this_pass.moves:
                break
        return None

    def is_within_guarantee(self, taken: VictimSet, cost: Cost) -> bool:
        return self.account.is_guaranteed(cost.memory - taken.own_standing)

    def affords(self, cost: Cost) -> bool:
        """Whether GPUs of this cost are worth making room on."""
        if not self.this_pass.only_cheap_gpus:
            # Evicting its own team's pods can bring it within the limit.
            spent = FREE if self.this_pass.evicts else self.account.committed
            return self.team.refusal(spent, cost) is None
        leaves_guarantee = self.is_guaranteed and not self.account.is_guaranteed(cost.memory)
        return not leaves_guarantee and self.account.affords(cost)

    def permits(self, taken: VictimSet, cost: Cost) -> bool:
        """The last word on a plan: it is within the team's limit, and its victims may go."""
        return self.account.minus(taken.own).affords(cost) and self.allows(taken, cost)

    def allows(self, taken: VictimSet, cost: Cost) -> bool:
        """Whether these victims may go for a preemptor of this cost."""
        teams = self.state.teams
        if taken.own_secured:
            secured = self._reclaimed_by(self.team) - taken.own_secured + cost.memory
            if not self.team.covers(secured):
                return False
        return all(self._is_fair(teams.named(name), taken, cost) for name in taken.losses)

    def _reclaimed_by(self, team: Team) -> int:
        """The memory that the team's guarantee has won it, and that it still has."""
        if team not in self._reclaimed:
            snapshot, memory = self.state.snapshot, 0
            pods = (p for n in team.namespaces for p in snapshot.neighbours.reclaimed_in.members(n))
            for name, key in {(pod.node, key) for pod in pods for key in pod.claim_keys}:
                if node := snapshot.node(name):
                    memory += costs.of_shares(node, node.claims.get(key, ())).memory
            for kept in self.state.reservations.all():
                is_other = kept.purpose is Purpose.RECLAIM and kept.owner != self.preemptor.key
                if is_other and self.state.teams.of(kept.namespace) is team:
                    memory += kept.cost.memory
            self._reclaimed[team] = memory
        return self._reclaimed[team]

    def is_secured(self, victim: Victim) -> bool:
        """What a guarantee has won back stays won, for as long as the guarantee covers it all.

        No other team takes it, and its own only for a workload that it can cover in its place.
        Otherwise two teams could take one GPU from each other in turn, for ever.
        """
        team = self.state.teams.of(victim.namespace)
        return victim.has_reclaimed and team.covers(self._reclaimed_by(team))

    def _is_fair(self, team: Team, taken: VictimSet, cost: Cost) -> bool:
        loss = taken.losses[team.name]
        left = self.forecast.used_by(team).memory - loss.memory
        if self.is_within_guarantee(taken, cost):
            # With any one of its victims back, the team would still be borrowing.
            is_all_lent = left + loss.smallest > team.guaranteed
            if not is_all_lent:
                self.obstacles.note_guarantee()
            return is_all_lent or self.this_pass.refills
        # The preemptor's own victims may find room again. Counting them as gone must not undo an
        # earlier eviction, which could then be made a second time.
        given_up = 0 if loss.has_winners else taken.own_standing
        if self.account.weighted_share(cost.memory - given_up) > team.weighted_share(left):
            return False
        settled_at = loss.last_started + self.state.tuning.rebalance_after_seconds
        if settled_at > self.now:
            self.obstacles.note_too_new(settled_at)
        return settled_at <= self.now and left >= team.guaranteed

    def reason_for(self, victim: Victim, taken: VictimSet, cost: Cost) -> PreemptionReason:
        if victim.reservation:
            return PreemptionReason.YIELD
        if self.must_move(victim):
            return PreemptionReason.MOVE
        if self.state.teams.of(victim.namespace) is self.team or not victim.has_gpus:
            return PreemptionReason.PREEMPT
        is_guaranteed = self.is_within_guarantee(taken, cost)
        return PreemptionReason.RECLAIM if is_guaranteed else PreemptionReason.REBALANCE

    def plus(self, taken: VictimSet, victim: Victim, cost: Cost) -> VictimSet | None:
        """The set with one more victim, if that may be taken. Add the own team's victims first."""
        team, reason = self.state.teams.of(victim.namespace), self.reason_for(victim, taken, cost)
        if not self._is_open_to(victim, team, reason):
            return None
        if (disrupted := self._disruptions.plus(taken.disruptions, victim.pods)) is None:
            self.obstacles.note_disruption_budget()
            return None
        own, standing, losses = taken.own, taken.own_standing, taken.losses
        secured = taken.own_secured
        minus_share, breaks, memory = LOWEST, False, victim.cost.memory
        if reason in (PreemptionReason.RECLAIM, PreemptionReason.REBALANCE):
            before = losses.get(team.name, Loss(0, memory, victim.since))
            loss = Loss(
                before.memory + memory,
                min(before.smallest, memory),
                max(before.last_started, victim.since),
                before.has_winners or any(pod.won_by for pod in victim.pods),
            )
            losses, minus_share = {**losses, team.name: loss}, self._borrowers[victim.namespace]
            breaks = self.forecast.used_by(team).memory - loss.memory < team.guaranteed
        elif team is self.team and reason is not PreemptionReason.MOVE:
            own += victim.cost
            secured += memory if self.is_secured(victim) else 0
            if victim.reservation is None or victim.reservation.is_promised:
                standing += memory
        old = taken.harm
        harm = Harm(
            max(old.reason, reason),
            max(
                old.own_priority, victim.priority if reason is PreemptionReason.PREEMPT else LOWEST
            ),
            old.breaks_a_guarantee or breaks,
            old.pods + len(victim.pods),
            max(old.minus_share, minus_share),
            max(old.priority, victim.priority),
            old.work_lost + self._work_of(victim),
        )
        moved = (*taken.moved, victim) if reason is PreemptionReason.MOVE else taken.moved
        more = VictimSet(
            (*taken.victims, victim), moved, harm, own, standing, secured, losses, disrupted
        )
        return more if losses is taken.losses or self._is_fair(team, more, cost) else None

    def _work_of(self, victim: Victim) -> float:
        own = max(1, victim.cost.memory) * max(1, self.now - victim.since)
        at_risk = sum(other.memory * max(1, self.now - other.since) for other in victim.bystanders)
        return own + _BYSTANDERS_RISK * at_risk

    def victim_set_of(self, victims: Iterable[Victim], cost: Cost) -> VictimSet | None:
        taken: VictimSet | None = VictimSet()
        team_of = self.state.teams.of
        for victim in sorted(victims, key=lambda v: team_of(v.namespace) is not self.team):
            taken = taken and self.plus(taken, victim, cost)
        return taken

    def _is_open_to(self, victim: Victim, team: Team, reason: PreemptionReason) -> bool:
        is_move = reason is PreemptionReason.MOVE
        if team is not self.team and not is_move and self.is_secured(victim):
            return False
        if victim.reservation:
            return victim.reservation in self.beaten
        if is_move and (victim.pods[1:] or not self.may_take(victim.pods[0])):
            return False
        if team is not self.team:
            if team.problem:
                return False
            if team.min_runtime_seconds and victim.since + team.min_runtime_seconds > self.now:
                self.obstacles.note_too_new(victim.since + team.min_runtime_seconds)
                return False
        for pod in victim.pods:
            if (spared := self.state.lookups.spared(pod.pod)) and spared.until > self.now:
                self.obstacles.note_spared(spared)
                return False
        return True
