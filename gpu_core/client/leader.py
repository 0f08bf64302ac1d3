"""Leader election on a Lease.

The library's elector goes on leading while the server is unreachable. This one counts its term
from before each renewal was sent, on a clock that runs while the process is frozen.
"""

import contextlib
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import anyio
import structlog

from gpu_core.client.client import Client
from gpu_core.client.errors import ConflictError, KubeError
from gpu_core.client.resources import LEASES
from gpu_core.k8s.objects import Unparsed

log = structlog.get_logger()


class NotLeaderError(KubeError):
    """A write was stopped because the term may be over."""


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Elector:
    """Wins and keeps the lease. A term ends a third of its time before another could take it."""

    def __init__(self, client: Client, key: str, identity: str, lease_seconds: int) -> None:
        self._client = client
        self._key = key
        self._identity = identity
        self._lease_seconds = lease_seconds
        self._retry_seconds = lease_seconds / 8
        self._term_ends = 0.0
        self._seen = ("", 0.0)
        self.problem: str | None = "the Lease has not been read yet"

    @property
    def leading(self) -> bool:
        return _now() < self._term_ends

    def check(self) -> None:
        if not self.leading:
            raise NotLeaderError("this replica's lease may have passed on")

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` afresh for each term, and cancels it when the term ends."""
        try:
            while True:
                while not await self._claim():
                    await anyio.sleep(self._retry_seconds)
                log.info("became the leader", identity=self._identity)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(lead)
                    await self._hold()
                    tasks.cancel_scope.cancel()
                log.warning("lost the lease", identity=self._identity)
        finally:
            with anyio.move_on_after(2, shield=True), contextlib.suppress(KubeError):
                await self._resign()

    async def _hold(self) -> None:
        while self.leading:
            await anyio.sleep(self._retry_seconds)
            # A term that has lapsed is never revived: another leader may have come and gone.
            if self.leading:
                with anyio.move_on_after(self._term_ends - _now()):
                    await self._claim(renewing=True)

    async def _claim(self, *, renewing: bool = False) -> bool:
        started = _now()
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        term = self._lease_seconds
        spec = {"holderIdentity": self._identity, "renewTime": stamp, "leaseDurationSeconds": term}
        try:
            lease = await self._client.get(LEASES, self._key)
            self.problem = None
            if lease is None:
                namespace, _, name = self._key.partition("/")
                metadata = {"namespace": namespace, "name": name}
                body = {"kind": "Lease", "metadata": metadata, "spec": spec}
                await self._client.create(LEASES, body)
            elif self._is_ours(lease) or (not renewing and self._has_lapsed(lease)):
                await self._update(lease, spec)
            else:
                self._term_ends = 0
                return False
        except KubeError as error:
            log.warning("lease was not updated", error=str(error))
            if not isinstance(error, ConflictError):
                self.problem = f"the Lease cannot be used: {error}"
            return False
        if renewing and not self.leading:
            return False
        self._term_ends = started + term * 2 / 3
        return True

    def _is_ours(self, lease: Unparsed) -> bool:
        return bool((lease.spec or {}).get("holderIdentity") == self._identity)

    def _has_lapsed(self, lease: Unparsed) -> bool:
        """Judged by how long we have seen it unchanged, since clocks differ between machines."""
        if self._seen[0] != lease.metadata.resource_version:
            self._seen = (lease.metadata.resource_version, _now())
        spec = lease.spec or {}
        duration = spec.get("leaseDurationSeconds") or self._lease_seconds
        return not spec.get("holderIdentity") or _now() - self._seen[1] > duration

    async def _update(self, lease: Unparsed, spec: dict[str, Any]) -> None:
        body = {"metadata": {"resourceVersion": lease.metadata.resource_version}, "spec": spec}
        await self._client.patch(LEASES, self._key, body)

    async def _resign(self) -> None:
        self._term_ends = 0
        lease = await self._client.get(LEASES, self._key)
        if lease and self._is_ours(lease):
            await self._update(lease, {"holderIdentity": None})
