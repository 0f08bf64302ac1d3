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

from controller.scheduler.preemption.draft import Assignment
from controller.scheduler.provisioning import simulation
from controller.scheduler.provisioning.candidates import Candidate
from controller.scheduler.provisioning.groups import PendingGroup
from controller.scheduler.provisioning.placeholders import Placeholder
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Simulator
from controller.scheduler.provisioning.spending import Spending
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from gpu_core.runtime.steps import Steps

_MAX_OTHERS_ORDERS = 8


class Offering(NamedTuple):
    """A node that could be had: by a placeholder that exists, or by a new one."""

    required: NodeRequirements
    is_refused: bool
    placeholder: Placeholder | None = None

    def suits(self, candidate: Candidate) -> bool:
        """Nobody is made to wait on a refusal that another order, or another's rule, would avoid."""
        if self.is_refused:
            return candidate.is_refused and self.required in candidate.requirement_sets
        return any(map(self.required.serves, candidate.all_requirement_sets))


@dataclass(frozen=True)
class PlannedNode:
    offering: Offering
    name: str
    """In the trial."""
    assignments: tuple[Assignment, ...] = ()
    groups: frozenset[PendingGroup] = frozenset()


@dataclass(frozen=True)
class _Filling:
    """A node with more pods on it, and what is then left to pack and to spend."""

    node: PlannedNode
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
    simulator: Simulator
    trial: Snapshot
    spending: Spending
    spare: list[Offering]
    """For the placeholders that no wanted node has taken yet."""
    nodes: list[PlannedNode] = field(default_factory=list)
    kept: dict[str, PendingGroup] = field(default_factory=dict)
    """The live nodes that gangs count on while they wait for the rest."""
    taken: Mapping[Candidate, int] = field(default_factory=dict)
    over_cap: set[PendingGroup] = field(default_factory=set)

    @classmethod
    def begin(
        cls,
        state: ClusterState,
        shapes: Mapping[str, NodeShape],
        simulator: Simulator,
        spare: Iterable[Offering],
    ) -> "Packing":
        most, trial = state.tuning.autoscaler.max_placeholders, simulation.fork_of(state.snapshot)
        return cls(shapes, most, simulator, trial, Spending.of(state), list(spare))

    def add_gang(self, group: PendingGroup, candidates: Sequence[Candidate]) -> Steps[None]:
        """All of it or none. It takes what room the live nodes have before it asks for more."""
        attempt = dataclasses.replace(
            self,
            trial=simulation.fork_of(self.trial),
            spare=list(self.spare),
            nodes=list(self.nodes),
        )
        if group.reservation:
            group.reservation.lift_in(attempt.trial)
        on_live = yield from attempt._fill_live(candidates)
        yield from attempt.add(candidates)
        is_whole = not any(map(attempt._is_left, candidates))
        if is_whole and any(group in node.groups for node in attempt.nodes):
            for assignment in on_live:
                assignment.come(self.trial)
                self.kept[assignment.plan.node.name] = group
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
            by_team.setdefault(candidate.group.team, deque()).append(candidate)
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
        return self.taken.get(candidate, 0) < len(candidate.colocated_sets)

    def _fill_live(self, candidates: Iterable[Candidate]) -> Steps[list[Assignment]]:
        placed = []
        for candidate in candidates:
            for count, colocated in enumerate(candidate.colocated_sets, 1):
                assignments = yield from self.simulator.on_live(
                    self.trial, candidate.group, colocated
                )
                if not assignments or (spending := self.spending.plus(assignments)) is None:
                    break
                self.spending, self.taken = spending, {**self.taken, candidate: count}
                placed += assignments
        return placed

    def _open(self, first: Candidate, others: Sequence[Candidate]) -> Steps[bool]:
        """Returns whether it has added a node for this candidate."""
        position = len(self.nodes)
        existing = {(s.required, s.is_refused): s for s in reversed(self.spare) if s.suits(first)}
        # A node that has been asked for already is likely to come, so it is used before any other.
        for offerings in (
            [offering for offering in existing.values() if not offering.is_refused],
            [offering for offering in existing.values() if offering.is_refused],
            self._new_slots(first, others),
        ):
            fillings = []
            for offering in offerings:
                node = PlannedNode(offering, simulation.name_of(position))
                rest = others if position < self.most else ()
                filling = yield from self._filled(node, rest, first)
                if filling.node.assignments:
                    fillings.append(filling)
            if fillings and position >= self.most:
                self.over_cap.add(first.group)
                return False
            if fillings:
                self._take(position, min(fillings, key=self._cost))
                return True
        return False

    def _new_slots(self, first: Candidate, others: Sequence[Candidate]) -> list[Offering]:
        """Its own orders, and a few narrower ones that would let others share the node."""
        waiting = (other for other in others if self._is_left(other) and not other.is_refused)
        narrower = dict.fromkeys(
            required
            for other in waiting
            for required in other.requirement_sets
            if required.rules
            and required not in first.requirement_sets
            and any(map(required.serves, first.requirement_sets))
        )
        return [
            *(Offering(required, first.is_refused) for required in first.requirement_sets),
            *(Offering(required, False) for required in list(narrower)[:_MAX_OTHERS_ORDERS]),
        ]

    def _cost(self, filling: _Filling) -> tuple[float, float]:
        """Between equal costs, the node that holds more wins."""
        price = self.shapes[filling.node.offering.required.shape].price or 0
        return round(math.log(price / filling.worth), 2), -filling.worth

    def _filled(
        self, node: PlannedNode, candidates: Collection[Candidate], first: Candidate | None = None
    ) -> Steps[_Filling]:
        """With `first`, the node is new and stays empty unless one of that candidate's bundles fits."""
        scratch, required = simulation.fork_of(self.trial), node.offering.required
        filling = _Filling(node, self.spending, self.taken)
        if first:
            simulation.add_node(scratch, node.name, required, self.shapes[required.shape])
            if (seeded := (yield from self._one_more(scratch, filling, first))) is None:
                return filling
            filling = seeded
        for candidate in filter(node.offering.suits, candidates):
            while more := (yield from self._one_more(scratch, filling, candidate)):
                filling = more
            yield
        return filling

    def _one_more(
        self, scratch: Snapshot, filling: _Filling, candidate: Candidate
    ) -> Steps[_Filling | None]:
        node, count, group = filling.node, filling.taken.get(candidate, 0), candidate.group
        if count == len(candidate.colocated_sets):
            return None
        colocated = candidate.colocated_sets[count]
        assignments = yield from self.simulator.on_simulated(scratch, group, colocated, node.name)
        yield
        if not assignments or (spending := filling.spending.plus(assignments)) is None:
            for assignment in assignments:
                assignment.leave(scratch)
            return None
        fuller = PlannedNode(
            node.offering, node.name, (*node.assignments, *assignments), node.groups | {group}
        )
        taken = {**filling.taken, candidate: count + 1}
        return _Filling(fuller, spending, taken, filling.worth + candidate.worth)

    def _take(self, position: int, filling: _Filling) -> None:
        if position == len(self.nodes) and filling.node.offering.placeholder:
            self.spare.remove(filling.node.offering)
        self._put(position, filling.node)
        self.spending, self.taken = filling.spending, filling.taken

    def _put(self, position: int, node: PlannedNode) -> None:
        """Books in the trial what the node has gained."""
        if position == len(self.nodes):
            required = node.offering.required
            simulation.add_node(self.trial, node.name, required, self.shapes[required.shape])
            self.nodes.append(PlannedNode(node.offering, node.name))
        for assignment in node.assignments[len(self.nodes[position].assignments) :]:
            assignment.come(self.trial)
        self.nodes[position] = node
