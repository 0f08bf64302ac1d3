"""Other drivers' ResourceSlices, and the devices that they list."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from controller.scheduler.placement.other_state import DeviceId, OtherDevice
from gpu_core.api.devices import Attribute, Version
from gpu_core.cel import OtherDescription
from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import KubeObject, Taint
from gpu_core.k8s.quantity import stored_quantity
from gpu_core.k8s.taints import BARRING_EFFECTS

# Any other field, such as one that a later Kubernetes adds, may bear on the allocation.
_OF_A_PLAIN_DEVICE = frozenset({"name", "attributes", "capacity", "taints", "bindsToNode"})


class Pool(Record):
    """The set of slices that a slice belongs to."""

    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


def _value(given: Mapping[str, Any]) -> Attribute | tuple[Attribute, ...] | None:
    for kind, value in given.items():
        if kind in ("int", "bool", "string", "version"):
            return Version(value) if kind == "version" else value
        if kind in ("ints", "bools", "strings", "versions") and value:
            return tuple(map(Version, value) if kind == "versions" else value)
    return None


class OtherSliceSpec(Record):
    """The devices that a driver has in one place."""

    driver: str
    pool: Pool = Pool()
    node_name: str = ""
    """Empty for devices that are not of one node."""
    devices: tuple[dict[str, Any], ...] | None = None
    skip_node_operations: tuple[str, ...] = ()

    @property
    def pool_key(self) -> str:
        return pool_key(self.driver, self.pool.name)

    def _qualified(self, given: Mapping[str, Any] | None) -> Iterator[tuple[str, Any]]:
        for name, value in (given or {}).items():
            yield name if "/" in name else f"{self.driver}/{name}", value

    def _device(self, given: Mapping[str, Any]) -> OtherDevice:
        values = ((name, _value(v)) for name, v in self._qualified(given.get("attributes")))
        amounts = self._qualified(given.get("capacity"))
        description = OtherDescription(
            self.driver,
            tuple((name, value) for name, value in values if value is not None),
            tuple((name, stored_quantity(str(amount.get("value")))) for name, amount in amounts),
            bool(given.get("allowMultipleAllocations")),
        )
        taints = (Taint.model_validate(taint) for taint in given.get("taints") or ())
        special = [name for name in given if given[name] and name not in _OF_A_PLAIN_DEVICE]
        special += ["skipNodeOperations"] if self.skip_node_operations else []
        return OtherDevice(
            DeviceId(self.driver, self.pool.name, given["name"]),
            description,
            tuple(taint for taint in taints if taint.effect in BARRING_EFFECTS),
            min(special, default=""),
        )

    @cached_property
    def listed(self) -> tuple[OtherDevice, ...]:
        """Worked out when it is first needed, which for a node with no GPU is never."""
        return tuple(map(self._device, self.devices or ()))


def pool_key(driver: str, pool: str) -> str:
    return f"{driver}/{pool}"


class OtherSlice(KubeObject):
    """A ResourceSlice of another driver."""

    spec: OtherSliceSpec


OTHER_SLICES = Resource(resources.SLICES.api_version, resources.SLICES.plural, OtherSlice)
