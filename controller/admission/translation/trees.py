"""Reads and edits a pod, or a pod template, as a tree."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from controller.admission.translation import limit_ranges, reuse, templates
from controller.admission.translation.context import Ask, Context, Tree
from gpu_core.api import containers, resource_names
from gpu_core.k8s.model import InputError, printable, quoted, suggest

MAX_ENTRIES = 10_000


class PodContainer(NamedTuple):
    """A container, and whether it is an init container that ends before the next one starts."""

    tree: Tree
    runs_alone: bool


def annotations_of(pod: Mapping[str, Any]) -> Mapping[str, Any]:
    return (pod.get("metadata") or {}).get("annotations") or {}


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


def chosen(spec: Tree, name: object, key: str, where: str) -> PodContainer:
    """The container that the annotation `key` names, or else the first."""
    if name is None and spec.get("containers"):
        return PodContainer(spec["containers"][0], runs_alone=False)
    by_name = {str(found.tree.get("name")): found for found in containers_of(spec)}
    if name not in by_name:
        hint = suggest(str(name), list(by_name)[: containers.MAX_USERS], "names")
        raise InputError(f"{where}: annotation {key}: there is no container {quoted(name)}; {hint}")
    return by_name[str(name)]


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


def forget(pod: Tree, is_stale: Callable[[Ask], bool], where: str) -> None:
    """Drops the stale claims that a copy of a stored pod has, as its annotations may have been edited."""
    recorded, spec = templates.read_annotation(annotations_of(pod), where), pod["spec"]
    stale = {alias for alias, ask in recorded.items() if is_stale(ask)}
    owners = [(spec, "resourceClaims")]
    owners += [(c.get("resources") or {}, "claims") for c, _ in containers_of(spec)]
    for owner, key in owners if stale else ():
        if owner.get(key):
            owner[key] = [entry for entry in owner[key] if entry.get("name") not in stale]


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
