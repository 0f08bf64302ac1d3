"""What a preemptor may take from other teams, by its guarantees and by its weights.

Two teams are compared below the ancestors that they share. The preemptor reclaims if any of its
levels there has room for it, and a victim is borrowed only if it is so at each of its own.
"""

from collections.abc import Collection, Iterable, Sequence

from controller.scheduler.preemption.losses import Losses
from controller.scheduler.preemption.preemptor import Obstacles, Preemptor
from controller.scheduler.preemption.prospects import Prospects
from controller.scheduler.preemption.victims import Loss, Victim, VictimSet
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.borrowers import Borrower, Borrowers
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.rations import Rations
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState


class Rights:
    """One preemptor's, at one moment."""

    def __init__(
        self,
        state: ClusterState,
        prospects: Prospects,
        preemptor: Preemptor,
        now: float,
        obstacles: Obstacles,
    ) -> None:
        self._state = state
        self._forecast, self._settled = prospects.forecast, prospects.settled
        self._now = now
        self._obstacles = obstacles
        self._team = team = state.teams.of(preemptor.namespace)
        own = state.reservations.get(preemptor.key)
        self.account = state.quota.to_plan(team, self._forecast.used, own, prospects.standing)
        self.least = preemptor.price.with_closed
        self.depth = self.account.guaranteed_levels(self.least)
        """How many of its levels there are down to the last that has room for its least cost."""
        self._last_asked = self.least, FREE, self.depth
        later = [] if own and not own.is_promised else self._later_holds(preemptor)
        self.passes_holds = bool(later)
        if later:
            held = state.quota.by_level((found.namespace, found.cost) for found in later)
            self.account = self.account.unreserved(held)
        self._levels = self.account.levels
        self.is_by_type = bool(state.quota.entitlements.gpus)
        self._rations = self._find_rations() if self.depth and self.is_by_type else {}
        self._losses = Losses(self._forecast, self._settled)

    def _later_holds(self, preemptor: Preemptor) -> list[Reservation]:
        """Those under its own guarantee that took part of a limit once its deadline was running.

        Its own team's lower priorities are left out, as it takes theirs as victims.
        """
        state, found = self._state, list[Reservation]()
        since = state.deadlines.since(self._team.name)
        if since is None or not self.depth or not self._team.has_limit:
            return found
        for held in state.reservations.starving.values():
            team = state.teams.of(held.namespace)
            is_victim = team is self._team and held.priority < preemptor.priority
            is_later = held.made_at > max(since, preemptor.waiting_since)
            if is_later and not is_victim and self.shared_levels(team) >= self.depth:
                found.append(held)
        return found

    def _find_rations(self) -> dict[str, Rations]:
        """Of the types that the preemptor is guaranteed, and could use."""
        state, entitlements = self._state, self._state.quota.entitlements
        if not entitlements.memory:
            return {}
        possible, root = self.least.types, self._team.path[0]
        found = {
            name: Rations(
                state.teams,
                entitlements,
                name,
                lambda level: self._settled.used_by(level) + state.quota.promised(level),
                lambda level: self._forecast.used_by(level) + state.quota.promised(level),
                state.quota.lending.kept_for_good(name),
            )
            for name in root.guaranteed_gpus
            if name in possible or not possible
        }
        return {name: rations for name, rations in found.items() if rations}

    def depth_for(self, cost: Cost, given_up: Cost = FREE) -> int:
        """As `depth`, for this cost, and without some of its own team's use."""
        # A search asks this for each of its candidates in turn, with the same cost.
        last_cost, last_given_up, depth = self._last_asked
        if cost is not last_cost or given_up is not last_given_up:
            depth = self.account.minus(given_up).guaranteed_levels(cost)
            self._last_asked = cost, given_up, depth
        return depth

    def shared_levels(self, other: Team) -> int:
        return self._team.shared_levels(other)

    def reclaims(self, shared_levels: int, taken: VictimSet, cost: Cost) -> bool:
        """Whether it is within a guarantee that a team with so many levels in common has no part in."""
        return self.depth_for(cost, taken.own_standing) > shared_levels

    def guarantee_of(self, level: Team, shared_levels: int, cost: Cost) -> Guarantee:
        """Another team's, as it holds against the preemptor. Memory gives way to a type."""
        guarantee = self._state.quota.entitlements.of(level)
        for name, rations in self._rations.items():
            if any(
                own.guarantee.has_room_of(name, own.standing, cost)
                for own in self._levels[shared_levels:]
            ):
                guarantee = rations.applied_to(level, guarantee)
        return guarantee

    def _lacks_memory(self, shared_levels: int, cost: Cost) -> bool:
        """Whether a limit that so many levels have is in its way, which any type may have used up."""
        return shared_levels > 0 and not self._levels[shared_levels - 1].affords(Cost(cost.memory))

    def eases_limit(self, victim: Victim, taken: VictimSet, cost: Cost) -> bool:
        """Whether a relative's victim would free some of a limit that is still in the way."""
        shared = self.shared_levels(self._state.teams.of(victim.namespace))
        gpus = {name: parts for name, parts in cost.gpus.items() if name in victim.cost.gpus}
        return not self.without(taken).levels[shared - 1].affords(Cost(cost.memory, gpus))

    def without(self, taken: VictimSet) -> Account:
        """Its account once these victims have gone."""
        return self.account.minus(taken.own).changed(taken.of_relatives)

    def types_wanted(self, held: Cost, shared_levels: int, cost: Cost) -> Collection[str]:
        """Those of a victim's types that it would be taken for."""
        if not self.is_by_type:
            return ()
        if self._lacks_memory(shared_levels, cost):
            return held.types
        return held.types & cost.types or held.types

    def borrowers(self, *, frees_own: bool) -> dict[Team, tuple[float, ...]]:
        """The teams that may have to give some back, each with minus its levels' weighted shares.

        With `frees_own` it may preempt its own pods as well, which would lower its shares.
        """
        found, wanted = {}, self.least.types if self.is_by_type else set()
        own_shares = [level.weighted_share(self.least) for level in self._levels]
        types = [
            set() if self._lacks_memory(count, self.least) else wanted
            for count in range(len(self._levels))
        ]
        for borrower in self._all_borrowers():
            team = borrower.team
            # Namespaces with no budget have made no bargain, and give way only to a guarantee.
            if team.problem or (team is NO_BUDGET and not self.depth):
                continue
            if (shared := self._team.shared_levels(team)) == len(self._levels):
                continue
            is_ahead = -borrower.minus_shares[shared] > own_shares[shared]
            if (is_ahead or frees_own or self.depth > shared) and borrower.borrows(
                shared, types[shared]
            ):
                found[team] = borrower.minus_shares
        return found

    def _all_borrowers(self) -> Sequence[Borrower]:
        if not self._rations:
            return self._forecast.borrowers
        return Borrowers().among(
            self._state.teams.all(),
            self._forecast.used,
            lambda level: self.guarantee_of(level, 0, self.least),
        )

    def account_of(self, other: Team) -> Account:
        return self._state.quota.to_plan(other, self._forecast.used)

    def most_from(self, other: Team) -> int:
        """Roughly the most GPU memory that it could take from another team."""
        level = other.levels[-1]
        return self.guarantee_of(level, 0, self.least).borrowed(self._forecast.used_by(level))

    def is_guaranteed_to_owner(self, reservation: Reservation) -> bool:
        """Whether another team's reservation is within a guarantee that holds against the preemptor."""
        account = self.account_of(team := self._state.teams.of(reservation.namespace))
        shared, types = self.shared_levels(team), reservation.cost.types
        return any(
            self.guarantee_of(level.team, shared, self.least).covers(
                level.standing if reservation.is_promised else level.committed, types
            )
            for level in account.levels[shared:]
        )

    def beats(self, reservation: Reservation) -> bool:
        """For another team's."""
        if self.depth <= self.shared_levels(self._state.teams.of(reservation.namespace)):
            return False
        if not self.is_guaranteed_to_owner(reservation):
            return True
        # Whoever waits for them, idle GPUs cannot be kept from a guarantee for an unknown time.
        return not reservation.is_promised and reservation.idles_gpus(self._state.snapshot)

    def losses_with(self, taken: VictimSet, victim: Victim, team: Team) -> dict[str, Loss]:
        """Those of the victim's levels that the preemptor does not share."""
        shared = self.shared_levels(team)
        return {
            level.name: self._losses.plus(level, shared, taken.losses.get(level.name), victim)
            for level in team.levels[shared:]
        }

    def breaks_a_guarantee(self, losses: Iterable[Loss], victim: Victim, cost: Cost) -> bool:
        """A relative that runs on a guarantee which the two share would reclaim in its turn."""
        for level, shared, left, running, _ in losses:
            if running and shared and self._levels[shared - 1].is_guaranteed(cost):
                return True
            guarantee = self._state.quota.entitlements.of(level)
            if running and guarantee.falls_short(left, victim.cost.gpus):
                return True
        return False

    def is_fair(self, loss: Loss, taken: VictimSet, cost: Cost, *, refills: bool) -> bool:
        """With `refills`, guaranteed pods may be reclaimed too, since they get other room."""
        if not self.reclaims(shared := loss.shared_levels, taken, cost):
            return self._may_rebalance(loss, taken, cost)
        is_all_lent = self._losses.is_all_lent(
            loss,
            self.guarantee_of(loss.level, shared, cost),
            lambda victim: self.types_wanted(victim.cost, shared, cost),
        )
        if not is_all_lent:
            self._obstacles.note_guarantee()
        return is_all_lent or refills

    def _may_rebalance(self, loss: Loss, taken: VictimSet, cost: Cost) -> bool:
        level, guarantee = loss.level, self._state.quota.entitlements.of(loss.level)
        if level is NO_BUDGET or loss.terminating:
            return False
        if len(level.path) == loss.shared_levels + 1:
            # The preemptor's own victims may find room again. Counting them as gone must not undo
            # an earlier eviction, which could then be made a second time.
            has_winners = any(pod.won_by for victim in loss.running for pod in victim.pods)
            given_up = FREE if has_winners else taken.own_standing
            own_share = self._levels[loss.shared_levels].weighted_share(cost - given_up)
            if own_share > guarantee.borrowed(loss.left) / level.weight:
                return False
        last_started = max(victim.since for victim in loss.running)
        settled_at = last_started + self._state.tuning.rebalance_after_seconds
        if settled_at > self._now:
            self._obstacles.note_too_new(settled_at)
            return False
        types = {name for victim in loss.running for name in victim.cost.gpus}
        return not guarantee.falls_short(loss.left, types)
