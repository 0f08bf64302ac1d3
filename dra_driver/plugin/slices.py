"""ResourceSlices, as a projection of the inventory."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from gpu_core import names
from gpu_core.api import devices
from gpu_core.api.devices import Attribute, Device, Version
from gpu_core.api.inventory import Gpu, Inventory

Json = dict[str, Any]
Layout = Callable[[Inventory, Sequence[Gpu]], list[Json]]
"""What each slice holds, given the GPUs that take new claims."""

_DEVICES_PER_SLICE = 128
_BINARY_SUFFIXES = ("", "Ki", "Mi", "Gi", "Ti")


def _attribute(value: Attribute) -> Json:
    if isinstance(value, Version):
        return {"version": value.text}
    return {{bool: "bool", int: "int", str: "string"}[type(value)]: value}


def quantity(amount: int) -> str:
    """As the server would print it, so that comparing with what is stored finds no change."""
    power = 0
    while amount and amount % 1024 == 0 and power < len(_BINARY_SUFFIXES) - 1:
        amount, power = amount // 1024, power + 1
    return f"{amount}{_BINARY_SUFFIXES[power]}"


def entry(device: Device) -> Json:
    parts = {
        "name": device.name,
        "attributes": {name: _attribute(value) for name, value in device.attributes.items()},
        "capacity": {name: {"value": quantity(amount)} for name, amount in device.capacity.items()},
    }
    return {name: part for name, part in parts.items() if part}


def in_slices(key: str, items: Sequence[Json], size: int = _DEVICES_PER_SLICE) -> list[Json]:
    return [{key: list(items[start : start + size])} for start in range(0, len(items), size)]


def every_device(inventory: Inventory, gpus: Sequence[Gpu]) -> list[Json]:
    """The layout for our controller: each GPU and each place for a MIG instance, with no limits."""
    listed = [
        entry(devices.device_for(inventory, gpu, placement, "controller"))
        for gpu in gpus
        for placement in (None, *devices.placements(gpu))
    ]
    return in_slices("devices", listed)


def slice_specs(
    node_name: str,
    inventory: Inventory,
    cordoned: Collection[str],
    generation: int,
    layout: Layout,
) -> dict[str, Json]:
    gpus = [
        gpu
        for gpu in inventory.gpus
        if not (inventory.problem or gpu.problem or gpu.uuid in cordoned)
    ]
    contents = layout(inventory, gpus)
    pool = {"name": node_name, "generation": generation, "resourceSliceCount": len(contents) or 1}
    common = {"driver": names.DRIVER, "nodeName": node_name, "pool": pool}
    return {
        devices.slice_name(node_name, position): common | part
        for position, part in enumerate(contents or [{}])
    }
