"""Reads node and pod lists in the format of Alibaba's cluster-trace-gpu-v2023."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from controller.engine import (
    Demand,
    DeviceNeeds,
    NodeNeeds,
    NodeState,
    Option,
    Request,
    gpu_infos_of,
    occupancy_of,
    one_copy,
)
from gpu_core.api import budget, cel_text, gangs, time_limits
from gpu_core.api.inventory import Gpu, GpuNodeSpec, Inventory
from gpu_core.api.parameters import MAX_DEVICES
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.cel import compile_selector
from gpu_core.k8s.model import InputError, printable, quoted
from gpu_core.k8s.quantity import MIB
from kubectl_gpu.commands.simulate import sheets
from kubectl_gpu.commands.simulate.sheets import Columns, Note, Row

# Alibaba's trace gives no memory sizes. With this one, a percentage of a GPU is a whole number of MiB.
_GPU_MIB = 32000
_MAX_SECONDS = 2**33
_NODES = Columns(("cpu_milli", "memory_mib", "gpu"), optional=("model", "gpu_memory_mib"))
_PODS = Columns(("cpu_milli", "memory_mib", "num_gpu", "gpu_milli"), optional=("gpu_spec",))
_TIMED_PODS = Columns(
    _PODS.amounts,
    ("creation_time", "deletion_time"),
    ("gpu_spec", "scheduled_time", "namespace", "priority", "max_runtime", "user", "gang_size"),
)


@dataclass(frozen=True)
class TracePod:
    """What one row of the trace asks for."""

    demand: Demand
    gpu_milli: int
    """Over all its GPUs."""


@dataclass(frozen=True)
class TimedPod:
    """A row of the trace, with when it comes and how long it runs."""

    pod: TracePod
    arrives_at: float
    seconds: float
    namespace: str = "default"
    priority: int = 0
    time_limit: float | None = None
    """In seconds, as its owner gives it."""
    user: str = ""
    gang_size: int = 1
    """It stands for so many pods, which start together."""


def _unheard(_: str) -> None:
    """For a caller that knows its files."""


def idle_node(name: str, gpus: Sequence[Gpu], cpu_milli: int, memory_mib: int) -> NodeState:
    infos = gpu_infos_of(Inventory(gpus=tuple(gpus)), GpuNodeSpec(), {})
    idle = tuple(occupancy_of(info.model, ()) for info in infos)
    resources = {"cpu": cpu_milli, "memory": memory_mib * MIB}
    return NodeState(name, infos, idle, resources, capacity=resources)


def _gpu_mib(row: Row) -> int:
    if not row.text("gpu_memory_mib") or not row.number("gpu"):
        return _GPU_MIB
    if (mib := row.number("gpu_memory_mib", 2**24)) < 1024:
        raise InputError(f"{row.where}: gpu_memory_mib: {mib} is too little; write 80Gi as 81920")
    return mib


def read_nodes(path: Path, note: Note = _unheard) -> list[NodeState]:
    nodes = []
    for number, row in enumerate(sheets.read(path, _NODES, note)):
        model = functools.partial(
            Gpu, product_name=row.text("model"), memory_mib=_gpu_mib(row), compute_capability="8.0"
        )
        indexes = range(row.number("gpu", 64))
        gpus = [model(name=f"gpu-{i}", uuid=f"GPU-{number}-{i}", index=i) for i in indexes]
        nodes.append(
            idle_node(str(number), gpus, row.number("cpu_milli"), row.number("memory_mib"))
        )
    if not any(node.gpus for node in nodes):
        raise InputError(f"{printable(str(path))} lists no node with a GPU")
    return nodes


def demand_for(
    settings: Settings, count: int, cpu_milli: int, memory_mib: int, models: Sequence[str] = ()
) -> Demand:
    rule = f"{cel_text.ATTRIBUTES}.productName in {json.dumps(sorted(set(models)))}"
    needs = DeviceNeeds(
        "trace", (compile_selector(rule),) if models else (), settings, settings, several=count > 1
    )
    requests = (Request(0, (Option("gpu", needs, count, "gpu"),)),) if count else ()
    return Demand(requests, node=NodeNeeds((("cpu", cpu_milli), ("memory", memory_mib * MIB))))


@functools.lru_cache(maxsize=65536)
def in_namespace(demand: Demand, namespace: str) -> Demand:
    if not demand.requests:
        return demand
    (option,) = demand.requests[0].options
    moved = replace(option, needs=one_copy(replace(option.needs, namespace=namespace)))
    return replace(demand, requests=(Request(0, (moved,)),))


def _pods(path: Path, columns: Columns, note: Note) -> list[tuple[TracePod, Row]]:
    pods, known = [], dict[object, TracePod]()
    for row in sheets.read(path, columns, note):
        count, milli = row.number("num_gpu", MAX_DEVICES), row.number("gpu_milli", 1000)
        if count and not milli:
            raise InputError(
                f"{row.where}: gpu_milli is 0 for a pod with GPUs; write 1000 for whole ones"
            )
        models = tuple(filter(None, map(str.strip, row.text("gpu_spec").split("|"))))
        shape = (count, row.number("cpu_milli"), row.number("memory_mib"), models)
        if (milli, shape) not in known:
            share = Settings(strategy=Strategy.MPS, compute_percent=-(-milli // 10))
            known[milli, shape] = TracePod(
                demand_for(share if milli < 1000 else Settings(), *shape), count * milli
            )
        pods.append((known[milli, shape], row))
    if not any(pod.gpu_milli for pod, _ in pods):
        raise InputError(f"{printable(str(path))} lists no pod that asks for a GPU")
    return pods


def read_pods(path: Path, note: Note = _unheard) -> list[TracePod]:
    return [pod for pod, _ in _pods(path, _PODS, note)]


def _limit(row: Row) -> float | None:
    if not (text := row.text("max_runtime")):
        return None
    if not text[-1].isalpha() and ":" not in text:
        text = f"{row.number('max_runtime')}s"
    try:
        return time_limits.parse(text)
    except ValueError as error:
        raise InputError(f"{row.where}: max_runtime: {error}") from error


def _timed(pod: TracePod, row: Row) -> TimedPod:
    has_start = "scheduled_time" in row.cells
    created = row.number("creation_time", _MAX_SECONDS)
    started = row.number("scheduled_time", _MAX_SECONDS) if has_start else created
    if (ended := row.number("deletion_time", _MAX_SECONDS)) < started:
        raise InputError(f"{row.where}: deletion_time is before the pod's start; write seconds")
    priority = row.number("priority", 10**9) if row.text("priority") else 0
    if not budget.is_namespace(namespace := row.text("namespace") or "default"):
        raise InputError(
            f"{row.where}: namespace: {quoted(namespace)} is not a namespace's name; "
            "write lower-case letters, digits and hyphens"
        )
    gang_size = row.number("gang_size", gangs.MAX_SIZE) if row.text("gang_size") else 1
    if not gang_size:
        raise InputError(f"{row.where}: gang_size is 0; write 1 for a pod that starts alone")
    return TimedPod(
        pod, created, ended - started, namespace, priority, _limit(row), row.text("user"), gang_size
    )


def read_timed_pods(path: Path, note: Note = _unheard) -> list[TimedPod]:
    """The pods with GPUs, in the order of their arrival."""
    file, pods, without_gpus, never_ran = printable(str(path)), [], [], []
    for pod, row in _pods(path, _TIMED_PODS, note):
        if not pod.gpu_milli:
            without_gpus.append(row.line)
        elif row.cells.get("scheduled_time") == "":
            never_ran.append(row.line)  # nobody knows for how long it would have
        else:
            pods.append(_timed(pod, row))
    if not pods:
        raise InputError(f"{file} lists no pod with a GPU and a scheduled_time")
    sheets.tell_left_out(file, without_gpus, "pods with no GPU", note)
    sheets.tell_left_out(file, never_ran, "pods with no scheduled_time", note)
    return sorted(pods, key=lambda pod: pod.arrives_at)
