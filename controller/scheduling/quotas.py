"""Holds translated pods to ResourceQuotas on the resources that translation took out of them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from controller.placement import node_filters
from controller.placement.explain import NoFit
from controller.state.cluster import Cluster
from controller.state.watches import Watches
from dra_driver.api import names, resource_names
from dra_driver.api.config import translated_amounts
from dra_driver.api.objects import Claim, Requirement, Unparsed
from dra_driver.api.pod import Pod
from dra_driver.api.quantity import parse_quantity


def _original_resources(claims: Iterable[Claim]) -> Counter[str]:
    total: Counter[str] = Counter()
    for claim in claims:
        for config in claim.spec.devices.config:
            total.update(translated_amounts(config.parameters_for(names.DRIVER) or {}))
    return total


def _covers(spec: Mapping[str, Any], pod: Pod) -> bool:
    """Scopes that are not known here count as covering the pod."""
    rules = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes", ())]
    rules += spec.get("scopeSelector", {}).get("matchExpressions", ())
    deadline = pod.spec.active_deadline_seconds is not None
    facts = {"Terminating": "" if deadline else None, "NotTerminating": None if deadline else ""}
    facts["PriorityClass"] = pod.spec.priority_class_name or None
    labels = {name: value for name, value in facts.items() if value is not None}
    return all(
        node_filters.holds(Requirement.model_validate({**rule, "key": rule["scopeName"]}), labels)
        for rule in rules
        if rule["scopeName"] in facts
    )


def _exceeded(
    quotas: Sequence[Unparsed],
    pod: Pod,
    needed: Counter[str],
    running: Sequence[tuple[Pod, Counter[str]]],
    by_class: Collection[str],
) -> NoFit | None:
    """`running` holds the namespace's other translated pods, with what they have been granted.

    For a resource in `by_class`, the quota's own figure may include those pods' claims already.
    Kubernetes holds claims to that figure itself.
    """
    for quota in quotas:
        hard, counted = quota.spec.get("hard", {}), (quota.status or {}).get("used", {})
        for name, amount in needed.items() if _covers(quota.spec, pod) else ():
            for key in {name, f"requests.{name}", f"limits.{name}"} & hard.keys():
                used = parse_quantity(str(0 if name in by_class else counted.get(key, 0)))
                used += sum(held[name] for other, held in running if _covers(quota.spec, other))
                if used + amount > parse_quantity(str(hard[key])):
                    text = f"ResourceQuota {quota.key}: {key}: needs {amount}; {used} of {hard[key]} is used"
                    return NoFit("QuotaExceeded", (text,))
    return None


def check(
    pod: Pod, watches: Watches, cluster: Cluster, counts: Callable[[Pod], bool]
) -> NoFit | None:
    """`counts` says which of the namespace's other pods use up the quota."""

    def original(of: Pod) -> Counter[str]:
        return _original_resources(filter(None, cluster.claims_of(of)))

    namespace = pod.metadata.namespace
    limits = watches.quotas_by_namespace[namespace]
    if not limits or not (needed := original(pod)):
        return None
    others = (
        p for p in watches.claiming_pods_by_namespace[namespace] if p.key != pod.key and counts(p)
    )
    by_class = resource_names.backed_by_classes(needed, watches.classes.items.values())
    return _exceeded(limits, pod, needed, [(other, original(other)) for other in others], by_class)
