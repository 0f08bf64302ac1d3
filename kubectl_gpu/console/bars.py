"""One GPU as a bar: where each share lies, and how much of it is really used."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role
from gpu_core.api.usage import total
from gpu_core.booking import mig, parts
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.waste import Measured

# A share that books nothing but a seat among any number is still to be seen.
_LEAST_PART = 0.02


@dataclass(frozen=True)
class Use:
    """What a holder's pods use. None is unknown."""

    memory_mib: int | None
    compute_percent: int | None
    memory_part: float | None
    compute_part: float | None
    """These two are of its own share."""
    compute_estimated: bool
    over_limit: tuple[str, ...]
    """The keys of its pods that are."""


def use_of(gpu: Gpu, holder: Holder, measured: Measured) -> Use:
    share = holder.share
    found = [measured.get((gpu.uuid, share.namespace, pod)) for pod in holder.pods] or [None]
    memory_mib = total(usage.memory_mib if usage else None for usage in found)
    of_share = total(usage.compute_share_percent if usage else None for usage in found)
    own_mib = parts.memory_mib_of(gpu, share)
    return Use(
        memory_mib,
        total(usage.compute_percent if usage else None for usage in found),
        memory_mib / own_mib if own_mib and memory_mib is not None else None,
        None if of_share is None else of_share / 100 / len(found),
        any(usage.compute_estimated for usage in found if usage),
        tuple(f"{usage.namespace}/{usage.name}" for usage in found if usage and usage.over_limit),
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
