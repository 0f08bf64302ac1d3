"""How good a placement is. Scores only order the places that fit; the lowest wins."""

from collections.abc import Sequence
from typing import Protocol

from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.node_state import NodeState, Occupancy

Score = tuple[float, ...]


class Scorer(Protocol):
    epoch: int
    """Changes whenever earlier scores cease to hold."""

    def observe(self, demand: Demand) -> None:
        """Hears of each pod once."""

    def score(
        self, node: NodeState, demand: Demand, after: Sequence[Occupancy], touched: int
    ) -> Score:
        """`after` is the node's GPUs with the demand placed; `touched` indexes the last one used.

        It may read nothing of the node but its usages, and its CPU and RAM.
        """


class FirstFit:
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


def spread_score(node: NodeState, after: Sequence[Occupancy], touched: int) -> Score:
    before = node.occupancies
    return (
        before[touched].load,
        len(before[touched].shares),
        sum(u.load for u in before) / len(before),
    )
