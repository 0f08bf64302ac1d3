"""What a node offers kube-scheduler. It has one strategy, as mixing them is unsafe before 1.36.2."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpu_core import booking
from gpu_core.api import devices, node_labels
from gpu_core.api.devices import Device
from gpu_core.api.inventory import Gpu, Inventory, Mode
from gpu_core.api.share import MigPlacement, Strategy
from gpu_core.booking import mig
from gpu_core.booking.rules import Range

# Attributes that claims select on.
STRATEGY, GPU_TYPE = "strategy", "gpuType"
_MEDIA_ENGINES = "media-engines"
SHARING = tuple(strategy for strategy, rules in booking.RULES.items() if rules.CAPACITIES)
GATES: dict[Mode, str] = {
    **{strategy.value: "DRAConsumableCapacity" for strategy in SHARING},
    "MIG": "DRAPartitionableDevices",
}


@dataclass(frozen=True)
class Offer:
    """One device as kube-scheduler may allocate it."""

    device: Device
    ranges: dict[str, Range] = field(default_factory=dict)
    shared: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    """What it takes from its GPU's counter set."""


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


def _shared(device: Device, gpu: Gpu, inventory: Inventory, mode: Mode) -> Offer | None:
    capacity = None if mode == "MIG" else booking.RULES[Strategy(mode)].capacity(gpu, inventory)
    if capacity is None:
        return None
    shared = Device(device.name, device.attributes | capacity.attributes, capacity.amounts)
    return Offer(shared, capacity.ranges, shared=True)


def offers(inventory: Inventory, gpu: Gpu, labels: Mapping[str, str]) -> Iterator[Offer]:
    strategy, gpu_type = inventory.strategy or "Exclusive", node_labels.gpu_type(gpu, labels)

    def device(placement: MigPlacement | None, offered_as: Mode) -> Device:
        plain = devices.device_for(inventory, gpu, placement, "scheduler")
        return plain._replace(
            attributes=plain.attributes | {STRATEGY: offered_as, GPU_TYPE: gpu_type}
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
