"""Follows counters through time, and adds up the pieces of one that starts again.

Ours never fall. But a collector between us and the store may count from its own start, and a store
that merges two replicas may dip a little as it changes from one to the other. A fall to less than
half is taken for the first, and a smaller one for the second, which changes no total.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, TypeVar

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.hours.periods import Period

K = TypeVar("K")

_SHORTEST_SECONDS = 60
_MAX_SPLITS = 500


class Totals(Generic[K]):
    """What each series of one metric has counted, up to the end of the last period that was added."""

    def __init__(self, query: Callable[[str, Period], Awaitable[Mapping[K, float]]]) -> None:
        """`query` applies one of Prometheus's functions to each series, over a period."""
        self._query = query
        self._before_restarts: dict[K, float] = {}
        self._peaks: dict[K, float] = {}
        self._splits = 0
        self.first: dict[K, float] = {}
        """Each series' lowest value when it was first met."""
        self.restarts: list[Period] = []

    def values(self) -> dict[K, float]:
        return {key: self._before_restarts.get(key, 0) + peak for key, peak in self._peaks.items()}

    def _take(self, key: K, value: float, period: Period) -> None:
        peak = self._peaks.get(key, 0)
        if value < peak / 2:
            self._before_restarts[key] = self._before_restarts.get(key, 0) + peak
            self.restarts.append(period)
            peak = 0
        self._peaks[key] = max(peak, value)

    async def _add_halves(self, period: Period) -> None:
        self._splits += 1
        if self._splits > _MAX_SPLITS:
            raise InputError(
                "the counters in this Prometheus fall too often to be added up; ask for a shorter "
                "period, or have the driver scraped by a Prometheus that stores its values as they are"
            )
        middle = period.start + period.seconds // 2
        await self.add(Period(period.start, middle))
        await self.add(Period(middle, period.end))

    async def add(self, period: Period) -> None:
        highest = await self._query("max_over_time", period)
        lowest = await self._query("min_over_time", period) if highest else {}
        wide = [
            k for k, n in highest.items() if lowest.get(k, n) < max(n, self._peaks.get(k, 0)) / 2
        ]
        falls = await self._query("resets", period) if wide else {}
        fallen = {key for key in wide if falls.get(key)}
        if fallen and period.seconds > _SHORTEST_SECONDS:
            await self._add_halves(period)
            return
        last = await self._query("last_over_time", period) if fallen else {}
        for key, high in highest.items():
            low = lowest.get(key, high)
            self.first.setdefault(key, high if key in fallen else low)
            for value in (high, last.get(key, high)) if key in fallen else (low, high):
                self._take(key, value, period)
