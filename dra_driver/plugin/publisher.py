"""Writes the node's GpuNode and ResourceSlices, and only when they differ from what is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dra_driver.plugin import slices
from gpu_core import names
from gpu_core.api.inventory import GpuNode, Inventory
from gpu_core.client import resources
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.errors import ConflictError, KubeError, NotFoundError
from gpu_core.client.informer import Informer
from gpu_core.client.resources import Resource, T
from gpu_core.runtime.service import Ticker

_RESYNC_SECONDS = 5


@dataclass(eq=False)
class Publisher:
    """Publishes the inventory, and its slices once the kubelet has registered the plugin."""

    _client: Client
    _node_name: str
    _inventory: Callable[[], Inventory]
    _serving: Callable[[], bool]
    _layout: slices.Layout

    def __post_init__(self) -> None:
        client, node = self._client, self._node_name
        self.gpu_nodes = Informer(client, resources.GPU_NODES, fields=f"metadata.name={node}")
        ours = f"spec.nodeName={node},spec.driver={names.DRIVER}"
        self.slices = Informer(client, resources.WHOLE_SLICES, fields=ours)
        self._last_write: dict[str, tuple[object, object]] = {}
        self.ticker = Ticker(self.publish, _RESYNC_SECONDS)
        self.problem: str | None = "the inventory is not published yet"
        # A kubelet that restarts deletes every slice of its node.
        self.slices.subscribe(self.ticker.poke)
        self.gpu_nodes.subscribe(self.ticker.poke)

    @property
    def stored(self) -> GpuNode | None:
        return self.gpu_nodes.get(self._node_name)

    @property
    def published(self) -> Inventory:
        return self.stored.status if self.stored else Inventory()

    async def publish(self) -> None:
        inventory = self._inventory()
        try:
            gpu_node = await self._publish_status(inventory)
            if self._serving():
                await self._publish_slices(inventory, gpu_node)
                self.problem = None
        except (ConflictError, NotFoundError):
            return  # the watch is behind, and pokes us when it catches up
        except KubeError as error:
            self.problem = f"the inventory could not be published: {error}"
            raise

    def _differs(self, name: str, wanted: object, stored: object) -> bool:
        """The server may keep what we sent in another form, and sending it again would never end."""
        return wanted != stored and self._last_write.get(name) != (wanted, stored)

    async def _create(self, resource: Resource[T], kind: str, name: str, **content: Any) -> T:
        """The Node owns it, so that it goes when that does."""
        node = await self._client.get(resources.NODES, self._node_name)
        if node is None:
            raise KubeError(f"there is no Node {self._node_name}; check --node-name")
        owner = {
            "apiVersion": "v1",
            "kind": "Node",
            "name": self._node_name,
            "uid": node.metadata.uid,
        }
        metadata = {"name": name, "ownerReferences": [owner]}
        return await self._client.create(resource, {"kind": kind, "metadata": metadata, **content})

    async def _publish_status(self, inventory: Inventory) -> GpuNode:
        stored = self.stored or await self._create(resources.GPU_NODES, "GpuNode", self._node_name)
        if self._differs("status", inventory, stored.status):
            patch = [{"op": "add", "path": "/status", "value": inventory.to_json()}]
            stored = await self._client.patch(
                resources.GPU_NODES,
                stored.key,
                patch,
                subresource="status",
                content_type=JSON_PATCH,
            )
            self._last_write["status"] = (inventory, stored.status)
            self.gpu_nodes.refresh(stored)
        return stored

    async def _publish_slices(self, inventory: Inventory, gpu_node: GpuNode) -> None:
        def wanted(generation: int) -> dict[str, slices.Json]:
            cordoned = gpu_node.spec.cordoned_gpus
            return slices.slice_specs(
                self._node_name, inventory, cordoned, generation, self._layout
            )

        client, resource, stored = self._client, resources.WHOLE_SLICES, dict(self.slices.items)
        generation = max((s.spec["pool"].get("generation", 0) for s in stored.values()), default=1)
        specs = wanted(generation)
        if any(self._differs(name, specs.get(name), item.spec) for name, item in stored.items()):
            specs = wanted(generation + 1)
        for name, spec in specs.items():
            if name not in stored:
                written = await self._create(resource, "ResourceSlice", name, spec=spec)
            elif self._differs(name, spec, stored[name].spec):
                patch = [{"op": "replace", "path": "/spec", "value": spec}]
                written = await client.patch(resource, name, patch, content_type=JSON_PATCH)
            else:
                continue
            self._last_write[name] = (spec, written.spec)
            self.slices.refresh(written)
        for name in stored.keys() - specs.keys():
            await client.delete(resource, stored[name])
