"""The webhook's decisions on pods and on the workloads that make them, as pure functions."""

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from controller.admission import allocators, translation
from controller.admission.translation import templates, trees
from controller.admission.translation.context import Ask, Context, Json, Tree
from gpu_core import names
from gpu_core.api import gangs
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.objects import Metadata

Rewrite = Callable[[Tree, Context, str], dict[str, Ask]]
"""`translation.serve_annotation` or `translation.translate`."""

_MIRROR = "kubernetes.io/config.mirror"
_MAX_MANAGERS = 32
_OUR_PREFIX, _NEAR_PREFIX = re.escape(names.GROUP), r"gpu[^/]{0,16}nvidia[^/]{0,8}"
_SLIPS = {
    names.GPU: re.compile(rf"{_OUR_PREFIX}/(gp|gu|pg).*|{_NEAR_PREFIX}/gpus?", re.IGNORECASE),
    names.CONTAINER: re.compile(rf"{_OUR_PREFIX}/con.*|{_NEAR_PREFIX}/container", re.IGNORECASE),
}


def pod_in(item: Json) -> Json:
    """A pod itself, or the template of the pods that a workload makes."""
    spec = item.get("spec") or {}
    spec = (spec.get("jobTemplate") or {}).get("spec") or spec
    return spec.get("template") or item


def _taken_resources(pod: Json, changed: Json) -> Iterator[list[str]]:
    """The path in managedFields of each resource that we have changed, or of a map that has gone."""
    for key in ("containers", "initContainers"):
        pairs = zip(pod["spec"].get(key) or (), changed["spec"].get(key) or (), strict=True)
        for given, stored in (pair for pair in pairs if pair[0] != pair[1]):
            path = ["f:spec", f"f:{key}", f'k:{{"name":"{given.get("name")}"}}', "f:resources"]
            for section in ("limits", "requests"):
                asked = (given.get("resources") or {}).get(section) or {}
                if not (kept := stored["resources"].get(section)):
                    yield [*path, f"f:{section}"]
                    continue
                taken = (name for name, amount in asked.items() if kept.get(name) != amount)
                yield from ([*path, f"f:{section}", f"f:{name}"] for name in taken)


def _managed_fields(pod: Json, changed: Json) -> list[Json]:
    """Takes those resources from their managers, which would conflict with the next to apply."""
    patch, paths = [], list(_taken_resources(pod, changed))
    entries = (pod.get("metadata") or {}).get("managedFields") or ()
    for (position, entry), path in itertools.product(enumerate(entries[:_MAX_MANAGERS]), paths):
        owned = entry.get("fieldsV1")
        for step in path:
            owned = (owned or {}).get(step)
        if owned is not None:
            pointer = "/".join(step.replace("~", "~0").replace("/", "~1") for step in path)
            patch.append(
                {"op": "remove", "path": f"/metadata/managedFields/{position}/fieldsV1/{pointer}"}
            )
    return patch


def patch_between(pod: Json, changed: Json) -> list[Json]:
    patch = [
        {"op": "add", "path": f"/spec/{key}", "value": value}
        for key, value in changed["spec"].items()
        if value != pod["spec"].get(key)
    ]
    if (annotations := translation.annotations_of(changed)) != translation.annotations_of(pod):
        patch.append({"op": "add", "path": "/metadata/annotations", "value": annotations})
    return patch + _managed_fields(pod, changed) if patch else []


def gated(pod: Json, where: str) -> Json:
    """Gates a pod that has claims. The controller knows whose they are, and lets it go."""
    spec, metadata = pod["spec"], pod.get("metadata") or {}
    if names.GANG_SIZE in translation.annotations_of(pod):
        gangs.annotated_size(
            Metadata.model_validate({k: v for k, v in metadata.items() if v}), where
        )
    gates, ours = spec.get("schedulingGates") or [], {"name": names.SCHEDULING_GATE}
    if spec.get("resourceClaims") and not spec.get("nodeName") and ours not in gates:
        return pod | {"spec": spec | {"schedulingGates": [*gates, ours]}}
    return pod


def rewritten(pod: Json, rewrite: Rewrite, context: Context, where: str) -> tuple[Json, list[Ask]]:
    """The pod with claims in place of what it asked, and the ask behind each. Raises InputError."""
    # A static pod's mirror only reports what the kubelet runs anyway.
    if _MIRROR in translation.annotations_of(pod):
        return pod, []
    trees.check_size(pod, where)
    pod = copy.deepcopy(pod)
    claims = rewrite(pod, context, where)
    different = list({templates.template_name(ask): ask for ask in claims.values()}.values())
    for ask in different:
        allocators.of(context.policy).trial_template(ask, context, where)  # for its refusals
    if claims:
        annotations, spec = translation.annotations_of(pod), pod["spec"]
        aliases = {entry["name"] for entry in spec["resourceClaims"]}
        earlier = templates.read_annotation(annotations, where)
        record = json.dumps(
            {alias: t for alias, t in (earlier | claims).items() if alias in aliases}
        )
        pod.setdefault("metadata", {})["annotations"] = {**annotations, names.TRANSLATED: record}
        # Now, since a later change to the list would conflict with `kubectl apply --server-side`.
        toleration = {"key": names.GPU_TAINT, "operator": "Exists", "effect": "NoSchedule"}
        if toleration not in (tolerations := spec.get("tolerations") or []):
            spec["tolerations"] = [*tolerations, toleration]
    return pod, different


def check_keys(item: Mapping[str, Any], pod: Mapping[str, Any], where: str) -> None:
    """Refuses an annotation that is misspelt or misplaced, as its pod would start with no GPU."""
    trees.check_size(pod, where)
    annotations = translation.annotations_of(pod)
    for key, (meant, slip) in itertools.product(annotations, _SLIPS.items()):
        if key != meant and slip.fullmatch(str(key)):
            raise InputError(f"{where}: annotation {printable(str(key))}: did you mean {meant}?")
    if names.GPU in annotations:
        return
    if names.GPU in ((pod.get("metadata") or {}).get("labels") or {}):
        raise InputError(f"{where}: {names.GPU} is among the labels; move it to the annotations")
    if names.CONTAINER in annotations:
        raise InputError(f"{where}: annotation {names.CONTAINER} needs {names.GPU} beside it")
    if names.GPU in translation.annotations_of(item):
        raise InputError(
            f"{where}: annotation {names.GPU} does nothing on a {item.get('kind')} itself; move it "
            "to the metadata of its pod template"
        )
