"""Rewrites the ways in which a pod can ask for GPUs as claims. The webhook and kubectl both use it.

`pod` is always a pod or a pod template, as a tree that is changed in place. Both `serve_annotation`
and `translate` return what each new entry of resourceClaims stands for, and raise InputError.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dra_driver.api import containers, names, resource_names
from dra_driver.api.config import read_config
from dra_driver.api.foreign import kai, known_names, options
from dra_driver.api.model import InputError, printable, quoted, suggest
from dra_driver.api.settings import Settings
from dra_driver.api.translation import limit_ranges, one_line, reuse, templates
from dra_driver.api.translation.context import Context, Terms, Tree
from dra_driver.api.translation.reuse import Asker

MAX_ENTRIES = 10_000


def annotations_of(pod: Mapping[str, Any]) -> Mapping[str, Any]:
    return (pod.get("metadata") or {}).get("annotations") or {}


def containers_of(spec: Mapping[str, Any]) -> Iterator[tuple[Tree, bool]]:
    """In the order in which they start, each with whether it runs alone."""
    for container in spec.get("initContainers") or ():
        yield container, container.get("restartPolicy") != "Always"
    for container in spec.get("containers") or ():
        yield container, False


def resources_of(container: Mapping[str, Any]) -> dict[str, Any]:
    resources = container.get("resources") or {}
    return {**(resources.get("requests") or {}), **(resources.get("limits") or {})}


def check_size(pod: Mapping[str, Any], where: str) -> None:
    """The webhook sees a pod before the API server has checked its size."""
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


def _inside(where: str, container: Tree) -> str:
    return f"{where}: container {printable(str(container.get('name')))}"


def _chosen(spec: Tree, name: object, key: str, where: str) -> tuple[Tree, bool]:
    """The container that the annotation `key` names, or else the first."""
    if name is None and spec.get("containers"):
        return spec["containers"][0], False
    by_name = {str(c.get("name")): (c, alone) for c, alone in containers_of(spec)}
    if name not in by_name:
        hint = suggest(str(name), list(by_name)[: containers.MAX_USERS], "names")
        raise InputError(f"{where}: annotation {key}: there is no container {quoted(name)}; {hint}")
    return by_name[str(name)]


def _take_out(container: Tree, taken: Mapping[str, int], context: Context) -> None:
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


def _refuse_resources(pod: Tree, container: Tree, key: str, context: Context, where: str) -> None:
    """For a container that asks in an annotation. A LimitRange's default gives way to that."""
    amounts = amounts_of(pod, container, context, _inside(where, container))
    defaults = limit_ranges.defaulted(annotations_of(pod), str(container.get("name")))
    if own := amounts.keys() - defaults:
        raise InputError(
            f"{_inside(where, container)} asks for a GPU twice, with {printable(min(own))} and with "
            f"the annotation {key}; keep one"
        )
    _take_out(container, amounts, context)


def _forget(pod: Tree, is_stale: Callable[[Terms], bool], where: str) -> None:
    """A copy of a stored pod has claims for its annotations already, which may have been edited."""
    recorded, spec = templates.read_annotation(annotations_of(pod), where), pod["spec"]
    stale = {alias for alias, terms in recorded.items() if is_stale(terms)}
    owners = [(spec, "resourceClaims")]
    owners += [(c.get("resources") or {}, "claims") for c, _ in containers_of(spec)]
    for owner, key in owners if stale else ():
        if owner.get(key):
            owner[key] = [entry for entry in owner[key] if entry.get("name") not in stale]


def _attach(spec: Tree, claims: Sequence[reuse.SharedClaim]) -> dict[str, Terms]:
    taken = {entry.get("name") for entry in spec.get("resourceClaims") or ()}
    free_aliases = (name for n in itertools.count() if (name := f"gpu-{n}") not in taken)
    by_alias = dict(zip(free_aliases, claims, strict=False))
    for alias, claim in by_alias.items():
        for user in claim.users:
            resources = user.container["resources"]
            resources["claims"] = [*(resources.get("claims") or ()), {"name": alias}]
    added = [
        {"name": alias, "resourceClaimTemplateName": templates.template_name(claim.terms)}
        for alias, claim in by_alias.items()
    ]
    # First, because kubelet 1.34.3 skips the claims that follow one which is already prepared.
    spec["resourceClaims"] = [*added, *(spec.get("resourceClaims") or ())]
    return {alias: claim.terms for alias, claim in by_alias.items()}


def _settings_of_line(terms: Terms, context: Context, where: str) -> Settings:
    if "kind" in terms:
        with contextlib.suppress(KeyError):
            return one_line.named_settings(str(terms["kind"]), str(terms[names.GPU]), context)
    devices = templates.template_for(terms, where)["spec"]["spec"]["devices"]
    found = (read_config(c["opaque"]["parameters"], where) for c in devices.get("config", ()))
    whole = Settings(count=devices["requests"][0]["exactly"]["count"])
    return next((settings for settings in found if isinstance(settings, Settings)), whole)


def serve_annotation(pod: Tree, context: Context, where: str) -> dict[str, Terms]:
    """For this driver's own annotation."""
    annotations, spec = annotations_of(pod), pod["spec"]
    if names.GPU not in annotations:
        return {}
    at = f"{where}: annotation {names.GPU}"
    terms = one_line.terms_of(annotations[names.GPU], context, at)
    if others := known_names.about_gpus(annotations):
        raise InputError(
            f"{at} cannot be combined with {printable(others[0])}; remove that, and name "
            "GpuClaimParameters if you need a gpuType or a selector"
        )
    container, runs_alone = _chosen(spec, annotations.get(names.CONTAINER), names.CONTAINER, where)
    asker = Asker(container, terms, _settings_of_line(terms, context, at), runs_alone)
    _forget(pod, lambda recorded: names.GPU in recorded, where)
    _refuse_resources(pod, container, names.GPU, context, where)
    limit_ranges.check(context.limit_ranges, [asker], where)
    return _attach(spec, [reuse.SharedClaim(terms, [asker])])


def _check_count_of_class(amounts: Mapping[str, int], context: Context, where: str) -> None:
    for resource, amount in amounts.items():
        if (name := resource.removeprefix(resource_names.CLASS_PREFIX)) in context.classes:
            count = one_line.named_settings(one_line.CLASS, name, context).count
            if count not in (None, amount):
                raise InputError(f"{where}: {resource}: the size {name} is of {count}; write that")


class _Shaping:
    """Adds to what a container asks all that the rest of its pod says about that."""

    def __init__(self, pod: Tree, context: Context) -> None:
        annotations, for_scheduler = annotations_of(pod), context.policy.allocator == "scheduler"
        self._context = context
        self._options = {k: str(annotations[k]) for k in options.ANNOTATIONS if k in annotations}
        self._of_nodes = functools.cache(
            lambda whose: options.of_nodes(pod["spec"], whose, for_scheduler=for_scheduler)
        )

    def asker(self, container: Tree, runs_alone: bool, asked: Terms, where: str) -> Asker:
        terms = asked | self._options
        whose = templates.settings_of(terms, where).node_labels
        try:
            terms |= self._of_nodes(whose)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        templates.template_for(terms, where)
        _check_count_of_class(templates.amounts_in(terms), self._context, where)
        return Asker(container, terms, templates.settings_of(terms, where), runs_alone)


def _kai_share(pod: Tree, context: Context, where: str) -> tuple[Tree | None, Terms]:
    try:
        name, share = kai.read({str(k): str(v) for k, v in annotations_of(pod).items()})
    except ValueError as error:
        raise InputError(f"{where}: {printable(str(error))}") from error
    if not share:
        return None, {}
    container, _ = _chosen(pod["spec"], name, kai.CONTAINER, where)
    _forget(pod, lambda recorded: not recorded.keys().isdisjoint(kai.OPTIONS), where)
    _refuse_resources(pod, container, min(share), context, where)
    return container, dict(share)


def _askers(pod: Tree, context: Context, where: str) -> Iterator[Asker]:
    sharer, share = _kai_share(pod, context, where)
    shaping = _Shaping(pod, context)
    for container, runs_alone in containers_of(pod["spec"]):
        known_names.check_resources(resources_of(container), _inside(where, container))
        amounts = amounts_of(pod, container, context, _inside(where, container))
        terms: Terms = share if container is sharer else {**amounts}
        if terms:
            _take_out(container, amounts, context)
            yield shaping.asker(container, runs_alone, terms, _inside(where, container))


def translate(pod: Tree, context: Context, where: str) -> dict[str, Terms]:
    """For other systems' resources and annotations."""
    metadata, spec = pod.get("metadata") or {}, pod["spec"]
    askers = list(itertools.islice(_askers(pod, context, where), containers.MAX_USERS + 1))
    if askers or known_names.asking(annotations_of(pod)):
        known_names.check_pod(metadata, spec, (asker.container for asker in askers), where)
    if not askers:
        return {}
    is_counted = any(resource_names.ACK_COUNT in asker.terms for asker in askers)
    if (
        not is_counted
        and str((metadata.get("labels") or {}).get(resource_names.ACK_COUNT, 1)) != "1"
    ):
        raise InputError(
            f"{where}: the label {resource_names.ACK_COUNT} splits {resource_names.ACK_MEMORY} over "
            "GPUs, and no container asks for that; remove the label"
        )
    limit_ranges.check(context.limit_ranges, askers, where)
    claims = reuse.claims_for(askers)
    if max(len(askers), len(claims)) > containers.MAX_USERS:
        raise InputError(
            f"{where}: more than {containers.MAX_USERS} containers ask for GPUs; split the pod"
        )
    return _attach(spec, claims)
