"""Keeps room that evictions have made for the next pod of the same owner.

Otherwise the victim's replacement would take it between any two of a Job's pods, and be evicted again.
"""

import heapq
from collections.abc import Iterable

from controller.scheduler.backfill import Claimant, Window
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.queue.classes import EquivalenceClass
from controller.scheduler.quota import costs
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot
from controller.scheduler.state import ClusterState

# A Job makes its next pod within a second, or 10 and then 20 seconds after its first two failures.
KEEP_SECONDS = 30
# Each costs a search, and only one can have the room.
_MAX_RIVALS = 8


def reservation_for(placed: PlacedPod, state: ClusterState, now: float) -> Reservation | None:
    """For a pod that has ended, and is still in the snapshot. None if nobody is likely to follow it."""
    meta, node = placed.pod.metadata, state.snapshot.booked(placed.node)
    # A ReplicaSet makes a pod's replacement before the pod has gone, or makes none.
    if not (placed.won_by and node and meta.owner) or meta.owner.kind == "ReplicaSet":
        return None
    if placed.is_off_its_gpu:
        return None
    # Each of its claims tells of its end too, and only the first news finds all of its room booked.
    if state.reservations.get(meta.uid):
        return None
    own_keys = [k for k in placed.claim_keys if len(state.snapshot.neighbours.using_claim(k)) == 1]
    shares = node.shares_of(own_keys)
    if not shares:
        return None
    spot = Spot(node.name, shares, placed.requests, node.others.of_claims(own_keys))
    claimant = Claimant(state.teams.of(meta.namespace), placed.priority, placed.has_reclaimed)
    if Window.for_ever(state, now, claimant, meta.uid).needs_any([spot]):
        return None
    return Reservation(
        meta.uid,
        meta.namespace,
        # So it gives way to the team's waiting pods of equal priority, which are older than the next.
        placed.priority - 1,
        Purpose(placed.won_by),
        (ReservedSpot(None, spot),),
        costs.of_adding(node.minus([spot]), shares),
        now,
        now + KEEP_SECONDS,
        parent_uid=meta.owner.uid,
    )


def rivals_for(
    kept: Reservation, state: ClusterState, waiting: Iterable[EquivalenceClass]
) -> list[EquivalenceClass]:
    """The team's own workloads that are to try for the room before the owner's next pod is there."""
    team = state.teams.of(kept.namespace)
    rivals = (
        rival
        for rival in waiting
        if state.teams.of(rival.namespace) is team
        and rival.is_whole
        and not rival.is_hopeless
        and rival.least_memory <= kept.cost.memory
        and rival.head.priority > kept.priority
    )
    return heapq.nsmallest(_MAX_RIVALS, rivals, key=lambda rival: rival.head.rank)
