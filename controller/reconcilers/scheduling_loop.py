"""Runs the cycle whenever it has work, and hands on what it decides."""

import asyncio
import math

import anyio
import structlog

from controller.reconcilers import metrics
from controller.reconcilers.allocation.allocator import Allocator
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.handle import Handle
from controller.scheduler import cycle
from controller.scheduler.cycle import Scheduler
from controller.scheduler.preemption.preemptor import MakeRoom
from controller.scheduler.workload import Admit, Workload
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

# While anything else is going on, deciding gets less than half of the process's time. Explaining
# never gets more than a quarter. The rest is for the watches, the writes and the webhook.
_SHORT_REST_SECONDS = 0.0005
_EXPLAIN_EVERY_SECONDS = 4 * cycle.BUDGET_SECONDS
# Timers are in the time of the wall clock, which can jump.
_LONGEST_REST_SECONDS = 60


class SchedulingLoop:
    """The only task that decides, so decisions never race each other."""

    def __init__(
        self, handle: Handle, scheduler: Scheduler, admitting: Allocator, evicting: Disruptor
    ) -> None:
        self._scheduler = scheduler
        self._evicting = evicting
        self._handle = handle
        self._admitting = admitting
        self._pacer = Pacer(handle.clock.cpu)
        self._poked = asyncio.Event()
        self._explained_at = float("-inf")
        handle.cluster.on_change = self.poke

    def poke(self) -> None:
        self._poked.set()

    def is_admitting(self, key: str) -> bool:
        return self._admitting.has_unwritten(key)

    def submit(self, workload: Workload) -> None:
        """Queues a pod, unless it has gone or been admitted while it was being resolved."""
        pod = self._handle.watches.pods.get(workload.key)
        if pod and not pod.finished and not self._admitting.has_unwritten(workload.key):
            self._handle.pending.add(workload)
            self.poke()

    async def run(self) -> None:
        cluster = self._handle.cluster
        while True:
            self._poked.clear()
            await self._pacer.run(cluster.refresh())
            try:
                self._decide()
                self._explain()
            except Exception:
                log.exception("the scheduling cycle failed")
                await anyio.sleep(1)
            if self._scheduler.is_busy():
                await anyio.sleep(_SHORT_REST_SECONDS)
                if self._poked.is_set():
                    await anyio.sleep(cycle.BUDGET_SECONDS)
                continue
            with anyio.move_on_after(self._seconds_to_rest()):
                await self._poked.wait()

    def _now(self) -> float:
        return self._handle.clock.wall().timestamp()

    def _seconds_to_rest(self) -> float:
        explain_in = _EXPLAIN_EVERY_SECONDS if self._handle.pending.to_explain else math.inf
        revisit_in = max(_SHORT_REST_SECONDS, self._scheduler.revisits.due_at() - self._now())
        return min(explain_in, revisit_in, _LONGEST_REST_SECONDS)

    def _decide(self) -> None:
        for decision in self._scheduler.cycle(self._now()):
            metrics.DECISION_SECONDS.observe(decision.seconds)
            if isinstance(decision, Admit):
                self._admitting.book(decision)
            elif isinstance(decision, MakeRoom):
                self._evicting.book(decision)
        changed = self._scheduler.state.reservations.changed
        while changed:
            self._handle.pod_keys.add(changed.pop())

    def _explain(self) -> None:
        handle, now = self._handle, self._handle.clock.now()
        if handle.pending.to_explain and now - self._explained_at >= _EXPLAIN_EVERY_SECONDS:
            self._explained_at = now
            for key in self._scheduler.explain(self._now()):
                handle.pod_keys.add(key)
