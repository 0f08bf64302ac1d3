"""cGPU: memory and compute quotas that Alibaba's kernel module applies to each container."""

import dataclasses
from collections.abc import Sequence

from dra_driver.api.booking import rules
from dra_driver.api.booking.rules import Refusal, Target
from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.api.settings import Settings
from dra_driver.api.share import Share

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
        return Refusal("StrategyUnavailable", "no cGPU module")
    if inventory.cgpu.problem:
        return Refusal("StrategyUnavailable", f"cGPU is withdrawn ({inventory.cgpu.problem})")
    if target.placement:
        return Refusal("StrategyUnavailable", "cGPU cannot share a MIG instance")
    if percent is not None and module.policy not in WEIGHTED_POLICIES:
        text = f"cGPU policy {module.policy} cannot enforce computePercentage (2 and 3 can)"
        return Refusal("StrategyUnavailable", text)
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
            refusal, reason="TooLarge", text=f"{refusal.text} even when idle"
        )
    return share


def _weight(shares: Sequence[Share]) -> int:
    return sum((share.cgpu_weight or 1) * share.clients for share in shares)


def free_percent(gpu: Gpu, shares: Sequence[Share]) -> int:
    limit = gpu.cgpu.max_instances if gpu.cgpu else 1
    return max(0, limit - _weight(shares)) * 100 // limit


def conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    if target.gpu.cgpu is None:
        return Refusal("StrategyUnavailable", "no cGPU module")
    limit = target.gpu.cgpu.max_instances
    free_clients = limit - rules.booked_clients(peers)
    if refusal := rules.shortage("cGPU instances", "clients", new.clients, free_clients):
        return refusal
    if new.whole:
        return None
    free_mib = target.memory_mib - rules.booked_memory_mib(peers)
    if refusal := rules.shortage("memory", "Mi", rules.booked_memory_mib([new]), free_mib):
        return refusal
    needed, free = _weight([new]), limit - _weight(peers)
    if needed > free:
        return Refusal(
            "NoRoom",
            "not enough compute",
            "%",
            needed * 100 // limit,
            free_percent(target.gpu, peers),
        )
    return None


def load(target: Target, shares: Sequence[Share]) -> float:
    limit = target.gpu.cgpu.max_instances if target.gpu.cgpu else 1
    return max(_weight(shares) / limit, rules.booked_memory_mib(shares) / max(1, target.memory_mib))
