"""A queue of keys to reconcile."""

import asyncio
import heapq
import random
from collections import Counter
from collections.abc import Awaitable, Callable

import anyio
import structlog

from gpu_core.client.errors import ConflictError, KubeError, NotFoundError

log = structlog.get_logger()

Rank = tuple[float, ...]
Reconcile = Callable[[str], Awaitable[float | None]]
"""Returns the seconds after which to look again, or None. An exception is retried with backoff."""


def _namespace(key: str) -> str:
    return key.rpartition("/")[0]


class WorkQueue:
    """A key is queued once, and handled by one worker at a time.

    Namespaces take turns, so that one tenant's backlog does not hold up another's work. Within a
    namespace the lowest rank goes first.
    """

    def __init__(self, rank: Callable[[str], Rank] = lambda _: ()) -> None:
        self._rank = rank
        self._heaps: dict[str, list[tuple[Rank, str]]] = {}
        """By namespace, in the order of their turns."""
        self._queued: set[str] = set()
        self._active: set[str] = set()
        self._workers: Counter[str] = Counter()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}
        self._changed = asyncio.Event()

    @property
    def idle(self) -> bool:
        return not self._queued and not self._active

    def add(self, key: str) -> None:
        if key not in self._queued:
            self._queued.add(key)
            if key not in self._active:
                self._push(key)

    def _push(self, key: str) -> None:
        heapq.heappush(self._heaps.setdefault(_namespace(key), []), (self._rank(key), key))
        self._changed.set()

    def _take(self, workers: int) -> str | None:
        namespace = next((name for name in self._heaps if self._workers[name] < workers), None)
        if namespace is None:
            return None
        heap = self._heaps.pop(namespace)
        _, key = heapq.heappop(heap)
        if heap:
            self._heaps[namespace] = heap
        self._queued.remove(key)
        self._active.add(key)
        self._workers[namespace] += 1
        return key

    async def run(self, reconcile: Reconcile, workers: int) -> None:
        """One namespace gets up to `workers` at a time, and all together twice as many."""
        try:
            async with anyio.create_task_group() as tasks:
                while True:
                    self._changed.clear()
                    while len(self._active) < 2 * workers and (key := self._take(workers)):
                        tasks.start_soon(self._work, reconcile, key)
                    await self._changed.wait()
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _work(self, reconcile: Reconcile, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        delay = await self._attempt(reconcile, key)
        self._active.remove(key)
        self._workers -= Counter([_namespace(key)])
        self._changed.set()
        if key in self._queued:
            self._push(key)
        elif delay is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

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
