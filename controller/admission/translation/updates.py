"""Redoes translation on an update: a second `kubectl apply` sends the pod as it was written."""

import copy
from collections.abc import Mapping
from typing import Any

from controller.admission.translation import refinements, reuse, templates, trees
from controller.admission.translation.context import Ask, Context, Tree
from gpu_core import names
from gpu_core.api.foreign import known_names
from gpu_core.k8s.model import InputError, printable

Json = Mapping[str, Any]
_REMEDY = "a pod's GPUs cannot change, so delete the pod and create it again"


def _refuse_new_annotations(pod: Json, old: Json, where: str) -> None:
    now, before = trees.annotations_of(pod), trees.annotations_of(old)
    keys = [names.GPU, names.CONTAINER, *refinements.KEYS]
    if names.TRANSLATED in before:
        keys += known_names.about_gpus({**before, **now})
    for key in keys:
        if now.get(key) != before.get(key):
            raise InputError(f"{where}: annotation {printable(key)}: {_REMEDY}")


def _is_served(amounts: dict[str, int], had: list[Ask], runs_alone: bool, where: str) -> bool:
    """Whether these are the claims that the amounts were translated to."""
    each = [templates.amounts_in(ask) for ask in had]
    if not each or any(given.keys() != amounts.keys() for given in each):
        return False
    if {name: sum(given[name] for given in each) for name in amounts} == amounts:
        return True
    asked = templates.settings_of(had[0] | amounts, where)
    return (
        runs_alone and len(had) == 1 and reuse.covers(templates.settings_of(had[0], where), asked)
    )


def _with_ours(given: list[Json], stored: list[Json], ours: Mapping[str, Ask]) -> list[Json]:
    """The stored entries, if they differ from those given only in ours."""
    theirs = [entry for entry in stored if entry["name"] not in ours]
    return stored if [entry for entry in given if entry["name"] not in ours] == theirs else given


def _restore_container(
    container: Tree, stored: Json, amounts: Mapping[str, int], recorded: Mapping[str, Ask]
) -> None:
    resources, before = container.setdefault("resources", {}), stored.get("resources") or {}
    for section in ("requests", "limits"):
        kept = {n: v for n, v in (resources.get(section) or {}).items() if n not in amounts}
        zeros = {n: v for n, v in (before.get(section) or {}).items() if v == "0" and "/" in n}
        resources[section] = kept | zeros
    resources["claims"] = _with_ours(
        resources.get("claims", []), before.get("claims", []), recorded
    )


def _restore_tolerations(spec: Tree, stored: Json, context: Context) -> None:
    """Puts back the tolerations that the controller added, as applying replaces the whole list."""
    given, before = spec.get("tolerations") or [], stored.get("tolerations") or []
    keys = (names.GPU_TAINT, context.policy.toleration_key)
    lost = [t for t in before if t not in given and t.get("key") in keys]
    if lost and stored.get("resourceClaims"):
        kept = [t for t in before if t in given or t in lost]
        spec["tolerations"] = kept + [t for t in given if t not in before]


def restored(pod: Json, old: Json, context: Context, where: str) -> dict[str, Any]:
    """The spec of an updated pod, with what this driver did to it done again. Raises InputError."""
    trees.check_size(pod, where)
    _refuse_new_annotations(pod, old, where)
    spec, before = copy.deepcopy(pod["spec"]), old["spec"]
    _restore_tolerations(spec, before, context)
    if not (recorded := templates.read_annotation(trees.annotations_of(old), where)):
        return dict(spec)
    stored_by_name = {container["name"]: container for container, _ in trees.containers_of(before)}
    for container, runs_alone in trees.containers_of(spec):
        stored = stored_by_name.get(container["name"], {})
        uses = (stored.get("resources") or {}).get("claims") or ()
        had = [recorded[use["name"]] for use in uses if use["name"] in recorded]
        if not had:
            continue
        amounts = trees.amounts_of(pod, container, context, where)
        if amounts and not _is_served(amounts, had, runs_alone, where):
            raise InputError(f"{where}: container {container['name']}: {_REMEDY}")
        _restore_container(container, stored, amounts, recorded)
    entries = spec.get("resourceClaims") or []
    spec["resourceClaims"] = _with_ours(entries, before.get("resourceClaims") or [], recorded)
    return dict(spec)
