"""What a workload will cost, as far as that can be told before its GPUs are chosen."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from controller.scheduler.placement import offers
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Request
from controller.scheduler.placement.node_state import GpuInfo
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import (
    FREE,
    NONE_CLOSED,
    ClosedRoom,
    Cost,
    Option,
    PodSize,
    Price,
    Undecided,
)
from controller.scheduler.snapshot import Snapshot
from gpu_core.api.share import Role, Share
from gpu_core.booking import Refusal
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps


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
    closed = ClosedRoom(charged, {}, gpus) if charged else NONE_CLOSED
    memory = min(cost.memory for cost in choices)
    if gpus or not memory:
        return Cost(memory, gpus, closed)
    return Cost(memory, gpus, closed, {Undecided(memory, _options(choices, closings)): 1})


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
            cost = costs.of_share(model, share)
            usable.add(model)
            choices.append(cost * (option.count or 1))
            parts.append(costs.taken_by(model, share).memory / costs.size_of(model))
            closings.append(costs.closed_by(model, share))
            is_whole &= share.whole and not share.mig and share.role is not Role.ADMIN
    if not choices:
        return PodSize(FREE, 1, 0, 0, varies=True)
    least = _cheapest(choices, closings)
    count = min(option.count or 1 for option in request.options)
    varies = any(choice != least for choice in choices)
    closes = _smallest(closings) if least.closed.charged else FREE
    whole_gpus = count if is_whole else 0
    return PodSize(least, count, min(parts), whole_gpus, varies, frozenset(usable), closes)


def _narrowed(cost: Cost, types: Collection[str]) -> Cost:
    """With only the options of these types, for each request that has any."""
    undecided: Counter[Undecided] = Counter()
    for request, count in cost.undecided.items():
        options = tuple(option for option in request.options if option.gpu_type in types)
        undecided[Undecided(request.memory, options or request.options)] += count
    return dataclasses.replace(cost, undecided=dict(undecided))


def price_of(demands: Iterable[Demand], snapshot: Snapshot) -> Steps[Price]:
    models = snapshot.models()
    sizes, least, counts = {}, FREE, Counter(demands)
    for demand, count in counts.items():
        each = []
        for request in demand.requests:
            each.append((yield from _size_of_request(request, models)))
        if (cost := sum((size.cost for size in each), FREE)).undecided:
            cost = _narrowed(cost, (yield from snapshot.reachable.of(demand.node)))
        sizes[demand] = PodSize(
            cost,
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
