"""No sharing: the claim holds the GPU or MIG instance alone."""

from collections.abc import Sequence

from dra_driver.api.booking import unowned
from dra_driver.api.booking.capacity import Capacity, Consumed
from dra_driver.api.booking.rules import Refusal, Target
from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.api.reasons import Reason
from dra_driver.api.settings import Settings
from dra_driver.api.share import Share

CAPACITIES: frozenset[str] = frozenset()


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    return base


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    return Refusal(Reason.NO_ROOM, "in use") if peers else None


def load(target: Target, shares: Sequence[Share]) -> float:
    return 1.0


def compute_load(target: Target, shares: Sequence[Share]) -> float:
    return 1.0


def enforcement(share: Share) -> str | None:
    return None


def describe(share: Share) -> list[str]:
    return []


def free_room(target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
    return None if peers or unowned.is_substantial(target.gpu) else "whole GPU"


def capacity(gpu: Gpu, inventory: Inventory) -> Capacity | None:
    return None


def capacity_request(settings: Settings, count: int | None) -> dict[str, str]:
    return {}


def settings_within(settings: Settings, consumed: Consumed, gpu: Gpu) -> Settings | None:
    return None
