"""cGPU: memory and compute quotas that Alibaba's kernel module applies to each container."""

import dataclasses
from collections.abc import Sequence

from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share, Strategy
from gpu_core.booking import rules
from gpu_core.booking.rules import COMPUTE, MEMORY, Capacity, Range, Refusal, Target
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import GIB

CAPACITIES = frozenset({MEMORY, COMPUTE})
ENFORCEMENT = "kernel"
WEIGHTED_POLICIES = (2, 3)
VARIABLE_PREFIXES = ("ALIYUN_COM_GPU_", "CGPU_DISABLE", "NVIDIA_VISIBLE_DEVICES")


def card_gib(gpu: Gpu) -> int:
    return (gpu.memory_mib or 0) // 1024


def cap_mib(gpu: Gpu, gib: int) -> int:
    """The module's real cap: it scales the card's memory by the ratio of two whole-GiB figures."""
    return -(-(gpu.memory_mib or 0) * gib // card_gib(gpu))


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    gpu, module, percent = target.gpu, target.gpu.cgpu, settings.compute_percent
    if inventory.cgpu is None or module is None or not card_gib(gpu):
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "no cGPU module")
    if inventory.cgpu.problem:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, f"cGPU is withdrawn ({inventory.cgpu.problem})")
    if target.placement:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "cGPU cannot share a MIG instance")
    if percent is not None and module.policy not in WEIGHTED_POLICIES:
        text = f"cGPU policy {module.policy} cannot enforce computePercentage (2 and 3 can)"
        return Refusal(Reason.STRATEGY_UNAVAILABLE, text)
    if percent is None and settings.memory_mib is None:
        return dataclasses.replace(
            base, cgpu_memory_gib=card_gib(gpu), cgpu_weight=module.max_instances
        )
    # The vendor's hook applies no quota at all unless it is given an amount of memory.
    same_fraction = max(1, card_gib(gpu) * (percent or 0) // 100)
    gib = settings.memory_mib // 1024 if settings.memory_mib else same_fraction
    share = dataclasses.replace(
        base,
        whole=False,
        memory_mib=cap_mib(gpu, gib),
        compute_percent=percent,
        cgpu_memory_gib=gib,
        cgpu_weight=-(-percent * module.max_instances // 100) if percent else 1,
    )
    if refusal := conflict(target, (), share):
        return dataclasses.replace(
            refusal, reason=Reason.TOO_LARGE, text=f"{refusal.text} even when idle"
        )
    return share


def _weight(shares: Sequence[Share]) -> int:
    return sum((share.cgpu_weight or 1) * share.clients for share in shares)


def free_percent(gpu: Gpu, shares: Sequence[Share]) -> int:
    limit = gpu.cgpu.max_instances if gpu.cgpu else 1
    return max(0, limit - _weight(shares)) * 100 // limit


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    if target.gpu.cgpu is None:
        return Refusal(Reason.STRATEGY_UNAVAILABLE, "no cGPU module")
    limit = target.gpu.cgpu.max_instances
    free_clients = limit - rules.booked_clients(peers)
    if refusal := rules.shortage("cGPU instances", "clients", new.clients, free_clients):
        return refusal
    if new.whole:
        return None
    if refusal := rules.memory_shortage(target, peers, new):
        return refusal
    needed, free = _weight([new]), limit - _weight(peers)
    if needed > free:
        return Refusal(
            Reason.NO_ROOM,
            "not enough compute",
            "%",
            needed * 100 // limit,
            free_percent(target.gpu, peers),
        )
    return None


def load(target: Target, shares: Sequence[Share]) -> float:
    limit = target.gpu.cgpu.max_instances if target.gpu.cgpu else 1
    return max(_weight(shares) / limit, rules.booked_memory_mib(shares) / max(1, target.memory_mib))


def compute_load(target: Target, shares: Sequence[Share]) -> float:
    return rules.booked_percent(shares) / 100


def free_room(target: Target, peers: Sequence[Share], free_mib: int) -> str | None:
    gpu = target.gpu
    gib = sum(cap_mib(gpu, amount) <= free_mib for amount in range(1, card_gib(gpu) + 1))
    percent = free_percent(gpu, peers)
    return f"{percent}% {gib}Gi" if gib and percent else None


def _offered_bytes(gpu: Gpu) -> int:
    """Each container's real cap is rounded up by less than 1 MiB, which is held back here."""
    instances = gpu.cgpu.max_instances if gpu.cgpu else 0
    return (gpu.bookable_mib - instances) * card_gib(gpu) // (gpu.memory_mib or 1) * GIB


def capacity(gpu: Gpu, inventory: Inventory) -> Capacity | None:
    if not (gpu.cgpu and gpu.bookable_mib and inventory.cgpu) or inventory.cgpu.problem:
        return None
    memory, step = _offered_bytes(gpu), -(-100 // gpu.cgpu.max_instances)
    return Capacity(
        {MEMORY: memory, COMPUTE: 100},
        {MEMORY: Range(memory, GIB, GIB), COMPUTE: Range(step, step, step)},
        {rules.ENFORCES_COMPUTE: gpu.cgpu.policy in WEIGHTED_POLICIES},
    )


def capacity_request(settings: Settings, count: int | None) -> dict[str, str]:
    percent, mib = settings.compute_percent, settings.memory_mib
    if percent and not mib:
        raise InputError("with allocator: scheduler, cgpuConfig needs memory too")
    amounts = {MEMORY: f"{mib}Mi"} if mib else {}
    return amounts | ({COMPUTE: str(percent)} if percent else {})


def settings_within(settings: Settings, consumed: rules.Consumed, gpu: Gpu) -> Settings | None:
    if consumed[MEMORY] >= _offered_bytes(gpu):
        return None
    mib, percent = rules.limits_within(settings, consumed, clients=1)
    # Under the other policies, compute is consumed only to count the instances.
    weighted = gpu.cgpu is not None and gpu.cgpu.policy in WEIGHTED_POLICIES
    return Settings(
        strategy=Strategy.CGPU, memory_mib=mib, compute_percent=percent if weighted else None
    )
