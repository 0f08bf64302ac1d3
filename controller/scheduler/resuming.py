"""A suspended pod that asks for its GPU back, as a workload like any other."""

from controller.scheduler.placement.demand import (
    Demand,
    DeviceNeeds,
    NodeNeeds,
    Option,
    OwnShare,
    Request,
)
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Booked, NodeState, positions
from controller.scheduler.quota.resource_quotas import Charge
from controller.scheduler.workload import PodClaims, Rank, Reach, SchedulingKey, Workload
from gpu_core.api.suspension import Cause
from gpu_core.k8s.objects import Claim


def workload_of(
    placed: PlacedPod,
    node: NodeState,
    claim: Claim,
    own: Booked,
    cause: Cause,
    waits_since: float,
    charge: Charge | None = None,
) -> Workload | None:
    """`own` is its share as it was granted. None if the node does not list that GPU."""
    if (position := positions(node.gpus).get(own.gpu)) is None:
        return None
    pod, limit = placed.pod, placed.time_limit
    needs = DeviceNeeds(
        placed.namespace, own=OwnShare(own.gpu, node.gpus[position].kind, own.share)
    )
    request = Request(0, (Option("gpu", needs),))
    asks = SchedulingKey(
        placed.namespace,
        Demand((request,), node=NodeNeeds(pinned_to=node.name, bound=True)),
        charge=charge,
        reach=Reach.RESERVE if pod.spec.preemption_policy == "Never" else Reach.EVICT,
        # Its time limit has gone on running.
        time_limit=None if limit is None else max(1, round(placed.since + limit - waits_since)),
        overtime=placed.overtime,
        is_unevictable=placed.is_unevictable,
    )
    # One that was preempted keeps its place, ahead of the backlog that it once came out of.
    rank = Rank.of(pod) if cause is Cause.PREEMPTED else Rank(-placed.priority, waits_since)
    return Workload(
        pod.key, rank, asks, pod, PodClaims(unallocated=[claim]), resumes_since=waits_since
    )
