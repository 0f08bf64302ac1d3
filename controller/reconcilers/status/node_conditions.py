"""Keeps the Node condition by which remediation tools learn that a GPU is dead."""

from controller.cache import Cache
from controller.scheduler.events import HealingPauseChanged
from gpu_core import names
from gpu_core.api import healing
from gpu_core.api.inventory import GpuNode
from gpu_core.client.client import STRATEGIC, Client
from gpu_core.client.events import timestamp
from gpu_core.client.queue import WorkQueue
from gpu_core.client.resources import NODES
from gpu_core.k8s.objects import Condition, KubeObject


def wanted(gpu_node: GpuNode | None, *, is_paused: bool) -> Condition:
    dead = "; ".join(healing.dead_gpus(gpu_node.status)) if gpu_node else ""
    kind = names.NODE_CONDITION
    if not dead:
        return Condition(type=kind, status="False", reason="NoDeadGpu", message="no GPU is dead")
    if is_paused:
        # A tool that reboots nodes has as little ground to act as we have.
        return Condition(type=kind, status="Unknown", reason="TooManyDead", message=dead)
    return Condition(type=kind, status="True", reason=healing.GPU_DEAD, message=dead)


class NodeConditions:
    """Writes the condition. A node gets it with its first dead GPU, so a healthy cluster costs no write."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._names = WorkQueue()

    async def run(self) -> None:
        watches = self._cache.watches
        watches.nodes.subscribe(self._on_change)
        watches.gpu_nodes.subscribe(self._on_change)
        self._cache.events.subscribe(HealingPauseChanged, self._on_pause)
        for node in watches.nodes.items.values():
            self._on_change(None, node)
        await self._names.run(self._reconcile, 2)

    def _stored(self, name: str) -> Condition | None:
        node = self._cache.watches.nodes.get(name)
        conditions = node.status.conditions if node else ()
        return next((found for found in conditions if found.type == names.NODE_CONDITION), None)

    def _on_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        item = new or old
        if item and (item.key in self._cache.dead_gpus.by_node or self._stored(item.key)):
            self._names.add(item.key)

    def _on_pause(self, _: object) -> None:
        for name in self._cache.dead_gpus.by_node:
            self._names.add(name)

    async def _reconcile(self, name: str) -> None:
        cache, stored = self._cache, self._stored(name)
        gpu_node = cache.watches.gpu_nodes.get(name)
        # With no GPU driver, a node says nothing of its GPUs, so the last word stands.
        if cache.watches.nodes.get(name) is None or (gpu_node and not gpu_node.status.gpus):
            return
        condition = wanted(gpu_node, is_paused=cache.dead_gpus.is_paused)
        if stored and (stored.status, stored.message) == (condition.status, condition.message):
            return
        now = timestamp(cache.clock.wall())
        fields = condition.to_json() | {"lastHeartbeatTime": now}
        if stored is None or stored.status != condition.status:
            fields["lastTransitionTime"] = now
        body = {"status": {"conditions": [fields]}}
        cache.watches.nodes.refresh(
            await self._client.patch(
                NODES, name, body, subresource="status", content_type=STRATEGIC
            )
        )
