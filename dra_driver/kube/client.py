"""A small typed client: reads decode into slim models, and writes are patches."""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Generic

import anyio
import structlog
from pydantic import BaseModel, ValidationError

from dra_driver.api.objects import KubeObject
from dra_driver.kube.errors import NotFoundError, error_for
from dra_driver.kube.resources import PODS, Resource, T
from dra_driver.kube.transport import Transport

log = structlog.get_logger()

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_WATCH_SECONDS = 240
_PAGE = "500"


class _Event(BaseModel, Generic[T]):
    type: str
    object: T


class Client:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.before_write: Callable[[], None] = lambda: None
        """May raise to stop a write; a leader checks its lease here."""

    async def get(self, resource: Resource[T], key: str) -> T | None:
        try:
            body = await self.transport.request("GET", resource.path(key))
        except NotFoundError:
            return None
        return resource.model.model_validate_json(body)

    async def first_served(self, versions: Sequence[Resource[T]]) -> Resource[T] | None:
        for resource in versions:
            with contextlib.suppress(NotFoundError):
                await self.transport.request("GET", resource.collection(), query={"limit": "1"})
                return resource
        return None

    async def list(
        self, resource: Resource[T], *, namespace: str = "", fields: str = "", labels: str = ""
    ) -> tuple[list[T], str]:
        """The objects as the server has them now, and the version to watch from."""
        items, token = [], ""
        while True:
            query = {
                "fieldSelector": fields,
                "labelSelector": labels,
                "limit": _PAGE,
                "continue": token,
            }
            path = resource.collection(namespace)
            page = json.loads(await self.transport.request("GET", path, query=query))
            items += [_decode(resource, item) for item in page["items"] or ()]
            if not (token := page["metadata"].get("continue")):
                return [item for item in items if item], page["metadata"]["resourceVersion"]

    async def watch(
        self, resource: Resource[T], version: str, *, fields: str = "", labels: str = ""
    ) -> AsyncIterator[tuple[str, T | KubeObject]]:
        """Yields (type, object). Bookmarks, and objects that cannot be read, have metadata only."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
            "fieldSelector": fields,
            "labelSelector": labels,
        }
        event_model: Any = _Event.__class_getitem__(resource.model)
        async for line in self.transport.lines(resource.collection(), query, _WATCH_SECONDS + 15):
            if not line.startswith((b'{"type":"ERROR"', b'{"type":"BOOKMARK"')):
                with contextlib.suppress(ValidationError):
                    event = event_model.model_validate_json(line)
                    yield event.type, event.object
                    continue
            raw = json.loads(line)
            if raw["type"] == "ERROR":
                raise error_for(raw["object"].get("code", 500), raw["object"].get("message", ""))
            if raw["type"] != "BOOKMARK":
                _decode(resource, raw["object"])
                raw["type"] = "DELETED"
            yield raw["type"], KubeObject.model_validate(raw["object"])

    async def write(
        self, method: str, path: str, body: object, content_type: str = "application/json"
    ) -> bytes:
        return await self.transport.request(
            method, path, body=body, content_type=content_type, before_send=self.before_write
        )

    async def create(self, resource: Resource[T], body: dict[str, Any]) -> T:
        path = resource.collection(body["metadata"].get("namespace", ""))
        answer = await self.write("POST", path, {"apiVersion": resource.api_version, **body})
        return resource.model.model_validate_json(answer)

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
        return resource.model.model_validate_json(answer)

    async def delete(self, resource: Resource[T], target: KubeObject) -> None:
        with contextlib.suppress(NotFoundError):
            options = {"preconditions": {"uid": target.metadata.uid}}
            await self.write("DELETE", resource.path(target.key), options)

    async def evict(self, pod: KubeObject, *, dry_run: bool = False) -> None:
        """Raises DisruptionBudgetError while a disruption budget forbids it."""
        meta = pod.metadata
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name, "namespace": meta.namespace},
            "deleteOptions": {"preconditions": {"uid": meta.uid}, "dryRun": ["All"] * dry_run},
        }
        with contextlib.suppress(NotFoundError):
            await self.write("POST", PODS.path(pod.key, "eviction"), body)


def _decode(resource: Resource[T], item: dict[str, Any]) -> T | None:
    """One object that cannot be read must not hide the others."""
    try:
        return resource.model.model_validate(item)
    except ValidationError as error:
        name = item.get("metadata", {}).get("name")
        log.error("object is unreadable", resource=resource.plural, name=name, error=str(error))
        return None


@contextlib.asynccontextmanager
async def connect(
    user_agent: str, kubeconfig: str | None = None, context: str | None = None
) -> AsyncIterator[Client]:
    transport = Transport(kubeconfig, context, user_agent)
    await transport.open()
    try:
        yield Client(transport)
    finally:
        with anyio.CancelScope(shield=True):
            await transport.close()
