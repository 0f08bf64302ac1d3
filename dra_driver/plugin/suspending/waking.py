"""Tells from a suspended pod's CPU time that it wants its GPU, which no call of the driver does.

A notebook's cell may take a few tens of milliseconds before it blocks in a CUDA call. To miss that
hangs it, while a false alarm only costs a copy, so whatever is not the pod's own routine counts.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from dra_driver.checkpoint import Sleep

_MEMORY_SECONDS = 600
_LEAST_LOOKS = 3
# What recurs in most stretches of so many looks is routine, such as a probe.
_STRETCH_LOOKS = 60
_PROBE_SECONDS = 10
_LEAST_RISE_SECONDS = 0.005
_STEADY_TOLERANCE, _BURST_TOLERANCE = 1.1, 1.5
# Work that began just before the lock may not have reached the GPU yet.
_LEAD_SECONDS = 3
_AT_WORK_CORES = 0.25


class _Look(NamedTuple):
    """The CPU time that was used in some seconds."""

    ended_at: float
    seconds: float
    cpu_seconds: float


class _Routine(NamedTuple):
    cores: float = 0
    burst_seconds: float = 0


def _rises(looks: Sequence[_Look], cores: float) -> list[float]:
    """Above the steady use, by pairs of looks, since a burst may straddle two."""
    rises = [
        (look.cpu_seconds - _STEADY_TOLERANCE * cores * look.seconds)
        / max(1, look.seconds / _PROBE_SECONDS)
        for look in looks
    ]
    return [max(0, one) + max(0, other) for one, other in itertools.pairwise([0, *rises])]


def _routine_of(looks: Sequence[_Look]) -> _Routine:
    if len(looks) < _LEAST_LOOKS:
        return _Routine()
    cores = statistics.median_low(look.cpu_seconds / look.seconds for look in looks)
    rises, size = _rises(looks, cores), min(_STRETCH_LOOKS, len(looks) // _LEAST_LOOKS)
    peaks = [max(rises[start : start + size]) for start in range(0, len(rises) - size + 1, size)]
    return _Routine(cores, statistics.median_high(peaks))


class CpuWatch:
    """One pod's CPU time while it is idle, and then while it sleeps."""

    def __init__(self) -> None:
        self._looks: deque[_Look] = deque()
        self._last: tuple[float, float] | None = None
        """When it was, and the CPU time then."""
        self._routine = _Routine()
        self._judged_from = 0.0

    @classmethod
    def resumed_from(cls, sleep: Sleep) -> "CpuWatch":
        watch = cls()
        watch._last = (sleep.seen_at, sleep.cpu_seconds)
        watch._routine = _Routine(sleep.usual_cores, sleep.usual_burst_seconds)
        return watch

    def look(self, cpu_seconds: float, now: float) -> None:
        if self._last and now > self._last[0]:
            # The count only falls when a container is replaced, which is a sign of life too.
            self._looks.append(_Look(now, now - self._last[0], abs(cpu_seconds - self._last[1])))
        self._last = (now, cpu_seconds)
        while self._looks and now - self._looks[0].ended_at > _MEMORY_SECONDS:
            self._looks.popleft()

    def fall_asleep(self, cpu_seconds: float, now: float) -> None:
        """What it has used since the last look does not count, as that was the copy."""
        self._judged_from = (self._last[0] if self._last else now) - _LEAD_SECONDS
        self._routine = _routine_of(self._looks)
        self._last = (now, cpu_seconds)

    def sleep(self) -> Sleep | None:
        """What a restarted plugin needs, to go on."""
        return self._last and Sleep(
            seen_at=self._last[0],
            cpu_seconds=self._last[1],
            usual_cores=self._routine.cores,
            usual_burst_seconds=self._routine.burst_seconds,
        )

    def has_woken(self) -> bool:
        looks, routine = list(self._looks), self._routine
        judged = [look for look in looks if look.ended_at > self._judged_from]
        if routine.cores > _AT_WORK_CORES and _has_stalled(judged, routine.cores):
            return True
        if len(judged) >= _LEAST_LOOKS * _STRETCH_LOOKS:
            # Its last minutes awake may have been lively, and so have hidden a small cell since.
            routine = _Routine(*map(min, routine, _routine_of(judged)))
        limit = _BURST_TOLERANCE * routine.burst_seconds + _LEAST_RISE_SECONDS
        return any(rise > limit for rise in _rises(judged, routine.cores))


def _has_stalled(looks: Sequence[_Look], usual_cores: float) -> bool:
    """A pod that works on the CPU alone shows no rise. It stops, when it comes to a CUDA call."""
    last = looks[-_LEAST_LOOKS:]
    return len(last) == _LEAST_LOOKS and all(
        look.cpu_seconds < usual_cores * look.seconds / 2 for look in last
    )
