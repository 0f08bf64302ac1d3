"""The interface that each strategy's booking rules follow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.api.settings import Settings
from dra_driver.api.share import MigPlacement, Share


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a device cannot take a share. Refusals with one `text` are counted together."""

    reason: str
    """One word, for conditions and metrics."""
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
    def size(
        self, base: Share, settings: Settings, target: Target, inventory: Inventory
    ) -> Share | Refusal:
        """Fills in the limits of `base` for this device, or says why it can never hold them."""

    def conflict(self, target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
        """Whether `new` fits beside `peers`, which all have this strategy."""

    def load(self, target: Target, shares: Sequence[Share]) -> float:
        """The booked fraction of the scarcest resource."""


def booked_memory_mib(shares: Sequence[Share]) -> int:
    return sum((share.memory_mib or 0) * share.clients for share in shares)


def booked_percent(shares: Sequence[Share]) -> int:
    return sum((share.compute_percent or 0) * share.clients for share in shares)


def booked_clients(shares: Sequence[Share]) -> int:
    return sum(share.clients for share in shares)


def shortage(what: str, unit: str, needed: int, free: int) -> Refusal | None:
    if needed <= free or not needed:
        return None
    return Refusal("NoRoom", f"not enough {what}", unit, needed, max(0, free))


def too_small(needed_mib: int, target: Target) -> Refusal | None:
    if needed_mib <= target.memory_mib:
        return None
    return Refusal(
        "TooLarge", "too little memory even when idle", "Mi", needed_mib, target.memory_mib
    )
