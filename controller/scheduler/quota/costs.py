"""The one currency in which teams are charged, however a GPU was asked for.

Fractions are rounded down, so shares that add up to a limit never pass it by a rounding error.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from controller.scheduler.placement import state
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.state import Booked, Card, NodeState, Usage
from gpu_core.api import node_labels
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.share import Share
from gpu_core.booking import parts


@dataclass(frozen=True, slots=True)
class Cost:
    memory: int = 0
    """In bytes."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    """By type, in millionths of a GPU."""

    def __add__(self, other: "Cost") -> "Cost":
        gpus = dict(self.gpus)
        for name, amount in other.gpus.items():
            gpus[name] = gpus.get(name, 0) + amount
            if not gpus[name]:
                del gpus[name]
        return Cost(self.memory + other.memory, gpus)

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.memory * times, {name: n * times for name, n in self.gpus.items()})

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1


FREE = Cost()


def size_of(card: Card) -> int:
    return parts.size_of(card.gpu)


@functools.lru_cache(maxsize=32768)
def of_share(model: Card, share: Share) -> Cost:
    if not parts.is_charged(share):
        return FREE
    size = size_of(model)
    memory = int(size * parts.part_of(model.gpu, share))
    return Cost(memory, {node_labels.type_key(model.site.gpu_type): memory * PARTS_PER_GPU // size})


def of_shares(node: NodeState, shares: Iterable[Booked]) -> Cost:
    place_of = state.positions(node.cards)
    known = ((node.cards[place_of[gpu]], share) for gpu, share in shares if gpu in place_of)
    return sum((of_share(card.model, share) for card, share in known), FREE)


def of_plan(plan: Plan) -> Cost:
    return of_shares(plan.node, plan.booked())


@functools.lru_cache(maxsize=32768)
def by_namespace(usage: Usage) -> Mapping[str, Cost]:
    found: dict[str, Cost] = {}
    for share in usage.held:
        found[share.namespace] = found.get(share.namespace, FREE) + of_share(usage.model, share)
    return found


def changed_usages(before: NodeState | None, after: NodeState | None) -> list[tuple[Usage, int]]:
    """What is booked on the GPUs that differ: with -1 as it was, and with 1 as it is."""
    old, new = before.usages if before else (), after.usages if after else ()
    if len(old) == len(new):
        changed = [(one, other) for one, other in zip(old, new, strict=True) if one is not other]
        old, new = tuple(one for one, _ in changed), tuple(other for _, other in changed)
    return [*((usage, -1) for usage in old), *((usage, 1) for usage in new)]


def between(before: NodeState | None, after: NodeState | None) -> dict[str, Cost]:
    """How much more each namespace pays in one state of a node than in another."""
    change: dict[str, Cost] = {}
    for usage, sign in changed_usages(before, after):
        for namespace, cost in by_namespace(usage).items():
            change[namespace] = change.get(namespace, FREE) + cost * sign
    return {namespace: cost for namespace, cost in change.items() if cost != FREE}
