"""One term as leader: how its parts are wired, and the order in which they start."""

import asyncio
from dataclasses import dataclass

import anyio
import structlog

from controller.cache.cluster import Budgets, Cluster
from controller.cache.dead_gpus import DeadGpus
from controller.cache.gang_book import GangBook
from controller.cache.ledger import Ledger
from controller.cache.pod_resolver import PodResolver
from controller.cache.pod_states import AttemptBook
from controller.cache.watches import Watches
from controller.reconcilers.allocation.allocator import Allocator
from controller.reconcilers.allocation.binding import Binding
from controller.reconcilers.allocation.delegated_pods import DelegatedPods
from controller.reconcilers.allocation.fencing import Fencing
from controller.reconcilers.allocation.orphaned_claims import OrphanedClaims
from controller.reconcilers.allocation.pending_pods import PendingPods
from controller.reconcilers.allocation.scope_turns import ScopeTurns
from controller.reconcilers.allocation.succeeded_members import SucceededMembers
from controller.reconcilers.allocation.templates import Templates
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.disruption.own_pods import OwnPods
from controller.reconcilers.disruption.stuck_pods import StuckPods
from controller.reconcilers.handle import Handle
from controller.reconcilers.pods import Pods
from controller.reconcilers.provisioning.consolidating import Consolidating
from controller.reconcilers.provisioning.placeholders import Placeholders, Release
from controller.reconcilers.routing import Routing
from controller.reconcilers.scheduling_loop import SchedulingLoop
from controller.reconcilers.status import gauges, stored_holds
from controller.reconcilers.status.gpu_node_settings import GpuNodeSettings
from controller.reconcilers.status.held_time import HeldTime
from controller.reconcilers.status.node_conditions import NodeConditions
from controller.reconcilers.status.team_status import TeamStatus
from controller.reconcilers.writes import Writes
from controller.scheduler.cycle import Scheduler
from controller.scheduler.state import Tuning
from controller.scheduler.workload import Rank, rank_of
from gpu_core.api import healing
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.client.events import Recorder
from gpu_core.client.queue import WorkQueue
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_POD_WORKERS = 16
_HEAD_START_SECONDS = 1.0
_COUNT_SECONDS = 1.0


@dataclass(frozen=True)
class Timing:
    release_after_seconds: float = 30
    """How long an allocation is kept for a pod that its scheduler does not bind."""
    evict_after_seconds: float = 180
    """How long a pod's claim may fail to be prepared."""
    heal_after_seconds: float | None = healing.EVICT_AFTER_SECONDS
    """How long a pod may be on a dead GPU, or the like. None is for ever."""
    orphan_seconds: float = 2


class Leader:
    """It starts from fresh lists, and keeps nothing for the next one."""

    def __init__(
        self,
        client: Client,
        policy: Policy,
        timing: Timing,
        tuning: Tuning,
        clock: Clock,
        home: Release | None = None,
    ) -> None:
        self.watches = watches = Watches(client)
        self.ledger = ledger = Ledger(watches.claims, watches.gpu_nodes)
        cluster = Cluster(watches, ledger, policy, tuning, clock)
        Budgets(watches, cluster)
        self._held_time = HeldTime(cluster.state, clock)
        scheduler = Scheduler(cluster.state, clock.cpu)
        self._handle = handle = Handle(
            clock,
            watches,
            ledger,
            cluster,
            PodResolver(watches, ledger, cluster, policy, clock),
            GangBook(watches, ledger, cluster, scheduler.queue.is_foreign),
            scheduler.queue,
            AttemptBook(),
            WorkQueue(self._urgency),
            Writes(client, watches, clock),
            Recorder(client, "gpu-dra-controller", clock),
            DeadGpus(watches.gpu_nodes, clock),
        )
        self._allocates = policy.allocator == "controller"
        admitting, evicting = Allocator(handle), Disruptor(handle)
        self._loop = loop = SchedulingLoop(handle, scheduler, admitting, evicting)
        self._routing = Routing(handle, loop.poke)
        self._templates = templates = Templates(client, handle)
        self._turns = ScopeTurns(client, handle)
        unstarted = (
            PendingPods(
                handle,
                loop,
                Binding(handle, timing.release_after_seconds),
                templates,
                SucceededMembers(client, handle),
            )
            if self._allocates
            else DelegatedPods(handle, loop, templates, self._turns)
        )
        stuck = StuckPods(handle, timing.evict_after_seconds, timing.heal_after_seconds)
        self._pods = Pods(handle, admitting, evicting, unstarted, stuck, self._routing.claim_keys)
        self._orphans = OrphanedClaims(handle, timing.orphan_seconds)
        self._gpu_nodes = GpuNodeSettings(client, handle)
        self._node_conditions = NodeConditions(client, handle)
        self._own_pods = OwnPods(client, handle, home) if home and home.release else None
        self._team_status = TeamStatus(client, handle, allocates=self._allocates)
        self._autoscaling: list[Placeholders | Consolidating] = []
        if self._allocates and tuning.autoscaler.kind != "none":
            self._autoscaling.append(
                asking := Placeholders(client, handle, scheduler, home or Release())
            )
            if tuning.autoscaler.consolidate:
                self._autoscaling.append(Consolidating(handle, scheduler, asking.scale_up))
        self._pacer = Pacer(clock.cpu)
        self._start_up_pacer = client.pacer
        self._one_scrape = asyncio.Lock()
        self.serving = asyncio.Event()

    def _urgency(self, key: str) -> Rank:
        """Pods that wait go before those that are bound."""
        pod = self.watches.pods.get(key)
        return (bool(pod.spec.node_name), *rank_of(pod)) if pod else ()

    async def scrape(self) -> bytes:
        """The metrics that only a serving leader has, so that nothing is counted twice."""
        handle = self._handle
        if not self.serving.is_set():
            return b""
        async with self._one_scrape:
            steps = gauges.exposition(
                handle.cluster, handle.ledger, handle.pending, self._held_time, handle.dead_gpus
            )
            return await self._pacer.run(steps)

    async def _count_held_time(self) -> None:
        while True:
            self._held_time.count()
            await anyio.sleep(_COUNT_SECONDS)

    async def run(self) -> None:
        handle, routing = self._handle, self._routing
        async with anyio.create_task_group() as tasks:
            for informer in self.watches.informers():
                tasks.start_soon(informer.run)
            while not all(informer.synced.is_set() for informer in self.watches.informers()):
                # Nodes are left for the end, since each page would change most of them again.
                await self._start_up_pacer.run(handle.cluster.refresh_pods())
                await anyio.sleep(0.01)
            await self._start_up_pacer.run(handle.cluster.refresh())
            tasks.start_soon(self._count_held_time)
            if self._allocates:
                fencing = Fencing(handle)
                tasks.start_soon(fencing.run)
                with anyio.move_on_after(_HEAD_START_SECONDS):
                    await handle.resolver.learn_the_mix()
                await fencing.wait()
                now = handle.clock.wall().timestamp()
                await self._pacer.run(stored_holds.restore(self.watches, handle.cluster, now))
            await self._pacer.run(routing.start())
            tasks.start_soon(handle.events.run)
            tasks.start_soon(handle.pod_keys.run, self._pods.reconcile, _POD_WORKERS)
            # The pods that wait already are queued first, so that room goes to them by priority.
            with anyio.move_on_after(_HEAD_START_SECONDS):
                while not handle.pod_keys.idle:
                    await anyio.sleep(0.01)
            tasks.start_soon(self._loop.run)
            tasks.start_soon(routing.claim_keys.run, self._orphans.reconcile, 2)
            tasks.start_soon(routing.template_keys.run, self._templates.reconcile, 1)
            tasks.start_soon(routing.gpu_node_keys.run, self._gpu_nodes.reconcile, 1)
            tasks.start_soon(self._team_status.run)
            tasks.start_soon(self._turns.run)
            tasks.start_soon(self._node_conditions.run)
            if self._own_pods:
                tasks.start_soon(self._own_pods.run)
            for part in self._autoscaling:
                tasks.start_soon(part.run)
            log.info("serving", nodes=handle.cluster.snapshot.node_count)
            self.serving.set()
            await self._pacer.run(routing.catch_up())
