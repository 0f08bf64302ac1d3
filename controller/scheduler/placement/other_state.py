"""Other drivers' devices on one node, such as NICs, and which of them are taken."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_core.cel import OtherDescription
from gpu_core.k8s.objects import Taint


class DeviceId(NamedTuple):
    """A device, as an allocation names it."""

    driver: str
    pool: str
    name: str


class OtherDevice(NamedTuple):
    """One device of another driver."""

    id: DeviceId
    description: OtherDescription
    taints: tuple[Taint, ...] = ()
    """Those that bar it."""
    special: str = ""
    """A field of its slice by which it is more than a plain device. Only kube-scheduler knows those."""


@dataclass(frozen=True, eq=False)
class Stock:
    """A node's devices, in the order in which kube-scheduler tries them. It is compared by identity."""

    devices: tuple[OtherDevice, ...] = ()


NO_STOCK = Stock()


@dataclass(frozen=True, eq=False)
class Others:
    """A node's stock at one moment. A device counts once for each that has it, or is to have it."""

    stock: Stock = NO_STOCK
    taken: Counter[DeviceId] = field(default_factory=Counter)
    held: Counter[DeviceId] = field(default_factory=Counter)
    """By reservations, of which kube-scheduler knows nothing."""
    claims: Mapping[str, tuple[DeviceId, ...]] = field(default_factory=dict)
    """By key, the claims that are freed once their pods have ended."""
    in_use: frozenset[DeviceId] = frozenset()
    """Those that are taken in the cluster itself, whatever a fork imagines."""

    def changed(self, devices: Iterable[DeviceId], sign: int, *, is_held: bool = False) -> "Others":
        before, change = self.held if is_held else self.taken, Counter(devices)
        after = before + change if sign > 0 else before - change
        if is_held:
            return dataclasses.replace(self, held=after)
        return dataclasses.replace(self, taken=after)

    def is_free(self, device: DeviceId) -> bool:
        return device not in self.taken and device not in self.held

    def of_claims(self, keys: Iterable[str]) -> tuple[DeviceId, ...]:
        return tuple(device for key in keys for device in self.claims.get(key, ()))

    def has_more_than(self, before: "Others") -> bool:
        """Whether a device has been let go of since."""
        return before is not self and bool(before.taken - self.taken or before.held - self.held)


NO_OTHERS = Others()
