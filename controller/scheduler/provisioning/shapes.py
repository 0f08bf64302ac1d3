"""The sorts of node that an autoscaler can add: those that the chart declares, and those in the cluster."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from controller.scheduler.placement import node_state
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.other_state import Others
from controller.scheduler.quota import costs
from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.api.autoscaler import DeclaredShape, ShapeGpus
from gpu_core.api.inventory import Cgpu, Gpu, GpuCgpu, GpuNodeSpec, Inventory
from gpu_core.k8s import pod_resources
from gpu_core.k8s.objects import Taint
from gpu_core.k8s.quantity import MIB
from gpu_core.runtime.steps import Steps, batches

Labels = Mapping[str, str]

GROUP_LABELS = (
    "node.kubernetes.io/instance-type",
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "alibabacloud.com/nodepool-id",
)
"""Nodes that agree in these are of one shape. A node with none of them teaches no shape."""

# The next node of a group may differ in these, even if all the present ones agree.
_VARYING_LABELS = (
    names.HOSTNAME,
    names.JUDGED_LABEL,
    "topology.",
    "failure-domain.",
    "karpenter.sh/capacity-type",
)
_PASSING_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "karpenter.sh/",
    autoscaler.DELETION_CANDIDATE,
    *autoscaler.BEING_REMOVED,
)
# The autoscaler knows the disk's size, and is told what the pods need of it.
_UNLESS_DECLARED = {"pods": 110, "ephemeral-storage": 2**62}
_CGPU_INSTANCES = 20


@dataclass(frozen=True, eq=False)
class NodeShape:
    """A sort of node that an autoscaler can add."""

    name: str
    selector: Labels
    """What a placeholder asks for."""
    empty: NodeState
    """A new node of this shape. It has only the labels that such a node is sure to have."""
    price: float | None = None

    def selects(self, labels: Labels) -> bool:
        return labels.items() >= self.selector.items()

    @property
    def gpu_bytes(self) -> int:
        return sum(map(costs.size_of, self.empty.gpus))


@functools.lru_cache(maxsize=256)
def _anonymous(gpu: Gpu) -> Gpu:
    """The same GPU in another node, so that no selector on a UUID matches it."""
    identity = {"name": f"gpu-new{gpu.index}", "uuid": f"GPU-new-{gpu.index}", "unowned_mib": 0}
    return gpu.model_copy(update=identity)


def _empty_node(
    inventory: Inventory, labels: Labels, taints: tuple[Taint, ...], resources: Mapping[str, int]
) -> NodeState:
    gpus = node_state.gpu_infos_of(inventory, GpuNodeSpec(), labels)
    occupancies = tuple(node_state.occupancy_of(info.model, ()) for info in gpus)
    return NodeState("", gpus, occupancies, resources, labels, taints, capacity=resources)


def _declared_inventory(gpus: ShapeGpus) -> Inventory:
    policy = gpus.cgpu_policy
    module = None if policy is None else GpuCgpu(policy=policy, max_instances=_CGPU_INSTANCES)
    model = Gpu(
        name="",
        uuid="",
        index=0,
        product_name=gpus.product_name,
        compute_capability=gpus.compute_capability,
        memory_mib=gpus.memory // MIB,
        mig=gpus.mig,
        hard_limits=gpus.hard_limits,
        cgpu=module,
    )
    return Inventory(
        gpus=tuple(_anonymous(model.model_copy(update={"index": n})) for n in range(gpus.count)),
        cgpu=Cgpu(version="", mix_strategies=False) if module else None,
    )


def _inventory_like(node: NodeState) -> Inventory:
    gpus = tuple(_anonymous(info.gpu) for info in node.gpus)
    return node.gpus[0].settings.inventory.model_copy(update={"gpus": gpus})


def _stocked_like(sample: NodeState | None, empty: NodeState) -> NodeState:
    """With the devices that other drivers have on a live node of the shape."""
    return dataclasses.replace(empty, others=Others(sample.others.stock)) if sample else empty


def _is_sound(node: NodeState) -> bool:
    """Whether a new node would be like this one."""
    if node.closed or not node.gpus or node.gpus[0].settings.inventory.mps.problem:
        return False
    return not any(info.gpu.problem or info.gpu.mps_problem for info in node.gpus)


def _declared(name: str, declared: DeclaredShape, live: Sequence[NodeState]) -> NodeShape:
    """A live node knows its GPUs better than the chart does."""
    sample = next(filter(_is_sound, live), None)
    inventory = _inventory_like(sample) if sample else _declared_inventory(declared.gpus)
    amounts = {key: pod_resources.amount_of(key, text) for key, text in declared.resources.items()}
    empty = _empty_node(inventory, declared.labels, declared.taints, _UNLESS_DECLARED | amounts)
    return NodeShape(name, declared.labels, _stocked_like(sample, empty), declared.price)


def _learnt(selector: Labels, live: Sequence[NodeState]) -> NodeShape | None:
    serving = [node for node in live if node.gpus and not node.closed]
    if (sample := next(filter(_is_sound, serving), next(iter(serving), None))) is None:
        return None
    common = set(sample.labels.items()).intersection(*(n.labels.items() for n in serving))
    labels = {key: value for key, value in common if not key.startswith(_VARYING_LABELS)}
    taints = tuple(
        taint
        for taint in sample.taints
        if not taint.key.startswith(_PASSING_TAINTS) and all(taint in n.taints for n in serving)
    )
    empty = _empty_node(_inventory_like(sample), labels, taints, sample.capacity or sample.free)
    digest = zlib.crc32(repr(sorted(selector.items())).encode())
    return NodeShape(
        f"{next(iter(selector.values()))[:54]}-{digest:08x}", selector, _stocked_like(sample, empty)
    )


def _priced(shapes: Sequence[NodeShape]) -> dict[str, NodeShape]:
    """A shape with no price is taken to cost as much for its GPU memory as the dearest that has one."""
    rate = max((shape.price / shape.gpu_bytes for shape in shapes if shape.price), default=1.0)
    return {s.name: dataclasses.replace(s, price=s.price or rate * s.gpu_bytes) for s in shapes}


def shapes_of(
    declared: Mapping[str, DeclaredShape], nodes: Iterable[NodeState]
) -> Steps[dict[str, NodeShape]]:
    """By name, each with a price."""
    of_declared: dict[str, list[NodeState]] = {name: [] for name in declared}
    groups: dict[tuple[tuple[str, str], ...], list[NodeState]] = {}
    for batch in batches(nodes):
        for node in batch:
            matching = [name for name, shape in declared.items() if shape.selects(node.labels)]
            for name in matching:
                of_declared[name].append(node)
            group = tuple((key, node.labels[key]) for key in GROUP_LABELS if node.labels.get(key))
            if group and not matching:
                groups.setdefault(group, []).append(node)
        yield
    shapes = []
    for name, shape in declared.items():
        shapes.append(_declared(name, shape, of_declared[name]))
        yield
    for group in sorted(groups)[: autoscaler.MAX_SHAPES]:
        if learnt := _learnt(dict(group), groups[group]):
            shapes.append(learnt)
        yield
    return _priced(shapes)
