"""Kubernetes events, sent in the background so that they never delay the work they report."""

import time
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any

import anyio
import structlog

from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.client.resources import EVENTS
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import KubeObject
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

_REPEAT_SECONDS = 600
_LIMIT = 10_000
_MAX_MESSAGE = 1024
_GIVE_WAY_SECONDS = 5
_LOOK_AGAIN_SECONDS = 0.1


def timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


class Recorder:
    """Records events: none twice within ten minutes, and none that it cannot keep up with."""

    def __init__(self, client: Client, component: str, clock: Clock | None = None) -> None:
        self._client = client
        self._component = component
        self._clock = clock or Clock()
        self._unsent: deque[tuple[float, dict[str, Any]]] = deque()
        """Each with the time at which it was recorded."""
        self._unsent_warnings = 0
        self._recorded = Wakeup()
        self._sent_at: dict[int, float] = {}

    def note(self, target: KubeObject, reason: str, message: str) -> None:
        self._record("Normal", target, reason, message)

    def warn(self, target: KubeObject, reason: str, message: str) -> None:
        self._record("Warning", target, reason, message)

    def _record(self, level: str, target: KubeObject, reason: str, message: str) -> None:
        """`target` is a pod, or a node if it has no namespace."""
        meta, now = target.metadata, self._clock.now()
        identity = hash((meta.uid, target.key, reason, message))
        if now - self._sent_at.get(identity, -_REPEAT_SECONDS) < _REPEAT_SECONDS:
            return
        self._sent_at[identity] = now
        if len(self._sent_at) > _LIMIT:
            del self._sent_at[next(iter(self._sent_at))]
        involved = {"apiVersion": "v1", "kind": "Pod" if meta.namespace else "Node"}
        involved |= {"name": meta.name, "namespace": meta.namespace, "uid": meta.uid}
        name = f"{meta.name[:200].rstrip('.-')}.{time.time_ns():x}"
        event = {
            "kind": "Event",
            "metadata": {"name": name, "namespace": meta.namespace or "default"},
            "involvedObject": involved,
            "type": level,
            "reason": reason,
            "message": printable(message)[:_MAX_MESSAGE],
            "source": {"component": self._component},
            "firstTimestamp": timestamp(self._clock.wall()),
            "lastTimestamp": timestamp(self._clock.wall()),
            "count": 1,
        }
        if len(self._unsent) < _LIMIT:
            self._unsent.append((now, event))
            self._unsent_warnings += 1 if level == "Warning" else 0
            self._recorded.set()

    def _can_wait(self) -> bool:
        recorded_at, _ = self._unsent[0]
        return not self._unsent_warnings and self._clock.now() < recorded_at + _GIVE_WAY_SECONDS

    async def run(self, is_busy: Callable[[], bool] = lambda: False) -> None:
        """Sends them in order. While `is_busy`, they wait for a few seconds, unless one is a warning."""
        while True:
            if not self._unsent:
                self._recorded.clear()
                await self._recorded.wait()
            while is_busy() and self._can_wait():
                await anyio.sleep(_LOOK_AGAIN_SECONDS)
            _, event = self._unsent.popleft()
            self._unsent_warnings -= 1 if event["type"] == "Warning" else 0
            try:
                await self._client.create(EVENTS, event)
            except KubeError as error:
                if "being terminated" not in str(error):
                    log.warning("event was not recorded", reason=event["reason"], error=str(error))
