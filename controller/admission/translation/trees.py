"""Reads and edits a pod, or a pod template, as a tree."""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from controller.admission.translation import limit_ranges, reuse, templates
from controller.admission.translation.context import Ask, Context, Tree
from gpu_core import names
from gpu_core.api import resource_names
from gpu_core.k8s.model import InputError, printable

MAX_ENTRIES = 10_000
MAX_MANAGERS = 32
GATE = {"name": names.SCHEDULING_GATE}
TOLERATION = {"key": names.GPU_TAINT, "operator": "Exists", "effect": "NoSchedule"}


class PodContainer(NamedTuple):
    """A container, and whether it is an init container that ends before the next one starts."""

    tree: Tree
    runs_alone: bool


def annotations_of(pod: Mapping[str, Any]) -> Mapping[str, Any]:
    return (pod.get("metadata") or {}).get("annotations") or {}


def written_in(pod: Mapping[str, Any], part: str, field: str) -> set[str]:
    """The entries of a map or list that the pod's author wrote, as managedFields spells them.

    The API server notes those before any webhook runs.
    """
    entries = ((pod.get("metadata") or {}).get("managedFields") or ())[:MAX_MANAGERS]
    parts = ((entry.get("fieldsV1") or {}).get(f"f:{part}") or {} for entry in entries)
    return {key for found in parts for key in found.get(f"f:{field}") or ()}


def containers_of(spec: Mapping[str, Any]) -> Iterator[PodContainer]:
    """The containers, in the order in which they start."""
    for container in spec.get("initContainers") or ():
        yield PodContainer(container, container.get("restartPolicy") != "Always")
    for container in spec.get("containers") or ():
        yield PodContainer(container, runs_alone=False)


def resources_of(container: Mapping[str, Any]) -> dict[str, Any]:
    resources = container.get("resources") or {}
    return {**(resources.get("requests") or {}), **(resources.get("limits") or {})}


def check_size(pod: Mapping[str, Any], where: str) -> None:
    """Refuses a huge pod, which the webhook sees before the API server has checked its size."""
    metadata = pod.get("metadata") or {}
    count = len(annotations_of(pod)) + len(metadata.get("labels") or ())
    for container, _ in containers_of(pod["spec"]):
        count += 1 + len(resources_of(container)) + len(container.get("env") or ())
    if count > MAX_ENTRIES:
        raise InputError(
            f"{where} has {count:,} containers, resources, variables, annotations and labels, and "
            f"the limit is {MAX_ENTRIES:,}; use fewer"
        )


def amounts_of(
    pod: Mapping[str, Any], container: Tree, context: Context, where: str
) -> dict[str, int]:
    """The GPU resources that the container asks for."""
    labels, resources = (pod.get("metadata") or {}).get("labels") or {}, resources_of(container)
    given = {
        n: v for n, v in resources.items() if resource_names.is_gpu_resource(n, context.classes)
    }
    amounts = resource_names.read_amounts(given, where)
    if resource_names.ACK_MEMORY in amounts and resource_names.ACK_COUNT in labels:
        count = {resource_names.ACK_COUNT: labels[resource_names.ACK_COUNT]}
        amounts |= resource_names.read_amounts(count, where)
    return amounts


def inside(where: str, container: Tree) -> str:
    return f"{where}: container {printable(str(container.get('name')))}"


def aliases_of(container: Mapping[str, Any]) -> set[str]:
    """The names of the pod's claims that the container uses."""
    return {str(use.get("name")) for use in (container.get("resources") or {}).get("claims") or ()}


def user_of(spec: Mapping[str, Any], aliases: Set[str]) -> str | None:
    """The name of the first container that uses one of these claims."""
    users = (container for container, _ in containers_of(spec) if aliases & aliases_of(container))
    return next((str(container.get("name")) for container in users), None)


def take_out(container: Tree, taken: Mapping[str, int], context: Context) -> None:
    kept_as_zero = limit_ranges.named_in(context.limit_ranges, taken)
    # Copies, since a YAML anchor may share these maps with another container.
    resources = container["resources"] = dict(container.get("resources") or {})
    for section in ("requests", "limits"):
        if taken.keys() & (given := resources.get(section) or {}).keys():
            resources[section] = {
                name: "0" if name in taken else value
                for name, value in given.items()
                if name not in taken or name in kept_as_zero
            }
            if not resources[section]:
                del resources[section]


def refuse_resources(pod: Tree, container: Tree, key: str, context: Context, where: str) -> None:
    """Refuses GPU resources beside an annotation. A LimitRange's default gives way instead."""
    amounts = amounts_of(pod, container, context, inside(where, container))
    defaults = limit_ranges.defaulted(annotations_of(pod), str(container.get("name")))
    if own := amounts.keys() - defaults:
        raise InputError(
            f"{inside(where, container)} asks for a GPU twice, with {printable(min(own))} and with "
            f"the annotation {key}; keep one"
        )
    take_out(container, amounts, context)


def attach(spec: Tree, claims: Sequence[reuse.SharedClaim]) -> dict[str, Ask]:
    taken = {entry.get("name") for entry in spec.get("resourceClaims") or ()}
    free_aliases = (name for n in itertools.count() if (name := f"gpu-{n}") not in taken)
    by_alias = dict(zip(free_aliases, claims, strict=False))
    for alias, claim in by_alias.items():
        for user in claim.users:
            resources = user.container["resources"]
            resources["claims"] = [*(resources.get("claims") or ()), {"name": alias}]
    added = [
        {"name": alias, "resourceClaimTemplateName": templates.template_name(claim.ask)}
        for alias, claim in by_alias.items()
    ]
    # First, because kubelet 1.34.3 skips the claims that follow one which is already prepared.
    spec["resourceClaims"] = [*added, *(spec.get("resourceClaims") or ())]
    return {alias: claim.ask for alias, claim in by_alias.items()}
