"""Packs waiting workloads onto as few new nodes as it can find, of the shapes that cost least.

It is greedy. Each new node is opened for the workload that is next in the queue, as it would be if
those that are packed had started. Every offering that would suit that workload is filled on trial,
the largest pods first, and the one that costs least for what it takes is chosen.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.provisioning import simulation
from controller.scheduler.provisioning.candidates import Candidate
from controller.scheduler.provisioning.groups import PendingGroup, next_group
from controller.scheduler.provisioning.placeholders import Placeholder
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.provisioning.simulation import Simulator
from controller.scheduler.quota import accounts
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Assignment
from gpu_core.runtime.steps import Steps

_MAX_NARROWER = 8
_Spendings = Mapping[str, Spending]
"""What the packed pods would add, by tenant."""


def _largest_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: -candidate.worth)


class Offering(NamedTuple):
    """A node that could be had: by a placeholder that exists, or by a new one."""

    required: NodeRequirements
    is_refused: bool
    placeholder: Placeholder | None = None

    def suits(self, candidate: Candidate) -> bool:
        """Nobody is made to wait on a refusal that other requirements would avoid."""
        if self.is_refused:
            return candidate.is_refused and self.required in candidate.to_ask_for
        return any(map(self.required.serves, candidate.suitable))


@dataclass(frozen=True)
class PlannedNode:
    """A node to ask for, and the pods that it is for."""

    offering: Offering
    name: str
    """In the trial."""
    assignments: tuple[Assignment, ...] = ()
    groups: frozenset[PendingGroup] = frozenset()


@dataclass(frozen=True)
class _Filling:
    """A node with more pods on it, and what is then left to pack and to spend."""

    node: PlannedNode
    spending: _Spendings
    taken: Mapping[Candidate, int] = field(default_factory=dict)
    """How many of each candidate's bundles are packed, on this node and all before."""
    worth: float = 0


@dataclass
class Packing:
    """The nodes that are planned so far. `trial` has them too, with their pods booked."""

    shapes: Mapping[str, NodeShape]
    most: int
    """Of planned nodes."""
    simulator: Simulator
    trial: Snapshot
    state: ClusterState
    spare: list[Offering]
    """For the placeholders that no planned node has taken yet."""
    spending: _Spendings = field(default_factory=dict)
    nodes: list[PlannedNode] = field(default_factory=list)
    kept: dict[str, PendingGroup] = field(default_factory=dict)
    """The live nodes that gangs count on while they wait for the rest."""
    taken: Mapping[Candidate, int] = field(default_factory=dict)
    over_cap: set[PendingGroup] = field(default_factory=set)

    def pack(self, groups: Sequence[Sequence[Candidate]]) -> Steps[None]:
        """Packs as many as the limits allow. Each group comes as the list of its candidates."""
        lone = _largest_first(own[0] for own in groups if not own[0].group.is_gang)
        yield from self._top_up(lone)
        left = list(groups)
        while left:
            if (own := self._next(left))[0].group.is_gang:
                count = len(self.nodes)
                yield from self._add_gang(own[0].group, own)
                yield from self._top_up(lone, count)
            elif self._is_left(own[0]) and (yield from self._open(own[0], lone)):
                continue
            left.remove(own)
            yield

    def _next(self, groups: Iterable[Sequence[Candidate]]) -> Sequence[Candidate]:
        spent = {tenant: spending.cost for tenant, spending in self.spending.items()}
        listed = list(groups)
        return listed[next_group([own[0].group for own in listed], spent, self.state)]

    def _spend(
        self, before: _Spendings, group: PendingGroup, assignments: Iterable[Assignment]
    ) -> _Spendings | None:
        """None if the assignments would pass a limit."""
        spending = before.get(group.tenant, Spending())
        for workload, plan in assignments:
            spending = spending.with_plan(plan, workload.asks.charge)
        account, teams = self.state.quota.to_provision(group.team), self.state.teams
        if group.team.has_limit and len(group.team.levels) > 1:
            others = ((teams.named(t), s.cost) for t, s in before.items() if t != group.tenant)
            account = account.changed(accounts.by_level(others))
        if not self.state.quota.may_buy_for(account, spending):
            return None
        return {**before, group.tenant: spending}

    def _add_gang(self, group: PendingGroup, candidates: Sequence[Candidate]) -> Steps[None]:
        """Packs all of a gang or none. It takes what room the live nodes have before it asks for more."""
        attempt = dataclasses.replace(
            self, trial=self.trial.fork(), spare=list(self.spare), nodes=list(self.nodes)
        )
        if group.reservation:
            group.reservation.lift_in(attempt.trial)
        group.window.close_in(attempt.trial)
        on_live = yield from attempt._fill_live(candidates)
        yield from attempt._top_up(largest_first := _largest_first(candidates))
        for candidate in candidates:
            while attempt._is_left(candidate) and (
                yield from attempt._open(candidate, largest_first)
            ):
                pass
        is_whole = not any(map(attempt._is_left, candidates))
        if is_whole and any(group in node.groups for node in attempt.nodes):
            for assignment in on_live:
                assignment.come(self.trial)
                self.kept[assignment.node] = group
            for position, node in enumerate(attempt.nodes):
                self._put(position, node)
            self.spare, self.spending = attempt.spare, attempt.spending

    def _top_up(self, candidates: Sequence[Candidate], start: int = 0) -> Steps[None]:
        """Fills the room that is left on the planned nodes, from this one on."""
        for position, node in enumerate(self.nodes[start:], start):
            self._take(position, (yield from self._filled(node, candidates)))

    def _is_left(self, candidate: Candidate) -> bool:
        return self.taken.get(candidate, 0) < len(candidate.bundles)

    def _fill_live(self, candidates: Iterable[Candidate]) -> Steps[list[Assignment]]:
        placed = []
        for candidate in candidates:
            for count, bundle in enumerate(candidate.bundles, 1):
                assignments = yield from self.simulator.place(self.trial, candidate.group, bundle)
                spending = self._spend(self.spending, candidate.group, assignments)
                if not assignments or spending is None:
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
            self._new_offerings(first, others),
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

    def _new_offerings(self, first: Candidate, others: Sequence[Candidate]) -> list[Offering]:
        """Its own offerings, and a few narrower ones that would let others share the node."""
        waiting = (other for other in others if self._is_left(other) and not other.is_refused)
        narrower = dict.fromkeys(
            required
            for other in waiting
            for required in other.to_ask_for
            if required.rules
            and required not in first.to_ask_for
            and any(map(required.serves, first.to_ask_for))
        )
        return [
            *(Offering(required, first.is_refused) for required in first.to_ask_for),
            *(Offering(required, False) for required in list(narrower)[:_MAX_NARROWER]),
        ]

    def _cost(self, filling: _Filling) -> tuple[float, float]:
        """Between equal costs, the node that holds more wins."""
        price = self.shapes[filling.node.offering.required.shape].price or 0
        return round(math.log(price / filling.worth), 2), -filling.worth

    def _filled(
        self, node: PlannedNode, candidates: Collection[Candidate], first: Candidate | None = None
    ) -> Steps[_Filling]:
        """With `first`, the node is new and stays empty unless one of that candidate's bundles fits."""
        scratch, required = self.trial.fork(), node.offering.required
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
        if count == len(candidate.bundles):
            return None
        bundle = candidate.bundles[count]
        assignments = yield from self.simulator.place(scratch, group, bundle, node.name)
        yield
        spending = self._spend(filling.spending, group, assignments) if assignments else None
        if spending is None:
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
