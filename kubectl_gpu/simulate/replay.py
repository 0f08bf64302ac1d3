"""Replays a trace through the controller's placement, by the method of Weng et al. (ATC 2023)."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from controller.placement.fragmentation import Fragmentation
from controller.placement.placer import Placer
from controller.placement.scoring import BestFit, FirstFit, Scorer
from controller.placement.state import NodeState
from kubectl_gpu.simulate.trace import TracePod

POLICIES: dict[str, Callable[[], Scorer]] = {
    "pack": Fragmentation,
    "best-fit": BestFit,
    "first-fit": FirstFit,
}
DEMAND_PERCENT = 130


@dataclass(frozen=True)
class Outcome:
    curve: dict[int, float]
    """From percent of the capacity that has arrived to percent allocated."""
    arrived: int
    placed: int
    gpus_used: int
    decision_seconds: float
    """The median."""

    @property
    def allocated_percent(self) -> float:
        return self.curve[max(self.curve)]


def capacity_milli(nodes: Sequence[NodeState]) -> int:
    return 1000 * sum(len(node.cards) for node in nodes)


def arrivals(pods: Sequence[TracePod], capacity: int, chance: random.Random) -> list[TracePod]:
    """Shuffled, then cut or filled with random draws until demand is just within its target."""
    order = chance.sample(list(pods), len(pods))
    target, total = capacity * DEMAND_PERCENT // 100, sum(pod.gpu_milli for pod in order)
    if total > target:
        while total > target and len(order) > 1:
            total -= order.pop().gpu_milli
        return order
    while total + (draw := chance.choice(pods)).gpu_milli <= target:
        order.append(draw)
        total += draw.gpu_milli
    return order


def replay(
    nodes: Sequence[NodeState],
    pods: Sequence[TracePod],
    policy: str,
    seed: int,
    *,
    as_listed: bool = False,
) -> Outcome:
    """Nothing leaves, and a pod that does not fit is dropped."""
    chance, capacity, placer = (
        random.Random(seed),
        capacity_milli(nodes),
        Placer(POLICIES[policy]()),
    )
    for node in chance.sample(list(nodes), len(nodes)):
        placer.update(node)
    order = list(pods) if as_listed else arrivals(pods, capacity, chance)
    steps: dict[int, list[float]] = {}
    arrived = allocated = placed = 0
    durations = []
    for pod in order:
        started = time.perf_counter()
        placer.scorer.observe(pod.demand)
        plan = placer.place(pod.demand)
        durations.append(time.perf_counter() - started)
        arrived += pod.gpu_milli
        if plan:
            placer.update(plan.node.after(plan.fit.usages, pod.demand.node.resources))
            allocated, placed = allocated + pod.gpu_milli, placed + 1
        steps.setdefault(round(100 * arrived / capacity), []).append(100 * allocated / capacity)
    used = sum(bool(usage.held) for node in placer.nodes.values() for usage in node.usages)
    curve = {percent: statistics.fmean(values) for percent, values in steps.items()}
    if as_listed:
        curve[max(curve)] = 100 * allocated / capacity
    return Outcome(curve, len(order), placed, used, statistics.median(durations))
