"""ResourceSlices, as a projection of the inventory."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.devices import Attribute, Version
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import Share
from gpu_core.booking import unowned
from gpu_core.scheduler_mode import offer, scopes
from gpu_core.scheduler_mode.offer import Offer

Json = dict[str, Any]

_DEVICES_PER_SLICE = 128
_COUNTER_SETS_PER_SLICE = 8
_COUNTING_DEVICES_PER_SLICE = 64
_BINARY_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti")


@dataclass(frozen=True)
class ForScheduler:
    node_labels: Mapping[str, str] = field(default_factory=dict)
    separate_counters: bool = False
    """From 1.35 a slice holds devices or counters. Before, devices need theirs in the same slice."""
    shares: Mapping[str, Sequence[Share]] = field(default_factory=dict)
    """What is prepared on each device, by its name."""


def _attribute(value: Attribute) -> Json:
    if isinstance(value, Version):
        return {"version": value.text}
    return {{bool: "bool", int: "int", str: "string"}[type(value)]: value}


def _quantity(amount: int) -> str:
    """As the server would print it, so that comparing with what is stored finds no change."""
    power = 0
    while amount and amount % 1024 == 0 and power < len(_BINARY_SUFFIXES) - 1:
        amount, power = amount // 1024, power + 1
    return f"{amount}{_BINARY_SUFFIXES[power]}"


def _counters(amounts: dict[str, int]) -> Json:
    return {name: {"value": str(amount)} for name, amount in amounts.items()}


def _device(gpu: Gpu, offered: Offer, shares: Sequence[Share] = ()) -> Json:
    device = offered.device
    attributes = device.attributes | scopes.attributes(shares if offered.shared else ())
    capacity: Json = {
        name: {"value": _quantity(amount)} for name, amount in device.capacity.items()
    }
    for name, allowed in offered.ranges.items():
        valid = {"min": _quantity(allowed.least), "step": _quantity(allowed.step)}
        capacity[name]["requestPolicy"] = {
            "default": _quantity(allowed.default),
            "validRange": valid,
        }
    parts = {
        "name": device.name,
        "attributes": {name: _attribute(value) for name, value in attributes.items()},
        "capacity": capacity,
        "allowMultipleAllocations": offered.shared,
        "consumesCounters": offered.counters
        and [{"counterSet": gpu.name, "counters": _counters(offered.counters)}],
    }
    return {name: part for name, part in parts.items() if part}


def _in_slices(key: str, items: Sequence[Json], size: int) -> list[Json]:
    return [{key: list(items[start : start + size])} for start in range(0, len(items), size)]


def _for_scheduler(inventory: Inventory, gpus: Sequence[Gpu], how: ForScheduler) -> list[Json]:
    plain: list[Json] = []
    partitioned: list[Json] = []
    for gpu in gpus:
        listed = [
            _device(gpu, offered, how.shares.get(offered.device.name, ()))
            for offered in offer.offers(inventory, gpu, how.node_labels)
        ]
        if any("consumesCounters" in device for device in listed):
            counter_set = {"name": gpu.name, "counters": _counters(offer.counter_set(gpu))}
            partitioned.append({"sharedCounters": [counter_set], "devices": listed})
        else:
            plain += listed
    if how.separate_counters:
        counter_sets, counting = (
            [x for part in partitioned for x in part[key]] for key in ("sharedCounters", "devices")
        )
        partitioned = _in_slices("sharedCounters", counter_sets, _COUNTER_SETS_PER_SLICE)
        partitioned += _in_slices("devices", counting, _COUNTING_DEVICES_PER_SLICE)
    return _in_slices("devices", plain, _DEVICES_PER_SLICE) + partitioned


def slice_name(node_name: str, position: int) -> str:
    digest = hashlib.sha256(node_name.encode()).hexdigest()[:6]
    return f"{node_name[:200].rstrip('.-')}-{names.DRIVER}-{digest}-{position}"


def slice_specs(
    node_name: str,
    inventory: Inventory,
    cordoned: Collection[str],
    generation: int,
    how: ForScheduler | None = None,
) -> dict[str, Json]:
    gpus = [
        gpu
        for gpu in inventory.gpus
        if not (inventory.problem or gpu.problem or gpu.uuid in cordoned)
    ]
    if how:
        # kube-scheduler cannot be told that a part of a device is taken.
        gpus = [g for g in gpus if not (unowned.is_substantial(g) and devices.can_run_whole(g))]
        contents = _for_scheduler(inventory, gpus, how)
    else:
        listed = [
            _device(gpu, Offer(devices.device_for(inventory, gpu, placement, "controller")))
            for gpu in gpus
            for placement in (None, *devices.placements(gpu))
        ]
        contents = _in_slices("devices", listed, _DEVICES_PER_SLICE)
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": len(contents) or 1}
    common = {"driver": names.DRIVER, "nodeName": node_name, "pool": pool}
    return {
        slice_name(node_name, position): common | part
        for position, part in enumerate(contents or [{}])
    }
