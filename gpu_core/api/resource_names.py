"""Other GPU systems' extended resources, and what each means here. This is the only such table."""

import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from gpu_core import names
from gpu_core.api import node_labels
from gpu_core.api.parameters import MAX_DEVICES, check_profile
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s.model import InputError, printable, quoted
from gpu_core.k8s.objects import DeviceClass
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import GIB, MIB, parse_quantity

GPU = "nvidia.com/gpu"
HAMI_MEMORY = "nvidia.com/gpumem"
HAMI_MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
HAMI_CORES = "nvidia.com/gpucores"
SHARED_GPU = "nvidia.com/gpu.shared"
VOLCANO_COUNT = "volcano.sh/vgpu-number"
VOLCANO_MEMORY = "volcano.sh/vgpu-memory"
VOLCANO_MEMORY_PERCENT = "volcano.sh/vgpu-memory-percentage"
VOLCANO_CORES = "volcano.sh/vgpu-cores"
OLD_VOLCANO_COUNT = "volcano.sh/gpu-number"
OLD_VOLCANO_MEMORY = "volcano.sh/gpu-memory"
ACK_GPU = "aliyun.com/gpu"
ACK_MEMORY = "aliyun.com/gpu-mem"
ACK_CORES = "aliyun.com/gpu-core.percentage"
ACK_COUNT = "aliyun.com/gpu-count"
# From 1.36 every DeviceClass answers to this prefix and its name.
CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
GPU_BY_CLASS = CLASS_PREFIX + names.GPU_CLASS
MIG_BY_CLASS = CLASS_PREFIX + names.MIG_CLASS

Amounts = Mapping[str, int]


class Unit(enum.Enum):
    """What an extended resource's number counts."""

    MIB = "MiB"
    GIB = "GiB"
    PERCENT = "percent"
    GPUS = "GPUs"


UNITS = {
    GPU: Unit.GPUS,
    HAMI_MEMORY: Unit.MIB,
    HAMI_CORES: Unit.PERCENT,
    VOLCANO_MEMORY: Unit.MIB,
    VOLCANO_CORES: Unit.PERCENT,
    OLD_VOLCANO_MEMORY: Unit.MIB,
    ACK_MEMORY: Unit.GIB,
    ACK_CORES: Unit.PERCENT,
}
METERED_WITH_NO_RESOURCE = (GPU, HAMI_MEMORY, HAMI_CORES)
"""What a request that was made in an annotation counts against."""


def _check_percentages(amounts: Amounts, *percentages: str) -> None:
    for name in percentages:
        if amounts.get(name, 0) > 100:
            raise ValueError(f"{name} is a percentage of one GPU; write 1 to 100")


def _share(count: int, mib: int | None, percent: int | None, cores: int | None) -> Settings:
    """In HAMi and Volcano, no amount of memory means all of it, and all the cores mean no sharing."""
    return Settings(
        count=count,
        strategy=Strategy.MPS,
        compute_percent=cores,
        memory_mib=mib,
        memory_percent=None if mib else percent or 100,
        whole=cores == 100,
    )


def _device_plugin(amounts: Amounts) -> Settings:
    count = amounts.get(GPU, 1)
    if set(amounts) == {GPU}:
        return Settings(count=count, node_labels="GKE")
    _check_percentages(amounts, HAMI_MEMORY_PERCENT, HAMI_CORES)
    # In HAMi an amount wins over a percentage.
    mib, percent = amounts.get(HAMI_MEMORY), amounts.get(HAMI_MEMORY_PERCENT)
    return _share(count, mib, percent, amounts.get(HAMI_CORES))


def _volcano(amounts: Amounts) -> Settings:
    count = amounts.get(VOLCANO_COUNT, 1)
    if set(amounts) == {VOLCANO_COUNT}:
        return Settings(count=count)
    _check_percentages(amounts, VOLCANO_MEMORY_PERCENT, VOLCANO_CORES)
    # In Volcano a percentage wins over an amount.
    percent = amounts.get(VOLCANO_MEMORY_PERCENT)
    mib = None if percent else amounts.get(VOLCANO_MEMORY)
    return _share(count, mib, percent, amounts.get(VOLCANO_CORES))


def _old_volcano_share(amounts: Amounts) -> Settings:
    return _share(1, amounts[OLD_VOLCANO_MEMORY], None, None)


def _seat(count: int) -> Settings:
    if count > 1:
        raise ValueError("a second seat gives a container no more of a GPU; ask for 1")
    return Settings(count=1, strategy=Strategy.TIME_SLICING, max_clients=node_labels.DEFAULT_SEATS)


def _shared_gpu(amounts: Amounts) -> Settings:
    return replace(_seat(amounts[SHARED_GPU]), node_labels="GKE")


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
    profile = profile_in(name.removeprefix("nvidia.com/mig-").removesuffix(".shared"))
    settings = _seat(count) if name.endswith(".shared") else Settings(count=count)
    return replace(settings, mig_profile=profile)


def profile_in(text: str) -> str:
    """Names and labels cannot hold the + of 1g.5gb+me, so NVIDIA's programs write a dot."""
    return check_profile(text.replace("gb.", "gb+", 1))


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


def _devices(amounts: Amounts) -> Settings:
    (count,) = amounts.values()
    return Settings(count=count)


def _of_other_class(amounts: Amounts) -> Settings:
    if len(amounts) > 1:
        raise ValueError("ask for the devices of one class")
    return replace(_devices(amounts), applies_to="none")


@dataclass(frozen=True)
class _System:
    pattern: str
    meaning: Callable[[Amounts], Settings]
    metered: tuple[str, ...] = ()
    """A ResourceQuota on one of these counts what a pod is granted, whatever it wrote."""
    counts_in: str | None = None
    """The resource that counts its GPUs, and stands for 1 if it is left out."""


_SYSTEMS = (
    _System(
        r"nvidia\.com/gpu(mem|mem-percentage|cores)?",
        _device_plugin,
        (HAMI_MEMORY, HAMI_CORES),
        GPU,
    ),
    _System(re.escape(SHARED_GPU), _shared_gpu),
    _System(r"nvidia\.com/gpu-[1-9][0-9]{0,3}gb", _nos_slice),
    _System(r"nvidia\.com/mig-.+", _mig),
    _System(
        r"volcano\.sh/vgpu-(number|memory|memory-percentage|cores)",
        _volcano,
        (VOLCANO_MEMORY, VOLCANO_CORES),
        VOLCANO_COUNT,
    ),
    _System(re.escape(OLD_VOLCANO_MEMORY), _old_volcano_share),
    _System(re.escape(OLD_VOLCANO_COUNT), _devices),
    _System(r"aliyun\.com/gpu-(mem|core\.percentage|count)", _ack, (ACK_MEMORY,)),
    _System(re.escape(ACK_GPU), _devices),
    _System(re.escape(GPU_BY_CLASS), _devices),
    _System(re.escape(MIG_BY_CLASS), _devices),
)
_OTHER_CLASS = _System(f"{re.escape(CLASS_PREFIX)}.+", _of_other_class)


def _system_of(name: str) -> _System | None:
    systems = (*_SYSTEMS, _OTHER_CLASS)
    return next((system for system in systems if re.fullmatch(system.pattern, name)), None)


def is_gpu_resource(name: str, classes: Mapping[str, DeviceClass] | None = None) -> bool:
    """Of the resources that name a DeviceClass, it knows the chart's two, and ours among `classes`."""
    if (system := _system_of(name)) is _OTHER_CLASS:
        found = (classes or {}).get(name.removeprefix(CLASS_PREFIX))
        return found is not None and found.names_driver(names.DRIVER)
    return system is not None


def may_be_gpu_resource(name: str) -> bool:
    return _system_of(name) is not None


def asked_by(pod: Pod, classes: Mapping[str, DeviceClass] | None = None) -> list[str]:
    """The GPU resources that are still in the pod."""
    requests = (r for c in pod.spec.all_containers() for r in c.resources.requests.items())
    return [name for name, amount in requests if amount != "0" and is_gpu_resource(name, classes)]


def metered(amounts: Amounts) -> tuple[str, ...]:
    if not amounts:
        return METERED_WITH_NO_RESOURCE
    return tuple(name for s in filter(None, map(_system_of, amounts)) for name in s.metered)


def counted(amounts: Amounts) -> dict[str, int]:
    """What a ResourceQuota counts as it was written."""
    implied = {s.counts_in: 1 for s in map(_system_of, amounts) if s and s.counts_in}
    return implied | {name: n for name, n in amounts.items() if name not in metered(amounts)}


def backed_by_classes(resources: Iterable[str], classes: Iterable[DeviceClass]) -> frozenset[str]:
    """Those of `resources` that Kubernetes itself can serve from a DeviceClass, of any driver."""
    extended = {name for name in resources if "/" in name}
    mapped = {c.spec.extended_resource_name for c in classes} if extended else set()
    return frozenset(name for name in extended if name in mapped or name.startswith(CLASS_PREFIX))


def _amount(name: str, value: object) -> int:
    try:
        amount = parse_quantity(str(value))
    except ValueError:
        amount = None
    unit = UNITS.get(name)
    if amount is not None and amount >= MIB and unit in (Unit.MIB, Unit.GIB):
        meant = max(1, amount // (MIB if unit is Unit.MIB else GIB))
        raise ValueError(f"it is a number of {unit.value}, with no unit; did you mean {meant}?")
    if amount is None or amount.denominator != 1 or not 0 <= amount < 2**31:
        raise ValueError(f"{quoted(value)} is not a whole number")
    return int(amount)


def read_amounts(resources: Mapping[str, object], where: str) -> dict[str, int]:
    """Leaves out the zeros, which mean "not asked for" in all of these systems."""
    amounts = {}
    for name, value in sorted(resources.items()):
        try:
            amounts[name] = _amount(name, value)
        except ValueError as error:
            raise InputError(f"{where}: {printable(name)}: {error}") from error
    return {name: amount for name, amount in amounts.items() if amount}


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
