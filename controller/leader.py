"""One term as leader: how its parts are wired, the order in which they start, and its main loop."""

import math
from dataclasses import dataclass

import anyio
import structlog
from anyio.abc import TaskGroup

from controller.cache import Cache
from controller.engine import LiveEngine
from controller.reconcilers import metrics
from controller.reconcilers.allocation.allocator import AllocationWriter
from controller.reconcilers.allocation.binding import Binding
from controller.reconcilers.allocation.delegated_pods import DelegatedPods
from controller.reconcilers.allocation.late_members import LateMembers
from controller.reconcilers.allocation.owners import Owners
from controller.reconcilers.allocation.pending_pods import PendingPods
from controller.reconcilers.allocation.scope_turns import ScopeTurns
from controller.reconcilers.allocation.templates import Templates
from controller.reconcilers.allocation.time_limits import TimeLimits
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.disruption.idle_warnings import IdleWarnings
from controller.reconcilers.disruption.joiners import Joiners
from controller.reconcilers.disruption.own_pods import OwnPods
from controller.reconcilers.disruption.stuck_pods import StuckPods
from controller.reconcilers.disruption.suspended_pods import SuspendedPods
from controller.reconcilers.pods import AllocatorMode, Pods
from controller.reconcilers.provisioning import consolidating
from controller.reconcilers.provisioning.placeholders import Installation, Placeholders
from controller.reconcilers.routing import Routing
from controller.reconcilers.status import gauges
from controller.reconcilers.status.gpu_node_settings import GpuNodeSettings
from controller.reconcilers.status.held_time import HeldTime
from controller.reconcilers.status.node_conditions import NodeConditions
from controller.reconcilers.status.node_requests import NodeRequests
from controller.reconcilers.status.room_taints import RoomTaints
from controller.reconcilers.status.team_status import TeamStatus
from controller.reconcilers.writes import Writes
from controller.scheduler import cycle, events
from controller.scheduler.decisions import Admit, MakeRoom
from controller.scheduler.state import Tuning
from controller.tenants.server import Tenants
from gpu_core.api import healing
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.wakeup import Wakeup

log = structlog.get_logger()

_POD_WORKERS = 16
_HEAD_START_SECONDS = 1.0
# While anything else is going on, deciding gets less than half of the process's time. Explaining
# never gets more than a quarter. The rest is for the watches, the writes and the webhook.
_SHORT_REST_SECONDS = 0.0005
_EXPLAIN_EVERY_SECONDS = 4 * cycle.SLICE_SECONDS
# Timers are in the time of the wall clock, which can be set.
_LONGEST_REST_SECONDS = 60
_LEAST_CLOCK_STEP_SECONDS = 2
_WAKES_THE_ENGINE = (
    events.SnapshotStale,
    events.WorkloadSubmitted,
    events.ReservationsChanged,
    events.BudgetsChanged,
    events.DisruptionBudgetsChanged,
    events.QuotaFreed,
    events.LabelsChanged,
)


@dataclass(frozen=True)
class Timing:
    """How long the leader waits for others."""

    release_after_seconds: float = 30
    """How long an allocation is kept for a pod that its scheduler does not bind."""
    evict_after_seconds: float = 180
    """How long a pod's claim may fail to be prepared."""
    heal_after_seconds: float | None = healing.EVICT_AFTER_SECONDS
    """How long a pod may be on a dead GPU, or the like. None is for ever."""
    orphan_seconds: float = 2


class Leader:
    """Runs the controller for one term. It starts from fresh lists, and keeps nothing for the next."""

    def __init__(
        self,
        client: Client,
        policy: Policy,
        timing: Timing,
        tuning: Tuning,
        clock: Clock,
        installation: Installation | None = None,
    ) -> None:
        self._client = client
        self._installation = installation or Installation()
        self.cache = cache = Cache(client, policy, tuning, clock)
        self._engine = engine = LiveEngine(cache)
        self._writes = writes = Writes(client, cache.watches, clock)
        self._allocator = allocator = AllocationWriter(cache, writes, timing.orphan_seconds)
        self._disruptor = disruptor = Disruptor(engine, writes)
        self._templates = templates = Templates(client, cache.watches, writes, clock)
        self._routing = Routing(engine)
        time_limits = TimeLimits(cache, writes)
        self._mode: AllocatorMode
        if policy.allocator == "controller":
            binding = Binding(cache, writes, timing.release_after_seconds)
            self._mode = PendingPods(
                engine,
                writes,
                allocator,
                templates,
                binding,
                Owners(client, engine),
                LateMembers(client, engine, policy),
                time_limits,
            )
        else:
            self._mode = DelegatedPods(engine, writes, templates, ScopeTurns(client, cache))
        stuck = StuckPods(
            cache, writes, disruptor, timing.evict_after_seconds, timing.heal_after_seconds
        )
        joiners = Joiners(engine, writes, disruptor)
        self._pods = Pods(
            engine,
            writes,
            allocator,
            disruptor,
            self._mode,
            stuck,
            joiners,
            IdleWarnings(cache, writes),
            SuspendedPods(engine, writes, disruptor),
            time_limits,
            self._routing.claim_keys,
        )
        self._held_time = HeldTime(cache.state, clock)
        self.tenants = Tenants(client, cache)
        self._one_scrape, self._scrape_pacer = anyio.Lock(), Pacer(clock.cpu)
        self._woken, self.serving = Wakeup(), Wakeup()
        for kind in _WAKES_THE_ENGINE:
            cache.events.subscribe(kind, lambda _: self._woken.set())
        cache.events.subscribe(events.PodExplained, self._on_explained)

    def _on_explained(self, pod: events.PodExplained) -> None:
        if not self._mode.puts_off_telling(pod.key):
            self._routing.pod_keys.add(pod.key)

    async def scrape(self) -> bytes:
        """The metrics that only a serving leader has, so that nothing is counted twice."""
        if not self.serving.is_set():
            return b""
        async with self._one_scrape:
            return await self._scrape_pacer.run(gauges.exposition(self._engine, self._held_time))

    async def run(self) -> None:
        cache, routing, pacer = self.cache, self._routing, self._client.pacer
        async with anyio.create_task_group() as tasks:
            for informer in cache.watches.informers():
                tasks.start_soon(informer.run)
            while not all(informer.synced.is_set() for informer in cache.watches.informers()):
                # Nodes are left for the end, since each page would change most of them again.
                await pacer.run(cache.keeper.refresh_pods())
                await anyio.sleep(0.01)
            await pacer.run(cache.keeper.refresh())
            tasks.start_soon(self._held_time.run)
            await self._mode.start(tasks)
            await pacer.run(routing.start())
            tasks.start_soon(self._writes.send_events, lambda: not routing.pod_keys.idle)
            tasks.start_soon(routing.pod_keys.run, self._pods.reconcile, _POD_WORKERS)
            # The pods that wait already are queued first, so that room goes to them by priority.
            with anyio.move_on_after(_HEAD_START_SECONDS):
                while not routing.pod_keys.idle:
                    await anyio.sleep(0.01)
            tasks.start_soon(self._schedule, tasks)
            self._start_the_rest(tasks)
            log.info("serving", nodes=cache.state.snapshot.node_count)
            self.serving.set()
            await self._scrape_pacer.run(routing.catch_up())

    def _start_the_rest(self, tasks: TaskGroup) -> None:
        client, cache, engine, routing = self._client, self.cache, self._engine, self._routing
        gpu_nodes = GpuNodeSettings(client, cache.watches, cache.clock)
        team_status = TeamStatus(
            client, engine, self.tenants.tokens, allocates=self._mode.allocates
        )
        tasks.start_soon(routing.claim_keys.run, self._allocator.free_if_orphaned, 2)
        tasks.start_soon(routing.template_keys.run, self._templates.reconcile, 1)
        tasks.start_soon(routing.gpu_node_keys.run, gpu_nodes.reconcile, 1)
        tasks.start_soon(team_status.run)
        tasks.start_soon(NodeConditions(client, cache).run)
        tasks.start_soon(RoomTaints(client, cache).run)
        if self._mode.allocates:
            tasks.start_soon(NodeRequests(cache, self._writes).run)
        if self._installation.release:
            tasks.start_soon(OwnPods(client, cache, self._disruptor, self._installation).run)
        if self._mode.allocates and (autoscaler := cache.state.tuning.autoscaler).kind != "none":
            placeholders = Placeholders(client, engine, routing.pod_keys, self._installation)
            tasks.start_soon(placeholders.run)
            if autoscaler.consolidate:
                tasks.start_soon(consolidating.run, engine, self._disruptor, placeholders.scale_up)

    async def _schedule(self, tasks: TaskGroup) -> None:
        """The only task that decides, so decisions never race each other."""
        engine, clock = self._engine, self.cache.clock
        pacer, explained_at = Pacer(clock.cpu), -math.inf
        offset = clock.seconds() - clock.now()
        while True:
            self._woken.clear()
            before, offset = offset, clock.seconds() - clock.now()
            if abs(offset - before) >= _LEAST_CLOCK_STEP_SECONDS:
                log.info("the clock has been set", seconds=round(offset - before))
                engine.shift_clock(offset - before)
            await pacer.run(self.cache.keeper.refresh())
            try:
                for decision, seconds in engine.decide(clock.seconds()):
                    metrics.DECISION_SECONDS.observe(seconds)
                    if isinstance(decision, Admit) and not decision.resumes:
                        self._allocator.submit(decision, tasks)
                    elif isinstance(decision, MakeRoom):
                        self._disruptor.submit(decision)
                if engine.queue.to_explain and clock.now() - explained_at >= _EXPLAIN_EVERY_SECONDS:
                    explained_at = clock.now()
                    engine.explain(clock.seconds())
            except Exception:
                log.exception("the scheduling cycle failed")
                await anyio.sleep(1)
            if engine.is_busy():
                await anyio.sleep(_SHORT_REST_SECONDS)
                if self._woken.is_set():
                    await anyio.sleep(cycle.SLICE_SECONDS)
                continue
            explain_in = _EXPLAIN_EVERY_SECONDS if engine.queue.to_explain else math.inf
            due_in = max(_SHORT_REST_SECONDS, engine.due_at() - clock.seconds())
            with anyio.move_on_after(min(explain_in, due_in, _LONGEST_REST_SECONDS)):
                await self._woken.wait()
