"""No sharing: the claim holds the GPU or MIG instance alone."""

from collections.abc import Sequence

from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share
from gpu_core.booking import unowned
from gpu_core.booking.rules import Capacity, Consumed, Refusal, Target

CAPACITIES: frozenset[str] = frozenset()
ENFORCEMENT = ""


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    return base


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    return Refusal(Reason.NO_ROOM, "in use") if peers else None


def load(target: Target, shares: Sequence[Share]) -> float:
    return 1.0


def compute_load(target: Target, shares: Sequence[Share]) -> float:
    return 1.0


def free_room(target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
    return None if peers or unowned.is_substantial(target.gpu) else "whole GPU"


def capacity(gpu: Gpu, inventory: Inventory) -> Capacity | None:
    return None


def capacity_request(settings: Settings, count: int | None) -> dict[str, str]:
    return {}


def settings_within(settings: Settings, consumed: Consumed, gpu: Gpu) -> Settings | None:
    return None
