"""Tries pods out on nodes that do not exist yet, with the ordinary placer and the pods' own rules."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable

from controller.scheduler import vetoes
from controller.scheduler.gangs import Member
from controller.scheduler.placement import placer
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ChangedNeighbours
from controller.scheduler.placement.placer import Plan
from controller.scheduler.preemption.draft import Assignment
from controller.scheduler.provisioning.groups import ColocatedPods, PendingGroup
from controller.scheduler.provisioning.requirements import UNKNOWN, NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.snapshot import Snapshot
from gpu_core import names
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Metadata, Node, NodeSpec
from gpu_core.runtime.steps import Steps

# A team whose placings take more steps than this, over what any may take, waits for the next round.
_FREE_STEPS = 100
_MAX_STEPS = 30_000
_SIMULATED = Refusal(Reason.NO_ROOM, "not a live node")


def fork_of(snapshot: Snapshot) -> Snapshot:
    """A fork whose neighbours can be told of more nodes."""
    trial = snapshot.fork()
    trial.neighbours = ChangedNeighbours(snapshot.neighbours)
    return trial


def name_of(number: int) -> str:
    return f"{UNKNOWN}:{number}"


def add_node(trial: Snapshot, name: str, required: NodeRequirements, shape: NodeShape) -> None:
    """Adds an empty node to a fork that `fork_of` has made."""
    labels = {**required.labels(), **shape.empty.labels, names.HOSTNAME: name}
    node = Node(
        metadata=Metadata(name=name, labels=labels), spec=NodeSpec(taints=shape.empty.taints)
    )
    trial.neighbours.nodes = {**trial.neighbours.nodes, name: node}
    trial.put_node(dataclasses.replace(shape.empty, name=name, labels=labels))


@functools.lru_cache(maxsize=1024)
def _on_any_labels(demand: Demand) -> Demand:
    """The order stands for the selectors, and nothing tells which features a new kubelet has."""
    groups = dataclasses.replace(demand.node, selectors=(), features=frozenset())
    return dataclasses.replace(demand, node=groups)


def _only_live(name: str) -> Refusal | None:
    return _SIMULATED if name.startswith(UNKNOWN) else None


def _on_simulated(trial: Snapshot, member: Member, name: str) -> Steps[Plan | None]:
    node = trial.node(name)
    assert node
    plan = yield from placer.place_on(trial.scorer, node, _on_any_labels(member.demand))
    if plan is None:
        return None
    barred = yield from vetoes.all_for(member.workload, trial.neighbours)
    return None if any(veto(name) for veto in barred) else plan


def _on_live(trial: Snapshot, member: Member, name: str) -> Steps[Plan | None]:
    barred = yield from vetoes.all_for(member.workload, trial.neighbours)
    return (yield from trial.place(member.demand, [_only_live, *barred], [name] if name else None))


class Simulator:
    """For one round. It bounds the work that one team's selectors and constraints can cause."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()

    def on_simulated(
        self, trial: Snapshot, group: PendingGroup, colocated: ColocatedPods, name: str
    ) -> Steps[list[Assignment]]:
        """Books the bundle in the trial. Empty if it does not fit."""
        return self._place(trial, group, colocated, name, _on_simulated)

    def on_live(
        self, trial: Snapshot, group: PendingGroup, colocated: ColocatedPods
    ) -> Steps[list[Assignment]]:
        return self._place(trial, group, colocated, "", _on_live)

    def _place(
        self,
        trial: Snapshot,
        group: PendingGroup,
        colocated: ColocatedPods,
        name: str,
        place: Callable[[Snapshot, Member, str], Steps[Plan | None]],
    ) -> Steps[list[Assignment]]:
        assignments: list[Assignment] = []
        for member in colocated:
            plan = yield from self._counted(place(trial, member, name), group.team)
            if plan is None:
                for assignment in assignments:
                    assignment.leave(trial)
                return []
            assignments.append(Assignment(member.workload, plan))
            assignments[-1].come(trial)
            name = plan.node.name
        return assignments

    def is_over_limit(self, group: PendingGroup) -> bool:
        return self._steps[group.team] > _MAX_STEPS

    def _counted(self, steps: Steps[Plan | None], team: str) -> Steps[Plan | None]:
        taken = 0
        try:
            while self._steps[team] <= _MAX_STEPS:
                yield next(steps)
                taken += 1
                if taken > _FREE_STEPS:
                    self._steps[team] += 1
        except StopIteration as end:
            plan: Plan | None = end.value
            return plan
        except InputError:
            pass  # a selector has read an attribute that the shape does not give
        return None
