"""Other GPU systems' extended resources, and what each means here. This is the only such table."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from dra_driver.api import names
from dra_driver.api.model import InputError, printable, quoted
from dra_driver.api.objects import DeviceClass
from dra_driver.api.parameters import MAX_DEVICES, check_profile
from dra_driver.api.quantity import parse_quantity
from dra_driver.api.settings import Settings
from dra_driver.api.share import Strategy

GPU = "nvidia.com/gpu"
HAMI_MEMORY = "nvidia.com/gpumem"
HAMI_MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
HAMI_CORES = "nvidia.com/gpucores"
ACK_MEMORY = "aliyun.com/gpu-mem"
ACK_CORES = "aliyun.com/gpu-core.percentage"
ACK_COUNT = "aliyun.com/gpu-count"
# From 1.36 every DeviceClass answers to this prefix and its name.
CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
GPU_BY_CLASS = CLASS_PREFIX + names.GPU_CLASS
MIG_BY_CLASS = CLASS_PREFIX + names.MIG_CLASS

Amounts = Mapping[str, int]


def _device_plugin(amounts: Amounts) -> Settings:
    count = amounts.get(GPU, 1)
    if set(amounts) == {GPU}:
        return Settings(count=count, node_labels="GKE")
    for name in (HAMI_MEMORY_PERCENT, HAMI_CORES):
        if amounts.get(name, 0) > 100:
            raise ValueError(f"{name} is a percentage of one GPU; write 1 to 100")
    # HAMi's rule: an absolute amount wins over a percentage, and no amount means all memory.
    return Settings(
        count=count,
        strategy=Strategy.MPS,
        compute_percent=amounts.get(HAMI_CORES),
        memory_mib=amounts.get(HAMI_MEMORY),
        memory_percent=None if HAMI_MEMORY in amounts else amounts.get(HAMI_MEMORY_PERCENT, 100),
    )


def _nos_slice(amounts: Amounts) -> Settings:
    if len(amounts) > 1:
        raise ValueError("a process can use only one MPS slice; ask for one size")
    ((name, count),) = amounts.items()
    gib = int(name.removeprefix("nvidia.com/gpu-").removesuffix("gb"))
    return Settings(count=1, strategy=Strategy.MPS, memory_mib=gib * count * 1024)


def _mig(amounts: Amounts) -> Settings:
    if len(amounts) > 1:
        raise ValueError("a process can use only one MIG instance; ask for one profile")
    ((name, count),) = amounts.items()
    # Resource names cannot hold the + of 1g.5gb+me, so NVIDIA's plugin writes a dot.
    profile = name.removeprefix("nvidia.com/mig-").replace("gb.", "gb+", 1)
    return Settings(count=count, mig_profile=check_profile(profile))


def _ack(amounts: Amounts) -> Settings:
    count, gib, percent = amounts.get(ACK_COUNT, 1), amounts.get(ACK_MEMORY), amounts.get(ACK_CORES)
    if gib is not None and gib % count:
        raise ValueError(f"{ACK_MEMORY} ({gib}) must divide evenly by {ACK_COUNT} ({count})")
    if percent is not None and (percent > 100 or count > 1):
        raise ValueError(f"{ACK_CORES} is a percentage of a single GPU; write 5 to 100")
    if gib is None and percent is None:
        return Settings(count=count)
    return Settings(
        count=count,
        strategy=Strategy.CGPU,
        memory_mib=None if gib is None else gib // count * 1024,
        compute_percent=percent,
        node_labels="ACK",
    )


def _by_class(amounts: Amounts) -> Settings:
    (count,) = amounts.values()
    return Settings(count=count)


@dataclass(frozen=True)
class _System:
    pattern: str
    meaning: Callable[[Amounts], Settings]


_SYSTEMS = (
    _System(r"nvidia\.com/gpu(mem|mem-percentage|cores)?", _device_plugin),
    _System(r"nvidia\.com/gpu-[1-9][0-9]{0,3}gb", _nos_slice),
    _System(r"nvidia\.com/mig-.+", _mig),
    _System(r"aliyun\.com/gpu-(mem|core\.percentage|count)", _ack),
    _System(re.escape(GPU_BY_CLASS), _by_class),
    _System(re.escape(MIG_BY_CLASS), _by_class),
)


NAME_PATTERN = f"^({'|'.join(system.pattern for system in _SYSTEMS)})$"
"""For the chart, which sends the webhook only pods that have such a resource."""


def _system_of(name: str) -> _System | None:
    return next((system for system in _SYSTEMS if re.fullmatch(system.pattern, name)), None)


def is_gpu_resource(name: str) -> bool:
    return _system_of(name) is not None


def backed_by_classes(resources: Iterable[str], classes: Iterable[DeviceClass]) -> frozenset[str]:
    """Those of `resources` that Kubernetes itself can serve from a DeviceClass, of any driver."""
    extended = {name for name in resources if "/" in name}
    mapped = {c.spec.extended_resource_name for c in classes} if extended else set()
    return frozenset(name for name in extended if name in mapped or name.startswith(CLASS_PREFIX))


def read_amounts(resources: Mapping[str, object], where: str) -> dict[str, int]:
    """The GPU resources among `resources`. Zero means "not asked for" in all of these systems."""
    amounts = {}
    for name, value in sorted(resources.items()):
        if is_gpu_resource(name):
            try:
                amount = parse_quantity(str(value))
            except ValueError:
                amount = None
            if amount is None or amount.denominator != 1 or not 0 <= amount < 2**31:
                raise InputError(
                    f"{where}: {printable(name)}: {quoted(value)} is not a whole number"
                )
            if amount:
                amounts[name] = int(amount)
    return amounts


def settings_for(amounts: Amounts, where: str) -> Settings:
    listed = printable(", ".join(amounts))
    systems = {_system_of(name) for name in amounts}
    if len(systems) != 1 or (system := systems.pop()) is None:
        raise InputError(
            f"{where}: resources [{listed}] must be the GPU names of exactly one system"
        )
    try:
        settings = system.meaning(amounts)
    except ValueError as error:
        raise InputError(f"{where}: {listed}: {error}") from error
    if (settings.count or 1) > MAX_DEVICES:
        raise InputError(f"{where}: {listed}: a claim holds at most {MAX_DEVICES} devices")
    return settings


def hint(name: str, namespace: str) -> str:
    return (
        f"it asks for {name}, which this driver serves only as a claim; run `kubectl label namespace "
        f"{namespace} {names.TRANSLATE_LABEL}=true` and create the pod again"
    )
