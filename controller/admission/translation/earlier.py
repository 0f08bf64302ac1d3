"""Reads and undoes an earlier translation of the same pod, or of the pod that it is a copy of."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from controller.admission.translation import record, templates, trees
from controller.admission.translation.context import Ask, Context, Tree
from gpu_core import names
from gpu_core.k8s.model import InputError, quoted

_OUR_ALIAS = re.compile(r"gpu-[0-9]+")


def is_of_an_annotation(ask: Ask) -> bool:
    return not templates.amounts_in(ask)


def _may_be_ours(spec: Mapping[str, Any]) -> Callable[[str], bool]:
    """An alias may since have been given to another claim, or have lost its entry."""
    entries = {entry.get("name"): entry for entry in spec.get("resourceClaims") or ()}
    return lambda alias: (
        templates.is_ours(entries[alias]) if alias in entries else bool(_OUR_ALIAS.fullmatch(alias))
    )


def recorded(pod: Mapping[str, Any], where: str) -> dict[str, Ask]:
    """What each claim that was made for the pod stands for."""
    may_be_ours = _may_be_ours(pod["spec"])
    found = templates.read_annotation(trees.annotations_of(pod), where)
    return {alias: ask for alias, ask in found.items() if may_be_ours(alias)}


def unrecorded(pod: Mapping[str, Any]) -> set[str]:
    """The claims that were made for a pod whose annotations have since been replaced.

    `kubectl gpu convert` writes the same claims, but neither the gate nor the toleration.
    """
    spec = pod["spec"]
    is_gated = trees.GATE in (spec.get("schedulingGates") or ())
    is_marked = is_gated or trees.TOLERATION in (spec.get("tolerations") or ())
    if names.TRANSLATED in trees.annotations_of(pod) or not is_marked:
        return set()
    used = (alias for c, _ in trees.containers_of(spec) for alias in trees.aliases_of(c))
    listed = (str(entry.get("name")) for entry in spec.get("resourceClaims") or ())
    return set(filter(_may_be_ours(spec), {*used, *listed}))


def holder(pod: Mapping[str, Any], where: str) -> str | None:
    """The container that has got what an annotation asked for."""
    if name := record.read(trees.annotations_of(pod), where).container:
        return name
    aliases = {alias for alias, ask in recorded(pod, where).items() if is_of_an_annotation(ask)}
    return trees.user_of(pod["spec"], aliases | unrecorded(pod))


def drop(spec: Tree, aliases: Collection[str]) -> None:
    owners = [(spec, "resourceClaims")]
    owners += [(c.get("resources") or {}, "claims") for c, _ in trees.containers_of(spec)]
    for owner, key in owners if aliases else ():
        if owner.get(key):
            owner[key] = [entry for entry in owner[key] if entry.get("name") not in aliases]


def forget(pod: Tree, is_stale: Callable[[Ask], bool], where: str) -> None:
    """Drops the claims that an annotation was turned into, as it may have been edited since."""
    drop(pod["spec"], {alias for alias, ask in recorded(pod, where).items() if is_stale(ask)})


def forget_unrecorded(pod: Tree, askers: Collection[Tree]) -> None:
    """Drops such claims from containers that ask anew, and those that no container has any more."""
    spec, lost = pod["spec"], unrecorded(pod)
    asking = {str(container.get("name")) for container in askers}
    others = (c for c, _ in trees.containers_of(spec) if str(c.get("name")) not in asking)
    drop(spec, lost.difference(*map(trees.aliases_of, others)))


def resources_behind(pod: Mapping[str, Any], where: str) -> dict[str, dict[str, int]]:
    """By container, the GPU resources that its claims stand for."""
    asks, found = recorded(pod, where), {}
    for container, _ in trees.containers_of(pod["spec"]):
        total = Counter[str]()
        for alias in asks.keys() & trees.aliases_of(container):
            total.update(templates.amounts_in(asks[alias]))
        if total:
            found[str(container.get("name"))] = dict(sorted(total.items()))
    return found


def put_resources_back(pod: Tree, context: Context, where: str) -> None:
    """Turns claims into the resources that they were made from, to be translated with what is new.

    A resource that has been set since takes the place of the earlier one. If the container's
    `resources` were replaced as a whole, GPUs among the new ones take the place of all.
    """
    spec, held = pod["spec"], resources_behind(pod, where)
    asked = record.read(trees.annotations_of(pod), where).resources
    by_name = {str(container.get("name")): container for container, _ in trees.containers_of(spec)}
    gone, renamed = asked.keys() - by_name.keys(), held.keys() - asked.keys()
    if len(gone) > len(renamed):
        raise InputError(
            f"{where}: container {quoted(min(gone))} asked for a GPU, and has been taken out; keep "
            f"the webhook that does so off this pod, or in a copy remove the annotation {names.SERVED}"
        )
    for name, amounts in (held | asked).items():
        if (container := by_name.get(name)) is None:
            continue
        given = trees.amounts_of(pod, container, context, trees.inside(where, container))
        if name in held or not given:
            resources = container["resources"] = dict(container.get("resources") or {})
            back = {key: str(amount) for key, amount in amounts.items() if key not in given}
            resources["limits"] = {**(resources.get("limits") or {}), **back}
    forget(pod, lambda ask: not is_of_an_annotation(ask), where)
