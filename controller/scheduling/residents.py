"""One node's pods in a few numbers, by which a thousand nodes can be ranked in a moment."""

import bisect
import itertools
from collections.abc import Iterable

from controller.placement import state
from controller.placement.neighbours import PlacedPod
from controller.placement.state import NodeState
from controller.scheduling import costs
from controller.scheduling.prices import Shape


class Residents:
    """The pods that could be victims: all but the node's own, and those that are leaving anyway."""

    def __init__(self, node: NodeState, pods: Iterable[PlacedPod]) -> None:
        self.node = node
        live = (p for p in pods if not (p.terminating or p.permanent or p.is_held_for))
        self.pods = sorted(live, key=lambda pod: (pod.priority, -pod.since))
        """Those with the least to lose first, as in all the lists here."""
        self.on_gpu: list[list[PlacedPod]] = [[] for _ in node.cards]
        self.first_of: dict[str, PlacedPod] = {}
        """By namespace, of the pods with GPUs."""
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
                    self.first_of.setdefault(pod.namespace, pod)
        self._free_parts = [
            list(itertools.accumulate(sorted(taken, reverse=True), initial=1 - sum(taken)))
            for taken in parts
        ]
        """For each GPU: how much of it is free with none, one, two and so on of its largest pods gone."""
        columns = itertools.zip_longest(*self._free_parts, fillvalue=1.0)
        self._most_free = [max(column) for column in columns]
        self.free_gpus = sum(max(0, free[0]) for free in self._free_parts)
        counts = sorted(map(len, self.on_gpu))
        self._pods_on_emptiest = list(itertools.accumulate(counts, initial=0))

    def evictions_for(self, shape: Shape) -> int:
        """An estimate, which knows nothing of strategies or of who may be evicted."""
        if shape.devices > 1:
            return self._pods_on_emptiest[min(shape.devices, len(self.on_gpu))]
        return bisect.bisect_left(self._most_free, shape.part - 1e-6)

    def evictions_on(self, gpu: int, shape: Shape) -> int:
        return bisect.bisect_left(self._free_parts[gpu], shape.part - 1e-6)
