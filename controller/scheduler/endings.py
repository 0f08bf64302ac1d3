"""By when each placed pod's room is free, going by its time limit or its deletion."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from controller.scheduler.events import BookingsChanged, PodMoved
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState, Spot
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.reservations import SLACK_SECONDS
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.runtime.steps import Steps, batches

OVERDUE_SECONDS = 300
"""What is later than this is no longer counted on, be it a pod's end or a planned start."""
# From a pod's end until its claims are freed, and the next pod is running.
_HANDOVER_SECONDS = 20


def end_of(placed: PlacedPod) -> float:
    """It only ever moves forward, as long as the pod starts within a minute of its allocation."""
    by_deletion = math.inf if placed.ends_by is None else placed.ends_by + SLACK_SECONDS
    if placed.free_after is None:
        return by_deletion
    started_by = placed.since if placed.is_counting else placed.since + SLACK_SECONDS
    return min(by_deletion, started_by + placed.free_after + _HANDOVER_SECONDS)


def seconds_of(workloads: Iterable[Workload]) -> float:
    """How long pods that are allocated together may keep their room."""
    longest = 0.0
    for workload in workloads:
        if workload.is_awaited or workload.asks.free_after is None:
            return math.inf
        longest = max(longest, workload.asks.free_after)
    return SLACK_SECONDS + longest + _HANDOVER_SECONDS


class Ending(NamedTuple):
    """Some room that comes free: a claim's devices, or a pod's CPU and RAM."""

    at: float
    spot: Spot
    namespace: str = ""
    cost: Cost = FREE
    pod: str = ""
    """The key of the pod, if the room is its CPU and RAM."""


class Endings:
    """Each node's endings. They are worked out when asked for, and kept until the node changes."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_node: dict[str, list[Ending]] = {}
        self._limited: set[str] = set()
        self._not_before = -math.inf
        snapshot.events.subscribe(PodMoved, self._on_pod)
        snapshot.events.subscribe(BookingsChanged, self._on_bookings)

    def __bool__(self) -> bool:
        """Whether any pod with a GPU has a time limit."""
        return bool(self._limited)

    def _on_pod(self, moved: PodMoved) -> None:
        key, placed = moved.pod.key, self._snapshot.neighbours.get(moved.pod.key)
        self._by_node.pop(moved.pod.node, None)
        if placed and placed.claim_keys and placed.time_limit is not None:
            self._limited.add(key)
        else:
            self._limited.discard(key)

    def _on_bookings(self, change: BookingsChanged) -> None:
        if change.before:
            self._by_node.pop(change.before.name, None)

    def forget(self, now: float) -> None:
        """For a wall clock that has been set. Pods whose limits it has passed get time to end."""
        self._by_node, self._not_before = {}, now + SLACK_SECONDS

    def on(self, name: str, now: float) -> list[Ending]:
        """The earliest first. Those that are long overdue are left out, as their pods are stuck."""
        if name not in self._by_node:
            if (node := self._snapshot.booked(name)) is None:
                return []
            self._by_node[name] = sorted(self._of(node), key=lambda ending: ending.at)
        found = self._by_node[name]
        if found and found[0].at < now - OVERDUE_SECONDS:
            return [e for e in found if e.at == -math.inf or e.at >= now - OVERDUE_SECONDS]
        return found

    def on_all(self, names: Iterable[str], now: float) -> Steps[list[Ending]]:
        found: list[Ending] = []
        for batch in batches(names, 16):
            found += (ending for name in batch for ending in self.on(name, now))
            yield
        return sorted(found, key=lambda ending: ending.at)

    def of_namespaces(self, names: Collection[str], now: float) -> Steps[list[Ending]]:
        """Those of their claims."""
        snapshot = self._snapshot
        nodes = {pod.node for name in names for pod in snapshot.neighbours.in_namespace(name)}
        found = yield from self.on_all(nodes | snapshot.with_unused_claims, now)
        return [ending for ending in found if ending.namespace in names]

    def of_claim(self, key: str) -> float:
        """A claim is freed with its last pod, and at once if it has none."""
        return max(map(self._of_pod, self._snapshot.neighbours.using_claim(key)), default=-math.inf)

    def _of_pod(self, pod: PlacedPod) -> float:
        return max(end_of(pod), self._not_before)

    def _of(self, node: NodeState) -> list[Ending]:
        found = [
            Ending(self._of_pod(pod), Spot(node.name, resources=pod.requests), pod=pod.key)
            for pod in self._snapshot.neighbours.on_node(node.name)
            if not pod.is_reserved
        ]
        for key in {**node.claims, **node.others.claims}:
            if (at := self.of_claim(key)) < math.inf:
                shares = node.claims.get(key, ())
                spot = Spot(node.name, shares, devices=node.others.of_claims([key]))
                found.append(Ending(at, spot, key.partition("/")[0], costs.of_shares(node, shares)))
        return [ending for ending in found if ending.at < math.inf]
