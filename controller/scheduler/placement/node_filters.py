"""The checks on a node that kube-scheduler will make too, and that need no look at other pods."""

import dataclasses
from collections.abc import Mapping

from controller.scheduler.placement.demand import NodeNeeds
from controller.scheduler.placement.node_state import NodeState
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.k8s.node_selection import selects, untolerated
from gpu_core.k8s.objects import Taint
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import MIB

UNSCHEDULABLE = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")
_NOT_SELECTED = Refusal(
    Reason.NODE_AFFINITY, "not matched by the pod's node selector, affinity or volumes"
)


def features_of(pod: Pod) -> frozenset[str]:
    """The features that a node must declare to run the pod."""
    spec, needed = pod.spec, set()
    rules = (rule for c in spec.all_containers() for rule in c.restart_policy_rules)
    if any(rule.action == "RestartAllContainers" for rule in rules):
        needed.add("RestartAllContainersOnContainerExits")
    if spec.host_network and not spec.host_users:
        needed.add("UserNamespacesHostNetworkSupport")
    return frozenset(needed)


def refusal(node: NodeState, needs: NodeNeeds) -> Refusal | None:
    if node.closed or needs.bound:
        return node.closed
    if node.taints and (taint := untolerated(node.taints, needs.tolerations)):
        if taint.key == UNSCHEDULABLE.key:
            return Refusal(Reason.CORDONED, "cordoned")
        text = f"the pod does not tolerate the taint {taint.key}={taint.value}:{taint.effect}"
        return Refusal(Reason.TAINT, text)
    for selector in needs.selectors:
        if not selects(selector, node.name, node.labels):
            return _NOT_SELECTED
    if needs.features and (lacking := needs.features - node.features):
        text = f"its kubelet does not declare the feature {min(lacking)}"
        return Refusal(Reason.NODE_AFFINITY, text)
    return _shortage(needs, node.free)


def _shortage(needs: NodeNeeds, free: Mapping[str, int]) -> Refusal | None:
    for name, needed in needs.resources:
        if name in needs.by_class and name not in free:
            continue  # kube-scheduler finds the devices for it
        if needed > free.get(name, 0):
            unit, scale = {"cpu": ("m", 1), "memory": ("Mi", MIB)}.get(name, (name, 1))
            left = max(0, free.get(name, 0)) // scale
            what = {"cpu": "CPU", "memory": "RAM", "pods": "room for pods"}.get(name, name)
            text = f"not enough {what}"
            return Refusal(Reason.NODE_RESOURCES, text, unit, -(-needed // scale), left)
    return None


def too_small(node: NodeState, needs: NodeNeeds) -> Refusal | None:
    """A shortage of CPU, RAM or the like that would remain if the other pods ended."""
    if needs.bound or node.capacity is None or not (short := _shortage(needs, node.capacity)):
        return None
    return dataclasses.replace(short, reason=Reason.TOO_LARGE, text=f"{short.text} even when idle")
