"""Keeps a GpuNode's cordons and other settings when its Node is deleted and made again.

A GpuNode belongs to its Node, so that Kubernetes removes it with that. While it has settings it
must outlive the Node, so it is set free, and then removed here if the Node stays away.
"""

from typing import Any

from controller.cache.watches import Watches
from gpu_core import names
from gpu_core.api.inventory import GpuNode, GpuNodeSpec
from gpu_core.client.client import Client
from gpu_core.client.resources import GPU_NODES
from gpu_core.runtime.clock import Clock

_KEEP_SECONDS = 24 * 3600
_NODE_GONE = "its Node has been deleted; its settings are kept for a day, or delete this GpuNode"


class GpuNodeSettings:
    """Sets GpuNodes free and removes them. It removes only those it has set free, as an annotation shows."""

    def __init__(self, client: Client, watches: Watches, clock: Clock) -> None:
        self._client = client
        self._watches = watches
        self._clock = clock
        self._node_gone_at: dict[str, float] = {}

    async def reconcile(self, name: str) -> float | None:
        gpu_node, node = self._watches.gpu_nodes.get(name), self._watches.nodes.get(name)
        if gpu_node is None or node:
            self._node_gone_at.pop(name, None)
        if gpu_node is None:
            return None
        has_settings = gpu_node.spec != GpuNodeSpec()
        owner_kinds = {owner.kind for owner in gpu_node.metadata.owner_references}
        if has_settings and owner_kinds == {"Node"}:
            await self._set_owners(gpu_node, None)
        elif names.KEPT not in gpu_node.metadata.annotations:
            return None
        elif node is None:
            return await self._keep(gpu_node, _KEEP_SECONDS if has_settings else 0)
        elif not has_settings:
            owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid}
            await self._set_owners(gpu_node, [owner])
        return None

    async def _set_owners(self, gpu_node: GpuNode, owners: list[Any] | None) -> None:
        metadata = {
            "resourceVersion": gpu_node.metadata.resource_version,
            "ownerReferences": owners,
            "annotations": {names.KEPT: None if owners else "true"},
        }
        await self._client.patch(GPU_NODES, gpu_node.key, {"metadata": metadata})

    async def _keep(self, gpu_node: GpuNode, seconds: float) -> float | None:
        name, now = gpu_node.key, self._clock.now()
        if name not in self._node_gone_at:
            # Only once, since a plugin that is still running would write its status back.
            status = {"gpus": None, "problem": _NODE_GONE}
            await self._client.patch(GPU_NODES, name, {"status": status}, subresource="status")
            self._node_gone_at[name] = now
        if (left := self._node_gone_at[name] + seconds - now) > 0:
            return left
        await self._client.delete(GPU_NODES, gpu_node)
        return None
