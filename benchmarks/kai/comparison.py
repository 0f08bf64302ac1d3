"""Runs the two in turn, and puts their figures side by side."""

import random
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from benchmarks.kai import races
from benchmarks.kai.contenders import Ask, Contender, Kai, Ours, kai_programs
from benchmarks.kai.races import Figure
from benchmarks.packing import NODES
from benchmarks.rig import NodeShape
from gpu_core.k8s.quantity import MIB
from kubectl_gpu.commands.simulate import replay, trace

_SEEDS = (42, 43, 44)
_EVERY_NTH_NODE = 24
# A ratio to less than this would compare the cluster's background noise.
_LEAST = 0.1


async def _packing(
    kind: type[Contender], folder: Path, seed: int, kubernetes: str
) -> AsyncIterator[Figure]:
    nodes = trace.read_nodes(folder / NODES)[::_EVERY_NTH_NODE]
    shapes = [
        NodeShape(
            f"a100-40gb:{len(node.gpus)}",
            {"cpu": f"{node.free['cpu']}m", "memory": str(node.free["memory"]), "pods": "110"},
        )
        for node in nodes
    ]
    pods, capacity = (
        trace.read_pods(folder / "openb_pod_list_default.csv"),
        replay.capacity_milli(nodes),
    )
    asks = []
    for number, pod in enumerate(replay.arrivals(pods, capacity, random.Random(seed))):
        needs, percent = dict(pod.demand.node.resources), -(-pod.gpu_milli // 10)
        asks.append(Ask(f"trace-{number}", percent, needs["cpu"], needs["memory"] // MIB))
    async with races.arena(kind, shapes, kubernetes) as field:
        async for figure in races.packing(field, asks, capacity // 1000):
            yield figure


async def _run(
    kind: type[Contender], folder: Path, seed: int, kubernetes: str
) -> AsyncIterator[Figure]:
    async with races.arena(kind, [NodeShape()] * races.NODES, kubernetes) as field:
        async for figure in races.speed(field):
            yield figure
    if (folder / NODES).exists():
        async for figure in _packing(kind, folder, seed, kubernetes):
            yield figure


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


async def side_by_side(folder: Path, kubernetes: str) -> AsyncIterator[str]:
    kai_programs()
    if not (folder / NODES).exists():
        yield f"packing is left out, as {folder} does not hold the trace"
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in _SEEDS:
        for kind in (Ours, Kai):
            async for measure, value in _run(kind, folder, seed, kubernetes):
                found[measure][kind.name].append(value)
                yield f"{kind.name}, {measure}: {value:.2f}"
    for measure, values in found.items():
        ours, theirs = values[Ours.name], values[Kai.name]
        line = f"{measure}: ours {_spread(ours)}, KAI {_spread(theirs)}"
        baseline = statistics.median(theirs)
        yield (
            f"{line}; {statistics.median(ours) / baseline:.2f} times"
            if baseline >= _LEAST
            else line
        )
