"""The one currency in which teams are charged, however a GPU was asked for.

Fractions are rounded down, so shares that add up to a limit never pass it by a rounding error.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from controller.placement import state
from controller.placement.placer import Plan
from controller.placement.state import Booked, Card, NodeState, Usage
from dra_driver.api import node_labels
from dra_driver.api.booking import mig
from dra_driver.api.budget import PARTS_PER_GPU
from dra_driver.api.inventory import Gpu
from dra_driver.api.quantity import GIB, MIB
from dra_driver.api.share import Role, Share

# A GPU that shares the host's memory reports no size, and must not be free of charge.
_UNKNOWN_SIZE_GIB = 128


@dataclass(frozen=True, slots=True)
class Cost:
    memory: int = 0
    """In bytes."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    """By type, in millionths of a GPU."""

    def __add__(self, other: "Cost") -> "Cost":
        gpus = dict(self.gpus)
        for name, parts in other.gpus.items():
            gpus[name] = gpus.get(name, 0) + parts
            if not gpus[name]:
                del gpus[name]
        return Cost(self.memory + other.memory, gpus)

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.memory * times, {name: n * times for name, n in self.gpus.items()})

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1


FREE = Cost()


def _size_of(gpu: Gpu) -> int:
    return (-(-(gpu.memory_mib or 0) // 1024) or _UNKNOWN_SIZE_GIB) * GIB


def size_of(card: Card) -> int:
    """Its memory, rounded up to whole Gi."""
    return _size_of(card.gpu)


def _fraction(share: Share) -> Fraction:
    """Of the threads or seats of its GPU or MIG instance."""
    if share.whole:
        return Fraction(1)
    threads = Fraction(share.compute_percent or 0, 100)
    seats = Fraction(1, share.max_clients) if share.max_clients else Fraction(0)
    return max(threads, seats) * share.clients


def part_of(gpu: Gpu, share: Share) -> Fraction:
    """How much of the GPU the share takes, by its memory or its compute, whichever is more."""
    device = Fraction(share.mig.size, mig.slice_count(gpu)) if share.mig else Fraction(1)
    booked = Fraction((share.memory_mib or 0) * share.clients * MIB, _size_of(gpu))
    return min(device, max(booked, device * _fraction(share)))


@functools.lru_cache(maxsize=32768)
def of_share(model: Card, share: Share) -> Cost:
    # A parent claim pays for the whole GPU, and so its MIG instances pay nothing.
    if share.role is Role.ADMIN or (share.family and share.role is Role.USE):
        return FREE
    size = size_of(model)
    memory = int(size * part_of(model.gpu, share))
    return Cost(memory, {node_labels.type_key(model.site.gpu_type): memory * PARTS_PER_GPU // size})


def of_shares(node: NodeState, shares: Iterable[Booked]) -> Cost:
    place_of = state.positions(node.cards)
    known = ((node.cards[place_of[gpu]], share) for gpu, share in shares if gpu in place_of)
    return sum((of_share(card.model, share) for card, share in known), FREE)


def of_plan(plan: Plan) -> Cost:
    return of_shares(plan.node, plan.booked())


@functools.lru_cache(maxsize=32768)
def _by_namespace(usage: Usage) -> Mapping[str, Cost]:
    found: dict[str, Cost] = {}
    for share in usage.held:
        found[share.namespace] = found.get(share.namespace, FREE) + of_share(usage.model, share)
    return found


def between(before: NodeState | None, after: NodeState | None) -> dict[str, Cost]:
    """How much more each namespace pays in one state of a node than in another."""
    old, new = before.usages if before else (), after.usages if after else ()
    if len(old) == len(new):
        changed = [(one, other) for one, other in zip(old, new, strict=True) if one is not other]
        old, new = tuple(one for one, _ in changed), tuple(other for _, other in changed)
    change: dict[str, Cost] = {}
    for usage in old:
        for namespace, cost in _by_namespace(usage).items():
            change[namespace] = change.get(namespace, FREE) - cost
    for usage in new:
        for namespace, cost in _by_namespace(usage).items():
            change[namespace] = change.get(namespace, FREE) + cost
    return {namespace: cost for namespace, cost in change.items() if cost != FREE}
