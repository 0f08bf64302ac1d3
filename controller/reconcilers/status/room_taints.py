"""Keeps the taint that asks pods with no GPU to leave a node's CPU and RAM to its free GPUs."""

from typing import Any

from controller.cache import Cache
from controller.scheduler.events import BookingsChanged
from controller.scheduler.placement import free_room
from gpu_core import names
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.queue import WorkQueue
from gpu_core.client.resources import NODES
from gpu_core.k8s.objects import Node

_TAINT = {"key": names.ROOM_TAINT, "effect": "PreferNoSchedule"}
# A full node has room for a moment whenever a pod ends, and every watcher of nodes hears of each write.
_PAUSE_SECONDS = 10


def _position(node: Node) -> int | None:
    keys = [taint.key for taint in node.spec.taints]
    return keys.index(names.ROOM_TAINT) if names.ROOM_TAINT in keys else None


def _toggling(node: Node) -> list[dict[str, Any]]:
    """It names the node's version, since others write to the same list."""
    version = {
        "op": "add",
        "path": "/metadata/resourceVersion",
        "value": node.metadata.resource_version,
    }
    if (position := _position(node)) is not None:
        return [version, {"op": "remove", "path": f"/spec/taints/{position}"}]
    if node.spec.taints:
        return [version, {"op": "add", "path": "/spec/taints/-", "value": _TAINT}]
    return [version, {"op": "add", "path": "/spec/taints", "value": [_TAINT]}]


class RoomTaints:
    """With `scheduling.keepCpuForGpus` off, it only takes away the taints that it finds."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._is_on = cache.state.tuning.keeps_cpu_for_gpus
        self._names = WorkQueue()
        self._paused_until: dict[str, float] = {}

    async def run(self) -> None:
        nodes = self._cache.watches.nodes
        nodes.subscribe(self._on_node)
        if self._is_on:
            self._cache.events.subscribe(BookingsChanged, self._on_bookings)
        for name in nodes.items:
            self._check(name)
        await self._names.run(self._reconcile, 2)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if new:
            self._check(new.key)
        elif old:
            self._paused_until.pop(old.key, None)

    def _on_bookings(self, change: BookingsChanged) -> None:
        if state := change.after or change.before:
            self._names.add(state.name)

    def _check(self, name: str) -> None:
        if self._if_outdated(name):
            self._names.add(name)

    def _if_outdated(self, name: str) -> Node | None:
        node, state = self._cache.watches.nodes.get(name), self._cache.state.snapshot.booked(name)
        is_wanted = self._is_on and state is not None and free_room.has_gpus_to_fill(state)
        return node if node and is_wanted != (_position(node) is not None) else None

    async def _reconcile(self, name: str) -> float | None:
        if (node := self._if_outdated(name)) is None:
            return None
        now = self._cache.clock.now()
        if (left := self._paused_until.get(name, now) - now) > 0:
            return left
        reply = await self._client.patch(NODES, name, _toggling(node), content_type=JSON_PATCH)
        self._paused_until[name] = now + _PAUSE_SECONDS
        self._cache.watches.nodes.refresh(reply)
        return None
