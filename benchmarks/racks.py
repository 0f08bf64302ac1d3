"""A gang of 128 on 1,000 nodes in 32 racks, through the real engine with no API server."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks import teams
from controller.scheduler.decisions import Admit, MakeRoom, Wait
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.quota.teams import Team
from controller.scheduler.workload import Membership
from gpu_core.api.topology import Topology
from kubectl_gpu.commands.simulate.timed import Job, Method, Replay
from kubectl_gpu.commands.simulate.trace import TimedPod

_NODES, _RACKS, _MEMBERS, _TEAMS = 1000, 32, 128, 50
_RACK = "rack"
_DAY = 24 * 3600
_ONE_RACK = Topology(required=(_RACK,))


def _cluster(used: float, guaranteed_gpus: int = 0) -> Replay:
    """That part of its GPUs is full of shares, of teams that are each guaranteed so many GPUs."""
    chance, names = random.Random(1), [f"team-{number}" for number in range(_TEAMS)]
    budgets = [Team(name, (name,), guaranteed_gpus * teams.CARD) for name in names]
    budgets.append(Team("gang", ("gang",), _MEMBERS * teams.CARD))
    idle = teams.idle_nodes(_NODES)
    nodes = [replace(node, labels={_RACK: str(n % _RACKS)}) for n, node in enumerate(idle)]
    replay = Replay(nodes, Fragmentation(), Method(teams=budgets), time.thread_time)
    for node in nodes:
        for gpu in (gpu for gpu in range(8) if chance.random() < used):
            for percent in chance.choice(teams.GPU_FILLS):
                row = TimedPod(teams.trace_pod(percent), 0, math.inf, chance.choice(names))
                replay.now = chance.uniform(0, _DAY)
                teams.put_on(replay, row, node.name, gpu)
    replay.now = 2 * _DAY
    while replay.engine.is_busy():
        list(replay.engine.decide(replay.now))
    return replay


def _decide(replay: Replay, topology: Topology) -> tuple[Admit | MakeRoom | Wait, Sequence[float]]:
    """The decision on a new gang of whole GPUs, and the seconds of each slice of work on it."""
    engine, row = replay.engine, TimedPod(teams.trace_pod(100), replay.now, math.inf, "gang")
    membership = Membership("gang/gang:", _MEMBERS, _MEMBERS, topology=topology)
    for _ in range(_MEMBERS):
        workload = replay.workload_for(Job(row, "member", math.inf))
        asks = replace(workload.asks, topology=topology, gang=membership.gang if topology else "")
        engine.submit(replace(workload, asks=asks, membership=membership), is_new=False)
    slices = []
    with teams.collecting_as_the_controller_does():
        while True:
            started = time.thread_time()
            decisions = [decision for decision, _ in engine.decide(replay.now)]
            slices.append(time.thread_time() - started)
            if decisions:
                return decisions[0], slices


def _line(case: str, replay: Replay, topology: Topology) -> tuple[str, float]:
    decision, slices = _decide(replay, topology)
    match decision:
        case Admit():
            nodes, outcome = [found.node for found in decision.assignments], "starts"
        case MakeRoom():
            nodes = [spot.node for spot in decision.reservation.spots]
            outcome = f"evicts {sum(len(eviction.pods) for eviction in decision.evictions)} pods"
        case Wait():
            nodes, outcome = [], "waits"
    used = {node.labels[_RACK] for node in filter(None, map(replay.snapshot.node, nodes))}
    text = f"{case}: {outcome}, racks: {len(used)}; {sum(slices):.3f} s, longest stall {max(slices):.3f} s"
    return text, sum(slices)


def racks() -> Iterator[str]:
    for case, used, guaranteed_gpus, topology in (
        ("idle cluster", 0, 0, _ONE_RACK),
        ("half full", 0.5, 0, _ONE_RACK),
        ("nine tenths full, rack preferred", 0.9, 0, Topology(preferred=(_RACK,))),
        ("full of borrowers", 1, 80, _ONE_RACK),
        ("full, and teams borrow too little to free a rack", 1, 158, _ONE_RACK),
    ):
        text, seconds = _line(case, _cluster(used, guaranteed_gpus), topology)
        _, anywhere = _line(case, _cluster(used, guaranteed_gpus), Topology())
        yield f"{text} ({seconds / anywhere:.2f} times the same gang with no topology)"
