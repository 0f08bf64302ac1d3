"""No sharing: the claim holds the GPU or MIG instance alone."""

from collections.abc import Sequence

from dra_driver.api.booking.rules import Refusal, Target
from dra_driver.api.inventory import Inventory
from dra_driver.api.settings import Settings
from dra_driver.api.share import Share


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    return base


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    return Refusal("NoRoom", "in use") if peers else None


def load(target: Target, shares: Sequence[Share]) -> float:
    return 1.0
