"""Packing, offline: the published experiment, then with departures, then a MIG mix."""

import dataclasses
import functools
import heapq
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from gpu_core.api.settings import Settings
from gpu_sandbox.inventories import inventory
from kubectl_gpu.commands.simulate import replay, trace
from kubectl_gpu.commands.simulate.replay import Method, OfflineCluster
from kubectl_gpu.commands.simulate.trace import TracePod

NODES = "openb_node_list_gpu_node.csv"
SEEDS = range(42, 52)
FGD = {
    "default": 95.39,
    "cpu250": 93.41,
    "gpushare100": 86.90,
    "gpuspec33": 94.55,
    "multigpu50": 97.18,
}
_MIG_MIX = {
    "1g.10gb": (1, 30),
    "1g.20gb": (2, 10),
    "2g.20gb": (2, 25),
    "3g.40gb": (4, 15),
    "4g.40gb": (4, 12),
    "7g.80gb": (8, 8),
}
"""Each profile's memory slices, and its weight."""
_CHURN_PODS = 6000
_CHURN_LOAD = 1.1


def _allocated(folder: Path, name: str, method: Method) -> float:
    pods = trace.read_pods(folder / f"openb_pod_list_{name}.csv")
    return replay.replay(trace.read_nodes(folder / NODES), pods, method).allocated_percent


def _over_seeds(folder: Path, name: str, method: Method, seeds: Sequence[int] = SEEDS) -> str:
    methods = [dataclasses.replace(method, seed=seed) for seed in seeds]
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(functools.partial(_allocated, folder, name), methods))
    return f"{statistics.fmean(found):.2f} % (sd {statistics.stdev(found):.2f})"


def published(folder: Path) -> Iterator[str]:
    for name, record in FGD.items():
        yield f"{name}, pack: {_over_seeds(folder, name, Method())}; FGD {record}"
    for policy in ("best-fit", "first-fit"):
        yield f"default, {policy}: {_over_seeds(folder, 'default', Method(policy))}"


def deployed(folder: Path) -> Iterator[str]:
    methods = {
        "kube-scheduler places the CPU-only pods": Method(cpu_pods="scheduler"),
        "20 namespaces": Method(namespaces=20),
        "both": Method(cpu_pods="scheduler", namespaces=20),
        "both, with keepCpuForGpus": Method(cpu_pods="steered", namespaces=20),
    }
    for name in ("default", "cpu250"):
        for words, method in methods.items():
            yield f"{name}, {words}: {_over_seeds(folder, name, method, SEEDS[:4])}"


def _accepted(
    nodes: Sequence[NodeState], pods: Sequence[TracePod], policy: str, seed: int
) -> tuple[float, float]:
    """Percent of the pods, and of their GPU demand. One arrives at each tick, and stays a random time."""
    chance, cluster = random.Random(seed), OfflineCluster(replay.POLICIES[policy](), nodes)
    stay = (
        _CHURN_LOAD * replay.capacity_milli(nodes) / statistics.fmean(pod.gpu_milli for pod in pods)
    )
    leaving: list[tuple[float, int, Plan]] = []
    arrived, accepted = chance.choices(pods, k=_CHURN_PODS), []
    for now, pod in enumerate(arrived):
        until = now + chance.expovariate(1 / stay)
        while leaving and leaving[0][0] <= now:
            cluster.snapshot.remove(heapq.heappop(leaving)[-1])
        if plan := cluster.offer(pod.demand):
            heapq.heappush(leaving, (until, now, plan))
            accepted.append(pod)
    return 100 * len(accepted) / len(arrived), 100 * sum(p.gpu_milli for p in accepted) / sum(
        p.gpu_milli for p in arrived
    )


def _compare(run: Callable[[str, int], tuple[float, float]]) -> Iterator[str]:
    for policy in replay.POLICIES:
        pods, demand = map(
            statistics.fmean, zip(*(run(policy, seed) for seed in SEEDS[:5]), strict=True)
        )
        yield f"{policy}: {pods:.2f} % of pods and {demand:.2f} % of GPU demand accepted"


def departures(folder: Path) -> Iterator[str]:
    nodes, pods = (
        trace.read_nodes(folder / NODES)[::12],
        trace.read_pods(folder / "openb_pod_list_default.csv"),
    )
    return _compare(lambda policy, seed: _accepted(nodes, pods, policy, seed))


def mig_mix() -> Iterator[str]:
    nodes = [
        trace.idle_node(f"n{n}", inventory("h100:8", f"n{n}").gpus, 10**6, 10**6) for n in range(12)
    ]
    pods = [
        TracePod(trace.demand_for(Settings(mig_profile=profile), 1, 1000, 1024), 125 * slices)
        for profile, (slices, weight) in _MIG_MIX.items()
        for _ in range(weight)
    ]
    return _compare(lambda policy, seed: _accepted(nodes, pods, policy, seed))


def decision(folder: Path) -> Iterator[str]:
    nodes, pods = (
        trace.read_nodes(folder / NODES),
        trace.read_pods(folder / "openb_pod_list_default.csv"),
    )
    small = replay.replay(nodes, pods, Method()).decision_seconds
    yield f"{len(nodes)} nodes: median {small * 1000:.2f} ms"
    copies = [
        NodeState(f"{n.name}-{copy}", n.gpus, n.occupancies, n.free)
        for n in nodes
        for copy in range(10)
    ]
    large = replay.replay(copies, pods, Method()).decision_seconds
    yield f"{len(copies)} nodes: median {large * 1000:.2f} ms, {large / small:.1f} times as long"
