"""Keeps the snapshot, the teams and the use of quotas in step with the watched objects."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import structlog

from controller.cache.charges import Charges
from controller.cache.ledger import Ledger
from controller.cache.other_ledger import OtherLedger
from controller.cache.placed_pods import PlacedPods
from controller.cache.pod_states import PodStates
from controller.cache.team_keeper import TeamKeeper
from controller.cache.watches import Watches
from controller.scheduler import events
from controller.scheduler.placement import node_filters, node_state
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Tenure
from controller.scheduler.state import ClusterState
from gpu_core import names
from gpu_core.api import autoscaler, gangs
from gpu_core.api.gangs import PodGroup
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import GpuNode
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Share
from gpu_core.booking import Refusal
from gpu_core.cel.device_taints import TaintRules
from gpu_core.k8s import pod_resources
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.objects import Claim, KubeObject, Node, Slice, Taint, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaintRule
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import Steps

log = structlog.get_logger()


def _taints_for_gpu_pods(node: Node) -> tuple[Taint, ...]:
    return tuple(taint for taint in node.spec.taints if taint.key != names.ROOM_TAINT)


def placement_inputs(node: Node | None) -> object:
    """All that placement reads of a node. The rest changes with every heartbeat."""
    if node is None:
        return None
    status = node.status
    spec = node.spec.unschedulable, _taints_for_gpu_pods(node)
    return node.metadata.labels, spec, status.allocatable, status.declared_features, node.ready


def hardware_of(gpu_node: GpuNode | None) -> object:
    """All that it says but for its pods' activity. Measured use must not void placement's caches."""
    if gpu_node is None:
        return None
    status = vars(gpu_node.status) | {"activity": ()}
    return gpu_node.metadata.annotations, gpu_node.spec, status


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


class SnapshotKeeper:
    """Builds the scheduler's state from the watched objects.

    Handlers only note what has gone stale, and `refresh` does the work, in steps. So a burst of
    changes to a node costs one rebuild, and the order of the handlers does not matter.
    """

    def __init__(
        self,
        watches: Watches,
        ledger: Ledger,
        pods: PodStates,
        charges: Charges,
        state: ClusterState,
        clock: Clock,
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self.placed_pods = PlacedPods(watches, ledger, pods, clock)
        self._charges = charges
        self._state = state
        self.snapshot = state.snapshot
        self._being_emptied = ""
        self._gpus: dict[str, tuple[GpuInfo, ...]] = {}
        self._rules: TaintRules | None = None
        self._stale_pods: set[str] = set()
        self._stale_nodes: set[str] = set()
        self.others = OtherLedger(watches, pods, state.events, self.recheck_node)
        self.teams = TeamKeeper(watches, state)
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)
        watches.nodes.subscribe(self._on_node)
        watches.gpu_nodes.subscribe(self._on_inventory)
        watches.slices.subscribe(self._on_slice)
        watches.taint_rules.subscribe(self._on_taint_rule)
        watches.classes.subscribe(self._on_class)
        watches.quotas.subscribe(self._on_quota)
        watches.disruption_budgets.subscribe(self._on_disruption_budget)
        watches.namespaces.subscribe(self._on_namespace)
        watches.pod_groups.subscribe(self._on_pod_group)
        state.events.subscribe(events.AllocationChanged, self._on_allocation)
        state.events.subscribe(events.PodStateChanged, lambda change: self.recheck_pod(change.key))

    def refresh_pods(self) -> Steps[None]:
        for _ in range(len(self._stale_pods)):
            if self._stale_pods:
                self._guarded(self._refresh_pod, self._stale_pods.pop())
                yield

    def refresh(self) -> Steps[None]:
        """Takes in the changes that have been noted so far. Several callers may be at it at once."""
        yield from self.teams.refresh()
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

    def recheck_pod(self, key: str) -> None:
        self._stale_pods.add(key)
        self._state.events.publish(events.SnapshotStale())

    def recheck_node(self, name: str) -> None:
        self._stale_nodes.add(name)
        self._state.events.publish(events.SnapshotStale())

    def set_being_emptied(self, name: str) -> None:
        """Makes this node the last resort of new pods. An empty name stands for no node."""
        if name != self._being_emptied:
            for changed in filter(None, (name, self._being_emptied)):
                self.recheck_node(changed)
            self._being_emptied = name

    def booked_share(self, claim_key: str, grant: Grant) -> Share:
        share, neighbours = grant.share, self.snapshot.neighbours
        if share.whole:
            return share
        # Most claims have one pod of one container, for which there is nothing to work out.
        at_most = sum(len(p.pod.spec.all_containers()) for p in neighbours.using_claim(claim_key))
        if at_most <= share.clients:
            return share
        return share.with_clients(neighbours.clients(claim_key, grant.request))

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set. Each pod keeps its age, and the time that it has left."""
        for placed in self.snapshot.neighbours.all():
            if not placed.is_reserved:
                self.snapshot.put_pod(placed.key, placed.shifted(seconds))
        for name, _ in self.snapshot.named_nodes():
            self.recheck_node(name)

    def _is_given_up(self, pod: Pod) -> bool:
        """Whether it is being deleted on a dead node, which it may never leave."""
        if not pod.metadata.deletion_timestamp:
            return False
        node = self._watches.nodes.get(pod.spec.node_name)
        return node is not None and not node.ready

    def _refresh_pod(self, key: str) -> None:
        pod, placed, charge = self._watches.pods.get(key), None, None
        before = self.snapshot.neighbours.get(key)
        if pod and not pod.finished:
            placed = self.placed_pods.of(pod, before)
            is_free = (placed and placed.is_suspended) or self._is_given_up(pod)
            if pod.spec.resource_claims and not is_free and self._charges.counts(pod):
                charge = self._charges.of(pod)
        self._state.quota.resource_quotas.put(key, charge)
        if placed is not before:
            if placed != before:
                self._stale_nodes.update(p.node for p in (before, placed) if p)
            self.snapshot.put_pod(key, placed)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            self.recheck_pod(pod.key)

    def recheck_pods_of(self, claim_key: str) -> None:
        for pod in self._watches.pods_by_claim[claim_key]:
            self.recheck_pod(pod.key)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        """Another driver's allocation can complete a pod, and a new claim can have a charge."""
        states = [claim and bool(claim.status.allocation) for claim in (old, new)]
        if (claim := new or old) and states[0] != states[1]:
            self.recheck_pods_of(claim.key)
        is_regrouped = old and new and old.is_for_a_group != new.is_for_a_group
        if new and is_regrouped and (allocated := self._ledger.get(new)):
            self.recheck_node(allocated.node)

    def _on_allocation(self, change: events.AllocationChanged) -> None:
        for allocated in filter(None, change):
            self.recheck_node(allocated.node)
            self.recheck_pods_of(allocated.claim_key)

    def _on_pod_group(self, old: PodGroup | None, new: PodGroup | None) -> None:
        if group := new or old:
            for pod in self._watches.pods_by_gang[gangs.key_of_group(group.key)]:
                self.recheck_pod(pod.key)

    def _on_quota(self, old: Unparsed | None, new: Unparsed | None) -> None:
        if (quota := new or old) and _quota_inputs(old) != _quota_inputs(new):
            self._state.events.publish(events.QuotaFreed(quota.metadata.namespace))

    def _on_disruption_budget(
        self, old: DisruptionBudget | None, new: DisruptionBudget | None
    ) -> None:
        if not (old and new) or (old.spec, old.status) != (new.spec, new.status):
            self._state.events.publish(events.DisruptionBudgetsChanged())

    def _on_namespace(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if old and new and old.metadata.labels != new.metadata.labels:
            self._state.events.publish(events.LabelsChanged())

    def _hardware_changed(self, *nodes: str) -> None:
        for name in nodes:
            self._gpus.pop(name, None)
            self.recheck_node(name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and placement_inputs(old) != placement_inputs(new):
            self._hardware_changed(node.key)
            for placed in self.snapshot.neighbours.terminating_on.members(node.key):
                self.recheck_pod(placed.key)
            self._state.events.publish(events.LabelsChanged())  # a node with no GPU is a domain too

    def _on_inventory(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if (gpu_node := new or old) and hardware_of(old) != hardware_of(new):
            self._hardware_changed(gpu_node.key)
        # What a whole GPU counts for in a quota is known only once its node has listed it.
        if new and len(new.status.gpus) != (len(old.status.gpus) if old else 0):
            for allocated in self._ledger.on_node(new.key):
                self.recheck_pods_of(allocated.claim_key)

    def _on_slice(self, old: Slice | None, new: Slice | None) -> None:
        if (item := new or old) and not (old and new):
            self._hardware_changed(item.spec.node_name)

    def _retaint(self, rule: DeviceTaintRule) -> None:
        self._rules = None
        if selector := rule.barring_selector:
            nodes = [selector.pool] if selector.pool else list(self._gpus)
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
        if gpu_node.status.problem and gpu_node.spec.maintenance:
            return Refusal(Reason.CORDONED, "in maintenance")
        if problem := gpu_node.status.problem:
            return Refusal(Reason.UNHEALTHY, f"no usable GPU ({problem[:200]})")
        if gpu_node.status.version != 1:
            return Refusal(Reason.NODE_NOT_READY, "its plugin is newer than the controller")
        if not self._watches.slices_by_node[node.key] or not gpu_node.status.gpus:
            return Refusal(Reason.NODE_NOT_READY, "its GPU plugin is not serving")
        return None

    def _tenure(self, node: Node) -> Tenure:
        if self._state.tuning.autoscaler.kind == "none":
            return Tenure.FIXED
        is_candidate = any(t.key == autoscaler.DELETION_CANDIDATE for t in node.spec.taints)
        is_ending = is_candidate or node.key == self._being_emptied
        return Tenure.ENDING if is_ending else Tenure.WHILE_USED

    def _gpus_of(self, node: Node, gpu_node: GpuNode) -> tuple[GpuInfo, ...]:
        """The same objects as before if nothing about the GPUs has changed, so that no pod is requeued."""
        name, inventory = node.key, gpu_node.status
        if name not in self._gpus:
            taints_on = functools.partial(self.taint_rules.on_gpu, name, inventory)
            gpus = node_state.gpu_infos_of(
                inventory, gpu_node.spec, node.metadata.labels, taints_on
            )
            known = self.snapshot.node(name)
            if known and [(g.gpu, g.model) for g in known.gpus] == [(g.gpu, g.model) for g in gpus]:
                gpus = known.gpus
            self._gpus[name] = gpus
        return self._gpus[name]

    def _refresh_node(self, name: str) -> None:
        node, gpu_node = self._watches.nodes.get(name), self._watches.gpu_nodes.get(name)
        built = None
        try:
            built = self._build(node, gpu_node) if node and gpu_node else None
        finally:
            # After a failure its last state may lack a booking, so it must not stay on offer.
            self.snapshot.rebuild(name, built)

    def _build(self, node: Node, gpu_node: GpuNode) -> NodeState:
        gpus, pods = self._gpus_of(node, gpu_node), self.snapshot.neighbours.on_node(node.key)
        booked: dict[str, list[Share]] = {}
        claims, unevictable = {}, list[Booked]()
        for allocated in self._ledger.on_node(node.key):
            key, users = (
                allocated.claim_key,
                self.snapshot.neighbours.using_claim(allocated.claim_key),
            )
            # The node takes no new claims, so leaving this one out only frees its team's budget.
            if not node.ready and all(self._is_given_up(user.pod) for user in users):
                continue
            shares = tuple(Booked(gpu, self.booked_share(key, g)) for gpu, g in allocated.on_gpus())
            if key in self.placed_pods.suspended_claims:
                shares = tuple(found.suspended() for found in shares)
            for gpu_name, share in shares:
                booked.setdefault(gpu_name, []).append(share)
            # No eviction frees a PodGroup's claim.
            claim = self._watches.claims.get(key) if self._watches.pod_groups.items else None
            if claim is None or not claim.is_for_a_group:
                claims[key] = shares
            if key not in claims or any(user.is_unevictable for user in users):
                unevictable += shares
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
                node_state.occupancy_of(g.model, booked.get(g.gpu.name, ())) for g in gpus
            ),
            free=_left(allocatable, pods),
            labels=node.metadata.labels,
            taints=_taints_for_gpu_pods(node) + cordon,
            closed=self._closed(node, gpu_node),
            features=node.status.declared_features,
            capacity=_left(
                allocatable, (pod for pod in pods if pod.permanent and not pod.claim_keys)
            ),
            claims=claims,
            tenure=self._tenure(node),
            unevictable=tuple(unevictable),
            others=self.others.on_node(node.key),
        )
