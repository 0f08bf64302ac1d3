"""The cluster as placement sees it.

Everything here is immutable and compared by identity. GPUs that are alike and hold alike shares
have one Usage object, so what is worked out for one is known for all.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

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
class Site:
    """What the node means for requests to one of its GPUs."""

    inventory: Inventory
    gpu_type: str
    labels: tuple[tuple[str, str], ...]
    allowed: tuple[Mode, ...] | None
    cordoned: bool
    taints: tuple[GpuTaint, ...] = ()


@dataclass(frozen=True, eq=False)
class Card:
    """One GPU, together with what its node means for it."""

    gpu: Gpu
    site: Site
    alike: "Card | None" = None

    @property
    def model(self) -> "Card":
        """A nameless card that stands for all those that differ from this one only in identity."""
        return self.alike or self


@dataclass(frozen=True, eq=False, slots=True)
class Usage:
    """What is booked on a GPU of some model."""

    model: Card
    held: tuple[Share, ...]
    load: float
    free_mib: int

    def plus(self, share: Share) -> "Usage":
        return usage_of(self.model, (*self.held, share))

    def minus(self, share: Share) -> "Usage":
        held = list(self.held)
        held.remove(share)
        return usage_of(self.model, held)


@functools.lru_cache(maxsize=4096)
def _model(gpu: Gpu, site: Site) -> Card:
    return Card(gpu, site)


@functools.lru_cache(maxsize=32768)
def _usage(model: Card, held: tuple[Share, ...]) -> Usage:
    free_mib = max(0, model.gpu.bookable_mib - booking.booked_mib(model.gpu, held))
    return Usage(model, held, booking.load(model.gpu, held), free_mib)


def usage_of(model: Card, held: Iterable[Share]) -> Usage:
    return _usage(model, tuple(sorted(held, key=hash)))


def cards_of(
    inventory: Inventory,
    spec: GpuNodeSpec,
    labels: Mapping[str, str],
    taints_on: Callable[[Gpu], tuple[GpuTaint, ...]] = lambda _: (),
) -> tuple[Card, ...]:
    abilities = Inventory(
        driver_version=inventory.driver_version,
        cuda_driver_version=inventory.cuda_driver_version,
        mps=inventory.mps,
        cgpu=inventory.cgpu,
    )
    sharing = node_labels.about_sharing(labels)
    cards = []
    for gpu in inventory.gpus:
        site = Site(
            abilities,
            node_labels.gpu_type(gpu, labels),
            sharing,
            spec.allowed_strategies,
            gpu.uuid in spec.cordoned_gpus,
            taints_on(gpu),
        )
        model = _model(gpu.model_copy(update=_ANONYMOUS), site)
        cards.append(Card(gpu, model.site, model))
    return tuple(cards)


class Booked(NamedTuple):
    gpu: str
    """Its name."""
    share: Share


@dataclass(frozen=True, slots=True)
class Spot:
    """The room that something has, or is to have, on one node."""

    node: str
    shares: tuple[Booked, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()


@functools.lru_cache(maxsize=32768)
def positions(cards: tuple[Card, ...]) -> Mapping[str, int]:
    """From each GPU's name to its place among the cards."""
    return {card.gpu.name: position for position, card in enumerate(cards)}


class Tenure(enum.IntEnum):
    """How long a node is likely to stay."""

    FIXED = enum.auto()
    WHILE_USED = enum.auto()
    """An autoscaler removes it once it is empty."""
    ENDING = enum.auto()
    """It is being emptied, or the autoscaler is about to remove it."""


@dataclass(frozen=True, eq=False, slots=True)
class NodeState:
    """One node at one moment. `usages` goes with `cards`, place by place."""

    name: str
    cards: tuple[Card, ...]
    usages: tuple[Usage, ...]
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

    @property
    def load(self) -> float:
        """The mean of its GPUs' loads."""
        return sum(usage.load for usage in self.usages) / len(self.usages)

    @property
    def is_idle(self) -> bool:
        """Whether nothing is booked or held on its GPUs, monitoring apart."""
        return all(share.role is Role.ADMIN for usage in self.usages for share in usage.held)

    @property
    def reluctance(self) -> int:
        """Above 0 if a pod here would keep a node that could go. The lowest is used first."""
        if self.tenure is Tenure.FIXED:
            return 0
        return 2 if self.tenure is Tenure.ENDING else int(self.is_idle)

    def after(self, usages: tuple[Usage, ...], used: Iterable[tuple[str, int]]) -> "NodeState":
        free = {**self.free, **{name: self.free.get(name, 0) - amount for name, amount in used}}
        return dataclasses.replace(self, usages=usages, free=free)

    def plus(self, spots: Iterable[Spot]) -> "NodeState":
        """With these spots booked too, whether or not they fit."""
        return self._changed(spots, 1)

    def minus(self, spots: Iterable[Spot]) -> "NodeState":
        return self._changed(spots, -1)

    def _changed(self, spots: Iterable[Spot], sign: int) -> "NodeState":
        """Shares that are not there to take away, and GPUs that have gone, are passed over."""
        place_of, free, held = positions(self.cards), dict(self.free), dict[int, list[Share]]()
        for spot in spots:
            for name, amount in spot.resources:
                if name in free:
                    free[name] -= sign * amount
            for name, share in spot.shares:
                if (gpu := place_of.get(name)) is not None:
                    shares = held.setdefault(gpu, list(self.usages[gpu].held))
                    if sign > 0:
                        shares.append(share)
                    elif share in shares:
                        shares.remove(share)
        usages = list(self.usages)
        for gpu, shares in held.items():
            usages[gpu] = usage_of(usages[gpu].model, shares)
        return dataclasses.replace(self, usages=tuple(usages), free=free)

    def has_room_for(self, spot: Spot) -> bool:
        """Whether exactly these shares fit on exactly these GPUs."""
        place_of, added = positions(self.cards), dict[int, list[Share]]()
        for name, share in spot.shares:
            if (gpu := place_of.get(name)) is None:
                return False
            card, held = self.cards[gpu], added.setdefault(gpu, list(self.usages[gpu].held))
            if card.gpu.problem or card.site.cordoned or booking.conflict(card.gpu, held, share):
                return False
            held.append(share)
        fits = all(amount <= self.free.get(name, amount) for name, amount in spot.resources)
        return fits and not self.closed
