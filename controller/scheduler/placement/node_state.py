"""The cluster as placement sees it.

Everything here is immutable and compared by identity. GPUs that are alike and hold alike shares
have one Occupancy object, so what is worked out for one is known for all.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement.other_state import NO_OTHERS, DeviceId, Others
from gpu_core import booking
from gpu_core.api import node_labels
from gpu_core.api.inventory import Gpu, GpuNodeSpec, Inventory, Mode
from gpu_core.api.share import Role, Share
from gpu_core.booking import Refusal
from gpu_core.cel.device_taints import GpuTaint
from gpu_core.k8s.objects import Taint

_ANONYMOUS = {"name": "", "uuid": "", "index": 0, "minor": None, "pci_bus_id": None}
_ANONYMOUS |= {"pcie_root": None, "numa_node": None, "nvlink_group": None}
_ANONYMOUS |= {"problem_since": None}


@dataclass(frozen=True)
class NodeSettings:
    """What the node means for requests to one of its GPUs."""

    inventory: Inventory
    gpu_type: str
    labels: tuple[tuple[str, str], ...]
    allowed: tuple[Mode, ...] | None
    cordoned: bool
    taints: tuple[GpuTaint, ...] = ()


@dataclass(frozen=True, eq=False)
class GpuInfo:
    """One GPU, together with what its node means for it."""

    gpu: Gpu
    settings: NodeSettings
    alike: "GpuInfo | None" = None

    @property
    def model(self) -> "GpuInfo":
        """A nameless GPU that stands for all those that differ from this one only in identity."""
        return self.alike or self

    @property
    def kind(self) -> tuple[str, int | None]:
        return self.settings.gpu_type, self.gpu.memory_mib

    @property
    def is_usable(self) -> bool:
        """False while it is withdrawn or cordoned."""
        return not self.gpu.problem and not self.settings.cordoned


@dataclass(frozen=True, eq=False, slots=True)
class Occupancy:
    """What is booked on a GPU of some model."""

    model: GpuInfo
    shares: tuple[Share, ...]
    load: float
    free_mib: int

    def plus(self, share: Share) -> "Occupancy":
        return occupancy_of(self.model, (*self.shares, share))

    def minus(self, share: Share) -> "Occupancy":
        booked = list(self.shares)
        booked.remove(share)
        return occupancy_of(self.model, booked)


@functools.lru_cache(maxsize=4096)
def _model(gpu: Gpu, settings: NodeSettings) -> GpuInfo:
    return GpuInfo(gpu, settings)


@functools.lru_cache(maxsize=32768)
def _occupancy(model: GpuInfo, booked: tuple[Share, ...]) -> Occupancy:
    free_mib = max(0, model.gpu.bookable_mib - booking.booked_mib(model.gpu, booked))
    return Occupancy(model, booked, booking.load(model.gpu, booked), free_mib)


def occupancy_of(model: GpuInfo, booked: Iterable[Share]) -> Occupancy:
    return _occupancy(model, tuple(sorted(booked, key=hash)))


def gpu_infos_of(
    inventory: Inventory,
    spec: GpuNodeSpec,
    labels: Mapping[str, str],
    taints_on: Callable[[Gpu], tuple[GpuTaint, ...]] = lambda _: (),
) -> tuple[GpuInfo, ...]:
    abilities = Inventory(
        driver_version=inventory.driver_version,
        cuda_driver_version=inventory.cuda_driver_version,
        mps=inventory.mps,
        cgpu=inventory.cgpu,
    )
    sharing = node_labels.about_sharing(labels)
    gpus = []
    for gpu in inventory.gpus:
        settings = NodeSettings(
            abilities,
            node_labels.gpu_type(gpu, labels),
            sharing,
            spec.allowed_strategies,
            gpu.uuid in spec.cordoned_gpus,
            taints_on(gpu),
        )
        model = _model(gpu.model_copy(update=_ANONYMOUS), settings)
        gpus.append(GpuInfo(gpu, model.settings, model))
    return tuple(gpus)


@functools.lru_cache(maxsize=4096)
def _in_service(info: GpuInfo) -> GpuInfo:
    gpu = info.gpu.model_copy(update={"problem": None})
    settings = dataclasses.replace(info.settings, cordoned=False, taints=())
    model = _model(gpu.model_copy(update=_ANONYMOUS), settings)
    return GpuInfo(gpu, model.settings, model)


class Booked(NamedTuple):
    """A share, and the GPU that it is on."""

    gpu: str
    """Its name."""
    share: Share

    def suspended(self) -> "Booked":
        return Booked(self.gpu, self.share.suspended())


@dataclass(frozen=True, slots=True)
class Spot:
    """The room that something has, or is to have, on one node."""

    node: str
    shares: tuple[Booked, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    devices: tuple[DeviceId, ...] = ()
    """Of other drivers."""
    is_held: bool = False
    """Those devices are only reserved."""


@functools.lru_cache(maxsize=32768)
def positions(gpus: tuple[GpuInfo, ...]) -> Mapping[str, int]:
    """From each GPU's name to its index in `gpus`."""
    return {info.gpu.name: position for position, info in enumerate(gpus)}


class Tenure(enum.IntEnum):
    """How long a node is likely to stay."""

    FIXED = enum.auto()
    WHILE_USED = enum.auto()
    """An autoscaler removes it once it is empty."""
    ENDING = enum.auto()
    """It is being emptied, or the autoscaler is about to remove it."""


@dataclass(frozen=True, eq=False, slots=True)
class NodeState:
    """One node at one moment. `occupancies` goes with `gpus`, index by index."""

    name: str
    gpus: tuple[GpuInfo, ...]
    occupancies: tuple[Occupancy, ...]
    free: Mapping[str, int]
    """What pods may still request: CPU in millicores, memory in bytes, pods, and so on."""
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    closed: Refusal | None = None
    """Why it takes no new claims."""
    features: frozenset[str] = frozenset()
    capacity: Mapping[str, int] | None = None
    """What would be free once every pod that can end had ended. None if that is not known."""
    claims: Mapping[str, tuple[Booked, ...]] = field(default_factory=dict)
    """By key, those of the node's claims that are freed once their pods have ended."""
    tenure: Tenure = Tenure.FIXED
    unevictable: tuple[Booked, ...] = ()
    """The shares that no ordinary eviction would free."""
    others: Others = NO_OTHERS

    @property
    def load(self) -> float:
        """The mean of its GPUs' loads."""
        return sum(occupancy.load for occupancy in self.occupancies) / len(self.occupancies)

    @property
    def is_idle(self) -> bool:
        """Whether nothing is booked or reserved on its GPUs, monitoring apart."""
        return all(share.role is Role.ADMIN for o in self.occupancies for share in o.shares)

    @property
    def reluctance(self) -> int:
        """Above 0 if a pod here would keep a node that could go. The lowest is used first."""
        if self.tenure is Tenure.FIXED:
            return 0
        return 2 if self.tenure is Tenure.ENDING else int(self.is_idle)

    def is_like(self, other: "NodeState") -> bool:
        """Whether the two differ only in being different objects."""
        fields = (getattr(self, name) == getattr(other, name) for name in self.__slots__)
        return self.occupancies == other.occupancies and all(fields)

    def in_service(self) -> "NodeState":
        """The node as it would be with all repaired, and with no cordon or taint."""
        gpus = tuple(map(_in_service, self.gpus))
        pairs = zip(gpus, self.occupancies, strict=True)
        occupancies = tuple(occupancy_of(info.model, found.shares) for info, found in pairs)
        return dataclasses.replace(self, gpus=gpus, occupancies=occupancies, taints=(), closed=None)

    def shares_of(self, claim_keys: Iterable[str]) -> tuple[Booked, ...]:
        return tuple(booked for key in claim_keys for booked in self.claims.get(key, ()))

    def after(
        self, occupancies: tuple[Occupancy, ...], used: Iterable[tuple[str, int]]
    ) -> "NodeState":
        free = {**self.free, **{name: self.free.get(name, 0) - amount for name, amount in used}}
        return dataclasses.replace(self, occupancies=occupancies, free=free)

    def plus(self, spots: Iterable[Spot]) -> "NodeState":
        """With these spots booked too, whether or not they fit."""
        return self._changed(spots, 1)

    def minus(self, spots: Iterable[Spot]) -> "NodeState":
        return self._changed(spots, -1)

    def _changed(self, spots: Iterable[Spot], sign: int) -> "NodeState":
        """Adds spots or takes them away. Shares and GPUs that are not there are passed over."""
        index_of, free, booked = positions(self.gpus), dict(self.free), dict[int, list[Share]]()
        others = self.others
        for spot in spots:
            if spot.devices:
                others = others.changed(spot.devices, sign, is_held=spot.is_held)
            for name, amount in spot.resources:
                if name in free:
                    free[name] -= sign * amount
            for name, share in spot.shares:
                if (gpu := index_of.get(name)) is not None:
                    shares = booked.setdefault(gpu, list(self.occupancies[gpu].shares))
                    if sign > 0:
                        shares.append(share)
                    elif share in shares:
                        shares.remove(share)
        occupancies = list(self.occupancies)
        for gpu, shares in booked.items():
            occupancies[gpu] = occupancy_of(occupancies[gpu].model, shares)
        return dataclasses.replace(self, occupancies=tuple(occupancies), free=free, others=others)

    def has_room_for(self, spot: Spot) -> bool:
        """Whether exactly these shares fit on exactly these GPUs."""
        index_of, added = positions(self.gpus), dict[int, list[Share]]()
        for name, share in spot.shares:
            if (gpu := index_of.get(name)) is None:
                return False
            info, booked = self.gpus[gpu], added.setdefault(gpu, list(self.occupancies[gpu].shares))
            if not info.is_usable or booking.conflict(info.gpu, booked, share):
                return False
            booked.append(share)
        fits = all(amount <= self.free.get(name, amount) for name, amount in spot.resources)
        return fits and not self.closed and all(map(self.others.is_free, spot.devices))
