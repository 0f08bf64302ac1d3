"""Who waits, in the order in which they would get room if all of them fitted."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Workload
from gpu_core.api.reasons import NodeNews, NoFit, Reason
from gpu_core.runtime.steps import Steps, batches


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
