"""Waits and the speed of preemption, through the real engine with no API server."""

import contextlib
import gc
import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from controller.cli import GC_THRESHOLDS
from controller.engine import EvictionReason, MakeRoom
from controller.scheduler.placement import offers
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.search import Fit, Pick
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import Tuning
from controller.scheduler.workload import Membership
from gpu_core.api.inventory import Gpu
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.booking import Refusal
from gpu_core.k8s.quantity import GIB
from kubectl_gpu.commands.simulate import timed, trace
from kubectl_gpu.commands.simulate.timed import Job, Method, Replay
from kubectl_gpu.commands.simulate.trace import TimedPod, TracePod

_HOUR = 3600
CARD = 32 * GIB
_AMPLE = 10**7


def idle_nodes(count: int) -> list[NodeState]:
    """Of eight GPUs each, with so much CPU and RAM that only GPUs count."""

    def gpu(node: int, index: int) -> Gpu:
        identity = {"name": f"gpu-{index}", "uuid": f"GPU-{node}-{index}", "index": index}
        return Gpu.model_validate(identity | {"memory_mib": 32000, "compute_capability": "8.0"})

    return [
        trace.idle_node(f"{node:04}", [gpu(node, n) for n in range(8)], _AMPLE, _AMPLE)
        for node in range(count)
    ]


def trace_pod(percent: int) -> TracePod:
    share = Settings(strategy=Strategy.MPS, compute_percent=percent, scope="Cluster")
    settings, count = (share, 1) if percent < 100 else (Settings(), percent // 100)
    return TracePod(trace.demand_for(settings, count, 1000, 1024), 10 * percent)


def mean_hours(jobs: list[Job], *, large: bool) -> float:
    return statistics.fmean(j.waited_seconds / _HOUR for j in jobs if (j.gpus == 8) == large)


def waits(folder: Path) -> Iterator[str]:
    rows = trace.read_timed_pods(folder / "openb_pod_list_default.csv")
    tunings = {
        "whatever fits starts": Tuning(hold_after_seconds=math.inf),
        "holds": Tuning(),
        "holds and moves": Tuning(movable_by_default=True),
    }
    for count in (6, 5, 7):
        means = []
        for name, tuning in tunings.items():
            outcome = timed.replay(idle_nodes(count), rows, Fragmentation(), Method(tuning))
            means.append(mean_hours(outcome.jobs, large=True))
            yield (
                f"{8 * count} GPUs, {name}: 8-GPU pods wait {means[-1]:.2f} h "
                f"({means[-1] / means[0]:.2f} times), the others "
                f"{mean_hours(outcome.jobs, large=False):.2f} h; "
                f"{outcome.evictions[EvictionReason.MOVED]} moves "
                f"lose {outcome.lost_gpu_seconds / _HOUR:.0f} "
                f"of {outcome.busy_gpu_seconds / _HOUR:.0f} GPU-hours"
            )


_TEAMS = 50
# Forty claims to 16 GPUs, and so 20,000 on 1,000 nodes.
GPU_FILLS = (*[(100,)] * 4, *[(50, 50)] * 4, *[(50, 25, 25)] * 4, *[(25, 25, 25, 25)] * 4)


def put_on(replay: Replay, row: TimedPod, name: str, gpu: int) -> None:
    """Books a pod on exactly this GPU."""
    snapshot, workload = replay.snapshot, replay.workload_for(Job(row, "holder", math.inf))
    node, demand = snapshot.node(name), workload.asks.demand
    assert node
    assert demand
    assert demand.single
    moves = offers.moves(demand.single.needs, node.gpus[gpu].model, node.occupancies[gpu])
    assert not isinstance(moves, Refusal)
    share, usage = moves[0]
    usages = (*node.occupancies[:gpu], usage, *node.occupancies[gpu + 1 :])
    fit = Fit((), (Pick(0, demand.single, gpu, share),), usages)
    snapshot.add(Plan(demand, node, fit), [workload.key])
    snapshot.put_pod(workload.key, workload.placed_on(name, replay.now))


def _full_cluster(chance: random.Random) -> Replay:
    """Half of the teams borrow. Pods have random teams, priorities and ages."""
    names = [f"team-{number}" for number in range(_TEAMS)]
    teams = [Team(name, (name,), (80 if n % 2 else 260) * CARD) for n, name in enumerate(names)]
    replay = Replay(idle_nodes(1000), Fragmentation(), Method(teams=teams), time.thread_time)
    fills = chance.sample(GPU_FILLS * 500, 8000)
    for node in replay.snapshot.nodes():
        for gpu in range(8):
            for percent in fills.pop():
                row = TimedPod(
                    trace_pod(percent), 0, math.inf, chance.choice(names), chance.randrange(3)
                )
                replay.now = chance.uniform(0, 24 * _HOUR)
                put_on(replay, row, node.name, gpu)
    replay.now = 48 * _HOUR
    return replay


def _decide(replay: Replay, percent: int, namespace: str, members: int) -> tuple[float, float, int]:
    """The seconds until the victims are chosen, the longest stall, and the number of victims."""
    engine, row = replay.engine, TimedPod(trace_pod(percent), replay.now, math.inf, namespace, 1)
    gang = Membership(f"{namespace}/gang:{replay.now}", members, members) if members > 1 else None
    for _ in range(members):
        workload = replay.workload_for(Job(row, "preemptor", math.inf))
        engine.submit(replace(workload, membership=gang), is_new=False)
    slices: list[float] = []
    while True:
        started = time.perf_counter()
        found = next((d for d, _ in engine.decide(replay.now) if isinstance(d, MakeRoom)), None)
        slices.append(time.perf_counter() - started)
        if found:
            break
        if not engine.is_busy():
            raise RuntimeError(f"no victims were found for {members} pods of {percent}%")
    while engine.is_busy():
        list(engine.decide(replay.now))
    replay.now += 0.01
    return sum(slices), max(slices), sum(len(eviction.pods) for eviction in found.evictions)


@contextlib.contextmanager
def collecting_as_the_controller_does() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*before)


def victims() -> Iterator[str]:
    chance = random.Random(1)
    replay = _full_cluster(chance)
    while replay.engine.is_busy():
        list(replay.engine.decide(replay.now))
    with collecting_as_the_controller_does():
        seconds, stall, _ = _decide(replay, 100, "team-0", 1)
        yield f"{len(replay.jobs) - 1} claims"
        yield f"a new leader's first choice: {1000 * seconds:.0f} ms, longest stall {stall:.3f} s"
        for percent in (25, 75, 100, 400):
            runs = [_decide(replay, percent, f"team-{2 * (n % 20)}", 1) for n in range(40)]
            median_ms = 1000 * statistics.median(run[0] for run in runs)
            yield (
                f"one pod of {percent / 100:g} GPUs: median {median_ms:.1f} ms, "
                f"{statistics.fmean(r[2] for r in runs):.1f} victims"
            )
        for percent, namespace in ((25, "team-40"), (75, "team-42"), (100, "team-44")):
            seconds, stall, count = _decide(replay, percent, namespace, 64)
            yield (
                f"a gang of 64 with {percent / 100:g} GPUs each: {seconds:.3f} s, "
                f"longest stall {stall:.3f} s, {count} victims"
            )
