"""Which pods have to leave their GPUs, by what the nodes' plugins have published.

A withdrawn GPU takes no new claims. It is also dead if the work that runs on it cannot go on.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from gpu_core.api.devices import gpu_name_of
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import MigPlacement, Role

GPU_DEAD, MPS_FAULT, MEMORY_OVERRUN = "GpuDead", "MpsFault", "MemoryOverrun"
EVICT_AFTER_SECONDS = 120
_PLAUSIBLY_DEAD = 0.25


class Trouble(NamedTuple):
    """Why a pod should not stay. Of several, the oldest sorts first."""

    since: datetime
    reason: str
    message: str


def _deaths(gpu: Gpu) -> Iterator[tuple[int | None, Trouble]]:
    """Each after the start of the MIG instance that is dead, or None for the whole GPU."""
    if gpu.dead_since:
        yield None, Trouble(gpu.dead_since, GPU_DEAD, f"GPU {gpu.index} is dead: {gpu.problem}")
    for fault in gpu.instance_faults:
        if fault.dead_since:
            message = f"a part of GPU {gpu.index} is dead: {fault.describe()}"
            yield fault.start, Trouble(fault.dead_since, GPU_DEAD, message)


def death_of(gpu: Gpu, instance: MigPlacement | None) -> Trouble | None:
    """Of the GPU, or of this MIG instance on it."""
    starts = (None, instance.start if instance else None)
    return min((trouble for start, trouble in _deaths(gpu) if start in starts), default=None)


def is_dead(gpu: Gpu) -> bool:
    """Wholly or in part."""
    return any(_deaths(gpu))


def dead_gpus(inventory: Inventory) -> list[str]:
    """A line for each GPU that is dead, wholly or in part."""
    dead = filter(is_dead, inventory.gpus)
    return ["; ".join(trouble.message for _, trouble in _deaths(gpu)) for gpu in dead]


def troubles_of(pod_uid: str, grants: Iterable[Grant], inventory: Inventory) -> list[Trouble]:
    gpus = {gpu.name: gpu for gpu in inventory.gpus}
    # Admin access is for those who look after a GPU, dead or not.
    used = ((gpu_name_of(g.device), g.share) for g in grants if g.share.role is Role.USE)
    deaths = (death_of(gpus[name], share.mig) for name, share in used if name in gpus)
    faults = (fault for fault in inventory.pod_faults if fault.pod_uid == pod_uid)
    return sorted([*filter(None, deaths), *(Trouble(f.since, f.reason, f.message) for f in faults)])


def is_implausible(dead: int, on_nodes: int, of_gpus: int) -> bool:
    """So many GPUs hardly die at once. It is likelier that we are wrong about them."""
    return on_nodes > 1 and dead > _PLAUSIBLY_DEAD * of_gpus


def summary(inventory: Inventory) -> str | None:
    """What `kubectl get gpunodes` shows."""
    lines = dead_gpus(inventory)
    for gpu in inventory.gpus:
        if gpu.problem and not gpu.dead_since:
            lines.append(f"GPU {gpu.index} is withdrawn: {gpu.problem}")
        closed = (fault for fault in gpu.instance_faults if not fault.dead_since)
        lines += [f"GPU {gpu.index}: {fault.describe()}" for fault in closed]
        if gpu.mps_problem:
            lines.append(f"GPU {gpu.index} takes no MPS claims: {gpu.mps_problem}")
    if inventory.problem:
        lines.insert(0, inventory.problem)
    return "; ".join(lines) or None
