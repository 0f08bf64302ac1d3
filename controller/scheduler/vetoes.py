"""The nodes that a workload may not use because of other pods, or because its scheduler has said so."""

from collections.abc import Collection

from controller.scheduler.placement import pod_filters
from controller.scheduler.placement.neighbours import Neighbours
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.workload import SchedulingKey, Workload
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps

_REFUSED = Refusal(Reason.SCHEDULER_REFUSED, "kube-scheduler would not put the pod there")


def avoiding(nodes: Collection[str]) -> list[Veto]:
    return [dict.fromkeys(nodes, _REFUSED).get] if nodes else []


def own(scheduling_key: SchedulingKey, around: Neighbours) -> Steps[list[Veto]]:
    by_rules = yield from pod_filters.own_vetoes(scheduling_key.rules, around)
    return by_rules + avoiding(scheduling_key.history.refused)


def of_others(workload: Workload, around: Neighbours) -> Steps[list[Veto]]:
    return pod_filters.others_vetoes(workload.scheduling_key.namespace, workload.labels, around)


def all_for(workload: Workload, around: Neighbours) -> Steps[list[Veto]]:
    if workload.scheduling_key.demand and workload.scheduling_key.demand.node.bound:
        return []
    return (yield from own(workload.scheduling_key, around)) + (
        yield from of_others(workload, around)
    )
