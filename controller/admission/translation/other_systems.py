"""Turns other systems' resources and annotations into claims."""

import functools
import itertools
from collections.abc import Iterator, Mapping

from controller.admission.translation import (
    choice,
    earlier,
    limit_ranges,
    one_line,
    refinements,
    reuse,
    templates,
    trees,
)
from controller.admission.translation.context import Ask, Context, Tree
from controller.admission.translation.reuse import Asker
from gpu_core.api import containers, resource_names
from gpu_core.api.foreign import kai, known_names, options
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError, printable


def _settings_of_class(amounts: Mapping[str, int], context: Context, where: str) -> Settings | None:
    """Those of the DeviceClass that a resource names. Refuses another count than a size's."""
    for resource, amount in amounts.items():
        if (name := resource.removeprefix(resource_names.CLASS_PREFIX)) in context.classes:
            settings = one_line.named_settings(one_line.CLASS, name, context)
            if (count := settings.count) not in (None, amount):
                raise InputError(f"{where}: {resource}: the size {name} is of {count}; write that")
            return settings
    return None


def _kai_share(pod: Tree, context: Context, where: str) -> tuple[Tree | None, Ask]:
    try:
        name, share = kai.read({str(k): str(v) for k, v in trees.annotations_of(pod).items()})
    except ValueError as error:
        raise InputError(f"{where}: {printable(str(error))}") from error
    if not share:
        return None, {}
    container, _ = choice.chosen(pod, name, kai.CONTAINER, where)
    earlier.forget(pod, lambda recorded: not recorded.keys().isdisjoint(kai.OPTIONS), where)
    trees.refuse_resources(pod, container, min(share), context, where)
    return container, dict(share)


def _askers(pod: Tree, context: Context, where: str) -> Iterator[Asker]:
    """What each container asks, with all that the rest of its pod says about that."""
    sharer, share = _kai_share(pod, context, where)
    annotations, for_scheduler = trees.annotations_of(pod), context.policy.allocator == "scheduler"
    shaping = {key: str(annotations[key]) for key in options.ANNOTATIONS if key in annotations}
    of_nodes = functools.cache(functools.partial(options.of_nodes, pod["spec"]))
    for container, runs_alone in trees.containers_of(pod["spec"]):
        at = trees.inside(where, container)
        known_names.check_resources(trees.resources_of(container), at)
        amounts = trees.amounts_of(pod, container, context, at)
        if not (asked := share if container is sharer else amounts):
            continue
        trees.take_out(container, amounts, context)
        ask: Ask = {**asked, **shaping}
        whose = templates.settings_of(ask, at).node_labels
        try:
            ask |= of_nodes(whose, for_scheduler=for_scheduler)
        except ValueError as error:
            raise InputError(f"{at}: {error}") from error
        templates.template_for(ask, at)  # for its refusals
        settings = templates.settings_of(ask, at)
        of_class = _settings_of_class(templates.amounts_in(ask), context, at)
        ask |= refinements.of(annotations, of_class or settings, at)
        yield Asker(container, ask, settings, runs_alone)


def translate(pod: Tree, context: Context, where: str) -> dict[str, Ask]:
    metadata, spec = pod.get("metadata") or {}, pod["spec"]
    askers = list(itertools.islice(_askers(pod, context, where), containers.MAX_USERS + 1))
    if askers or known_names.asking(trees.annotations_of(pod)):
        known_names.check_pod(metadata, spec, (asker.container for asker in askers), where)
    if not askers:
        return {}
    is_counted = any(resource_names.ACK_COUNT in asker.ask for asker in askers)
    label = (metadata.get("labels") or {}).get(resource_names.ACK_COUNT, "1")
    if str(label) != "1" and not is_counted:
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
    earlier.forget_unrecorded(pod, [asker.container for asker in askers])
    return trees.attach(spec, claims)
