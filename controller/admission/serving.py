"""Keeps a pod's GPUs with the containers that asked, whatever other webhooks do to the pod.

Our first hooks serve the pod as it was written. Our last ones serve it again if it has changed,
and a validating one refuses it if it has changed even after that. These are their pure parts.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from controller.admission import allocators, keys, pods, translation
from controller.admission.translation import (
    earlier,
    own_claims,
    record,
    refinements,
    templates,
    trees,
)
from controller.admission.translation.context import Ask, Context, Json
from gpu_core import names
from gpu_core.k8s.model import InputError, printable

_REMEDY = (
    "a mutating webhook has changed the pod after the GPU driver's last hook, or that hook was not "
    "reached. Try again; if this lasts, keep that webhook off the pod, or give its configuration a "
    f"name that sorts before {names.LAST_HOOKS_PREFIX}"
)


def is_untouched(pod: Json, where: str) -> bool:
    """Whether it has been served, and all that its claims follow from is as it was then."""
    trees.check_size(pod, where)
    return record.read(translation.annotations_of(pod), where).digest == record.digest_of(pod)


def has_asked(pod: Json) -> bool:
    """Whether there is anything to serve in it, where resources are not translated."""
    return (
        not translation.annotations_of(pod)
        .keys()
        .isdisjoint((names.GPU, names.TRANSLATED, names.SERVED))
    )


def _was_translated(pod: Json, where: str) -> bool:
    asks = templates.read_annotation(translation.annotations_of(pod), where).values()
    has_resources = bool(record.read(translation.annotations_of(pod), where).resources)
    return has_resources or any(names.GPU not in ask for ask in asks)


def _with_record(pod: Json, where: str) -> Json:
    asks = earlier.recorded(pod, where)
    of_annotation = {alias for alias, ask in asks.items() if earlier.is_of_an_annotation(ask)}
    note = record.Served(
        container=trees.user_of(pod["spec"], of_annotation),
        resources=earlier.resources_behind(pod, where),
        digest=record.digest_of(pod),
        outline=record.outline_of(pod) if all(names.GPU in ask for ask in asks.values()) else None,
    )
    annotations = {**translation.annotations_of(pod), names.SERVED: json.dumps(note.to_json())}
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}


def served(
    pod: Json, context: Context, where: str, *, translating: bool, suffix: str = ""
) -> tuple[Json, list[Ask]]:
    """The pod with a claim for all that it asks, and the ask behind each. Raises InputError.

    Serving the result again changes nothing. A pod that has been translated once is so again.
    With a `suffix`, the annotation gets a claim whose name ends so, in place of a template.
    """
    if pods.is_mirror(pod):
        return pod, []
    trees.check_size(pod, where)
    if _was_translated(pod, where):
        translating, pod = True, copy.deepcopy(pod)
        earlier.put_resources_back(pod, context, where)
    pod, asks = pods.rewritten(pod, translation.serve_annotation, context, where)
    if translating:
        pod, more = pods.rewritten(pod, translation.translate, context, where)
        asks += more
    if suffix:
        is_made_by_us = allocators.of(context.policy).makes_claim_for(pod)
        pod = own_claims.named(pod, asks if is_made_by_us else (), suffix)
    return _with_record(pod, where) if asks else pod, asks


def _requests_by_container(pod: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of its templates, which stand for what was asked, and of its resources."""
    entries = filter(templates.is_ours, pod["spec"].get("resourceClaims") or ())
    ours, found = {entry["name"]: own_claims.template_of(entry) for entry in entries}, {}
    for container, _ in trees.containers_of(pod["spec"]):
        claims = (ours[alias] for alias in ours.keys() & trees.aliases_of(container))
        resources = (name for name, n in trees.resources_of(container).items() if n != "0")
        found[container["name"]] = sorted((*claims, *resources))
    return found


def check_is_as(pod: Json, wanted: Json, where: str) -> None:
    """Refuses a pod in which a container has other claims than serving it now would give it."""
    has, should_have = _requests_by_container(pod), _requests_by_container(wanted)
    wrong = [name for name in has if has[name] != should_have[name]]
    lacking = [name for name in wrong if not set(should_have[name]) <= set(has[name])]
    for name in (*lacking, *wrong):
        raise InputError(
            f"{where}: container {printable(name)} would not get the GPUs that the pod asks for "
            f"it, as {_REMEDY}"
        )


def check_claims_are_used(pod: Json, where: str) -> None:
    """Refuses a pod that has lost both its ask and what that was turned into, or a part of it."""
    spec = pod["spec"]
    listed = {
        entry["name"] for entry in spec.get("resourceClaims") or () if templates.is_ours(entry)
    }
    made = listed.union(templates.read_annotation(translation.annotations_of(pod), where))
    used = set[str]().union(*(trees.aliases_of(c) for c, _ in trees.containers_of(spec)))
    if not made and f"f:{names.GPU}" in trees.written_in(pod, "metadata", "annotations"):
        raise InputError(
            f"{where}: it was written with the annotation {names.GPU}, which a mutating webhook has "
            "dropped, so it would run with no GPU; keep that webhook off the pod"
        )
    if lost := made - (listed & used):
        raise InputError(
            f"{where}: no container has the claim {printable(min(lost))}, which was made for the "
            "GPU that the pod asked for. If a mutating webhook replaces both its annotations and "
            "its resources, keep that webhook off the pod; in a copy that needs no GPU, remove the "
            f"claim and the annotation {names.TRANSLATED}"
        )


def check_keeps_its_keys(pod: Json, where: str) -> None:
    """Refuses a pod that has lost a key of ours since it was written. Its value is gone with it."""
    spared = {names.GPU}  # `check_claims_are_used` looks after that one
    # These claims were made before the loss, and say the same, unless the pod has asked anew.
    if earlier.unrecorded(pod) and names.GPU not in translation.annotations_of(pod):
        spared |= {names.CONTAINER, *refinements.KEYS}
    for kind, ours in (("annotation", keys.ANNOTATIONS), ("label", keys.LABELS)):
        written = trees.written_in(pod, "metadata", f"{kind}s")
        kept = spared.union(pod["metadata"].get(f"{kind}s") or ())
        for key in (key for key in ours if f"f:{key}" in written and key not in kept):
            raise InputError(
                f"{where}: it was written with the {kind} {key}, which a mutating webhook has "
                f"dropped; have that webhook add to the {kind}s and not replace them, or keep that "
                "webhook off the pod"
            )


def check_gate(pod: Json, where: str) -> None:
    """For a pod that only the gate holds to its gang or its quota."""
    if pods.gated(pod) != pod:
        raise InputError(f"{where}: it lacks the gate {names.SCHEDULING_GATE}, as {_REMEDY}")
