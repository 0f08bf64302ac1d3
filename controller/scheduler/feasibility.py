"""Whether planned starts can all still come true, as the cluster is now."""

from collections.abc import Iterable, Sequence

from controller.scheduler import backfill
from controller.scheduler.endings import OVERDUE_SECONDS
from controller.scheduler.state import ClusterState
from controller.scheduler.timetable import PlannedStart
from gpu_core.runtime.steps import Steps


def _has_room(
    state: ClusterState,
    planned: PlannedStart,
    running: Sequence[PlannedStart],
    latest: float,
    now: float,
) -> bool:
    for name, spots in planned.by_node.items():
        if (node := state.snapshot.booked(name)) is None:
            return False
        ended = (e for e in state.endings.on(name, now) if e.at <= latest)
        node = node.minus(ending.spot for ending in ended)
        if others := [spot for other in running for spot in other.by_node.get(name, ())]:
            node = node.plus(others)
        for spot in spots[:-1]:
            if not node.has_room_for(spot):
                return False
            node = node.plus([spot])
        if not node.has_room_for(spots[-1]):
            return False
    return True


def _latest(state: ClusterState, planned: PlannedStart) -> float:
    """By when the pods in its way must end.

    One may have been slow to start, and to plan anew would only make the start later still. But a
    time that has not been given yet has to be right.
    """
    is_given = state.timetable.get(planned.owner) is planned
    return planned.starts_by + (OVERDUE_SECONDS if is_given else 0)


def is_kept_away(state: ClusterState, planned: PlannedStart, now: float) -> bool:
    """For one that the pods around it rule out: whether it is due, and none of them about to end."""
    ends = (ending.at for name in planned.by_node for ending in state.endings.on(name, now))
    return now >= planned.starts_by and all(at > _latest(state, planned) for at in ends)


def can_start(
    state: ClusterState, planned: PlannedStart, others: Iterable[PlannedStart], now: float
) -> Steps[bool]:
    """Whether its room and its budget will be free at its moment, beside those running then."""
    running = [other for other in others if other.runs_at(planned.starts_by)]
    latest = _latest(state, planned)
    if (team := state.teams.of(planned.namespace)).has_limit:
        freeing = yield from backfill.endings_under(state, team, now)
        ended = (ending for ending in freeing if ending.at <= latest)
        change = backfill.change_by(planned.starts_by, ended, running)
        if not backfill.account_after(state, team, change).affords(planned.reservation.cost):
            return False
    return _has_room(state, planned, running, latest, now)


def fits_among(
    state: ClusterState, planned: PlannedStart, others: Sequence[PlannedStart], now: float
) -> Steps[bool]:
    """Whether it can start, and so can all the others that are due while it runs."""
    team = state.teams.of(planned.namespace)
    for later in (other for other in others if planned.runs_at(other.starts_by)):
        is_near = not planned.by_node.keys().isdisjoint(later.by_node)
        if is_near or backfill.shares_a_limit(state, team, later.namespace):
            rest = [planned, *(other for other in others if other is not later)]
            if not (yield from can_start(state, later, rest, now)):
                return False
    return (yield from can_start(state, planned, others, now))
