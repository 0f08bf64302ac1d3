"""The types of GPU that a pod's node selector, affinity and tolerations leave it."""

from collections.abc import Callable, Iterable

from controller.scheduler.placement import node_filters
from controller.scheduler.placement.demand import NodeNeeds
from controller.scheduler.placement.node_state import NodeState
from gpu_core.api import node_labels
from gpu_core.runtime.steps import Steps, batches

_MAX_KNOWN = 4096


def _inputs(node: NodeState) -> object:
    return node.gpus, node.labels, node.taints, node.closed


class ReachableTypes:
    """It remembers its answers until a node's labels, taints or GPUs change."""

    def __init__(self, nodes: Callable[[], Iterable[NodeState]]) -> None:
        self._nodes = nodes
        self._known: dict[NodeNeeds, frozenset[str]] = {}

    def note(self, before: NodeState | None, after: NodeState | None) -> None:
        if not (before and after and _inputs(before) == _inputs(after)):
            self._known = {}

    def of(self, needs: NodeNeeds) -> Steps[frozenset[str]]:
        fixed = NodeNeeds((), needs.selectors, needs.tolerations, needs.pinned_to, needs.bound)
        if (types := self._known.get(fixed)) is not None:
            return types
        if len(self._known) > _MAX_KNOWN:
            self._known = {}
        # If a node changes meanwhile, the answer goes into a table that has been dropped.
        known, found = self._known, set[str]()
        for batch in batches(self._nodes()):
            for node in batch:
                own = {info.settings.gpu_type for info in node.gpus}
                is_news = not own <= found and fixed.pinned_to in ("", node.name)
                if is_news and not node_filters.refusal(node, fixed):
                    found |= own
            yield
        known[fixed] = types = frozenset(map(node_labels.type_key, found))
        return types
