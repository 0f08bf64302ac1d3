"""Answers the kubelet's calls about one claim, within the time that the kubelet allows."""

import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup

from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError, TransientError
from dra_driver.plugin import metrics
from dra_driver.plugin.claims import ClaimReader
from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.preparer import Preparer
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.inventory import PrepareFailure
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.client.resources import CLAIMS
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

T = TypeVar("T")

# The kubelet waits 45 s, and after a failure lets over a minute pass before it asks again.
PATIENCE_SECONDS = 35.0
# Only so early in that time is there room for other work before the prepare.
_EARLY_SECONDS = 5.0


@dataclass(frozen=True)
class Prepared:
    """What the kubelet is told of a claim that is ready."""

    claim: PreparedClaim
    share_ids: dict[tuple[str, str], str | None]
    """By request and device. kube-scheduler gives one to each share that it allocates."""


async def _outcome(work: Awaitable[T]) -> T | Exception:
    """A failure is for the kubelet to see, and must not end the task group."""
    try:
        return await work
    except Exception as error:
        return error


async def _result(task: anyio.TaskHandle[T | Exception]) -> T:
    if isinstance(outcome := await task, Exception):
        raise outcome
    return outcome


@dataclass(eq=False)
class PrepareRetrier:
    """Prepares and unprepares claims for the kubelet, and tries again what may pass.

    The work runs in `tasks`, because a caller's deadline cancels its handler through any shield.
    """

    _reader: ClaimReader
    _client: Client
    _node_pods: NodePods
    _preparer: Preparer
    _tasks: TaskGroup
    _started: Wakeup
    _on_trouble: Callable[[], None]
    _on_change: Callable[[], None]
    _before_prepare: Callable[[PreparedClaim], Awaitable[None]]
    _running: dict[str, anyio.TaskHandle[Prepared | Exception]] = field(
        init=False, default_factory=dict
    )
    failures: dict[str, PrepareFailure] = field(init=False, default_factory=dict)

    async def prepare(self, uid: str, key: str) -> Prepared:
        if uid not in self._running:
            self._running[uid] = self._tasks.start_soon(_outcome, self._prepare(_checked(uid), key))
        return await _result(self._running[uid])

    async def _prepare(self, uid: str, key: str) -> Prepared:
        started = time.monotonic()
        try:
            prepared = await self._keep_trying(uid, key, started + PATIENCE_SECONDS)
        except (NodeError, KubeError, OSError) as error:
            metrics.PREPARE_FAILED.observe(time.monotonic() - started)
            message, known = f"claim {key}: {error}", self.failures.get(uid)
            since = known.since if known else datetime.now(UTC).replace(microsecond=0)
            self.failures[uid] = PrepareFailure(claim_uid=uid, message=message, since=since)
            log.warning("prepare failed", claim=key, error=str(error))
            self._on_trouble()
            raise NodeError(message) from error
        finally:
            del self._running[uid]
        seconds = round(time.monotonic() - started, 4)
        metrics.PREPARED.observe(seconds)
        log.info(
            "prepared",
            claim=key,
            seconds=seconds,
            devices=[g.describe() for g in prepared.claim.grants],
        )
        self._forget_failure(uid)
        self._on_change()
        return prepared

    async def _keep_trying(self, uid: str, key: str, deadline: float) -> Prepared:
        pause = 0.05
        while True:
            try:
                return await self._attempt(uid, key, deadline)
            except (TransientError, KubeError):
                if time.monotonic() + pause > deadline:
                    raise
                self._on_trouble()
            await anyio.sleep(pause)
            pause = min(2.0, pause * 2)

    async def _attempt(self, uid: str, key: str, deadline: float) -> Prepared:
        if not self._started.is_set():
            raise TransientError("the plugin is not ready; its readiness probe says why")
        current = await self._client.get(CLAIMS, key)
        if current is None or current.metadata.uid != uid:
            raise NodeError("it no longer exists")
        claim = await self._reader.read(current)
        if deadline - time.monotonic() > PATIENCE_SECONDS - _EARLY_SECONDS:
            await self._before_prepare(claim)
        suspended = next(filter(suspension.is_suspended, self._node_pods.pods_of(key)), None)
        await self._preparer.prepare(uid, claim, suspended)
        results = current.results_of(names.DRIVER)
        return Prepared(claim, {(r.request, r.device): r.share_id for r in results})

    async def unprepare(self, uid: str, key: str) -> None:
        async def after_prepare() -> None:
            if running := self._running.get(uid):
                await running.wait()
            await self._preparer.unprepare(_checked(uid))

        try:
            await _result(self._tasks.start_soon(_outcome, after_prepare()))
        except OSError as error:
            raise NodeError(f"claim {key}: {error}") from error
        log.info("unprepared", claim=key)
        self._forget_failure(uid)
        self._on_change()

    def _forget_failure(self, uid: str) -> None:
        if self.failures.pop(uid, None):
            self._on_trouble()


def _checked(uid: str) -> str:
    """The UID becomes part of a file name."""
    if not re.fullmatch(r"[0-9A-Za-z-]{1,64}", uid):
        raise NodeError(f"{uid!r} is not a claim's UID")
    return uid
