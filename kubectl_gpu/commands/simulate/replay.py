"""Replays a trace through the controller's cycle, by the method of Weng et al. (ATC 2023)."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from controller.scheduler.cycle import Scheduler
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.scoring import BestFit, FirstFit, Scorer
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Admit, Reach, SchedulingKey, Workload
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
    policy: str = "pack"
    seed: int = 42
    as_listed: bool = False
    scheduler_places_cpu_pods: bool = False
    namespaces: int = 1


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


class OfflineCluster:
    """The controller's cycle with no API around it. A pod that does not fit is dropped."""

    def __init__(self, scorer: Scorer, nodes: Iterable[NodeState]) -> None:
        self.snapshot = Snapshot(scorer)
        # A clock that stands still gives the cycle all the time that it needs.
        self._scheduler = Scheduler(ClusterState(self.snapshot), lambda: 0)
        for node in nodes:
            self.snapshot.put_node(node)

    def offer(self, demand: Demand) -> Plan | None:
        self.snapshot.scorer.observe(demand)
        self._scheduler.queue.add(Workload("pod", (), SchedulingKey("", demand, reach=Reach.WAIT)))
        (decision,) = self._scheduler.cycle(now=0)
        self._scheduler.queue.remove("pod")
        return decision.starts[0].plan if isinstance(decision, Admit) else None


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
    if method.scheduler_places_cpu_pods:
        scorer = WithKubeScheduler(scorer)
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
