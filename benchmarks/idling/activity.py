"""What 8,000 notebooks that go idle and busy cost in writes, and in the time of a decision.

The whole controller runs on the staged tests' in-memory API, so that half an hour need not take as long.
"""

import asyncio
import heapq
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.idling import spells
from benchmarks.idling.notebooks import SEED
from benchmarks.idling.plugin import ModelPlugin
from benchmarks.rig import node_name
from benchmarks.teams import collecting_as_the_controller_does
from controller.engine import Admit, Cache, Demand, Engine, Rank, Reach, SchedulingKey, Workload
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.client.client import Client
from gpu_core.k8s.pod import Pod
from gpu_core.runtime import logs
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import finish
from kubectl_gpu.commands.simulate import trace
from tests.support.life import Life
from tests.support.stage import Stage

_NODES = 1000
_GPUS, _NODE_GIB = "l40s:8", 8 * 48
_TICK_SECONDS = 2
"""As often as the plugin measures."""
_AFTER_MINUTES, _SETTLING_MINUTES, _COUNTED_MINUTES = 10, 5, 10
_PAST_SECONDS = 86400
_PODS_A_SECOND = {30: 3000, 1: 200}
"""With the number of decisions that are timed at that rate."""


class _Notebooks:
    """Plays the users of a full cluster's notebooks, and its plugins."""

    def __init__(self, life: Life) -> None:
        self._life, self._api = life, life.api
        self.plugins = {name: ModelPlugin() for name in self._api.objects["gpunodes"]}
        self._pods = {key: Pod.model_validate(pod) for key, pod in life.pods("notebook").items()}
        self._spells = {key: spells.of_notebook(SEED, n) for n, key in enumerate(self._pods)}
        self._ends: list[tuple[float, str, bool]] = []
        """When each spell ends, and whether it is an idle one."""
        self._off_their_gpus: set[str] = set()
        self._waiting: set[str] = set()
        self._changed: set[str] = set()
        self._due_at = dict.fromkeys(self.plugins, 0.0)
        self._read = len(self._api.writes)
        for key, each in self._spells.items():  # as they are a day later, so they are out of step
            ends = enumerate(itertools.accumulate(each, initial=-_PAST_SECONDS))
            count, left = next((count, left) for count, left in ends if left > 0)
            self._begin(key, left, is_idle=count % 2 == 0)

    @property
    def _now(self) -> float:
        return float(self._life.stage.wall().timestamp())

    def _tell(self, key: str) -> tuple[ModelPlugin, str]:
        pod = self._pods[key]
        self._changed.add(pod.spec.node_name)
        return self.plugins[pod.spec.node_name], pod.metadata.uid

    def _begin(self, key: str, seconds: float, *, is_idle: bool) -> None:
        plugin, uid = self._tell(key)
        plugin.note_load(uid, is_idle=is_idle)
        heapq.heappush(self._ends, (self._now + seconds, key, is_idle))

    def _follow(self, key: str) -> None:
        order = suspension.current(Pod.model_validate(self._api.objects["pods"][key]))
        plugin, uid = self._tell(key)
        plugin.follow(uid, order, self._now)
        if order:
            self._off_their_gpus.add(key)
            return
        self._off_their_gpus.discard(key)
        if key in self._waiting:
            self._waiting.remove(key)
            self._begin(key, next(self._spells[key]), is_idle=False)

    def tick(self) -> None:
        now, writes, self._read = self._now, self._api.writes[self._read :], len(self._api.writes)
        for write in writes:
            if write.plural == "pods" and write.has(names.SUSPENDED_CONDITION):
                self._follow(write.key)
        while self._ends[0][0] <= now:
            _, key, was_idle = heapq.heappop(self._ends)
            if key in self._off_their_gpus:
                plugin, uid = self._tell(key)
                plugin.note_load(uid, is_idle=False)
                self._waiting.add(key)
            else:
                self._begin(key, next(self._spells[key]), is_idle=not was_idle)
        for name, plugin in self.plugins.items():
            if name in self._changed or self._due_at[name] <= now:
                if plugin.measure(now):
                    activity = [entry.to_json() for entry in plugin.activity.values()]
                    self._api.patch("gpunodes", name, {"status": {"activity": activity}})
                self._due_at[name] = plugin.due_at()
        self._changed.clear()


def _add_budgets(life: Life, **of_the_lab: object) -> None:
    life.budget("lab", guaranteed=f"{_NODE_GIB * len(life.api.objects['nodes'])}Gi", **of_the_lab)
    life.budget("batch")


def _with_notebooks(nodes: int) -> Life:
    """One runs on every GPU, within its team's guarantee."""
    life = Life(stage := Stage())
    for name in map(node_name, range(nodes)):
        offer = {"proved": [gpu.uuid for gpu in stage.node(name, _GPUS).gpus]}
        life.api.patch("gpunodes", name, {"status": {"suspending": offer}})
    _add_budgets(life)
    life.add("notebook", "lab", 8 * nodes, owned=False)
    stage.lead()
    while life.pods(running=False):
        life.run(_TICK_SECONDS, _TICK_SECONDS)
    return life


class _Decider:
    """Decides as in `decision`, on a cache that follows a cluster. Each pod is taken off again."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        clock = Clock(stage.loop.time, stage.wall)
        self.cache = Cache(Client(stage.api), stage.policy, stage.tuning, clock)
        self._tasks = [stage.loop.create_task(one.run()) for one in self.cache.watches.informers()]
        while not all(informer.synced.is_set() for informer in self.cache.watches.informers()):
            stage.run(0.1)
        self._engine = Engine(self.cache.state, lambda: 0)

    def seconds_for(self, demand: Demand) -> float:
        finish(self.cache.keeper.refresh())
        engine, began = self._engine, time.thread_time()
        engine.submit(Workload("pod", Rank(), SchedulingKey("", demand, reach=Reach.WAIT)))
        decisions = list(engine.decide(self.cache.clock.seconds()))
        engine.withdraw("pod")
        seconds = time.thread_time() - began
        for decision, _ in decisions:
            if isinstance(decision, Admit):
                engine.state.snapshot.remove(decision.assignments[0].plan)
        return seconds

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._stage.loop.run_until_complete(asyncio.wait(self._tasks))


def _writes(life: Life, notebooks: _Notebooks) -> Iterator[str]:
    plugins, first = notebooks.plugins.values(), len(life.api.writes)
    before, cpu_seconds = sum(plugin.writes for plugin in plugins), 0.0
    for _ in range(60 * _COUNTED_MINUTES // _TICK_SECONDS):
        began = time.thread_time()
        life.stage.run(_TICK_SECONDS)
        cpu_seconds += time.thread_time() - began
        life.run(1e-3, 1e-3)  # the nodes' and Kubernetes' part, which is not timed
    node_minutes = len(plugins) * _COUNTED_MINUTES
    written = sum(plugin.writes for plugin in plugins) - before
    yield f"the plugins write {written / node_minutes:.2f} times a minute for each node"
    counts = Counter(
        (write.key.partition("/")[0], write.plural) for write in life.api.writes[first:]
    )
    rates = (
        f"{' '.join(kind)} {count / node_minutes:.2f}" for kind, count in sorted(counts.items())
    )
    yield f"the controller writes, in the same terms: {', '.join(rates)}"
    yield f"it takes {cpu_seconds / (60 * _COUNTED_MINUTES):.2f} cores, with the in-memory API"


def _still_copy(life: Life) -> Stage:
    """The same pods have GPUs, in a cluster that knows nothing of idleness or suspending."""
    stage, objects = Stage(), life.api.objects
    for name in objects["nodes"]:
        stage.node(name, _GPUS)
    _add_budgets(Life(stage))
    _start_in(stage, life, life.pods("notebook"))
    stage.lead()
    return stage


def _start_in(copy: Stage, life: Life, keys: Iterable[str]) -> None:
    """Those of these pods that have their GPUs, and that the copy lacks, come to it as plain ones."""
    for key in [key for key in keys if key not in copy.api.objects["pods"]]:
        pod = life.api.objects["pods"][key]
        if not suspension.is_suspended(Pod.model_validate(pod)):
            copy.api.put("pods", pod | {"status": pod["status"] | {"conditions": []}})
            copy.api.put("resourceclaims", life.api.objects["resourceclaims"][key])


def _decisions(life: Life, demands: Sequence[Demand]) -> Iterator[str]:
    """The backlog ends first, or no pod would fit."""
    for key in [key for key in life.api.objects["pods"] if key.startswith("batch/")]:
        life.ends_at.pop(key, None)
        life.stage.end(key.removeprefix("batch/"), "batch")
    life.run(60, _TICK_SECONDS)  # until some idle pods give way and have not been taken
    # In the second copy a pod starts for each that resumes, so that its bookings stay the same.
    still, alike, chance = _still_copy(life), _still_copy(life), random.Random(SEED)
    deciders = (_Decider(life.stage), _Decider(alike), _Decider(still))
    for rate, count in _PODS_A_SECOND.items():
        seconds: dict[_Decider, list[float]] = {decider: [] for decider in deciders}
        for number, demand in enumerate(chance.choices(demands, k=count)):
            if number % rate == 0:
                seen = len(life.api.writes)
                life.run(1, 1)
                written = (w.key for w in life.api.writes[seen:] if w.plural == "pods")
                _start_in(alike, life, dict.fromkeys(written))
                alike.run(1)
            for decider in chance.sample(deciders, len(deciders)):
                seconds[decider].append(decider.seconds_for(demand))
        active, same, plain = (1000 * statistics.median(seconds[decider]) for decider in deciders)
        neighbours = deciders[0].cache.state.snapshot.neighbours
        yield (
            f"{rate} pods a second: the median decision takes {active:.3f} ms; that is "
            f"{active / same:.2f} times the {same:.3f} ms with the same bookings, and "
            f"{active / plain:.2f} times the {plain:.3f} ms with no change at all, "
            f"while {len(neighbours.giving_way_in.members('lab'))} "
            f"pods give way and {len(neighbours.off_their_gpus_in.members('lab'))} are suspended"
        )
    for decider in deciders:
        decider.stop()
    still.close()
    alike.close()


def measure(demands: Sequence[Demand], nodes: int) -> Iterator[str]:
    life = _with_notebooks(nodes)
    _add_budgets(life, idle={"after": f"{_AFTER_MINUTES}m"}, suspend=True)
    life.plugins = notebooks = _Notebooks(life)
    with collecting_as_the_controller_does():
        life.run(60 * _AFTER_MINUTES, _TICK_SECONDS)
        life.add("batch", "batch", 3 * nodes)
        life.run(60 * _SETTLING_MINUTES, _TICK_SECONDS)
        yield f"{life.running()['batch']} of {3 * nodes} batch pods run on {8 * nodes} notebooks' GPUs"
        yield from _writes(life, notebooks)
        yield from _decisions(life, demands)
    life.stage.close()


def activity(folder: Path) -> Iterator[str]:
    logs.configure("warning")
    pods = trace.read_pods(folder / "openb_pod_list_default.csv")
    return measure([pod.demand for pod in pods], _NODES)
