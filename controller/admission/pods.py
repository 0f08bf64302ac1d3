"""Rewrites and gates a pod, and makes the patch for that, as pure functions."""

import copy
import itertools
import json
from collections.abc import Callable, Iterator

from controller.admission import allocators, translation
from controller.admission.translation import earlier, templates, trees
from controller.admission.translation.context import Ask, Context, Json, Tree
from gpu_core import names

Rewrite = Callable[[Tree, Context, str], dict[str, Ask]]
"""`translation.serve_annotation` or `translation.translate`."""

_MIRROR = "kubernetes.io/config.mirror"


def is_mirror(pod: Json) -> bool:
    """A static pod's mirror only reports what the kubelet runs anyway."""
    return _MIRROR in translation.annotations_of(pod)


def _taken_resources(pod: Json, changed: Json) -> Iterator[list[str]]:
    """The path in managedFields of each resource that we have changed, or of a map that has gone."""
    for key in ("containers", "initContainers"):
        pairs = zip(pod["spec"].get(key) or (), changed["spec"].get(key) or (), strict=True)
        for given, stored in (pair for pair in pairs if pair[0] != pair[1]):
            path = ["f:spec", f"f:{key}", f'k:{{"name":"{given.get("name")}"}}', "f:resources"]
            for section in ("limits", "requests"):
                asked = (given.get("resources") or {}).get(section) or {}
                if not (kept := (stored.get("resources") or {}).get(section)):
                    yield [*path, f"f:{section}"]
                    continue
                taken = (name for name, amount in asked.items() if kept.get(name) != amount)
                yield from ([*path, f"f:{section}", f"f:{name}"] for name in taken)


def _managed_fields(pod: Json, changed: Json) -> list[Json]:
    """Takes those resources from their managers, which would conflict with the next to apply."""
    patch, paths = [], list(_taken_resources(pod, changed))
    entries = (pod.get("metadata") or {}).get("managedFields") or ()
    for (position, entry), path in itertools.product(
        enumerate(entries[: trees.MAX_MANAGERS]), paths
    ):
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


def gated(pod: Json) -> Json:
    """Gates a pod that has claims. The controller knows whose they are, and lets it go."""
    spec = pod["spec"]
    gates, ours = spec.get("schedulingGates") or [], trees.GATE
    if spec.get("nodeName") and ours in gates:  # another webhook has named a node since
        return pod | {"spec": spec | {"schedulingGates": [gate for gate in gates if gate != ours]}}
    if spec.get("resourceClaims") and not spec.get("nodeName") and ours not in gates:
        return pod | {"spec": spec | {"schedulingGates": [*gates, ours]}}
    return pod


def rewritten(pod: Json, rewrite: Rewrite, context: Context, where: str) -> tuple[Json, list[Ask]]:
    """The pod with claims in place of what it asked, and the ask behind each. Raises InputError."""
    if is_mirror(pod):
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
        asks = earlier.recorded(pod, where) | claims
        record = json.dumps({alias: asks[alias] for alias in sorted(aliases & asks.keys())})
        pod.setdefault("metadata", {})["annotations"] = {**annotations, names.TRANSLATED: record}
        # Now, since a later change to the list would conflict with `kubectl apply --server-side`.
        if trees.TOLERATION not in (tolerations := spec.get("tolerations") or []):
            spec["tolerations"] = [*tolerations, dict(trees.TOLERATION)]
    return pod, different
