"""From each change in the watched objects to the work that it calls for."""

from collections.abc import Iterable

from controller.cache import activities
from controller.cache.other_slices import OtherSlice
from controller.cache.storage import StorageClass, Volume
from controller.cache.watches import mounted_keys, template_keys
from controller.engine import LiveEngine
from controller.reconcilers.disruption.joiners import is_accepted
from controller.scheduler import events
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.workload import Rank
from gpu_core import names
from gpu_core.api import healing, pod_trimming
from gpu_core.api.gangs import PodGroup
from gpu_core.api.inventory import GpuNode, GpuNodeSpec
from gpu_core.client import evictions
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.objects import Claim, KubeObject, Node
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaintRule
from gpu_core.runtime.steps import Steps, batches

_ABOUT_GIVING_UP = (names.IDLE_CONDITION, names.SUSPENDABLE_CONDITION, names.SUSPENDED_CONDITION)


def _needs_attention(pod: Pod) -> bool:
    if evictions.is_untracked(pod):
        return True
    has_limit = pod.spec.active_deadline_seconds or names.MAX_RUNTIME in pod.metadata.annotations
    if (has_limit or not pod.started) and pod_trimming.is_ours(pod):
        return True
    if pod.condition(names.EVICTING_CONDITION) and not pod.metadata.deletion_timestamp:
        return True
    conditions = map(pod.condition, (names.POD_CONDITION, names.HEALTH_CONDITION))
    return any(condition and condition.status == "False" for condition in conditions)


def _troubles(gpu_node: GpuNode | None) -> list[object]:
    """What the node's plugin has to say against its pods."""
    if gpu_node is None:
        return []
    status = gpu_node.status
    return [
        *status.prepare_failures,
        *status.pod_faults,
        *((gpu.dead_since, gpu.instance_faults) for gpu in status.gpus if healing.is_dead(gpu)),
        *(status.cgpu.unconfined_pods if status.cgpu else ()),
        *(status.hard_limits.unconfined_pods if status.hard_limits else ()),
    ]


def _about_suspending(gpu_node: GpuNode | None) -> object:
    return gpu_node and (gpu_node.status.suspending, len(gpu_node.status.gpus))


def _pod_inputs(claim: Claim | None) -> object:
    """All that a waiting pod's fate depends on, of one of its claims."""
    if claim is None:
        return None
    status = claim.status
    reserved = bool(status.reserved_for), claim.is_for_a_group
    return status.allocation, reserved, claim.metadata.deletion_timestamp


class Routing:
    """Turns changes into keys, in a work queue for each reconciler."""

    def __init__(self, engine: LiveEngine) -> None:
        self._engine = engine
        self._cache = engine.cache
        self.pod_keys = WorkQueue(self._urgency)
        self.claim_keys = WorkQueue()
        self.template_keys = WorkQueue()
        self.gpu_node_keys = WorkQueue()

    def _urgency(self, key: str) -> tuple[float, ...]:
        """Pods that wait go before those that are bound."""
        pod = self._cache.watches.pods.get(key)
        return (self._is_placed(pod), *Rank.of(pod)) if pod else ()

    def _is_placed(self, pod: Pod) -> bool:
        return bool(pod.spec.node_name) and not self._cache.pods.asks_to_resume(pod)

    def start(self) -> Steps[None]:
        """Follows changes from now on, and queues the pods that wait."""
        watches = self._cache.watches
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)
        watches.nodes.subscribe(self._on_node)
        watches.gpu_nodes.subscribe(self._on_gpu_node)
        watches.templates.subscribe(self._on_template)
        watches.volume_claims.subscribe(self._on_volume_claim)
        watches.volumes.subscribe(self._on_volume)
        watches.storage_classes.subscribe(self._on_storage_class)
        watches.other_slices.subscribe(self._on_other_slice)
        watches.taint_rules.subscribe(self._on_taint_rule)
        watches.pod_groups.subscribe(self._on_pod_group)
        watches.classes.subscribe(self._on_parameters)
        subscribe = self._cache.events.subscribe
        subscribe(events.PodDue, lambda due: self.pod_keys.add(due.key))
        subscribe(events.ClaimSettled, lambda claim: self._requeue_pods_of(claim.key))
        subscribe(events.GangChanged, lambda gang: self._requeue_gang(gang.key))
        subscribe(events.NodeChanged, self._on_node_state)
        subscribe(events.TeamsRead, self._on_teams)
        subscribe(events.HealingPauseChanged, self._on_healing_pause)
        for store in watches.parameters.values():
            store.subscribe(self._on_parameters)
        yield from self._queue_pods(bound=False)

    def _queue_pods(self, *, bound: bool) -> Steps[None]:
        for batch in batches(self._cache.watches.pods.items.values()):
            pods = (pod for pod in batch if self._is_placed(pod) == bound)
            self._requeue(
                pod.key for pod in pods if self._is_due(pod) or self._may_have_joined(pod)
            )
            yield

    def _is_due(self, pod: Pod) -> bool:
        return _needs_attention(pod) or self._may_give_up_its_gpu(pod)

    def _may_give_up_its_gpu(self, pod: Pod) -> bool:
        """Whether an idle rule or suspending has anything to do with it."""
        if not (pod.spec.resource_claims and pod.started):
            return False
        if names.OWNER_ASKS in pod.metadata.annotations or any(
            condition.type in _ABOUT_GIVING_UP for condition in pod.status.conditions
        ):
            return True
        cache = self._cache
        has_rule = cache.state.teams.of(pod.metadata.namespace).idle_after_seconds is not None
        return (has_rule and cache.activities.of(pod) is not None) or cache.suspendables.asks(pod)

    def _requeue_running(self, placed: Iterable[PlacedPod]) -> None:
        self._requeue(pod.key for pod in placed if self._may_give_up_its_gpu(pod.pod))

    def _may_have_joined(self, pod: Pod) -> bool:
        """A pod that skips the gate can start before we hear of it."""
        sharing = map(self._cache.watches.pods_by_claim.count, pod.used_claim_keys())
        return not is_accepted(pod) and any(count > 1 for count in sharing)

    def catch_up(self) -> Steps[None]:
        """Queues all the other work that the objects from before `start` call for."""
        watches = self._cache.watches
        yield from self._queue_pods(bound=True)
        for claims in batches(watches.claims.items.values()):
            for claim in claims:
                if claim.status.allocation and not claim.status.reserved_for:
                    self.claim_keys.add(claim.key)
            yield
        for gpu_node in list(watches.gpu_nodes.items.values()):
            self._on_gpu_node(None, gpu_node)
            yield
        for key in watches.templates.items:
            self.template_keys.add(key)

    def _requeue(self, pod_keys: Iterable[str]) -> None:
        for key in pod_keys:
            self.pod_keys.add(key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) and not (old and new):
            self._requeue_sharers(pod)
        if new and (self._is_due(new) or (old is None and self._may_have_joined(new))):
            self.pod_keys.add(new.key)
        self._on_mounts(set(mounted_keys(old)).symmetric_difference(mounted_keys(new)))
        if old is None:
            return
        has_ended = new is None or new.finished
        is_running = new and new.started and not self._cache.pods.asks_to_resume(new)
        if (has_ended or is_running) and pod_trimming.is_ours(old):
            self._engine.withdraw(old.key)
            if not old.started:
                self.pod_keys.add(old.key)
        if has_ended:
            for key in filter(None, old.claim_keys().values()):
                self.claim_keys.add(key)
            for key in template_keys(old):
                self.template_keys.add(key)

    def _requeue_sharers(self, pod: Pod) -> None:
        """A pod can be suspended only while it has its claim to itself."""
        for key in pod.used_claim_keys():
            if 0 < self._cache.watches.pods_by_claim.count(key) <= 2:
                self._requeue_running(self._cache.state.snapshot.neighbours.using_claim(key))

    def _on_mounts(self, volume_claim_keys: Iterable[str]) -> None:
        for key in volume_claim_keys:
            if (claim := self._cache.watches.volume_claims.get(key)) and claim.is_for_one_pod:
                self._requeue_pods_mounting([key])

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if claim := new or old:
            if any(version and version.status.allocation for version in (old, new)):
                self.claim_keys.add(claim.key)
            if _pod_inputs(old) != _pod_inputs(new):
                self._requeue_pods_of(claim.key)

    def _requeue_pods_of(self, claim_key: str) -> None:
        self._requeue(p.key for p in self._cache.watches.pods_by_claim[claim_key] if not p.started)

    def _requeue_gang(self, gang: str) -> None:
        """For its members that wait."""
        for pod in self._cache.watches.pods_by_gang[gang]:
            if not pod.spec.node_name and self._cache.pods.get(pod).node is None:
                self.pod_keys.add(pod.key)

    def _waiting_keys(self) -> list[str]:
        return [*self._engine.queue.keys(), *self._cache.pods.set_aside, *self._cache.pods.foreign]

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and not (old and new):
            self.gpu_node_keys.add(node.key)
            self._requeue(self._cache.pods.foreign)

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if (gpu_node := new or old) is None:
            return
        if gpu_node.spec != GpuNodeSpec() or names.KEPT in gpu_node.metadata.annotations:
            self.gpu_node_keys.add(gpu_node.key)
        if (old and old.status.gpus) != (new and new.status.gpus):
            self._requeue(self._cache.pods.foreign)
        if _troubles(old) != _troubles(new):
            self._requeue_pods_on(gpu_node.key)
        before, after = activities.by_uid(old), activities.by_uid(new)
        placed = self._cache.state.snapshot.neighbours.on_node(gpu_node.key)
        if _about_suspending(old) != _about_suspending(new):
            self._requeue_running(placed)
        elif changed := {uid for uid in before | after if before.get(uid) != after.get(uid)}:
            self._requeue_running(pod for pod in placed if pod.pod.metadata.uid in changed)

    def _on_node_state(self, change: events.NodeChanged) -> None:
        """What a plugin has said counts only while its node is open."""
        name, before, after = change
        if before is None or (after and after.closed != before.closed):
            self._requeue_running(self._cache.state.snapshot.neighbours.on_node(name))

    def _requeue_pods_on(self, node: str) -> None:
        for allocated in self._cache.ledger.on_node(node):
            self._requeue(pod.key for pod in self._cache.watches.pods_by_claim[allocated.claim_key])

    def _on_healing_pause(self, _: object) -> None:
        for node in self._cache.dead_gpus.by_node:
            self._requeue_pods_on(node)

    def _on_pod_group(self, old: PodGroup | None, new: PodGroup | None) -> None:
        if (group := new or old) and (old and old.spec) != (new and new.spec):
            self._requeue(pod.key for pod in self._cache.watches.unbound_pods_by_group[group.key])

    def _on_template(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if template := new or old:
            self.template_keys.add(template.key)

    def _requeue_pods_mounting(self, volume_claim_keys: Iterable[str]) -> None:
        for key in volume_claim_keys:
            self._requeue(pod.key for pod in self._cache.watches.unbound_pods_by_volume_claim[key])

    def _on_volume_claim(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if item := new or old:
            self._requeue_pods_mounting([item.key])
            # A pod that names its node may be waiting for GPUs all the same.
            bound = self._cache.watches.bound_pods_by_volume_claim[item.key]
            self._requeue(pod.key for pod in bound if not pod.started)

    def _on_volume(self, old: Volume | None, new: Volume | None) -> None:
        self._requeue_pods_mounting(self._cache.resolver.volumes.claims_touched_by(old, new))

    def _on_storage_class(self, old: StorageClass | None, new: StorageClass | None) -> None:
        if item := new or old:
            unbound = self._cache.watches.unbound_volume_claims_by_class[item.key]
            self._requeue_pods_mounting(claim.key for claim in unbound)

    def _on_other_slice(self, old: OtherSlice | None, new: OtherSlice | None) -> None:
        for key in self._cache.resolver.other_devices.claims_touched_by(old, new):
            self._requeue_pods_of(key)

    def _on_taint_rule(self, old: DeviceTaintRule | None, new: DeviceTaintRule | None) -> None:
        """A request's tolerations are resolved into the taints that they cover."""
        if (old and old.spec) != (new and new.spec):
            self._requeue(self._waiting_keys())

    def _on_teams(self, read: events.TeamsRead) -> None:
        """Whom a pod's shares may share with depends on its team."""
        if named := set(filter(self._cache.keeper.teams.has_pods, read.namespaces)):
            self._requeue(key for key in self._waiting_keys() if key.partition("/")[0] in named)
        for namespace in named:
            self._requeue_running(self._cache.state.snapshot.neighbours.in_namespace(namespace))

    def _on_parameters(self, old: KubeObject | None, new: KubeObject | None) -> None:
        """For parameters objects, which are one namespace's, and for classes, which are everyone's."""
        if item := new or old:
            prefix = f"{item.metadata.namespace}/" if item.metadata.namespace else ""
            keys = self._waiting_keys()
            self._requeue(key for key in keys if key.startswith(prefix))
            said = [found and found.metadata.annotations.get(names.SUSPEND) for found in (old, new)]
            if said[0] != said[1]:
                neighbours, namespace = (
                    self._cache.state.snapshot.neighbours,
                    item.metadata.namespace,
                )
                self._requeue_running(
                    neighbours.in_namespace(namespace) if namespace else neighbours.all()
                )
