"""What a GPU's node means for new pods, whatever room the GPU has."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.k8s.objects import Node

_NOT_SERVED = "the node's GPU plugin is not serving"


@dataclass(frozen=True)
class Host:
    """By default, a node of which nothing bad is known."""

    closure: str | None = None
    """Why it takes no new pod."""
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[str, ...] = ()
    """The keys of those that a pod must tolerate by itself."""

    @property
    def lacks_plugin(self) -> bool:
        return self.closure == _NOT_SERVED


def _closure(node: Node, *, is_served: bool) -> str | None:
    if any(taint.key in autoscaler.BEING_REMOVED for taint in node.spec.taints):
        return "the node is being removed"
    if node.spec.unschedulable:
        return "the node is cordoned or drained"
    if not node.ready:
        return "the node is not ready"
    return None if is_served else _NOT_SERVED


def host_of(node: Node | None, *, is_served: bool) -> Host:
    """`is_served` says whether its plugin has published a ResourceSlice."""
    if node is None:
        return Host("the node does not exist")
    barring = (taint.key for taint in node.spec.taints if taint.effect != "PreferNoSchedule")
    taints = tuple(dict.fromkeys(key for key in barring if key != names.GPU_TAINT))
    return Host(_closure(node, is_served=is_served), node.metadata.labels, taints)
