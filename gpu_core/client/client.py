"""A small typed client: reads decode into slim models, and writes are patches."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import anyio
import structlog
from pydantic import BaseModel

from gpu_core.client.decoding import decode, item_spans, list_metadata
from gpu_core.client.errors import NotFoundError, UnreadableError, error_for
from gpu_core.client.resources import PODS, Resource, T
from gpu_core.client.transport import Transport
from gpu_core.k8s.objects import KubeObject
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps

log = structlog.get_logger()

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_WATCH_SECONDS = 240
_PAGE = "500"
_SLICE_SECONDS = 0.02


class _Event(BaseModel, Generic[T]):
    type: str
    object: T


@dataclass
class Page(Generic[T]):
    """One page of a list, decoded."""

    items: list[T] = field(default_factory=list)
    unreadable: list[KubeObject] = field(default_factory=list)
    """These exist, and only their metadata is known."""
    version: str = ""
    next_token: str = ""


class Client:
    """Calls the API server. Long answers are decoded in slices, between which other work runs."""

    def __init__(
        self,
        transport: Transport,
        before_write: Callable[[], None] = lambda: None,
        clock: Clock | None = None,
    ) -> None:
        self.transport = transport
        self.pacer = Pacer((clock or Clock()).cpu, _SLICE_SECONDS)
        self._before_write = before_write
        """May raise to stop a write; a leader checks its lease here."""

    async def get(self, resource: Resource[T], key: str) -> T | None:
        try:
            body = await self.transport.request("GET", resource.path(key))
        except NotFoundError:
            return None
        return decode(resource.model, body)

    async def first_served(
        self, versions: Sequence[Resource[T]], namespace: str = ""
    ) -> Resource[T] | None:
        for resource in versions:
            with contextlib.suppress(NotFoundError):
                await self.transport.request(
                    "GET", resource.collection(namespace), query={"limit": "1"}
                )
                return resource
        return None

    async def pages(
        self,
        resource: Resource[T],
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
        size: str = _PAGE,
        trim: Callable[[T], T] = lambda item: item,
    ) -> AsyncGenerator[Page[T]]:
        """`trim` gets each object as soon as it is read, so that a whole page of them is never held."""
        query = {"fieldSelector": fields, "labelSelector": labels, "limit": size}
        while True:
            text = await self.transport.request(
                "GET", resource.collection(namespace), query=query, accept=resource.form("List")
            )
            page = await self.pacer.run(_read_page(resource, text, trim))
            yield page
            if not page.next_token:
                return
            query["continue"] = page.next_token

    async def list(
        self, resource: Resource[T], *, namespace: str = "", fields: str = "", labels: str = ""
    ) -> tuple[list[T], str]:
        """The objects as the server has them now, and the version to watch from."""
        pages = self.pages(resource, namespace=namespace, fields=fields, labels=labels)
        listed = [page async for page in pages]
        return [item for page in listed for item in page.items], listed[-1].version

    async def watch(
        self,
        resource: Resource[T],
        version: str,
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
    ) -> AsyncIterator[tuple[str, T | KubeObject]]:
        """Yields (type, object). An object that cannot be read comes with its metadata only."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
            "fieldSelector": fields,
            "labelSelector": labels,
        }
        event_model: Any = _Event.__class_getitem__(resource.model)
        path = resource.collection(namespace)
        async for line in self.transport.lines(path, query, _WATCH_SECONDS + 15, resource.form()):
            if line.startswith(b'{"type":"ERROR"'):
                status = json.loads(line)["object"]
                raise error_for(status.get("code", 500), status.get("message", ""))
            try:
                event = decode(event_model, line)
            except UnreadableError as error:
                event = decode(_Event[KubeObject], line)
                if event.type != "BOOKMARK":
                    _report(resource, event.object, error)
            yield event.type, event.object

    async def write(
        self, method: str, path: str, body: object, content_type: str = "application/json"
    ) -> bytes:
        return await self.transport.request(
            method, path, body=body, content_type=content_type, before_send=self._before_write
        )

    async def try_patching(self, path: str, body: object) -> None:
        """A dry run, which raises what `patch` would."""
        await self.transport.request(
            "PATCH", path, query={"dryRun": "All"}, body=body, content_type=MERGE
        )

    async def create(self, resource: Resource[T], body: dict[str, Any]) -> T:
        path = resource.collection(body["metadata"].get("namespace", ""))
        answer = await self.write("POST", path, {"apiVersion": resource.api_version, **body})
        return decode(resource.model, answer)

    async def try_creating(self, resource: Resource[T], body: dict[str, Any]) -> bytes:
        """A dry run, which raises what `create` would, or returns what it would store."""
        path = resource.collection(body["metadata"].get("namespace", ""))
        body = {"apiVersion": resource.api_version, **body}
        return await self.transport.request("POST", path, query={"dryRun": "All"}, body=body)

    async def patch(
        self,
        resource: Resource[T],
        key: str,
        body: object,
        *,
        subresource: str = "",
        content_type: str = MERGE,
    ) -> T:
        answer = await self.write("PATCH", resource.path(key, subresource), body, content_type)
        return decode(resource.model, answer)

    async def delete(
        self, resource: Resource[T], target: KubeObject, *, grace_seconds: int | None = None
    ) -> None:
        with contextlib.suppress(NotFoundError):
            options = _delete_options(target, grace_seconds)
            await self.write("DELETE", resource.path(target.key), options)

    async def evict(
        self, pod: KubeObject, *, dry_run: bool = False, grace_seconds: int | None = None
    ) -> None:
        """Raises DisruptionBudgetError while a disruption budget forbids it, or two cover the pod."""
        meta = pod.metadata
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name, "namespace": meta.namespace},
            "deleteOptions": {
                **_delete_options(pod, grace_seconds),
                "dryRun": ["All"] if dry_run else [],
            },
        }
        # Admission webhooks learn of a dry run only from the URL.
        query = {"dryRun": "All"} if dry_run else {}
        path = PODS.path(pod.key, "eviction")
        with contextlib.suppress(NotFoundError):
            await self.transport.request(
                "POST", path, query=query, body=body, before_send=self._before_write
            )


def _delete_options(target: KubeObject, grace_seconds: int | None) -> dict[str, object]:
    grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
    return {"preconditions": {"uid": target.metadata.uid}, **grace}


def _report(resource: Resource[T], item: KubeObject, error: UnreadableError) -> None:
    log.error("object is unreadable", resource=resource.plural, key=item.key, error=str(error))


def _read_page(resource: Resource[T], listed: bytes, trim: Callable[[T], T]) -> Steps[Page[T]]:
    page, spans = Page[T](), []
    for start, end in item_spans(listed):
        spans.append((start, end))
        text = listed[start:end]
        try:
            page.items.append(trim(decode(resource.model, text)))
        except UnreadableError as error:
            page.unreadable.append(decode(KubeObject, text))
            _report(resource, page.unreadable[-1], error)
        yield
    metadata = list_metadata(listed, spans)
    page.version, page.next_token = metadata["resourceVersion"], metadata.get("continue", "")
    return page


@contextlib.asynccontextmanager
async def connect(
    user_agent: str,
    kubeconfig: str | None = None,
    context: str | None = None,
    before_write: Callable[[], None] = lambda: None,
) -> AsyncIterator[Client]:
    transport = Transport(kubeconfig, context, user_agent)
    await transport.open()
    try:
        yield Client(transport, before_write)
    finally:
        with anyio.CancelScope(shield=True):
            await transport.close()
