"""A queue of keys to reconcile."""

import heapq
import random
from collections import Counter
from collections.abc import Awaitable, Callable

import anyio
import structlog

from gpu_core.client.errors import ConflictError, KubeError, NotFoundError
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

_SPARE_TIMERS = 1000

Rank = tuple[float, ...]
Reconcile = Callable[[str], Awaitable[float | None]]
"""Returns the seconds after which to look again, or None. An exception is retried with backoff."""


def _namespace(key: str) -> str:
    return key.rpartition("/")[0]


class _Timers:
    """Calls `on_due` with each key at its time. One task serves them all, as there are thousands."""

    def __init__(self, on_due: Callable[[str], None]) -> None:
        self._on_due = on_due
        self._due_at: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        """It also holds cancelled timers, which `_due_at` does not."""
        self._sooner = Wakeup()

    def start(self, key: str, seconds: float) -> None:
        if len(self._heap) > 2 * len(self._due_at) + _SPARE_TIMERS:
            self._heap = sorted((at, waiting) for waiting, at in self._due_at.items())
        at = self._due_at[key] = anyio.current_time() + seconds
        if not self._heap or at < self._heap[0][0]:
            self._sooner.set()
        heapq.heappush(self._heap, (at, key))

    def cancel(self, key: str) -> None:
        self._due_at.pop(key, None)

    async def run(self) -> None:
        while True:
            self._sooner.clear()
            while self._heap and self._heap[0][0] <= anyio.current_time():
                at, key = heapq.heappop(self._heap)
                if self._due_at.get(key) == at:
                    del self._due_at[key]
                    self._on_due(key)
            with anyio.move_on_at(self._heap[0][0] if self._heap else None):
                await self._sooner.wait()


class WorkQueue:
    """Hands keys to workers. A key is queued once, and handled by one worker at a time.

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
        self._timers = _Timers(self.add)
        self._failures: dict[str, int] = {}
        self._changed = Wakeup()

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
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._timers.run)
            while True:
                self._changed.clear()
                while len(self._active) < 2 * workers and (key := self._take(workers)):
                    tasks.start_soon(self._work, reconcile, key)
                await self._changed.wait()

    async def _work(self, reconcile: Reconcile, key: str) -> None:
        self._timers.cancel(key)
        delay = await self._attempt(reconcile, key)
        self._active.remove(key)
        self._workers -= Counter([_namespace(key)])
        self._changed.set()
        if key in self._queued:
            self._push(key)
        elif delay is not None:
            self._timers.start(key, delay)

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
