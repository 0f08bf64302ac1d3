"""Counts the GPU time that is held during one term.

A term knows nothing of the one before. It tells for how long it has counted, and what was held when
it began, and from these two a reader fills the gap that a failover leaves. Time on a dead GPU is
counted apart, as lost.
"""

from collections import defaultdict
from collections.abc import Mapping

import anyio

from controller.reconcilers.status.series import Family
from controller.scheduler.events import BookingsChanged
from controller.scheduler.quota import costs
from controller.scheduler.state import ClusterState
from gpu_core.api import healing
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.runtime import gpu_seconds
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.gpu_seconds import GpuSeconds, Labels

_COUNT_SECONDS = 1.0
_LABELS = ("team", "namespace", "model", "since")
_Parts = defaultdict[tuple[str, str], int]
"""By namespace and model, in millionths of a GPU."""


class HeldTime:
    """Adds up GPU time. It follows the bookings, so a step costs nothing for unchanged nodes."""

    def __init__(self, state: ClusterState, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._live_parts, self._dead_parts = _Parts(int), _Parts(int)
        self._held, self._lost = GpuSeconds(), GpuSeconds()
        self._inherited: Mapping[Labels, float] = {}
        self._since = ""
        self._began = self._counted_until = 0.0
        state.events.subscribe(BookingsChanged, self._on_bookings)

    def _on_bookings(self, change: BookingsChanged) -> None:
        for occupancy, sign in costs.changed_occupancies(change.before, change.after):
            gpu = occupancy.model.gpu
            for share in occupancy.shares:
                parts = self._dead_parts if healing.death_of(gpu, share.mig) else self._live_parts
                key = (share.namespace, gpu.product_name)
                parts[key] += sign * sum(costs.taken_by(occupancy.model, share).gpus.values())
                if not parts[key]:
                    del parts[key]

    def _gpus(self, parts_by_place: _Parts) -> dict[Labels, float]:
        return {
            (self._state.teams.of(namespace).name, namespace, model): parts / PARTS_PER_GPU
            for (namespace, model), parts in parts_by_place.items()
        }

    async def run(self) -> None:
        while True:
            self.count()
            await anyio.sleep(_COUNT_SECONDS)

    def count(self) -> None:
        """Takes what is held now to have been held since the last call. The first begins the term."""
        now, moment = self._clock.now(), self._clock.seconds()
        gpus = self._gpus(self._live_parts)
        if not self._since:
            self._since = gpu_seconds.stamp(moment)
            self._inherited = {(*labels, self._since): amount for labels, amount in gpus.items()}
            self._began = self._counted_until = now
        self._held.add(gpus, now - self._counted_until, moment)
        self._lost.add(self._gpus(self._dead_parts), now - self._counted_until, moment)
        self._counted_until = now

    def families(self) -> list[Family]:
        counted: dict[Labels, float] = {(self._since,): self._counted_until - self._began}
        return [
            Family(
                "held_gpu_seconds_total", "GPU time held by claims.", _LABELS, self._held.totals()
            ),
            Family(
                "lost_gpu_seconds_total", "The same on dead GPUs.", _LABELS, self._lost.totals()
            ),
            Family(
                "counted_seconds_total", "How long this leader has counted.", ("since",), counted
            ),
            Family("inherited_gpus", "What was held when it began.", _LABELS, self._inherited),
        ]
