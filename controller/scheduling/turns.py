"""The order in which lines get the controller's time.

Normally that is by priority and then age. But priority is a tenant's to choose, so time that a
namespace spends in vain moves its lines back, one level for each quantum, until it has none left
to work on. A namespace that comes later starts ahead of those that have had a quantum.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from controller.scheduling.line import Line
from controller.scheduling.workload import Rank
from dra_driver.steps import Job

_QUANTUM_SECONDS = 0.1
_SLOW_SECONDS = 0.05


def is_slow(job: Job[Any] | None) -> bool:
    """It is said of one job and not of its line, whose next try may have only one node to look at."""
    return job is not None and job.seconds > _SLOW_SECONDS


class _Place(NamedTuple):
    level: int
    goes_last: bool
    rank: Rank
    key: str


class Turns:
    """A set of lines, in order. Within a level, those for which `goes_last` is true come last."""

    def __init__(self, goes_last: Callable[[Line], bool]) -> None:
        self._goes_last = goes_last
        self._places: dict[Line, _Place] = {}
        self._heap: list[tuple[_Place, int, Line]] = []
        self._serials = itertools.count()
        self._lines_in: Counter[str] = Counter()
        self._spent: dict[str, float] = {}
        self._level_served = 0

    def __bool__(self) -> bool:
        return bool(self._places)

    def _place_of(self, line: Line) -> _Place:
        level, head = int(self._spent[line.ask.namespace]), line.head
        return _Place(level, self._goes_last(line), head.rank, head.key)

    def add(self, line: Line) -> None:
        """Also for a line that is here already, and may now deserve a better place."""
        namespace = line.ask.namespace
        if line not in self._places:
            self._lines_in[namespace] += 1
            self._spent.setdefault(namespace, max(0, self._level_served - 1))
        if self._places.get(line) != (place := self._place_of(line)):
            self._places[line] = place
            heapq.heappush(self._heap, (place, next(self._serials), line))

    def discard(self, line: Line) -> None:
        if self._places.pop(line, None) is None:
            return
        namespace = line.ask.namespace
        self._lines_in[namespace] -= 1
        if not self._lines_in[namespace]:
            del self._lines_in[namespace], self._spent[namespace]
        if not self._places:
            self._heap, self._level_served = [], 0

    def first(self) -> Line | None:
        """A place that has got worse since `add` is corrected when it comes to the top."""
        while self._heap:
            place, _, line = self._heap[0]
            if self._places.get(line) != place:
                heapq.heappop(self._heap)
            elif self._place_of(line) != place:
                self.add(line)
            else:
                self._level_served = max(self._level_served, place.level)
                return line
        return None

    def charge(self, line: Line, seconds: float) -> None:
        self._spent[line.ask.namespace] += seconds / _QUANTUM_SECONDS
