"""Carries out the moves that empty little-used nodes."""

import anyio
import structlog

from controller.reconcilers import metrics
from controller.reconcilers.handle import Handle
from controller.scheduler.cycle import Scheduler
from controller.scheduler.provisioning.consolidation import Consolidation, Move
from controller.scheduler.provisioning.scale_up import ScaleUp
from gpu_core.client.errors import KubeError
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_REASON = "Consolidated"
_STEP_SECONDS = 1
_SEARCH_SECONDS = 5


class Consolidating:
    """It moves nothing while nodes are being added, or while the cycle has pods to place."""

    def __init__(self, handle: Handle, scheduler: Scheduler, scale_up: ScaleUp) -> None:
        self._handle = handle
        self._scheduler = scheduler
        self._scale_up = scale_up
        self._consolidation = Consolidation(handle.cluster.state)
        self._pacer = Pacer(handle.clock.cpu)

    def _now(self) -> float:
        return self._handle.clock.wall().timestamp()

    async def run(self) -> None:
        consolidation = self._consolidation
        while True:
            await anyio.sleep(_STEP_SECONDS if consolidation.node else _SEARCH_SECONDS)
            if self._scale_up.awaits_nodes or self._scheduler.is_busy():
                continue
            try:
                if move := await self._pacer.run(consolidation.next_move(self._now())):
                    await self._carry_out(move)
            except Exception:
                log.exception("consolidation failed", node=consolidation.node)
                consolidation.give_up(self._now())
            self._handle.cluster.set_being_emptied(consolidation.node)

    async def _carry_out(self, move: Move) -> None:
        handle, state, (placed, replacement) = self._handle, self._handle.cluster.state, move
        state.reservations.put(replacement)
        state.vacating.update(placed.claim_keys)
        handle.cluster.on_change()
        try:
            await handle.writes.evict(placed.pod)
        except KubeError as error:
            log.warning("an eviction was refused", pod=placed.key, error=str(error))
            metrics.EVICTIONS_REFUSED.inc()
            state.reservations.release(replacement.owner)
            handle.cluster.expect_to_stay(placed.pod)
            self._consolidation.give_up(self._now())
            return
        handle.cluster.expect_gone(placed.pod)
        log.info("evicted", pod=placed.key, means=_REASON, node=placed.node)
        metrics.EVICTIONS.labels(_REASON).inc()
        text = f"node {placed.node} is little used, and is being emptied so that it can be removed"
        handle.events.warn(placed.pod, _REASON, f"{text}; room is held for this pod's replacement")
