"""One node's pods in a few numbers, by which a thousand nodes can be ranked in a moment."""

import bisect
import itertools
from collections.abc import Iterable

from controller.scheduler.placement import state
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.state import NodeState, Spot
from controller.scheduler.quota import costs
from controller.scheduler.quota.prices import Shape

# More than any GPU has pods, so that a GPU which is held for a workload is the last to count on.
_HELD_GPU_PODS = 1000


def _held_parts(node: NodeState, held: Iterable[Spot]) -> list[float]:
    """Of each GPU."""
    parts, place_of = [0.0] * len(node.cards), state.positions(node.cards)
    for name, share in (booked for spot in held for booked in spot.shares):
        if (gpu := place_of.get(name)) is not None:
            model = node.cards[gpu].model
            parts[gpu] += costs.of_share(model, share).memory / costs.size_of(model)
    return parts


class Residents:
    """The pods that could be victims: all but the node's own, and those that are leaving anyway."""

    __slots__ = (
        "_by_freed",
        "_free_parts",
        "_freed_alone",
        "_most_free",
        "_pods_on_emptiest",
        "cheapest_of",
        "free_gpus",
        "node",
        "on_gpu",
        "pods",
    )

    def __init__(self, node: NodeState, pods: Iterable[PlacedPod], held: Iterable[Spot]) -> None:
        self.node = node
        live = (p for p in pods if not (p.terminating or p.permanent or p.is_held_for))
        self.pods = sorted(live, key=lambda pod: (pod.priority, -pod.since))
        """Those with the least to lose first, as in all the lists here."""
        self.on_gpu: list[list[PlacedPod]] = [[] for _ in node.cards]
        self.cheapest_of: dict[str, tuple[int, float]] = {}
        """By namespace: the priority, and minus the start, of its first pod with a GPU."""
        parts: list[list[float]] = [[] for _ in node.cards]
        place_of = state.positions(node.cards)
        for pod in self.pods:
            shares = (booked for key in pod.claim_keys for booked in node.claims.get(key, ()))
            for name, share in shares:
                if (gpu := place_of.get(name)) is not None:
                    model = node.cards[gpu].model
                    if memory := costs.of_share(model, share).memory:
                        self.on_gpu[gpu].append(pod)
                        parts[gpu].append(memory / costs.size_of(model))
                    self.cheapest_of.setdefault(pod.namespace, (pod.priority, -pod.since))
        self.free_gpus = sum(max(0, 1 - sum(taken)) for taken in parts)
        """Held room included."""
        held_parts = _held_parts(node, held)
        self._free_parts = [
            list(itertools.accumulate(sorted(taken, reverse=True), initial=1 - kept - sum(taken)))
            for taken, kept in zip(parts, held_parts, strict=True)
        ]
        """For each GPU: how much of it is free with none, one, two and so on of its largest pods gone."""
        alone = (
            (free[0] + part, pod)
            for free, on_gpu, taken in zip(self._free_parts, self.on_gpu, parts, strict=True)
            for pod, part in zip(on_gpu, taken, strict=True)
        )
        ordered = sorted(alone, key=lambda entry: entry[0])
        self._freed_alone = [part for part, _ in ordered]
        """How much of its GPU is free once one pod has gone, for each pod, the least first."""
        self._by_freed = [pod for _, pod in ordered]
        columns = itertools.zip_longest(*self._free_parts, fillvalue=0.0)
        self._most_free = list(itertools.accumulate(map(max, columns), max))
        counts = sorted(
            _HELD_GPU_PODS if kept else len(on_gpu)
            for on_gpu, kept in zip(self.on_gpu, held_parts, strict=True)
        )
        self._pods_on_emptiest = list(itertools.accumulate(counts, initial=0))

    def enough_alone(self, shape: Shape) -> list[PlacedPod] | None:
        """The pods that would each leave enough of a GPU free. None if any of them would."""
        if shape.devices > 1:
            return []
        start = bisect.bisect_left(self._freed_alone, shape.part - 1e-6)
        return self._by_freed[start:] if start else None

    def evictions_for(self, shape: Shape) -> int:
        """An estimate, which knows nothing of strategies or of who may be evicted.

        It is never 0, because room that looks free here has been tried, and did not do.
        """
        if shape.devices > 1:
            return self._pods_on_emptiest[min(shape.devices, len(self.on_gpu))] or 1
        return bisect.bisect_left(self._most_free, shape.part - 1e-6) or 1

    def evictions_on(self, gpu: int, shape: Shape) -> int:
        free, needed = self._free_parts[gpu], shape.part - 1e-6
        return bisect.bisect_left(free, needed) if free[-1] >= needed else _HELD_GPU_PODS
