"""The interface that each strategy's booking rules follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Protocol

from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import MigPlacement, Share
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import MIB

# The words in which a shared GPU is described to kube-scheduler, when that allocates.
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


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a device cannot take a share. Refusals with one `text` are counted together."""

    reason: Reason
    text: str
    """Completes "2 GPUs: ..."."""
    unit: str = ""
    needed: int = 0
    free: int = 0
    """For a shortage: the amounts, in `unit` (Mi, %, seats or clients)."""


@dataclass(frozen=True, slots=True)
class Target:
    """A GPU, or a MIG instance on it."""

    gpu: Gpu
    placement: MigPlacement | None = None

    @property
    def memory_mib(self) -> int:
        if self.placement is None:
            return self.gpu.bookable_mib
        profile = self.gpu.mig.profile(self.placement.profile) if self.gpu.mig else None
        return profile.memory_mib if profile else 0


class Rules(Protocol):
    """All that the controller, the plugin's checks and kubectl know of a strategy."""

    CAPACITIES: frozenset[str]
    """The names in its `capacity`, by which kube-scheduler's results are known to be its own."""
    ENFORCEMENT: str
    """What holds a share to its limits. Empty if the strategy itself holds it to nothing."""

    def size(
        self, base: Share, settings: Settings, target: Target, inventory: Inventory
    ) -> Share | Refusal:
        """Fills in the limits of `base` for this device, or says why it can never hold them."""

    def conflict(self, target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
        """Whether `new` fits beside `peers`, which all have this strategy."""

    def load(self, target: Target, shares: Sequence[Share]) -> float:
        """The booked fraction of the scarcest resource."""

    def compute_load(self, target: Target, shares: Sequence[Share]) -> float:
        """The booked fraction of the device's compute."""

    def free_room(self, target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
        """The largest share that fits beside `peers`, in a few words. None if none does."""

    def capacity(self, gpu: Gpu, inventory: Inventory) -> Capacity | None:
        """What the GPU offers kube-scheduler under this strategy. None to offer it whole."""

    def capacity_request(self, settings: Settings, count: int | None) -> dict[str, str]:
        """What to ask kube-scheduler for, or nothing for a whole device. Raises InputError."""

    def settings_within(self, settings: Settings, consumed: Consumed, gpu: Gpu) -> Settings | None:
        """The reverse: limits that keep to what was consumed. None if that is the whole device."""


def booked_memory_mib(shares: Sequence[Share]) -> int:
    return sum((share.memory_mib or 0) * share.clients for share in shares)


def booked_percent(shares: Sequence[Share]) -> int:
    return sum((share.compute_percent or 0) * share.clients for share in shares)


def booked_clients(shares: Sequence[Share]) -> int:
    return sum(share.clients for share in shares)


def shortage(what: str, unit: str, needed: int, free: int) -> Refusal | None:
    if needed <= free or not needed:
        return None
    return Refusal(Reason.NO_ROOM, f"not enough {what}", unit, needed, max(0, free))


def memory_shortage(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    free_mib = target.memory_mib - booked_memory_mib(peers)
    return shortage("memory", "Mi", booked_memory_mib([new]), free_mib)


def too_small(needed_mib: int, target: Target) -> Refusal | None:
    if needed_mib <= target.memory_mib:
        return None
    return Refusal(
        Reason.TOO_LARGE, "too little memory even when idle", "Mi", needed_mib, target.memory_mib
    )
