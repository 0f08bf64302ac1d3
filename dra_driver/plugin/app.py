"""Puts the plugin's parts together and runs them."""

import argparse
import secrets
import time

import anyio
import structlog
from aiohttp import web
from anyio.abc import TaskGroup

from dra_driver.errors import TransientError
from dra_driver.gpu import nvml
from dra_driver.plugin import (
    checks,
    metrics,
    mps_endings,
    mps_watch,
    overdue_pods,
    server,
    suspend_offer,
)
from dra_driver.plugin.allocator import AllocatorMode
from dra_driver.plugin.cdi.specs import SpecFolder
from dra_driver.plugin.claim_collector import ClaimCollector
from dra_driver.plugin.claims import ClaimReader
from dra_driver.plugin.discovery import Discovery
from dra_driver.plugin.health_monitor import HealthMonitor
from dra_driver.plugin.limit_checks import LimitChecks
from dra_driver.plugin.limiter import Limiter
from dra_driver.plugin.mps_watch import MpsWatch
from dra_driver.plugin.node_pods import NodePods
from dra_driver.plugin.overruns import Overruns
from dra_driver.plugin.prepare_retrier import PrepareRetrier
from dra_driver.plugin.preparer import Preparer
from dra_driver.plugin.publisher import Publisher
from dra_driver.plugin.scheduler_allocator import SchedulerMode
from dra_driver.plugin.suspending import orders
from dra_driver.plugin.suspending.suspender import Suspender
from dra_driver.plugin.usage_meter import UsageMeter
from dra_driver.sharing.setup import Host
from gpu_core import names
from gpu_core.api import healing, idleness
from gpu_core.api.inventory import GpuNodeSpec, Inventory, PodActivity
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.client.events import Recorder
from gpu_core.client.informer import Informer
from gpu_core.k8s.objects import KubeObject, Metadata
from gpu_core.runtime import http, service
from gpu_core.runtime.service import Ticker
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

_LIMIT_CHECK_SECONDS = 2
_MEASURE_SECONDS = 2
_REGISTRATION_SECONDS = 10
_STALL_SECONDS = 2 * nvml.START_SECONDS


class Plugin:
    """Serves the kubelet, and keeps the node's published inventory true."""

    def __init__(
        self,
        flags: argparse.Namespace,
        host: Host,
        discovery: Discovery,
        client: Client,
        tasks: TaskGroup,
    ) -> None:
        node = flags.node_name
        self._flags = flags
        self._host = host
        self._created_at = time.monotonic()
        self._started = Wakeup()
        self._events = Recorder(client, "gpu-dra-plugin")
        self._pods = Informer(client, resources.PODS, fields=f"spec.nodeName={node}")
        self._specs = SpecFolder(flags.cdi_dir)
        node_pods = NodePods(self._pods, host.checkpoint, self._events, host.proc_root)
        self._monitor = HealthMonitor(
            host, discovery, node_pods, flags.harmless_xids, self._on_inventory
        )
        self._meter = UsageMeter(host, node_pods, lambda: self._monitor.inventory, self._republish)
        self._limiter = Limiter(host, node_pods, self._inventory, self._look_again)
        self._mps_watch = MpsWatch(host, node_pods, flags.heal_after_seconds, self._republish)
        self._mps_endings = mps_endings.MpsEndings(host, node_pods, lambda: self._meter.processes)
        self._overdue_pods = overdue_pods.OverduePods(
            node, client, host.checkpoint, node_pods, self._mps_endings
        )
        self._overruns = Overruns(node_pods, flags.context_margin_mib, self._republish)
        self._usage_token = secrets.token_urlsafe(32)
        preparer = Preparer(host, self._specs, self._inventory)
        self._suspend_offer = suspend_offer.SuspendOffer(
            host,
            self._pods,
            lambda: self._publisher.stored,
            lambda: self._monitor.inventory,
            preparer.holding,
            self._republish,
        )
        self._suspender = Suspender(
            host,
            node_pods,
            preparer,
            self._meter,
            self._inventory,
            self._suspend_offer,
            self._republish,
        )
        self._allocator = AllocatorMode()
        if (policy := service.policy_from(flags)).allocator == "scheduler":
            inventory = self._last_inventory
            self._allocator = SchedulerMode(
                client, node, policy, host.checkpoint, self._pods, inventory, self._republish
            )
        reader = ClaimReader(node, node_pods.pods_of, self._allocator)
        self._claim_collector = ClaimCollector(reader, host, client, node_pods, preparer)
        self._limit_checks = LimitChecks(
            host, client, node_pods, self._limiter, self._inventory, self._look_again
        )
        self._retrier = PrepareRetrier(
            reader,
            client,
            node_pods,
            preparer,
            tasks,
            self._started,
            self._look_again,
            self._allocator.claims_changed,
            self._suspend_offer.before_prepare,
        )
        self._publisher = Publisher(
            client, node, self._status, lambda: self._services.registered, self._allocator.layout
        )
        self._services: server.KubeletServices = server.KubeletServices(
            node, flags.kubelet_root, self._retrier, self._inventory, self._publisher.ticker.poke
        )
        self._publisher.gpu_nodes.subscribe(self._follow_administrator)

    def _inventory(self) -> Inventory:
        return self._meter.annotate(self._monitor.inventory)

    def _last_inventory(self) -> Inventory:
        """While a lost checkpoint is rebuilt there has been no scan, only what was published."""
        stored = self._publisher.stored
        return stored.status if stored and not self._monitor.scanned.is_set() else self._inventory()

    def _republish(self) -> None:
        self._publisher.ticker.poke()

    def _on_inventory(self) -> None:
        self._republish()
        self._claim_collector.repairs.poke()

    def _look_again(self) -> None:
        for ticker in (self._monitor.ticker, self._claim_collector.sweeps, self._publisher.ticker):
            ticker.poke()

    def _follow_administrator(self, *_: object) -> None:
        stored = self._publisher.stored
        self._monitor.follow_maintenance(stored.spec if stored else GpuNodeSpec())
        if stored and (token := stored.metadata.annotations.get(names.CLEAR_FAULTS)):
            self._monitor.clear_faults(token)

    def _status(self) -> Inventory:
        inventory = self._mps_watch.annotate(self._limit_checks.annotate(self._inventory()))
        inventory = self._suspend_offer.annotate(inventory)
        failures = self._retrier.failures
        waited = time.monotonic() - self._created_at > _REGISTRATION_SECONDS
        registered = self._services.registered or not waited
        failed = checks.failed_checks(
            self._host, inventory, self._flags.kubelet_root, registered=registered
        )
        status: dict[str, object] = {
            "prepare_failures": tuple(failures[uid] for uid in sorted(failures)),
            "failed_checks": tuple(failed),
            "usage_path": self._flags.usage_path,
            "usage_token": self._usage_token,
            "pod_faults": (*self._mps_watch.pod_faults, *self._overruns.pod_faults),
            "activity": self._activity(),
        }
        if self._host.checkpoint.refusal:
            status |= {"problem": self._host.checkpoint.refusal, "gpus": ()}
        inventory = self._allocator.annotate(
            inventory.model_copy(update=status), self._publisher.published
        )
        return inventory.model_copy(update={"summary": healing.summary(inventory)})

    def _activity(self) -> tuple[PodActivity, ...]:
        stored = self._publisher.stored
        report_after = idleness.report_after(stored.metadata.annotations if stored else {})
        idle_since = self._meter.idle_clocks.published(report_after)
        published = self._publisher.published.activity
        return orders.to_publish(self._suspender.activity(), idle_since, published)

    def _not_ready(self) -> str | None:
        if not self._services.registered:
            return (
                f"the kubelet has not registered the plugin; is {self._flags.kubelet_root} its root "
                "folder? If not, set the chart value kubeletRoot"
            )
        return self._host.checkpoint.refusal or self._publisher.problem

    def _not_alive(self) -> str | None:
        if self._started.is_set() and time.monotonic() - self._monitor.scanned_at > _STALL_SECONDS:
            return "the GPU scan has stalled"
        sockets = (self._services.endpoint, self._services.registration)
        return next(
            (f"{socket} has been removed" for socket in sockets if not socket.exists()), None
        )

    async def _measure(self) -> None:
        await self._meter.measure()
        self._overruns.judge(self._inventory().gpus, self._meter.processes, time.time())
        if self._activity() != self._publisher.published.activity:
            self._republish()

    async def _usage(self, request: web.Request) -> web.Response:
        remedy = "this needs the token in the node's GpuNode; upgrade the kubectl plugins"
        http.require_token(request.query.get("token", ""), self._usage_token, remedy)
        await self._meter.measure()
        return web.json_response(self._meter.usage.model_dump(mode="json", by_alias=True))

    async def _recover(self) -> None:
        """Until the checkpoint is whole, our own MIG instances would pass for an administrator's."""
        checkpoint, published = self._host.checkpoint, self._publisher.published
        self._monitor.remember(published)
        self._overruns.remember(published)
        self._usage_token = published.usage_token or self._usage_token
        if checkpoint.damage:
            log.warning("rebuilding the checkpoint", cause=checkpoint.damage)
            node = KubeObject(
                metadata=Metadata(name=self._flags.node_name, uid=self._flags.node_name)
            )
            self._events.warn(
                node, "CheckpointDamaged", f"{checkpoint.damage}; it is being rebuilt"
            )
        while checkpoint.state.incomplete:
            try:
                await self._claim_collector.rebuild(self._specs, published)
            except (KubeError, TransientError, OSError) as error:
                log.warning("the checkpoint could not be rebuilt yet", error=str(error))
                await anyio.sleep(2)
        self._suspender.remember(published)

    async def run(self) -> None:
        collector = metrics.NodeCollector(
            self._flags.node_name, self._inventory, self._meter, self._pods
        )
        metrics.REGISTRY.register(collector)
        app = http.status_app(
            alive=self._not_alive,
            ready=self._not_ready,
            registry=metrics.REGISTRY,
            token_file=self._flags.metrics_token_file,
        )
        app.add_routes([web.get("/usage", self._usage)])
        informers = (self._pods, self._publisher.gpu_nodes, self._publisher.slices)
        async with (
            server.serving(self._services),
            http.serving(app, self._flags.http_address),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(self._events.run)
            for informer in informers:
                tasks.start_soon(informer.run)
            for informer in informers:
                await informer.synced.wait()
            await self._recover()
            tasks.start_soon(self._monitor.ticker.run)
            await self._monitor.scanned.wait()
            self._follow_administrator()
            await self._measure()  # so that no GPU is ever published as emptier than it is
            await self._mps_watch.check()  # nor as open to MPS while its server is shut
            await self._allocator.start(tasks)
            tasks.start_soon(self._publisher.ticker.run)
            if self._host.checkpoint.refusal:
                return
            self._overdue_pods.follow()  # before a sweep forgets whose claims these were
            # First, or a prepare could take a share that is booked again.
            await tasks.start(self._suspender.run)
            self._started.set()
            tasks.start_soon(self._monitor.watch_xids)
            tasks.start_soon(self._limiter.serve)
            for ticker in (
                self._claim_collector.sweeps,
                self._claim_collector.repairs,
                Ticker(self._limit_checks.check, _LIMIT_CHECK_SECONDS),
                Ticker(self._mps_watch.check, mps_watch.CHECK_SECONDS),
                Ticker(self._mps_endings.check, mps_endings.CHECK_SECONDS),
                Ticker(self._overdue_pods.check, overdue_pods.CHECK_SECONDS),
                Ticker(self._suspend_offer.check, suspend_offer.CHECK_SECONDS),
                Ticker(self._measure, _MEASURE_SECONDS),
            ):
                tasks.start_soon(ticker.run)
