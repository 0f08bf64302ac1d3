"""Carries out the moves that empty little-used nodes."""

import anyio
import structlog

from controller.engine import LiveEngine
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.scheduler.provisioning.consolidation import Consolidation
from controller.scheduler.provisioning.scale_up import ScaleUp
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_STEP_SECONDS = 1
_SEARCH_SECONDS = 5


async def run(engine: LiveEngine, disruptor: Disruptor, scale_up: ScaleUp) -> None:
    """It moves nothing while nodes are being added, or while the cycle has pods to place."""
    consolidation, clock = Consolidation(engine.state), engine.cache.clock
    pacer = Pacer(clock.cpu)
    while True:
        await anyio.sleep(_STEP_SECONDS if consolidation.node else _SEARCH_SECONDS)
        if scale_up.awaits_nodes or engine.is_busy():
            continue
        try:
            if move := await pacer.run(consolidation.next_move(clock.seconds())):
                engine.assume_eviction(move, clock.seconds())
                if await disruptor.evict([move]):
                    consolidation.give_up(clock.seconds())
        except Exception:
            log.exception("consolidation failed", node=consolidation.node)
            consolidation.give_up(clock.seconds())
        engine.cache.keeper.set_being_emptied(consolidation.node)
