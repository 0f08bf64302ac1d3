"""Holds translated pods to ResourceQuotas on the resources that translation took out of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from controller.placement import node_filters
from dra_driver.api import names, resource_names
from dra_driver.api.config import translated_amounts
from dra_driver.api.objects import Claim, DeviceClass, Requirement, Unparsed
from dra_driver.api.pod import Pod
from dra_driver.api.quantity import stored_quantity
from dra_driver.api.reasons import NoFit, Reason


class _Scope(NamedTuple):
    """What a quota's scopes can ask about a pod."""

    has_deadline: bool
    priority_class: str


@dataclass(frozen=True)
class Charge:
    """What one pod counts for in its namespace's quotas."""

    namespace: str
    scope: _Scope
    amounts: tuple[tuple[str, int], ...]
    by_class: frozenset[str]
    """For these, a quota's own figure may include translated pods already. Kubernetes holds claims
    to that figure itself."""


def charge_of(pod: Pod, claims: Iterable[Claim], classes: Iterable[DeviceClass]) -> Charge | None:
    """None for a pod that was not translated."""
    amounts: Counter[str] = Counter()
    for config in (config for claim in claims for config in claim.spec.devices.config):
        if parameters := config.parameters_for(names.DRIVER):
            amounts.update(translated_amounts(parameters))
    if not amounts:
        return None
    return Charge(
        pod.metadata.namespace,
        _Scope(pod.spec.active_deadline_seconds is not None, pod.spec.priority_class_name),
        tuple(sorted(amounts.items())),
        resource_names.backed_by_classes(amounts, classes),
    )


def _covers(spec: Mapping[str, Any], scope: _Scope) -> bool:
    """Scopes that are not known here count as covering the pod."""
    rules = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
    rules += spec.get("scopeSelector", {}).get("matchExpressions", ())
    facts = {"Terminating" if scope.has_deadline else "NotTerminating": ""}
    if scope.priority_class:
        facts["PriorityClass"] = scope.priority_class
    return all(
        node_filters.holds(Requirement.model_validate({**rule, "key": rule["scopeName"]}), facts)
        for rule in rules
        if rule["scopeName"] in ("Terminating", "NotTerminating", "PriorityClass")
    )


class Quotas:
    """What each namespace's translated pods use. `limits_of` gives a namespace's ResourceQuotas."""

    def __init__(self, limits_of: Callable[[str], Sequence[Unparsed]] = lambda _: ()) -> None:
        self._limits_of = limits_of
        self._charges: dict[str, Charge] = {}
        self._used: dict[str, dict[_Scope, Counter[str]]] = {}
        self.eased: set[str] = set()
        """The namespaces in which more may fit than before, until taken from here."""

    def put(self, key: str, charge: Charge | None) -> None:
        """Sets what the pod with this key counts for."""
        if self._charges.get(key) == charge:
            return
        if before := self._charges.pop(key, None):
            used = self._used[before.namespace]
            used[before.scope] -= Counter(dict(before.amounts))
            if not any(used.values()):
                del self._used[before.namespace]
            self.eased.add(before.namespace)
        if charge:
            self._charges[key] = charge
            used = self._used.setdefault(charge.namespace, {})
            used.setdefault(charge.scope, Counter()).update(dict(charge.amounts))

    def refusal_of_all(self, charges: Iterable[Charge | None]) -> NoFit | None:
        """For pods that start together. They are added up by scope."""
        totals: dict[_Scope, Charge] = {}
        for charge in filter(None, charges):
            if known := totals.get(charge.scope):
                amounts = Counter(dict(known.amounts)) + Counter(dict(charge.amounts))
                by_class = known.by_class | charge.by_class
                charge = Charge(charge.namespace, charge.scope, tuple(amounts.items()), by_class)
            totals[charge.scope] = charge
        return next(filter(None, map(self._refusal, totals.values())), None)

    def _refusal(self, charge: Charge) -> NoFit | None:
        limits = (
            q for q in self._limits_of(charge.namespace) if _covers(q.spec or {}, charge.scope)
        )
        found = (
            self._exceeded(quota, charge, *entry) for quota in limits for entry in charge.amounts
        )
        refusals = list(filter(None, found))
        return next(
            (r for r in refusals if r.reason is Reason.TOO_LARGE), next(iter(refusals), None)
        )

    def _exceeded(self, quota: Unparsed, charge: Charge, name: str, amount: int) -> NoFit | None:
        hard, counted = (quota.spec or {}).get("hard", {}), (quota.status or {}).get("used", {})
        for key in sorted({name, f"requests.{name}", f"limits.{name}"} & hard.keys()):
            by_scope = self._used.get(charge.namespace, {}).items()
            ours = sum(used[name] for scope, used in by_scope if _covers(quota.spec, scope))
            used = ours + (0 if name in charge.by_class else stored_quantity(counted.get(key, "0")))
            if used + amount > (limit := stored_quantity(hard[key])):
                text = f"ResourceQuota {quota.key}: {key}: needs {amount}; {used} of {hard[key]} is used"
                return NoFit(Reason.TOO_LARGE if amount > limit else Reason.QUOTA_EXCEEDED, (text,))
        return None
