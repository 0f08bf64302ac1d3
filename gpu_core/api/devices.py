"""The inventory seen as DRA devices. ResourceSlices and CEL selectors both use this one view."""

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpu_core import names
from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.api.share import MigPlacement
from gpu_core.k8s.quantity import MIB
from gpu_core.k8s.version import strict_semver

STANDARD = "resource.kubernetes.io"
_PCI_BUS_ID, _PCIE_ROOT = f"{STANDARD}/pciBusID", f"{STANDARD}/pcieRoot"
NUMA_NODE = f"{STANDARD}/numaNode"
HARD_LIMITS = "hardLimits"
ENGINES = ("copyEngines", "decoders", "encoders", "jpegEngines", "ofaEngines")
IDENTITY_ATTRIBUTES = frozenset(
    {
        "uuid",
        "parentUUID",
        "index",
        "parentIndex",
        "nvlinkGroup",
        "pciBusID",
        "pcieRoot",
        "numaNode",
    }
)
"""The names in `identity_of`, without their domains."""

# The first match names the type, as GKE's accelerator label would.
_TYPES = (
    (r"a100.*80gb", "nvidia-a100-80gb"),
    (r"\ba100\b", "nvidia-tesla-a100"),
    (r"\bh100\b.*80gb|\bh100 pcie", "nvidia-h100-80gb"),
    (r"\bh200\b", "nvidia-h200-141gb"),
    (r"\b(t4|p4|p100|v100)\b", r"nvidia-tesla-\1"),
    (r"rtx pro 6000", "nvidia-rtx-pro-6000"),
)


@dataclass(frozen=True, slots=True)
class Version:
    """An attribute that is compared as a semantic version, and not as text."""

    text: str


Attribute = str | int | bool | Version


class Device(NamedTuple):
    """A GPU or a place for a MIG instance, as selectors see it."""

    name: str
    attributes: dict[str, Attribute]
    """Names without a domain are in the driver's."""
    capacity: dict[str, int]

    def attribute(self, qualified_name: str) -> Attribute | None:
        return self.attributes.get(qualified_name.removeprefix(f"{names.DRIVER}/"))


@functools.lru_cache(maxsize=256)
def model_type(product_name: str) -> str:
    """The `gpuType` of a GPU whose node has no accelerator label."""
    text = product_name.lower()
    for pattern, template in _TYPES:
        if found := re.search(pattern, text):
            return found.expand(template)
    return "-".join(["nvidia", *re.findall(r"[a-z0-9]+", text.removeprefix("nvidia"))])[:63]


def can_run_whole(gpu: Gpu) -> bool:
    """A GPU in MIG mode runs no CUDA outside an instance."""
    mig = gpu.mig
    return mig is None or not mig.enabled or (mig.switchable and not mig.instances)


def can_run_mig(gpu: Gpu) -> bool:
    return gpu.mig is not None and (gpu.mig.enabled or gpu.mig.switchable)


def placements(gpu: Gpu) -> Iterator[MigPlacement]:
    """The administrator's instances, then every instance that could be made beside them."""
    if gpu.mig is None or not can_run_mig(gpu):
        return
    existing = gpu.mig.instances
    yield from (found for found in existing if found.uuid and gpu.mig.profile(found.profile))
    for profile in gpu.mig.profiles:
        for start in profile.starts:
            placement = MigPlacement(profile.name, start, profile.size)
            if not any(placement.overlaps(found) for found in existing):
                yield placement


def profile_label(profile: str) -> str:
    """The profile's name as a DNS label."""
    return profile.replace(".", "").replace("-", "-no").replace("+", "-")


def device_name(gpu: Gpu, placement: MigPlacement | None) -> str:
    if placement is None:
        return gpu.name
    return f"{gpu.name}-mig-{profile_label(placement.profile)}-{placement.start}"


def gpu_name_of(device: str) -> str:
    return device.partition("-mig-")[0]


def identity_of(gpu: Gpu, placement: MigPlacement | None) -> dict[str, Attribute]:
    """The device's attributes that its like on another GPU of the same model does not share."""
    attributes = {
        "parentUUID" if placement else "uuid": gpu.uuid,
        "parentIndex" if placement else "index": gpu.index,
        "nvlinkGroup": gpu.nvlink_group,
        _PCI_BUS_ID: gpu.pci_bus_id,
        _PCIE_ROOT: gpu.pcie_root,
        NUMA_NODE: gpu.numa_node,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def device_for(
    inventory: Inventory, gpu: Gpu, placement: MigPlacement | None, allocator: str
) -> Device:
    versions = {
        "cudaComputeCapability": gpu.compute_capability,
        "driverVersion": inventory.driver_version,
        "cudaDriverVersion": inventory.cuda_driver_version,
    }
    attributes: dict[str, Attribute | None] = {
        "allocator": allocator,
        "productName": gpu.product_name[:64],
        "brand": gpu.brand,
        "architecture": gpu.architecture,
        **{name: Version(strict_semver(text)) for name, text in versions.items() if text},
    }
    profile = gpu.mig.profile(placement.profile) if gpu.mig and placement else None
    if placement and profile:
        attributes |= {"type": "mig", "uuid": placement.uuid, "profile": profile.name}
        capacity = {"memory": profile.memory_mib * MIB, "multiprocessors": profile.multiprocessors}
        capacity |= dict(zip(ENGINES, profile.engines, strict=False))
    else:
        attributes |= {"type": "gpu", HARD_LIMITS: gpu.hard_limits or None}
        capacity = {"memory": gpu.memory_mib * MIB} if gpu.memory_mib else {}
    known = {name: value for name, value in attributes.items() if value is not None}
    return Device(device_name(gpu, placement), known | identity_of(gpu, placement), capacity)


def slice_name(node_name: str, position: int) -> str:
    digest = hashlib.sha256(node_name.encode()).hexdigest()[:6]
    return f"{node_name[:200].rstrip('.-')}-{names.DRIVER}-{digest}-{position}"
