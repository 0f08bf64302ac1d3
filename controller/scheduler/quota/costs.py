"""The one currency in which teams are charged, however a GPU was asked for.

Fractions are rounded down, so shares that add up to a limit never pass it by a rounding error.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from controller.scheduler.placement import node_state, offers
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Request
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Occupancy
from controller.scheduler.placement.placer import Plan
from gpu_core.api import node_labels
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.share import Role, Share
from gpu_core.booking import Refusal, parts
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps


@dataclass(frozen=True, slots=True)
class Cost:
    """What some shares count for against a budget."""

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


def size_of(info: GpuInfo) -> int:
    return parts.size_of(info.gpu)


@functools.lru_cache(maxsize=32768)
def of_share(model: GpuInfo, share: Share) -> Cost:
    if not parts.is_charged(share):
        return FREE
    size = size_of(model)
    memory = int(size * parts.part_of(model.gpu, share))
    return Cost(
        memory, {node_labels.type_key(model.settings.gpu_type): memory * PARTS_PER_GPU // size}
    )


def of_shares(node: NodeState, shares: Iterable[Booked]) -> Cost:
    place_of = node_state.positions(node.gpus)
    known = ((node.gpus[place_of[gpu]], share) for gpu, share in shares if gpu in place_of)
    return sum((of_share(info.model, share) for info, share in known), FREE)


def of_plan(plan: Plan) -> Cost:
    return of_shares(plan.node, plan.booked())


@functools.lru_cache(maxsize=32768)
def by_namespace(occupancy: Occupancy) -> Mapping[str, Cost]:
    found: dict[str, Cost] = {}
    for share in occupancy.shares:
        found[share.namespace] = found.get(share.namespace, FREE) + of_share(occupancy.model, share)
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


@dataclass(frozen=True)
class Price:
    """What a pod or a gang will cost, as far as that is known before its GPUs are chosen."""

    least: Cost
    sizes: dict[Demand, PodSize]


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


def _cheapest(choices: Sequence[Cost]) -> Cost:
    """What any of the choices costs at least. So a type counts only if every choice is of it."""
    types = set.intersection(*(set(cost.gpus) for cost in choices))
    gpus = {name: min(cost.gpus[name] for cost in choices) for name in types}
    return Cost(min(cost.memory for cost in choices), gpus)


def _size_of_request(request: Request, models: Sequence[GpuInfo]) -> Steps[PodSize]:
    choices, parts, is_whole, usable = [], [], True, set()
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
            parts.append(cost.memory / size_of(model))
            is_whole &= share.whole and not share.mig and share.role is not Role.ADMIN
    if not choices:
        return PodSize(FREE, 1, 0, 0, varies=True)
    least, count = _cheapest(choices), min(option.count or 1 for option in request.options)
    varies = any(choice != least for choice in choices)
    return PodSize(least, count, min(parts), count if is_whole else 0, varies, frozenset(usable))


def price_of(demands: Iterable[Demand], models: Sequence[GpuInfo]) -> Steps[Price]:
    sizes, least = {}, FREE
    for demand, count in Counter(demands).items():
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
        )
        least += sizes[demand].cost * count
    return Price(least, sizes)
