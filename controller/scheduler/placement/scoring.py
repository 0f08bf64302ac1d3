"""How good a placement is. Scores only order the placements that fit; the lowest wins."""

from collections.abc import Sequence
from typing import Protocol

from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.node_state import NodeState, Occupancy

Score = tuple[float, ...]
"""A plain tuple, for speed. The placer leads it with the node's reluctance, then the GPUs' distance."""


class Scorer(Protocol):
    """Ranks the ways in which a demand fits on a node."""

    epoch: int
    """Changes whenever earlier scores cease to hold."""

    def observe(self, demand: Demand) -> None:
        """Hears of each pod once."""

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        """Ranks one way. `after` is the GPUs with the demand placed; `touched` indexes the last used.

        It may read nothing of the node but its occupancies, and its CPU and RAM.
        """


class FirstFit:
    """Finds every placement as good as any other."""

    epoch = 0

    def observe(self, demand: Demand) -> None:
        pass

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        return ()


class BestFit(FirstFit):
    """The baseline of Weng et al.: least CPU and GPU left on the node, then the tightest GPU."""

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        cpu_left = (node.free.get("cpu", 0) - demand.node.cpu_milli) / 128_000
        gpu_left = sum(1 - occupancy.load for occupancy in after) / 8
        node_score = -int(100 * (1 - cpu_left / 2 - gpu_left / 2) + 1e-9)
        return (node_score, -after[touched].load) if demand.requests else (node_score,)


def spread_score(node: NodeState, touched: int) -> Score:
    """For `placement: Spread`: the GPU's load, then its number of shares, then the node's load."""
    before = node.occupancies[touched]
    return before.load, len(before.shares), node.load
