"""Asks the controller what a tenant may not read for themselves, and whether it runs at all."""

from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus

import anyio

from gpu_core import names
from gpu_core.api import overview
from gpu_core.api.overview import NodeOverview, Overview
from gpu_core.api.usage import NodeUsage
from gpu_core.client import resources
from gpu_core.client.decoding import decode
from gpu_core.client.errors import KubeError, RefusedError, UnavailableError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass, Unparsed
from kubectl_gpu import text
from kubectl_gpu.session import Session, unless_forbidden

_PATIENCE_SECONDS = 30
_RETRY_SECONDS = 0.25
_TRIES_WITH_NO_ANSWER = 4
DOWN = "the GPU controller is not running, so teams' figures, places and reasons are from before"


class UnansweredError(InputError):
    """The controller has not told the tenant. The message says why."""


def is_down(lease: Unparsed, now: datetime) -> bool:
    """Twice the lease's time allows for a failover, and for this machine's clock being a little off."""
    spec = lease.spec or {}
    if not (spec.get("holderIdentity") and spec.get("renewTime")):
        return True
    silence = (now - datetime.fromisoformat(spec["renewTime"])).total_seconds()
    return bool(silence > 2 * spec.get("leaseDurationSeconds", 0))


class Controller:
    """The controller, as the session's namespace reaches it through the API server."""

    def __init__(self, session: Session, classes: Mapping[str, DeviceClass]) -> None:
        self._session = session
        annotations = classes.get(names.GPU_CLASS, DeviceClass()).metadata.annotations
        self._service = annotations.get(names.TENANT_SERVICE, "")
        self._token = ""

    @classmethod
    async def of(cls, session: Session) -> "Controller":
        return cls(session, {item.key: item for item in await session.visible(resources.CLASSES)})

    async def lease(self) -> Unparsed | None:
        """None if it is not known."""
        if self._service:
            with unless_forbidden():
                key = f"{self._service.partition('/')[0]}/{names.CONTROLLER}"
                return await self._session.client.get(resources.LEASES, key)
        return None

    async def _once(self, path: str) -> list[bytes] | None:
        """None if it is worth asking again."""
        session = self._session
        query = {"namespace": session.namespace, "token": self._token}
        path = resources.SERVICES.path(self._service, "proxy") + path
        try:
            body = await session.client.transport.request(
                "GET", path, query=query, seconds=_PATIENCE_SECONDS
            )
        except RefusedError as error:
            if error.status == overview.NEEDS_TOKEN:
                self._token = (await session.standing(session.namespace)).token or ""
            elif error.status != overview.NOT_THE_LEADER:
                raise
            return None
        return body.splitlines()

    async def _until_answered(self, path: str) -> list[bytes]:
        """The API server picks a replica at random, and one of them may be down."""
        failures = 0
        while True:
            try:
                if (lines := await self._once(path)) is not None:
                    return lines
            except UnavailableError:
                if (failures := failures + 1) == _TRIES_WITH_NO_ANSWER:
                    raise
            await anyio.sleep(_RETRY_SECONDS)

    async def _ask(self, path: str) -> list[bytes]:
        if not self._service:
            raise UnansweredError(
                f"the DeviceClass {names.GPU_CLASS} cannot be read, or the driver is too old to tell"
            )
        try:
            with anyio.move_on_after(_PATIENCE_SECONDS):
                return await self._until_answered(path)
        except KubeError as error:
            if isinstance(error, RefusedError) and error.status == HTTPStatus.FORBIDDEN:
                raise UnansweredError(
                    f"you need the role view in {self._session.namespace}, and to be among the "
                    "chart's rbac.sizeReaders"
                ) from error
            raise UnansweredError(f"the GPU controller does not answer: {error}") from error
        raise UnansweredError(
            f"the GPU controller has not answered for the namespace {self._session.namespace} in "
            f"{_PATIENCE_SECONDS} s"
        )

    async def overview(self) -> Overview:
        first, *nodes = await self._ask(overview.OVERVIEW_PATH)
        told = tuple(decode(NodeOverview, line) for line in nodes)
        return decode(Overview, first).model_copy(update={"nodes": told})

    async def usage(self) -> list[NodeUsage]:
        return [decode(NodeUsage, line) for line in await self._ask(overview.USAGE_PATH)]


async def warn_if_down(session: Session) -> None:
    lease = await (await Controller.of(session)).lease()
    if lease and is_down(lease, datetime.now(UTC)):
        text.warn(f"{DOWN}; an administrator can run `kubectl gpu doctor`")
