"""The order in which lines get the controller's time, and so room.

First come those within their team's guarantee, then the team that has borrowed least for its weight,
and within a team priority and then age. But priority is a tenant's to choose, so time that a
namespace spends in vain moves its lines back, one level for each quantum, until it has none left
to work on. A namespace that comes later starts ahead of those that have had a quantum.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota.teams import Teams
from controller.scheduler.workload import Rank
from gpu_core.runtime.steps import Job

_QUANTUM_SECONDS = 0.1
_SLOW_SECONDS = 0.05


def is_slow(job: Job[Any] | None) -> bool:
    """It is said of one job and not of its line, whose next try may have only one node to look at."""
    return job is not None and job.seconds > _SLOW_SECONDS


def is_guaranteed(eq_class: EquivalenceClass, teams: Teams) -> bool:
    """A line that has no price yet is given the benefit of the doubt."""
    team = teams.of(eq_class.scheduling_key.namespace)
    cost = eq_class.price.least.memory if eq_class.price else 0
    return team.covers(teams.used(team).memory + cost)


class _Group(NamedTuple):
    """Lines whose order among themselves does not depend on what their team uses."""

    team: str
    borrows: bool


class _Place(NamedTuple):
    level: int
    goes_last: bool
    rank: Rank
    key: str
    group: _Group


class ActiveQueue:
    """A set of lines, in order. Within a level, those for which `goes_last` is true come last."""

    def __init__(self, teams: Teams, goes_last: Callable[[EquivalenceClass], bool]) -> None:
        self._teams = teams
        self._goes_last = goes_last
        self._places: dict[EquivalenceClass, _Place] = {}
        self._heaps: dict[_Group, list[tuple[_Place, int, EquivalenceClass]]] = {}
        self._serials = itertools.count()
        self._lines_in: Counter[str] = Counter()
        self._spent: dict[str, float] = {}
        self._level_served = 0

    def __bool__(self) -> bool:
        return bool(self._places)

    def _place_of(self, eq_class: EquivalenceClass) -> _Place:
        namespace, head = eq_class.scheduling_key.namespace, eq_class.head
        group = _Group(self._teams.of(namespace).name, not is_guaranteed(eq_class, self._teams))
        return _Place(
            int(self._spent[namespace]), self._goes_last(eq_class), head.rank, head.key, group
        )

    def add(self, eq_class: EquivalenceClass) -> None:
        """Also for a line that is here already, and may now deserve a better place."""
        namespace = eq_class.scheduling_key.namespace
        if eq_class not in self._places:
            self._lines_in[namespace] += 1
            self._spent.setdefault(namespace, max(0, self._level_served - 1))
        if self._places.get(eq_class) != (place := self._place_of(eq_class)):
            self._places[eq_class] = place
            heap = self._heaps.setdefault(place.group, [])
            heapq.heappush(heap, (place, next(self._serials), eq_class))

    def discard(self, eq_class: EquivalenceClass) -> None:
        if self._places.pop(eq_class, None) is None:
            return
        namespace = eq_class.scheduling_key.namespace
        self._lines_in[namespace] -= 1
        if not self._lines_in[namespace]:
            del self._lines_in[namespace], self._spent[namespace]
        if not self._places:
            self._heaps, self._level_served = {}, 0

    def promote(self, team: str) -> None:
        """For a team that uses less than it did, so that more of its lines may be guaranteed."""
        for _, _, eq_class in list(self._heaps.get(_Group(team, borrows=True), ())):
            if eq_class in self._places:
                self.add(eq_class)

    def _top(self, group: _Group) -> EquivalenceClass | None:
        """A place that has got worse since `add` is corrected when it comes to the top."""
        heap = self._heaps[group]
        while heap:
            place, _, eq_class = heap[0]
            if self._places.get(eq_class) != place:
                heapq.heappop(heap)
            elif self._place_of(eq_class) != place:
                self.add(eq_class)
            else:
                return eq_class
        del self._heaps[group]
        return None

    def _between_teams(self, eq_class: EquivalenceClass) -> tuple[object, ...]:
        """Priority is left out, since it means nothing to another team."""
        place = self._places[eq_class]
        team = self._teams.named(place.group.team)
        part = team.weighted_share(self._teams.used(team).memory)
        return place.level, place.goes_last, place.group.borrows, part, place.rank[1:], place.key

    def first(self) -> EquivalenceClass | None:
        # Guaranteed groups come first, as a line that drops out of one joins the other.
        tops = [self._top(group) for group in list(self._heaps) if not group.borrows]
        tops += [self._top(group) for group in list(self._heaps) if group.borrows]
        eq_class = min(filter(None, tops), key=self._between_teams, default=None)
        if eq_class:
            self._level_served = max(self._level_served, self._places[eq_class].level)
        return eq_class or (self.first() if self._places else None)

    def charge(self, eq_class: EquivalenceClass, seconds: float) -> None:
        self._spent[eq_class.scheduling_key.namespace] += seconds / _QUANTUM_SECONDS
