"""Runs the cycle whenever it has work, and hands on what it decides."""

import asyncio

import anyio
import structlog

from controller.reconcilers.admitting import Admitting
from controller.reconcilers.handle import Handle
from controller.report import metrics
from controller.scheduling import cycle
from controller.scheduling.workload import Admit, Workload
from dra_driver.pacing import Pacer

log = structlog.get_logger()

# While anything else is going on, deciding gets less than half of the process's time. Explaining
# never gets more than a quarter. The rest is for the watches, the writes and the webhook.
_SHORT_REST_SECONDS = 0.0005
_EXPLAIN_EVERY_SECONDS = 4 * cycle.BUDGET_SECONDS


class SchedulingLoop:
    """The only task that decides, so decisions never race each other."""

    def __init__(self, handle: Handle, admitting: Admitting) -> None:
        self._handle = handle
        self._admitting = admitting
        self._pacer = Pacer(handle.clock.cpu)
        self._poked = asyncio.Event()
        self._explained_at = float("-inf")
        handle.cluster.on_change = self.poke

    def poke(self) -> None:
        self._poked.set()

    def submit(self, workload: Workload) -> None:
        """Queues a pod, unless it has gone or been admitted while it was being resolved."""
        pod = self._handle.watches.pods.get(workload.key)
        if pod and not pod.finished and not self._admitting.has_unwritten(workload.key):
            self._handle.pending.add(workload)
            self.poke()

    async def run(self) -> None:
        handle, cluster = self._handle, self._handle.cluster
        while True:
            self._poked.clear()
            await self._pacer.run(cluster.refresh())
            try:
                self._decide()
                self._explain()
            except Exception:
                log.exception("the scheduling cycle failed")
                await anyio.sleep(1)
            if cycle.is_busy(handle.pending, cluster.snapshot):
                await anyio.sleep(_SHORT_REST_SECONDS)
                if self._poked.is_set():
                    await anyio.sleep(cycle.BUDGET_SECONDS)
                continue
            with anyio.move_on_after(_EXPLAIN_EVERY_SECONDS if handle.pending.to_explain else None):
                await self._poked.wait()

    def _decide(self) -> None:
        handle, cluster = self._handle, self._handle.cluster
        decisions = cycle.cycle(handle.pending, cluster.snapshot, cluster.quotas, handle.clock.cpu)
        for decision in decisions:
            metrics.DECISION_SECONDS.observe(decision.seconds)
            if isinstance(decision, Admit):
                self._admitting.book(decision)

    def _explain(self) -> None:
        handle, now = self._handle, self._handle.clock.now()
        if handle.pending.to_explain and now - self._explained_at >= _EXPLAIN_EVERY_SECONDS:
            self._explained_at = now
            for key in cycle.explain(handle.pending, handle.cluster.snapshot, handle.clock.cpu):
                handle.pod_keys.add(key)
