"""What an amount of a resource in one of Kueue's ResourceFlavors is worth in a budget."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from gpu_core import names
from gpu_core.api import devices, node_labels, resource_names
from gpu_core.k8s.model import InputError, printable
from gpu_core.k8s.quantity import GIB
from kubectl_gpu.commands.convert.classic import Note, fields_of
from kubectl_gpu.commands.convert.documents import require_map
from kubectl_gpu.commands.convert.drafts import Hardware

_FIELDS = ("nodeLabels", "nodeTaints", "tolerations", "topologyName")
_WHOLE = (resource_names.GPU, resource_names.GPU_BY_CLASS)
_PROFILE = re.compile(r"[0-9]g\.([0-9]{1,4})gb")
_MIG = "nvidia.com/mig-"
_MEMORY_SLICES = 8
# Of the types that have MIG, those whose names do not give their size.
_GB = {"nvidia-tesla-a100": 40, "nvidia-a30": 24}


def is_gpu(resource: str, where: str) -> bool:
    """Raises InputError for what may stand for our GPUs, in a unit that cannot be told."""
    if resource in _WHOLE or (resource.startswith(_MIG) and _PROFILE.search(resource)):
        return True
    is_ours = resource_names.may_be_gpu_resource(resource) or re.search(
        "gpu|nvidia", resource, re.I
    )
    if is_ours and not re.search(r"\b(amd|intel)\.com/", resource):
        raise InputError(
            f"{where}: {printable(resource)} cannot be converted; write it as {resource_names.GPU}, "
            "which may be a fraction, or take it out"
        )
    return False


@dataclass(frozen=True)
class Flavor:
    """A ResourceFlavor that has GPUs."""

    where: str
    labels: Mapping[str, str]
    gpu_type: str
    """Empty if neither its labels nor the flags tell."""

    @classmethod
    def of(cls, name: str, item: Any, where: str, hardware: Hardware, note: Note) -> "Flavor":
        spec = fields_of(item.get("spec"), _FIELDS, f"{where}: spec")
        given = require_map(spec.get("nodeLabels", {}), f"{where}: spec.nodeLabels")
        labels = {str(key): str(value) for key, value in given.items()}
        read = (names.GKE_ACCELERATOR, *node_labels.ABOUT_SHARING)
        dropped = [f"nodeLabels.{key}" for key in labels if key not in read]
        if dropped := dropped + [key for key in _FIELDS[1:] if spec.get(key)]:
            note(
                f"{where}: {printable(', '.join(dropped))} is dropped; a budget tells GPUs apart "
                "only by type, and adds nothing to pods"
            )
        product = re.sub(r"-MIG-.*|-SHARED$", "", labels.get(names.GFD_PRODUCT, ""))
        by_labels = labels.get(names.GKE_ACCELERATOR) or (
            product and devices.model_type(product.replace("-", " "))
        )
        gpu_type = hardware.types.get(name) or by_labels or hardware.types.get("", "")
        return cls(where, labels, node_labels.type_key(gpu_type))

    def _seats(self) -> int:
        """How many of the resource a device plugin makes of one GPU."""
        labels = self.labels
        shares = labels.get(names.GFD_STRATEGY, "none") != "none" or names.GKE_STRATEGY in labels
        seats = labels.get(names.GKE_MAX_CLIENTS) or labels.get(names.GFD_REPLICAS, "")
        if re.fullmatch("[1-9][0-9]{0,3}", seats):
            return int(seats)
        if shares or labels.get(names.GFD_PRODUCT, "").endswith("-SHARED"):
            raise InputError(
                f"{self.where}: its quotas count seats on shared GPUs; add {names.GFD_REPLICAS} to "
                "spec.nodeLabels, to say how many a GPU has"
            )
        return 1

    def _size(self, hardware: Hardware) -> int:
        named = re.search(r"-([1-9][0-9]{0,3})gb", self.gpu_type)
        if gb := int(named[1]) if named else _GB.get(self.gpu_type):
            return gb * GIB
        if hardware.memory_bytes is None:
            raise InputError(
                f"{self.where}: what part of a {self.gpu_type} a MIG instance is depends on its "
                "size; give that, as in --gpu-memory 96Gi"
            )
        return hardware.memory_bytes

    def worth(self, resource: str, hardware: Hardware) -> Fraction:
        """Of one of the resource: in GPUs if it has a type, and else in bytes."""
        texts = (
            resource,
            *(self.labels.get(k, "") for k in (names.GKE_PARTITION, names.GFD_PRODUCT)),
        )
        profile = _PROFILE.search(" ".join(texts))
        if not self.gpu_type:
            size = int(profile[1]) * GIB if profile else hardware.size(self.where)
            return Fraction(size, self._seats())
        slices = _MEMORY_SLICES
        if profile:
            slices = round(Fraction(slices * int(profile[1]) * GIB, self._size(hardware)))
            if not 1 <= slices <= _MEMORY_SLICES:
                raise InputError(
                    f"{self.where}: a {self.gpu_type} has no MIG profile {profile[0]}; check the type"
                )
        return Fraction(slices, _MEMORY_SLICES * self._seats())
