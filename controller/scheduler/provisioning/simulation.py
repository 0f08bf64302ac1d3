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
from controller.scheduler.preemption.draft import Arrival
from controller.scheduler.provisioning.groups import Bundle, Need
from controller.scheduler.provisioning.requirements import UNKNOWN, Order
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
_IMAGINED = Refusal(Reason.NO_ROOM, "not a live node")


def fork_of(snapshot: Snapshot) -> Snapshot:
    """A fork whose neighbours can be told of more nodes."""
    trial = snapshot.fork()
    trial.neighbours = ChangedNeighbours(snapshot.neighbours)
    return trial


def name_of(number: int) -> str:
    return f"{UNKNOWN}:{number}"


def add_node(trial: Snapshot, name: str, order: Order, shape: NodeShape) -> None:
    """Adds an empty node to a fork that `fork_of` has made."""
    labels = {**order.labels(), **shape.empty.labels, names.HOSTNAME: name}
    node = Node(
        metadata=Metadata(name=name, labels=labels), spec=NodeSpec(taints=shape.empty.taints)
    )
    trial.neighbours.nodes = {**trial.neighbours.nodes, name: node}
    trial.put_node(dataclasses.replace(shape.empty, name=name, labels=labels))


@functools.lru_cache(maxsize=1024)
def _on_any_labels(demand: Demand) -> Demand:
    """The order stands for the selectors, and nothing tells which features a new kubelet has."""
    needs = dataclasses.replace(demand.node, selectors=(), features=frozenset())
    return dataclasses.replace(demand, node=needs)


def _only_live(name: str) -> Refusal | None:
    return _IMAGINED if name.startswith(UNKNOWN) else None


def _on_imagined(trial: Snapshot, member: Member, name: str) -> Steps[Plan | None]:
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


class Placings:
    """For one round. It bounds the work that one team's selectors and constraints can cause."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()

    def on_imagined(
        self, trial: Snapshot, need: Need, bundle: Bundle, name: str
    ) -> Steps[list[Arrival]]:
        """Books the bundle in the trial. Empty if it does not fit."""
        return self._place(trial, need, bundle, name, _on_imagined)

    def on_live(self, trial: Snapshot, need: Need, bundle: Bundle) -> Steps[list[Arrival]]:
        return self._place(trial, need, bundle, "", _on_live)

    def _place(
        self,
        trial: Snapshot,
        need: Need,
        bundle: Bundle,
        name: str,
        place: Callable[[Snapshot, Member, str], Steps[Plan | None]],
    ) -> Steps[list[Arrival]]:
        arrivals: list[Arrival] = []
        for member in bundle:
            plan = yield from self._counted(place(trial, member, name), need.team)
            if plan is None:
                for arrival in arrivals:
                    arrival.leave(trial)
                return []
            arrivals.append(Arrival(member.workload, plan))
            arrivals[-1].come(trial)
            name = plan.node.name
        return arrivals

    def is_worn_out(self, need: Need) -> bool:
        return self._steps[need.team] > _MAX_STEPS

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
