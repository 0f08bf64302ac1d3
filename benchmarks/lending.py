"""What borrowing gains over fixed limits, and what suspending saves of the work that it loses."""

import functools
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from benchmarks.idling.replay import SuspendingReplay
from benchmarks.teams import CARD, idle_nodes, trace_pod
from controller.engine import EvictionReason, Team
from controller.scheduler.reservations import Reservation
from kubectl_gpu.commands.simulate import timed
from kubectl_gpu.commands.simulate.timed import Method, Replay
from kubectl_gpu.commands.simulate.trace import TimedPod

_HOUR = 3600
_DAYS = 14
_GUARANTEED_GPUS = 16
# By team: the hours between bursts, the pods in one, the hours that each runs, and their sizes.
_DEMAND = {
    "training": (24, 100, 4.0, (100, 100, 200, 400)),
    "research": (36, 200, 1.5, (25, 50, 100, 100)),
    "notebooks": (2, 6, 2.0, (25, 25, 50, 100)),
}


def _bursty_demand(seed: int, load: float) -> list[TimedPod]:
    chance, rows = random.Random(seed), []
    for team, (gap_hours, pods, run_hours, sizes) in _DEMAND.items():
        moment = chance.uniform(0, gap_hours) * _HOUR
        while moment < _DAYS * 24 * _HOUR:
            for _ in range(round(load * chance.randint(pods // 2, pods * 3 // 2))):
                seconds = 60 + chance.expovariate(1 / (run_hours * _HOUR))
                rows.append(
                    TimedPod(
                        trace_pod(chance.choice(sizes)),
                        moment + chance.uniform(0, 600),
                        seconds,
                        team,
                    )
                )
            moment += chance.expovariate(1 / (gap_hours * _HOUR))
    return rows


class _GuaranteeWatch:
    """Times the stretches in which a waiting pod would keep its team within its guarantee."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._since: dict[str, float] = {}
        self._suspended: set[str] = set()
        self.waits: list[float] = []
        self.waits_to_resume: list[float] = []

    def look(self) -> None:
        replay, state = self._replay, self._replay.engine.state

        @functools.cache
        def room_of(namespace: str, own: Reservation | None) -> int:
            team = state.teams.of(namespace)
            account = state.quota.to_plan(team, state.quota.used_by_team(), own)
            return team.guaranteed - account.committed.memory

        within, queued = set(), replay.engine.queue.keys()
        for key in queued:
            job = replay.jobs[key]
            if job.gpus * CARD <= room_of(job.row.namespace, state.reservations.get(key)):
                within.add(key)
        for key in self._since.keys() - within:
            waits = self.waits_to_resume if key in self._suspended else self.waits
            waits.append(replay.now - self._since[key])
        self._suspended = set(filter(replay.is_suspended, within))
        self._since = {key: self._since.get(key, replay.now) for key in within}


class _Run:
    """One replay of the demand."""

    def __init__(self, rows: Sequence[TimedPod], *, borrows: bool, suspends: bool = False) -> None:
        guaranteed = _GUARANTEED_GPUS * CARD
        limit = None if borrows else guaranteed
        teams = [Team(name, (name,), guaranteed, limit, suspend=suspends) for name in _DEMAND]
        method = Method(teams=teams, restarts=True, until=_DAYS * 24 * _HOUR)
        replay = SuspendingReplay(idle_nodes(6), method)
        for row in rows:
            replay.add(row)
        self.watch = _GuaranteeWatch(replay)
        while replay.step():
            if borrows:
                self.watch.look()
        self.outcome, self.tally = replay.close(), replay.tally
        self.served = (self.outcome.busy_gpu_seconds - self.outcome.lost_gpu_seconds) / _HOUR
        self.lost = self.outcome.lost_gpu_seconds / _HOUR
        whole = (job for job in self.outcome.jobs if job.gpus == 1)
        self.lost_by_whole = sum(self.tally.lost_seconds[job.name] for job in whole) / _HOUR
        """By the pods with one whole GPU, which are those that can be suspended."""
        shares = (job for job in self.outcome.jobs if job.gpus < 1)
        self.lost_by_shares = sum(self.tally.lost_seconds[job.name] for job in shares) / _HOUR

    def __str__(self) -> str:
        return (
            f"{self.served:.0f} served, after {self.lost:.0f} lost in {self.outcome.evictions.total()} "
            f"evictions, {self.lost_by_whole:.1f} of that by pods with one whole GPU and "
            f"{self.lost_by_shares:.1f} by shares; within a guarantee, {_lateness(self.watch.waits)}"
        )


def _lateness(waits: Sequence[float]) -> str:
    late = sum(seconds > timed.GRACE_SECONDS + 5 for seconds in waits)
    return f"{late} of {len(waits)} waits were late, the longest {max(waits, default=0):.0f} s"


def _of_suspending(run: _Run, without: _Run) -> Iterator[str]:
    tally, percentiles = run.tally, statistics.quantiles(run.tally.waits, n=100)
    yield f"suspending: {run}"
    yield (
        f"pods with one whole GPU lose {run.lost_by_whole / without.lost_by_whole:.3f} times as much, "
        f"and all pods {run.lost / without.lost:.2f} times; {run.served / without.served:.3f} times "
        f"the work is served"
    )
    yield (
        f"{tally.suspensions.total()} suspensions take {tally.copying_seconds / _HOUR:.1f} GPU-hours of "
        f"copying, and {run.outcome.evictions[EvictionReason.SUSPENDED_TOO_LONG]} last too long; "
        f"the median wait is {percentiles[49] / _HOUR:.2f} h, and the 95th percentile "
        f"{percentiles[94] / _HOUR:.1f} h; within a guarantee, {_lateness(run.watch.waits_to_resume)}; "
        f"at most {tally.most_swaps_in_an_hour()} swaps in an hour"
    )


def _compared(load: float, seed: int) -> list[str]:
    rows = _bursty_demand(seed, load)
    fixed, lent = _Run(rows, borrows=False), _Run(rows, borrows=True)
    asked = sum(job.gpus * job.row.seconds for job in lent.outcome.jobs) / _HOUR
    return [
        f"load {load}, seed {seed}: of {asked:.0f} GPU-hours, fixed limits serve "
        f"{fixed.served:.0f}, and borrowing {lent.served / fixed.served:.2f} times that",
        f"evicting: {lent}",
        *_of_suspending(_Run(rows, borrows=True, suspends=True), lent),
    ]


def lending() -> Iterator[str]:
    with ProcessPoolExecutor() as pool:
        for lines in pool.map(_compared, (1, 1, 0.6, 0.6), (1, 2, 1, 2)):
            yield from lines
