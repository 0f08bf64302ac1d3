"""Follows each new node from its arrival until it has helped, or failed to.

A booking proves nothing: the pod may never be bound, or the GPU may fail at its first use. A node has
helped once pods have run there for a while and nothing has gone wrong with it. Pods that start and
then simply end count neither way, as short jobs do that.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler import events
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.provisioning import groups
from controller.scheduler.provisioning.groups import PendingGroup
from controller.scheduler.provisioning.new_nodes import is_leaving
from controller.scheduler.provisioning.requirements import NodeRequirements
from controller.scheduler.provisioning.shapes import NodeShape
from controller.scheduler.state import ClusterState
from gpu_core.k8s.objects import Node
from gpu_core.runtime.steps import Steps

_STAY_SECONDS = 300


class Wish(NamedTuple):
    """A node that is planned, and for whom."""

    required: NodeRequirements
    shape: NodeShape
    groups: Collection[PendingGroup]


class Verdicts(NamedTuple):
    """In the subjects of backoffs."""

    cleared: set[Hashable]
    failed: dict[Hashable, str]
    """With the cause."""


def with_shapes(subjects: Iterable[Hashable], shapes: Sequence[str]) -> list[Hashable]:
    return [(subject, shape) for subject in subjects for shape in shapes]


def _troubles(node: Node | None, state: NodeState | None) -> Iterator[str]:
    """Each completes "the new node ..."."""
    if node is None or is_leaving(node):
        yield "was taken away"
    elif state is None or state.closed:
        yield "stopped serving"
    else:
        for info in state.gpus:
            gpu = info.gpu
            if gpu.problem or info.settings.taints:
                yield f"lost GPU {gpu.index}"
            if gpu.mps_problem or info.settings.inventory.mps.problem:
                yield f"lost MPS on GPU {gpu.index}"


@dataclass
class _Trial:
    """What has been seen of one new node."""

    uid: str
    shapes: Sequence[str]
    """The names of those that select it."""
    troubles_before_use: frozenset[str]
    wanted_by: frozenset[Hashable]
    """The subjects that were asking for such a node when it came."""
    subjects: set[Hashable] = field(default_factory=set)
    """Of the workloads that have been given GPUs here."""
    tenants: set[str] = field(default_factory=set)
    has_started_a_pod: bool = False
    booked_at: float = math.inf
    running_since: float = math.inf
    has_pods: bool = False

    def note_pod(self, subjects: Iterable[Hashable], tenant: str, *, has_started: bool) -> None:
        self.subjects.update(subjects)
        self.tenants.add(tenant)
        self.has_started_a_pod |= has_started

    def observe(self, pods: Sequence[PlacedPod], troubles: frozenset[str], now: float) -> None:
        self.has_pods = bool(pods)
        if self.tenants:
            self.booked_at = min(self.booked_at, now)
        else:
            self.troubles_before_use = troubles
        if any(map(_is_running, pods)):
            self.has_started_a_pod, self.running_since = True, min(self.running_since, now)

    @property
    def stakes(self) -> list[Hashable]:
        """The backoffs that its verdict bears on."""
        workloads = [*self.subjects, *self.bystanders]
        return [*workloads, *with_shapes([*workloads, *self.tenants], self.shapes)]

    @property
    def bystanders(self) -> list[Hashable]:
        """A paused workload can take each node that others ask for, so they must pause too."""
        is_taken = self.tenants and self.wanted_by.isdisjoint(self.subjects)
        return list(self.wanted_by) if is_taken else []


class Trials:
    """The new nodes that have neither helped nor failed yet."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._wait_seconds = state.tuning.autoscaler.node_start_seconds + _STAY_SECONDS
        self._by_node: dict[str, _Trial] = {}
        self._asked_for: dict[str, tuple[Hashable, float]] = {}
        """By a pod's key: its group's subject, and when it last wanted a node."""
        self._wishes: Sequence[Wish] = ()
        """Those of the last round."""
        self.awaited: set[Hashable] = set()
        """The subjects that have pods on a node whose verdict should come soon."""
        self.is_following = False
        # Rounds alone would miss a pod that comes and goes between two of them.
        state.events.subscribe(events.PodMoved, lambda moved: self._note_pod(moved.pod))

    def note_asking(self, wishes: Sequence[Wish], now: float) -> Steps[None]:
        """Remembers who wants a node, since a placed pod no longer shows which group it was in."""
        self._wishes = wishes
        known = self._asked_for.items()
        self._asked_for = {
            key: asked for key, asked in known if now < asked[1] + self._wait_seconds
        }
        for group in {group for wish in wishes for group in wish.groups}:
            self._asked_for |= dict.fromkeys(group.pod_keys, (group.subject, now))
            yield

    def begin(self, node: Node, shapes: Sequence[str]) -> None:
        troubles = frozenset(_troubles(node, self._state.snapshot.booked(node.key)))
        met = (w for w in self._wishes if w.required.is_met_by(node.metadata.labels, w.shape))
        wanting = {group for wish in met for group in wish.groups}
        wanted_by = frozenset(subject for group in wanting for subject in group.subjects)
        self._by_node[node.key] = _Trial(node.metadata.uid, shapes, troubles, wanted_by)
        for placed in self._pods_on(node.key):
            self._note_pod(placed)

    def _pods_on(self, name: str) -> list[PlacedPod]:
        return list(filter(_is_a_workload, self._state.snapshot.neighbours.on_node(name)))

    def _subjects_of(self, placed: PlacedPod) -> list[Hashable]:
        asked = self._asked_for.get(placed.key)
        return [*(asked[:1] if asked else ()), *groups.owner_subjects(placed.pod)]

    def _note_pod(self, placed: PlacedPod) -> None:
        if (trial := self._by_node.get(placed.node)) and _is_a_workload(placed):
            tenant = groups.tenant_of(placed.namespace, self._state)
            trial.note_pod(self._subjects_of(placed), tenant, has_started=self._has_run(placed))

    def _has_run(self, placed: PlacedPod) -> bool:
        """A pod that runs for a moment is never seen running. It goes without being deleted."""
        is_gone = self._state.snapshot.neighbours.get(placed.key) is None
        has_finished = is_gone and bool(placed.pod.spec.node_name) and not placed.terminating
        return placed.pod.started or has_finished

    def judge(self, nodes: Mapping[str, Node], now: float) -> Steps[Verdicts]:
        verdicts = Verdicts(set(), {})
        for name, trial in list(self._by_node.items()):
            node = nodes.get(name)
            same = node if node and node.metadata.uid == trial.uid else None
            if self._is_over(name, trial, same, verdicts, now):
                del self._by_node[name]
            yield
        # A pod whose image never comes must not keep others waiting for a verdict.
        recent = [t for t in self._by_node.values() if 0 <= now - t.booked_at < self._wait_seconds]
        self.awaited = {subject for trial in recent if trial.has_pods for subject in trial.stakes}
        self.is_following = bool(recent)
        return verdicts

    def _is_over(
        self, name: str, trial: _Trial, node: Node | None, verdicts: Verdicts, now: float
    ) -> bool:
        pods, had_pods = self._pods_on(name), trial.has_pods
        running = list(filter(_is_running, pods))
        troubles = frozenset(_troubles(node, self._state.snapshot.booked(name)))
        trial.observe(pods, troubles, now)
        troubles -= trial.troubles_before_use
        is_going = node is None or is_leaving(node)
        if is_going and not trial.has_started_a_pod:
            cause = f"no pod started on the new node {name}"
            verdicts.failed.update(dict.fromkeys([*trial.subjects, *trial.bystanders], cause))
            return True
        if troubles and (pods or had_pods):
            # Not the whole shape: a workload can break a GPU, and must not pause other tenants.
            blamed = with_shapes([*trial.subjects, *trial.bystanders, *trial.tenants], trial.shapes)
            cause = f"the new node {name} {min(troubles)} soon after it was first used"
            verdicts.failed.update(dict.fromkeys(blamed, cause))
            return True
        if running and now >= trial.running_since + _STAY_SECONDS:
            subjects = {subject for placed in running for subject in self._subjects_of(placed)}
            tenants = {groups.tenant_of(placed.namespace, self._state) for placed in running}
            verdicts.cleared.update(subjects, with_shapes([*subjects, *tenants], trial.shapes))
            return True
        return is_going

    def end_deserted(self, wishes: Sequence[Wish], kept: Collection[str]) -> dict[Hashable, str]:
        """Fails each empty node that pods have left, if they or its buyers want another.

        Returns whom to blame, and the cause. `kept` are those that a gang is going to use.
        """
        failed: dict[Hashable, str] = {}
        subjects = {s for wish in wishes for group in wish.groups for s in group.subjects}
        for name, trial in list(self._by_node.items()):
            state = self._state.snapshot.booked(name)
            back = subjects & (trial.subjects | trial.wanted_by) if trial.tenants else ()
            if back and name not in kept and state and state.is_idle:
                cause = f"pods have left the new node {name}, and it does not fit there"
                failed |= dict.fromkeys(with_shapes(back, trial.shapes), cause)
                del self._by_node[name]
        return failed


def _is_a_workload(placed: PlacedPod) -> bool:
    return bool(placed.claim_keys) and not placed.permanent and not placed.is_reserved


def _is_running(placed: PlacedPod) -> bool:
    return placed.pod.started and not placed.terminating
