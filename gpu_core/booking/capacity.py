"""The words in which a shared GPU is described to kube-scheduler, when that allocates."""

from dataclasses import dataclass, field
from fractions import Fraction

from gpu_core.api.settings import Settings
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import MIB

MEMORY, COMPUTE, CLIENTS, TIME = "memory", "compute", "clients", "time"
ENFORCES_COMPUTE = "enforcesCompute"

Consumed = dict[str, Fraction]
"""What kube-scheduler has booked of each of a device's capacities."""


@dataclass(frozen=True)
class Range:
    """How a capacity may be consumed. A claim that names no amount takes the default."""

    default: int
    least: int
    step: int


@dataclass(frozen=True)
class Capacity:
    """What the claims on one GPU may consume together."""

    amounts: dict[str, int]
    ranges: dict[str, Range] = field(default_factory=dict)
    attributes: dict[str, bool] = field(default_factory=dict)


def limits_within(settings: Settings, consumed: Consumed, clients: int) -> tuple[int, int | None]:
    """Each client's MiB and percent: what was consumed, or what was asked for if that is less."""
    percent, mib = int(consumed[COMPUTE]) // clients, int(consumed[MEMORY]) // MIB // clients
    if not mib or (consumed[COMPUTE] and not percent):
        raise InputError("it consumes less than 1Mi, or 1%, for each client; ask for more")
    asked_mib, asked_percent = settings.memory_mib_on(0), settings.compute_percent
    return min(mib, asked_mib or mib), min(percent, asked_percent or percent) or None
