"""A local copy of one resource, kept current by list and watch."""

import asyncio
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

import anyio
import structlog

from dra_driver.api.objects import KubeObject
from dra_driver.kube.client import Client
from dra_driver.kube.errors import KubeError, NotFoundError, RefusedError
from dra_driver.kube.resources import Resource, T

log = structlog.get_logger()

_EXPIRED = 410
_LOOK_AGAIN_SECONDS = 10


def _version(item: KubeObject) -> int:
    return int(item.metadata.resource_version)


class Store(Generic[T]):
    """Never goes back in time, so replies to our own writes can be put in ahead of the watch."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}
        self._handlers: list[Callable[[T | None, T | None], None]] = []

    def get(self, key: str) -> T | None:
        return self.items.get(key)

    def subscribe(self, handler: Callable[[T | None, T | None], None]) -> None:
        """`handler(old, new)` runs at once on each change. Both have the same UID."""
        self._handlers.append(handler)

    def put(self, new: T) -> None:
        old = self.items.get(new.key)
        if old is not None and _version(old) >= _version(new):
            return
        if old is not None and old.metadata.uid != new.metadata.uid:
            self.remove(old)
            old = None
        self.items[new.key] = new
        for handler in self._handlers:
            handler(old, new)

    def refresh(self, reply: T) -> None:
        """Takes a reply from the server, unless the watch has meanwhile seen the object go."""
        old = self.items.get(reply.key)
        if old is not None and old.metadata.uid == reply.metadata.uid:
            self.put(reply)

    def remove(self, gone: KubeObject) -> None:
        old = self.items.get(gone.key)
        if old is not None and old.metadata.uid == gone.metadata.uid:
            del self.items[gone.key]
            for handler in self._handlers:
                handler(old, None)

    def replace(self, items: Iterable[T]) -> None:
        listed = {item.key: item for item in items}
        for item in listed.values():
            self.put(item)
        for key in self.items.keys() - listed.keys():
            self.remove(self.items[key])


class Informer(Store[T]):
    def __init__(
        self, client: Client, resource: Resource[T], *, fields: str = "", labels: str = ""
    ) -> None:
        super().__init__()
        self._client = client
        self._resource = resource
        self._fields = fields
        self._labels = labels
        self._version = ""
        self.synced = asyncio.Event()

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                await self._follow()
                failures = 0
            except KubeError as error:
                if isinstance(error, RefusedError) and error.status == _EXPIRED:
                    self._version = ""
                else:
                    log.warning("watch failed", resource=self._resource.plural, error=str(error))
                if "Too large resource version" in str(error):
                    self._version = ""
                failures += 1
            await anyio.sleep(min(5, 0.05 * 2 ** min(failures, 8)) * random.uniform(0.5, 1))

    async def _follow(self) -> None:
        resource, fields, labels = self._resource, self._fields, self._labels
        if not self._version:
            items, self._version = await self._client.list(resource, fields=fields, labels=labels)
            self.replace(items)
            self.synced.set()
        events = self._client.watch(resource, self._version, fields=fields, labels=labels)
        async for kind, item in events:
            if kind == "DELETED":
                self.remove(item)
            elif kind != "BOOKMARK" and isinstance(item, resource.model):
                self.put(item)
            self._version = item.metadata.resource_version


class OptionalInformer(Informer[T]):
    """For a resource that the server may lack, gain, or move to another version at an upgrade."""

    def __init__(self, client: Client, versions: Sequence[Resource[T]]) -> None:
        super().__init__(client, versions[0])
        self._versions = versions

    async def _follow(self) -> None:
        if not self._version:
            served = await self._client.first_served(self._versions)
            if served is None:
                self.replace(())
                self.synced.set()
                await anyio.sleep(_LOOK_AGAIN_SECONDS)
                return
            self._resource = served
        try:
            await super()._follow()
        except NotFoundError:
            self._version = ""
