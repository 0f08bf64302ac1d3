"""Whether a change to a node could let a waiting workload fit.

This is asked each time that a pod ends, so it only compares numbers. It may say yes
in vain, and never says no wrongly.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from controller.scheduler.placement import offers
from controller.scheduler.placement.demand import Demand, DeviceNeeds
from controller.scheduler.placement.node_state import GpuInfo, NodeState
from gpu_core.api.share import Role
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps, T


class Footprint(NamedTuple):
    """The least GPU memory that a demand books, on any node."""

    on_one_gpu_mib: float = 0
    total_mib: float = 0


def _least_mib(needs: DeviceNeeds, models: Sequence[GpuInfo]) -> Steps[float]:
    if needs.reads_identity or needs.role is not Role.USE:
        return 0
    least = math.inf
    for model in models:
        try:
            least = min(least, offers.least_mib(needs, model))
        except InputError:
            return 0
        yield
    return least


def footprint(demand: Demand, models: Sequence[GpuInfo]) -> Steps[Footprint]:
    least = {}
    for needs in demand.device_needs:
        least[needs] = yield from _least_mib(needs, models)
    choices = [request.options for request in demand.requests]
    return Footprint(
        max((min(least[option.needs] for option in options) for options in choices), default=0),
        sum(min(least[o.needs] * (o.count or 1) for o in options) for options in choices),
    )


def is_other_hardware(before: NodeState, after: NodeState) -> bool:
    """Whether more has changed than what is booked."""
    return before.gpus is not after.gpus or any(
        getattr(before, name) != getattr(after, name)
        for name in ("labels", "taints", "closed", "features")
    )


@dataclass(frozen=True)
class Gain:
    """What a node has more of than it had."""

    node: str
    resources: dict[str, tuple[int, int]]
    """Each one's free amount, before and after."""
    frees_a_share: bool
    on_one_gpu_mib: int
    total_mib: int

    @classmethod
    def between(cls, before: NodeState, after: NodeState) -> "Gain | None":
        """For two states of the same hardware."""
        amounts = {name: (before.free.get(name, 0), free) for name, free in after.free.items()}
        resources = {name: (old, new) for name, (old, new) in amounts.items() if new > old}
        frees_a_share = any(
            old is not new and Counter(old.shares) - Counter(new.shares)
            for old, new in zip(before.occupancies, after.occupancies, strict=True)
        )
        if not resources and not frees_a_share:
            return None
        free = [occupancy.free_mib for occupancy in after.occupancies]
        return cls(after.name, resources, frees_a_share, max(free, default=0), sum(free))

    def has_room_for(self, demand: Demand, least: Footprint) -> bool:
        if pinned := demand.node.pinned_to:
            return pinned == self.node  # it may only need one of its claim's clients to leave
        return least.on_one_gpu_mib <= self.on_one_gpu_mib and least.total_mib <= self.total_mib


class NeedsIndex(Generic[T]):
    """Demands by their numbers, so that a gain is put only to the few that it comes near to helping."""

    def __init__(self) -> None:
        self._entries: dict[T, tuple[Demand, Footprint]] = {}
        self._least_mib: dict[T, float] = {}
        self._by_resource: dict[str, dict[T, int]] = {}
        self._by_node: dict[str, dict[T, int]] = {}

    def _groups(self, demand: Demand) -> list[tuple[dict[str, dict[T, int]], str, int]]:
        if pinned := demand.node.pinned_to:
            return [(self._by_node, pinned, 0)]
        return [(self._by_resource, name, amount) for name, amount in demand.node.resources]

    def put(self, owner: T, demand: Demand, least: Footprint) -> None:
        self._entries[owner] = (demand, least)
        self._least_mib[owner] = least.on_one_gpu_mib
        for groups, name, amount in self._groups(demand):
            groups.setdefault(name, {})[owner] = amount

    def remove(self, owner: T) -> None:
        if (entry := self._entries.pop(owner, None)) is None:
            return
        del self._least_mib[owner]
        for groups, name, _ in self._groups(entry[0]):
            del groups[name][owner]
            if not groups[name]:
                del groups[name]

    def helped_by(self, gain: Gain) -> list[T]:
        near = list(self._by_node.get(gain.node, ()))
        if gain.frees_a_share:
            near += [owner for owner, mib in self._least_mib.items() if mib <= gain.on_one_gpu_mib]
        else:
            for name, (old, new) in gain.resources.items():
                amounts = self._by_resource.get(name, {})
                near += [owner for owner, amount in amounts.items() if old < amount <= new]
        return [owner for owner in near if gain.has_room_for(*self._entries[owner])]
