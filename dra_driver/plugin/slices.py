"""ResourceSlices, as a projection of the inventory."""

import hashlib
from collections.abc import Collection
from typing import Any

from dra_driver.api import devices, names
from dra_driver.api.devices import Attribute, Device, Version
from dra_driver.api.inventory import Inventory

Json = dict[str, Any]

_DEVICES_PER_SLICE = 128
_BINARY_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti")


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


def device_json(device: Device) -> Json:
    attributes = {name: _attribute(value) for name, value in device.attributes.items()}
    capacity = {name: {"value": _quantity(amount)} for name, amount in device.capacity.items()}
    return {
        "name": device.name,
        "attributes": attributes,
        **({"capacity": capacity} if capacity else {}),
    }


def slice_name(node_name: str, position: int) -> str:
    digest = hashlib.sha256(node_name.encode()).hexdigest()[:6]
    return f"{node_name[:200].rstrip('.-')}-{names.DRIVER}-{digest}-{position}"


def slice_specs(
    node_name: str,
    inventory: Inventory,
    cordoned: Collection[str],
    generation: int,
    allocator: str = "controller",
) -> dict[str, Json]:
    offered = [
        device_json(devices.device_for(inventory, gpu, placement, allocator))
        for gpu in inventory.gpus
        if gpu.problem is None and gpu.uuid not in cordoned
        for placement in (None, *devices.placements(gpu))
    ]
    starts = range(0, max(1, len(offered)), _DEVICES_PER_SLICE)
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": len(starts)}
    common = {"driver": names.DRIVER, "nodeName": node_name, "pool": pool}
    return {
        slice_name(node_name, position): common
        | ({"devices": offered[start : start + _DEVICES_PER_SLICE]} if offered else {})
        for position, start in enumerate(starts)
    }
