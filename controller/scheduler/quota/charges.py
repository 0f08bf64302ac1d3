"""What a translated pod counts for in ResourceQuotas.

A resource that counts devices is charged as it was written. One that measures memory or threads is
metered: it is charged by what the pod is granted, which can depend on the GPU.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from controller.scheduler.placement import resolve
from controller.scheduler.placement.demand import Demand, Option, Request, Want
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.state import Card
from controller.scheduler.quota import prices
from gpu_core import names
from gpu_core.api import precedence, resource_names
from gpu_core.api.config import translated_amounts
from gpu_core.api.inventory import Gpu
from gpu_core.api.resource_names import Unit
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share
from gpu_core.booking import Target
from gpu_core.booking.parts import part_of
from gpu_core.k8s.objects import Claim, DeviceClass
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, finish

Amount = int | Fraction
_LARGEST_GPU_MIB = 288 * 1024


class Scope(NamedTuple):
    """What a quota's scopes can ask about a pod."""

    has_deadline: bool
    priority_class: str

    @classmethod
    def of(cls, pod: Pod) -> "Scope":
        return cls(pod.spec.active_deadline_seconds is not None, pod.spec.priority_class_name)


@dataclass(frozen=True)
class Charge:
    """What one pod counts for in its namespace's quotas."""

    namespace: str
    scope: Scope
    amounts: tuple[tuple[str, Amount], ...]
    by_class: frozenset[str]
    """For these, a quota's own figure may include translated pods already. Kubernetes holds claims
    to that figure itself."""
    meters: tuple[frozenset[str], ...] = ()
    """For each of the pod's claims, the resources that are charged by what it is granted."""

    @property
    def metered(self) -> frozenset[str]:
        return frozenset().union(*self.meters)

    def plus(self, more: Iterable[tuple[str, Amount]]) -> "Charge":
        amounts = dict(self.amounts)
        for name, amount in more:
            amounts[name] = amounts.get(name, 0) + amount
        return dataclasses.replace(self, amounts=tuple(sorted(amounts.items())))


def _written(claim: Claim) -> Iterator[dict[str, int]]:
    for config in claim.spec.devices.config:
        amounts = translated_amounts(config.parameters_for(names.DRIVER) or {})
        if amounts is not None:
            yield amounts


def of_pod(pod: Pod, claims: Iterable[Claim], classes: Iterable[DeviceClass]) -> Charge | None:
    """With nothing metered yet. None for a pod whose claims its owner wrote."""
    counted, meters = Counter[str](), []
    for claim in claims:
        is_one_line = names.GPU in claim.metadata.annotations
        metered = set(resource_names.METERED_WITH_NO_RESOURCE if is_one_line else ())
        for amounts in _written(claim):
            counted.update(resource_names.counted(amounts))
            metered.update(resource_names.metered(amounts))
        meters.append(frozenset(metered))
    if not counted and not any(meters):
        return None
    return Charge(
        pod.metadata.namespace,
        Scope.of(pod),
        tuple(sorted(counted.items())),
        resource_names.backed_by_classes(set(counted).union(*meters), classes),
        tuple(meters),
    )


def _measure(unit: Unit, gpu: Gpu, share: Share) -> Amount:
    """A share with no limit can use all of its device, and is charged for that."""
    part = part_of(gpu, share)
    if unit is Unit.GPUS:
        return part
    if unit is Unit.PERCENT:
        unlimited = int(100 * part) if share.memory_mib is None else 0
        return (share.compute_percent or 0) * share.clients or unlimited
    if unit is Unit.GIB and share.cgpu_memory_gib:
        return share.cgpu_memory_gib * share.clients
    mib = (share.memory_mib or 0) * share.clients or Target(gpu, share.mig).memory_mib
    return mib if unit is Unit.MIB else -(-mib // 1024)


def granted(charge: Charge, shares: Iterable[tuple[int, Gpu, Share]]) -> Charge:
    """Each share comes after the position of its claim."""
    return charge.plus(
        (name, _measure(resource_names.UNITS[name], gpu, share))
        for position, gpu, share in shares
        for name in charge.meters[position]
    )


def under(charge: Charge, plan: Plan | None) -> Charge:
    if plan is None or not charge.metered:
        return charge
    cards = plan.node.cards
    return granted(charge, ((p.claim, cards[p.gpu].gpu, p.share) for p in plan.fit.picks))


def _on_any_gpu(unit: Unit, settings: Settings) -> Amount:
    """The most that it could be, on a GPU that the cluster does not have yet."""
    if unit is Unit.GPUS:
        return 1
    if unit is Unit.PERCENT:
        return settings.compute_percent or (0 if settings.memory_mib else 100)
    mib = settings.memory_mib or _LARGEST_GPU_MIB
    return mib if unit is Unit.MIB else -(-mib // 1024)


def bound(
    charge: Charge,
    demand: Demand,
    models: Sequence[Card],
    extreme: Callable[[list[Amount]], Amount],
) -> Steps[Charge]:
    """The least (with `min`) or the most (with `max`) that any of these models would make it."""
    for request in demand.requests:
        if not (metered := charge.meters[request.claim]):
            continue
        option = request.options[0]
        offered = yield from prices.offers_on(option.want, models)
        for name in metered:
            unit = resource_names.UNITS[name]
            each = [_measure(unit, card.gpu, share) for card, share in offered]
            each = each or [0, _on_any_gpu(unit, option.want.on_gpu)]
            charge = charge.plus([(name, extreme(each) * (option.count or 1))])
    return charge


def demand_for_scheduler(claims: Sequence[Claim], classes: Mapping[str, DeviceClass]) -> Demand:
    """Roughly what kube-scheduler will give these claims. Raises InputError."""
    requests = []
    for position, claim in enumerate(claims):
        for name, exact in list(claim.options().items())[:1]:
            found = classes.get(exact.device_class_name) or DeviceClass()
            given = (*found.spec.config, *claim.spec.devices.config)
            winners = precedence.winners(precedence.read(given, "", lambda _: Settings()), name)
            selectors = finish(resolve.compiled(found.spec.selectors))
            want = Want(claim.metadata.namespace, selectors, winners.on_gpu, winners.on_mig)
            requests.append(Request(position, (Option(name, want, exact.count),)))
    return Demand(tuple(requests))
