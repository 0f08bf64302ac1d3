"""What a node offers kube-scheduler. It has one strategy, as mixing them is unsafe before 1.36.2."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from dra_driver.api import devices, names
from dra_driver.api.booking import Target, cgpu, mig, mps
from dra_driver.api.devices import Device
from dra_driver.api.inventory import Gpu, Inventory, Mode
from dra_driver.api.quantity import GIB, MIB
from dra_driver.api.share import MigPlacement

# Capacities that claims consume, and attributes that they select on.
MEMORY, COMPUTE, CLIENTS, TIME = "memory", "compute", "clients", "time"
STRATEGY, GPU_TYPE, ENFORCES_COMPUTE = "strategy", "gpuType", "enforcesCompute"
NO_TIME_SLICED_MEMORY = (
    "timeSlicingConfig.memory needs allocator: controller; use MPS with a memory limit"
)
_MEDIA_ENGINES = "media-engines"
GATES: dict[Mode, str] = {
    **dict.fromkeys(("MPS", "TimeSlicing", "CGPU"), "DRAConsumableCapacity"),
    "MIG": "DRAPartitionableDevices",
}
_BY_LABEL: dict[str, dict[str, Mode]] = {
    names.STRATEGY_LABEL: {"Exclusive": "Exclusive", **{mode: mode for mode in GATES}},
    names.ACK_SCHEDULE: {
        "cgpu": "CGPU",
        "core_mem": "CGPU",
        "share": "CGPU",
        "mps": "MPS",
        "mig": "MIG",
    },
    names.GKE_STRATEGY: {"time-sharing": "TimeSlicing", "mps": "MPS"},
}


@dataclass(frozen=True)
class Range:
    """How a capacity may be consumed. A claim that names no amount takes the default."""

    default: int
    least: int
    step: int


@dataclass(frozen=True)
class Offer:
    device: Device
    ranges: dict[str, Range] = field(default_factory=dict)
    shared: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    """What it takes from its GPU's counter set."""


def strategy_from(labels: Mapping[str, str]) -> Mode:
    chosen = (meanings.get(labels.get(label, "")) for label, meanings in _BY_LABEL.items())
    return next(filter(None, chosen), "MIG" if names.GKE_PARTITION in labels else "Exclusive")


def counter_set(gpu: Gpu) -> dict[str, int]:
    """The memory slices, and a count for each profile that has fewer instances than places."""
    profiles = gpu.mig.profiles if gpu.mig else ()
    scarce = {
        devices.profile_label(p.name): p.max_instances
        for p in profiles
        if p.max_instances < len(p.starts)
    }
    if sum(mig.takes_media_engines(p.name) for p in profiles) > 1:
        scarce[_MEDIA_ENGINES] = 1
    return {f"memory-slice-{index}": 1 for index in range(mig.slice_count(gpu))} | scarce


def _counters(gpu: Gpu, placement: MigPlacement | None) -> dict[str, int]:
    start, size = (placement.start, placement.size) if placement else (0, mig.slice_count(gpu))
    wanted = [devices.profile_label(placement.profile)] if placement else []
    if placement and mig.takes_media_engines(placement.profile):
        wanted.append(_MEDIA_ENGINES)
    scarce = [name for name in wanted if name in counter_set(gpu)]
    return dict.fromkeys(
        [*(f"memory-slice-{index}" for index in range(start, start + size)), *scarce], 1
    )


def memory_bytes(gpu: Gpu, under_cgpu: bool) -> int:
    """The memory that the shares of a GPU may consume together."""
    if not under_cgpu or gpu.cgpu is None:
        return gpu.bookable_mib * MIB
    # Each container's real cap is rounded up by less than 1 MiB.
    return (
        (gpu.bookable_mib - gpu.cgpu.max_instances)
        * cgpu.card_gib(gpu)
        // (gpu.memory_mib or 1)
        * GIB
    )


def _shared(device: Device, gpu: Gpu, inventory: Inventory, strategy: Mode) -> Offer | None:
    """Memory defaults to all of it, so that a claim which asks for no share gets the whole GPU."""
    memory = memory_bytes(gpu, strategy == "CGPU")
    if strategy == "TimeSlicing":
        return Offer(replace(device, capacity={TIME: 100}), shared=True)
    if strategy == "MPS" and gpu.bookable_mib and not (inventory.mps.problem or gpu.mps_problem):
        capacity = {MEMORY: memory, COMPUTE: 100, CLIENTS: mps.client_limit(Target(gpu))}
        ranges = {MEMORY: Range(memory, MIB, MIB), COMPUTE: Range(0, 0, 1), CLIENTS: Range(1, 1, 1)}
        return Offer(replace(device, capacity=capacity), ranges, shared=True)
    if (
        strategy == "CGPU"
        and gpu.cgpu
        and gpu.bookable_mib
        and inventory.cgpu
        and not inventory.cgpu.problem
    ):
        weight = -(-100 // gpu.cgpu.max_instances)
        attributes = device.attributes | {
            ENFORCES_COMPUTE: gpu.cgpu.policy in cgpu.WEIGHTED_POLICIES
        }
        ranges = {MEMORY: Range(memory, GIB, GIB), COMPUTE: Range(weight, weight, weight)}
        return Offer(
            Device(device.name, attributes, {MEMORY: memory, COMPUTE: 100}), ranges, shared=True
        )
    return None


def offers(inventory: Inventory, gpu: Gpu, gpu_type: str) -> Iterator[Offer]:
    strategy = inventory.strategy or "Exclusive"

    def device(placement: MigPlacement | None, offered_as: Mode) -> Device:
        plain = devices.device_for(inventory, gpu, placement, "scheduler")
        return replace(
            plain, attributes=plain.attributes | {STRATEGY: offered_as, GPU_TYPE: gpu_type}
        )

    partitioned = strategy == "MIG" and devices.can_run_mig(gpu)
    if devices.can_run_whole(gpu):
        whole = Offer(
            device(None, "Exclusive"), counters=_counters(gpu, None) if partitioned else {}
        )
        yield _shared(device(None, strategy), gpu, inventory, strategy) or whole
    # kube-scheduler takes the first that fits: the smallest, and from the end, which spares 4g.
    for placement in sorted(
        devices.placements(gpu), key=lambda p: (not p.uuid, p.size, p.profile, -p.start)
    ):
        if placement.uuid or partitioned:
            yield Offer(
                device(placement, "MIG"),
                counters={} if placement.uuid else _counters(gpu, placement),
            )
