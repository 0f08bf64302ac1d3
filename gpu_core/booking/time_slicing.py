"""Time slicing: one seat for each client, and memory too where a hard limit holds it."""

import dataclasses
from collections.abc import Sequence

from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share, Strategy
from gpu_core.booking import rules, unowned
from gpu_core.booking.rules import TIME, Capacity, Consumed, Refusal, Target
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import format_mib

CAPACITIES = frozenset({TIME})
ENFORCEMENT = ""


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    time_slice = settings.time_slice or "Default"
    if target.placement and time_slice != "Default" and not settings.whole:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "a MIG instance has no time slice to set")
    if target.gpu.fixed_time_slice and time_slice != "Default" and not target.placement:
        return Refusal(
            Reason.STRATEGY_UNAVAILABLE, "the GPU cannot set a time slice; leave timeSlice out"
        )
    share = dataclasses.replace(
        base,
        # NVIDIA's MigDeviceConfig accepts an interval, and documents that it does nothing.
        time_slice=None if target.placement else time_slice,
        max_clients=settings.max_clients,
        memory_mib=settings.memory_mib,
        whole=settings.whole or (settings.max_clients is None and settings.memory_mib is None),
    )
    if share.max_clients and share.clients > share.max_clients:
        return Refusal(
            Reason.TOO_LARGE,
            "more containers than maxClients",
            "seats",
            share.clients,
            share.max_clients,
        )
    return rules.too_small(rules.booked_memory_mib([share]), target) or share


def seats(shares: Sequence[Share]) -> int | None:
    return min((share.max_clients for share in shares if share.max_clients), default=None)


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    for peer in peers:
        if peer.time_slice != new.time_slice:
            text = f"time-shared with timeSlice {peer.time_slice}"
            return Refusal(Reason.STRATEGY_CONFLICT, text)
        if (peer.memory_mib is None) != (new.memory_mib is None):
            # A client with no limit could take the memory that the others have booked.
            how = "without" if peer.memory_mib is None else "with"
            return Refusal(Reason.STRATEGY_CONFLICT, f"time-shared {how} timeSlicingConfig.memory")
    if refusal := rules.memory_shortage(target, peers, new):
        return refusal
    limit = seats([*peers, new])
    if limit is None:
        return None
    return rules.shortage("seats", "seats", new.clients, limit - rules.booked_clients(peers))


def load(target: Target, shares: Sequence[Share]) -> float:
    limit = seats(shares)
    return max(
        rules.booked_clients(shares) / limit if limit else 0.0,
        rules.booked_memory_mib(shares) / max(1, target.memory_mib),
    )


def compute_load(target: Target, shares: Sequence[Share]) -> float:
    return min(1.0, load(target, shares))


def free_room(target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
    has_memory = bool(peers) and peers[0].memory_mib is not None
    if free_mib <= 0 if has_memory else unowned.is_substantial(target.gpu):
        return None
    parts = []
    if (limit := seats(peers)) is not None:
        free = limit - rules.booked_clients(peers)
        if free <= 0:
            return None
        parts.append("1 seat" if free == 1 else f"{free} seats")
    if has_memory:
        parts.append(format_mib(free_mib))
    return " ".join(parts) or "any seats"


def capacity(gpu: Gpu, inventory: Inventory) -> Capacity | None:
    return Capacity({TIME: 100})


def _refuse_memory(settings: Settings) -> None:
    if settings.strategy is Strategy.TIME_SLICING and settings.memory_mib is not None:
        raise InputError(
            "timeSlicingConfig.memory needs allocator: controller; use MPS with a memory limit"
        )


def capacity_request(settings: Settings, count: int | None) -> dict[str, str]:
    _refuse_memory(settings)
    return {TIME: f"{100_000 // settings.max_clients}m"} if settings.max_clients else {}


def settings_within(settings: Settings, consumed: Consumed, gpu: Gpu) -> Settings | None:
    if consumed[TIME] >= 100:
        return None
    if not consumed[TIME]:
        raise InputError(f"it consumes none of the capacity {TIME}; ask for some")
    _refuse_memory(settings)
    return Settings(
        strategy=Strategy.TIME_SLICING,
        time_slice=settings.time_slice,
        max_clients=int(100 / consumed[TIME]),
    )
