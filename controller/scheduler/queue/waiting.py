"""Who waits, in the order in which they would get room if all of them fitted."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from controller.scheduler.queue.classes import Line
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Hold
from controller.scheduler.state import View
from controller.scheduler.workload import Workload
from gpu_core.api.reasons import NodeNews, NoFit, Reason
from gpu_core.runtime.steps import Steps, batches


@dataclass(slots=True)
class Waiter:
    """A lone pod or a gang."""

    line: Line
    first: Workload
    keys: Sequence[str]
    no_fit: NoFit
    news: NodeNews | None
    team: Team
    memory: int
    """The least that it would be charged, or 0 if that is not worked out."""
    hold: Hold | None
    is_guaranteed: bool = False
    lent_part: float = 0
    place: int = 0
    """0 for one that waiting alone cannot help."""
    place_in_team: int = 0

    @property
    def reason(self) -> Reason:
        return self.no_fit.reason


def _waiters(line: Line, queue: PendingQueue, view: View) -> Iterator[Waiter]:
    if line.told is None or not line.members:
        return
    team, memory = view.teams.of(line.ask.namespace), line.price.least.memory if line.price else 0
    groups = (
        [(line.head, sorted(line.members))]
        if line.is_gang
        else [(w, [key]) for key, w in line.members.items()]
    )
    for first, keys in groups:
        hold, news = view.holds.get(line.owner), queue.node_news.get(first.key)
        no_fit = news.added_to(line.told) if news else line.told
        yield Waiter(line, first, keys, no_fit, news, team, memory, hold)


def _in_team_order(waiters: list[Waiter], view: View) -> list[Waiter]:
    """Each is judged as if those before it had started."""
    team = waiters[0].team
    waiters.sort(key=lambda waiter: (waiter.first.rank, waiter.first.key))
    memory = view.teams.used(team).memory
    for waiter in waiters:
        waiter.is_guaranteed = team.covers(memory + waiter.memory)
        memory += waiter.memory if waiter.is_guaranteed else 0
    waiters.sort(key=lambda waiter: not waiter.is_guaranteed)
    for place, waiter in enumerate(waiters, 1):
        waiter.place_in_team = place
        if not waiter.is_guaranteed:
            waiter.lent_part = team.lent_part(memory)
            memory += waiter.memory
    return waiters


def in_order(queue: PendingQueue, view: View) -> Steps[list[Waiter]]:
    by_team: dict[Team, list[Waiter]] = {}
    stuck = []
    for line in queue.lines():
        for batch in batches(_waiters(line, queue, view), 512):
            for waiter in batch:
                if waiter.no_fit.waiting_can_help is False:
                    stuck.append(waiter)
                else:
                    by_team.setdefault(waiter.team, []).append(waiter)
            if len(batch) > 1:
                yield
    teams = []
    for waiters in by_team.values():
        teams.append(_in_team_order(waiters, view))
        yield
    ordered = list(
        heapq.merge(*teams, key=lambda w: (not w.is_guaranteed, w.lent_part, w.first.rank[1:]))
    )
    for place, waiter in enumerate(ordered, 1):
        waiter.place = place
    return ordered + stuck
