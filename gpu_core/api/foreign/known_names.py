"""Every name that another GPU system defines for a pod, and how it is treated.

A test holds the table in docs/migration.md to this one. The first row that matches a name counts,
so a row with a star catches the names that come after this release.
"""

import enum
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_core import names
from gpu_core.api import resource_names
from gpu_core.api.foreign import kai, options
from gpu_core.k8s.model import InputError, printable

_MAX_PROBLEMS = 5
_DEFAULT_SCHEDULER = "default-scheduler"


class Kind(enum.StrEnum):
    """Where in a pod a name is written."""

    RESOURCE = "resource"
    ANNOTATION = "annotation"
    LABEL = "label"
    NODE_LABEL = "node label"
    VARIABLE = "variable"


class Treatment(enum.StrEnum):
    """What becomes of a pod that has the name."""

    HONOURED = "honoured"
    REFUSED = "refused"
    FOR_SCHEDULER = "its scheduler's"
    """The pod's own scheduler reads it. Nothing would if that is the default one, so it is refused."""
    RECORD = "a record"
    """The other system wrote it, and it asks for nothing."""


@dataclass(frozen=True)
class Row:
    """One name of another system, and our answer to it."""

    kind: Kind
    name: str
    """A star stands for any text."""
    treatment: Treatment
    remedy: str = ""
    unless: tuple[str, ...] = ()
    """Values that ask for what happens here anyway."""


def _honoured(kind: Kind, *found: str) -> list[Row]:
    return [Row(kind, name, Treatment.HONOURED) for name in found]


def _records(kind: Kind, *found: str) -> list[Row]:
    return [Row(kind, name, Treatment.RECORD) for name in found]


def _refused(kind: Kind, remedy: str, *found: str, unless: tuple[str, ...] = ()) -> list[Row]:
    return [Row(kind, name, Treatment.REFUSED, remedy, unless) for name in found]


def _for_scheduler(kind: Kind, *found: str) -> list[Row]:
    remedy = (
        "remove it, as the default scheduler does not read it; a GpuBudget takes a queue's place, "
        f"priorityClassName a priority's, and the annotation {names.GANG_SIZE} a pod group's"
    )
    return [Row(kind, name, Treatment.FOR_SCHEDULER, remedy) for name in found]


_ONE_LINE = f"ask with the annotation {names.GPU} instead"
_GANG = f"use the annotation {names.GANG_SIZE}"
_SPREAD = "use topologySpreadConstraints"

_RESOURCES = [
    *_honoured(
        Kind.RESOURCE,
        resource_names.GPU,
        resource_names.SHARED_GPU,
        "nvidia.com/mig-*",
        "nvidia.com/gpu-*gb",
        resource_names.HAMI_MEMORY,
        resource_names.HAMI_MEMORY_PERCENT,
        resource_names.HAMI_CORES,
        resource_names.VOLCANO_COUNT,
        resource_names.VOLCANO_MEMORY,
        resource_names.VOLCANO_MEMORY_PERCENT,
        resource_names.VOLCANO_CORES,
        resource_names.OLD_VOLCANO_COUNT,
        resource_names.OLD_VOLCANO_MEMORY,
        resource_names.ACK_GPU,
        resource_names.ACK_MEMORY,
        resource_names.ACK_CORES,
        resource_names.ACK_COUNT,
        f"{resource_names.CLASS_PREFIX}*",
    ),
    *_refused(
        Kind.RESOURCE,
        "remove it, as no container can pause another here; priorityClassName decides who gets a GPU",
        "nvidia.com/priority",
    ),
    *_refused(
        Kind.RESOURCE,
        f"check its spelling, or {_ONE_LINE}",
        "nvidia.com/gpu*",
        "nvidia.com/vgpu*",
        "volcano.sh/*gpu-*",
        "aliyun.com/gpu*",
        "nos.nebuly.com/*",
    ),
]
_ANNOTATIONS = [
    *_honoured(Kind.ANNOTATION, *options.ANNOTATIONS, *kai.OPTIONS, kai.CONTAINER),
    *_honoured(Kind.ANNOTATION, f"{kai.PER_CONTAINER}*.gpu-memory.request"),
    *_honoured(Kind.ANNOTATION, f"{kai.PER_CONTAINER}*.gpu-memory.limit"),
    *_records(
        Kind.ANNOTATION,
        "hami.io/vgpu-*",
        "hami.io/bind-*",
        f"{kai.PER_CONTAINER}*.gpus.devices",
        "received-resource-type",
        "runai/shared-gpu-configmap",
        "volcano.sh/vgpu-ids-new",
        "volcano.sh/vgpu-node",
        "volcano.sh/vgpu-time",
        "volcano.sh/devices-to-allocate",
        "volcano.sh/bind-*",
        "volcano.sh/gpu-index",
        "volcano.sh/predicate-time",
        "ALIYUN_COM_GPU_MEM_*",
        "scheduler.framework.gpushare.*",
        "gpushare.alibabacloud.com/*",
        "topology.kubernetes.io/gpu-*",
    ),
    *_refused(
        Kind.ANNOTATION,
        _SPREAD,
        "hami.io/node-scheduler-policy",
        "volcano.sh/vgpu-podgroup-policy",
        unless=("binpack",),
    ),
    *_refused(
        Kind.ANNOTATION,
        "remove it, as shares use MPS here; for time slicing, ask for a named size",
        "mps",
        f"{kai.PER_CONTAINER}*.gpu-compute.mode",
        unless=("true", "sm-sharing"),
    ),
    *_refused(
        Kind.ANNOTATION,
        f"remove it, or {_ONE_LINE}",
        "hami.io/*",
        f"{kai.PER_CONTAINER}*",
        "kai.scheduler/container.*",
        "nvidia.com/mig-*",
        "volcano.sh/vgpu-*",
    ),
    *_for_scheduler(
        Kind.ANNOTATION,
        "kai.scheduler/*",
        "pod-group-name",
        "volcano.sh/*",
        "scheduling.volcano.sh/*",
        "scheduling.k8s.io/group-name",
    ),
]
_LABELS = [
    *_honoured(Kind.LABEL, resource_names.ACK_COUNT),
    *_records(Kind.LABEL, "hami.io/vgpu-node", "runai-gpu-group*", "nos.nebuly.com/capacity"),
    *_refused(
        Kind.LABEL, "remove it, or use a namespace that is not translated", "hami.io/webhook"
    ),
    *_refused(Kind.LABEL, _GANG, "gpu-topology*", "pod-group.scheduling.sigs.k8s.io/*"),
    *_for_scheduler(Kind.LABEL, "kai.scheduler/*", "runai/queue", "volcano.sh/*"),
    *_honoured(
        Kind.NODE_LABEL,
        names.GKE_STRATEGY,
        names.GKE_MAX_CLIENTS,
        names.GKE_PARTITION,
        names.GFD_PRODUCT,
        names.GFD_STRATEGY,
        names.GFD_REPLICAS,
        names.GFD_MIG_STRATEGY,
        names.MIG_CONFIG,
        names.ACK_SCHEDULE,
        names.ACK_PLACEMENT,
    ),
]
_VARIABLES = [
    *_refused(
        Kind.VARIABLE,
        "remove it, and put the limit in the container's resources",
        "CUDA_DEVICE_MEMORY_LIMIT*",
        "CUDA_DEVICE_SM_LIMIT*",
    ),
    *_refused(
        Kind.VARIABLE,
        "remove it, as a share's limits always apply here",
        "CUDA_DISABLE_CONTROL",
        "GPU_CORE_UTILIZATION_POLICY",
        unless=("false", "force", "default"),
    ),
]
ROWS = (*_RESOURCES, *_ANNOTATIONS, *_LABELS, *_VARIABLES)


def pattern_of(rows: Iterable[Row]) -> str:
    """It has a group for each row. By it the chart sends the webhook only the pods that it needs."""
    each = (row.name.replace(".", r"\.").replace("*", ".*") for row in rows)
    return f"^(?:({')|('.join(each)}))$"


class _Table:
    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)
        self._pattern = re.compile(pattern_of(self._rows), re.DOTALL)

    def row_for(self, name: str) -> Row | None:
        found = self._pattern.fullmatch(name)
        return self._rows[found.lastindex - 1] if found and found.lastindex else None


_TABLES = {kind: _Table(row for row in ROWS if row.kind is kind) for kind in Kind}
_REFUSED_RESOURCES = _Table(row for row in _RESOURCES if row.treatment is Treatment.REFUSED)


def row_for(kind: Kind, name: str) -> Row | None:
    row = _TABLES[kind].row_for(name)
    # A star is wider than the names that have a meaning: nvidia.com/gpu-ten-gb has none.
    if row and kind is Kind.RESOURCE and not resource_names.may_be_gpu_resource(name):
        return _REFUSED_RESOURCES.row_for(name)
    return row


def _problems(kind: Kind, given: Mapping[str, Any], scheduler: str) -> Iterator[str]:
    for name, value in given.items():
        row = row_for(kind, str(name))
        if row is None or not row.remedy or str(value).lower() in row.unless:
            continue
        if row.treatment is Treatment.REFUSED or scheduler == _DEFAULT_SCHEDULER:
            yield f"the {kind} {printable(str(name))} is not supported: {row.remedy}"


def _refuse(problems: Iterable[str], where: str) -> None:
    if first := list(itertools.islice(problems, _MAX_PROBLEMS)):
        raise InputError(f"{where}: {'. And '.join(first)}")


def check_resources(given: Mapping[str, Any], where: str) -> None:
    _refuse(_problems(Kind.RESOURCE, given, ""), where)


def check_pod(
    metadata: Mapping[str, Any],
    spec: Mapping[str, Any],
    users: Iterable[Mapping[str, Any]],
    where: str,
) -> None:
    """For a pod that is being translated. `users` are its containers that ask for GPUs."""
    annotations = metadata.get("annotations") or {}
    scheduler, own = spec.get("schedulerName") or _DEFAULT_SCHEDULER, []
    if scheduler == kai.SCHEDULER and (keys := kai.asking(annotations)):
        scheduler = _DEFAULT_SCHEDULER
        own.append(
            f"schedulerName: {kai.SCHEDULER} would serve {printable(keys[0])} a second time: "
            "remove the schedulerName"
        )
    variables = ({v.get("name"): v.get("value") for v in c.get("env") or ()} for c in users)
    problems = itertools.chain(
        own,
        _problems(Kind.ANNOTATION, annotations, scheduler),
        _problems(Kind.LABEL, metadata.get("labels") or {}, scheduler),
        *(_problems(Kind.VARIABLE, given, scheduler) for given in variables),
    )
    _refuse(problems, where)


_ABOUT_GPUS = (Treatment.HONOURED, Treatment.REFUSED)
ABOUT_GPUS = [row for row in _ANNOTATIONS if row.treatment in _ABOUT_GPUS]


def about_gpus(annotations: Mapping[str, Any]) -> list[str]:
    """Those of the annotations that say something of the GPU that a pod wants."""
    rows = ((key, row_for(Kind.ANNOTATION, str(key))) for key in annotations)
    return [key for key, row in rows if row and row.treatment in _ABOUT_GPUS]


ASKING_PREFIXES = (kai.FRACTION, kai.MEMORY, kai.PER_CONTAINER, "nvidia.com/mig-")
"""An annotation that starts so asks for a GPU by itself, with no resource beside it."""


def asking(annotations: Mapping[str, Any]) -> list[str]:
    return [key for key in about_gpus(annotations) if key.startswith(ASKING_PREFIXES)]
