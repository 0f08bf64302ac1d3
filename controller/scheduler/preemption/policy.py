"""Whom a preemptor may take room from, and in what way."""

import math
from collections.abc import Iterable, Mapping

from controller.scheduler.backfill import Claimant, Window
from controller.scheduler.forecast import Residents
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.placer import Plan
from controller.scheduler.preemption.harms import Harms
from controller.scheduler.preemption.idle import IdlePods
from controller.scheduler.preemption.passes import Pass
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preemption.prospects import Prospects, prospects_of
from controller.scheduler.preemption.rights import Rights
from controller.scheduler.preemption.secured import Secured
from controller.scheduler.preemption.terms import Terms
from controller.scheduler.preemption.victims import (
    Loss,
    PreemptionReason,
    Victim,
    Victims,
    VictimSet,
)
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps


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
        own, neighbours = state.reservations.get(preemptor.key), state.snapshot.neighbours
        self.rights = Rights(state, prospects, preemptor, now, obstacles)
        self.account = self.rights.account
        self.is_guaranteed = self.rights.depth > 0
        self.may_move = preemptor.reach is Reach.EVICT and state.has_movable_pods()
        has_rights = self.is_guaranteed or not preemptor.replaces_idle
        self._may_evict = preemptor.reach is Reach.EVICT and state.tuning.preemption and has_rights
        self._may_preempt = self._may_evict and self._has_lower_priorities()
        self.borrowers = (
            self.rights.borrowers(frees_own=self._may_preempt) if self._may_evict else {}
        )
        self._borrowers = {
            namespace: minus_shares
            for other, minus_shares in self.borrowers.items()
            for namespace in state.quota.namespaces_with_gpus(other)
        }
        self.idle = IdlePods(state, self.rights, preemptor, now)
        self._may_end_suspended = (
            self._may_evict and self.is_guaranteed and neighbours.has_any_off_its_gpu()
        )
        self.beaten = list(filter(self._beats, state.reservations.all()))
        """The reservations that would give way to it."""
        self._unpaid = [
            held
            for held in state.reservations.starving.values()
            if held is not own and state.teams.of(held.namespace) is team
        ]
        """Its team's other reservations that do not count against the guarantee."""
        self._harms = Harms(state.lookups, now)
        self.secured = Secured(state, preemptor.key)
        self.terms = Terms(state, prospects, team, now, obstacles, is_guaranteed=self.is_guaranteed)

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
        return self.may_evict_busy or self.idle.exist

    @property
    def may_evict_busy(self) -> bool:
        return self._may_preempt or bool(self._borrowers) or self._may_end_suspended

    @property
    def may_await(self) -> bool:
        """Whether room that is on its way is kept for it, in place of going by the usual order."""
        is_owed = self._may_evict and self.is_guaranteed and self.forecast.frees_room
        return is_owed or self.may_evict or self.rights.passes_holds

    def victims(self) -> Victims:
        """For the present pass."""
        return Victims(self.state, self.forecast.leaving, self.must_suspend)

    def must_suspend(self, pod: PlacedPod) -> bool:
        return self.this_pass.suspends and self.state.lookups.can_suspend(pod.pod)

    def gives_way(self, pod: PlacedPod) -> bool:
        """Whether it could be taken for being idle, in the present pass."""
        if not (pod.gives_way and self.this_pass.idles and self.idle.is_due(pod)):
            return False
        return self.must_suspend(pod) or not self.idle.would_come_back([pod])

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

    def may_evict_pod(self, pod: PlacedPod) -> bool:
        if pod.is_off_its_gpu:
            # What it keeps is charged to nobody, and so is borrowed as far as a guarantee goes.
            is_lent = self._may_end_suspended and self._is_of_others(pod)
        else:
            is_lent = bool(pod.claim_keys) and pod.namespace in self._borrowers
        return self.this_pass.evicts and (is_lent or self.may_preempt(pod))

    def _is_of_others(self, pod: PlacedPod) -> bool:
        return self.state.teams.of(pod.namespace) is not self.team

    def shares_of_borrowers(self) -> Mapping[str, tuple[float, ...]]:
        """By namespace, as `borrowers`. It is empty unless the pass may evict."""
        return self._borrowers if self.this_pass.evicts else {}

    def may_take(self, pod: PlacedPod) -> bool:
        """Whether the pod could be a victim, at a quick look. `plus` has the last word."""
        is_movable = self.this_pass.moves and self.state.tuning.lets_move(pod.movable)
        is_movable = is_movable and not pod.is_off_its_gpu
        return is_movable or self.may_evict_pod(pod) or self.gives_way(pod)

    def may_lose(self, team: Team) -> float:
        """Roughly the most GPU memory that can be taken from a team."""
        this_pass = self.this_pass
        if team is self.team or this_pass.refills or this_pass.idles or not this_pass.evicts:
            return math.inf
        return self.rights.most_from(team)

    def must_move(self, victim: Victim) -> bool:
        """Whether the only way to take it is to move it."""
        pods = victim.running or victim.pods
        # A gang is idle only if all of it is.
        return not all(map(self.may_evict_pod, pods)) and not all(map(self.gives_way, pods))

    def last_resorts(self, residents: Residents) -> list[PlacedPod]:
        """Those of a node that have borrowed the room of a guarantee, or would keep it too long."""
        if not residents.last_resorts or not self.this_pass.evicts or not self._borrowers:
            return []
        staying = (pod for pod in residents.last_resorts if pod.key not in self.forecast.leaving)
        return [pod for pod in staying if self.is_guaranteed and pod.namespace in self._borrowers]

    def suspended_on(self, residents: Residents) -> list[PlacedPod]:
        """Those whose CPU or RAM it could have, or whose GPU for MIG."""
        staying = (pod for pod in residents.suspended if pod.key not in self.forecast.leaving)
        return list(filter(self.may_take, staying))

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
        if this_pass.only_cheap_gpus or not this_pass.frees_room:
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
        if self.preemptor.replaces_idle and not self._is_all_guaranteed(taken, cost):
            return False
        owed = taken.victims if rights.is_by_type else (v for v in taken.victims if v.is_suspended)
        if not all(self._is_owed(victim, taken, cost) for victim in owed):
            return False
        return all(
            (not taken.harm.overrides or rights.reclaims(loss.shared_levels, taken, cost))
            and rights.is_fair(loss, taken, cost, refills=self.this_pass.refills)
            for loss in taken.losses.values()
        )

    def _is_all_guaranteed(self, taken: VictimSet, cost: Cost) -> bool:
        """Whether its guarantee covers these very GPUs. `is_guaranteed` goes by the cheapest."""
        teams = {self.state.teams.of(v.namespace) for v in taken.victims if v not in taken.moved}
        depths = (0 if team is self.team else self.rights.shared_levels(team) for team in teams)
        return all(self.rights.reclaims(depth, taken, cost) for depth in depths)

    def _is_owed(self, victim: Victim, taken: VictimSet, cost: Cost) -> bool:
        """Another team's holds, and its pods with no GPU, give way only on a guaranteed type."""
        team = self.state.teams.of(victim.namespace)
        uses_gpus = victim.pods and victim.has_gpus and not victim.is_suspended
        if team is self.team or uses_gpus or victim in taken.moved:
            return True
        return self.rights.reclaims(self.rights.shared_levels(team), taken, cost)

    def reason_for(self, victim: Victim, taken: VictimSet, cost: Cost) -> PreemptionReason:
        if victim.reservation:
            return PreemptionReason.YIELD
        if self.this_pass.idles and victim.running and all(map(self.gives_way, victim.running)):
            return PreemptionReason.IDLE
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
        shared, is_idle = rights.shared_levels(team), reason is PreemptionReason.IDLE
        is_secure = not (is_move or is_idle or victim.is_suspended)
        secured_depth = self.secured_depth(victim, shared, cost) if is_secure else 0
        if secured_depth > shared or not self._is_open_to(victim, team, reason):
            return None
        if (is_idle or taken.idle) and not self.idle.go_together(taken, victim, is_idle=is_idle):
            return None
        stays = is_idle and self.must_suspend(victim.pods[0])
        if is_idle and not stays and self.idle.is_evicted_in_vain(taken, victim):
            return None
        is_lent = not self.this_pass.refills
        if not (taking := self.terms.taking(victim, reason, taken.disruptions, is_lent=is_lent)):
            return None
        own, standing, of_relatives = taken.own, taken.own_standing, taken.of_relatives
        losses, minus_share = dict[str, Loss](), taken.harm.minus_share
        is_borrowed = reason in (PreemptionReason.RECLAIM, PreemptionReason.REBALANCE)
        if is_borrowed and not victim.is_suspended:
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
        if is_idle:
            harm = self._harms.with_idle(taken.harm, victim, is_suspended=stays)
        else:
            breaks = rights.breaks_a_guarantee(losses.values(), victim, cost)
            harm = self._harms.with_busy(taken.harm, victim, reason, taking, breaks=breaks)
        more = VictimSet(
            (*taken.victims, victim),
            (*taken.moved, victim) if is_move else taken.moved,
            (*taken.idle, victim) if is_idle else taken.idle,
            harm._replace(minus_share=minus_share),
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
