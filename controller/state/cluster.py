"""Keeps placement's view of each node in step with the watched objects."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from controller.placement import device_taints, node_filters, pod_resources, state
from controller.placement.placer import Placer
from controller.placement.pod_filters import Neighbours, Placed
from controller.placement.state import Card, NodeState
from controller.state.ledger import Holding, Ledger
from controller.state.watches import Watches
from dra_driver.api.booking import Refusal
from dra_driver.api.grant import Grant
from dra_driver.api.inventory import GpuNode
from dra_driver.api.objects import Claim, DeviceToleration, Node, Slice
from dra_driver.api.pod import Pod
from dra_driver.api.share import Share
from dra_driver.api.taints import DeviceTaint, DeviceTaintRule


@dataclasses.dataclass(frozen=True, slots=True)
class _Seat:
    node: str
    requests: tuple[tuple[str, int], ...]


def _relevant(node: Node | None) -> object:
    if node is None:
        return None
    status = node.status
    return node.metadata.labels, node.spec, status.allocatable, status.declared_features, node.ready


class Cluster:
    def __init__(self, watches: Watches, ledger: Ledger, placer: Placer) -> None:
        self._watches = watches
        self._ledger = ledger
        self._placer = placer
        self._seats: dict[str, _Seat] = {}
        self._requested: dict[str, Counter[str]] = {}
        self._repelling: set[str] = set()
        self._admitted: set[str] = set()
        self._cards: dict[str, tuple[Card, ...]] = {}
        self._stale: set[str] = set()
        self._rules: device_taints.Rules | None = None
        self.on_room: Callable[[], None] = lambda: None
        """Something has changed that may let a waiting pod fit."""
        self.on_arrival: Callable[[], None] = lambda: None
        """A pod has come to a node, which can only help pods with affinity or spread."""
        watches.pods.subscribe(self._on_pod)
        watches.nodes.subscribe(self._on_node)
        watches.gpu_nodes.subscribe(self._on_inventory)
        watches.slices.subscribe(self._on_slice)
        watches.taint_rules.subscribe(self._on_taint_rule)
        watches.classes.subscribe(self._on_class)
        ledger.listeners.append(self._on_holding)

    def placer(self) -> Placer:
        """Brought up to date only now, so that a burst of changes to a node costs one rebuild."""
        for name in sorted(self._stale):
            if node := self._build(name):
                self._placer.update(node)
            else:
                self._placer.remove(name)
        self._stale.clear()
        return self._placer

    def _taint_rules(self) -> device_taints.Rules:
        if self._rules is None:
            rules = self._watches.taint_rules.items.values()
            self._rules = device_taints.Rules(rules, self._watches.classes.items)
        return self._rules

    def tolerated(self, tolerations: Sequence[DeviceToleration]) -> frozenset[DeviceTaint]:
        return self._taint_rules().tolerated(tolerations, datetime.now(UTC))

    def neighbours(self) -> Neighbours:
        def labels_of(namespace: str) -> Mapping[str, str]:
            found = self._watches.namespaces.get(namespace)
            return found.metadata.labels if found else {}

        repelling = list(self._placed(self._repelling))
        return Neighbours(
            self._watches.nodes.items, labels_of, lambda: self._placed(self._seats), repelling
        )

    def _placed(self, keys: Iterable[str]) -> Iterator[Placed]:
        pods = self._watches.pods.items
        return ((pods[key], self._seats[key].node) for key in keys)

    def claims_of(self, pod: Pod) -> list[Claim | None]:
        return [
            self._watches.claims.get(key or "") for key in dict.fromkeys(pod.claim_keys().values())
        ]

    def admit(self, pod: Pod, admitted: bool = True) -> None:
        """Counts a gated pod from the moment that we decide to let it through."""
        (self._admitted.add if admitted else self._admitted.discard)(pod.metadata.uid)
        self._reseat(pod.key)

    def is_admitted(self, pod: Pod) -> bool:
        return not pod.gated or pod.metadata.uid in self._admitted

    def live_clients(self, claim_key: str, grant: Grant, besides: Pod | None = None) -> int:
        return sum(
            pod.clients_of(claim_key, grant.request)
            for pod in self._watches.pods_by_claim[claim_key]
            if self.is_admitted(pod) and not (besides and pod.key == besides.key)
        )

    def booked_share(self, claim_key: str, grant: Grant) -> Share:
        """A grant cannot be edited, so pods that joined its claim later are counted on top."""
        share = grant.share
        if share.whole or (clients := self.live_clients(claim_key, grant)) <= share.clients:
            return share
        return dataclasses.replace(share, clients=clients)

    def _destination(self, pod: Pod) -> str | None:
        if pod.finished:
            return None
        if pod.spec.node_name or not pod.spec.resource_claims or not self.is_admitted(pod):
            return pod.spec.node_name or None
        claims = self.claims_of(pod)
        holdings = [self._ledger.get(claim) if claim else None for claim in claims]
        # A pod that still waits for a claim is going nowhere yet, and must not count against itself.
        if pod.metadata.uid not in self._admitted and not all(
            holding or (claim and claim.status.allocation)
            for claim, holding in zip(claims, holdings, strict=True)
        ):
            return None
        return next((holding.node for holding in holdings if holding), None)

    def _reseat(self, key: str) -> None:
        pod, before = self._watches.pods.get(key), self._seats.pop(key, None)
        node = self._destination(pod) if pod else None
        after = _Seat(node, pod_resources.requests_of(pod)) if pod and node else None
        self._repelling.discard(key)
        if pod and after:
            self._seats[key] = after
            if pod.spec.affinity.pod_anti_affinity.required:
                self._repelling.add(key)
        if before == after:
            return
        if before:
            self._requested[before.node] -= Counter(dict(before.requests))
            if not self._requested[before.node]:
                del self._requested[before.node]
            self._stale.add(before.node)
            self.on_room()
        if after:
            self._requested.setdefault(after.node, Counter()).update(dict(after.requests))
            self._stale.add(after.node)
            self.on_arrival()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod
        if new is None or new.spec.node_name:
            self._admitted.discard(pod.metadata.uid)
        self._reseat(pod.key)

    def _on_holding(self, before: Holding | None, after: Holding | None) -> None:
        for holding in filter(None, (before, after)):
            self._stale.add(holding.node)
            for pod in self._watches.pods_by_claim[holding.claim_key]:
                if after is None:
                    self._admitted.discard(pod.metadata.uid)
                self._reseat(pod.key)
        if before:
            self.on_room()

    def _hardware_changed(self, *nodes: str) -> None:
        for name in nodes:
            self._cards.pop(name, None)
        self._stale.update(nodes)
        self.on_room()

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and _relevant(old) != _relevant(new):
            self._hardware_changed(node.key)

    def _on_inventory(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if gpu_node := new or old:
            self._hardware_changed(gpu_node.key)

    def _on_slice(self, old: Slice | None, new: Slice | None) -> None:
        if (item := new or old) and not (old and new):
            self._hardware_changed(item.spec.node_name)

    def _retaint(self, rule: DeviceTaintRule) -> None:
        self._rules = None
        if selector := rule.barring_selector:
            nodes = [selector.pool] if selector.pool else list(self._cards)
            self._hardware_changed(*nodes)

    def _on_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        # Kubernetes writes a rule's status as it evicts, which changes nothing here.
        if (old and old.spec) != (new and new.spec):
            for rule in filter(None, (old, new)):
                self._retaint(rule)

    def _on_class(self, *_: object) -> None:
        for rule in self._watches.taint_rules.items.values():
            if rule.barring_selector and rule.barring_selector.device_class_name:
                self._retaint(rule)

    def _closed(self, node: Node, gpu_node: GpuNode) -> Refusal | None:
        if not node.ready:
            return Refusal("NodeNotReady", "not ready")
        if problem := gpu_node.status.problem:
            return Refusal("Unhealthy", f"no usable GPU ({problem[:200]})")
        if gpu_node.status.version != 1:
            return Refusal("NodeNotReady", "its plugin is newer than the controller")
        if not self._watches.slices_by_node[node.key] or not gpu_node.status.gpus:
            return Refusal("NodeNotReady", "its GPU plugin is not serving")
        return None

    def _build(self, name: str) -> NodeState | None:
        node, gpu_node = self._watches.nodes.get(name), self._watches.gpu_nodes.get(name)
        if node is None or gpu_node is None:
            return None
        if name not in self._cards:
            taints_on = functools.partial(self._taint_rules().on_gpu, name, gpu_node.status)
            self._cards[name] = state.cards_of(
                gpu_node.status, gpu_node.spec, node.metadata.labels, taints_on
            )
        held: dict[str, list[Share]] = {}
        for holding in self._ledger.on_node(name):
            for gpu_name, grant in holding.on_gpus():
                held.setdefault(gpu_name, []).append(self.booked_share(holding.claim_key, grant))
        requested = self._requested.get(name, Counter())
        return NodeState(
            name=name,
            cards=self._cards[name],
            usages=tuple(
                state.usage_of(c.model, held.get(c.gpu.name, ())) for c in self._cards[name]
            ),
            free={
                resource: pod_resources.amount_of(resource, text) - requested[resource]
                for resource, text in node.status.allocatable.items()
                if text != "0"  # what a device plugin leaves behind when it goes
            },
            labels=node.metadata.labels,
            taints=node.spec.taints + (node_filters.UNSCHEDULABLE,) * node.spec.unschedulable,
            closed=self._closed(node, gpu_node),
            features=node.status.declared_features,
        )
