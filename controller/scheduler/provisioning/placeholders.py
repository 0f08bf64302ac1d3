"""Placeholders: pods that no scheduler serves, from each of which an autoscaler makes one node.

An autoscaler adds nodes for unschedulable pods that fit on no node that it has. So a placeholder is
ruled out from the nodes that are *initialized*, which means that the controller has seen what they can
take. It does fit on a node that is still starting, which keeps that from being bought twice, or
removed as empty.
"""

import enum
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.workload import Assignment
from gpu_core import names
from gpu_core.api.autoscaler import Kind
from gpu_core.api.reasons import SEPARATOR
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Event, Node, Requirement, Toleration
from gpu_core.k8s.pod import Pod

Json = dict[str, Any]

IMAGE = "registry.k8s.io/pause:3.10"
HOST_PORT = 61999
"""All placeholders have the same, so that each needs a node of its own."""
UNSCHEDULABLE = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "it stands for a GPU node that waiting pods need, and never runs",
}
_MAX_REFUSAL = 500


class Verdict(enum.Enum):
    """The autoscaler's answer to a placeholder."""

    ACCEPTED = enum.auto()
    REFUSED = enum.auto()


VERDICTS = {
    "Nominated": Verdict.ACCEPTED,
    "TriggeredScaleUp": Verdict.ACCEPTED,
    "FailedScheduling": Verdict.REFUSED,
    "NotTriggerScaleUp": Verdict.REFUSED,
}
"""By the reasons of Karpenter's and cluster-autoscaler's events."""


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A placeholder that exists."""

    name: str
    required: NodeRequirements
    created_at: float
    verdict: Verdict | None = None
    message: str = ""
    """The autoscaler's."""
    ruled_out: frozenset[str] | None = None
    """The host names of the initialized nodes. None where a label on the nodes marks them."""
    keeps: str = ""
    """Set for one that asks for no node, and only keeps this empty one from being removed."""


@dataclass(frozen=True)
class NewPlaceholder:
    """A placeholder to be made."""

    required: NodeRequirements
    shape: NodeShape
    assignments: Sequence[Assignment] = ()
    initialized: Collection[Node] = ()
    """Those that the shape selects."""
    keeps: Node | None = None


def hostname(node: Node) -> str:
    return node.metadata.labels.get(names.HOSTNAME, node.key)


def read(pod: Pod, event: Event | None) -> Placeholder:
    """`event` is the autoscaler's last word on it."""
    meta, required = pod.metadata, pod.spec.affinity.node_affinity.required
    terms = required.node_selector_terms if required else ()
    rules = [rule for term in terms for rule in term.match_expressions]
    hosts = [host for rule in rules if rule.key == names.HOSTNAME for host in rule.values]
    by_label = any(rule.key == names.JUDGED_LABEL for rule in rules)
    own = frozenset(r for r in rules if r.key not in (names.HOSTNAME, names.JUDGED_LABEL))
    return Placeholder(
        meta.name,
        NodeRequirements(meta.labels[names.PLACEHOLDER_LABEL], own),
        meta.created_at,
        VERDICTS[event.reason] if event else None,
        printable(event.message[:_MAX_REFUSAL]).replace(SEPARATOR, "; ") if event else "",
        None if by_label else frozenset(hosts),
        meta.annotations.get(names.KEEPS_NODE, ""),
    )


def _own_rules(wanted: NewPlaceholder, kind: Kind) -> list[Requirement]:
    """Karpenter refuses rules on host names. cluster-autoscaler copies our label to the nodes it imagines."""
    if kind == "karpenter" and wanted.keeps:
        return [
            Requirement(key=names.JUDGED_LABEL, operator="In", values=(wanted.keeps.metadata.uid,))
        ]
    if kind == "karpenter":
        return [Requirement(key=names.JUDGED_LABEL, operator="DoesNotExist")]
    if wanted.keeps:
        return [Requirement(key=names.HOSTNAME, operator="In", values=(hostname(wanted.keeps),))]
    hosts = tuple(sorted(map(hostname, wanted.initialized)))
    return [Requirement(key=names.HOSTNAME, operator="NotIn", values=hosts)] if hosts else []


def _tolerations(wanted: NewPlaceholder) -> list[Toleration]:
    """The shape's taints, and whatever else all the pods tolerate."""
    if wanted.keeps:
        return [Toleration(operator="Exists")]
    each = [assignment.plan.demand.node.tolerations for assignment in wanted.assignments]
    common = set(each[0]).intersection(*each)
    taints = wanted.shape.empty.taints
    of_shape = (Toleration(key=t.key, value=t.value, effect=t.effect) for t in taints)
    return list(dict.fromkeys((*of_shape, *(t for t in each[0] if t in common))))


def _requests(assignments: Iterable[Assignment]) -> dict[str, str]:
    """Never a GPU resource: no node of ours has one, so the autoscaler would wait for it for ever."""
    totals: Counter[str] = Counter()
    for assignment in assignments:
        totals.update(assignment.plan.demand.node.amounts)
    units = {"cpu": "m", "memory": "", "ephemeral-storage": ""}
    return {name: f"{totals[name]}{unit}" for name, unit in units.items() if totals[name]}


def manifest(
    wanted: NewPlaceholder, kind: Kind, namespace: str, priority_class: str, class_uid: str
) -> Json:
    """The PriorityClass owns it, so that it goes when the chart stops asking for nodes.

    The owner is not marked as its controller, or cluster-autoscaler would think that it can be moved.
    """
    rules = [*sorted(wanted.required.rules, key=repr), *_own_rules(wanted, kind)]
    terms = {"nodeSelectorTerms": [{"matchExpressions": [rule.to_json() for rule in rules]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    owner = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "name": priority_class}
    container = {
        "name": "none",
        "image": IMAGE,
        "ports": [{"containerPort": 1, "hostPort": HOST_PORT}],
        "resources": {"requests": _requests(wanted.assignments)},
    }
    return {
        "kind": "Pod",
        "metadata": {
            "generateName": "gpu-node-kept-" if wanted.keeps else "gpu-node-wanted-",
            "namespace": namespace,
            "labels": {names.PLACEHOLDER_LABEL: wanted.required.shape},
            "annotations": {names.KEEPS_NODE: wanted.keeps.key} if wanted.keeps else {},
            "ownerReferences": [owner | {"uid": class_uid}],
        },
        "spec": {
            "schedulerName": names.PLACEHOLDER_SCHEDULER,
            "priorityClassName": priority_class,
            "automountServiceAccountToken": False,
            "nodeSelector": dict(wanted.shape.selector),
            "affinity": affinity if rules else {},
            "tolerations": [toleration.to_json() for toleration in _tolerations(wanted)],
            "containers": [container],
        },
    }
