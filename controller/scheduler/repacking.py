"""A second try for a gang whose members differ: the largest first may strand what the rest need.

Pods of 3, 3, 2, 2 and 2 GPUs fit on two nodes of six only if the two large ones share a node.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from controller.scheduler.gangs import Member
from controller.scheduler.placement import node_filters, placer
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.scoring import BestFit
from gpu_core.runtime.steps import Steps

_MAX_MEMBERS = 64
_MAX_CHECKS = 5000
_TIGHTEST = BestFit()


class Repacking:
    """A depth-first search for each member's node. All the searches for one gang share one bound."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._demands = list(dict.fromkeys(member.demand for member in members))
        self._checks_left = _MAX_CHECKS
        self._dead_ends: set[Hashable] = set()

    @property
    def may_help(self) -> bool:
        are_tied = any(member.follows is not None for member in self._members)
        is_mixed = len(self._demands) > 1 and len(self._members) <= _MAX_MEMBERS
        return is_mixed and not are_tied and self._checks_left > 0

    def nodes_among(self, nodes: Sequence[NodeState]) -> Steps[list[str] | None]:
        """In the members' order. Their rules about other pods are left to whoever places them."""
        roomy = {}
        for node in nodes:
            for demand in self._demands:
                if self._checks_left > 0 and (yield from placer.place_on(_TIGHTEST, node, demand)):
                    roomy[node] = self._likeness(node)
                    break
                self._checks_left -= 1
                yield
        return (yield from self._search(0, roomy))

    def _likeness(self, node: NodeState) -> Hashable:
        """Equal for nodes that no member can tell apart."""
        is_unique = any(
            demand.node.pinned_to == node.name or any(n.reads_identity for n in demand.device_needs)
            for demand in self._demands
        )
        takes = tuple(node_filters.refusal(node, demand.node) is None for demand in self._demands)
        gpus = frozenset(Counter(node.occupancies).items())
        is_unique |= any(demand.others or demand.constraints for demand in self._demands)
        return node.name if is_unique else "", takes, gpus, frozenset(node.free.items())

    def _search(self, position: int, nodes: dict[NodeState, Hashable]) -> Steps[list[str] | None]:
        if position == len(self._members):
            return []
        if (here := (position, frozenset(Counter(nodes.values()).items()))) in self._dead_ends:
            return None
        demand = self._members[position].demand
        for node in {likeness: node for node, likeness in nodes.items()}.values():
            self._checks_left -= 1
            if self._checks_left < 0:
                return None
            yield
            if plan := (yield from placer.place_on(_TIGHTEST, node, demand)):
                fuller, after = node.plus([plan.spot]), dict(nodes)
                del after[node]
                after[fuller] = self._likeness(fuller)
                if (rest := (yield from self._search(position + 1, after))) is not None:
                    return [node.name, *rest]
        self._dead_ends.add(here)
        return None
