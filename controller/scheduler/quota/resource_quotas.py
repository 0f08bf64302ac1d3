"""Holds translated pods to ResourceQuotas on the resources that translation took out of them.

A resource that counts devices is charged as it was written. One that measures memory or threads is
metered: it is charged by what the pod is granted, which can depend on the GPU.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from controller.scheduler.events import Events, QuotaFreed
from controller.scheduler.placement import resolve
from controller.scheduler.placement.demand import Demand, DeviceNeeds, Option, Request
from controller.scheduler.placement.node_state import GpuInfo
from controller.scheduler.placement.placer import Plan
from controller.scheduler.quota import prices
from gpu_core import names
from gpu_core.api import mixed_claims, precedence, resource_names
from gpu_core.api.config import translated_amounts
from gpu_core.api.inventory import Gpu
from gpu_core.api.reasons import BEYOND_QUOTA, NoFit, Reason
from gpu_core.api.resource_names import Unit
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share
from gpu_core.booking import Target
from gpu_core.booking.parts import part_of
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Claim, DeviceClass, Requirement, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import stored_quantity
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

    def negated(self) -> "Charge":
        return dataclasses.replace(self, amounts=tuple((name, -n) for name, n in self.amounts))

    def merged(self, other: "Charge") -> "Charge":
        """The sum for two pods of one namespace and scope."""
        by_class, meters = self.by_class | other.by_class, (self.metered | other.metered,)
        return dataclasses.replace(self, by_class=by_class, meters=meters).plus(other.amounts)

    def granted(self, shares: Iterable[tuple[int, Gpu, Share]]) -> "Charge":
        """With these shares metered. Each comes after the position of its claim."""
        return self.plus(
            (name, _measure(resource_names.UNITS[name], gpu, share))
            for position, gpu, share in shares
            for name in self.meters[position]
        )

    def under(self, plan: Plan) -> "Charge":
        if not self.metered:
            return self
        return self.granted((p.claim, plan.node.gpus[p.gpu].gpu, p.share) for p in plan.fit.picks)

    def bound(
        self, demand: Demand, models: Sequence[GpuInfo], extreme: Callable[[list[Amount]], Amount]
    ) -> Steps["Charge"]:
        """The least (with `min`) or the most (with `max`) that any of these models would make it."""
        more = []
        for request in demand.requests:
            if not (metered := self.meters[request.claim]):
                continue
            option = request.options[0]
            offered = yield from prices.offers_on(option.needs, models)
            for name in metered:
                unit = resource_names.UNITS[name]
                each = [_measure(unit, info.gpu, share) for info, share in offered]
                each = each or [0, _on_any_gpu(unit, option.needs.on_gpu)]
                more.append((name, extreme(each) * (option.count or 1)))
        return self.plus(more)


def _written(claim: Claim) -> Iterator[dict[str, int]]:
    for config in claim.spec.devices.config:
        amounts = translated_amounts(config.parameters_for(names.DRIVER) or {})
        if amounts is not None:
            yield amounts


def of_pod(pod: Pod, claims: Iterable[Claim], classes: Iterable[DeviceClass]) -> Charge | None:
    """A pod's charge, with nothing metered yet. None for a pod whose claims its owner wrote."""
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


def _on_any_gpu(unit: Unit, settings: Settings) -> Amount:
    """The most that it could be, on a GPU that the cluster does not have yet."""
    if unit is Unit.GPUS:
        return 1
    if unit is Unit.PERCENT:
        return settings.compute_percent or (0 if settings.memory_mib else 100)
    mib = settings.memory_mib or _LARGEST_GPU_MIB
    return mib if unit is Unit.MIB else -(-mib // 1024)


def demand_for_scheduler(claims: Sequence[Claim], classes: Mapping[str, DeviceClass]) -> Demand:
    """Roughly what kube-scheduler will give these claims. Raises InputError."""
    requests = []
    for position, claim in enumerate(claims):
        for name, exact in list(mixed_claims.maybe_for_gpus(claim, classes).items())[:1]:
            found = classes.get(exact.device_class_name) or DeviceClass()
            given = (*found.spec.config, *claim.spec.devices.config)
            winners = precedence.winners(precedence.read(given, "", lambda _: Settings()), name)
            selectors = finish(resolve.compiled(found.spec.selectors))
            needs = DeviceNeeds(claim.metadata.namespace, selectors, winners.on_gpu, winners.on_mig)
            requests.append(Request(position, (Option(name, needs, exact.count),)))
    return Demand(tuple(requests))


def covers(spec: Mapping[str, Any], scope: Scope) -> bool:
    """Whether a quota applies to such a pod. Scopes that are not known here count as covering it."""
    rules = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
    rules += spec.get("scopeSelector", {}).get("matchExpressions", ())
    facts = {"Terminating" if scope.has_deadline else "NotTerminating": ""}
    if scope.priority_class:
        facts["PriorityClass"] = scope.priority_class
    return all(
        node_selection.matches(
            Requirement.model_validate({**rule, "key": rule["scopeName"]}), facts
        )
        for rule in rules
        if rule["scopeName"] in ("Terminating", "NotTerminating", "PriorityClass")
    )


def depends_on_a_deadline(quota: Unparsed, pod: Pod) -> bool:
    """Whether giving the pod an activeDeadlineSeconds would move it into the quota, or out of it."""
    spec, scope = quota.spec or {}, Scope.of(pod)
    return covers(spec, scope) != covers(spec, scope._replace(has_deadline=True))


def _keys_for(name: str, quota: Unparsed) -> list[str]:
    hard = (quota.spec or {}).get("hard", {})
    return [key for key in (name, f"limits.{name}", f"requests.{name}") if key in hard]


def _text(amount: Amount) -> str:
    return f"{float(amount):.3f}".rstrip("0").rstrip(".")


class ResourceQuotas:
    """What each namespace's translated pods use, and whether its quotas allow more."""

    def __init__(self, events: Events, quotas_of: Callable[[str], Sequence[Unparsed]]) -> None:
        self._events = events
        self._limits_of = quotas_of
        self._charges: dict[str, Charge] = {}
        self._used: dict[str, dict[tuple[Scope, str], Amount]] = {}
        """By namespace, and then by scope and resource."""

    def put(self, key: str, charge: Charge | None) -> None:
        """Sets what the pod with this key counts for."""
        if self._charges.get(key) == charge:
            return
        if before := self._charges.pop(key, None):
            self._count(before, -1)
            self._events.publish(QuotaFreed(before.namespace))
        if charge:
            self._charges[key] = charge
            self._count(charge, 1)

    def _count(self, charge: Charge, sign: int) -> None:
        used = self._used.setdefault(charge.namespace, {})
        for name, amount in charge.amounts:
            if total := used.pop((charge.scope, name), 0) + sign * amount:
                used[charge.scope, name] = total
        if not used:
            del self._used[charge.namespace]

    def _limits_on(self, charge: Charge) -> Iterator[Unparsed]:
        limits = self._limits_of(charge.namespace)
        return (quota for quota in limits if covers(quota.spec or {}, charge.scope))

    def meter(self, charge: Charge | None) -> bool:
        """Whether a quota limits anything that depends on what the pod is granted."""
        if charge is None:
            return False
        return any(_keys_for(name, q) for q in self._limits_on(charge) for name in charge.metered)

    def refusal(self, charges: Iterable[Charge]) -> NoFit | None:
        """Which quota these charges would pass. One that waiting cannot help comes first."""
        refusals = [
            refusal
            for charge in charges
            for quota in self._limits_on(charge)
            for refusal in self._exceeded(quota, charge)
        ]
        return min(refusals, key=lambda refusal: bool(refusal.waiting_can_help), default=None)

    def _exceeded(self, quota: Unparsed, charge: Charge) -> Iterator[NoFit]:
        hard, counted = (quota.spec or {}).get("hard", {}), (quota.status or {}).get("used", {})
        for name, amount in charge.amounts:
            for key in _keys_for(name, quota) if amount > 0 else ():
                used = sum(
                    taken
                    for (scope, resource), taken in self._used.get(charge.namespace, {}).items()
                    if resource == name and covers(quota.spec, scope)
                )
                used += 0 if name in charge.by_class else stored_quantity(counted.get(key, "0"))
                if used + amount <= (limit := stored_quantity(hard[key])):
                    continue
                text = (
                    f"ResourceQuota {quota.key}: {key}: needs {_text(amount)}; {_text(used)} of "
                    f"{hard[key]} is used"
                )
                if amount <= limit:
                    yield NoFit(Reason.QUOTA_EXCEEDED, (text,))
                elif name in charge.metered:
                    yield NoFit(Reason.QUOTA_EXCEEDED, (text, BEYOND_QUOTA))
                else:
                    yield NoFit(Reason.TOO_LARGE, (text,))
