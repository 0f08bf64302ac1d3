"""Which new nodes would serve each group, and what its pods are worth to the node that gets them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.provisioning import requirements, simulation
from controller.scheduler.provisioning.groups import Bundle, PendingGroup
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Simulator
from controller.scheduler.snapshot import Snapshot
from gpu_core.runtime.steps import Steps

# Even a pod that books nothing takes something of a node.
_LEAST_PART = 0.001


@dataclass(frozen=True, eq=False)
class Candidate:
    """Those of a group's bundles that ask for the same."""

    group: PendingGroup
    bundles: Sequence[Bundle]
    suitable: Sequence[NodeRequirements]
    """On each of these, one of the bundles would fit."""
    worth: float
    """The least that one bundle's part of a node can cost."""
    refused: Collection[NodeRequirements] = ()

    @property
    def is_refused(self) -> bool:
        return bool(self.suitable) and all(required in self.refused for required in self.suitable)

    @property
    def to_ask_for(self) -> Sequence[NodeRequirements]:
        """Those to ask for. A refused one stays as a last resort, as the autoscaler keeps trying."""
        return [
            required for required in self.suitable if required not in self.refused
        ] or self.suitable


def _part_taken(empty: NodeState, after: NodeState) -> float:
    """Of the node's GPUs, CPU or RAM, whichever is most."""
    known = (name for name in ("cpu", "memory") if empty.free.get(name))
    of_others = (1 - after.free[name] / empty.free[name] for name in known)
    return max(_LEAST_PART, after.load, *of_others)


def _alike(group: PendingGroup) -> list[Sequence[Bundle]]:
    if not group.is_gang:
        return [group.bundles]
    groups: dict[object, list[Bundle]] = {}
    for bundle in group.bundles:
        asks = tuple((member.demand, member.workload.asks.rules) for member in bundle)
        groups.setdefault(asks, []).append(bundle)
    return list(groups.values())


class Candidates:
    """Tries groups on an empty node of each shape, during one round."""

    def __init__(
        self, snapshot: Snapshot, shapes: Mapping[str, NodeShape], simulator: Simulator
    ) -> None:
        self._snapshot = snapshot
        self._shapes = shapes
        self._simulator = simulator
        self._domains: dict[str, list[str]] = {}
        self.with_too_many_terms: set[PendingGroup] = set()

    def of(self, group: PendingGroup) -> Steps[list[Candidate]]:
        found = []
        for bundles in _alike(group):
            worths = yield from self._worths(group, bundles[0])
            found.append(Candidate(group, bundles, list(worths), min(worths.values(), default=0)))
        return found

    def _domains_of(self, key: str) -> list[str]:
        if key not in self._domains:
            labels = (node.metadata.labels for node in self._snapshot.neighbours.nodes.values())
            self._domains[key] = sorted({each[key] for each in labels if key in each})
        return self._domains[key]

    def _worths(self, group: PendingGroup, bundle: Bundle) -> Steps[dict[NodeRequirements, float]]:
        if requirements.has_too_many_terms(bundle):
            self.with_too_many_terms.add(group)
            yield
            return {}
        domains, name = {}, simulation.name_of(0)
        for key in requirements.topology_keys(bundle):
            domains[key] = self._domains_of(key)
            yield
        worths = {}
        for shape in self._shapes.values():
            for required in requirements.requirements_for(bundle, shape, domains):
                scratch = self._snapshot.fork()
                simulation.add_node(scratch, name, required, shape)
                fits = yield from self._simulator.place(scratch, group, bundle, name)
                if fits and (after := scratch.node(name)):
                    worths[required] = (shape.price or 0) * _part_taken(shape.empty, after)
                yield
            yield
        return worths
