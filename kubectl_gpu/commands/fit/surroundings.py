"""The objects that decide what becomes of a namespace's pods: the cluster's, and the manifest's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from controller.admission.time_limits import ceiling_in
from controller.admission.translation import Context, one_line
from controller.engine import Tuning
from gpu_core import names
from gpu_core.api import autoscaler, translating
from gpu_core.api.budget import Standing
from gpu_core.api.policy import Policy
from gpu_core.api.time_limits import Ceiling
from gpu_core.client import resources
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.model import parse
from gpu_core.k8s.objects import Claim, DeviceClass, KubeObject, PriorityClass, Unparsed
from kubectl_gpu.commands.fit.manifest import Item
from kubectl_gpu.session import Session, unless_forbidden


@dataclass(frozen=True)
class Installation:
    """The chart's values that decide what becomes of a pod."""

    policy: Policy
    tuning: Tuning


def installation_of(classes: dict[str, DeviceClass]) -> Installation:
    """Reads the values that the chart notes on its class."""
    annotations = classes[names.GPU_CLASS].metadata.annotations
    values: dict[str, Any] = json.loads(annotations.get(names.INSTALLED_WITH, "{}"))
    sharing, scheduling = values.get("sharing") or {}, values.get("scheduling") or {}
    is_scheduler = annotations.get(names.ALLOCATOR) == "scheduler"
    policy = Policy(
        sharing.get("defaultMpsScope", Policy.default_mps_scope),
        sharing.get("allowClusterScope", Policy.allow_cluster_scope),
        values.get("tolerationKey", Policy.toleration_key),
        "scheduler" if is_scheduler else "controller",
        sharing.get("defaultStrategy", Policy.default_strategy),
    )
    tuning = Tuning(
        scheduling.get("preemption", Tuning.preemption),
        scheduling.get("movableByDefault", Tuning.movable_by_default),
        scheduling.get("rebalanceAfterSeconds", Tuning.rebalance_after_seconds),
        scheduling.get("holdAfterSeconds", Tuning.hold_after_seconds),
        autoscaler.installed_with(classes[names.GPU_CLASS]),
        scheduling.get("reclaimDeadlineSeconds", Tuning.reclaim_deadline_seconds),
        scheduling.get("fairShareHalfLifeHours", Tuning.fair_share_half_life_hours),
    )
    return Installation(policy, tuning)


def given(items: Sequence[Item], kind: str, resource: Resource[T], namespace: str = "") -> list[T]:
    """The manifest's objects of one kind. With no namespace, the kind is cluster-scoped."""
    found = []
    for item in items:
        if item.kind == kind and namespace in ("", item.namespace):
            meta = item.tree["metadata"] | {
                "namespace": namespace,
                "uid": f"{namespace}/{item.where}",
            }
            found.append(parse(resource.model, item.tree | {"metadata": meta}, item.where))
    return found


@dataclass(frozen=True)
class Surroundings:
    """The objects around one namespace's pods. Each map is by name."""

    context: Context
    is_translated: bool
    templates: dict[str, Unparsed]
    claims: dict[str, Claim]
    parameters: dict[str, dict[str, Unparsed]]
    """By kind."""
    quotas: dict[str, Unparsed]
    priority_classes: dict[str, PriorityClass]
    ceiling: Ceiling | None


def once_applied(name: str, *versions: KubeObject | None) -> KubeObject:
    """A namespace with the labels by which a budget would select it.

    `kubectl apply` leaves those that the manifest does not name, and the API server adds one.
    """
    labels = {k: v for item in filter(None, versions) for k, v in item.metadata.labels.items()}
    labels["kubernetes.io/metadata.name"] = name
    return KubeObject.model_validate({"metadata": {"name": name, "labels": labels}})


async def _namespace(session: Session, items: Sequence[Item], name: str) -> KubeObject:
    stored = None
    with unless_forbidden():
        stored = await session.client.get(resources.NAMESPACES, name)
    written = (item for item in given(items, "Namespace", resources.NAMESPACES) if item.key == name)
    return once_applied(name, stored, *written)


async def _ceiling(
    session: Session, items: Sequence[Item], namespace: str, labels: Mapping[str, str]
) -> Ceiling | None:
    """By the budgets, or for a user who may not list them by the namespace's standing."""
    standing = Standing()
    with unless_forbidden():
        standing = await session.standing(namespace)
    if not (stored := await session.visible(resources.BUDGETS)) and (most := standing.max_runtime):
        return Ceiling(most.seconds, most.budget)
    budgets = {item.key: item for item in (*stored, *given(items, "GpuBudget", resources.BUDGETS))}
    had = {namespace: standing.team.name} if standing.team else {}
    return ceiling_in(namespace, list(budgets.values()), {namespace: labels}, had)


async def read(
    session: Session,
    items: Sequence[Item],
    namespace: str,
    classes: dict[str, DeviceClass],
    installation: Installation,
) -> Surroundings:
    async def merged(kind: str, resource: Resource[T], where: str = namespace) -> dict[str, T]:
        found = [*await session.visible(resource, where), *given(items, kind, resource, where)]
        return {item.metadata.name: item for item in found}

    labels = (await _namespace(session, items, namespace)).metadata.labels
    parameters = {kind: await merged(kind, found) for kind, found in resources.PARAMETERS.items()}
    quotas = {q.metadata.name: q for q in await session.visible(resources.QUOTAS, namespace)}
    for quota in given(items, "ResourceQuota", resources.QUOTAS, namespace):
        status = quotas.get(quota.metadata.name, quota).status
        quotas[quota.metadata.name] = quota.model_copy(update={"status": status})
    # A claim cannot be changed, so one that exists counts as it is.
    claims = [*given(items, "ResourceClaim", resources.CLAIMS, namespace)]
    claims += await session.visible(resources.CLAIMS, namespace)
    return Surroundings(
        Context(
            installation.policy,
            {name: item.spec for name, item in parameters[one_line.PARAMETERS].items()},
            classes | {c.key: c for c in given(items, "DeviceClass", resources.CLASSES)},
            list((await merged("LimitRange", resources.LIMIT_RANGES)).values()),
        ),
        translating.is_on(labels, classes),
        await merged("ResourceClaimTemplate", resources.WHOLE_TEMPLATES),
        {claim.metadata.name: claim for claim in claims},
        parameters,
        quotas,
        await merged("PriorityClass", resources.PRIORITY_CLASSES, ""),
        await _ceiling(session, items, namespace, labels),
    )
