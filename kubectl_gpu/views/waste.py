"""Pods that hold a GPU and do not use it, or use far less of it than they hold."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role, Share
from gpu_core.api.usage import History, PodUsage
from gpu_core.booking import mig, parts
from gpu_core.k8s.quantity import GIB
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder

MIN_SECONDS = 10
"""Less than this is a pause between two steps, or a start."""
_HEADROOM = 1.25
_PERCENT_STEP = 5
_FAR_LESS = 0.5

Measured = Mapping[tuple[str, str, str], PodUsage]
"""By the GPU's UUID, and the pod's namespace and name."""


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
    """How much of the GPU it could give up."""
    ask: str | None = None
    """The size to ask for instead. An idle pod has none."""
    idle_since: datetime | None = None
    """As its node has published it, which outlasts a restart of the plugin."""

    @property
    def seconds(self) -> int:
        """For how long it has been so."""
        published = int(time.time() - self.idle_since.timestamp()) if self.idle_since else 0
        return max(self.measured_seconds, published)


@dataclass
class Waste:
    """All that is wasted on one node."""

    idle: list[Finding] = field(default_factory=list)
    oversized: list[Finding] = field(default_factory=list)
    unknown: list[tuple[GpuView, Holder, str]] = field(default_factory=list)
    """The pods, by name, whose compute is not measured. They may be idle, or not."""


def _smallest_instance(gpu: Gpu, needed_mib: float) -> Size | None:
    profiles = gpu.mig.profiles if gpu.mig else ()
    fitting = (p for p in profiles if p.memory_mib >= needed_mib and "+" not in p.name)
    best = min(fitting, key=lambda profile: (profile.size, profile.multiprocessors), default=None)
    return Size(best.name, best.size / mig.slice_count(gpu)) if best else None


def size_for(gpu: Gpu, share: Share, history: History) -> Size | None:
    """What would hold the pod's peak of memory and its usual compute, with a quarter to spare."""
    if not history.peak_memory_mib:
        return None
    needed_mib = history.peak_memory_mib * _HEADROOM
    if share.mig:
        return _smallest_instance(gpu, needed_mib)
    gib = math.ceil(needed_mib / 1024)
    memory_part, percent = gib * GIB / parts.size_of(gpu), share.compute_percent
    books_compute = share.whole or percent or share.max_clients
    if books_compute and history.usual_compute_percent is not None:
        steps = math.ceil(history.usual_compute_percent * _HEADROOM / _PERCENT_STEP)
        percent = max(1, steps) * _PERCENT_STEP
    if percent is None:
        return Size(f"{gib}Gi", memory_part)
    return Size(f"{percent}%,{gib}Gi", max(memory_part, percent / 100))


def _add(
    found: Waste, view: GpuView, holder: Holder, usage: PodUsage, *, has_one_share: bool
) -> None:
    history, idle_since = usage.history, holder.idle_since.get(usage.name)
    idle_seconds = history.idle_seconds if history else 0
    part = float(parts.part_of(view.gpu, holder.share)) / len(holder.pods)
    if idle_since or idle_seconds >= MIN_SECONDS:
        found.idle.append(Finding(view, holder, usage, idle_seconds, part, idle_since=idle_since))
    elif history is None or history.seconds < MIN_SECONDS:
        return
    elif has_one_share and len(holder.pods) == holder.share.clients == 1:
        size = size_for(view.gpu, holder.share, history)
        if size and size.part <= part * _FAR_LESS:
            spare = part - size.part
            found.oversized.append(Finding(view, holder, usage, history.seconds, spare, size.text))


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
            _add(found, view, holder, usage, has_one_share=len(shares) == 1)
    return found
