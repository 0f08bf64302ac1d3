"""Where a GPU sits: its PCIe root, NUMA node and NVLink group."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_core.runtime.files import read_or_none


class PciPosition(NamedTuple):
    """Where a GPU is attached, as far as sysfs tells."""

    root: str | None = None
    numa_node: int | None = None


def pci_position(sys_root: Path, bus_id: str | None) -> PciPosition:
    if bus_id is None:
        return PciPosition()
    device = sys_root / "bus/pci/devices" / bus_id
    root = re.search(r"pci[0-9a-f]{4}:[0-9a-f]{2}", str(device.resolve()))
    numa = read_or_none(device / "numa_node") or ""
    return PciPosition(root[0] if root else None, int(numa) if numa.isdigit() else None)


def nvlink_groups(peers: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """From each linked GPU's bus id to the lowest one that it reaches, directly or by switches."""
    groups: list[set[str]] = []
    for gpu, ends in peers.items():
        if ends:
            joined = {gpu, *ends}
            touching = [group for group in groups if group & joined]
            groups = [group for group in groups if group not in touching] + [
                joined.union(*touching)
            ]
    return {gpu: min(group & peers.keys()) for group in groups for gpu in group & peers.keys()}
