"""The cluster as a decision sees it, and copies of it in which to try things out."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from controller.placement.demand import Demand
from controller.placement.neighbours import Neighbours, PlacedPod
from controller.placement.placer import Placer, Plan
from controller.placement.pod_filters import Veto
from controller.placement.scoring import Scorer
from controller.placement.state import Card, NodeState
from dra_driver.api.booking import Refusal
from dra_driver.api.reasons import Reason
from dra_driver.steps import Steps

_CHANGED_IN_THE_FORK = Refusal(Reason.NO_ROOM, "changed in a fork")


class NodeChange(NamedTuple):
    name: str
    before: NodeState | None
    after: NodeState | None


class Snapshot:
    """The nodes, with what is booked on them.

    A fork holds only the nodes that were changed in it, and sees the rest as they are in its
    parent, which it never changes. So forking is free.
    """

    def __init__(
        self, scorer: Scorer, neighbours: Neighbours | None = None, parent: "Snapshot | None" = None
    ) -> None:
        self.scorer = scorer
        self.neighbours = neighbours or Neighbours()
        self._parent = parent
        self._own = Placer(scorer)
        self._forked_from: dict[str, NodeState | None] = {}
        self.changes: deque[NodeChange | PlacedPod] = deque()
        """The nodes that have changed, and the pods that have come or gone, until taken from here."""

    @property
    def node_count(self) -> int:
        return self._parent.node_count if self._parent else len(self._own.nodes)

    def fork(self) -> "Snapshot":
        return Snapshot(self.scorer, self.neighbours, self)

    def is_current(self) -> bool:
        """False for a fork once its parent has changed a node that the fork has changed too."""
        parent = self._parent
        return parent is None or all(parent.node(n) is was for n, was in self._forked_from.items())

    def node(self, name: str) -> NodeState | None:
        own = self._own.nodes.get(name)
        return own if own or self._parent is None else self._parent.node(name)

    def nodes(self) -> list[NodeState]:
        inherited = self._parent.nodes() if self._parent else ()
        return list(({node.name: node for node in inherited} | self._own.nodes).values())

    def models(self) -> list[Card]:
        return self._parent.models() if self._parent else list(self._own.models)

    def put_node(self, node: NodeState) -> None:
        before = self.node(node.name)
        if self._parent:
            self._forked_from.setdefault(node.name, before)
        self._own.update(node)
        self.changes.append(NodeChange(node.name, before, node))

    def drop_node(self, name: str) -> None:
        if before := self._own.nodes.get(name):
            self._own.remove(name)
            self.changes.append(NodeChange(name, before, None))

    def put_pod(self, key: str, placed: PlacedPod | None) -> None:
        """Notes where a pod is. Forks share these notes, so it is not for them."""
        before = self.neighbours.get(key)
        self.neighbours.put(key, placed)
        if before != placed:
            self.changes.extend(filter(None, (before, placed)))

    def place(
        self, demand: Demand, vetoes: Sequence[Veto] = (), among: Collection[str] | None = None
    ) -> Steps[Plan | None]:
        """The best plan for the demand, which is not booked until it is added."""
        if self._parent is None:
            return (yield from self._own.place(demand, vetoes, among))
        if not self._own.nodes:
            return (yield from self._parent.place(demand, vetoes, among))
        own = yield from self._own.place(demand, vetoes, among)
        inherited = yield from self._parent.place(demand, [self._hide_changed, *vetoes], among)
        return min(filter(None, (own, inherited)), key=lambda plan: plan.fit.score, default=None)

    def _hide_changed(self, name: str) -> Refusal | None:
        return _CHANGED_IN_THE_FORK if name in self._own.nodes else None

    def add(self, plan: Plan) -> None:
        """Books a plan that has just been made, here or in a fork of this snapshot."""
        needs = plan.demand.node
        self.put_node(plan.node.after(plan.fit.usages, () if needs.bound else needs.resources))

    def remove(self, plan: Plan) -> None:
        """Takes back a plan that was added at any time before."""
        if node := self.node(plan.node.name):
            usages = list(node.usages)
            for pick in plan.fit.picks:
                usages[pick.gpu] = usages[pick.gpu].minus(pick.share)
            returned = [(name, -amount) for name, amount in plan.demand.node.resources]
            self.put_node(node.after(tuple(usages), returned))
