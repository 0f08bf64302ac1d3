"""The cluster as a tenant sees it: the controller's overview, joined with the tenant's own objects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from controller.engine import Team, free_room
from gpu_core.api.overview import NodeOverview, Overview
from gpu_core.cel.device_taints import TaintRules
from kubectl_gpu.views import gpus
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from kubectl_gpu.views.holds import Hold
from kubectl_gpu.views.hosts import host_of


def foreign_holds(overview: Overview) -> Iterator[Hold]:
    return (Hold(found.namespace, "", found.record) for found in overview.holds)


def views_of(
    told: NodeOverview, own: Iterable[Holder], holds: Sequence[Hold], rules: TaintRules
) -> list[GpuView]:
    """`own` and `holds` are those on this node."""
    others = (
        Holder("", (), told.node.key, held.gpu, held.share)
        for occupant in told.occupants
        for held in occupant.shares
    )
    host = host_of(told.node, is_served=told.has_slices)
    return gpus.views_of(told.gpu_node, [*own, *others], holds, rules, host)


@dataclass(frozen=True)
class TypeRoom:
    """One type of GPU, and the room on it that one namespace may use."""

    gpu_type: str
    model: str
    memory_mib: int
    gpus: int
    rooms: Sequence[tuple[free_room.Room, int]]
    """Each with the number of GPUs that have it, the largest first."""

    def to_json(self) -> dict[str, Any]:
        return {
            "type": self.gpu_type,
            "model": self.model,
            "memoryMib": self.memory_mib,
            "gpus": self.gpus,
            "free": [
                {"size": room.size, "strategy": room.mode, "needs": room.terms, "gpus": count}
                for room, count in self.rooms
            ],
        }


def describe(room: free_room.Room) -> str:
    """For a reader who may use it."""
    mode = "" if room.mode == "Exclusive" else f" {room.mode}"
    return f"{room.size}{mode}" + (f", with {' and '.join(room.terms)}" if room.terms else "")


def kind_of(view: GpuView) -> tuple[str, str, int]:
    """The same for the GPUs of one `TypeRoom`."""
    return view.gpu_type, view.gpu.product_name, view.gpu.bookable_mib


def by_type(views: Iterable[GpuView], namespace: str, team: Team | None) -> list[TypeRoom]:
    grouped: defaultdict[tuple[str, str, int], list[GpuView]] = defaultdict(list)
    for view in views:
        grouped[kind_of(view)].append(view)
    found = []
    for key, of_type in sorted(grouped.items()):
        rooms = Counter(
            room._replace(namespace=None, team=None)
            for view in sorted(of_type, key=lambda view: view.occupancy.load)
            if (room := view.room) and room.is_open_to(namespace, team.name if team else "")
        )
        found.append(TypeRoom(*key, len(of_type), list(rooms.items())))
    return found
