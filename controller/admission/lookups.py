"""What the webhook reads from the API server. It keeps no caches, as every replica serves it."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NamedTuple

import anyio
from pydantic import ValidationError

from controller.admission import budgets, review, time_limits
from controller.admission.mirror import Mirror, Sizes
from controller.admission.translation import one_line, own_claims, templates, trees
from controller.admission.translation.context import Context, Json
from controller.scheduler.quota.costs import FREE, Cost
from gpu_core import names
from gpu_core.api import budget, containers, precedence, resource_names, translating
from gpu_core.api.config import Reference, read_spec
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.time_limits import Ceiling
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceClass, DeviceConfig, Metadata, Unparsed
from gpu_core.k8s.pod import Pod, PodClaim
from gpu_core.scheduler_mode import requests
from gpu_core.scheduler_mode.results import allocated_claim_of

# A warning is not worth holding a request up for, however many claims it names.
_PATIENCE_SECONDS = 2


class Requested(NamedTuple):
    """One of a pod's requests, by its claim's name in the pod, with the settings that win."""

    alias: str
    request: str
    settings: Settings
    devices: int
    is_mig: bool


async def classes(client: Client) -> dict[str, DeviceClass]:
    return {found.key: found for found in (await client.list(resources.CLASSES))[0]}


async def is_translated(client: Client, namespace: str) -> bool:
    found, _ = await client.list(resources.NAMESPACES, fields=f"metadata.name={namespace}")
    return translating.is_on(found[0].metadata.labels if found else {}, await classes(client))


async def classes_of_claim(client: Client, item: Json) -> dict[str, DeviceClass]:
    """The classes, unless the claim names only the chart's two, which have no config."""
    named = {o.get("deviceClassName") for o in requests.options_in(review.devices_of(item))}
    return {} if named <= names.OWN_CLASSES else await classes(client)


def _names_a_class_resource(pod: Json) -> bool:
    each = (trees.resources_of(c) for c, _ in trees.containers_of(pod["spec"]))
    now = any(name.startswith(resource_names.CLASS_PREFIX) for r in each for name in r)
    return now or resource_names.CLASS_PREFIX in trees.annotations_of(pod).get(names.SERVED, "")


async def classes_for(client: Client, pod: Json) -> dict[str, DeviceClass]:
    """All the classes if the pod may name one, and else none."""
    value = trees.annotations_of(pod).get(names.GPU)
    by_name = value is not None and not one_line.is_literal(value.strip())
    return await classes(client) if by_name or _names_a_class_resource(pod) else {}


async def _sizes_for(mirror: Mirror, namespace: str, pod: Json) -> Sizes:
    name = one_line.name_in(trees.annotations_of(pod).get(names.GPU, ""))
    if name and not _names_a_class_resource(pod) and (sizes := mirror.sizes(namespace, name)):
        return sizes
    client, kind = mirror.client, resources.PARAMETERS[one_line.PARAMETERS]
    known = await classes_for(client, pod)
    if name and (found := await client.get(kind, f"{namespace}/{name}")):
        return Sizes([found], known)
    if known and name not in known:
        to_suggest, _ = await client.list(kind, namespace=namespace)
        return Sizes(to_suggest, known)
    return Sizes([], known)


async def context_for(mirror: Mirror, policy: Policy, namespace: str, pod: Json) -> Context:
    parameters, known = await _sizes_for(mirror, namespace, pod)
    ranges = await mirror.limit_ranges(namespace)
    return Context(policy, {item.metadata.name: item.spec for item in parameters}, known, ranges)


async def budgets_around(client: Client, namespace: str) -> budgets.Around:
    """All the budgets, with what it takes to tell this one namespace's team."""
    stored, _ = await client.list(resources.BUDGETS)
    if not any(budget.may_select(item.spec) for item in stored):
        return budgets.Around(stored, {}, {})
    found, _ = await client.list(resources.NAMESPACES, fields=f"metadata.name={namespace}")
    standings, _ = await client.list(resources.STANDINGS, namespace=namespace)
    had = budget.teams_in(standings)
    return budgets.Around(stored, {item.key: item.metadata.labels for item in found}, had)


async def budget_warnings(client: Client, name: str, item: Json | None) -> list[str]:
    """For a valid budget, or the deletion of one. Raises InputError if it cannot stand beside the others.

    These are the warnings that can be told in a moment. The budgets' statuses give them too.
    """
    new, labels = item and Unparsed.model_validate(item), {}
    stored, _ = await client.list(resources.BUDGETS)
    if new and any(budget.may_select(other.spec) for other in (new, *stored)):
        with anyio.move_on_after(_PATIENCE_SECONDS / 2), contextlib.suppress(KubeError):
            labels = {
                n.key: n.metadata.labels for n in (await client.list(resources.NAMESPACES))[0]
            }
    teams, warnings = budgets.review(name, new or None, budgets.Around(stored, labels, {}))
    team = next((team for team in teams if team.name == name), None)
    if team and (team.guaranteed or team.guaranteed_gpus or team.gpu_limits):
        with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(KubeError):
            gpu_nodes, _ = await client.list(resources.GPU_NODES)
            nodes = {node.key: node for node in (await client.list(resources.NODES))[0]}
            warnings += budgets.gpu_warnings(team, teams, gpu_nodes, nodes)
    return warnings


async def cost_of_joining(client: Client, pod: Pod, where: str) -> Cost:
    """What a pod with a nodeName adds to the claims in use, as far as can be told in a moment.

    Raises InputError if one of them is on another node, since the pod could not start.
    """
    cost, name = FREE, pod.spec.node_name
    with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(KubeError):
        for key in sorted(pod.used_claim_keys())[: containers.MAX_USERS]:
            claim = await client.get(resources.CLAIMS, key)
            allocated = claim and allocated_claim_of(claim, {})
            if allocated and allocated.node != name:
                raise InputError(
                    f"{where}: spec.nodeName: claim {key} has its GPUs on node {allocated.node}, so "
                    "the pod could not start; leave out nodeName, and it is placed there"
                )
            if claim and allocated and (gpu_node := await client.get(resources.GPU_NODES, name)):
                node = await client.get(resources.NODES, name)
                cost += budgets.growth(pod, claim, allocated, gpu_node, node)
    return cost


async def ceiling_for(client: Client, namespace: str) -> Ceiling | None:
    """The most time that the namespace's budgets allow a pod."""
    return time_limits.ceiling_in(namespace, *await budgets_around(client, namespace))


async def job_labels_of(client: Client, namespace: str, pod: Json) -> Mapping[str, str]:
    """Those of the Job that makes the pod, as far as can be told in a moment."""
    owner = Metadata.model_validate(pod.get("metadata") or {}).owner
    if owner and owner.kind == "Job":
        with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.suppress(KubeError):
            job = await client.get(resources.BARE_JOBS, f"{namespace}/{owner.name}")
            if job and job.metadata.uid == owner.uid:
                return job.metadata.labels
    return {}


async def joins_our_claim(client: Client, pod: Pod) -> bool:
    """Whether it names a claim that has GPUs already, and so could start with no word from us."""
    for key in sorted(pod.used_claim_keys())[: containers.MAX_USERS]:
        if (claim := await client.get(resources.CLAIMS, key)) and claim.results_of(names.DRIVER):
            return True
    return False


async def claim_of(client: Client, namespace: str, pod: Pod, entry: PodClaim) -> Claim | None:
    if ask := own_claims.ask_in(entry.resource_claim_name):
        return templates.claim_for(ask)
    if entry.resource_claim_name:
        return await client.get(resources.CLAIMS, f"{namespace}/{entry.resource_claim_name}")
    if ask := templates.read_annotation(pod.metadata.annotations, "").get(entry.name):
        return templates.claim_for(ask)
    key = f"{namespace}/{entry.resource_claim_template_name}"
    template = await client.get(resources.WHOLE_TEMPLATES, key)
    return Claim.model_validate(template.spec) if template else None


async def has_our_claim(client: Client, namespace: str, pod: Pod) -> bool:
    """Whether one of the pod's claims is for our devices, as far as can be told in a moment."""
    with (
        anyio.move_on_after(_PATIENCE_SECONDS),
        contextlib.suppress(InputError, KubeError, ValidationError),
    ):
        known = await classes(client)
        ours = {name for name, found in known.items() if found.names_driver(names.DRIVER)}
        for entry in pod.spec.resource_claims[: containers.MAX_USERS]:
            claim = await claim_of(client, namespace, pod, entry)
            if claim and any(o.device_class_name in ours for o in claim.options().values()):
                return True
    return False


async def _read(
    client: Client, namespace: str, configs: Sequence[DeviceConfig]
) -> list[precedence.Config]:
    named: dict[Reference, Settings] = {}
    for reference in precedence.references(configs, ""):
        resource, key = resources.PARAMETERS[reference.kind], f"{namespace}/{reference.name}"
        found = await client.get(resource, key)
        named[reference] = read_spec(reference.kind, found and found.spec, "")
    return list(precedence.read(configs, "", named.__getitem__))


async def _requests(client: Client, namespace: str, pod: Pod) -> AsyncIterator[Requested]:
    for entry in pod.spec.resource_claims[: containers.MAX_USERS]:
        if (claim := await claim_of(client, namespace, pod, entry)) is None:
            continue
        own = await _read(client, namespace, claim.spec.devices.config)
        for name, exact in claim.options().items():
            found = None
            if exact.device_class_name not in names.OWN_CLASSES:
                found = await client.get(resources.CLASSES, exact.device_class_name)
            if found and found.rules_out(names.DRIVER):
                continue
            defaults = await _read(client, namespace, found.spec.config if found else ())
            winners = precedence.winners([*defaults, *own], name)
            is_mig = exact.device_class_name == names.MIG_CLASS
            request = name.partition("/")[0]
            yield Requested(entry.name, request, winners.on(mig=is_mig), exact.count, is_mig)


async def requests_of(client: Client, namespace: str, pod: Pod) -> Iterable[Requested]:
    """As many of the pod's requests as can be told in a moment."""
    found = []
    with (
        anyio.move_on_after(_PATIENCE_SECONDS),
        contextlib.suppress(InputError, KubeError, ValidationError),
    ):
        async for requested in _requests(client, namespace, pod):
            found.append(requested)
    return found
