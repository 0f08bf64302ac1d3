"""Finds room again for the awaited members of a gang that has started, where theirs has been lost."""

import functools
from collections.abc import Sequence

from controller.scheduler import awaited, domains, gang_placer, gangs
from controller.scheduler.attempts import Attempt
from controller.scheduler.domains import Site
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Workload
from gpu_core.runtime.steps import Steps


def find_again(state: ClusterState, missing: Sequence[Workload], since: float) -> Steps[None]:
    """Reserves free room for them, if they all fit. The cycle must decide nothing meanwhile."""
    gang = EquivalenceClass(missing[0].asks, missing[0].key, is_gang=True)
    gang.add(missing[0])
    begin = functools.partial(Attempt, state, gang, None, None)
    site = Site.of_free_room(state.snapshot)
    last = (yield from gang_placer.place_gang(gangs.members_of(missing), begin, site))[-1]
    for assignment in last.placer.assignments if last.is_whole else ():
        state.reservations.put(awaited.reservation_for(assignment, None, since))


def move(state: ClusterState, ended: Sequence[Reservation], now: float) -> Steps[None]:
    """For one gang's reservations that have just ended, as when their node has been cordoned."""
    snapshot, first = state.snapshot, ended[0]
    if now >= first.until or not first.started_members(snapshot):
        return
    # Only a pod that is there tells the domain of an exclusive part, which must not be split.
    lost = list(filter(None, (reservation.awaited for reservation in ended)))
    parts = {workload.asks.topology.part: workload for workload in lost}
    known = {p for p, one in parts.items() if p is None or domains.peers_nodes(one, snapshot, p)}
    if missing := [workload for workload in lost if workload.asks.topology.part in known]:
        yield from find_again(state, missing, first.since)
