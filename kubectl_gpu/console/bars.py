"""One GPU as a bar: where each share lies, and how much of it is really used."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role
from gpu_core.api.usage import thread_cap, total
from gpu_core.booking import Target, mig, parts
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.waste import Measured

# A share that books nothing but a seat among any number is still to be seen.
_LEAST_PART = 0.02


@dataclass(frozen=True)
class Use:
    """What a holder's pods use, and what it has booked. None is unknown."""

    memory_mib: int | None
    compute_percent: int | None
    booked_mib: float
    booked_percent: float
    """What `compute_percent` is when the booking is fully used."""
    compute_estimated: bool

    @property
    def memory_part(self) -> float | None:
        return None if self.memory_mib is None else self.memory_mib / max(1, self.booked_mib)

    @property
    def compute_part(self) -> float | None:
        return None if self.compute_percent is None else self.compute_percent / self.booked_percent


def use_of(gpu: Gpu, holder: Holder, measured: Measured) -> Use:
    """What a holder uses. Where it books only one of the two, its part of the GPU stands for the other."""
    share = holder.share
    found = [measured.get((gpu.uuid, share.namespace, pod)) for pod in holder.pods] or [None]
    part = max(_LEAST_PART, float(parts.part_of(gpu, share)))
    limit_mib = (share.memory_mib or 0) * share.clients
    unlimited_mib = Target(gpu, share.mig).memory_mib if share.whole else part * gpu.bookable_mib
    booked_percent = (share.compute_percent or 0) * share.clients or 100 * part
    if thread_cap(share):
        booked_percent = 100 * len(found)  # each pod has its threads for all of the time
    return Use(
        total(usage.memory_mib if usage else None for usage in found),
        total(usage.compute_percent if usage else None for usage in found),
        unlimited_mib if share.whole or not limit_mib else limit_mib,
        booked_percent,
        any(usage.compute_estimated for usage in found if usage),
    )


@dataclass(frozen=True)
class Segment:
    """One stretch of a bar."""

    width: float
    """As a part of the bar."""
    holder: Holder | None = None
    use: Use | None = None
    label: str = ""
    """A MIG profile, or what takes this room if no holder does. A free slice has neither."""


def _side_by_side(
    view: GpuView, holders: Sequence[Holder], width: float, measured: Measured, label: str = ""
) -> list[Segment]:
    """Scales shares to a width. Their parts can exceed it, if one books threads and one memory."""
    sizes = [max(_LEAST_PART, float(parts.part_of(view.gpu, h.share))) for h in holders]
    return [
        Segment(width * size / sum(sizes), holder, use_of(view.gpu, holder, measured), label)
        for holder, size in zip(holders, sizes, strict=True)
    ]


def _of_instances(view: GpuView, holders: Sequence[Holder], measured: Measured) -> list[Segment]:
    segments, slices = [], mig.slice_count(view.gpu)
    for found in view.mig_layout():
        if found is None:
            segments.append(Segment(1 / slices))
        elif inside := [h for h in holders if h.share.mig and h.share.mig.start == found.start]:
            segments += _side_by_side(view, inside, found.size / slices, measured, found.profile)
        else:
            state = "free" if found.uuid else "out of use"
            segments.append(Segment(found.size / slices, label=f"{found.profile} {state}"))
    return segments


def segments_of(view: GpuView, measured: Measured) -> list[Segment]:
    """A GPU's bar. What is left of it is the free part of the GPU's scarcest resource."""
    holders = [holder for holder in view.holders if holder.share.role is Role.USE]
    if view.strategy == "MIG":
        return _of_instances(view, holders, measured)
    width = min(1, max(view.load, _LEAST_PART * len(holders)))
    segments = _side_by_side(view, holders, width, measured)
    if unowned := min(1 - width, view.gpu.unowned_mib / max(1, view.gpu.bookable_mib)):
        segments.append(Segment(unowned, label="no claim"))
    return segments
