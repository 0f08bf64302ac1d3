"""Keeps room for the members that a gang's owner makes only once the first have started.

Until then each is an awaited workload, and is placed with the rest. When the gang starts, its place
becomes a reservation, which the pod takes over when it comes.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from controller.scheduler.quota import costs
from controller.scheduler.reservations import Purpose, Reservation, ReservedSpot, seat_key
from controller.scheduler.workload import Assignment, Workload
from gpu_core.api import stages, topology
from gpu_core.api.topology import Topology

KEEP_SECONDS = 1800
"""Long enough for a leader to pull its image and load a model before it is ready."""


def still_missing(awaited: Iterable[Workload], seats: Iterable[str]) -> list[Workload]:
    """Those that have not come, where pods with these seats are there."""
    present, missing = Counter(seats), []
    for workload in awaited:
        present[workload.seat] -= 1
        if present[workload.seat] < 0:
            missing.append(workload)
    return missing


def like(model: Workload, late: stages.LatePod) -> Workload:
    """The workload of a late pod that asks for what `model` does."""
    assert model.pod
    assert model.membership
    meta = model.pod.metadata
    changes = {"labels": {**meta.labels, **late.labels}, "name": f"{late.name}:awaited"}
    changes["annotations"] = {**meta.annotations, **late.annotations}
    pod = model.pod.model_copy(update={"metadata": meta.model_copy(update=changes)})
    own = topology.request_of(pod.metadata, f"pod {meta.namespace}/{late.name}")
    asked = Topology.of_all([own, model.asks.topology], own.part)
    gang = model.membership.gang if asked else ""
    asks = dataclasses.replace(model.asks, topology=asked, gang=gang, joins=())
    return dataclasses.replace(model, key=pod.key, asks=asks, pod=pod, is_awaited=True)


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
    )
