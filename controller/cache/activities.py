"""What the nodes' plugins say of their pods: since when each is idle, and how far it is suspended."""

from controller.cache.watches import Watches
from gpu_core.api.inventory import GpuNode, PodActivity
from gpu_core.k8s.pod import Pod


def by_uid(gpu_node: GpuNode | None) -> dict[str, PodActivity]:
    return {entry.pod_uid: entry for entry in gpu_node.status.activity} if gpu_node else {}


class Activities:
    """Each node's entries by pod. A plugin is believed only about the pods of its own node."""

    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self._by_node: dict[str, dict[str, PodActivity]] = {}
        watches.gpu_nodes.subscribe(self._on_gpu_node)

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if new and new.status.activity:
            self._by_node[new.key] = by_uid(new)
        elif gpu_node := new or old:
            self._by_node.pop(gpu_node.key, None)

    def of(self, pod: Pod) -> PodActivity | None:
        on_node = self._by_node.get(pod.spec.node_name)
        return on_node.get(pod.metadata.uid) if on_node else None

    def is_reporting(self, name: str) -> bool:
        """The kubelet removes a node's slices soon after its plugin has stopped."""
        node = self._watches.nodes.get(name)
        return node is not None and node.ready and self._watches.slices_by_node.count(name) > 0

    def idle_since(self, pod: Pod) -> float | None:
        """The last word of a plugin that has stopped is no proof."""
        if (found := self.of(pod)) is None or found.idle_since is None:
            return None
        return found.idle_since.timestamp() if self.is_reporting(pod.spec.node_name) else None
