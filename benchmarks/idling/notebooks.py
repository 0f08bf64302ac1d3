"""A week of notebooks beside a batch backlog: with no idle rule, with eviction and with suspending."""

import math
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.idling import spells
from benchmarks.idling.replay import SuspendingReplay
from benchmarks.teams import CARD, idle_nodes, trace_pod
from controller.engine import Team, Workload
from kubectl_gpu.commands.simulate.timed import Job, Method
from kubectl_gpu.commands.simulate.trace import TimedPod

_HOUR = 3600
WEEK_SECONDS = 7 * 24 * _HOUR
SEED = 1
_NOTEBOOKS, _BATCH_GPUS = 16, 8
_BATCH_JOBS = 2 * (_NOTEBOOKS + _BATCH_GPUS)
_BATCH_SECONDS = _HOUR


class SetUp(NamedTuple):
    """What the two budgets say."""

    after_minutes: int | None = None
    suspends_notebooks: bool = False
    suspends_batch: bool = False

    def teams(self) -> list[Team]:
        after = self.after_minutes and 60 * self.after_minutes
        lab = Team("lab", ("lab",), _NOTEBOOKS * CARD, idle_after_seconds=after)
        batch = Team("batch", ("batch",), _BATCH_GPUS * CARD, suspend=self.suspends_batch)
        return [replace(lab, suspend=self.suspends_notebooks), batch]


@dataclass
class _Notebook:
    job: Job
    spells: Iterator[float]
    idle_since: float | None = None
    woke_at: float | None = None
    """Set while its user waits for a GPU."""


class Week(SuspendingReplay):
    """Notebooks are bare pods. One that is evicted is started again when its user comes back."""

    def __init__(self, set_up: SetUp, seconds: float = WEEK_SECONDS) -> None:
        method = Method(teams=set_up.teams(), restarts=True, until=seconds)
        super().__init__(idle_nodes((_NOTEBOOKS + _BATCH_GPUS) // 8), method)
        self._after_seconds = 60 * (set_up.after_minutes or math.inf)
        self._chance = random.Random(SEED)
        self.wakings: list[float] = []
        """The wait of each user who came back to a notebook that had lost its GPU."""
        self.notebook_seconds = self.beyond_seconds = self.used_seconds = 0.0
        """In which notebooks computed, were idle beyond `after`, and had others compute instead."""
        self._counted_until = 0.0
        self._notebooks: dict[str, _Notebook] = {}
        for number in range(_NOTEBOOKS):
            self.add(TimedPod(trace_pod(100), 0, math.inf, "lab"))
            job = self.outcome.jobs[-1]
            self._notebooks[job.name] = _Notebook(job, spells.of_notebook(SEED, number))
        for _ in range(_BATCH_JOBS):
            self._add_batch_job(1)

    def _add_batch_job(self, moment: float) -> None:
        seconds = self._chance.expovariate(1 / _BATCH_SECONDS)
        self.add(TimedPod(trace_pod(100), moment, seconds, "batch"))

    def workload_for(self, job: Job) -> Workload:
        workload = super().workload_for(job)
        if job.name not in self._notebooks or workload.pod is None:
            return workload
        metadata = workload.pod.metadata.model_copy(update={"owner_references": ()})
        return replace(workload, pod=workload.pod.model_copy(update={"metadata": metadata}))

    def _has_its_gpu(self, job: Job) -> bool:
        return job.started_at is not None and job.keys[0] in self.jobs

    def _submit(self, job: Job) -> None:
        notebook = self._notebooks.get(job.name)
        if notebook is None or notebook.idle_since is None:
            super()._submit(job)

    def _finish(self, key: str) -> None:
        job = self.jobs.get(key)
        super()._finish(key)
        if job and job.is_done:
            self._add_batch_job(self.now)

    def _on_gpu(self, job: Job) -> None:
        if notebook := self._notebooks.get(job.name):
            if notebook.woke_at is not None:
                self.wakings.append(self.now - notebook.woke_at)
            self._work(notebook)

    def _work(self, notebook: _Notebook) -> None:
        notebook.woke_at = None
        self._at(self.now + next(notebook.spells), lambda: self._rest(notebook))

    def _rest(self, notebook: _Notebook) -> None:
        assert self._has_its_gpu(notebook.job), "a notebook has lost its GPU while it computed"
        notebook.idle_since = self.now
        self.note_load(notebook.job, is_idle=True)
        self._at(self.now + next(notebook.spells), lambda: self._wake(notebook))

    def _wake(self, notebook: _Notebook) -> None:
        job, notebook.idle_since, notebook.woke_at = notebook.job, None, self.now
        if job.keys[0] not in self.jobs:
            self._submit(job)
            return
        if self._has_its_gpu(job):
            self._work(notebook)
        self.note_load(job, is_idle=False)

    def run(self) -> "Week":
        is_going_on = True
        while is_going_on:
            began, notebooks = self.now, self._notebooks.values()
            rests = [n.idle_since + self._after_seconds for n in notebooks if n.idle_since]
            working = sum(n.idle_since is None and n.woke_at is None for n in notebooks)
            running = (job for job in self.jobs.values() if job.started_at is not None)
            lent = sum(job.name not in self._notebooks for job in running) - _BATCH_GPUS
            is_going_on = self.step()
            ended = self.now if is_going_on else self._method.until
            beyond = sum(max(0, ended - max(began, due)) for due in rests)
            self.notebook_seconds += working * (ended - began)
            self.beyond_seconds += beyond
            self.used_seconds += min(beyond, max(0, lent) * (ended - began))
        self.wakings += (ended - n.woke_at for n in notebooks if n.woke_at is not None)
        self.outcome = self.close()
        return self

    def lines(self) -> Iterator[str]:
        batch = [job for job in self.outcome.jobs if job.name not in self._notebooks]
        lost = sum(self.tally.lost_seconds[job.name] for job in batch)
        busy = self.notebook_seconds + sum(job.ran_seconds for job in batch)
        all_seconds = (_NOTEBOOKS + _BATCH_GPUS) * self.now
        states_lost = sum(self.tally.evictions[name] for name in self._notebooks)
        yield (
            f"busy {busy / all_seconds:.1%} of all GPU time, or {(busy - lost) / all_seconds:.1%} "
            f"without the {lost / _HOUR:.0f} GPU-hours that batch pods lose in "
            f"{self.tally.evictions.total() - states_lost} evictions; "
            f"notebooks lose their state {states_lost} times"
        )
        if self.wakings:
            percentiles = statistics.quantiles(self.wakings, n=100, method="inclusive")
            yield (
                f"others use {self.used_seconds / self.beyond_seconds:.1%} of the "
                f"{self.beyond_seconds / _HOUR:.0f} GPU-hours beyond `after`; "
                f"{len(self.wakings)} wakings wait {percentiles[49]:.0f} s at the median, "
                f"{percentiles[98]:.0f} s at the 99th percentile and {max(self.wakings):.0f} s at most"
            )
        writes = sum(plugin.writes for plugin in self.plugins.values())
        yield (
            f"at most {self.tally.most_swaps_in_an_hour()} swaps in an hour; the plugins write "
            f"{writes * 8 / _NOTEBOOKS / (self.now / 60):.2f} times a minute for eight notebooks"
        )


def _lines_of(set_up: SetUp) -> list[str]:
    return list(Week(set_up).run().lines())


def notebooks() -> Iterator[str]:
    yield f"the trace: {spells.TRACED}"
    yield f"the model: {spells.figures(SEED, _NOTEBOOKS, WEEK_SECONDS)}"
    set_ups = {"no rule": SetUp()}
    for after in (10, 120):
        suspending = SetUp(after, suspends_notebooks=True)
        set_ups |= {
            f"after {after}m, evicting": SetUp(after),
            f"after {after}m, suspending notebooks": suspending,
            f"after {after}m, suspending both": suspending._replace(suspends_batch=True),
        }
    with ProcessPoolExecutor() as pool:
        for name, lines in zip(set_ups, pool.map(_lines_of, set_ups.values()), strict=True):
            yield from (f"{name}: {line}" for line in lines)
