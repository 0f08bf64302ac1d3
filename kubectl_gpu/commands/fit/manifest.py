"""The pods that a manifest's workloads would make."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpu_core.k8s.model import InputError, quoted, suggest
from kubectl_gpu.commands.convert import asks, documents

Json = dict[str, Any]

MAX_PODS = 10_000
_KNOWN_KINDS = {
    "v1": ("Pod", "PodTemplate", "ReplicationController"),
    "apps/v1": ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"),
    "batch/v1": ("Job", "CronJob"),
    "jobset.x-k8s.io/v1alpha2": ("JobSet",),
    "leaderworkerset.x-k8s.io/v1": ("LeaderWorkerSet",),
}


@dataclass(frozen=True)
class Item:
    """One object of the manifest."""

    tree: Json
    """With its namespace filled in."""
    where: str

    @property
    def kind(self) -> str:
        return str(self.tree["kind"])

    @property
    def name(self) -> str:
        return str(self.tree["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.tree["metadata"]["namespace"])


@dataclass(frozen=True, eq=False)
class PodSet:
    """The pods of one template in a workload."""

    owner: Item
    template: Json
    replicas: int
    role: str = ""
    """Tells a workload's templates apart."""
    per_group: int = 0
    """For a LeaderWorkerSet, how many of these each of its groups has."""
    nodes: list[str] = field(default_factory=list)
    """For a DaemonSet, the node of each pod."""


def items_in(files: Iterable[tuple[str, bytes]], namespace: str) -> list[Item]:
    items = []
    for document in (d for name, data in files for d in documents.read(data, name)):
        for tree, where in document.objects():
            plain = documents.plain(tree)
            meta = plain.setdefault("metadata", {})
            meta["name"] = meta.get("name") or meta.get("generateName") or "unnamed"
            meta["namespace"] = meta.get("namespace") or namespace
            items.append(Item(plain, where))
    return items


def _number(part: Mapping[str, Any], key: str, default: int, where: str) -> int:
    value = default if part.get(key) is None else part[key]
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise InputError(f"{where}: {key}: {quoted(value)} is not a whole number")
    return value


def _copies(part: Mapping[str, Any], where: str) -> int:
    """How many times over the pods below this part of a workload run at once."""
    at_once = _number(part, "parallelism", 1, where)
    return _number(part, "replicas", 1, where) * min(
        at_once, _number(part, "completions", at_once, where)
    )


def _of_groups(owner: Item, part: Json, groups: int) -> Iterator[PodSet]:
    size, leader = _number(part, "size", 1, owner.where), part.get("leaderTemplate")
    if not size:
        raise InputError(f"{owner.where}: size: 0 is too small, as it counts the leader too")
    workers = size - 1 if leader else size
    if leader:
        yield PodSet(owner, leader, groups, "leader", 1)
    yield PodSet(owner, part["workerTemplate"], groups * workers, "worker", workers)


def _below(owner: Item, part: Any, copies: int, role: str) -> Iterator[PodSet]:
    if isinstance(part, list):
        for entry in (entry for entry in part if isinstance(entry, dict)):
            yield from _below(
                owner, entry, copies, str(entry.get("name") or entry.get("groupName") or role)
            )
    elif isinstance(part, dict) and asks.is_pod(part):
        yield PodSet(owner, part, copies, role)
    elif isinstance(part, dict) and "workerTemplate" in part:
        yield from _of_groups(owner, part, copies)
    elif isinstance(part, dict):
        copies *= _copies(part, owner.where)
        for key, child in part.items():
            is_structure = key in ("spec", "template", "jobTemplate")
            yield from _below(owner, child, copies, role if is_structure else str(key))


def pod_sets(item: Item) -> list[PodSet]:
    """The pods of any kind with pod templates, by the `replicas` and `parallelism` above each."""
    found = list(_below(item, item.tree, 1, ""))
    kinds = _KNOWN_KINDS.get(str(item.tree.get("apiVersion")))
    if found and kinds and item.kind not in kinds:
        raise InputError(
            f"{item.where}: this kind makes no pods; {suggest(item.kind, kinds, 'kinds')}"
        )
    return found if item.kind != "PodTemplate" else []
