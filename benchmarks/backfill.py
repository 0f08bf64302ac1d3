"""What planned starts do to the waits in the timed trace, and how often their times hold."""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.teams import idle_nodes, mean_hours
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.state import Tuning
from gpu_core.k8s.duration import DAY_SECONDS
from kubectl_gpu.commands.simulate import timed, trace
from kubectl_gpu.commands.simulate.timed import Method, Outcome
from kubectl_gpu.commands.simulate.trace import TimedPod

_NODES, _GPUS, _LOAD = 6, 48, 0.8
# Before this part of the arrivals the trace is nearly empty, for almost four months.
_QUIET_PART = 0.005


def crowded(rows: Sequence[TimedPod]) -> list[TimedPod]:
    """With durations cut at a day, and arrivals brought closer until they ask for 80 % of the GPUs."""
    cut = sorted(
        (replace(row, seconds=min(row.seconds, DAY_SECONDS)) for row in rows),
        key=lambda row: row.arrives_at,
    )
    asked = sum(row.pod.gpu_milli / 1000 * row.seconds for row in cut)
    begin, end = cut[int(_QUIET_PART * len(cut))].arrives_at, cut[-1].arrives_at
    factor = asked / (_LOAD * _GPUS) / (end - begin)
    return [replace(row, arrives_at=max(0, row.arrives_at - begin) * factor) for row in cut]


def _limits() -> dict[str, Callable[[TimedPod], float | None]]:
    chance = random.Random(1)
    return {
        "exact limits": lambda row: row.seconds,
        "limits three times too long": lambda row: 3 * row.seconds,
        "half of the limits missing": lambda row: row.seconds if chance.random() < 0.5 else None,
    }


def _replay(rows: Sequence[TimedPod], tuning: Tuning) -> Outcome:
    return timed.replay(idle_nodes(_NODES), rows, Fragmentation(), Method(tuning))


def _waits(outcome: Outcome, base: Outcome) -> str:
    large, others = mean_hours(outcome.jobs, large=True), mean_hours(outcome.jobs, large=False)
    ratio = large / mean_hours(base.jobs, large=True)
    return f"8-GPU pods wait {large:.2f} h ({ratio:.2f} times), the others {others:.2f} h"


def _promises(outcome: Outcome) -> str:
    slacks = outcome.slack_seconds
    held, median = sum(slack >= 0 for slack in slacks), statistics.median(slacks or [0])
    return f"{held} of {len(slacks)} start times held, with a median slack of {median / 60:.0f} min"


def backfill(folder: Path) -> Iterator[str]:
    as_it_is = trace.read_timed_pods(folder / "openb_pod_list_default.csv")
    for name, rows in (("80 % load", crowded(as_it_is)), ("as it is", as_it_is)):
        base = _replay(rows, Tuning(hold_after_seconds=math.inf))
        yield f"{name}, whatever fits starts: {_waits(base, base)}"
        yield f"{name}, no limits: {_waits(_replay(rows, Tuning()), base)}"
        for kind, limit_of in _limits().items():
            outcome = _replay([replace(row, time_limit=limit_of(row)) for row in rows], Tuning())
            yield f"{name}, {kind}: {_waits(outcome, base)}; {_promises(outcome)}"
