"""Whom a preemptor may take room from, and in what way."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from controller.scheduler.backfill import Claimant, Window
from controller.scheduler.forecast import Residents
from controller.scheduler.placement.neighbours import ORDINARY, PlacedPod, Stake
from controller.scheduler.placement.placer import Plan
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preemption.prospects import Prospects, prospects_of
from controller.scheduler.preemption.rights import Rights
from controller.scheduler.preemption.secured import Secured
from controller.scheduler.preemption.terms import Terms
from controller.scheduler.preemption.victims import (
    LOWEST,
    Harm,
    Loss,
    PreemptionReason,
    Victim,
    Victims,
    VictimSet,
)
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps

_BYSTANDERS_RISK = 0.5
"""How much of the work of a victim's MPS neighbours counts as lost with its own."""
_LAST_RESORT = Stake(grace_seconds=math.inf)


class Outlook(NamedTuple):
    """Roughly the least harm on one node, in the terms and the order of `Harm`."""

    reason: int
    own_priority: float
    stake: Stake
    pods: int
    rest: tuple[object, ...] = ()


class Pass(NamedTuple):
    """What one search for victims may do."""

    moves: bool = False
    evicts: bool = False
    only_cheap_gpus: bool = False
    """Take only GPUs that keep the team within its limit, and within its guarantee if any would."""
    only_guaranteed_gpus: bool = False
    """The same, but relatives may have to give back some of a limit that they share."""
    refills: bool = False
    """A team may lose more than it has borrowed, if what is guaranteed to it fits elsewhere."""


class PreemptionPolicy:
    """The rules of preemption, for one preemptor at one moment."""

    def __init__(
        self,
        state: ClusterState,
        prospects: Prospects,
        preemptor: Preemptor,
        now: float,
        obstacles: Obstacles,
    ) -> None:
        self.state = state
        self.prospects = prospects
        self.forecast = prospects.forecast
        self.room = prospects.forecast.snapshot
        """The forecast, with the room of the planned starts that it keeps clear of taken."""
        self.window = Window(state, now, now, math.inf, ())
        """Those starts."""
        self.preemptor = preemptor
        self.now = now
        self.obstacles = obstacles
        self.this_pass = Pass()
        self.team = team = state.teams.of(preemptor.namespace)
        own = state.reservations.get(preemptor.key)
        self.rights = Rights(state, prospects, preemptor, now, obstacles)
        self.account = self.rights.account
        self.is_guaranteed = self.rights.depth > 0
        self.may_move = preemptor.reach is Reach.EVICT and state.has_movable_pods()
        self._may_evict = preemptor.reach is Reach.EVICT and state.tuning.preemption
        self._may_preempt = self._may_evict and self._has_lower_priorities()
        self.borrowers = (
            self.rights.borrowers(frees_own=self._may_preempt) if self._may_evict else {}
        )
        self._borrowers = {
            namespace: minus_shares
            for other, minus_shares in self.borrowers.items()
            for namespace in state.quota.namespaces_with_gpus(other)
        }
        self.beaten = list(filter(self._beats, state.reservations.all()))
        """The reservations that would give way to it."""
        self._unpaid = [
            held
            for held in state.reservations.starving.values()
            if held is not own and state.teams.of(held.namespace) is team
        ]
        """Its team's other reservations that do not count against the guarantee."""
        self.secured = Secured(state, preemptor.key)
        self.terms = Terms(state, prospects, team, now, obstacles)

    @classmethod
    def at(
        cls, now: float, state: ClusterState, preemptor: Preemptor, obstacles: Obstacles
    ) -> Steps["PreemptionPolicy"]:
        return cls(
            state, (yield from prospects_of(state, preemptor, now)), preemptor, now, obstacles
        )

    def begin(self, this_pass: Pass) -> None:
        self.this_pass = this_pass

    def keep_clear_of(self, window: Window) -> None:
        self.room = self.forecast.snapshot.fork() if window.planned else self.forecast.snapshot
        self.window = window
        window.close_in(self.room)

    @property
    def claimant(self) -> Claimant:
        """One that would replace its own team's pods is within the guarantee if they are."""
        is_guaranteed = self.is_guaranteed or (self._may_preempt and self.account.is_guaranteed())
        return Claimant(self.team, self.preemptor.priority, is_guaranteed)

    @property
    def may_evict(self) -> bool:
        return self._may_preempt or bool(self._borrowers)

    @property
    def may_await(self) -> bool:
        """Whether room that is on its way is kept for it, in place of going by the usual order."""
        is_owed = self._may_evict and self.is_guaranteed and self.forecast.frees_room
        return is_owed or self.may_evict or self.rights.passes_holds

    def victims(self) -> Victims:
        return Victims(self.state, self.forecast.leaving)

    def _has_lower_priorities(self) -> bool:
        priorities, team_of = self.state.snapshot.neighbours.priorities, self.state.teams.of
        lower = (names for value, names in priorities.items() if value < self.preemptor.priority)
        teams = (self.team, NO_BUDGET) if self.is_guaranteed else (self.team,)
        return any(team_of(name) in teams for names in lower for name in names)

    def _beats(self, reservation: Reservation) -> bool:
        if reservation.owner == self.preemptor.key or reservation.purpose is Purpose.REPLACEMENT:
            return False
        if reservation.goes_with_its_gang:
            return False
        if self.state.teams.of(reservation.namespace) is self.team:
            return reservation.priority < self.preemptor.priority
        return self.is_guaranteed and self.rights.beats(reservation)

    def may_preempt(self, pod: PlacedPod) -> bool:
        if not self._may_preempt or pod.priority >= self.preemptor.priority or pod.terminating:
            return False
        team = self.state.teams.of(pod.namespace)
        return team is self.team or (
            team is NO_BUDGET and self.is_guaranteed and not pod.claim_keys
        )

    def _may_evict_pod(self, pod: PlacedPod) -> bool:
        is_lent = bool(pod.claim_keys) and pod.namespace in self._borrowers
        return self.this_pass.evicts and (is_lent or self.may_preempt(pod))

    def may_take(self, pod: PlacedPod) -> bool:
        """Whether the pod could be a victim, at a quick look. `plus` has the last word."""
        is_movable = self.this_pass.moves and self.state.tuning.lets_move(pod.movable)
        return is_movable or self._may_evict_pod(pod)

    def may_lose(self, team: Team) -> float:
        """Roughly the most GPU memory that can be taken from a team."""
        if team is self.team or self.this_pass.refills or not self.this_pass.evicts:
            return math.inf
        return self.rights.most_from(team)

    def must_move(self, victim: Victim) -> bool:
        """Whether the only way to take it is to move it."""
        return not all(map(self._may_evict_pod, victim.running or victim.pods))

    def last_resorts(self, residents: Residents) -> list[PlacedPod]:
        """Those of a node that have borrowed the room of a guarantee, or would keep it too long."""
        if not residents.last_resorts or not self.this_pass.evicts or not self._borrowers:
            return []
        staying = (pod for pod in residents.last_resorts if pod.key not in self.forecast.leaving)
        return [pod for pod in staying if self.is_guaranteed and pod.namespace in self._borrowers]

    def awaiting_on(self, node: str) -> list[PlacedPod]:
        """For each gang that has room kept there, a started member that could be a victim."""
        neighbours, gangs = (
            self.state.snapshot.neighbours,
            self.state.reservations.gangs_awaiting_on,
        )
        found = []
        for gang in gangs(node):
            live = (p for p in neighbours.in_gang(gang) if not p.terminating)
            first = next((p for p in live if not p.pod.is_system_critical), None)
            found += [first] if first and self.may_take(first) else []
        return found

    def outlook(self, residents: Residents, size: PodSize) -> Outlook | None:
        """An estimate by which nodes are ranked. None if the node has no victim."""
        alone = residents.enough_alone(size)
        shares = self._borrowers if self.this_pass.evicts else {}
        lent = [
            (p.stake, shares[p.namespace], p.priority, -p.since)
            for p in alone or ()
            if p.namespace in shares
        ]
        if lent:
            best = min(lent)
            return Outlook(PreemptionReason.RECLAIM, LOWEST, best[0], 1, best[1:])
        count = 1 if alone is None else max(2, residents.evictions_for(size))
        if borrowing := shares.keys() & residents.cheapest_of.keys():
            namespace, stakes = min(borrowing, key=shares.__getitem__), residents.stakes
            stake = min(map(stakes.__getitem__, borrowing)) if stakes else ORDINARY
            first_lent = (shares[namespace], *residents.cheapest_of[namespace])
            return Outlook(PreemptionReason.RECLAIM, LOWEST, stake, count, first_lent)
        if self.last_resorts(residents):
            return Outlook(PreemptionReason.RECLAIM, LOWEST, _LAST_RESORT, count)
        if (first := self._first_to_take(residents)) is None:
            return self._outlook_by_awaited(residents.node.name, count)
        starts = [p.since for p in alone or () if p.priority == first.priority and self.may_take(p)]
        count, since = (1, max(starts)) if starts else (count, first.since)
        rest, stake = (
            (LOWEST, first.priority, -since),
            residents.stakes.get(first.namespace, ORDINARY),
        )
        if self._may_evict_pod(first):
            return Outlook(PreemptionReason.PREEMPT, first.priority, stake, count, rest)
        return Outlook(PreemptionReason.MOVE, LOWEST, stake, count, rest)

    def _outlook_by_awaited(self, node: str, count: int) -> Outlook | None:
        if (first := min(self.awaiting_on(node), key=lambda p: p.priority, default=None)) is None:
            return None
        if first.namespace in self._borrowers:
            return Outlook(PreemptionReason.RECLAIM, LOWEST, first.stake, count + 1)
        return Outlook(PreemptionReason.PREEMPT, first.priority, first.stake, count + 1)

    def _first_to_take(self, residents: Residents) -> PlacedPod | None:
        for pod in residents.pods:
            if self.may_take(pod):
                return pod
            if pod.priority >= self.preemptor.priority and not self.this_pass.moves:
                break
        return None

    def cost_of(self, plan: Plan, taken: VictimSet) -> Cost:
        """A device that only a reservation against starvation has closed is still to be paid for."""
        unpaid = [
            spot
            for held in self._unpaid
            if not any(victim.reservation is held for victim in taken.victims)
            for spot in held.spots
            if spot.node == plan.node.name
        ]
        return costs.of_adding(plan.node.minus(unpaid) if unpaid else plan.node, plan.booked())

    def has_reclaimed(self, taken: VictimSet, cost: Cost) -> bool:
        losses = taken.losses.values()
        return any(self.rights.reclaims(loss.shared_levels, taken, cost) for loss in losses)

    def affords(self, cost: Cost) -> bool:
        """Whether GPUs of this cost are worth making room on."""
        this_pass, rights = self.this_pass, self.rights
        is_choosy = this_pass.only_cheap_gpus or this_pass.only_guaranteed_gpus
        if is_choosy and rights.depth and self.account.guaranteed_levels(cost) < rights.depth:
            return False
        if this_pass.only_cheap_gpus or not this_pass.evicts:
            return self.account.affords(cost)
        # Evicting its own team's pods, or its relatives', can bring it within the limits.
        return self.team.too_large(cost) is None

    def permits(self, taken: VictimSet, cost: Cost) -> bool:
        """The last word on a plan: it is within every limit, and its victims may go."""
        return self.rights.without(taken).affords(cost) and self.allows(taken, cost)

    def allows(self, taken: VictimSet, cost: Cost) -> bool:
        """Whether these victims may go for a preemptor of this cost."""
        rights = self.rights
        if taken.own_secured.memory and not rights.reclaims(taken.secured_depth, taken, cost):
            level = self.account.levels[taken.secured_depth - 1]
            secured = self.secured.of(level.team) - taken.own_secured
            if not level.guarantee.has_room(secured, cost):
                return False
        if rights.is_by_type and not all(self._is_owed(v, taken, cost) for v in taken.victims):
            return False
        return all(
            (not taken.harm.overrides or rights.reclaims(loss.shared_levels, taken, cost))
            and rights.is_fair(loss, taken, cost, refills=self.this_pass.refills)
            for loss in taken.losses.values()
        )

    def _is_owed(self, victim: Victim, taken: VictimSet, cost: Cost) -> bool:
        """Another team's holds, and its pods with no GPU, give way only on a guaranteed type."""
        team = self.state.teams.of(victim.namespace)
        if team is self.team or (victim.pods and victim.has_gpus) or victim in taken.moved:
            return True
        return self.rights.reclaims(self.rights.shared_levels(team), taken, cost)

    def reason_for(self, victim: Victim, taken: VictimSet, cost: Cost) -> PreemptionReason:
        if victim.reservation:
            return PreemptionReason.YIELD
        if self.must_move(victim):
            return PreemptionReason.MOVE
        if (team := self.state.teams.of(victim.namespace)) is self.team or not victim.has_gpus:
            return PreemptionReason.PREEMPT
        reclaims = self.rights.reclaims(self.rights.shared_levels(team), taken, cost)
        return PreemptionReason.RECLAIM if reclaims else PreemptionReason.REBALANCE

    def plus(self, taken: VictimSet, victim: Victim, cost: Cost) -> VictimSet | None:
        """The set with one more victim, if that may be taken. Add the own team's victims first."""
        team, reason = self.state.teams.of(victim.namespace), self.reason_for(victim, taken, cost)
        rights, is_move = self.rights, reason is PreemptionReason.MOVE
        shared = rights.shared_levels(team)
        secured_depth = 0 if is_move else self.secured_depth(victim, shared, cost)
        if secured_depth > shared or not self._is_open_to(victim, team, reason):
            return None
        is_lent = not self.this_pass.refills
        if not (taking := self.terms.taking(victim, reason, taken.disruptions, is_lent=is_lent)):
            return None
        own, standing, of_relatives = taken.own, taken.own_standing, taken.of_relatives
        losses, minus_share = dict[str, Loss](), taken.harm.minus_share
        if reason in (PreemptionReason.RECLAIM, PreemptionReason.REBALANCE):
            losses = rights.losses_with(taken, victim, team)
            minus_share = max(minus_share, self._borrowers[victim.namespace])
        if team is self.team and not is_move:
            own += victim.cost
            if victim.reservation is None or victim.reservation.is_promised:
                standing += victim.cost
        # A pod that is given other room goes on counting against the limits.
        elif shared and not is_move and (is_lent or victim.reservation):
            names = (level.name for level in team.levels[:shared])
            of_relatives = {
                **of_relatives,
                **{name: of_relatives.get(name, FREE) - victim.cost for name in names},
            }
        old = taken.harm
        harm = Harm(
            max(old.reason, reason),
            max(
                old.own_priority, victim.priority if reason is PreemptionReason.PREEMPT else LOWEST
            ),
            old.breaks_a_guarantee or rights.breaks_a_guarantee(losses.values(), victim, cost),
            old.bare_pods + victim.bare_pods,
            old.overrides or taking.overrides,
            max(old.wait_seconds, round(taking.ends_by - self.now)),
            old.pods + len(victim.running) + len(victim.awaited),
            minus_share,
            max(old.priority, victim.priority),
            old.work_lost + self._work_of(victim),
        )
        more = VictimSet(
            (*taken.victims, victim),
            (*taken.moved, victim) if is_move else taken.moved,
            harm,
            own,
            standing,
            taken.own_secured + victim.cost if secured_depth else taken.own_secured,
            min(filter(None, (taken.secured_depth, secured_depth)), default=0),
            of_relatives,
            {**taken.losses, **losses} if losses else taken.losses,
            taking.disruptions,
        )
        are_fair = (
            rights.is_fair(loss, more, cost, refills=not is_lent) for loss in losses.values()
        )
        return more if all(are_fair) else None

    def secured_depth(self, victim: Victim, shared_levels: int, cost: Cost) -> int:
        """How many of its team's levels there are down to the last that secures it."""
        return self.secured.depth_of(
            victim, lambda level: self.rights.guarantee_of(level, shared_levels, cost)
        )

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
        if victim.reservation:
            return victim.reservation in self.beaten
        if is_move and (
            victim.pods[1:] or victim.is_terminating or not self.may_take(victim.pods[0])
        ):
            return False
        return team is self.team or not team.problem
