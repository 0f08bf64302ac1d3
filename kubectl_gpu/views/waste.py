"""Pods that hold a GPU and do not use it, or use far less of it than they hold."""

import math
import time
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role, Share, Strategy
from gpu_core.api.usage import History, PodUsage, UsageReport
from gpu_core.booking import mig, parts
from gpu_core.k8s import duration
from gpu_core.k8s.quantity import GIB
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder

MIN_SECONDS = 10
"""Less than this is a pause between two steps, or a start."""
_HEADROOM = 1.25
_FAR_LESS = 0.5

Measured = Mapping[tuple[str, str, str], PodUsage]
"""By the GPU's UUID, and the pod's namespace and name."""


def measured_in(report: UsageReport) -> Measured:
    return {(gpu.uuid, pod.namespace, pod.name): pod for gpu in report.gpus for pod in gpu.pods}


@dataclass(frozen=True)
class Size:
    """A smaller share that would do, and its part of the GPU."""

    text: str
    """As the annotation takes it."""
    part: float


@dataclass(frozen=True)
class Finding:
    """What one pod wastes of one GPU."""

    view: GpuView
    holder: Holder
    usage: PodUsage
    measured_seconds: int
    spare: float
    """How much of the GPU it could give up, with `closed`."""
    ask: str | None = None
    """The size to ask for instead."""
    is_idle: bool = False
    closed: float = 0
    """The room that it does not book, and keeps other namespaces out of."""
    idle_since: datetime | None = None
    """As its node has published it, which outlasts a restart of the plugin."""

    @property
    def seconds(self) -> int:
        """For how long it has been so."""
        published = int(time.time() - self.idle_since.timestamp()) if self.idle_since else 0
        return max(self.measured_seconds, published)

    @property
    def advice(self) -> str:
        """What its owner should do."""
        usage, said = self.usage, []
        if self.is_idle:
            said.append("If its work is done, delete it or scale its owner down.")
        if self.is_idle and self.holder.may_be_suspended:
            command = f"kubectl gpu suspend -n {usage.namespace} {usage.name}"
            said.append(f"To keep its state, try `{command}`.")
        if self.ask and usage.history:
            seen = duration.rough(usage.history.seconds)
            said.append(f"If the last {seen} had its heaviest load, `{self.ask}` would do.")
        return " ".join(said)


@dataclass
class Waste:
    """All that is wasted on one node."""

    idle: list[Finding] = field(default_factory=list)
    oversized: list[Finding] = field(default_factory=list)
    unknown: list[tuple[GpuView, Holder, str]] = field(default_factory=list)
    """The pods, by name, whose compute is not measured. They may be idle, or not."""


def _smaller_instance(gpu: Gpu, held: str, needed_mib: float) -> Size | None:
    """With as many multiprocessors, since nothing measures how busy a MIG instance is."""
    profiles = gpu.mig.profiles if gpu.mig else ()
    least = next((p.multiprocessors for p in profiles if p.name == held), math.inf)
    fitting = (p for p in profiles if p.memory_mib >= needed_mib and p.multiprocessors >= least)
    best = min((p for p in fitting if "+" not in p.name), key=lambda p: p.size, default=None)
    return Size(best.name, best.size / mig.slice_count(gpu)) if best else None


def size_for(gpu: Gpu, share: Share, history: History) -> Size | None:
    """What would hold the pod's peak of memory with a quarter to spare, and never fewer threads.

    A pod that is busy for a fifth of the time may need all the threads for that fifth, and would
    then run five times as slowly on a fifth of them. So it is told to share with no percentage.
    """
    if not history.peak_memory_mib:
        return None
    needed_mib = history.peak_memory_mib * _HEADROOM
    if share.mig:
        return _smaller_instance(gpu, share.mig.profile, needed_mib)
    gib = math.ceil(needed_mib / 1024)
    memory_part, percent = gib * GIB / parts.size_of(gpu), share.compute_percent
    if not (share.whole or percent or share.max_clients):
        return Size(f"{gib}Gi", memory_part)
    usual = history.usual_compute_percent
    busy = 1 if usual is None else usual * _HEADROOM / 100
    needs_percent = share.neighbours or share.strategy is Strategy.CGPU
    if busy <= _FAR_LESS and not needs_percent:
        return Size(f"{gib}Gi", max(memory_part, busy * (percent or 100) / 100))
    return Size(f"{percent}%,{gib}Gi", max(memory_part, percent / 100)) if percent else None


def _judged(
    view: GpuView, holder: Holder, usage: PodUsage, *, has_one_share: bool
) -> Finding | None:
    history, idle_since = usage.history, holder.idle_since.get(usage.name)
    idle_seconds = history.idle_seconds if history else 0
    part = float(parts.part_of(view.gpu, holder.share)) / len(holder.pods)
    is_alone = has_one_share and len(holder.pods) == holder.share.clients == 1
    size = None
    if is_alone and history and history.seconds >= MIN_SECONDS:
        size = size_for(view.gpu, holder.share, history)
        size = size if size and size.part <= part * _FAR_LESS else None
    ask = size.text if size else None
    if idle_since or idle_seconds >= MIN_SECONDS:
        return Finding(view, holder, usage, idle_seconds, part, ask, True, idle_since=idle_since)
    if size and history:
        return Finding(view, holder, usage, history.seconds, part - size.part, ask)
    return None


def _with_closed_room(finding: Finding, idle: Container[tuple[str, str, str]]) -> Finding:
    """Adds its part of the rest of its GPU or instance, if that would open once the idle pods went."""
    view, share = finding.view, finding.holder.share
    if share.whole or share.scope == "Cluster":
        return finding
    beside = [h for h in view.holders if h.share.role is Role.USE and h.share.mig == share.mig]
    keys = [(view.gpu.uuid, h.share.namespace, pod) for h in beside for pod in h.pods or ("",)]
    if not all(key in idle for key in keys):
        return finding
    device = share.mig.size / mig.slice_count(view.gpu) if share.mig else 1
    booked = sum(float(parts.part_of(view.gpu, holder.share)) for holder in beside)
    closed = max(0, device - booked) / len(keys)
    return replace(finding, spare=finding.spare + closed, closed=closed)


def on_node(views: Sequence[GpuView], measured: Measured) -> Waste:
    """Finds a node's waste. A size is given only for a pod with one share, which is its own."""
    found = Waste()
    by_pod: defaultdict[tuple[str, str], list[tuple[GpuView, Holder]]] = defaultdict(list)
    for view in views:
        for holder in view.holders:
            if holder.share.role is Role.USE:
                for pod in holder.pods:
                    by_pod[holder.share.namespace, pod].append((view, holder))
    for (namespace, pod), shares in by_pod.items():
        for view, holder in shares:
            key = (view.gpu.uuid, namespace, pod)
            usage = measured.get(key) or PodUsage(namespace=namespace, name=pod)
            is_measured = usage.history is not None and usage.compute_percent is not None
            if not is_measured and pod not in holder.idle_since:
                found.unknown.append((view, holder, pod))
            if finding := _judged(view, holder, usage, has_one_share=len(shares) == 1):
                (found.idle if finding.is_idle else found.oversized).append(finding)
    idle = {(f.view.gpu.uuid, f.usage.namespace, f.usage.name) for f in found.idle}
    found.idle = [_with_closed_room(finding, idle) for finding in found.idle]
    return found
