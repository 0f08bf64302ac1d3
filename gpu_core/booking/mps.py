"""MPS: threads and pinned memory, booked for each client."""

import dataclasses
import functools
from collections.abc import Sequence

from gpu_core.api import mps_users
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.parameters import MAX_MPS_CLIENTS
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share, Strategy
from gpu_core.booking import mig, rules
from gpu_core.booking.rules import CLIENTS, COMPUTE, MEMORY, Capacity, Range, Refusal, Target
from gpu_core.k8s.quantity import MIB, format_mib
from gpu_core.k8s.version import parse_version

CAPACITIES = frozenset({MEMORY, COMPUTE, CLIENTS})
ENFORCEMENT = "per process, cooperative"
_VOLTA = (7, 0, 0)
_CLIENTS_BEFORE_VOLTA = 16


@functools.lru_cache(maxsize=64)
def _is_old(compute_capability: str | None) -> bool:
    return parse_version(compute_capability or "0") < _VOLTA


def _before_volta(target: Target) -> bool:
    return _is_old(target.gpu.compute_capability)


def client_limit(target: Target) -> int:
    if _before_volta(target):
        return _CLIENTS_BEFORE_VOLTA
    if target.placement and target.gpu.mig:
        return MAX_MPS_CLIENTS * target.placement.size // mig.slice_count(target.gpu)
    return MAX_MPS_CLIENTS


def _serves_all_users(target: Target, node: Inventory) -> bool:
    """Before Volta, a multi-user server refuses every client that is not root."""
    return node.mps.multi_user and not _before_volta(target)


def _unavailable(base: Share, settings: Settings, target: Target, node: Inventory) -> str | None:
    if problem := node.mps.problem or target.gpu.mps_problem:
        return f"MPS is unavailable ({problem})"
    if settings.multi_user and not _serves_all_users(target, node):
        return "the MPS daemon has no multi-user mode"
    if base.user == mps_users.MIXED and not _serves_all_users(target, node):
        return "MPS serves one user here, but the claim's containers differ in runAsUser or image"
    return None


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    if problem := _unavailable(base, settings, target, inventory):
        return Refusal(Reason.STRATEGY_UNAVAILABLE, problem)
    percent, memory_mib = settings.compute_percent, settings.memory_mib
    limited = (percent, memory_mib, settings.memory_percent) != (None, None, None)
    if limited and _before_volta(target):
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "MPS has no limits before Volta")
    if limited and not target.memory_mib:
        return Refusal(
            Reason.STRATEGY_UNAVAILABLE, "memory size unknown, so limits cannot be booked"
        )
    fraction = settings.memory_percent or (None if settings.whole else percent)
    if memory_mib is None and fraction:
        memory_mib = max(1, target.memory_mib * fraction // 100)
    if refusal := rules.too_small(memory_mib or 0, target):
        return refusal
    share = dataclasses.replace(
        base,
        compute_percent=percent,
        memory_mib=memory_mib,
        user=None if _serves_all_users(target, inventory) else base.user,
        clients=max(base.clients, settings.clients),
        whole=False,
    )
    if share.clients > client_limit(target):
        return Refusal(
            Reason.TOO_LARGE, "too many MPS clients", "clients", share.clients, client_limit(target)
        )
    whole = settings.whole or not limited or conflict(target, (), share) is not None
    return dataclasses.replace(share, whole=whole)


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    if not all(mps_users.same(peer.user, new.user) for peer in peers):
        return Refusal(Reason.USER_MISMATCH, "the MPS daemon serves another runAsUser or image")
    free_clients = client_limit(target) - rules.booked_clients(peers)
    if refusal := rules.shortage("MPS clients", "clients", new.clients, free_clients):
        return refusal
    if new.whole:
        return None
    if refusal := rules.memory_shortage(target, peers, new):
        return refusal
    free_percent = 100 - rules.booked_percent(peers)
    return rules.shortage("threads", "%", rules.booked_percent([new]), free_percent)


def load(target: Target, shares: Sequence[Share]) -> float:
    return max(
        rules.booked_percent(shares) / 100,
        rules.booked_memory_mib(shares) / max(1, target.memory_mib),
        float(rules.booked_clients(shares) >= client_limit(target)),
    )


def compute_load(target: Target, shares: Sequence[Share]) -> float:
    return rules.booked_percent(shares) / 100


def free_room(target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
    if free_mib <= 0 or rules.booked_clients(peers) >= client_limit(target):
        return None
    return f"{max(0, 100 - rules.booked_percent(peers))}% {format_mib(free_mib)}"


def capacity(gpu: Gpu, inventory: Inventory) -> Capacity | None:
    """Memory defaults to all of it, so that a claim which asks for no share gets the whole GPU."""
    if not gpu.bookable_mib or inventory.mps.problem or gpu.mps_problem:
        return None
    memory = gpu.bookable_mib * MIB
    return Capacity(
        {MEMORY: memory, COMPUTE: 100, CLIENTS: client_limit(Target(gpu))},
        {MEMORY: Range(memory, MIB, MIB), COMPUTE: Range(0, 0, 1), CLIENTS: Range(1, 1, 1)},
    )


def capacity_request(settings: Settings, count: int | None) -> dict[str, str]:
    percent, mib, clients = settings.compute_percent, settings.memory_mib_on(0), settings.clients
    if not (mib or percent) or count != 1 or (percent or 0) * clients > 100:
        return {}
    # Threads alone come with the same fraction of the memory, and consume only a token 1Mi.
    amounts = {MEMORY: f"{(mib or 1) * clients}Mi", CLIENTS: str(clients)}
    return amounts | ({COMPUTE: str(percent * clients)} if percent else {})


def settings_within(settings: Settings, consumed: rules.Consumed, gpu: Gpu) -> Settings | None:
    if consumed[MEMORY] >= gpu.bookable_mib * MIB:
        return None
    clients = int(consumed[CLIENTS])
    mib, percent = rules.limits_within(settings, consumed, clients)
    is_token = percent is not None and consumed[MEMORY] < 2 * MIB * clients
    return Settings(
        strategy=Strategy.MPS,
        multi_user=settings.multi_user,
        clients=clients,
        memory_mib=None if is_token else mib,
        compute_percent=percent,
    )
