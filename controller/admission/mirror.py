"""The webhook's copy of the objects that it would otherwise read for every pod."""

from collections.abc import Mapping
from typing import NamedTuple

import anyio

from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Index, Informer
from gpu_core.k8s.objects import DeviceClass, Unparsed

_PARAMETERS = resources.PARAMETERS["GpuClaimParameters"]


class Sizes(NamedTuple):
    """The objects that a pod's annotation could name."""

    parameters: list[Unparsed]
    classes: Mapping[str, DeviceClass]


class Mirror:
    """Answers from its watches while they are open, and otherwise asks the API server."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._classes = Informer(client, resources.CLASSES)
        self._parameters = Informer(client, _PARAMETERS)
        self._ranges = Informer(client, resources.LIMIT_RANGES)
        self._ranges_by_namespace = Index(self._ranges, lambda item: [item.metadata.namespace])

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in (self._classes, self._parameters, self._ranges):
                tasks.start_soon(informer.run)

    def sizes(self, namespace: str, name: str) -> Sizes | None:
        """The namespace's parameters of this name, and all classes.

        It is None unless one of them has that name, as it may have been created a moment ago.
        """
        if not (self._classes.is_following and self._parameters.is_following):
            return None
        if found := self._parameters.get(f"{namespace}/{name}"):
            return Sizes([found], dict(self._classes.items))
        return Sizes([], dict(self._classes.items)) if self._classes.get(name) else None

    async def limit_ranges(self, namespace: str) -> list[Unparsed]:
        if self._ranges.is_following:
            return self._ranges_by_namespace[namespace]
        return (await self.client.list(resources.LIMIT_RANGES, namespace=namespace))[0]
