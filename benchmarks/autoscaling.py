"""Node-hours and waits when the trace's pods bring their own nodes.

The cycle, the asking for nodes and consolidation are the controller's own. The autoscaler is a
model: it adds a node for each placeholder that fits on none, and removes nodes that stay empty.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from controller.engine import EvictionReason, Workload
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.node_state import Tenure
from controller.scheduler.provisioning import shapes
from controller.scheduler.provisioning.consolidation import Consolidation
from controller.scheduler.provisioning.placeholders import Placeholder
from controller.scheduler.provisioning.scale_up import ScaleUp
from controller.scheduler.state import Tuning
from gpu_core.api import autoscaler
from gpu_core.api.settings import Settings
from gpu_core.k8s.objects import Metadata, Node
from gpu_core.k8s.pod import ContainerStatus, PodStatus
from gpu_core.k8s.quantity import MIB
from gpu_core.runtime.steps import finish
from kubectl_gpu.commands.simulate import trace
from kubectl_gpu.commands.simulate.timed import Job, Method, Replay
from kubectl_gpu.commands.simulate.trace import TimedPod, TracePod

_HOUR = 3600
_BOOT_SECONDS = 300
_EMPTY_SECONDS = 600
_LOOK_SECONDS = 2
_GPUS = 8
_RUNNING = PodStatus(container_statuses=(ContainerStatus(name="main", container_id="main"),))
_LABELS = {"node.kubernetes.io/instance-type": "g3"}
# The trace's largest node, on which each of its pods fits.
_SHAPE = {
    "labels": _LABELS,
    "gpus": {"count": _GPUS, "productName": "G3", "memory": "32000Mi"},
    "resources": {"cpu": 128, "memory": "768Gi"},
}


class ElasticReplay(Replay):
    """It begins with no node."""

    def __init__(self, *, consolidates: bool, restarts: bool = False) -> None:
        values = {"kind": "karpenter", "nodeShapes": {"g3": _SHAPE}, "consolidate": consolidates}
        self._settings = settings = autoscaler.read(values)
        super().__init__(
            (), Fragmentation(), Method(Tuning(autoscaler=settings), restarts=restarts)
        )
        self._nodes: dict[str, Node] = {}
        self.snapshot.neighbours.nodes = self._nodes
        self._empty = finish(shapes.shapes_of(settings.node_shapes, ()))["g3"].empty
        self._scale_up = ScaleUp(self.engine.state, self.engine.queue)
        self._consolidation = Consolidation(self.engine.state)
        self._placeholders: list[Placeholder] = []
        self._judged: set[str] = set()
        self._empty_since: dict[str, float] = {}
        self._looks: set[float] = set()
        self._seen_version = -1
        self._numbers = itertools.count()
        self.bought = 0
        self.node_seconds = 0.0

    def workload_for(self, job: Job) -> Workload:
        """A pod runs as soon as it is placed, which shows the controller that a new node works."""
        workload = super().workload_for(job)
        assert workload.pod
        pod = workload.pod.model_copy(update={"status": _RUNNING})
        return dataclasses.replace(workload, pod=pod)

    def _look_in(self, seconds: float) -> None:
        if (moment := self.now + seconds) not in self._looks:
            self._looks.add(moment)
            self._at(moment, lambda: self._looks.discard(moment))

    def _decide(self) -> None:
        super()._decide()
        if (
            self._placeholders
            or self._scale_up.is_watching_the_clock
            or not self.engine.queue.is_empty()
        ):
            self._ask()
        if self._settings.consolidate and not self._scale_up.awaits_nodes:
            self._consolidate()
        self._remove_empty_nodes()

    def _ask(self) -> None:
        changes = finish(self._scale_up.round(self._placeholders, self.now))
        self._placeholders = [p for p in self._placeholders if p not in changes.delete]
        self._judged.update(node.key for node in changes.initialized)
        for wish in changes.create:
            self._placeholders.append(
                Placeholder(str(next(self._numbers)), wish.required, self.now)
            )
        for _ in range(len(self._placeholders) - len(self._nodes.keys() - self._judged)):
            self._buy()
        if self._scale_up.is_watching_the_clock:
            self._look_in(_LOOK_SECONDS)

    def _buy(self) -> None:
        name, created = f"node-{self.bought}", datetime.fromtimestamp(self.now, UTC)
        metadata = Metadata(name=name, uid=name, labels=_LABELS, creation_timestamp=created)
        self._nodes[name] = Node(metadata=metadata)
        self.bought, self.node_seconds = self.bought + 1, self.node_seconds - self.now
        state = dataclasses.replace(self._empty, name=name, tenure=Tenure.WHILE_USED)
        self._at(self.now + _BOOT_SECONDS, lambda: self.snapshot.put_node(state))

    def _set_tenure(self, name: str, tenure: Tenure) -> None:
        if node := self.snapshot.booked(name):
            self.snapshot.put_node(dataclasses.replace(node, tenure=tenure))

    def _consolidate(self) -> None:
        state, before = self.engine.state, self._consolidation.node
        if state.version != self._seen_version:
            self._look_in(self._settings.consolidate_after_seconds)
        if move := finish(self._consolidation.next_move(self.now)):
            self.engine.assume_eviction(move, self.now)
            self._evict(move)
        if self._consolidation.node != before:
            self._set_tenure(before, Tenure.WHILE_USED)
            self._set_tenure(self._consolidation.node, Tenure.ENDING)
        if self._consolidation.node or before:
            self._look_in(_LOOK_SECONDS)
        self._seen_version = state.version

    def _remove_empty_nodes(self) -> None:
        for node in self.snapshot.nodes():
            if not node.is_idle:
                self._empty_since.pop(node.name, None)
            elif node.name not in self._empty_since:
                self._empty_since[node.name] = self.now
                self._look_in(_EMPTY_SECONDS)
            elif self.now >= self._empty_since[node.name] + _EMPTY_SECONDS:
                self.snapshot.drop_node(node.name)
                del self._nodes[node.name]
                self.node_seconds += self.now

    def run(self, rows: list[TimedPod]) -> "ElasticReplay":
        for row in rows:
            self.add(row)
        while self.step():
            pass
        assert not self._nodes
        assert all(job.is_done for job in self.outcome.jobs)
        return self


def _with_a_whole_gpu(row: TimedPod) -> TimedPod:
    if row.pod.gpu_milli >= 1000:
        return row
    needs = row.pod.demand.node
    demand = trace.demand_for(Settings(), 1, needs.cpu_milli, needs.ram_bytes // MIB)
    return dataclasses.replace(row, pod=TracePod(demand, row.pod.gpu_milli))


def _least_node_hours(rows: list[TimedPod]) -> float:
    """If nodes came and went at once, and shares could be split between GPUs."""
    starts = [(row.arrives_at, row.pod.gpu_milli) for row in rows]
    ends = [(row.arrives_at + row.seconds, -row.pod.gpu_milli) for row in rows]
    gpu_milli, seconds = 0, 0.0
    for (moment, change), (following, _) in itertools.pairwise(sorted(starts + ends)):
        gpu_milli += change
        seconds += math.ceil(gpu_milli / (1000 * _GPUS)) * (following - moment)
    return seconds / _HOUR


def autoscaling(folder: Path) -> Iterator[str]:
    shares = trace.read_timed_pods(folder / "openb_pod_list_default.csv")
    whole = list(map(_with_a_whole_gpu, shares))
    runs = {
        "whole GPUs": (whole, ElasticReplay(consolidates=False)),
        "whole GPUs, consolidated": (whole, ElasticReplay(consolidates=True)),
        "shares": (shares, ElasticReplay(consolidates=False)),
        "shares, consolidated": (shares, ElasticReplay(consolidates=True)),
        "shares, consolidated, no checkpoints": (
            shares,
            ElasticReplay(consolidates=True, restarts=True),
        ),
    }
    hours = []
    for name, (rows, replay) in runs.items():
        outcome = replay.run(rows).outcome
        hours.append(replay.node_seconds / _HOUR)
        waits = sorted(job.waited_seconds for job in outcome.jobs)
        yield (
            f"{name}: {hours[-1]:.0f} node-hours ({hours[-1] / hours[0]:.3f} times) on {replay.bought} "
            f"nodes; {len(waits)} pods wait {statistics.fmean(waits):.1f} s on average and "
            f"{waits[-1]:.0f} s at most, and {100 * sum(map(bool, waits)) / len(waits):.1f} % wait at all; "
            f"{outcome.evictions[EvictionReason.CONSOLIDATED]} moves; "
            f"{outcome.busy_gpu_seconds / _HOUR:.0f} GPU-hours run"
        )
    yield f"the least that is possible: {_least_node_hours(shares):.0f} node-hours"
