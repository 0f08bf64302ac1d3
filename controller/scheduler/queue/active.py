"""The classes that are due for some work, in the order of their turns."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from controller.scheduler.events import BudgetsChanged, HistoryRead, UseChanged, UserChanged
from controller.scheduler.queue.by_user import ByUser
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.turns import Bid, Contest, Tally, Turn, tier_under
from controller.scheduler.quota import users
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from gpu_core.runtime.steps import Steps, batches

_QUANTUM_SECONDS = 0.1
_MAX_CORRECTIONS = 256
"""In one call of `first`."""


class _Position(NamedTuple):
    """A class's place within its team, but for its user's use."""

    team: str
    user: str
    delay: tuple[int, bool]
    turn: Turn
    memory: int


class _Line:
    """The classes of one team."""

    def __init__(self, use_of: Callable[[str], int]) -> None:
        self.classes = ByUser[EquivalenceClass](use_of)
        self.memory: dict[EquivalenceClass, int] = {}
        self._by_memory: list[tuple[int, int, EquivalenceClass]] = []
        self._serials = itertools.count()

    def put(self, eq_class: EquivalenceClass, position: _Position) -> None:
        turn, memory = position.turn, position.memory
        front = (position.delay, turn.tier, turn.minus_priority)
        self.classes.put(eq_class, position.user, front, (turn.since, turn.key))
        if self.memory.get(eq_class) != memory:
            self.memory[eq_class] = memory
            heapq.heappush(self._by_memory, (memory, next(self._serials), eq_class))
        if len(self._by_memory) > 2 * len(self.memory):
            self._by_memory = sorted((m, next(self._serials), c) for c, m in self.memory.items())

    def remove(self, eq_class: EquivalenceClass) -> None:
        self.classes.discard(eq_class)
        del self.memory[eq_class]

    def least_cost(self) -> Cost:
        while self.memory.get((least := self._by_memory[0])[2]) != least[0]:
            heapq.heappop(self._by_memory)
        return least[2].least_cost


class ActiveQueue:
    """The classes that are due for some work, in the order of their turns.

    Priority is a tenant's to choose, so time that a namespace spends in vain moves its classes back,
    one level for each quantum, until it has none left here. A namespace that comes later starts ahead
    of those that have had a quantum. Within a level, those for which `goes_last` holds come last.

    A place that has got worse since `add` is corrected when it comes to the top.
    """

    def __init__(self, state: ClusterState, goes_last: Callable[[EquivalenceClass], bool]) -> None:
        self._state = state
        self._goes_last = goes_last
        self._tally = Tally(state)
        self._contest = Contest(self._tally)
        self._positions: dict[EquivalenceClass, _Position] = {}
        self._lines: dict[str, _Line] = {}
        self._outdated: set[str] = set()
        """The teams whose bids have to be made again."""
        self._classes_in: Counter[str] = Counter()
        self._spent: dict[str, float] = {}
        self._level_served = 0
        state.events.subscribe(UseChanged, self._on_use)
        state.events.subscribe(UserChanged, self._on_user)
        state.events.subscribe(HistoryRead, lambda _: self._begin_again())
        state.events.subscribe(BudgetsChanged, lambda _: self._begin_again())

    def _on_use(self, change: UseChanged) -> None:
        if self._lines:
            self._contest.reconsider(self._state.teams.named(change.team))

    def _on_user(self, change: UserChanged) -> None:
        if line := self._lines.get(change.team):
            line.classes.reconsider(change.user)
            self._outdated.add(change.team)

    def _begin_again(self) -> None:
        self._contest, self._outdated = Contest(self._tally), set(self._lines)

    def __bool__(self) -> bool:
        return bool(self._positions)

    def __contains__(self, eq_class: EquivalenceClass) -> bool:
        return eq_class in self._positions

    def _position_of(self, eq_class: EquivalenceClass) -> _Position:
        namespace, head, cost = eq_class.namespace, eq_class.head, eq_class.least_cost
        team = self._state.teams.of(namespace)
        return _Position(
            team.name,
            users.user_of(self._state.teams, namespace, head.labels),
            (int(self._spent[namespace]), self._goes_last(eq_class)),
            Turn.of(head, self._tally.tier(team, cost), 0),
            cost.memory,
        )

    def add(self, eq_class: EquivalenceClass) -> None:
        """Also for a class that is here already, and may now deserve a better place."""
        if eq_class not in self._positions:
            self._classes_in[eq_class.namespace] += 1
            self._spent.setdefault(eq_class.namespace, max(0, self._level_served - 1))
        self._move(eq_class, self._position_of(eq_class))

    def _move(self, eq_class: EquivalenceClass, position: _Position) -> bool:
        """Returns whether that is another place than it had."""
        if (before := self._positions.get(eq_class)) == position:
            return False
        if before and before.team != position.team:
            self._leave(eq_class, before.team)
        if position.team not in self._lines:
            self._lines[position.team] = _Line(self._state.users.of_team(position.team))
        self._lines[position.team].put(eq_class, position)
        self._positions[eq_class] = position
        self._outdated.add(position.team)
        return True

    def _leave(self, eq_class: EquivalenceClass, team: str) -> None:
        self._lines[team].remove(eq_class)
        self._outdated.add(team)
        if not self._lines[team].classes:
            del self._lines[team]

    def discard(self, eq_class: EquivalenceClass) -> None:
        if (position := self._positions.pop(eq_class, None)) is None:
            return
        self._leave(eq_class, position.team)
        namespace = eq_class.namespace
        self._classes_in[namespace] -= 1
        if not self._classes_in[namespace]:
            del self._classes_in[namespace], self._spent[namespace]
        if not self._positions:
            self._level_served = 0
            self._begin_again()

    def promote(self, name: str) -> Steps[None]:
        """For a team that uses less than it did, so that a guarantee may cover more classes."""
        teams, quota = self._state.teams, self._state.quota
        if not self._lines or not (team := teams.named(name)).has_guarantee:
            return
        if quota.of_subtree(team).has_room():
            yield from self._add_again(list(teams.under(team)), tier_under(team))
        if team.children and quota.to_order(team).has_room():
            yield from self._add_again([team], 0)

    def _add_again(self, teams: list[Team], beyond_tier: int) -> Steps[None]:
        lines = filter(None, (self._lines.get(team.name) for team in teams))
        for batch in batches(eq_class for line in lines for eq_class in line.memory):
            for eq_class in batch:
                if (position := self._positions.get(eq_class)) and position.turn.tier > beyond_tier:
                    self.add(eq_class)
            yield

    def _is_corrected(self, eq_class: EquivalenceClass) -> bool:
        return self._move(eq_class, self._position_of(eq_class))

    def _renew_bid(self, name: str) -> None:
        team, line = self._state.teams.named(name), self._lines.get(name)
        if line and self._is_corrected(line.classes.first()):
            return
        if line:
            position = self._positions[top := line.classes.first()]
            bid = Bid(name, position.turn, top.least_cost, line.least_cost(), position.delay)
            self._contest.put(team, bid)
        elif team.name == name:  # or else its budget has gone
            self._contest.put(team, None)

    def first(self) -> EquivalenceClass | None:
        """None if there is none, or if so many places are out of date that it takes another call."""
        for _ in range(_MAX_CORRECTIONS):
            if self._outdated:
                self._renew_bid(self._outdated.pop())
            elif (bid := self._contest.first()) is None:
                return None
            elif not self._is_corrected(top := self._lines[bid.team].classes.first()):
                self._level_served = max(self._level_served, self._positions[top].delay[0])
                return top
        return None

    def charge(self, eq_class: EquivalenceClass, seconds: float) -> None:
        self._spent[eq_class.namespace] += seconds / _QUANTUM_SECONDS
