"""The order in which lines get the controller's time, and so room.

First come those within their team's guarantee, then the team that has borrowed least for its weight,
and within a team priority and then age. But priority is a tenant's to choose, so time that a
namespace spends in vain moves its lines back, one level for each quantum, until it has none left
to work on. A namespace that comes later starts ahead of those that have had a quantum.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.quota.teams import Team, Teams
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Rank, Workload
from gpu_core.api.reasons import NodeNews, NoFit, Reason
from gpu_core.runtime.steps import Job, Steps, batches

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


@dataclass(slots=True)
class Waiter:
    """A lone pod or a gang."""

    eq_class: EquivalenceClass
    first: Workload
    keys: Sequence[str]
    no_fit: NoFit
    news: NodeNews | None
    team: Team
    memory: int
    """The least that it would be charged, or 0 if that is not worked out."""
    reservation: Reservation | None
    is_guaranteed: bool = False
    weighted_share: float = 0
    place: int = 0
    """0 for one that waiting alone cannot help."""
    place_in_team: int = 0

    @property
    def reason(self) -> Reason:
        return self.no_fit.reason


def _waiters(
    eq_class: EquivalenceClass, queue: PendingQueue, state: ClusterState
) -> Iterator[Waiter]:
    if eq_class.told is None or not eq_class.members:
        return
    team, memory = (
        state.teams.of(eq_class.scheduling_key.namespace),
        eq_class.price.least.memory if eq_class.price else 0,
    )
    groups = (
        [(eq_class.head, sorted(eq_class.members))]
        if eq_class.is_gang
        else [(w, [key]) for key, w in eq_class.members.items()]
    )
    for first, keys in groups:
        reservation, news = state.reservations.get(eq_class.owner), queue.node_news.get(first.key)
        no_fit = news.added_to(eq_class.told) if news else eq_class.told
        yield Waiter(eq_class, first, keys, no_fit, news, team, memory, reservation)


def _in_team_order(waiters: list[Waiter], state: ClusterState) -> list[Waiter]:
    """Each is judged as if those before it had started."""
    team = waiters[0].team
    waiters.sort(key=lambda waiter: (waiter.first.rank, waiter.first.key))
    memory = state.teams.used(team).memory
    for waiter in waiters:
        waiter.is_guaranteed = team.covers(memory + waiter.memory)
        memory += waiter.memory if waiter.is_guaranteed else 0
    waiters.sort(key=lambda waiter: not waiter.is_guaranteed)
    for place, waiter in enumerate(waiters, 1):
        waiter.place_in_team = place
        if not waiter.is_guaranteed:
            waiter.weighted_share = team.weighted_share(memory)
            memory += waiter.memory
    return waiters


def in_order(queue: PendingQueue, state: ClusterState) -> Steps[list[Waiter]]:
    by_team: dict[Team, list[Waiter]] = {}
    stuck = []
    for eq_class in queue.lines():
        for batch in batches(_waiters(eq_class, queue, state), 512):
            for waiter in batch:
                if waiter.no_fit.waiting_can_help is False:
                    stuck.append(waiter)
                else:
                    by_team.setdefault(waiter.team, []).append(waiter)
            if len(batch) > 1:
                yield
    teams = []
    for waiters in by_team.values():
        teams.append(_in_team_order(waiters, state))
        yield
    ordered = list(
        heapq.merge(*teams, key=lambda w: (not w.is_guaranteed, w.weighted_share, w.first.rank[1:]))
    )
    for place, waiter in enumerate(ordered, 1):
        waiter.place = place
    return ordered + stuck
