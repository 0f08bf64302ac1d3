"""How much of a GPU a share counts as. Budgets, quotas and GPU-hours all go by this."""

import functools
from collections.abc import Iterable
from fractions import Fraction

from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Role, Share
from gpu_core.booking import mig
from gpu_core.booking.rules import Target
from gpu_core.k8s.quantity import GIB, MIB

# A GPU that shares the host's memory reports no size, and must not be free of charge.
_UNKNOWN_SIZE_GIB = 128


def size_of(gpu: Gpu) -> int:
    """Its memory in bytes, rounded up to whole Gi."""
    return (-(-(gpu.memory_mib or 0) // 1024) or _UNKNOWN_SIZE_GIB) * GIB


def _fraction(share: Share) -> Fraction:
    """Of the threads or seats of its GPU or MIG instance."""
    if share.whole:
        return Fraction(1)
    threads = Fraction(share.compute_percent or 0, 100)
    seats = Fraction(1, share.max_clients) if share.max_clients else Fraction(0)
    return max(threads, seats) * share.clients


@functools.lru_cache(maxsize=32768)
def _part(size: int, slices: int, share: Share) -> Fraction:
    device = Fraction(share.mig.size, slices) if share.mig else Fraction(1)
    booked = Fraction((share.memory_mib or 0) * share.clients * MIB, size)
    return min(device, max(booked, device * _fraction(share)))


def part_of(gpu: Gpu, share: Share) -> Fraction:
    """How much of the GPU the share takes, by its memory or its compute, whichever is more."""
    return _part(size_of(gpu), mig.slice_count(gpu) if share.mig else 1, share)


def is_charged(share: Share) -> bool:
    """A parent claim pays for the whole GPU, and so its MIG instances pay nothing."""
    return share.role.books_room and not (share.family and share.role is Role.USE)


def scale_for(parts: Iterable[float]) -> float:
    """What brings the parts of one GPU's shares down to one GPU in all.

    They can add up to more, if one share books mostly threads and another mostly memory.
    """
    return 1 / max(1.0, sum(parts))


def memory_mib_of(gpu: Gpu, share: Share) -> float:
    """The memory that is the share's own. One that books none has its part of the GPU's."""
    if share.whole:
        return Target(gpu, share.mig).memory_mib
    return (share.memory_mib or 0) * share.clients or float(part_of(gpu, share)) * gpu.bookable_mib
