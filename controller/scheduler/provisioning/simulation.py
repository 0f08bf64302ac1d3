"""Tries pods out on nodes that do not exist yet, with the ordinary placer and the pods' own rules."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import lru_cache, partial

from controller.scheduler import gangs
from controller.scheduler.gangs import Member
from controller.scheduler.placement import other_matching, placer
from controller.scheduler.placement.demand import Demand, OtherNeeds
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.other_state import Others
from controller.scheduler.placement.placer import Plan
from controller.scheduler.provisioning.groups import Bundle, PendingGroup
from controller.scheduler.provisioning.requirements import UNKNOWN, NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Assignment, Workload
from gpu_core import names
from gpu_core.api.reasons import Reason
from gpu_core.booking import Refusal
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Metadata, Node, NodeSpec
from gpu_core.runtime.steps import Steps

# A tenant whose placings take more steps than this, over what any may take, waits for the next round.
_FREE_STEPS = 100
_MAX_STEPS = 30_000
_SIMULATED = Refusal(Reason.NO_ROOM, "not a live node")


def name_of(number: int) -> str:
    return f"{UNKNOWN}:{number}"


def add_node(trial: Snapshot, name: str, required: NodeRequirements, shape: NodeShape) -> None:
    """Adds an empty node to a fork."""
    labels = {**required.labels(), **shape.empty.labels, names.HOSTNAME: name}
    node = Node(
        metadata=Metadata(name=name, labels=labels), spec=NodeSpec(taints=shape.empty.taints)
    )
    trial.invent_node(node, dataclasses.replace(shape.empty, name=name, labels=labels))


@lru_cache(maxsize=1024)
def _on_any_labels(demand: Demand) -> Demand:
    """The node's requirements stand for the selectors, and nothing tells which features a new kubelet has."""
    needs = dataclasses.replace(demand.node, selectors=(), features=frozenset())
    return dataclasses.replace(demand, node=needs)


def _is_stocked_for(needs: OtherNeeds, node: NodeState) -> Steps[bool]:
    """Whether the shape is known to have such devices of other drivers. If not, it may yet have."""
    yield from other_matching.look_at(needs, node.others.stock)
    return other_matching.Matcher(needs, Others(node.others.stock)).shortage() is None


def _only_live(name: str) -> Refusal | None:
    return _SIMULATED if name.startswith(UNKNOWN) else None


def _on_simulated(
    trial: Snapshot, name: str, workload: Workload, demand: Demand
) -> Steps[Plan | None]:
    node = trial.node(name)
    assert node
    if demand.others and not (yield from _is_stocked_for(demand.others, node)):
        demand = demand.without_others()
    if (plan := (yield from placer.place_on(trial.scorer, node, _on_any_labels(demand)))) is None:
        return None
    barred = yield from workload.vetoes(trial.neighbours)
    return None if any(veto(name) for veto in barred) else plan


def _on_live(trial: Snapshot, workload: Workload, demand: Demand) -> Steps[Plan | None]:
    barred = yield from workload.vetoes(trial.neighbours)
    return (yield from trial.place(demand, [_only_live, *barred]))


class _Placer:
    """Books members in a trial, wherever `find` says."""

    def __init__(
        self, trial: Snapshot, find: Callable[[Workload, Demand], Steps[Plan | None]]
    ) -> None:
        self._trial = trial
        self._find = find
        self.assignments: list[Assignment] = []

    def place(self, member: Member, demand: Demand) -> Steps[bool]:
        if plan := (yield from self._find(member.workload, demand)):
            self.assignments.append(Assignment(member.workload, plan))
            self.assignments[-1].come(self._trial)
        return plan is not None


class Simulator:
    """Places bundles during one round, and bounds the work that one tenant's selectors can cause."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()

    def place(
        self, trial: Snapshot, group: PendingGroup, bundle: Bundle, name: str = ""
    ) -> Steps[list[Assignment]]:
        """Books all of the bundle or none: on the simulated node of this name, or else on a live one."""
        find = partial(_on_simulated, trial, name) if name else partial(_on_live, trial)
        placing = _Placer(trial, lambda *asked: self._counted(find(*asked), group.tenant))
        if (yield from gangs.place_members(bundle, placing)):
            return placing.assignments
        for assignment in placing.assignments:
            assignment.leave(trial)
        return []

    def is_over_limit(self, group: PendingGroup) -> bool:
        return self._steps[group.tenant] > _MAX_STEPS

    def _counted(self, steps: Steps[Plan | None], tenant: str) -> Steps[Plan | None]:
        taken = 0
        try:
            while self._steps[tenant] <= _MAX_STEPS:
                yield next(steps)
                taken += 1
                if taken > _FREE_STEPS:
                    self._steps[tenant] += 1
        except StopIteration as end:
            plan: Plan | None = end.value
            return plan
        except InputError:
            pass  # a selector has read an attribute that the shape does not give
        return None
