"""The cluster as a decision sees it, and copies of it in which to try things out."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from controller.scheduler.events import BookingsChanged, Events, NodeChanged, PodMoved
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ChangedNeighbours, Neighbours, PlacedPod
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Spot
from controller.scheduler.placement.placer import Placer, Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.placement.reach import ReachableTypes
from controller.scheduler.placement.scoring import Score, Scorer
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.k8s.objects import Node
from gpu_core.runtime.steps import Steps

_CHANGED_IN_THE_FORK = Refusal(Reason.NO_ROOM, "changed in a fork")


class Snapshot:
    """The nodes, with what is booked on them, and on top of that the room that is reserved.

    Reserved room may overlap what is booked, until that has left. Nothing else then fits there.

    A fork has only the nodes that were changed in it, and sees the rest as they are in its
    parent, which it never changes. So forking is free.
    """

    def __init__(
        self,
        scorer: Scorer,
        neighbours: Neighbours | None = None,
        events: Events | None = None,
        parent: "Snapshot | None" = None,
    ) -> None:
        self.scorer = scorer
        self.events = events or Events()
        """It hears of each change, unless that is made in a fork."""
        self.neighbours = neighbours or Neighbours()
        self._parent = parent
        self._shares_neighbours = parent is not None
        self._own = Placer(scorer)
        self._forked_from: dict[str, NodeState | None] = {}
        self.reserved: dict[str, dict[str, Sequence[Spot]]] = {}
        """By node, and then by the workload that it is reserved for."""
        self.with_unused_claims: set[str] = set()
        """The nodes that have a claim which no pod uses, and which is therefore about to be freed."""
        self._without_reservations: dict[str, NodeState] = {}
        self.reachable: ReachableTypes = parent.reachable if parent else ReachableTypes(self.nodes)
        if parent is None:
            self.events.subscribe(NodeChanged, lambda c: self.reachable.note(c.before, c.after))

    @property
    def node_count(self) -> int:
        return self._parent.node_count if self._parent else len(self._own.nodes)

    def fork(self) -> "Snapshot":
        return Snapshot(self.scorer, self.neighbours, self.events, self)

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

    def named_nodes(self) -> list[tuple[str, NodeState]]:
        """Not for forks."""
        return list(self._own.nodes.items())

    def models(self) -> list[GpuInfo]:
        return self._parent.models() if self._parent else list(self._own.models)

    def model_counts(self) -> dict[GpuInfo, int]:
        """How many GPUs there are of each model. Not for forks."""
        return dict(self._own.models)

    def booked(self, name: str) -> NodeState | None:
        """The node without the room that is reserved on it. Not for forks."""
        return self._without_reservations.get(name) or self._own.nodes.get(name)

    def reserved_on(self, name: str) -> list[Spot]:
        return [spot for spots in self.reserved.get(name, {}).values() for spot in spots]

    def put_node(self, node: NodeState) -> None:
        """Takes what is booked. A fork takes the node as it is to be seen."""
        name, before = node.name, self.node(node.name)
        if self._parent:
            self._forked_from.setdefault(name, before)
            self._own.update(node)
            return
        self.events.publish(BookingsChanged(self._without_reservations.pop(name, before), node))
        if name in self.reserved:
            self._without_reservations[name], node = node, node.plus(self.reserved_on(name))
        self._own.update(node)
        self.events.publish(NodeChanged(name, before, node))

    def drop_node(self, name: str) -> None:
        if before := self._own.nodes.get(name):
            self.events.publish(BookingsChanged(self._without_reservations.pop(name, before), None))
            self._own.remove(name)
            self.events.publish(NodeChanged(name, before, None))

    def rebuild(self, name: str, node: NodeState | None) -> None:
        """Takes a node that has been built anew from its claims and its pods, or None if it has gone."""
        self.with_unused_claims.discard(name)
        if node is None:
            self.drop_node(name)
            return
        self.put_node(node)
        if not all(map(self.neighbours.is_used, (*node.claims, *node.others.claims))):
            self.with_unused_claims.add(name)

    def invent_node(self, node: Node, state: NodeState) -> None:
        """Adds to a fork a node that does not exist, so that pods' rules see it too."""
        self._own_neighbours().add_node(node)
        self.put_node(state)

    def reserve(self, name: str, owner: str, spots: Sequence[Spot]) -> None:
        """Sets the room that is reserved for one workload on one node."""
        others = {key: kept for key, kept in self.reserved.pop(name, {}).items() if key != owner}
        if others or spots:
            self.reserved[name] = others | ({owner: spots} if spots else {})
        self.renew(name)

    def renew(self, name: str) -> None:
        """Gives the node a new state, so that nothing remembered of its old one is used."""
        if node := self.booked(name):
            self.put_node(dataclasses.replace(node))

    def put_pod(self, key: str, placed: PlacedPod | None) -> None:
        """Notes where a pod is. Its room is not booked by this."""
        before = self._own_neighbours().get(key)
        self.neighbours.put(key, placed)
        if self._parent is None and before != placed:
            for pod in filter(None, (before, placed)):
                self.events.publish(PodMoved(pod))

    def _own_neighbours(self) -> Neighbours:
        if self._shares_neighbours:
            self.neighbours, self._shares_neighbours = ChangedNeighbours(self.neighbours), False
        return self.neighbours

    def take(self, spots: Iterable[Spot]) -> None:
        """Books spots in a fork, whether or not they fit."""
        for node, here in self._by_node(spots):
            self.put_node(node.plus(here))

    def free(self, spots: Iterable[Spot]) -> None:
        """Frees spots in a fork."""
        for node, here in self._by_node(spots):
            self.put_node(node.minus(here))

    def _by_node(self, spots: Iterable[Spot]) -> list[tuple[NodeState, list[Spot]]]:
        groups: dict[str, list[Spot]] = {}
        for spot in spots:
            groups.setdefault(spot.node, []).append(spot)
        return [(node, here) for name, here in groups.items() if (node := self.node(name))]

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

    def scores(self, demand: Demand, among: Collection[str] | None) -> Steps[dict[str, Score]]:
        """Every node on which an unpinned demand fits, with how well it packs there."""
        found = (yield from self._parent.scores(demand, among)) if self._parent else {}
        for name in self._own.nodes if found else ():
            found.pop(name, None)
        own = yield from self._own.scores(demand, among)
        return found | own if found else own

    def _hide_changed(self, name: str) -> Refusal | None:
        return _CHANGED_IN_THE_FORK if name in self._own.nodes else None

    def add(
        self, plan: Plan, claim_keys: Sequence[str] = (), *, is_unevictable: bool = False
    ) -> None:
        """Books a plan that has just been made, here or in a fork of this snapshot."""
        needs, name = plan.demand.node, plan.node.name
        node = plan.node.after(plan.fit.occupancies, () if needs.bound else needs.resources)
        if plan.fit.others:
            node = node.plus([Spot(name, devices=plan.other_devices)])
        if name in self.reserved:
            node = node.minus(self.reserved_on(name))
        if claim_keys and (known := self.node(name)):
            own = {key: shares for n, key in enumerate(claim_keys) if (shares := plan.booked(n))}
            node = dataclasses.replace(node, claims={**known.claims, **own})
        if is_unevictable:
            node = dataclasses.replace(node, unevictable=node.unevictable + plan.booked())
        self.put_node(node)

    def rebook(
        self, name: str, claim_key: str, shares: tuple[Booked, ...], *, is_unevictable: bool = False
    ) -> None:
        """Gives a claim other shares on its node, as its pod is suspended or resumed."""
        if node := self.booked(name):
            node = node.minus([Spot(name, node.claims.get(claim_key, ()))])
            node, claims = node.plus([Spot(name, shares)]), {**node.claims, claim_key: shares}
            unevictable = node.unevictable + shares if is_unevictable else node.unevictable
            self.put_node(dataclasses.replace(node, claims=claims, unevictable=unevictable))

    def remove(self, plan: Plan, claim_keys: Collection[str] = ()) -> None:
        """Takes back a plan that was added at any time before."""
        if node := self.booked(plan.node.name):
            claims = {key: shares for key, shares in node.claims.items() if key not in claim_keys}
            self.put_node(dataclasses.replace(node.minus([plan.spot]), claims=claims))
