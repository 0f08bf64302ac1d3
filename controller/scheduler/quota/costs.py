"""The one currency in which teams are charged, however a GPU was asked for.

Fractions are rounded down, so shares that add up to a limit never pass it by a rounding error.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeVar

from controller.scheduler.placement import node_state
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Occupancy
from controller.scheduler.placement.placer import Plan
from controller.scheduler.quota.extents import Extent
from gpu_core.api import node_labels
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.share import MigPlacement, Share
from gpu_core.booking import parts

K = TypeVar("K")

# Nothing holds such a seat to any part of the GPU, and its tenant chooses the number of seats.
_LEAST_FOR_A_SEAT = Fraction(1, 8)


def _added(one: Mapping[K, int], other: Mapping[K, int], times: int) -> dict[K, int]:
    total = dict(one)
    for key, amount in other.items():
        total[key] = total.get(key, 0) + times * amount
        if not total[key]:
            del total[key]
    return total


class Device(NamedTuple):
    """The size of a GPU, or of a MIG instance."""

    memory: int
    gpu_type: str
    parts: int


class ClosedRoom(NamedTuple):
    """The devices that shares close to all other teams, and what those shares are charged."""

    charged: int = 0
    devices: Mapping[Device, int] = {}
    parts: Mapping[str, int] = {}
    """What they are charged by type."""


NONE_CLOSED = ClosedRoom()


class Option(NamedTuple):
    """The least that a request costs on one type of GPU."""

    memory: int
    gpu_type: str
    parts: int
    closes: Device | None

    def fit_in(self, parts: int) -> int:
        """How many such requests fit in this much of its type, rounded up to a closed device."""
        if self.closes and parts > 0:
            parts += -parts % self.closes.parts
        return max(0, parts) // max(1, self.parts)

    def times(self, count: int) -> "Cost":
        memory, gpus = self.memory * count, {self.gpu_type: self.parts * count}
        if self.closes is None:
            return Cost(memory, gpus)
        devices = {self.closes: max(1, memory // self.closes.memory)}
        return Cost(memory, gpus, ClosedRoom(memory, devices, gpus))


class Undecided(NamedTuple):
    """A request that several types of GPU could serve."""

    memory: int
    """The least that it costs."""
    options: tuple[Option, ...]
    """The cheapest first."""


@dataclass(frozen=True, slots=True)
class Cost:
    """What some shares count for against a budget."""

    memory: int = 0
    """In bytes."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    """By type, in millionths of a GPU."""
    closed: ClosedRoom = NONE_CLOSED
    undecided: Mapping[Undecided, int] = field(default_factory=dict)
    """How many there are of each such request. They count in `memory`, and not in `gpus`."""

    def _plus(self, other: "Cost", times: int) -> "Cost":
        closed, undecided = self.closed, self.undecided
        if other.closed is not NONE_CLOSED:
            closed = ClosedRoom(
                closed.charged + times * other.closed.charged,
                _added(closed.devices, other.closed.devices, times),
                _added(closed.parts, other.closed.parts, times),
            )
        if other.undecided:
            undecided = _added(undecided, other.undecided, times)
        memory, gpus = self.memory + times * other.memory, _added(self.gpus, other.gpus, times)
        return Cost(memory, gpus, closed, undecided)

    def __add__(self, other: "Cost") -> "Cost":
        if self is FREE:
            return other
        return self if other is FREE else self._plus(other, 1)

    def __sub__(self, other: "Cost") -> "Cost":
        return self if other is FREE else self._plus(other, -1)

    def __mul__(self, times: int) -> "Cost":
        return FREE._plus(self, times)

    def against(self, allowance: int) -> int:
        """The memory that counts against a guarantee or the like, with closed devices in full."""
        if not (devices := self.closed.devices):
            return self.memory
        closed = sum(device.memory * count for device, count in devices.items())
        open_memory = self.memory - self.closed.charged
        return Extent(self.memory, open_memory, closed, max(devices).memory).against(allowance)

    @property
    def key(self) -> Hashable:
        """The same for costs that no limit or guarantee can tell apart."""
        parts = (self.gpus, self.closed.devices, self.undecided)
        return self.memory, *(frozenset(part.items()) for part in parts)

    @property
    def types(self) -> set[str]:
        """Those that it is of, or could be."""
        possible = (option.gpu_type for found in self.undecided for option in found.options)
        return {*self.gpus, *(device.gpu_type for device in self.closed.devices), *possible}

    def extent(self, gpu_type: str) -> Extent:
        """In millionths of a GPU."""
        charged = self.gpus.get(gpu_type, 0)
        devices = [(d.parts, n) for d, n in self.closed.devices.items() if d.gpu_type == gpu_type]
        if not devices:
            return Extent(charged, charged)
        closed, largest = sum(parts * count for parts, count in devices), max(devices)[0]
        return Extent(charged, charged - self.closed.parts.get(gpu_type, 0), closed, largest)


FREE = Cost()


def without_undecided(cost: Cost) -> Cost:
    """The requests whose type is known."""
    memory = cost.memory - sum(request.memory * n for request, n in cost.undecided.items())
    devices = {d: n for d, n in cost.closed.devices.items() if d.gpu_type in cost.closed.parts}
    return Cost(memory, cost.gpus, ClosedRoom(cost.closed.charged, devices, cost.closed.parts))


def size_of(info: GpuInfo) -> int:
    return parts.size_of(info.gpu)


def kind_of(info: GpuInfo) -> tuple[str, int]:
    """Its type and its size."""
    return node_labels.type_key(info.settings.gpu_type), size_of(info)


def _of_part(model: GpuInfo, part: Fraction) -> Cost:
    gpu_type, size = kind_of(model)
    memory = int(size * part)
    return Cost(memory, {gpu_type: memory * PARTS_PER_GPU // size})


def _part_of_device(model: GpuInfo, placement: MigPlacement | None) -> Fraction:
    return parts.part_of(model.gpu, Share("", mig=placement))


def _closes(share: Share) -> bool:
    """Whether it keeps other teams out of more room than it pays for."""
    return share.scope != "Cluster" and not share.whole and parts.is_charged(share)


@functools.lru_cache(maxsize=32768)
def taken_by(model: GpuInfo, share: Share) -> Cost:
    """The part of its GPU that the share takes, which may be less than it is charged."""
    return _of_part(model, parts.part_of(model.gpu, share)) if parts.is_charged(share) else FREE


@functools.lru_cache(maxsize=32768)
def of_share(model: GpuInfo, share: Share) -> Cost:
    """Without the device that it may close, since other shares may be closing that too."""
    if not parts.is_charged(share):
        return FREE
    part = parts.part_of(model.gpu, share)
    if share.memory_mib is None:
        least = min(Fraction(1), _LEAST_FOR_A_SEAT * share.clients) * _part_of_device(
            model, share.mig
        )
        part = max(part, least)
    cost = _of_part(model, part)
    closed = ClosedRoom(cost.memory, {}, cost.gpus) if _closes(share) else NONE_CLOSED
    return Cost(cost.memory, cost.gpus, closed)


@functools.lru_cache(maxsize=4096)
def _of_closing(model: GpuInfo, placement: MigPlacement | None) -> Cost:
    whole = _of_part(model, _part_of_device(model, placement))
    ((gpu_type, millionths),) = whole.gpus.items()
    return Cost(closed=ClosedRoom(0, {Device(whole.memory, gpu_type, millionths): 1}))


def closed_by(model: GpuInfo, share: Share) -> Cost:
    """The device that the share would close, if it were the first there."""
    return _of_closing(model, share.mig) if _closes(share) else FREE


def _closure(share: Share) -> tuple[MigPlacement | None, str]:
    """The same for all the shares of a GPU that close one device together."""
    return share.mig, "" if share.scope == "Team" else share.namespace


def of_shares(node: NodeState, shares: Iterable[Booked]) -> Cost:
    """Without the devices that they close."""
    place_of = node_state.positions(node.gpus)
    known = ((node.gpus[place_of[gpu]], share) for gpu, share in shares if gpu in place_of)
    return sum((of_share(info.model, share) for info, share in known), FREE)


def of_adding(node: NodeState, shares: Sequence[Booked]) -> Cost:
    """With the devices that they close, unless shares on the node have closed those already."""
    cost, place_of = of_shares(node, shares), node_state.positions(node.gpus)
    if cost.closed.charged:
        closing = {(place_of.get(gpu), _closure(s)) for gpu, s in shares if _closes(s)}
        for gpu, closure in closing:
            if gpu is not None:
                there = (_closure(s) for s in node.occupancies[gpu].shares if _closes(s))
                cost += FREE if closure in there else _of_closing(node.gpus[gpu].model, closure[0])
    return cost


def of_plan(plan: Plan) -> Cost:
    return of_adding(plan.node, plan.booked())


@functools.lru_cache(maxsize=32768)
def by_namespace(occupancy: Occupancy) -> Mapping[str, Cost]:
    """A device that several namespaces of a team have closed goes under the first of them."""
    found: dict[str, Cost] = {}
    closures = set()
    for share in sorted(occupancy.shares, key=lambda share: share.namespace):
        cost = of_share(occupancy.model, share)
        if _closes(share) and _closure(share) not in closures:
            closures.add(_closure(share))
            cost += _of_closing(occupancy.model, share.mig)
        found[share.namespace] = found.get(share.namespace, FREE) + cost
    return found


def changed_occupancies(
    before: NodeState | None, after: NodeState | None
) -> list[tuple[Occupancy, int]]:
    """What is booked on the GPUs that differ: with -1 as it was, and with 1 as it is."""
    old, new = before.occupancies if before else (), after.occupancies if after else ()
    if len(old) == len(new):
        changed = [(one, other) for one, other in zip(old, new, strict=True) if one is not other]
        old, new = tuple(one for one, _ in changed), tuple(other for _, other in changed)
    return [*((occupancy, -1) for occupancy in old), *((occupancy, 1) for occupancy in new)]


def between(before: NodeState | None, after: NodeState | None) -> dict[str, Cost]:
    """How much more each namespace pays in one state of a node than in another."""
    change: dict[str, Cost] = {}
    for occupancy, sign in changed_occupancies(before, after):
        for namespace, cost in by_namespace(occupancy).items():
            change[namespace] = change.get(namespace, FREE) + cost * sign
    return {namespace: cost for namespace, cost in change.items() if cost != FREE}


@dataclass(frozen=True, eq=False)
class PodSize:
    """The least that one pod takes."""

    cost: Cost
    devices: int
    part: float
    """Of one GPU, for its largest device."""
    whole_gpus: int
    """That it must have to itself."""
    varies: bool
    """It costs more on some GPUs than on others."""
    models: frozenset[GpuInfo] | None = None
    """Its node must have one of these. None if that cannot be told."""
    closes: Cost = FREE
    """The smallest device that its shares would close, if they close any."""


@dataclass(frozen=True)
class Price:
    """What a pod or a gang will cost, as far as that is known before its GPUs are chosen."""

    least: Cost
    sizes: dict[Demand, PodSize]
    counts: Mapping[Demand, int]
    with_closed: Cost
    """The same with the devices that it would close, unless its team has closed them already."""

    @property
    def gpus(self) -> float:
        """Roughly how many it fills."""
        return sum(size.part * size.devices * self.counts[d] for d, size in self.sizes.items())
