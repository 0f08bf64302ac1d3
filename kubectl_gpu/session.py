"""A command's flags, and the small reads that most commands make."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_core import names
from gpu_core.api.budget import STANDING_NAME, Standing
from gpu_core.api.inventory import GpuNode
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import NotFoundError, RefusedError
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass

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


@dataclass(frozen=True)
class Session:
    """One run of a command: its flags, and what it reads of the cluster."""

    client: Client
    flags: argparse.Namespace

    @property
    def namespace(self) -> str:
        return str(self.flags.namespace or self.client.transport.context.namespace)

    def within(self, namespace: str) -> "Session":
        return Session(
            self.client, argparse.Namespace(**vars(self.flags) | {"namespace": namespace})
        )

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

    async def standings(self, namespace: str = "") -> dict[str, Standing]:
        """By namespace, those that the user may list."""
        listed = await self.visible(resources.STANDINGS, namespace)
        return {item.metadata.namespace: item.status for item in listed}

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
