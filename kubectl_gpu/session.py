"""Reads the cluster for the commands, as far as the user's rights go."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from gpu_core import names
from gpu_core.api.budget import STANDING_NAME, Standing
from gpu_core.api.inventory import GpuNode
from gpu_core.cel.device_taints import TaintRules
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import NotFoundError, RefusedError
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode.results import allocated_claim_of
from kubectl_gpu import text
from kubectl_gpu.views.gpus import GpuView, views_of, why_closed
from kubectl_gpu.views.holders import Holder, holders_of, may_be_suspended, needs_pods

FORBIDDEN = 403
NOT_INSTALLED = "the GPU driver is not installed; `kubectl gpu doctor` checks the cluster"


@contextlib.contextmanager
def unless_forbidden() -> Iterator[None]:
    """Ends the block quietly if the user lacks a right that it needs."""
    try:
        yield
    except RefusedError as error:
        if error.status != FORBIDDEN:
            raise


class NoOverviewError(InputError):
    """The user may not see the whole cluster. Some commands still have an answer for a tenant."""


@dataclass(frozen=True)
class Session:
    """One run of a command: its flags, and what it reads of the cluster."""

    client: Client
    flags: argparse.Namespace

    @property
    def namespace(self) -> str:
        return str(self.flags.namespace or self.client.transport.context.namespace)

    def shows(self, namespace: str) -> bool:
        """Whether a namespace's holders are shown. GPUs have none, so only an explicit -n narrows."""
        return self.flags.all_namespaces or self.flags.namespace in (None, namespace)

    async def visible(self, resource: Resource[T], namespace: str = "") -> list[T]:
        """Lists the objects of a kind, or none if the user may not."""
        with unless_forbidden():
            return (await self.client.list(resource, namespace=namespace))[0]
        return []

    async def find(self, resource: Resource[T], kind: str, name: str) -> T:
        """The object that the user has named: in their namespace, or with -A in any."""
        if not self.flags.all_namespaces:
            key = f"{self.namespace}/{name}"
            if found := await self.client.get(resource, key):
                return found
            raise InputError(
                f"there is no {kind.lower()} {key}; give its namespace with -n, or use -A"
            )
        items, _ = await self.client.list(resource, fields=f"metadata.name={name}")
        if len(items) == 1:
            return items[0]
        if not items:
            raise InputError(f"there is no {kind.lower()} {name} in any namespace")
        namespaces = ", ".join(item.metadata.namespace for item in items)
        raise InputError(f"there is a {kind.lower()} {name} in {namespaces}; choose one with -n")

    async def classes(self) -> dict[str, DeviceClass]:
        """The DeviceClasses by name. By default, the chart lets every user list them."""
        found = {item.key: item for item in (await self.client.list(resources.CLASSES))[0]}
        if names.GPU_CLASS not in found:
            raise InputError(NOT_INSTALLED)
        return found

    async def standing(self, namespace: str) -> Standing:
        """A namespace's standing, which is empty if it has no budget and no pod that waits."""
        found = await self.client.get(resources.STANDINGS, f"{namespace}/{STANDING_NAME}")
        return found.status if found else Standing()

    async def _pods_in(self, namespaces: Set[str]) -> list[Pod]:
        listed = [await self.client.list(resources.PODS, namespace=name) for name in namespaces]
        return [pod for pods, _ in listed for pod in pods]

    async def _pods_if_visible(self, namespaces: Set[str]) -> list[Pod]:
        with unless_forbidden():
            return await self._pods_in(namespaces)
        text.warn("suspended pods count as if they had their GPUs: telling needs `list` on pods")
        return []

    async def holders(self, namespace: str = "", nodes: Sequence[GpuNode] = ()) -> list[Holder]:
        claims, _ = await self.client.list(resources.CLAIMS, namespace=namespace)
        by_name = {node.key: node for node in nodes}
        in_use = [
            (claim, allocated)
            for claim in claims
            if (allocated := allocated_claim_of(claim, by_name))
        ]
        needed = {c.metadata.namespace for c, allocated in in_use if needs_pods(c, allocated)}
        wanted = {
            claim.metadata.namespace
            for claim, allocated in in_use
            if (namespace or allocated.node in by_name)
            and may_be_suspended(claim, allocated, by_name.get(allocated.node))
        }
        pods = await self._pods_in(needed) + await self._pods_if_visible(wanted - needed)
        users_of: dict[str, list[Pod]] = {}
        for pod in pods:
            for key in pod.used_claim_keys():
                users_of.setdefault(key, []).append(pod)
        return [
            holder
            for claim, allocated in in_use
            for holder in holders_of(
                claim, allocated, users_of.get(claim.key, ()), by_name.get(allocated.node)
            )
        ]

    async def gpu_nodes(self) -> list[GpuNode]:
        try:
            nodes, _ = await self.client.list(resources.GPU_NODES)
        except NotFoundError as error:
            raise InputError(NOT_INSTALLED) from error
        if self.flags.selector:
            selected, _ = await self.client.list(resources.NODES, labels=self.flags.selector)
            chosen = {node.key for node in selected}
            nodes = [node for node in nodes if node.key in chosen]
        return nodes

    async def _taint_rules(self) -> TaintRules:
        with unless_forbidden():
            served = await self.client.first_served(resources.TAINT_RULES)
            rules = (await self.client.list(served))[0] if served else []
            classes = (await self.client.list(resources.CLASSES))[0] if rules else []
            return TaintRules(rules, {device_class.key: device_class for device_class in classes})
        text.warn(
            "device taints are left out: they need `list` on DeviceTaintRules and DeviceClasses"
        )
        return TaintRules()

    async def _closures(self) -> dict[str, str | None]:
        with unless_forbidden():
            nodes, _ = await self.client.list(resources.NODES, labels=self.flags.selector or "")
            return {node.key: why_closed(node) for node in nodes}
        text.warn("drained nodes are not marked: that needs `list` on nodes")
        return {}

    async def overview(self, *, with_closures: bool = False) -> tuple[list[GpuNode], list[GpuView]]:
        """The nodes and their GPUs. `with_closures` also reads device taints and closed Nodes."""
        try:
            nodes = await self.gpu_nodes()
            holders = await self.holders(nodes=nodes)
        except RefusedError as error:
            if error.status == FORBIDDEN:
                raise NoOverviewError(
                    f"this needs to list GpuNodes and all ResourceClaims: {error}"
                ) from error
            raise
        by_node: dict[str, list[Holder]] = {}
        for holder in holders:
            by_node.setdefault(holder.node, []).append(holder)
        rules = await self._taint_rules() if with_closures else TaintRules()
        closures = await self._closures() if with_closures else {}
        views: list[GpuView] = []
        for node in nodes:
            views += views_of(node, by_node.get(node.key, ()), rules, closures.get(node.key))
        return nodes, views

    async def targets(self, *, with_closures: bool = False) -> list[GpuView]:
        """The GPUs that the command names: NODE, or NODE/GPU with the GPU's index, name or UUID."""
        _, views = await self.overview(with_closures=with_closures)
        node, slash, wanted = self.flags.target.partition("/")
        on_node = [view for view in views if view.node.key == node]
        if not on_node:
            raise InputError(f"node {node} has no GPUs; `kubectl gpu list` shows those that do")
        found = [v for v in on_node if not slash or v.is_called(wanted)]
        if not found or (slash and len(found) > 1):
            listed = ", ".join(f"{view.gpu.index} ({view.gpu.name})" for view in on_node)
            raise InputError(f"{wanted!r} does not name one GPU of node {node}, which has {listed}")
        return found
