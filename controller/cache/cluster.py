"""Keeps the snapshot, and the use of quotas, in step with the watched objects."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import structlog

from controller.cache.ledger import Ledger
from controller.cache.watches import Watches
from controller.scheduler.placement import node_filters, node_state
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Tenure
from controller.scheduler.quota import resource_quotas, teams
from controller.scheduler.quota.resource_quotas import Charge, Quotas
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState, Tuning
from gpu_core.api import autoscaler
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu, GpuNode
from gpu_core.api.policy import Policy
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Share
from gpu_core.booking import Refusal
from gpu_core.cel.device_taints import TaintRules
from gpu_core.k8s import pod_resources
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, Node, Slice, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaintRule
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import Steps, finish

log = structlog.get_logger()


def placement_inputs(node: Node | None) -> object:
    """All that placement reads of a node. The rest changes with every heartbeat."""
    if node is None:
        return None
    status = node.status
    return node.metadata.labels, node.spec, status.allocatable, status.declared_features, node.ready


def _quota_inputs(quota: Unparsed | None) -> object:
    """Its limits, and its use of extended resources. The rest of its status changes with each pod."""
    if quota is None:
        return None
    used = (quota.status or {}).get("used", {})
    return quota.spec, {name: used[name] for name in used if "/" in name and "count/" not in name}


def _left(allocatable: Mapping[str, int], pods: Iterable[PlacedPod]) -> dict[str, int]:
    requested: Counter[str] = Counter()
    for pod in pods:
        for name, amount in pod.requests:
            requested[name] += amount
    return {name: amount - requested[name] for name, amount in allocatable.items()}


class Cluster:
    """Handlers only note what has gone stale, and `refresh` does the work, in steps.

    So a burst of changes to a node costs one rebuild, and the order of the handlers does not matter.
    """

    def __init__(
        self, watches: Watches, ledger: Ledger, policy: Policy, tuning: Tuning, clock: Clock
    ) -> None:
        self._clock = clock
        self._watches = watches
        self._ledger = ledger
        self._scheduler_allocates = policy.allocator == "scheduler"
        self.snapshot = Snapshot(Fragmentation(), Neighbours(watches.nodes.items, self._labels_of))
        self.quotas = Quotas(watches.quotas_by_namespace.__getitem__)
        self.state = ClusterState(self.snapshot, tuning, self.quotas)
        self.charges = PodCharges(watches, ledger, self.state, policy)
        self._being_emptied = ""
        self._evicted: dict[str, float] = {}
        """By UID, when the pods that we have decided to evict are due to have ended."""
        self._admitted: dict[str, bool] = {}
        """By UID, for unbound pods that we have let through, or given up on."""
        self._cards: dict[str, tuple[GpuInfo, ...]] = {}
        self._rules: TaintRules | None = None
        self._stale_pods: set[str] = set()
        self._stale_nodes: set[str] = set()
        self.on_change: Callable[[], None] = lambda: None
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)
        watches.nodes.subscribe(self._on_node)
        watches.gpu_nodes.subscribe(self._on_inventory)
        watches.slices.subscribe(self._on_slice)
        watches.taint_rules.subscribe(self._on_taint_rule)
        watches.classes.subscribe(self._on_class)
        watches.quotas.subscribe(self._on_quota)
        ledger.listeners.append(self._on_holding)

    def refresh_pods(self) -> Steps[None]:
        for _ in range(len(self._stale_pods)):
            if self._stale_pods:
                self._guarded(self._refresh_pod, self._stale_pods.pop())
                yield

    def refresh(self) -> Steps[None]:
        """Takes in the changes that have been noted so far. Several callers may be at it at once."""
        yield from self.refresh_pods()
        # By name, because the order in which nodes first come decides between equal ones.
        for name in sorted(self._stale_nodes):
            if name in self._stale_nodes:
                self._stale_nodes.remove(name)
                self._guarded(self._refresh_node, name)
                yield

    def _guarded(self, refresh: Callable[[str], None], key: str) -> None:
        try:
            refresh(key)
        except Exception:
            log.exception("handler failed", key=key)

    @property
    def taint_rules(self) -> TaintRules:
        if self._rules is None:
            rules = self._watches.taint_rules.items.values()
            self._rules = TaintRules(rules, self._watches.classes.items)
        return self._rules

    def admit(self, pod: Pod) -> None:
        """Counts an unbound pod on the node of its claims."""
        self._set_admitted(pod, True)

    def dismiss(self, pod: Pod) -> None:
        """Stops counting an unbound pod, even if it has no gate."""
        self._set_admitted(pod, False)

    def _set_admitted(self, pod: Pod, admitted: bool) -> None:
        current = self._watches.pods.get(pod.key)
        if current and current.metadata.uid == pod.metadata.uid and not current.spec.node_name:
            self._admitted[pod.metadata.uid] = admitted
        self.recheck(pod.key)

    def expect_gone(self, pod: Pod) -> None:
        """Counts a pod as leaving before the API server says so."""
        current = self._watches.pods.get(pod.key)
        if current and current.metadata.uid == pod.metadata.uid:
            grace_seconds = pod.spec.termination_grace_period_seconds
            self._evicted[pod.metadata.uid] = self._clock.wall().timestamp() + grace_seconds
        self.recheck(pod.key)

    def expect_to_stay(self, pod: Pod) -> None:
        self._evicted.pop(pod.metadata.uid, None)
        self.state.vacating -= pod.used_claim_keys()
        self.recheck(pod.key)

    def is_leaving(self, pod: Pod) -> bool:
        return pod.metadata.deletion_timestamp is not None or pod.metadata.uid in self._evicted

    def is_admitted(self, pod: Pod) -> bool:
        return bool(pod.spec.node_name) or self._admitted.get(pod.metadata.uid, not pod.gated)

    def recheck(self, pod_key: str, node: str = "") -> None:
        self._stale_pods.add(pod_key)
        if node:
            self._stale_nodes.add(node)
        self.on_change()

    def set_being_emptied(self, name: str) -> None:
        """Makes this node the last resort of new pods. An empty name stands for no node."""
        if name != self._being_emptied:
            self._stale_nodes.update(filter(None, (name, self._being_emptied)))
            self._being_emptied = name
            self.on_change()

    def booked_share(self, claim_key: str, grant: Grant) -> Share:
        share, neighbours = grant.share, self.snapshot.neighbours
        if share.whole:
            return share
        # Most claims have one pod of one container, for which there is nothing to work out.
        at_most = sum(len(p.pod.spec.all_containers()) for p in neighbours.using_claim(claim_key))
        if at_most <= share.clients:
            return share
        return share.with_clients(neighbours.clients(claim_key, grant.request))

    def _labels_of(self, namespace: str) -> Mapping[str, str]:
        found = self._watches.namespaces.get(namespace)
        return found.metadata.labels if found else {}

    def _destination(self, pod: Pod) -> str | None:
        if pod.spec.node_name or not pod.spec.resource_claims or not self.is_admitted(pod):
            return pod.spec.node_name or None
        claims = self._watches.claims_of(pod)
        allocated_claims = [self._ledger.get(claim) if claim else None for claim in claims]
        # A pod that still waits for a claim is going nowhere yet, and must not count against itself.
        if pod.metadata.uid not in self._admitted and not all(
            allocated or (claim and claim.status.allocation)
            for claim, allocated in zip(claims, allocated_claims, strict=True)
        ):
            return None
        return next((allocated.node for allocated in allocated_claims if allocated), None)

    def _uses_quota(self, pod: Pod) -> bool:
        if self._scheduler_allocates:
            return self.is_admitted(pod)
        return any(claim and self._ledger.get(claim) for claim in self._watches.claims_of(pod))

    def _placed(self, pod: Pod, node: str, before: PlacedPod | None) -> PlacedPod:
        gang, deleted = self._watches.gang_of(pod), pod.metadata.deletion_timestamp
        ends_by = deleted.timestamp() if deleted else self._evicted.get(pod.metadata.uid)
        if (
            before
            and before.pod is pod
            and (before.node, before.gang, before.ends_by) == (node, gang, ends_by)
        ):
            return before
        if started := pod.status.start_time:
            since = started.timestamp()
        elif before and before.pod.metadata.uid == pod.metadata.uid:
            since = before.since
        else:
            since = self._clock.wall().timestamp()
        placed = PlacedPod.of(pod, node, since, gang)
        return placed if placed.ends_by == ends_by else dataclasses.replace(placed, ends_by=ends_by)

    def _refresh_pod(self, key: str) -> None:
        pod, placed, charge = self._watches.pods.get(key), None, None
        before = self.snapshot.neighbours.get(key)
        if pod and not pod.finished:
            if node := self._destination(pod):
                placed = self._placed(pod, node, before)
            if pod.spec.resource_claims and (charge := self.charges.of(pod)):
                charge = charge if self._uses_quota(pod) else None
        self.quotas.put(key, charge)
        if placed is not before:
            if placed != before:
                self._stale_nodes.update(p.node for p in (before, placed) if p)
            self.snapshot.put_pod(key, placed)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            if new is None or new.spec.node_name:
                self._admitted.pop(pod.metadata.uid, None)
            if new is None:
                self._evicted.pop(pod.metadata.uid, None)
            self.recheck(pod.key)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        """Another driver's allocation can complete a pod, and a new claim can have a charge."""
        states = [claim and bool(claim.status.allocation) for claim in (old, new)]
        if (claim := new or old) and states[0] != states[1]:
            for pod in self._watches.pods_by_claim[claim.key]:
                self.recheck(pod.key)
        if (
            old
            and new
            and old.is_for_a_group != new.is_for_a_group
            and (allocated := self._ledger.get(new))
        ):
            self._stale_nodes.add(allocated.node)
            self.on_change()

    def _on_holding(self, before: AllocatedClaim | None, after: AllocatedClaim | None) -> None:
        if before and not after:
            self.state.vacating.discard(before.claim_key)
        for allocated in filter(None, (before, after)):
            self._stale_nodes.add(allocated.node)
            for pod in self._watches.pods_by_claim[allocated.claim_key]:
                if after is None and self._admitted.get(pod.metadata.uid):
                    del self._admitted[pod.metadata.uid]
                self._stale_pods.add(pod.key)
        self.on_change()

    def _on_quota(self, old: Unparsed | None, new: Unparsed | None) -> None:
        if (quota := new or old) and _quota_inputs(old) != _quota_inputs(new):
            self.quotas.eased.add(quota.metadata.namespace)
            self.on_change()

    def _hardware_changed(self, *nodes: str) -> None:
        for name in nodes:
            self._cards.pop(name, None)
        self._stale_nodes.update(nodes)
        self.on_change()

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and placement_inputs(old) != placement_inputs(new):
            self._hardware_changed(node.key)

    def _on_inventory(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if gpu_node := new or old:
            self._hardware_changed(gpu_node.key)
        # What a whole GPU counts for in a quota is known only once its node has listed it.
        if new and len(new.status.gpus) != (len(old.status.gpus) if old else 0):
            for allocated in self._ledger.on_node(new.key):
                pods = self._watches.pods_by_claim[allocated.claim_key]
                self._stale_pods.update(pod.key for pod in pods)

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
            return Refusal(Reason.NODE_NOT_READY, "not ready")
        if problem := gpu_node.status.problem:
            return Refusal(Reason.UNHEALTHY, f"no usable GPU ({problem[:200]})")
        if gpu_node.status.version != 1:
            return Refusal(Reason.NODE_NOT_READY, "its plugin is newer than the controller")
        if not self._watches.slices_by_node[node.key] or not gpu_node.status.gpus:
            return Refusal(Reason.NODE_NOT_READY, "its GPU plugin is not serving")
        return None

    def _tenure(self, node: Node) -> Tenure:
        if self.state.tuning.autoscaler.kind == "none":
            return Tenure.FIXED
        is_candidate = any(t.key == autoscaler.DELETION_CANDIDATE for t in node.spec.taints)
        is_ending = is_candidate or node.key == self._being_emptied
        return Tenure.ENDING if is_ending else Tenure.WHILE_USED

    def _cards_of(self, node: Node, gpu_node: GpuNode) -> tuple[GpuInfo, ...]:
        """The same objects as before if nothing about the GPUs has changed, so that no pod wakes."""
        name, inventory = node.key, gpu_node.status
        if name not in self._cards:
            taints_on = functools.partial(self.taint_rules.on_gpu, name, inventory)
            gpus = node_state.gpu_infos_of(
                inventory, gpu_node.spec, node.metadata.labels, taints_on
            )
            known = self.snapshot.node(name)
            if known and [(c.gpu, c.model) for c in known.gpus] == [(c.gpu, c.model) for c in gpus]:
                gpus = known.gpus
            self._cards[name] = gpus
        return self._cards[name]

    def _refresh_node(self, name: str) -> None:
        node, gpu_node = self._watches.nodes.get(name), self._watches.gpu_nodes.get(name)
        try:
            built = self._build(node, gpu_node) if node and gpu_node else None
        except Exception:
            # Its last state may lack a booking, so the node must not stay on offer.
            self.snapshot.drop_node(name)
            raise
        unused = self.state.forecaster.with_unused_claims
        unused.discard(name)
        if built:
            self.snapshot.put_node(built)
            if not all(map(self.snapshot.neighbours.is_used, built.claims)):
                unused.add(name)
        else:
            self.snapshot.drop_node(name)

    def _build(self, node: Node, gpu_node: GpuNode) -> NodeState:
        gpus, pods = self._cards_of(node, gpu_node), self.snapshot.neighbours.on_node(node.key)
        held: dict[str, list[Share]] = {}
        claims = {}
        for allocated in self._ledger.on_node(node.key):
            key = allocated.claim_key
            shares = tuple(Booked(gpu, self.booked_share(key, g)) for gpu, g in allocated.on_gpus())
            for gpu_name, share in shares:
                held.setdefault(gpu_name, []).append(share)
            # No eviction frees a PodGroup's claim.
            claim = self._watches.claims.get(key) if self._watches.pod_groups.items else None
            if claim is None or not claim.is_for_a_group:
                claims[key] = shares
        allocatable = {
            resource: pod_resources.amount_of(resource, text)
            for resource, text in node.status.allocatable.items()
            if text != "0"  # what a device plugin leaves behind when it goes
        }
        cordon = (node_filters.UNSCHEDULABLE,) if node.spec.unschedulable else ()
        return NodeState(
            name=node.key,
            gpus=gpus,
            occupancies=tuple(
                node_state.occupancy_of(c.model, held.get(c.gpu.name, ())) for c in gpus
            ),
            free=_left(allocatable, pods),
            labels=node.metadata.labels,
            taints=node.spec.taints + cordon,
            closed=self._closed(node, gpu_node),
            features=node.status.declared_features,
            capacity=_left(allocatable, (pod for pod in pods if pod.permanent)),
            claims=claims,
            tenure=self._tenure(node),
        )


class PodCharges:
    def __init__(
        self, watches: Watches, ledger: Ledger, state: ClusterState, policy: Policy
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._state = state
        self._scheduler_allocates = policy.allocator == "scheduler"

    def of(self, pod: Pod) -> Charge | None:
        """By what it holds. Until kube-scheduler has allocated, by the most that it could get."""
        claims, classes = list(filter(None, self._watches.claims_of(pod))), self._watches.classes
        charge = resource_quotas.of_pod(pod, claims, classes.items.values())
        if charge is None or not charge.metered:
            return charge
        if any(map(self._ledger.get, claims)):
            return resource_quotas.granted(charge, self._shares_of(claims))
        if self._scheduler_allocates and self._state.quotas.meter(charge):
            with contextlib.suppress(InputError):
                demand = resource_quotas.demand_for_scheduler(claims, classes.items)
                return finish(
                    resource_quotas.bound(charge, demand, self._state.snapshot.models(), max)
                )
        return charge

    def _shares_of(self, claims: Sequence[Claim]) -> Iterator[tuple[int, Gpu, Share]]:
        for position, allocated in enumerate(map(self._ledger.get, claims)):
            if allocated and (gpu_node := self._watches.gpu_nodes.get(allocated.node)):
                gpus = {gpu.name: gpu for gpu in gpu_node.status.gpus}
                known = ((name, grant) for name, grant in allocated.on_gpus() if name in gpus)
                yield from ((position, gpus[name], grant.share) for name, grant in known)


class Budgets:
    def __init__(self, watches: Watches, cluster: Cluster) -> None:
        self._watches = watches
        self._cluster = cluster
        self._reader = teams.Reader()
        cluster.state.disruption_budgets = watches.disruption_budgets_by_namespace.__getitem__
        watches.budgets.subscribe(self._on_budget)
        watches.disruption_budgets.subscribe(self._on_disruption_budget)

    def _on_budget(self, old: Unparsed | None, new: Unparsed | None) -> None:
        if not (old and new) or old.spec != new.spec:
            self._cluster.state.teams.set_budgets(
                self._reader.teams_of(self._watches.budgets.items.values())
            )
            self._note_change()

    def _on_disruption_budget(
        self, old: DisruptionBudget | None, new: DisruptionBudget | None
    ) -> None:
        if not (old and new) or (old.spec, old.status) != (new.spec, new.status):
            self._note_change()

    def _note_change(self) -> None:
        self._cluster.state.note_change()
        self._cluster.on_change()
