"""The pod templates of each kind of workload, and whether it would ever make a whole gang of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from controller.admission.translation import annotations_of, trees
from controller.admission.translation.context import Json
from gpu_core import names
from gpu_core.api import gangs, resource_names, stages
from gpu_core.api.foreign import known_names
from gpu_core.k8s import rollouts
from gpu_core.k8s.model import InputError, parse
from gpu_core.k8s.objects import Metadata

Item = Mapping[str, Any]

_GROUPS = ("", "apps", "batch", "jobset.x-k8s.io", "leaderworkerset.x-k8s.io")
_REPLICATED = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
_PARTS_OF = ("JobSet", "LeaderWorkerSet")


class Template(NamedTuple):
    """One of a workload's pod templates."""

    pod: Json
    at_once: int
    """How many such pods exist together. Of a LeaderWorkerSet, that is in one group."""
    job: Json | None = None
    """The Job's template around it, in a CronJob or a JobSet."""


class Finding(NamedTuple):
    """What stands between a workload and a whole gang."""

    reason: str
    message: str
    is_fatal: bool = False
    """It would not start as it is written, and no autoscaler or later edit is to be expected."""


def is_a_pod(item: Item) -> bool:
    return item.get("kind") == "Pod"


def _count(part: Item, key: str, default: int) -> int:
    value = part.get(key)
    return value if isinstance(value, int) else default


def _at_once(job: Item) -> int:
    parallelism = _count(job, "parallelism", 1)
    return min(parallelism, _count(job, "completions", parallelism))


def _of_job(job: Json, copies: int) -> Template:
    spec = job.get("spec") or {}
    return Template(spec.get("template") or {}, copies * _at_once(spec), job)


def _known_kind(item: Item) -> str | None:
    """Other projects have a Job or a StatefulSet too."""
    group = str(item.get("apiVersion")).rpartition("/")[0]
    return str(item.get("kind")) if group in _GROUPS else None


def _anywhere_in(item: Item) -> Iterator[Template]:
    left: list[object] = [item]
    while left:
        part = left.pop()
        if isinstance(part, list):
            left += list(part)[::-1]
        elif isinstance(part, dict):
            if isinstance(spec := part.get("spec"), dict) and "containers" in spec:
                yield Template(part, 1)
            else:
                left += [child for key, child in part.items() if key != "status"][::-1]


def _templates(item: Item) -> Iterator[Template]:
    kind, spec = _known_kind(item), item.get("spec") or {}
    if kind == "JobSet":
        for entry in spec.get("replicatedJobs") or ():
            yield _of_job(entry.get("template") or {}, _count(entry, "replicas", 1))
    elif kind == "LeaderWorkerSet":
        group = spec.get("leaderWorkerTemplate") or {}
        size = _count(group, "size", 1)
        if leader := group.get("leaderTemplate"):
            yield Template(leader, 1)
        yield Template(group.get("workerTemplate") or {}, size - 1 if leader else size)
    elif kind == "CronJob":
        yield _of_job(spec.get("jobTemplate") or {}, 1)
    elif kind == "Job" or kind in _REPLICATED:
        at_once = _at_once(spec) if kind == "Job" else _count(spec, "replicas", 1)
        yield Template(spec.get("template") or {}, at_once)
    else:
        yield from _anywhere_in(item)


def templates_in(item: Item) -> list[Template]:
    return [found for found in _templates(item) if (found.pod.get("spec") or {}).get("containers")]


def pods_in(item: Json) -> list[Json]:
    """A pod itself, or the templates of the pods that a workload makes."""
    return [found.pod for found in templates_in(item)]


def holders_in(item: Json) -> list[Json]:
    """The parts of a workload that have metadata, but for its pod templates."""
    jobs = [found.job for found in templates_in(item) if found.job]
    return [] if is_a_pod(item) else [item, *jobs]


def made_by(item: Item) -> str | None:
    references = (item.get("metadata") or {}).get("ownerReferences") or ()
    return next((str(found.get("kind")) for found in references if found.get("controller")), None)


def is_part_of_a_set(item: Item) -> bool:
    """Whether it is a JobSet's Job or a LeaderWorkerSet's StatefulSet, and so only a part of a gang."""
    if made_by(item) == "Pod":  # a group's workers belong to its leader
        return stages.LWS_NAME in (item["metadata"].get("labels") or {})
    return made_by(item) in _PARTS_OF


def is_made_by_another(item: Item) -> bool:
    return made_by(item) is not None


def may_have_gpus(pod: Item) -> bool:
    """Whether it asks in any way. Its claims may be for other devices."""
    annotations, spec = annotations_of(pod), pod["spec"]
    if names.GPU in annotations or spec.get("resourceClaims") or known_names.asking(annotations):
        return True
    return any(asks_in_resources(container) for container, _ in trees.containers_of(spec))


def asks_in_resources(container: Item) -> bool:
    return any(
        resource_names.may_be_gpu_resource(str(name)) and str(amount) != "0"
        for name, amount in trees.resources_of(container).items()
    )


def _size_of(pod: Item, where: str) -> int | None:
    """Raises InputError for a size that is none, or for a pod that belongs to no gang."""
    metadata = pod.get("metadata") or {}
    if (text := annotations_of(pod).get(names.GANG_SIZE)) is None:
        return None
    # A template's pods will have an owner.
    owner = {"kind": "", "name": "", "uid": "", "controller": True}
    given = {
        "annotations": {names.GANG_SIZE: str(text)},
        "labels": metadata.get("labels") or {},
        "ownerReferences": metadata.get("ownerReferences", ()) if is_a_pod(pod) else [owner],
    }
    return gangs.annotated_size(parse(Metadata, given, where), where)


def _never(size: int, what: str, remedy: str, *, is_fatal: bool = True) -> Finding:
    text = (
        f"its gang would never be whole, as {names.GANG_SIZE} is {size} and {what}; {remedy}, or "
        f"lower the size. For a gang of several workloads, give their pods one label {names.GANG}"
    )
    return Finding("GangNeverWhole", text, is_fatal)


def _of_a_job(spec: Item, size: int) -> Iterator[Finding]:
    # A parallelism of 0 pauses a Job.
    given = {"parallelism": _count(spec, "parallelism", 1) or size}
    given["completions"] = _count(spec, "completions", size) or size
    if low := {key: value for key, value in given.items() if value < size}:
        what = " and ".join(f"{key} is {value}" for key, value in low.items())
        yield _never(size, what, f"set {' and '.join(low)} to at least {size}")


def _of_replicas(kind: str, spec: Item, size: int) -> Iterator[Finding]:
    if kind == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel":
        what = "with podManagementPolicy: OrderedReady each pod is made once the last is ready"
        yield _never(size, what, "set podManagementPolicy: Parallel")
    replicas = _count(spec, "replicas", 1)
    if 0 < replicas < size:
        # It is 1 in a manifest that leaves the number to an autoscaler.
        remedy = f"set replicas, or its autoscaler's minimum, to at least {size}"
        yield _never(size, f"replicas is {replicas}", remedy, is_fatal=replicas > 1)
    elif kind == "Deployment" and (new := rollouts.new_pods(spec, replicas or size)) < size:
        yield Finding(
            "GangStallsRollout",
            f"a rolling update would stall, as it makes only {new} of the {size} new pods that the "
            "gang needs, and then waits for a ready one; set strategy.type: Recreate, or "
            "strategy.rollingUpdate.maxSurge: 100% if there is room for two gangs",
        )


def _of_groups(kind: str, members: Sequence[Template], size: int) -> Iterator[Finding]:
    # If none shows a GPU, a webhook is to add them.
    with_gpus = [member for member in members if may_have_gpus(member.pod)] or members
    if 0 < (made := sum(member.at_once for member in with_gpus)) < size:
        whole, field = ("it", "replicas, parallelism and completions")
        if kind == "LeaderWorkerSet":
            whole, field = ("each group", "leaderWorkerTemplate.size")
        what = f"{whole} has only {made} pods with both a GPU and that annotation"
        yield _never(size, what, f"annotate every template that has GPUs, raise {field}")


def _sized(item: Item, where: str) -> list[tuple[Template, int]]:
    """The templates of the gang that the workload makes by itself, with the size that each gives."""
    found = []
    for template in templates_in(item):
        size = _size_of(template.pod, where)
        if size and names.GANG not in ((template.pod.get("metadata") or {}).get("labels") or {}):
            found.append((template, size))
    return found


def findings(item: Item, where: str) -> list[Finding]:
    """Raises InputError for a size that is none."""
    kind, spec, sized = _known_kind(item), item.get("spec") or {}, _sized(item, where)
    if kind is None:
        return []
    sizes = sorted({size for _, size in sized})
    if len(sizes) > 1:
        text = (
            f"its templates give {names.GANG_SIZE} as {sizes[0]} and as {sizes[1]}, but its pods "
            "are one gang; write the number of all its pods with GPUs on each"
        )
        return [Finding("GangNeverWhole", text, is_fatal=True)]
    if sizes in ([], [1]) or is_part_of_a_set(item):
        return []
    members = [template for template, _ in sized]
    if kind in _PARTS_OF:
        return list(_of_groups(kind, members, sizes[0]))
    labels = (members[0].pod.get("metadata") or {}).get("labels") or {}
    if stages.LWS_NAME in labels or gangs.JOBSET_NAME in labels:
        return []  # such a part is restored before its owner
    if kind in ("Job", "CronJob"):
        return list(_of_a_job(members[0].job["spec"] if members[0].job else spec, sizes[0]))
    return list(_of_replicas(kind, spec, sizes[0])) if kind in _REPLICATED else []


def _written_sizes(item: Item) -> list[object]:
    return [annotations_of(found.pod).get(names.GANG_SIZE) for found in templates_in(item)]


def check(item: Item, old: Item | None, where: str) -> list[Finding]:
    """Raises InputError for a new gang that could never start, and returns what to warn of.

    While its size stays, a stored workload can be scaled and edited in any way.
    """
    if old is None or _written_sizes(old) != _written_sizes(item):
        found = findings(item, where)
        for fatal in (finding for finding in found if finding.is_fatal):
            raise InputError(f"{where}: {fatal.message}")
        return found
    try:
        return findings(item, where) if old.get("spec") != item.get("spec") else []
    except InputError:
        return []
