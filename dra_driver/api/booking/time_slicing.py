"""Time slicing: one seat for each client, and memory too where a hard limit holds it."""

import dataclasses
from collections.abc import Sequence

from dra_driver.api.booking import rules
from dra_driver.api.booking.rules import Refusal, Target
from dra_driver.api.inventory import Inventory
from dra_driver.api.settings import Settings
from dra_driver.api.share import Share


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    time_slice = settings.time_slice or "Default"
    if target.placement and time_slice != "Default" and not settings.whole:
        return Refusal("StrategyUnavailable", "a MIG instance has no time slice to set")
    if target.gpu.fixed_time_slice and time_slice != "Default" and not target.placement:
        return Refusal(
            "StrategyUnavailable", "the GPU cannot set a time slice; leave timeSlice out"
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
            "TooLarge", "more containers than maxClients", "seats", share.clients, share.max_clients
        )
    return rules.too_small(rules.booked_memory_mib([share]), target) or share


def seats(shares: Sequence[Share]) -> int | None:
    return min((share.max_clients for share in shares if share.max_clients), default=None)


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    if peers and peers[0].time_slice != new.time_slice:
        return Refusal("StrategyConflict", f"time-shared with timeSlice {peers[0].time_slice}")
    if peers and (peers[0].memory_mib is None) != (new.memory_mib is None):
        # A client with no limit could take the memory that the others have booked.
        how = "without" if peers[0].memory_mib is None else "with"
        return Refusal("StrategyConflict", f"time-shared {how} timeSlicingConfig.memory")
    free_mib = target.memory_mib - rules.booked_memory_mib(peers)
    if refusal := rules.shortage("memory", "Mi", rules.booked_memory_mib([new]), free_mib):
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
