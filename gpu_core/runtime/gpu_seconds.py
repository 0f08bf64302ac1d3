"""Counters of GPU time that can be added up exactly over any period.

Each series has the label `since`: the moment at which it began, at 0. So no series is ever reset,
by a restart or by a failover, and none has a first value of unknown origin.
"""

from collections.abc import Mapping
from dataclasses import dataclass

Labels = tuple[str, ...]
GUARANTEED, BORROWED = "guaranteed", "borrowed"
"""The values of the label `terms`, on time that is held."""

# Long enough for its last value to be scraped. Namespaces that come and go leave nothing behind.
_KEEP_SECONDS = 3600


def stamp(moment: float) -> str:
    return f"{moment:.3f}"


@dataclass(slots=True)
class _Series:
    since: str
    total: float = 0
    seen_at: float = 0


class GpuSeconds:
    """Counts GPU time by labels, and forgets a series that has long been still."""

    def __init__(self) -> None:
        self._series: dict[Labels, _Series] = {}

    def add(self, gpus: Mapping[Labels, float], seconds: float, now: float) -> None:
        """Counts these amounts of GPU for the seconds up to `now`, which is since the epoch."""
        for labels, amount in gpus.items():
            if (series := self._series.get(labels)) is None:
                series = self._series[labels] = _Series(stamp(now - seconds))
            series.total += amount * seconds
            series.seen_at = now
        for labels in [key for key, s in self._series.items() if now - s.seen_at > _KEEP_SECONDS]:
            del self._series[labels]

    def totals(self) -> dict[Labels, float]:
        """By the labels, with `since` as the last."""
        return {(*labels, series.since): series.total for labels, series in self._series.items()}
