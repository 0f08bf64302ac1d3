"""Keeps room that evictions have made for the next pod of the same owner.

Otherwise the victim's replacement would take it between any two of a Job's pods, and be evicted again.
"""

from collections.abc import Iterable

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota import costs
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot
from controller.scheduler.state import ClusterState

# A Job makes its next pod within a second, or 10 and then 20 seconds after its first two failures.
KEEP_SECONDS = 30


def reservation_for(
    placed: PlacedPod, state: ClusterState, waiting: Iterable[EquivalenceClass], now: float
) -> Reservation | None:
    """For a pod that has ended, and is still in the snapshot. None if nobody is likely to follow it."""
    meta, node = placed.pod.metadata, state.snapshot.booked(placed.node)
    # A ReplicaSet makes a pod's replacement before the pod has gone, or makes none.
    if not (placed.won_by and node and meta.owner) or meta.owner.kind == "ReplicaSet":
        return None
    own_keys = (k for k in placed.claim_keys if len(state.snapshot.neighbours.using_claim(k)) == 1)
    shares = tuple(booked for key in own_keys for booked in node.claims.get(key, ()))
    spot, team = Spot(node.name, shares, placed.requests), state.teams.of(placed.namespace)
    cost = costs.of_adding(node.minus([spot]), shares)
    if not shares or any(
        state.teams.of(rival.namespace) is team and _goes_first(rival, placed, cost.memory)
        for rival in waiting
    ):
        return None
    return Reservation(
        meta.uid,
        meta.namespace,
        placed.priority,
        Purpose(placed.won_by),
        (ReservedSpot(None, spot),),
        cost,
        now,
        now + KEEP_SECONDS,
        parent_uid=meta.owner.uid,
    )


def _goes_first(rival: EquivalenceClass, ended: PlacedPod, memory: int) -> bool:
    """Whether a workload of the same team could use the room, and would be ahead of the next pod."""
    could_start = rival.is_whole and not rival.is_hopeless and rival.least_memory <= memory
    return could_start and rival.head.priority >= ended.priority
