"""Where every pod is, GPU or not, indexed for the questions that placement asks."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from controller.scheduler.placement import pod_rules
from controller.scheduler.placement.pod_rules import HostPort, Labels, NamespaceLabels, Pull, Term
from controller.scheduler.placement.tallies import Pulls, Tallies, Tally
from gpu_core import names
from gpu_core.api import hold, time_limits
from gpu_core.k8s import pod_resources
from gpu_core.k8s.objects import Node
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, batches

K = TypeVar("K")
_ANY_NAMESPACE = "*"
_NO_PORTS: frozenset[HostPort] = frozenset()

QUICK_SECONDS = 30
"""Kubernetes' default grace period. All pods that end within it count as equally quick."""


class Stake(NamedTuple):
    """What makes a pod a worse victim than others, whatever its size. The least goes first."""

    is_bare: bool = False
    """Nothing would recreate it."""
    grace_seconds: float = QUICK_SECONDS


ORDINARY = Stake()


@dataclass(frozen=True, slots=True)
class PlacedPod:
    """A pod that is bound to a node, or that we expect to be. Equal ones count the same."""

    key: str
    node: str
    namespace: str
    labels: Labels
    requests: tuple[tuple[str, int], ...]
    ends_by: float | None
    """Set once it is being deleted, or we have decided to evict it."""
    permanent: bool
    """It belongs to the node, as a DaemonSet's does, so waiting will not free its room."""
    ports: frozenset[HostPort]
    repels: tuple[Term, ...]
    pulls: tuple[Pull, ...]
    claim_keys: tuple[str, ...]
    priority: int
    gang: str | None
    movable: bool | None
    """None leaves it to the chart's default."""
    won_by: str | None
    """The purpose of its reservation, if evictions made its room."""
    stake: Stake
    since: float = field(compare=False)
    """Its status.startTime, from which its time limit counts, or when we saw that if it was earlier.

    Until its kubelet has reported one, it is when the pod was assumed, so the real start is later.
    A new leader reads the same startTime. For a pod with none yet, it takes when it first saw the pod.
    """
    pod: Pod = field(compare=False)
    is_reserved: bool = False
    """It still waits, and is here only so that other pods' affinity and ports take it into account."""
    deleted_by: float | None = field(default=None, compare=False)
    """Its deletionTimestamp, by our clock. `ends_by` is earlier while we are cutting that short."""
    time_limit: float | None = None
    """In seconds from its start: its activeDeadlineSeconds, or what we are about to write there."""
    overtime: float = 0
    """The most that it takes to end once its limit is reached."""
    is_counting: bool = False
    """It has a limit and a startTime, so `since` will not move again."""
    gives_way: bool = False
    """It has been told that it is idle for longer than its team's rule allows."""
    suspends_by: float | None = None
    """Set while it is being suspended. Its GPU is free by then, and it keeps all else."""
    is_suspended: bool = False
    resumed_at: float = field(default=-math.inf, compare=False)

    @classmethod
    def of(cls, pod: Pod, node: str, since: float = 0, gang: str | None = None) -> "PlacedPod":
        meta, limit = pod.metadata, pod.spec.active_deadline_seconds
        return cls(
            pod.key,
            node,
            meta.namespace,
            meta.labels,
            pod_resources.requests_of(pod),
            ends_by=meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None,
            permanent=pod.belongs_to_node,
            ports=pod_rules.host_ports(pod) or _NO_PORTS,
            repels=pod_rules.repelled_by(pod),
            pulls=pod_rules.pulls_on_others(pod),
            claim_keys=tuple(sorted(pod.used_claim_keys())),
            priority=pod.spec.priority,
            gang=gang,
            movable=_movable(pod),
            won_by=hold.won_by(pod),
            stake=_stake(pod),
            since=since,
            pod=pod,
            time_limit=limit,
            overtime=time_limits.overtime_of(pod, limit),
            is_counting=limit is not None and pod.status.start_time is not None,
            gives_way=pod.has_condition(names.IDLE_CONDITION),
        )

    def limited_to(self, seconds: float | None, overtime: float) -> "PlacedPod":
        """With a limit that has been decided on, unless it has a lower one."""
        if seconds is None or (self.time_limit is not None and self.time_limit < seconds):
            return self
        return replace(self, time_limit=seconds, overtime=overtime)

    @property
    def free_after(self) -> float | None:
        """The latest moment, in seconds from `since`, at which its limit has freed its room."""
        return None if self.time_limit is None else self.time_limit + self.overtime

    def shifted(self, seconds: float) -> "PlacedPod":
        return replace(
            self,
            since=self.since + seconds,
            ends_by=self.ends_by and self.ends_by + seconds,
            deleted_by=self.deleted_by and self.deleted_by + seconds,
        )

    @property
    def has_gpu_since(self) -> float:
        """A pod that has been resumed has the protections of one that has just started."""
        return max(self.since, self.resumed_at)

    @property
    def is_off_its_gpu(self) -> bool:
        """It is suspended, or about to be."""
        return self.is_suspended or self.suspends_by is not None

    @property
    def has_reclaimed(self) -> bool:
        return self.won_by == hold.RECLAIM

    @property
    def terminating(self) -> bool:
        return self.ends_by is not None

    @property
    def is_unevictable(self) -> bool:
        return self.permanent or self.pod.is_system_critical


def _stake(pod: Pod) -> Stake:
    grace_seconds = max(QUICK_SECONDS, pod.spec.termination_grace_period_seconds)
    stake = Stake(not pod.would_be_recreated, grace_seconds)
    return ORDINARY if stake == ORDINARY else stake


def _movable(pod: Pod) -> bool | None:
    if not pod.spec.resource_claims or not pod.would_be_recreated:
        return False
    text = pod.metadata.annotations.get(names.MOVABLE)
    if text is None:
        # A move would lose the state that suspending is there to keep.
        return False if pod.has_condition(names.SUSPENDABLE_CONDITION) else None
    return text.strip().lower() == "true"


class _Groups(dict[K, dict[str, PlacedPod]]):
    """Pods by something that they have in common, and then by key. No group is ever empty."""

    def put(self, group: K, key: str, placed: PlacedPod | None) -> None:
        if placed:
            self.setdefault(group, {})[key] = placed
        elif group in self:
            self[group].pop(key, None)
            if not self[group]:
                del self[group]

    def members(self, group: K) -> list[PlacedPod]:
        return list(self.get(group, {}).values())


class Neighbours:
    """The placed pods, and the labels of all nodes and namespaces, to which pods' rules refer."""

    def __init__(
        self, nodes: Mapping[str, Node] | None = None, labels_of: NamespaceLabels = lambda _: {}
    ) -> None:
        self.nodes = {} if nodes is None else nodes
        self.labels_of = labels_of
        self._placed: dict[str, PlacedPod] = {}
        self._by_namespace = _Groups[str]()
        self._by_node = _Groups[str]()
        self._by_claim = _Groups[str]()
        self._by_port = _Groups[tuple[int, str]]()
        self._repelling: dict[str, _Groups[Term]] = {}
        """By the namespace that a term applies to."""
        self._pulls = Pulls()
        self._tallies = Tallies()
        self._by_gang = _Groups[str]()
        self.reclaimed_in = _Groups[str]()
        """By namespace."""
        self.terminating_on = _Groups[str]()
        self.suspending_on = _Groups[str]()
        self.giving_way_in = _Groups[str]()
        self.off_their_gpus_in = _Groups[str]()
        """These two are by namespace, and leave out the pods that are being deleted."""
        self.priorities: dict[int, Counter[str]] = {}
        """How many pods of each priority there are in each namespace, nodes' own pods apart."""
        self.movables: Counter[bool | None] = Counter()

    def add_node(self, node: Node) -> None:
        self.nodes = {**self.nodes, node.key: node}

    def get(self, key: str) -> PlacedPod | None:
        return self._placed.get(key)

    def put(self, key: str, placed: PlacedPod | None) -> None:
        """None takes the pod off its node."""
        if before := self._placed.pop(key, None):
            self._index(key, before, None)
        if placed:
            self._placed[key] = placed
            self._index(key, placed, placed)

    def _index(self, key: str, pod: PlacedPod, entry: PlacedPod | None) -> None:
        self._by_namespace.put(pod.namespace, key, entry)
        self._by_node.put(pod.node, key, entry)
        self._tallies.note(pod, 1 if entry else -1)
        if pod.pulls:
            self._pulls.add(pod.namespace, pod.node, pod.pulls, 1 if entry else -1)
        if pod.gang:
            self._by_gang.put(pod.gang, key, entry)
        if pod.has_reclaimed and not pod.terminating:
            self.reclaimed_in.put(pod.namespace, key, entry)
        if pod.suspends_by is not None:
            self.suspending_on.put(pod.node, key, entry)
        if (pod.is_off_its_gpu or pod.gives_way) and not pod.terminating:
            groups = self.off_their_gpus_in if pod.is_off_its_gpu else self.giving_way_in
            groups.put(pod.namespace, key, entry)
        if pod.terminating:
            self.terminating_on.put(pod.node, key, entry)
        elif not pod.permanent and not pod.is_reserved:
            self._count(pod, 1 if entry else -1)
        for claim_key in pod.claim_keys:
            self._by_claim.put(claim_key, key, entry)
        for port in pod.ports:
            self._by_port.put((port.number, port.protocol), key, entry)
        for term in pod.repels:
            # A list of many namespaces is checked when it is asked about, and not indexed.
            is_plain = len(term.namespaces) == 1 and term.namespace_labels is None
            scope = min(term.namespaces) if is_plain else _ANY_NAMESPACE
            terms = self._repelling.setdefault(scope, _Groups())
            terms.put(term, key, entry)
            if not terms:
                del self._repelling[scope]

    def _count(self, pod: PlacedPod, change: int) -> None:
        self.movables[pod.movable] += change
        counts = self.priorities.setdefault(pod.priority, Counter())
        counts[pod.namespace] += change
        if not counts[pod.namespace]:
            del counts[pod.namespace]
        if not counts:
            del self.priorities[pod.priority]

    def domain(self, node: str, topology_key: str) -> str | None:
        found = self.nodes.get(node)
        return found.metadata.labels.get(topology_key) if found else None

    def on_node(self, name: str) -> list[PlacedPod]:
        return self._by_node.members(name)

    def all(self) -> list[PlacedPod]:
        return list(self._placed.values())

    def terminating(self) -> list[PlacedPod]:
        return [pod for pods in self.terminating_on.values() for pod in pods.values()]

    def in_namespace(self, name: str) -> list[PlacedPod]:
        return self._by_namespace.members(name)

    def is_used(self, claim_key: str) -> bool:
        return claim_key in self._by_claim

    def has_any_off_its_gpu(self) -> bool:
        return bool(self.off_their_gpus_in) or any(pod.is_suspended for pod in self.terminating())

    def in_gang(self, key: str) -> list[PlacedPod]:
        return self._by_gang.members(key)

    def using_claim(self, claim_key: str) -> list[PlacedPod]:
        return self._by_claim.members(claim_key)

    def using_port(self, port: HostPort) -> list[PlacedPod]:
        """On any address."""
        return self._by_port.members((port.number, port.protocol))

    def _covered_by(self, term: Term) -> list[str]:
        named = term.namespaces if term.namespace_labels is None else self._by_namespace
        return [name for name in named if term.covers(name, self.labels_of)]

    def in_scope_of(self, term: Term) -> list[PlacedPod]:
        return [pod for name in self._covered_by(term) for pod in self._by_namespace.members(name)]

    def tally(self, term: Term, *, with_terminating: bool) -> Steps[Tally]:
        """How many of the pods that the term picks are on each node."""
        namespaces = frozenset(self._by_namespace.keys() & self._covered_by(term))
        return self._tallies.of(term.labels, namespaces, with_terminating, self.in_namespace)

    def pulling(self, namespace: str, labels: Labels) -> list[tuple[Term, Mapping[str, int]]]:
        """The placed pods' soft terms that pick a pod, each with its weight on each node."""
        return self._pulls.on(namespace, labels, self.labels_of)

    def repelling(self, namespace: str) -> list[tuple[Term, Mapping[str, PlacedPod]]]:
        """The anti-affinity terms that may apply to a namespace, each with the pods that have it."""
        groups = filter(None, map(self._repelling.get, (namespace, _ANY_NAMESPACE)))
        return [entry for terms in groups for entry in terms.items()]

    def clients(self, claim_key: str, request: str) -> int:
        """The containers that use a request at once, in all the placed pods."""
        return sum(user.pod.clients_of(claim_key, request) for user in self.using_claim(claim_key))


class ChangedNeighbours(Neighbours):
    """Other neighbours, with some pods added and some taken away. Those others never change by it.

    It answers the questions that placement asks. Preemption's own indexes are not carried over.
    """

    def __init__(self, base: Neighbours, without: Iterable[str] = ()) -> None:
        super().__init__(base.nodes, base.labels_of)
        self._base = base
        self._hidden = set(without)

    def put(self, key: str, placed: PlacedPod | None) -> None:
        self._hidden.add(key)
        super().put(key, placed)

    def _shown(self, pods: Iterable[PlacedPod]) -> list[PlacedPod]:
        return [pod for pod in pods if pod.key not in self._hidden]

    def using_claim(self, claim_key: str) -> list[PlacedPod]:
        return super().using_claim(claim_key) + self._shown(self._base.using_claim(claim_key))

    def using_port(self, port: HostPort) -> list[PlacedPod]:
        return super().using_port(port) + self._shown(self._base.using_port(port))

    def in_scope_of(self, term: Term) -> list[PlacedPod]:
        return super().in_scope_of(term) + self._shown(self._base.in_scope_of(term))

    def _seen(self, key: str) -> PlacedPod | None:
        return self.get(key) if key in self._hidden else self._in_base(key)

    def _in_base(self, key: str) -> PlacedPod | None:
        base = self._base
        return base._seen(key) if isinstance(base, ChangedNeighbours) else base.get(key)

    def _taken_away(self) -> list[PlacedPod]:
        return list(filter(None, map(self._in_base, self._hidden)))

    def tally(self, term: Term, *, with_terminating: bool) -> Steps[Tally]:
        own = yield from super().tally(term, with_terminating=with_terminating)
        inherited = yield from self._base.tally(term, with_terminating=with_terminating)
        by_node = inherited.by_node
        by_node.update(own.by_node)
        for batch in batches(self._taken_away()):
            for pod in batch:
                counts = with_terminating or not pod.terminating
                if counts and term.picks(pod.namespace, pod.labels, self.labels_of):
                    by_node[pod.node] -= 1
            yield
        return Tally(by_node, own.looks + inherited.looks + len(self._hidden))

    def pulling(self, namespace: str, labels: Labels) -> list[tuple[Term, Mapping[str, int]]]:
        found = self._base.pulling(namespace, labels)
        gone = {term: Counter[str]() for term, _ in found}
        for pod in self._taken_away() if found else ():
            for term, weight in pod.pulls:
                if term in gone:
                    gone[term][pod.node] -= weight
        undone = [(term, weights) for term, weights in gone.items() if weights]
        return [*super().pulling(namespace, labels), *found, *undone]

    def repelling(self, namespace: str) -> list[tuple[Term, Mapping[str, PlacedPod]]]:
        inherited = (
            (term, {pod.key: pod for pod in self._shown(pods.values())})
            for term, pods in self._base.repelling(namespace)
        )
        return [*super().repelling(namespace), *inherited]
