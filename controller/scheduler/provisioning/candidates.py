"""Which orders would serve each need, and what its pods are worth to the node that gets them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.provisioning import requirements, simulation
from controller.scheduler.provisioning.groups import Bundle, Need
from controller.scheduler.provisioning.requirements import Order
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Placings
from controller.scheduler.snapshot import Snapshot
from gpu_core.runtime.steps import Steps

# Even a pod that books nothing takes something of a node.
_LEAST_PART = 0.001


@dataclass(frozen=True, eq=False)
class Candidate:
    """Those of a need's bundles that ask for the same."""

    need: Need
    bundles: Sequence[Bundle]
    all_orders: Sequence[Order]
    """On each of these, one of the bundles would fit."""
    worth: float
    """The least that one bundle's part of a node can cost."""
    refused: Collection[Order] = ()

    @property
    def is_refused(self) -> bool:
        return bool(self.all_orders) and all(order in self.refused for order in self.all_orders)

    @property
    def orders(self) -> Sequence[Order]:
        """Those to ask for. A refused one stays as a last resort, as the autoscaler keeps trying."""
        return [order for order in self.all_orders if order not in self.refused] or self.all_orders


def _part_taken(empty: NodeState, after: NodeState) -> float:
    """Of the node's GPUs, CPU or RAM, whichever is most."""
    known = (name for name in ("cpu", "memory") if empty.free.get(name))
    of_others = (1 - after.free[name] / empty.free[name] for name in known)
    return max(_LEAST_PART, after.load, *of_others)


def _alike(need: Need) -> list[Sequence[Bundle]]:
    if not need.is_gang:
        return [need.bundles]
    groups: dict[object, list[Bundle]] = {}
    for bundle in need.bundles:
        asks = tuple((member.demand, member.workload.ask.rules) for member in bundle)
        groups.setdefault(asks, []).append(bundle)
    return list(groups.values())


class Candidates:
    """For one round."""

    def __init__(
        self, snapshot: Snapshot, shapes: Mapping[str, NodeShape], placings: Placings
    ) -> None:
        self._snapshot = snapshot
        self._shapes = shapes
        self._placings = placings
        self._domains: dict[str, list[str]] = {}
        self.with_too_many_terms: set[Need] = set()

    def of(self, need: Need) -> Steps[list[Candidate]]:
        found = []
        for bundles in _alike(need):
            worths = yield from self._worths(need, bundles[0])
            found.append(Candidate(need, bundles, list(worths), min(worths.values(), default=0)))
        return found

    def _domains_of(self, key: str) -> list[str]:
        if key not in self._domains:
            labels = (node.metadata.labels for node in self._snapshot.neighbours.nodes.values())
            self._domains[key] = sorted({each[key] for each in labels if key in each})
        return self._domains[key]

    def _worths(self, need: Need, bundle: Bundle) -> Steps[dict[Order, float]]:
        if requirements.has_too_many_terms(bundle):
            self.with_too_many_terms.add(need)
            yield
            return {}
        domains, name = {}, simulation.name_of(0)
        for key in requirements.topology_keys(bundle):
            domains[key] = self._domains_of(key)
            yield
        worths = {}
        for shape in self._shapes.values():
            for order in requirements.orders_for(bundle, shape, domains):
                scratch = simulation.fork_of(self._snapshot)
                simulation.add_node(scratch, name, order, shape)
                fits = yield from self._placings.on_imagined(scratch, need, bundle, name)
                if fits and (after := scratch.node(name)):
                    worths[order] = (shape.price or 0) * _part_taken(shape.empty, after)
                yield
            yield
        return worths
