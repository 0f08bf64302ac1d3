"""One term as leader: fresh caches, and the routing from changes to the work that they call for."""

from dataclasses import dataclass

import anyio
import structlog

from controller.placement.fragmentation import Fragmentation
from controller.placement.placer import Placer
from controller.reconcilers import claim_statuses
from controller.reconcilers.delegated_pods import DelegatedPods
from controller.reconcilers.orphaned_claims import OrphanedClaims
from controller.reconcilers.pending_pods import PendingPods, rank_of
from controller.reconcilers.stuck_pods import StuckPods
from controller.reconcilers.templates import Templates
from controller.reconcilers.writes import Writes
from controller.report import metrics
from controller.scheduling.queue import PendingQueue
from controller.state import scheduler_status
from controller.state.cluster import Cluster
from controller.state.ledger import Ledger
from controller.state.pod_resolver import PodResolver
from controller.state.watches import Watches
from dra_driver.api import names, resource_names
from dra_driver.api.inventory import GpuNode
from dra_driver.api.objects import Claim, KubeObject, Unparsed
from dra_driver.api.pod import Pod
from dra_driver.api.policy import Policy
from dra_driver.kube.client import Client
from dra_driver.kube.errors import KubeError
from dra_driver.kube.events import Recorder
from dra_driver.kube.queue import WorkQueue

log = structlog.get_logger()

_POD_WORKERS = 16


@dataclass(frozen=True)
class Timing:
    release_after_seconds: float = 30
    """How long an allocation is kept for a pod that its scheduler does not bind."""
    evict_after_seconds: float = 180
    """How long a pod's claim may fail to be prepared."""
    orphan_seconds: float = 2


class Term:
    def __init__(self, client: Client, policy: Policy, timing: Timing) -> None:
        self.watches = watches = Watches(client)
        self.ledger = ledger = Ledger(watches.claims, watches.gpu_nodes)
        self._cluster = cluster = Cluster(watches, ledger, Placer(Fragmentation()))
        self._events = events = Recorder(client, "gpu-dra-controller")
        self._writes = writes = Writes(client, watches)
        self._pods = WorkQueue(lambda key: rank_of(watches.pods.get(key)))
        self._claims = WorkQueue()
        self._unused_templates = WorkQueue()
        self.waiting = waiting = PendingQueue(self._pods.add)
        self._intake = intake = PodResolver(watches, ledger, cluster, policy)
        self._templates = templates = Templates(client, watches, writes)
        self._allocator = PendingPods(
            watches,
            ledger,
            cluster,
            intake,
            writes,
            templates,
            waiting,
            events,
            timing.release_after_seconds,
        )
        self._scheduler_allocates = policy.allocator == "scheduler"
        self._bystander = DelegatedPods(watches, cluster, intake, writes, templates, waiting)
        self._rescue = StuckPods(
            watches, ledger, cluster, writes, events, timing.evict_after_seconds
        )
        self._orphans = OrphanedClaims(
            watches, ledger, self._allocator, writes, timing.orphan_seconds
        )
        self.serving = False

        cluster.on_room, cluster.on_arrival = waiting.room_appeared, waiting.pod_arrived
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)
        watches.gpu_nodes.subscribe(self._on_gpu_node)
        watches.templates.subscribe(
            lambda _, new: self._unused_templates.add(new.key) if new else None
        )
        watches.classes.subscribe(self._on_object)
        for store in (watches.quotas, watches.volume_claims, *watches.parameters.values()):
            store.subscribe(self._on_object)

    def _on_object(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if (item := new or old) and _bearing(old) != _bearing(new):
            self.waiting.objects_changed(item.metadata.namespace)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and (new.spec.resource_claims or new.gated or not new.spec.node_name):
            self._pods.add(new.key)
        if old and (new is None or new.finished):
            for key in filter(None, old.claim_keys().values()):
                self._claims.add(key)
            for entry in (
                old.spec.resource_claims if names.TRANSLATED in old.metadata.annotations else ()
            ):
                self._unused_templates.add(
                    f"{old.metadata.namespace}/{entry.resource_claim_template_name}"
                )

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if claim := new or old:
            self._claims.add(claim.key)
            for pod in self.watches.pods_by_claim[claim.key]:
                if not pod.started:
                    self._pods.add(pod.key)

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        self.waiting.hardware_changed()
        for holding in self.ledger.on_node(new.key) if new else ():
            for pod in self.watches.pods_by_claim[holding.claim_key]:
                self._pods.add(pod.key)

    async def _reconcile_pod(self, key: str) -> float | None:
        pod = self.watches.pods.get(key)
        if pod is None or pod.finished:
            return None
        if claims := claim_statuses.completed(pod, self.watches.claims.items.values()):
            await self._writes.list_claims(pod, claims)
            return 0
        if not pod.spec.node_name:
            await self._hint_at_translation(pod)
        delays = []
        if not pod.started and (pod.spec.resource_claims or pod.gated):
            handler = self._bystander if self._scheduler_allocates else self._allocator
            delays.append(await handler.reconcile(pod))
            if not self._allocator.expects(pod):
                for claim_key in pod.used_claim_keys():
                    self._claims.add(claim_key)
        if pod.spec.node_name:
            delays.append(await self._rescue.reconcile(self.watches.pods.get(key) or pod))
        return min((delay for delay in delays if delay is not None), default=None)

    async def _hint_at_translation(self, pod: Pod) -> None:
        failure = scheduler_status.failure(pod)
        requests = (name for c in pod.spec.all_containers() for name in c.resources.requests)
        asked = list(filter(resource_names.is_gpu_resource, requests))
        if not asked or failure is None or failure.reason != "Unschedulable":
            return
        by_class = resource_names.backed_by_classes(asked, self.watches.classes.items.values())
        for name in asked:
            unknown = f"Insufficient {name}" in failure.message
            if name in by_class and self._scheduler_allocates and not unknown:
                await self._bystander.delegate(pod)
                return
            if unknown or name in by_class or "taint" in failure.message:
                self._events.warn(
                    pod, "NotTranslated", resource_names.hint(name, pod.metadata.namespace)
                )
                return

    async def _fence(self) -> None:
        """Voids any allocation that an earlier leader sent, or is about to, and we have not seen.

        Such a write follows the finalizer and carries the claim's version, so changing every
        claim that has the one and not yet the other makes it fail.
        """
        for key in list(self.watches.claims.items):
            while (claim := self.watches.claims.get(key)) and _half_written(claim):
                try:
                    await self._writes.drop_finalizer(claim)
                    break
                except KubeError:
                    await anyio.sleep(0.1)

    def _learn_the_mix(self) -> None:
        scorer = self._cluster.placer().scorer
        for pod in self.watches.pods.items.values():
            if pod.spec.resource_claims and (demand := self._intake.past_demand(pod)):
                scorer.observe(demand)

    async def run(self) -> None:
        collector = metrics.BookingCollector(self.watches, self.ledger, self._cluster, self.waiting)
        async with anyio.create_task_group() as tasks:
            for informer in self.watches.informers():
                tasks.start_soon(informer.run)
            for informer in self.watches.informers():
                await informer.synced.wait()
            if not self._scheduler_allocates:
                await self._fence()
                self._learn_the_mix()
            tasks.start_soon(self._events.run)
            tasks.start_soon(self._claims.run, self._orphans.reconcile, 2)
            tasks.start_soon(self._unused_templates.run, self._templates.reconcile, 1)
            log.info("serving", nodes=len(self._cluster.placer().nodes))
            self.serving = True
            metrics.REGISTRY.register(collector)
            try:
                await self._pods.run(self._reconcile_pod, _POD_WORKERS)
            finally:
                metrics.REGISTRY.unregister(collector)


def _bearing(item: KubeObject | None) -> object:
    """What placement reads of an object. A quota's status changes with every pod."""
    if not isinstance(item, Unparsed):
        return item
    used = (item.status or {}).get("used", {})
    return item.spec, {
        name: amount for name, amount in used.items() if "/" in name and "count/" not in name
    }


def _half_written(claim: Claim) -> bool:
    return names.CLAIM_FINALIZER in claim.metadata.finalizers and not claim.status.allocation
