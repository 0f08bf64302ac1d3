"""Packs waiting workloads onto as few new nodes as it can find, of the shapes that cost least.

It is greedy. Each new node is opened for the first workload of the team whose turn it is. Every
order that would suit that workload is filled on trial, the largest pods first, and the one that
costs least for what it holds is taken.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.preemption.draft import Arrival
from controller.scheduler.provisioning import simulation
from controller.scheduler.provisioning.candidates import Candidate
from controller.scheduler.provisioning.groups import Need
from controller.scheduler.provisioning.placeholders import Placeholder
from controller.scheduler.provisioning.requirements import Order
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Placings
from controller.scheduler.provisioning.spending import Spending
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import View
from gpu_core.runtime.steps import Steps

_MAX_OTHERS_ORDERS = 8


class Slot(NamedTuple):
    """A node that could be had: by a placeholder that exists, or by a new one."""

    order: Order
    is_refused: bool
    placeholder: Placeholder | None = None

    def suits(self, candidate: Candidate) -> bool:
        """Nobody is made to wait on a refusal that another order, or another's rule, would avoid."""
        if self.is_refused:
            return candidate.is_refused and self.order in candidate.orders
        return any(map(self.order.serves, candidate.all_orders))


@dataclass(frozen=True)
class WantedNode:
    slot: Slot
    name: str
    """In the trial."""
    arrivals: tuple[Arrival, ...] = ()
    needs: frozenset[Need] = frozenset()


@dataclass(frozen=True)
class _Filling:
    """A node with more pods on it, and what is then left to pack and to spend."""

    node: WantedNode
    spending: Spending
    taken: Mapping[Candidate, int] = field(default_factory=dict)
    """How many of each candidate's bundles are packed, on this node and all before."""
    worth: float = 0


@dataclass
class Packing:
    """`trial` is a fork of the snapshot that has the wanted nodes, with their pods booked."""

    shapes: Mapping[str, NodeShape]
    most: int
    """Of wanted nodes."""
    placings: Placings
    trial: Snapshot
    spending: Spending
    spare: list[Slot]
    """For the placeholders that no wanted node has taken yet."""
    nodes: list[WantedNode] = field(default_factory=list)
    kept: dict[str, Need] = field(default_factory=dict)
    """The live nodes that gangs count on while they wait for the rest."""
    taken: Mapping[Candidate, int] = field(default_factory=dict)
    over_cap: set[Need] = field(default_factory=set)

    @classmethod
    def begin(
        cls, view: View, shapes: Mapping[str, NodeShape], placings: Placings, spare: Iterable[Slot]
    ) -> "Packing":
        most, trial = view.tuning.autoscaler.max_placeholders, simulation.fork_of(view.snapshot)
        return cls(shapes, most, placings, trial, Spending.of(view), list(spare))

    def add_gang(self, need: Need, candidates: Sequence[Candidate]) -> Steps[None]:
        """All of it or none. It takes what room the live nodes have before it asks for more."""
        attempt = dataclasses.replace(
            self,
            trial=simulation.fork_of(self.trial),
            spare=list(self.spare),
            nodes=list(self.nodes),
        )
        if need.hold:
            need.hold.lift_in(attempt.trial)
        on_live = yield from attempt._fill_live(candidates)
        yield from attempt.add(candidates)
        is_whole = not any(map(attempt._is_left, candidates))
        if is_whole and any(need in node.needs for node in attempt.nodes):
            for arrival in on_live:
                arrival.come(self.trial)
                self.kept[arrival.plan.node.name] = need
            for position, node in enumerate(attempt.nodes):
                self._put(position, node)
            self.spare, self.spending = attempt.spare, attempt.spending

    def add(self, candidates: Sequence[Candidate]) -> Steps[None]:
        """As many as the limits allow."""
        largest_first = sorted(candidates, key=lambda candidate: -candidate.worth)
        for position, node in enumerate(self.nodes):
            self._take(position, (yield from self._filled(node, largest_first)))
        by_team: dict[str, deque[Candidate]] = {}
        for candidate in candidates:
            by_team.setdefault(candidate.need.team, deque()).append(candidate)
        turns = deque(by_team.values())
        while turns:
            own = turns.popleft()
            while own and not (
                self._is_left(own[0]) and (yield from self._open(own[0], largest_first))
            ):
                own.popleft()
            if own:
                turns.append(own)

    def _is_left(self, candidate: Candidate) -> bool:
        return self.taken.get(candidate, 0) < len(candidate.bundles)

    def _fill_live(self, candidates: Iterable[Candidate]) -> Steps[list[Arrival]]:
        placed = []
        for candidate in candidates:
            for count, bundle in enumerate(candidate.bundles, 1):
                arrivals = yield from self.placings.on_live(self.trial, candidate.need, bundle)
                if not arrivals or (spending := self.spending.plus(arrivals)) is None:
                    break
                self.spending, self.taken = spending, {**self.taken, candidate: count}
                placed += arrivals
        return placed

    def _open(self, first: Candidate, others: Sequence[Candidate]) -> Steps[bool]:
        """Returns whether it has added a node for this candidate."""
        position = len(self.nodes)
        existing = {(s.order, s.is_refused): s for s in reversed(self.spare) if s.suits(first)}
        # A node that has been asked for already is likely to come, so it is used before any other.
        for slots in (
            [slot for slot in existing.values() if not slot.is_refused],
            [slot for slot in existing.values() if slot.is_refused],
            self._new_slots(first, others),
        ):
            fillings = []
            for slot in slots:
                node = WantedNode(slot, simulation.name_of(position))
                rest = others if position < self.most else ()
                filling = yield from self._filled(node, rest, first)
                if filling.node.arrivals:
                    fillings.append(filling)
            if fillings and position >= self.most:
                self.over_cap.add(first.need)
                return False
            if fillings:
                self._take(position, min(fillings, key=self._cost))
                return True
        return False

    def _new_slots(self, first: Candidate, others: Sequence[Candidate]) -> list[Slot]:
        """Its own orders, and a few narrower ones that would let others share the node."""
        waiting = (other for other in others if self._is_left(other) and not other.is_refused)
        narrower = dict.fromkeys(
            order
            for other in waiting
            for order in other.orders
            if order.rules and order not in first.orders and any(map(order.serves, first.orders))
        )
        return [
            *(Slot(order, first.is_refused) for order in first.orders),
            *(Slot(order, False) for order in list(narrower)[:_MAX_OTHERS_ORDERS]),
        ]

    def _cost(self, filling: _Filling) -> tuple[float, float]:
        """Between equal costs, the node that holds more wins."""
        price = self.shapes[filling.node.slot.order.shape].price or 0
        return round(math.log(price / filling.worth), 2), -filling.worth

    def _filled(
        self, node: WantedNode, candidates: Collection[Candidate], first: Candidate | None = None
    ) -> Steps[_Filling]:
        """With `first`, the node is new and stays empty unless one of that candidate's bundles fits."""
        scratch, order = simulation.fork_of(self.trial), node.slot.order
        filling = _Filling(node, self.spending, self.taken)
        if first:
            simulation.add_node(scratch, node.name, order, self.shapes[order.shape])
            if (seeded := (yield from self._one_more(scratch, filling, first))) is None:
                return filling
            filling = seeded
        for candidate in filter(node.slot.suits, candidates):
            while more := (yield from self._one_more(scratch, filling, candidate)):
                filling = more
            yield
        return filling

    def _one_more(
        self, scratch: Snapshot, filling: _Filling, candidate: Candidate
    ) -> Steps[_Filling | None]:
        node, count, need = filling.node, filling.taken.get(candidate, 0), candidate.need
        if count == len(candidate.bundles):
            return None
        bundle = candidate.bundles[count]
        arrivals = yield from self.placings.on_imagined(scratch, need, bundle, node.name)
        yield
        if not arrivals or (spending := filling.spending.plus(arrivals)) is None:
            for arrival in arrivals:
                arrival.leave(scratch)
            return None
        fuller = WantedNode(node.slot, node.name, (*node.arrivals, *arrivals), node.needs | {need})
        taken = {**filling.taken, candidate: count + 1}
        return _Filling(fuller, spending, taken, filling.worth + candidate.worth)

    def _take(self, position: int, filling: _Filling) -> None:
        if position == len(self.nodes) and filling.node.slot.placeholder:
            self.spare.remove(filling.node.slot)
        self._put(position, filling.node)
        self.spending, self.taken = filling.spending, filling.taken

    def _put(self, position: int, node: WantedNode) -> None:
        """Books in the trial what the node has gained."""
        if position == len(self.nodes):
            order = node.slot.order
            simulation.add_node(self.trial, node.name, order, self.shapes[order.shape])
            self.nodes.append(WantedNode(node.slot, node.name))
        for arrival in node.arrivals[len(self.nodes[position].arrivals) :]:
            arrival.come(self.trial)
        self.nodes[position] = node
