"""What the measurements of a node's pods come to over time."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dra_driver.gpu.facts import Process
from gpu_core.api.usage import History, PodUsage
from gpu_core.runtime.gpu_seconds import GpuSeconds, Labels

# One measurement says nothing of a longer time, as when the GPU has not answered in between.
_MAX_STEP_SECONDS = 10
_USUAL = 0.95


@dataclass(frozen=True)
class Sample:
    """One pod on one GPU, at one moment."""

    usage: PodUsage
    model: str
    part: float
    """How much of the GPU it holds."""
    cap: float = 1
    """How much of the GPU's threads its kernels can have."""
    at_most_percent: int | None = None
    """The most that its compute can be, which is above an estimate. None if it is not known."""
    processes: Sequence[Process] = ()
    is_quiet: bool = False
    """It has certainly done no work of any kind lately."""

    def gpus_at(self, percent: int) -> float:
        """A share can compute more than it holds while its neighbours rest, which does not count."""
        return min(self.part, self.cap * percent / 100)


@dataclass
class _Record:
    seconds: float = 0
    peak_mib: int | None = None
    seconds_at: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By the highest percentage that it may have been busy, so that no guess makes it look small."""

    def add(self, sample: Sample, seconds: float) -> None:
        usage, percent = sample.usage, sample.at_most_percent
        self.seconds += seconds
        if usage.memory_mib is not None:
            self.peak_mib = max(self.peak_mib or 0, usage.memory_mib)
        if percent is not None:
            self.seconds_at[percent] += seconds

    def usual_percent(self) -> int | None:
        """Time that was not measured counts as more than any other, so it can hide no load."""
        percents = sorted(self.seconds_at)
        so_far = itertools.accumulate(self.seconds_at[percent] for percent in percents)
        reached = zip(percents, so_far, strict=True)
        return next((p for p, seconds in reached if seconds >= _USUAL * self.seconds), None)


class UsageHistory:
    """Adds up each pod's use, in memory only, so it begins again when the plugin restarts."""

    def __init__(self) -> None:
        self._records: dict[tuple[str, str], _Record] = {}
        self._measured_at = self._counted_until = 0.0
        self._used_gpus: Mapping[Labels, float] = {}
        self._idle_gpus: Mapping[Labels, float] = {}
        self.used, self.idle = GpuSeconds(), GpuSeconds()
        """By namespace and model."""

    def count(self, now: float) -> None:
        """Brings the counters up to now, as if the last measurement still held."""
        seconds = max(0, min(now, self._measured_at + _MAX_STEP_SECONDS) - self._counted_until)
        self._counted_until = now
        self.used.add(self._used_gpus, seconds, now)
        self.idle.add(self._idle_gpus, seconds, now)

    def add(self, samples: Mapping[tuple[str, str], Sample], now: float) -> None:
        """`samples` has every pod that holds a GPU, by the UID of the one and UUID of the other."""
        self.count(now)
        seconds = min(_MAX_STEP_SECONDS, max(0, now - (self._measured_at or now)))
        self._measured_at = now
        self._records = {key: self._records.get(key) or _Record() for key in samples}
        used, idle = defaultdict[Labels, float](float), defaultdict[Labels, float](float)
        for key, sample in samples.items():
            if sample.usage.suspended:
                continue
            self._records[key].add(sample, seconds)
            percent, highest = sample.usage.compute_percent, sample.at_most_percent
            if percent is not None and highest is not None:
                labels = (sample.usage.namespace, sample.model)
                used[labels] += sample.gpus_at(percent)
                # What lies between an estimate and the most that it can be counts as neither.
                idle[labels] += sample.part - sample.gpus_at(highest)
        self._used_gpus, self._idle_gpus = used, idle

    def of(self, key: tuple[str, str], idle_seconds: int) -> History:
        record = self._records[key]
        return History(
            seconds=int(record.seconds),
            idle_seconds=idle_seconds,
            peak_memory_mib=record.peak_mib,
            usual_compute_percent=record.usual_percent(),
        )
