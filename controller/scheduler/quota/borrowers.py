"""Which teams borrow, at which levels of their trees, and of which types."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.teams import Team


class _Borrowing(NamedTuple):
    """Of one level."""

    used: Cost
    guarantee: Guarantee
    weighted_share: float
    types: Collection[str]


class Borrower(NamedTuple):
    """A team whose pods are beyond its own guarantee. It has one entry for each of its levels."""

    team: Team
    minus_shares: tuple[float, ...]
    """Minus the weighted shares, so that the lowest is the first to give way."""
    types: tuple[Collection[str], ...]
    """The borrowed ones. They are left empty where nothing is guaranteed by type."""

    def borrows(self, level: int, types: set[str]) -> bool:
        """From this level down, and of one of these types if any are given."""
        if types and any(types.isdisjoint(borrowed) for borrowed in self.types[level:]):
            return False
        return all(self.minus_shares[level:])


class Borrowers:
    """Finds them. It remembers each level's figures for as long as that is unchanged."""

    def __init__(self) -> None:
        self._known: dict[Team, _Borrowing] = {}

    def among(
        self,
        teams: Iterable[Team],
        used: Mapping[str, Cost],
        guarantee_of: Callable[[Team], Guarantee],
    ) -> list[Borrower]:
        """`used` is by the names of the teams' levels."""
        known, self._known, found = self._known, {}, []

        def of(level: Team) -> _Borrowing:
            if (entry := self._known.get(level)) is None:
                cost, guarantee, entry = used[level.name], guarantee_of(level), known.get(level)
                if not (entry and entry.used is cost and entry.guarantee is guarantee):
                    types = guarantee.borrowed_types(cost) if guarantee.spare else ()
                    share = guarantee.borrowed(cost) / level.weight
                    entry = _Borrowing(cost, guarantee, share, types)
                self._known[level] = entry
            return entry

        for team in teams:
            if team.levels[-1].name in used and of(team.levels[-1]).weighted_share:
                levels = [of(level) for level in team.levels]
                minus_shares = tuple([-level.weighted_share for level in levels])
                found.append(Borrower(team, minus_shares, tuple([level.types for level in levels])))
        return found
