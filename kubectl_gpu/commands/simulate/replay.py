"""Replays a trace through the controller's cycle, by the method of Weng et al. (ATC 2023)."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from controller.engine import (
    Admit,
    BestFit,
    Demand,
    Engine,
    FirstFit,
    Fragmentation,
    Lookups,
    NodeState,
    Plan,
    Rank,
    Reach,
    SchedulingKey,
    Scorer,
    Tuning,
    Workload,
)
from kubectl_gpu.commands.simulate import trace
from kubectl_gpu.commands.simulate.kube_scheduler import WithKubeScheduler
from kubectl_gpu.commands.simulate.trace import TracePod

POLICIES: dict[str, Callable[[], Scorer]] = {
    "pack": Fragmentation,
    "best-fit": BestFit,
    "first-fit": FirstFit,
}
DEMAND_PERCENT = 130


@dataclass(frozen=True)
class Method:
    """How to replay."""

    policy: str = "pack"
    seed: int = 42
    as_listed: bool = False
    cpu_pods: str = "policy"
    """Who places them: the policy, the `scheduler`, or that scheduler `steered` by our taint."""
    namespaces: int = 1


@dataclass(frozen=True)
class Outcome:
    """How full the cluster got."""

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


class OfflineCluster:
    """The controller's engine with no API around it. A pod that does not fit is dropped."""

    def __init__(self, scorer: Scorer, nodes: Iterable[NodeState]) -> None:
        self._engine = Engine.offline(scorer, nodes, Tuning(), Lookups())
        self.snapshot = self._engine.state.snapshot

    def offer(self, demand: Demand) -> Plan | None:
        self._engine.submit(Workload("pod", Rank(), SchedulingKey("", demand, reach=Reach.WAIT)))
        ((decision, _),) = self._engine.decide(now=0)
        self._engine.withdraw("pod")
        return decision.assignments[0].plan if isinstance(decision, Admit) else None


def capacity_milli(nodes: Sequence[NodeState]) -> int:
    return 1000 * sum(len(node.gpus) for node in nodes)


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


def replay(nodes: Sequence[NodeState], pods: Sequence[TracePod], method: Method) -> Outcome:
    """Nothing leaves."""
    chance, capacity = random.Random(method.seed), capacity_milli(nodes)
    scorer = POLICIES[method.policy]()
    if method.cpu_pods != "policy":
        scorer = WithKubeScheduler(scorer, keeps_cpu_for_gpus=method.cpu_pods == "steered")
    cluster = OfflineCluster(scorer, chance.sample(list(nodes), len(nodes)))
    order = list(pods) if method.as_listed else arrivals(pods, capacity, chance)
    steps: dict[int, list[float]] = {}
    arrived = allocated = placed = 0
    durations = []
    for pod in order:
        demand = trace.in_namespace(pod.demand, f"team-{chance.randrange(method.namespaces)}")
        started = time.perf_counter()
        plan = cluster.offer(demand)
        durations.append(time.perf_counter() - started)
        arrived += pod.gpu_milli
        if plan:
            allocated, placed = allocated + pod.gpu_milli, placed + 1
        steps.setdefault(round(100 * arrived / capacity), []).append(100 * allocated / capacity)
    used = sum(
        bool(usage.shares) for node in cluster.snapshot.nodes() for usage in node.occupancies
    )
    curve = {percent: statistics.fmean(values) for percent, values in steps.items()}
    if method.as_listed:
        curve[max(curve)] = 100 * allocated / capacity
    return Outcome(curve, len(order), placed, used, statistics.median(durations))
