"""The one currency in which teams are charged, however a GPU was asked for.

Fractions are rounded down, so shares that add up to a limit never pass it by a rounding error.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeVar

from controller.scheduler.placement import node_state, offers
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Request
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Occupancy
from controller.scheduler.placement.placer import Plan
from gpu_core.api import node_labels
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.share import MigPlacement, Role, Share
from gpu_core.booking import Refusal, parts
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps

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


_NONE_CLOSED = ClosedRoom()


class Extent(NamedTuple):
    """How far some shares reach, all in one unit."""

    charged: int = 0
    open: int = 0
    """The part of that which closes no device."""
    closed: int = 0
    """The devices that the rest closes, in full."""
    largest: int = 0
    """Of those."""

    def __bool__(self) -> bool:
        return self.in_full > 0

    @property
    def in_full(self) -> int:
        return max(self.charged, self.open + self.closed)

    def against(self, allowance: int) -> int:
        """An allowance covers as many closed devices as it would fill, rounded up."""
        rounding = -max(0, allowance - self.open) % self.largest if self.largest else 0
        return max(self.charged, self.open + self.closed - rounding)

    def beyond(self, allowance: int) -> "Extent":
        room = max(0, allowance - self.open)
        return self._without(allowance, room + (-room % self.largest if self.largest else 0))

    def strictly_beyond(self, allowance: int) -> "Extent":
        """For an allowance that is not rounded up."""
        return self._without(allowance, max(0, allowance - self.open))

    def _without(self, charged: int, closed: int) -> "Extent":
        return Extent(
            max(0, self.charged - charged),
            max(0, self.open - charged),
            max(0, self.closed - closed),
            self.largest,
        )

    def plus(self, other: "Extent") -> "Extent":
        return Extent(
            self.charged + other.charged,
            self.open + other.open,
            self.closed + other.closed,
            max(self.largest, other.largest),
        )

    def minus(self, part: "Extent") -> "Extent":
        closed = self.closed - part.closed
        largest = self.largest if closed else 0
        return Extent(self.charged - part.charged, self.open - part.open, closed, largest)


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


@dataclass(frozen=True, slots=True)
class Cost:
    """What some shares count for against a budget."""

    memory: int = 0
    """In bytes."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    """By type, in millionths of a GPU."""
    closed: ClosedRoom = _NONE_CLOSED
    undecided: Mapping[tuple[Option, ...], int] = field(default_factory=dict)
    """The requests that could have several types, by their options. `memory` has the first's."""

    def _plus(self, other: "Cost", times: int) -> "Cost":
        closed, undecided = self.closed, self.undecided
        if other.closed is not _NONE_CLOSED:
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
    def types(self) -> set[str]:
        """Those that it is of, or could be."""
        possible = (option.gpu_type for options in self.undecided for option in options)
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
    memory = cost.memory - sum(options[0].memory * n for options, n in cost.undecided.items())
    devices = {d: n for d, n in cost.closed.devices.items() if d.gpu_type in cost.closed.parts}
    return Cost(memory, cost.gpus, ClosedRoom(cost.closed.charged, devices, cost.closed.parts))


def size_of(info: GpuInfo) -> int:
    return parts.size_of(info.gpu)


def _of_part(model: GpuInfo, part: Fraction) -> Cost:
    size = size_of(model)
    memory, gpu_type = int(size * part), node_labels.type_key(model.settings.gpu_type)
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
    closed = ClosedRoom(cost.memory, {}, cost.gpus) if _closes(share) else _NONE_CLOSED
    return Cost(cost.memory, cost.gpus, closed)


@functools.lru_cache(maxsize=4096)
def _of_closing(model: GpuInfo, placement: MigPlacement | None) -> Cost:
    whole = _of_part(model, _part_of_device(model, placement))
    ((gpu_type, millionths),) = whole.gpus.items()
    return Cost(closed=ClosedRoom(0, {Device(whole.memory, gpu_type, millionths): 1}))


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


def offers_on(needs: DeviceNeeds, models: Sequence[GpuInfo]) -> Steps[list[tuple[GpuInfo, Share]]]:
    """What each model would give, or nothing if that cannot be told. Models have no identity."""
    if needs.by_device:
        return []
    if needs.reads_identity:
        needs = dataclasses.replace(
            needs,
            selectors=tuple(s for s in needs.selectors if not s.reads_identity),
            on_gpu=dataclasses.replace(needs.on_gpu, selector=None),
            on_mig=dataclasses.replace(needs.on_mig, selector=None),
        )
    found = []
    for model in models:
        try:
            offered = offers.offers(needs, model, 0)
        except InputError:
            return []
        if not isinstance(offered, Refusal):
            found += [(model, share) for share in offered]
        yield
    return found


def _options(choices: Sequence[Cost], closings: Sequence[Cost]) -> tuple[Option, ...]:
    """The cheapest choice of each type, the cheapest first."""
    found: dict[str, Option] = {}
    for cost, closing in sorted(zip(choices, closings, strict=True), key=lambda c: c[0].memory):
        for name, millionths in cost.gpus.items():
            closes = next(iter(closing.closed.devices), None)
            found.setdefault(name, Option(cost.memory, name, millionths, closes))
    return tuple(found.values())


def _cheapest(choices: Sequence[Cost], closings: Sequence[Cost]) -> Cost:
    """What any of the choices costs at least. So a type counts only if every choice is of it."""
    types = set.intersection(*(set(cost.gpus) for cost in choices))
    gpus = {name: min(cost.gpus[name] for cost in choices) for name in types}
    charged = min(cost.closed.charged for cost in choices)
    closed = ClosedRoom(charged, {}, gpus) if charged else _NONE_CLOSED
    memory = min(cost.memory for cost in choices)
    if gpus or not memory:
        return Cost(memory, gpus, closed)
    return Cost(memory, gpus, closed, {_options(choices, closings): 1})


def _smallest(closings: Iterable[Cost]) -> Cost:
    found = (closing for closing in closings if closing.closed.devices)
    return min(found, key=lambda closing: closing.against(0), default=FREE)


def _size_of_request(request: Request, models: Sequence[GpuInfo]) -> Steps[PodSize]:
    choices, parts, is_whole, usable, closings = [], [], True, set(), []
    for option in request.options:
        offered = yield from offers_on(option.needs, models)
        if not offered and len(request.options) > 1 and not option.needs.by_device:
            continue
        if not offered:
            return PodSize(FREE, 1, 0, 0, varies=True)
        for model, share in offered:
            cost = of_share(model, share)
            usable.add(model)
            choices.append(cost * (option.count or 1))
            parts.append(taken_by(model, share).memory / size_of(model))
            closings.append(_of_closing(model, share.mig) if _closes(share) else FREE)
            is_whole &= share.whole and not share.mig and share.role is not Role.ADMIN
    if not choices:
        return PodSize(FREE, 1, 0, 0, varies=True)
    least = _cheapest(choices, closings)
    count = min(option.count or 1 for option in request.options)
    varies = any(choice != least for choice in choices)
    closes = _smallest(closings) if least.closed.charged else FREE
    whole_gpus = count if is_whole else 0
    return PodSize(least, count, min(parts), whole_gpus, varies, frozenset(usable), closes)


def price_of(demands: Iterable[Demand], models: Sequence[GpuInfo]) -> Steps[Price]:
    sizes, least, counts = {}, FREE, Counter(demands)
    for demand, count in counts.items():
        each = []
        for request in demand.requests:
            each.append((yield from _size_of_request(request, models)))
        sizes[demand] = PodSize(
            sum((size.cost for size in each), FREE),
            max((size.devices for size in each), default=0),
            max((size.part for size in each), default=0),
            sum(size.whole_gpus for size in each),
            any(size.varies for size in each),
            each[0].models if each else None,
            _smallest(size.closes for size in each),
        )
        least += sizes[demand].cost * count
    if (closing := _smallest(size.closes for size in sizes.values())) is FREE:
        return Price(least, sizes, counts, least)
    # Some of the shares may fit beside their team's others, so the count is rounded down.
    count = max(1, least.closed.charged // closing.against(0))
    return Price(least, sizes, counts, least + closing * count)
