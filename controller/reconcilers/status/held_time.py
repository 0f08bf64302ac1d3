"""Counts the GPU time that is held during one term.

A term knows nothing of the one before. It tells for how long it has counted, and what was held when
it began, and from these two a reader fills the gap that a failover leaves. Time on a dead GPU is
counted apart, as lost. So is that of suspended pods, with the part of it that others have booked.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import anyio

from controller.reconcilers.status.series import Family
from controller.scheduler.events import BookingsChanged
from controller.scheduler.placement.node_state import Occupancy
from controller.scheduler.quota import costs
from controller.scheduler.state import ClusterState
from gpu_core.api import healing
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.booking import won_back
from gpu_core.runtime import gpu_seconds
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.gpu_seconds import GpuSeconds, Labels

_COUNT_SECONDS = 1.0
_LABELS = ("team", "namespace", "model", "since")


@dataclass
class _Tally:
    """One kind of GPU time."""

    name: str
    text: str
    inherited_name: str | None = None
    """That of the gauge from which a failover's gap is filled."""
    parts: defaultdict[tuple[str, str], int] = field(default_factory=lambda: defaultdict(int))
    """What there is now, by namespace and model, in millionths of a GPU."""
    seconds: GpuSeconds = field(default_factory=GpuSeconds)
    inherited: Mapping[Labels, float] = field(default_factory=dict)

    def begin(self, gpus: Mapping[Labels, float], since: str) -> None:
        self.inherited = {(*labels, since): amount for labels, amount in gpus.items()}

    def change(self, namespace: str, model: str, parts: int) -> None:
        self.parts[namespace, model] += parts
        if not self.parts[namespace, model]:
            del self.parts[namespace, model]

    def families(self) -> Iterator[Family]:
        yield Family(f"{self.name}_gpu_seconds_total", self.text, _LABELS, self.seconds.totals())
        if self.inherited_name:
            text = f"What was {self.name.replace('_', ' ')} when this leader began."
            yield Family(self.inherited_name, text, _LABELS, self.inherited)


class HeldTime:
    """Adds up GPU time. It follows the bookings, so a step costs nothing for unchanged nodes."""

    def __init__(self, state: ClusterState, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._held = _Tally("held", "GPU time held by claims.", "inherited_gpus")
        self._lost = _Tally("lost", "The same on dead GPUs.")
        self._suspended = _Tally(
            "suspended", "GPU time that suspended pods have given up.", "inherited_suspended_gpus"
        )
        self._won_back = _Tally(
            "won_back", "The part of that which others have booked.", "inherited_won_back_gpus"
        )
        self._tallies = (self._held, self._lost, self._suspended, self._won_back)
        self._since = ""
        self._began = self._counted_until = 0.0
        state.events.subscribe(BookingsChanged, self._on_bookings)

    def _amounts(self, occupancy: Occupancy) -> Iterator[tuple[_Tally, str, int]]:
        """What one GPU adds to each tally: for which namespace, and how many millionths."""
        gpu = occupancy.model.gpu
        for share in occupancy.shares:
            tally = self._lost if healing.death_of(gpu, share.mig) else self._held
            yield tally, share.namespace, sum(costs.taken_by(occupancy.model, share).gpus.values())
        for share, suspended, won in won_back.on_gpu(gpu, occupancy.shares):
            if not healing.death_of(gpu, None):
                yield self._suspended, share.namespace, int(suspended * PARTS_PER_GPU)
                yield self._won_back, share.namespace, int(won * PARTS_PER_GPU)

    def _on_bookings(self, change: BookingsChanged) -> None:
        for occupancy, sign in costs.changed_occupancies(change.before, change.after):
            for tally, namespace, parts in self._amounts(occupancy):
                tally.change(namespace, occupancy.model.gpu.product_name, sign * parts)

    def _gpus(self, tally: _Tally) -> dict[Labels, float]:
        return {
            (self._state.teams.of(namespace).name, namespace, model): parts / PARTS_PER_GPU
            for (namespace, model), parts in tally.parts.items()
        }

    async def run(self) -> None:
        while True:
            self.count()
            await anyio.sleep(_COUNT_SECONDS)

    def count(self) -> None:
        """Takes what is held now to have been held since the last call. The first begins the term."""
        now, moment = self._clock.now(), self._clock.seconds()
        if is_first := not self._since:
            self._since = gpu_seconds.stamp(moment)
            self._began = self._counted_until = now
        for tally in self._tallies:
            gpus = self._gpus(tally)
            if is_first:
                tally.begin(gpus, self._since)
            tally.seconds.add(gpus, now - self._counted_until, moment)
        self._counted_until = now

    def families(self) -> list[Family]:
        counted: dict[Labels, float] = {(self._since,): self._counted_until - self._began}
        return [
            *(family for tally in self._tallies for family in tally.families()),
            Family(
                "counted_seconds_total", "How long this leader has counted.", ("since",), counted
            ),
        ]
