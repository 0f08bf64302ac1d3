"""Holds translated pods to ResourceQuotas on the resources that translation took out of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from controller.scheduler.placement import node_filters
from controller.scheduler.quota.charges import Amount, Charge, Scope
from gpu_core.api.reasons import BEYOND_QUOTA, NoFit, Reason
from gpu_core.k8s.objects import Requirement, Unparsed
from gpu_core.k8s.quantity import stored_quantity


def covers(spec: Mapping[str, Any], scope: Scope) -> bool:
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


def _keys_for(name: str, quota: Unparsed) -> list[str]:
    hard = (quota.spec or {}).get("hard", {})
    return [key for key in (name, f"limits.{name}", f"requests.{name}") if key in hard]


def _text(amount: Amount) -> str:
    return f"{float(amount):.3f}".rstrip("0").rstrip(".")


class Quotas:
    """What each namespace's translated pods use. `limits_of` gives a namespace's ResourceQuotas."""

    def __init__(self, limits_of: Callable[[str], Sequence[Unparsed]] = lambda _: ()) -> None:
        self._limits_of = limits_of
        self._charges: dict[str, Charge] = {}
        self._used: dict[str, dict[tuple[Scope, str], Amount]] = {}
        """By namespace, and then by scope and resource."""
        self.eased: set[str] = set()
        """The namespaces in which more may fit than before, until taken from here."""

    def put(self, key: str, charge: Charge | None) -> None:
        """Sets what the pod with this key counts for."""
        if self._charges.get(key) == charge:
            return
        if before := self._charges.pop(key, None):
            self._count(before, -1)
            self.eased.add(before.namespace)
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

    def refusal_of_all(self, charges: Iterable[Charge | None]) -> NoFit | None:
        """For pods that start together. They are added up by scope."""
        totals: dict[Scope, Charge] = {}
        for charge in filter(None, charges):
            if known := totals.get(charge.scope):
                by_class, meters = known.by_class | charge.by_class, known.metered | charge.metered
                charge = Charge(
                    known.namespace, known.scope, known.amounts, by_class, (meters,)
                ).plus(charge.amounts)
            totals[charge.scope] = charge
        refusals = [
            refusal
            for charge in totals.values()
            for quota in self._limits_on(charge)
            for refusal in self._exceeded(quota, charge)
        ]
        return min(refusals, key=lambda refusal: bool(refusal.waiting_can_help), default=None)

    def _exceeded(self, quota: Unparsed, charge: Charge) -> Iterator[NoFit]:
        hard, counted = (quota.spec or {}).get("hard", {}), (quota.status or {}).get("used", {})
        for name, amount in charge.amounts:
            for key in _keys_for(name, quota) if amount else ():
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
