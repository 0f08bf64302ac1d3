"""The rules of who goes next. The cycle, the queue that users see, and scale-up all go by them.

`Turn` orders the workloads of one team. Each team puts its first forward, and `Contest` chooses among
the teams, level by level.
"""

import bisect
import math
from typing import NamedTuple

from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Workload

BORROWS = 100
"""The tier of a workload that no guarantee covers."""
_UNLIMITED_SECONDS = 3600
"""How long a workload with no time limit counts as running."""


def tier_under(level: Team) -> int:
    """Of a workload for which this level's guarantee is the nearest that has room."""
    return BORROWS - len(level.path) if level.children else 0


class Turn(NamedTuple):
    """A workload's place within its team. The lower goes first."""

    tier: int
    """0 within its team's guarantee. The further up the guarantee that covers it, the higher."""
    minus_priority: int
    users_use: int
    since: float
    key: str

    @classmethod
    def of(cls, workload: Workload, tier: int, users_use: int) -> "Turn":
        rank = workload.rank
        return cls(tier, rank.minus_priority, users_use, rank.since, workload.key)

    @property
    def borrows(self) -> bool:
        return self.tier == BORROWS


class Bid(NamedTuple):
    """The workload that a team puts forward. Its priority and its user mean nothing to other teams."""

    team: str
    turn: Turn
    cost: Cost
    least: Cost
    """Of the smallest workload that the team has waiting."""
    delay: tuple[int, ...] = ()
    """It counts before all else. The cycle puts off those that waste its time."""


class _Share(NamedTuple):
    """What one level borrows, over its weight."""

    past: float = 0
    present: float = 0
    beside: float = 0
    """The part of the present that could go on beside its bid."""
    after: float = math.inf
    """With the smallest workload that it has waiting."""


_NO_SHARE = _Share()


class Tally:
    """How the teams stand, and on top of that the workloads that are counted as having started."""

    def __init__(self, state: ClusterState, *, adds_nodes: bool = False) -> None:
        self._state = state
        self._adds_nodes = adds_nodes
        self._accounts: dict[str, Account] = {}
        self._past: dict[str, float] = {}

    def _account(self, level: Team) -> Account:
        return self._accounts.get(level.name) or self._state.quota.of_subtree(level)

    def start_from(self, account: Account) -> None:
        """Takes these figures in place of what is used, for the levels that have none yet."""
        for own in account.levels:
            self._accounts.setdefault(own.team.name, own._replace(above=None))

    def count(self, team: Team, cost: Cost, past: float = 0) -> None:
        """`past` is what it adds to the history of the levels at which it borrows."""
        for level in team.levels:
            before = self._account(level)
            after = self._accounts[level.name] = before._replace(above=None).plus(cost)
            if past and after.borrowed():
                self._past[level.name] = self._past.get(level.name, 0) + past

    def past_of(self, workload: Workload, cost: Cost) -> float:
        """What a workload will have added to its team's history when it ends."""
        seconds = workload.asks.time_limit or _UNLIMITED_SECONDS
        return self._state.history.added_by(cost.against(0), seconds)

    def tier(self, team: Team, cost: Cost) -> int:
        if team.has_guarantee:
            for level in reversed(team.levels):
                if (account := self._account(level)).has_room(cost):
                    return tier_under(level)
                # A department's guarantee is of no use past the limit of a team in it.
                if level.above and level.refusal(account.committed, cost):
                    break
        return BORROWS

    def _capacity(self) -> int:
        gpus = self._state.quota.entitlements.capacity
        return sum(size * count for (_, size), count in gpus.items())

    def share(self, level: Team, bid: Bid) -> _Share:
        """Where a guarantee covers the bid, what has been borrowed is not held against it."""
        if bid.turn.tier <= tier_under(level):
            return _NO_SHARE
        account, weight = self._account(level), level.weight
        beside = present = account.borrowed()
        if present and not self._adds_nodes:
            beside = min(present, max(0, self._capacity() - bid.cost.memory))
        after = max(present + 1, account.borrowed(bid.least) if bid.least is not FREE else 0)
        past = self._state.history.of(level) + self._past.get(level.name, 0)
        return _Share(past / weight, present / weight, beside / weight, after / weight)


class _Row(NamedTuple):
    """A level among its siblings."""

    precedence: tuple[int, ...]
    past: float
    present: float
    since: float
    key: str
    name: str
    beside: float
    after: float
    bid: Bid


class _Siblings:
    """The levels that have one parent, and a bid each."""

    def __init__(self) -> None:
        self._rows: dict[str, _Row] = {}
        self._by_past: list[_Row] = []
        self._by_after: list[tuple[tuple[int, ...], float, str]] = []

    def drop(self, name: str) -> None:
        if row := self._rows.pop(name, None):
            del self._by_past[bisect.bisect_left(self._by_past, row[:6])]
            del self._by_after[
                bisect.bisect_left(self._by_after, (row.precedence, row.after, name))
            ]

    def add(self, name: str, bid: Bid, share: _Share) -> None:
        turn = bid.turn
        precedence = (*bid.delay, turn.tier)
        row = self._rows[name] = _Row(
            precedence, share.past, share.present, turn.since, turn.key, name, *share[2:], bid
        )
        bisect.insort(self._by_past, row)
        bisect.insort(self._by_after, (precedence, share.after, name))

    def first(self) -> Bid | None:
        """That of the level which has borrowed least over time, unless it has too much just now.

        It has, if a sibling would have no more even with one more workload. That sibling could take
        the room straight back by an eviction, which history must not cause.
        """
        if not self._rows:
            return None
        _, too_much, neediest = self._by_after[0]
        bid = next(row.bid for row in self._by_past if row.beside < too_much)
        least = self._rows[neediest].bid.least
        return bid._replace(least=least) if least.memory < bid.least.memory else bid


class Contest:
    """Chooses among the teams' bids. Two teams compare at the level where their paths part.

    A change costs work only along its team's path. It is for one set of budgets.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._bids: dict[str, Bid] = {}
        """By the name of each team's last level."""
        self._top = _Siblings()
        self._under: dict[str, _Siblings] = {}
        self._stale: dict[str, Team] = {}

    def put(self, team: Team, bid: Bid | None) -> None:
        """None is for a team that has nothing waiting."""
        if bid:
            self._bids[team.levels[-1].name] = bid
        else:
            self._bids.pop(team.levels[-1].name, None)
        self.reconsider(team)

    def reconsider(self, team: Team) -> None:
        """For a team whose figures have changed."""
        for level in team.levels:
            self._stale[level.name] = level

    def first(self) -> Bid | None:
        if len(self._bids) < 2:
            return next(iter(self._bids.values()), None)
        for level in sorted(self._stale.values(), key=lambda level: -len(level.path)):
            siblings = self._siblings_of(level)
            siblings.drop(name := level.name)
            if bid := self._under[name].first() if name in self._under else self._bids.get(name):
                siblings.add(name, bid, self._tally.share(level, bid))
        self._stale.clear()
        return self._top.first()

    def _siblings_of(self, level: Team) -> _Siblings:
        if level.above is None:
            return self._top
        if level.above.name not in self._under:
            self._under[level.above.name] = _Siblings()
        return self._under[level.above.name]
