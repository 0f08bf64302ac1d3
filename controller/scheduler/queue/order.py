"""Who goes next. The cycle, the queue that users see, and scale-up all go by `Turn`.

First come those within their team's guarantee, then the team that has borrowed least for its weight,
and within a team priority and then age.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from controller.scheduler.events import BudgetsChanged, UseDropped
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Rank, Workload
from gpu_core.api.reasons import NodeNews, NoFit
from gpu_core.runtime.steps import Job, Steps, batches

_QUANTUM_SECONDS = 0.1
_SLOW_SECONDS = 0.05


class Turn(NamedTuple):
    """A workload's place in the order. Of two keys, the lower goes first."""

    borrows: bool
    weighted_share: float
    rank: Rank

    @classmethod
    def of(cls, account: Account, cost: Cost, rank: Rank) -> "Turn":
        """For a workload that would add `cost` to its team's account."""
        return cls(not account.is_guaranteed(cost), account.weighted_share(), rank)

    @property
    def within_team(self) -> tuple[bool, Rank]:
        return self.borrows, self.rank

    @property
    def between_teams(self) -> tuple[bool, float, float]:
        """Priority is left out, since it means nothing to another team."""
        return self.borrows, self.weighted_share, self.rank.since


def turn_of(eq_class: EquivalenceClass, state: ClusterState) -> Turn:
    """Its turn as things stand. A class that has no price yet is given the benefit of the doubt."""
    account = state.quota.to_order(state.teams.of(eq_class.namespace))
    return Turn.of(account, eq_class.least_cost, eq_class.head.rank)


def is_slow(job: Job[Any] | None) -> bool:
    """It is said of one job and not of its class, whose next may have only one node to look at."""
    return job is not None and job.seconds > _SLOW_SECONDS


class _Group(NamedTuple):
    """Classes whose order among themselves does not depend on what their team uses."""

    team: str
    borrows: bool


class _Position(NamedTuple):
    """A class's place within its group."""

    level: int
    goes_last: bool
    rank: Rank
    key: str
    group: _Group


_Order = tuple[int, bool, tuple[bool, float, float], str]


class ActiveQueue:
    """The classes that are due for some work, in the order of their turns.

    Priority is a tenant's to choose, so time that a namespace spends in vain moves its classes back,
    one level for each quantum, until it has none left here. A namespace that comes later starts ahead
    of those that have had a quantum. Within a level, those for which `goes_last` holds come last.
    """

    def __init__(self, state: ClusterState, goes_last: Callable[[EquivalenceClass], bool]) -> None:
        self._state = state
        self._goes_last = goes_last
        self._positions: dict[EquivalenceClass, _Position] = {}
        self._heaps: dict[_Group, list[tuple[_Position, int, EquivalenceClass]]] = {}
        self._groups: list[tuple[_Order, _Group]] = []
        """A heap, so that the choice among teams does not cost a look at each."""
        self._orders: dict[_Group, _Order] = {}
        self._unranked: set[_Group] = set()
        """The groups whose place may have got better."""
        self._serials = itertools.count()
        self._classes_in: Counter[str] = Counter()
        self._spent: dict[str, float] = {}
        self._level_served = 0
        state.events.subscribe(UseDropped, lambda dropped: self._rerank(dropped.team))
        state.events.subscribe(BudgetsChanged, lambda _: self._unranked.update(self._heaps))

    def _rerank(self, team: str) -> None:
        self._unranked.update(
            group for borrows in (False, True) if (group := _Group(team, borrows)) in self._heaps
        )

    def __bool__(self) -> bool:
        return bool(self._positions)

    def _position_of(self, eq_class: EquivalenceClass) -> _Position:
        namespace, turn = eq_class.namespace, turn_of(eq_class, self._state)
        group = _Group(self._state.teams.of(namespace).name, turn.borrows)
        level = int(self._spent[namespace])
        return _Position(level, self._goes_last(eq_class), turn.rank, eq_class.head.key, group)

    def add(self, eq_class: EquivalenceClass) -> None:
        """Also for a class that is here already, and may now deserve a better place."""
        if eq_class not in self._positions:
            self._classes_in[eq_class.namespace] += 1
            self._spent.setdefault(eq_class.namespace, max(0, self._level_served - 1))
        if (before := self._positions.get(eq_class)) != (position := self._position_of(eq_class)):
            self._positions[eq_class] = position
            heap = self._heaps.setdefault(position.group, [])
            heapq.heappush(heap, (position, next(self._serials), eq_class))
            self._unranked.update((position.group, (before or position).group))

    def discard(self, eq_class: EquivalenceClass) -> None:
        if (position := self._positions.pop(eq_class, None)) is None:
            return
        self._unranked.add(position.group)
        namespace = eq_class.namespace
        self._classes_in[namespace] -= 1
        if not self._classes_in[namespace]:
            del self._classes_in[namespace], self._spent[namespace]
        if not self._positions:
            self._heaps, self._groups, self._orders, self._level_served = {}, [], {}, 0
            self._unranked.clear()

    def promote(self, team: str) -> None:
        """For a team that uses less than it did, so that more of its classes may be guaranteed."""
        for _, _, eq_class in list(self._heaps.get(_Group(team, borrows=True), ())):
            if eq_class in self._positions:
                self.add(eq_class)

    def _top(self, group: _Group) -> EquivalenceClass | None:
        """A place that has got worse since `add` is corrected when it comes to the top."""
        heap = self._heaps[group]
        while heap:
            position, _, eq_class = heap[0]
            if self._positions.get(eq_class) != position:
                heapq.heappop(heap)
            elif self._position_of(eq_class) != position:
                self.add(eq_class)
            else:
                return eq_class
        del self._heaps[group]
        return None

    def _between_teams(self, eq_class: EquivalenceClass) -> _Order:
        position, turn = self._positions[eq_class], turn_of(eq_class, self._state)
        return position.level, position.goes_last, turn.between_teams, position.key

    def _rank_groups(self) -> None:
        while self._unranked:
            group = self._unranked.pop()
            self._orders.pop(group, None)
            if group in self._heaps and (top := self._top(group)):
                self._orders[group] = order = self._between_teams(top)
                heapq.heappush(self._groups, (order, group))

    def first(self) -> EquivalenceClass | None:
        """As within a group, a place that has got worse is corrected when it comes to the top."""
        while self._positions:
            self._rank_groups()
            order, group = self._groups[0]
            if self._orders.get(group) != order:
                heapq.heappop(self._groups)
                continue
            top = self._top(group)
            if top and not self._unranked and self._between_teams(top) == order:
                self._level_served = max(self._level_served, self._positions[top].level)
                return top
            heapq.heappop(self._groups)
            self._unranked.add(group)
        return None

    def charge(self, eq_class: EquivalenceClass, seconds: float) -> None:
        self._spent[eq_class.namespace] += seconds / _QUANTUM_SECONDS


class Waiter(NamedTuple):
    """A lone pod or a gang that has been told why it waits."""

    eq_class: EquivalenceClass
    first: Workload
    keys: Sequence[str]
    no_fit: NoFit


class QueuePlace(NamedTuple):
    """A waiter's place in the queue. The numbers are 0 for one that waiting alone cannot help."""

    waiter: Waiter
    overall: int = 0
    in_team: int = 0
    is_guaranteed: bool = False


def _waiters(eq_class: EquivalenceClass, node_news: Mapping[str, NodeNews]) -> Iterator[Waiter]:
    if (reported := eq_class.reported) is None or not eq_class.members:
        return
    for first in [eq_class.head] if eq_class.is_gang else eq_class.members.values():
        keys = sorted(eq_class.members) if eq_class.is_gang else [first.key]
        news = node_news.get(first.key)
        yield Waiter(eq_class, first, keys, news.added_to(reported) if news else reported)


def _in_team_order(waiters: list[Waiter], account: Account) -> list[tuple[Turn, int, Waiter]]:
    """Each gets its turn as if those before it had started."""
    left = sorted(waiters, key=lambda w: (w.first.rank, w.first.key))
    found: list[tuple[Turn, int, Waiter]] = []
    for borrows in (False, True):
        later = []
        for waiter in left:
            cost = waiter.eq_class.least_cost
            if (turn := Turn.of(account, cost, waiter.first.rank)).borrows and not borrows:
                later.append(waiter)
            else:
                found.append((turn, len(found) + 1, waiter))
                account = account.plus(cost)
        left = later
    return found


def in_order(
    classes: Iterable[EquivalenceClass], node_news: Mapping[str, NodeNews], state: ClusterState
) -> Steps[list[QueuePlace]]:
    """The queue as users see it: in the order in which they would get room if all of them fitted."""
    by_team: dict[Team, list[Waiter]] = {}
    hopeless = []
    for eq_class in classes:
        for batch in batches(_waiters(eq_class, node_news), 512):
            for waiter in batch:
                if waiter.no_fit.waiting_can_help is False:
                    hopeless.append(QueuePlace(waiter))
                else:
                    by_team.setdefault(state.teams.of(eq_class.namespace), []).append(waiter)
            if len(batch) > 1:
                yield
    teams = []
    for team, waiters in by_team.items():
        teams.append(_in_team_order(waiters, state.quota.to_order(team)))
        yield
    # As in the cycle, the key decides between pods of the same second.
    merged = enumerate(heapq.merge(*teams, key=lambda e: (e[0].between_teams, e[2].first.key)), 1)
    places = [
        QueuePlace(waiter, n, in_team, not turn.borrows) for n, (turn, in_team, waiter) in merged
    ]
    return places + hopeless
