"""A local copy of one resource, kept current by list and watch."""

import contextlib
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Generic

import anyio
import structlog

from gpu_core.client.client import Client, Page
from gpu_core.client.errors import KubeError, NotFoundError, RefusedError
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.objects import KubeObject
from gpu_core.runtime.steps import Steps, finish
from gpu_core.runtime.tasks import gather
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

EXPIRED = 410
_LOOK_AGAIN_SECONDS = 10


def _version(item: KubeObject) -> int:
    return int(item.metadata.resource_version)


class Store(Generic[T]):
    """Objects by key. It never goes back in time, so a write's reply can go in ahead of the watch."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}
        self._handlers: list[Callable[[T | None, T | None], None]] = []

    def get(self, key: str) -> T | None:
        return self.items.get(key)

    def subscribe(self, handler: Callable[[T | None, T | None], None]) -> None:
        """`handler(old, new)` runs at once on each change, in the order of subscription.

        Both objects have the same UID.
        """
        self._handlers.append(handler)

    def _notify(self, key: str, old: T | None, new: T | None) -> None:
        for handler in self._handlers:
            try:
                handler(old, new)
            except Exception:
                # The object would be there for the next process too, so ending would not help.
                log.exception("handler failed", key=key)

    def put(self, new: T) -> None:
        old = self.items.get(new.key)
        if old is None or _version(old) < _version(new):
            self._set(new)

    def _set(self, new: T) -> None:
        key = new.key
        old = self.items.get(key)
        if old is not None and old.metadata.uid != new.metadata.uid:
            self.remove(old)
            old = None
        self.items[key] = new
        self._notify(key, old, new)

    def refresh(self, reply: T) -> None:
        """Takes a reply from the server, unless the watch has meanwhile seen the object go."""
        old = self.items.get(reply.key)
        if old is not None and old.metadata.uid == reply.metadata.uid:
            self.put(reply)

    def remove(self, gone: KubeObject) -> None:
        old = self.items.get(gone.key)
        if old is not None and old.metadata.uid == gone.metadata.uid:
            del self.items[gone.key]
            self._notify(gone.key, old, None)


class Informer(Store[T]):
    """Follows the server. An object that it cannot read stays as it was last read.

    `trim` cuts each object down to what is worth keeping.
    """

    def __init__(
        self,
        client: Client,
        resource: Resource[T],
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
        trim: Callable[[T], T] = lambda item: item,
    ) -> None:
        super().__init__()
        self._client = client
        self._resource = resource
        self._scope: dict[str, Any] = {"namespace": namespace, "fields": fields, "labels": labels}
        self._trim = trim
        self._version = ""
        self._written_while_listing: set[str] | None = None
        self.synced = Wakeup()
        self.is_following = False
        """Whether it has the list, and is watching for changes to it."""

    def put(self, new: T) -> None:
        super().put(self._trim(new))

    def refresh(self, reply: T) -> None:
        if self._written_while_listing is not None:
            self._written_while_listing.add(reply.key)
        super().refresh(reply)

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                if failures and self._version and await self._server_went_back():
                    self._version = ""
                await self.follow()
                failures = 0
            except KubeError as error:
                if isinstance(error, RefusedError) and error.status == EXPIRED:
                    self._version = ""
                else:
                    log.warning("watch failed", resource=self._resource.plural, error=str(error))
                if isinstance(error, NotFoundError) or "Too large resource version" in str(error):
                    self._version = ""
                failures += 1
            except Exception:
                log.exception("watch failed", resource=self._resource.plural)
                self._version = ""
                failures += 1
            self.is_following = False
            await anyio.sleep(min(5, 0.05 * 2 ** min(failures, 8)) * random.uniform(0.5, 1))
            # After a failure, only an event or a new list shows that the server answers again.
            self.is_following = not failures

    def has_followed_to(self, item: KubeObject) -> bool:
        """Whether all changes up to this version of an object have been taken in."""
        return int(self._version or 0) >= _version(item)

    async def load(self) -> None:
        """Lists once, for a program that needs no watch. Raises KubeError."""
        await self._list()

    async def load_namespace(self, namespace: str) -> None:
        """The same, for a user who may list only one namespace."""
        self._scope["namespace"] = namespace
        await self.load()

    async def _server_went_back(self) -> bool:
        """Whether etcd was restored from a backup. A watch from a future version stays silent."""
        pages = self._client.pages(self._resource, **self._scope, size="1")
        async with contextlib.aclosing(pages):
            return int((await anext(pages)).version) < int(self._version)

    async def follow(self) -> None:
        """Takes in changes until the server ends the watch. Raises KubeError."""
        if not self._version:
            await self._list()
            self.is_following = True
        events = self._client.watch(self._resource, self._version, **self._scope)
        async for kind, item in events:
            self.is_following = True
            if kind == "DELETED":
                self.remove(item)
            elif kind != "BOOKMARK" and isinstance(item, self._resource.model):
                self.put(item)
            self._version = item.metadata.resource_version
            await self._client.pacer.breathe()

    async def _list(self) -> None:
        client, listed, written = self._client, set[str](), set[str]()
        pages = client.pages(self._resource, **self._scope, trim=self._trim)
        self._written_while_listing = written
        try:
            page: Page[T] | None = await anext(pages)
            while page:
                version = page.version
                listed.update(item.key for item in page.items)
                listed.update(item.key for item in page.unreadable)
                taking = client.pacer.run(self._take_listed(page.items, written))
                # The server makes the next page while the handlers take this one.
                page, _ = await gather(anext(pages, None), taking)
        finally:
            self._written_while_listing = None
        await client.pacer.run(self._keep_only(listed))
        self._version = version
        self.synced.set()

    def _take_listed(self, items: Iterable[T], written: Collection[str]) -> Steps[None]:
        """The list wins even with a lower version, unless we have written since asking for it."""
        for item in items:
            old = self.items.get(item.key)
            if item.key in written:
                super().put(item)
            elif old is None or _version(old) != _version(item):
                self._set(item)
            yield

    def _keep_only(self, keys: set[str]) -> Steps[None]:
        for key in self.items.keys() - keys:
            self.remove(self.items[key])
            yield


class OptionalInformer(Informer[T]):
    """Follows a resource that the server may lack, gain, or move to another version."""

    def __init__(self, client: Client, versions: Sequence[Resource[T]]) -> None:
        super().__init__(client, versions[0])
        self._versions = versions
        self.is_served = False

    async def _find_version(self) -> bool:
        served = await self._client.first_served(self._versions, self._scope["namespace"])
        self._resource, self.is_served = served or self._resource, served is not None
        return self.is_served

    async def load(self) -> None:
        if await self._find_version():
            await super().load()

    async def follow(self) -> None:
        if not self._version and not await self._find_version():
            finish(self._keep_only(set()))
            self.synced.set()
            await anyio.sleep(_LOOK_AGAIN_SECONDS)
            return
        try:
            await super().follow()
        except NotFoundError:
            self._version = ""


class Index(Generic[T]):
    """Finds a store's objects by something other than their key."""

    def __init__(self, store: Store[T], values: Callable[[T], Iterable[str | None]]) -> None:
        self._values = values
        self._found: dict[str, dict[str, T]] = {}
        store.subscribe(self._on_change)

    def _on_change(self, old: T | None, new: T | None) -> None:
        if old:
            for value in filter(None, set(self._values(old))):
                del self._found[value][old.key]
                if not self._found[value]:
                    del self._found[value]
        if new:
            for value in filter(None, self._values(new)):
                self._found.setdefault(value, {})[new.key] = new

    def __getitem__(self, value: str) -> list[T]:
        return list(self._found.get(value, {}).values())

    def count(self, value: str) -> int:
        return len(self._found.get(value, ()))
