"""The order of the waiting workloads as a list, for users and for those who plan ahead."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from controller.scheduler.queue.by_user import ByUser
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.turns import BORROWS, Bid, Contest, Tally, Turn
from controller.scheduler.quota import users
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Workload
from gpu_core.api.reasons import NodeNews, NoFit
from gpu_core.runtime.steps import Job, Steps, batches

_SLOW_SECONDS = 0.05
_BATCH = 128
# Far back in the list a team takes several places at a time, which puts a place out by a quarter.
_EXACT_PLACES = 256
_EXACT_PLACES_PER_TEAM = 4


def is_slow(job: Job[Any] | None) -> bool:
    """It is said of one job and not of its class, whose next may have only one node to look at."""
    return job is not None and job.seconds > _SLOW_SECONDS


def turn_of(eq_class: EquivalenceClass, state: ClusterState) -> Turn:
    """Its turn as things stand. A class that has no price yet is given the benefit of the doubt."""
    team, head = state.teams.of(eq_class.namespace), eq_class.head
    use = state.users.use_of(team.name, users.user_of(state.teams, eq_class.namespace, head.labels))
    return Turn.of(head, Tally(state).tier(team, eq_class.least_cost), use)


class Next(NamedTuple):
    """A lone pod, or a gang's first member, in the order."""

    eq_class: EquivalenceClass
    workload: Workload
    tier: int
    user: str
    cost: Cost

    @property
    def is_guaranteed(self) -> bool:
        return self.tier != BORROWS


class _Line:
    """What one team has waiting. A class's head can stand for the rest until the team gets a place."""

    def __init__(self, team: Team, state: ClusterState, tally: Tally) -> None:
        self.team = team
        self._state = state
        self._tally = tally
        self._taken: dict[str, int] = {}
        self._order = ByUser[str](self._use_of)
        self._waiting: dict[str, Next] = {}
        self._unopened: list[EquivalenceClass] = []
        self._last: Next | None = None
        self._least: Cost | None = None

    def _use_of(self, user: str) -> int:
        return self._state.users.use_of(self.team.name, user) + self._taken.get(user, 0)

    def _put(self, found: Next) -> None:
        key, rank = found.workload.key, found.workload.rank
        self._waiting[key] = found
        self._order.put(key, found.user, (found.tier, rank.minus_priority), (rank.since, key))

    def add(
        self, eq_class: EquivalenceClass, workload: Workload, *, has_more: bool = False
    ) -> None:
        if (like := self._last) is None or like.eq_class is not eq_class:
            cost = eq_class.least_cost
            like = self._last = Next(
                eq_class, workload, self._tally.tier(self.team, cost), "", cost
            )
            if self._least is None or cost.memory < self._least.memory:
                self._least = cost
        user = users.user_of(self._state.teams, eq_class.namespace, workload.labels)
        self._put(Next(eq_class, workload, like.tier, user, like.cost))
        if has_more:
            self._unopened.append(eq_class)

    def open(self, count: float) -> Steps[None]:
        """Adds those behind the heads that could be among the first `count`."""
        while self._unopened:
            eq_class = self._unopened.pop()
            for batch in batches(eq_class.line.leading(int(count)), _BATCH):
                for member in filter(None, map(eq_class.members.get, batch)):
                    self.add(eq_class, member)
                yield

    def first(self) -> Next | None:
        return self._waiting[self._order.first()] if self._order else None

    def correct(self) -> Steps[bool]:
        """Moves back those in front whose guarantee others have used up. Returns whether any were."""
        has_moved = False
        while (first := self.first()) and first.is_guaranteed:
            if (tier := self._tally.tier(self.team, first.cost)) <= first.tier:
                break
            self._put(first._replace(tier=tier))
            has_moved = True
            yield
        return has_moved

    def bid(self) -> Bid | None:
        if (first := self.first()) is None:
            return None
        turn = Turn.of(first.workload, first.tier, 0)
        return Bid(self.team.name, turn, first.cost, self._least or FREE)

    def take(self, most: int) -> list[Next]:
        """Counts the first as having started, and up to `most` in all if they borrow."""
        taken, cost, past = list[Next](), FREE, 0.0
        while len(taken) < most and (first := self.first()):
            taken.append(first)
            self._taken[first.user] = self._taken.get(first.user, 0) + first.cost.memory
            self._order.discard(first.workload.key)
            cost, past = cost + first.cost, past + self._tally.past_of(first.workload, first.cost)
            if first.is_guaranteed:
                break
        self._tally.count(self.team, cost, past)
        return taken


class _Lines:
    """All the teams' lines."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._tally = Tally(state)
        self._lines: dict[str, _Line] = {}

    def of(self, eq_class: EquivalenceClass) -> _Line:
        if (team := self._state.teams.of(eq_class.namespace)).name not in self._lines:
            self._lines[team.name] = _Line(team, self._state, self._tally)
        return self._lines[team.name]

    def merged(self, count: float) -> Steps[list[Next]]:
        contest, places = Contest(self._tally), list[Next]()
        # All at one moment, as the budgets may have changed since the first line was begun.
        teams = {team.name: team for team in self._state.teams.all()}
        for name in self._lines.keys() & teams.keys():
            contest.put(teams[name], self._lines[name].bid())
        exact = _EXACT_PLACES + _EXACT_PLACES_PER_TEAM * len(self._lines)
        while len(places) < count and (bid := contest.first()):
            line, left = self._lines[bid.team], count - len(places)
            yield from line.open(left)
            if not (yield from line.correct()):
                places += line.take(int(min(1 + len(places) // exact, left)))
                yield from line.correct()
            contest.put(teams[bid.team], line.bid())
            yield
        return places


def first_in_order(
    classes: Iterable[EquivalenceClass],
    state: ClusterState,
    count: int,
    *,
    heads_only: bool = False,
) -> Steps[list[Next]]:
    """The first workloads of these classes, in the order in which they would get room if all fitted.

    Each gets its turn as if those before it had started, and were to run until their time limits.
    It looks once at each class, and at a class's other pods only as far as they may be needed.
    """
    lines = _Lines(state)
    for batch in batches(classes, _BATCH):
        for eq_class in (found for found in batch if found.members):
            has_more = len(eq_class.members) > 1 and not (eq_class.is_gang or heads_only)
            lines.of(eq_class).add(eq_class, eq_class.head, has_more=has_more)
        yield
    return (yield from lines.merged(count))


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
    for first in [eq_class.head] if eq_class.is_gang else list(eq_class.members.values()):
        keys = sorted(eq_class.members) if eq_class.is_gang else [first.key]
        news = node_news.get(first.key)
        yield Waiter(eq_class, first, keys, news.added_to(reported) if news else reported)


def in_order(
    classes: Iterable[EquivalenceClass], node_news: Mapping[str, NodeNews], state: ClusterState
) -> Steps[list[QueuePlace]]:
    """The queue as users see it, in the order of `first_in_order`."""
    lines, hopeful, hopeless = _Lines(state), dict[str, Waiter](), list[QueuePlace]()
    each = (waiter for eq_class in classes for waiter in _waiters(eq_class, node_news))
    for number, waiter in enumerate(each, 1):
        if waiter.no_fit.waiting_can_help is False:
            hopeless.append(QueuePlace(waiter))
        else:
            hopeful[waiter.first.key] = waiter
            lines.of(waiter.eq_class).add(waiter.eq_class, waiter.first)
        if number % _BATCH == 0:
            yield
    places, in_team = list[QueuePlace](), Counter[str]()
    for batch in batches((yield from lines.merged(math.inf)), _BATCH):
        for found in batch:
            in_team[team := state.teams.of(found.eq_class.namespace).name] += 1
            waiter = hopeful[found.workload.key]
            places.append(QueuePlace(waiter, len(places) + 1, in_team[team], found.is_guaranteed))
        yield
    return places + hopeless
