"""What a pod or a workload is told as it is applied, with no look at the cluster.

What is stored must stay editable, so a mistake that an update only keeps is at most a warning.
"""

import re
from collections.abc import Collection, Iterator

from controller.admission import allocators, keys, owners
from controller.admission.translation import annotations_of
from controller.admission.translation.context import Json
from gpu_core import names
from gpu_core.api import topology
from gpu_core.api.policy import Policy
from gpu_core.k8s.model import InputError, parse
from gpu_core.k8s.objects import Metadata

_KAI_TOPOLOGY = re.compile(r"kai\.scheduler/(segment-)?topology-(required|preferred)-placement")


def _refuse_new(found: Collection[str], before: Collection[str]) -> list[str]:
    for problem in (problem for problem in found if problem not in before):
        raise InputError(problem)
    return [f"{problem} (it is let through only because it was stored so)" for problem in found]


def check_keys(item: Json, old: Json | None, where: str) -> list[str]:
    """Raises InputError for a key that is misspelt or misplaced. Returns warnings."""
    if old:  # the garbage collector takes its owner away, and must not be refused for that
        old = old | {"metadata": old["metadata"] | {"ownerReferences": None}}
    found, before = (
        [f"{where}: {text}" for text in keys.problems(each)] for each in (item, old or {})
    )
    return _refuse_new(found, before)


def _check_template(pod: Json, policy: Policy, where: str) -> None:
    allocators.of(policy).check_topology(annotations_of(pod), where)
    given = {key: (pod.get("metadata") or {}).get(key) or {} for key in ("labels", "annotations")}
    in_pod_group = bool(pod["spec"].get("schedulingGroup"))
    topology.request_of(parse(Metadata, given, where), where, in_pod_group=in_pod_group)


def _topology_problems(item: Json, policy: Policy, where: str) -> Iterator[str]:
    if not (pods := list(filter(owners.may_have_gpus, owners.pods_in(item)))):
        return
    # KAI reads these on the owner too, where the controller does not look.
    written = (
        str(key) for part in (*owners.holders_in(item), *pods) for key in annotations_of(part)
    )
    for found in filter(None, map(_KAI_TOPOLOGY.fullmatch, written)):
        ours = names.TOPOLOGY if found[2] == "required" else names.PREFERRED_TOPOLOGY
        yield (
            f"{where}: annotation {found[0]} is not honoured, as KAI does not choose the nodes; "
            f"remove it, and put {ours} with the same node label on the pod template, beside "
            f"{names.GANG_SIZE}"
        )
    for pod in pods:
        try:
            _check_template(pod, policy, where)
        except InputError as error:
            yield str(error)


def asks_for_topology(item: Json) -> bool:
    parts = (*owners.holders_in(item), *owners.pods_in(item))
    return any("topology" in str(key) for part in parts for key in annotations_of(part))


def check_topology(item: Json, old: Json | None, policy: Policy, where: str) -> list[str]:
    """For an object whose GPUs are ours. Raises InputError, and returns warnings."""
    found, before = (
        dict.fromkeys(_topology_problems(each, policy, where)) for each in (item, old or {})
    )
    return _refuse_new(found, before)


def check_gang(item: Json, old: Json | None, policy: Policy, where: str) -> list[owners.Finding]:
    """Raises InputError for a workload that could never start its gang, and returns warnings."""
    if not any(names.GANG_SIZE in annotations_of(pod) for pod in owners.pods_in(item)):
        return []
    return allocators.of(policy).check_gang(item, old, where)
