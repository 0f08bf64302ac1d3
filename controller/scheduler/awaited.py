"""Keeps room for the members that a gang's owner makes only once the first have started.

Until then each is an awaited workload, and is placed with the rest. When the gang starts, its place
becomes a reservation, which the pod takes over when it comes.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from controller.scheduler.quota import costs
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot, seat_key
from controller.scheduler.workload import Assignment, Awaited, Workload
from gpu_core.api import stages, topology
from gpu_core.api.topology import Topology

KEEP_SECONDS = 1800
"""Long enough for a leader to pull its image and load a model before it is ready."""


def still_missing(each: Iterable[Awaited], seats: Iterable[str], most: int) -> list[Awaited]:
    """Up to so many of those that have not come, where pods with these seats are there."""
    present, missing = Counter(seats), []
    for seat, found in {found.seat: found for found in each}.items():
        if (pods := min(most, found.pods - present[seat])) > 0:
            missing.append(found._replace(pods=pods))
            most -= pods
    return missing


def workloads_of(each: Iterable[Awaited]) -> list[Workload]:
    """One for each pod. They are not kept, since a single pod can bring a thousand."""
    return [
        dataclasses.replace(found.model, key=f"{found.model.key}:{number}")
        for found in each
        for number in range(found.pods)
    ]


def like(model: Workload, late: stages.LatePods) -> Awaited:
    """Late pods that ask for what `model` does."""
    assert model.pod
    assert model.membership
    meta, gang = model.pod.metadata, model.membership.gang
    labels, annotations = {**meta.labels, **late.labels}, {**meta.annotations, **late.annotations}
    meta = meta.model_copy(update={"name": late.name, "labels": labels, "annotations": annotations})
    pod, seat = model.pod.model_copy(update={"metadata": meta}), stages.seat_of(meta)
    own = topology.request_of(meta, f"pod {pod.key}")
    asked = Topology.of_all([own, model.asks.topology], own.part)
    asks = dataclasses.replace(model.asks, topology=asked, gang=gang if asked else "", joins=())
    made_up = dataclasses.replace(
        model, key=seat_key(gang, seat), asks=asks, pod=pod, is_awaited=True
    )
    return Awaited(seat, late.pods, made_up)


def reservation_for(assignment: Assignment, purpose: Purpose | None, since: float) -> Reservation:
    """`purpose` is that of the gang's own reservation, if pods were evicted for it."""
    workload, plan = assignment
    assert workload.membership
    return Reservation(
        workload.key,
        workload.asks.namespace,
        workload.priority,
        purpose or Purpose.DEPARTURE,
        (ReservedSpot(None, plan.spot),),
        costs.of_plan(plan),
        since,
        since + KEEP_SECONDS,
        parent_uid=seat_key(workload.membership.gang, workload.seat),
        gang=workload.membership.gang,
        awaited=workload,
        charge=workload.asks.charge and workload.asks.charge.under(plan),
    )
