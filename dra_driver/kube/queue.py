"""A priority queue of keys. A key is queued once, and handled by one worker at a time."""

import asyncio
import heapq
import random
from collections.abc import Awaitable, Callable

import anyio
import structlog

from dra_driver.kube.errors import ConflictError, KubeError, NotFoundError

log = structlog.get_logger()

Rank = tuple[float, ...]
Reconcile = Callable[[str], Awaitable[float | None]]
"""Returns the seconds after which to look again, or None. An exception is retried with backoff."""


class WorkQueue:
    def __init__(self, rank: Callable[[str], Rank] = lambda _: ()) -> None:
        self._rank = rank
        self._heap: list[tuple[Rank, str]] = []
        self._queued: set[str] = set()
        self._active: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}
        self._available = asyncio.Semaphore(0)

    @property
    def idle(self) -> bool:
        return not self._queued and not self._active

    def add(self, key: str) -> None:
        if key not in self._queued:
            self._queued.add(key)
            if key not in self._active:
                self._push(key)

    def _push(self, key: str) -> None:
        heapq.heappush(self._heap, (self._rank(key), key))
        self._available.release()

    async def run(self, reconcile: Reconcile, workers: int) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(workers):
                    tasks.start_soon(self._work, reconcile)
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _work(self, reconcile: Reconcile) -> None:
        while True:
            await self._available.acquire()
            _, key = heapq.heappop(self._heap)
            self._queued.remove(key)
            self._active.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._attempt(reconcile, key)
            self._active.remove(key)
            if key in self._queued:
                self._push(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # a run of keys that need no I/O must not starve the watches

    async def _attempt(self, reconcile: Reconcile, key: str) -> float | None:
        try:
            delay = await reconcile(key)
        except (ConflictError, NotFoundError) as error:
            log.debug("acted on stale state", key=key, error=str(error))
        except KubeError as error:
            log.warning("reconcile failed", key=key, error=str(error))
        except Exception:
            log.exception("reconcile failed", key=key)
        else:
            self._failures.pop(key, None)
            return delay
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        return min(30.0, 0.02 * 2.0 ** min(failures, 12)) * random.uniform(0.5, 1)
