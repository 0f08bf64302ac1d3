"""Follows each new node until it is initialized: until it is known what the node can take.

A node is starting until its plugin serves. If pods then use it, it is initialized at once. If none does,
it gets a little longer, since labels come late and taints go late. One that never serves is initialized
when its time is up.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.provisioning.shapes import NodeShape
from gpu_core import names
from gpu_core.api import autoscaler
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Node, Toleration
from gpu_core.runtime.steps import Steps, batches

_SETTLE_SECONDS = 60


def is_leaving(node: Node) -> bool:
    is_tainted = any(taint.key in autoscaler.BEING_REMOVED for taint in node.spec.taints)
    return is_tainted or node.spec.unschedulable or node.metadata.deletion_timestamp is not None


def _has_other_taints(node: Node, shape: NodeShape) -> bool:
    """Such as the one that a network plugin takes off when it is up."""
    keys = (names.GPU_TAINT, *(taint.key for taint in shape.empty.taints))
    expected = tuple(Toleration(key=key, operator="Exists") for key in keys)
    return node_selection.untolerated(node.spec.taints, expected) is not None


@dataclass(frozen=True)
class _Start:
    node: Node
    shape: NodeShape
    open_since: float | None = None
    has_arrived: bool = False


@dataclass
class NodeSurvey:
    """The nodes that the shapes select, at one moment."""

    initialized: dict[str, list[Node]] = field(default_factory=dict)
    """By the shape's name."""
    starting: list[Node] = field(default_factory=list)
    """Their plugins do not serve yet."""
    arrived: list[Node] = field(default_factory=list)
    """These have begun to serve since the last survey."""
    used: list[Node] = field(default_factory=list)
    """These have just been initialized, as pods have been given GPUs there."""
    unused: list[Node] = field(default_factory=list)
    """These have just been initialized, and no pod has gone there."""
    dead: list[tuple[str, NodeShape]] = field(default_factory=list)
    """These never served, and no later node of their shape has."""

    def add_initialized(self, node: Node, shapes: Collection[NodeShape]) -> None:
        for shape in shapes:
            if node not in self.initialized[shape.name]:
                self.initialized[shape.name].append(node)


class NewNodes:
    """The nodes that are starting, and when each shape last had one."""

    def __init__(self, start_seconds: float) -> None:
        self._start_seconds = start_seconds
        self._starts: dict[str, _Start] = {}
        """By UID."""
        self._initialized: set[str] = set()
        self._served_at: dict[str, float] = {}
        """By shape, when a node last began to serve."""
        self.created_at: dict[str, float] = {}
        """By shape, when its newest node appeared."""

    @property
    def is_following(self) -> bool:
        return bool(self._starts)

    def initialize(self, node: Node) -> None:
        self._starts.pop(node.metadata.uid, None)
        self._initialized.add(node.metadata.uid)

    def survey(
        self,
        nodes: Collection[Node],
        states: Mapping[str, NodeState],
        shapes: Mapping[str, NodeShape],
        now: float,
    ) -> Steps[NodeSurvey]:
        survey = NodeSurvey({name: [] for name in shapes})
        present = {node.metadata.uid for node in nodes}
        self._initialized &= present
        gone = [self._starts.pop(uid) for uid in self._starts.keys() - present]
        failed = [start for start in gone if start.open_since is None]
        for batch in batches(nodes, 32):
            for node in batch:
                selecting = [s for s in shapes.values() if s.selects(node.metadata.labels)]
                if selecting and node.metadata.uid not in self._initialized:
                    failed += self._follow(node, states.get(node.key), selecting[0], survey, now)
                for shape in selecting:
                    newest = max(self.created_at.get(shape.name, 0), node.metadata.created_at)
                    self.created_at[shape.name] = newest
                    if node.metadata.uid in self._initialized:
                        survey.initialized[shape.name].append(node)
            yield
        for start in failed:
            if self._served_at.get(start.shape.name, -1) < start.node.metadata.created_at:
                survey.dead.append((start.node.key, start.shape))
        return survey

    def _follow(
        self, node: Node, state: NodeState | None, shape: NodeShape, survey: NodeSurvey, now: float
    ) -> list[_Start]:
        """Returns its start if that has failed."""
        is_known = node.metadata.uid in self._starts
        start = self._starts.setdefault(node.metadata.uid, _Start(node, shape))
        is_late = now >= node.metadata.created_at + self._start_seconds
        if is_leaving(node):
            self.initialize(node)
        elif state is None or state.closed:
            if is_late:
                self.initialize(node)
                return [start]
            survey.starting.append(node)
        else:
            open_since = now if start.open_since is None else start.open_since
            if start.open_since is None:
                start = self._starts[node.metadata.uid] = replace(start, open_since=now)
                served_at = now if is_known else node.metadata.created_at
                self._served_at[shape.name] = max(self._served_at.get(shape.name, 0), served_at)
            if not is_known and (is_late or not _lacks_mps(state)):
                self.initialize(node)
            else:
                has_settled = now >= open_since + _SETTLE_SECONDS
                self._follow_open(start, node, state, survey, has_settled, is_late)
        return []

    def _follow_open(
        self,
        start: _Start,
        node: Node,
        state: NodeState,
        survey: NodeSurvey,
        has_settled: bool,
        is_late: bool,
    ) -> None:
        is_tainted = state.is_idle and _has_other_taints(node, start.shape)
        if (_lacks_mps(state) and not has_settled) or (is_tainted and not is_late):
            survey.starting.append(node)
            return
        if not start.has_arrived:
            self._starts[node.metadata.uid] = replace(start, has_arrived=True)
            survey.arrived.append(node)
        if has_settled or not state.is_idle:
            self.initialize(node)
            (survey.unused if state.is_idle else survey.used).append(node)


def _lacks_mps(state: NodeState) -> bool:
    """The MPS pod may start a moment after the plugin."""
    return any(info.settings.inventory.mps.problem for info in state.gpus)
