"""Keeps each hold in its pods' status, from where a new leader reads it back."""

import math
from datetime import UTC, datetime

from controller.cache.cluster import Cluster
from controller.cache.watches import Watches
from controller.reconcilers.handle import Handle
from controller.scheduler.placement.node_state import Booked, Spot
from controller.scheduler.quota.costs import Cost
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot
from gpu_core import names
from gpu_core.api import hold as records
from gpu_core.api.hold import HeldShare, HoldRecord
from gpu_core.k8s import pod_resources
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, batches

_LATEST_SECONDS = 2**35


def _record(reservation: Reservation, spot: Spot | None) -> HoldRecord:
    return HoldRecord(
        owner=reservation.owner,
        purpose=reservation.purpose.value,
        until=datetime.fromtimestamp(math.ceil(min(reservation.until, _LATEST_SECONDS)), UTC),
        lapses=reservation.lapses,
        node=spot.node if spot else None,
        shares=tuple(
            HeldShare(gpu=gpu, share=share) for gpu, share in (spot.shares if spot else ())
        ),
        nominates=reservation.nominates,
        memory=reservation.cost.memory,
        gpus=dict(reservation.cost.gpus),
    )


async def store(handle: Handle, pod: Pod) -> None:
    """Makes the pod's condition say what is held for it now."""
    if reservation := handle.cluster.state.reservations.of_pod(pod.key):
        spot = next(
            place.spot for place in reservation.places if place.pod and place.pod.key == pod.key
        )
        text = _record(reservation, spot).model_dump_json(by_alias=True, exclude_none=True)
        nominate = spot.node if spot and reservation.nominates else None
        await handle.writes.set_hold(pod, reservation.purpose.value, text, nominate)
    elif (condition := pod.condition(names.HOLD_CONDITION)) and condition.status == "True":
        attempts, before = handle.attempts.get(pod), records.read(pod)
        if attempts and attempts.evicted_for:
            await handle.writes.set_hold(pod, attempts.evicted_for, "", None)
        else:
            await handle.writes.set_hold(
                pod, records.ENDED, "", "" if before and before.nominates else None
            )


def _place(pod: Pod, record: HoldRecord) -> ReservedSpot:
    shares = tuple(Booked(held.gpu, held.share) for held in record.shares)
    resources = () if pod.spec.node_name else pod_resources.requests_of(pod)
    return ReservedSpot(pod, Spot(record.node, shares, resources) if record.node else None)


def restore(watches: Watches, cluster: Cluster, now: float) -> Steps[None]:
    """Books the stored holds of the pods that still wait. It must come before the first cycle."""
    found: dict[str, list[tuple[Pod, HoldRecord]]] = {}
    for batch in batches(watches.pods.items.values(), 512):
        for pod in batch:
            is_placed = cluster.snapshot.neighbours.get(pod.key) and not pod.spec.node_name
            if pod.status.phase == "Pending" and not is_placed and (record := records.read(pod)):
                found.setdefault(record.owner, []).append((pod, record))
        yield
    for owner, parts in found.items():
        pod, record = parts[0]
        reservation = Reservation(
            owner,
            pod.metadata.namespace,
            min(member.spec.priority for member, _ in parts),
            Purpose(record.purpose),
            tuple(_place(*part) for part in parts),
            Cost(record.memory, record.gpus),
            now,
            record.until.timestamp(),
            record.lapses,
            record.nominates,
        )
        cluster.state.reservations.put(reservation)
        yield
