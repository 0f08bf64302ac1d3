"""What the cluster has to lend, and how much of that may go to pods that cannot be evicted."""

from collections import Counter
from collections.abc import Sequence

from controller.scheduler.events import BookingsChanged, Events
from controller.scheduler.placement import node_filters
from controller.scheduler.placement.node_state import NodeState, positions
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import Price
from controller.scheduler.quota.teams import Team, Teams
from gpu_core.api import node_labels
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.share import Role
from gpu_core.booking import parts

_WOULD_BORROW = (
    "it is a DaemonSet's, system-critical or on a PodGroup's claim, so it would not give back "
    "room that it borrowed from a guarantee",
    "each GPU that such a pod is on counts in full; raise its team's guarantee, or add GPUs",
)


def _is_open(node: NodeState) -> bool:
    return not node.closed and node_filters.UNSCHEDULABLE not in node.taints


def _inputs(node: NodeState) -> object:
    return node.gpus, node.closed, node.taints, node.unevictable


def _needed_by(price: Price, largest: int) -> list[int]:
    """The size of each GPU that a workload may come to be on, at the most."""
    sizes = []
    for demand, count in price.counts.items():
        size = max(map(costs.size_of, price.sizes[demand].models or ()), default=largest)
        for request in demand.requests:
            options = (o for o in request.options if o.needs.role is not Role.ADMIN)
            sizes += [size] * (count * max((option.count or 1 for option in options), default=0))
    return sizes


class Lending:
    """The GPUs that can be used, and those with a share that no ordinary eviction would free.

    One such share keeps its whole GPU from a workload that needs all of it, so it counts as that.
    """

    def __init__(self, teams: Teams, events: Events) -> None:
        self._teams = teams
        self.capacity: Counter[tuple[str, int]] = Counter()
        """How many GPUs of each type and size take new claims."""
        self.node_sizes: Counter[int] = Counter()
        """How many such nodes there are with each number of GPUs."""
        self._unevictable: Counter[str] = Counter()
        """In bytes, by namespace."""
        events.subscribe(BookingsChanged, self._on_bookings)

    def _on_bookings(self, change: BookingsChanged) -> None:
        before, after = change
        if before and after and _inputs(before) == _inputs(after):
            return
        for node, sign in ((before, -1), (after, 1)):
            if node:
                self._count(node, sign)
        self.capacity, self.node_sizes = +self.capacity, +self.node_sizes
        self._unevictable = +self._unevictable

    def _count(self, node: NodeState, sign: int) -> None:
        if not _is_open(node):
            return
        self.node_sizes[len(node.gpus)] += sign
        for info in node.gpus:
            if info.is_usable:
                gpu_type = node_labels.type_key(info.settings.gpu_type)
                self.capacity[gpu_type, costs.size_of(info)] += sign
        holders = {gpu: s.namespace for gpu, s in node.unevictable if parts.is_charged(s)}
        for name, namespace in holders.items():
            if (gpu := positions(node.gpus).get(name)) is not None:
                self._unevictable[namespace] += sign * costs.size_of(node.gpus[gpu])

    def unevictable(self, team: Team) -> int:
        return sum(self._unevictable[namespace] for namespace in team.namespaces)

    def refusal(self, team: Team, price: Price, joined: list[int]) -> NoFit | None:
        """For a workload that could not be evicted. `joined` has the sizes of the GPUs that it joins.

        It may use its own team's guarantee, rounded up, and the room that nobody is guaranteed.
        """
        sizes = [*joined, *_needed_by(price, self._largest())]
        return self.overdraft(team, sizes, price.least.memory) if sizes else None

    def _largest(self) -> int:
        return max((size for _, size in self.capacity), default=0)

    def overdraft(self, team: Team, more: Sequence[int] = (), charged: int = 0) -> NoFit | None:
        """Whether the team's unevictable pods borrow from a guarantee.

        `more` has the sizes of further GPUs that they would be on, for which it would be `charged`.
        """
        guaranteed = sum(other.guaranteed for other in self._teams.all())
        if guaranteed == team.guaranteed:
            return None
        taken = Counter({team: sum(more)})
        for namespace, memory in self._unevictable.items():
            taken[self._teams.of(namespace)] += memory
        borrowed = sum(max(0, memory - other.guaranteed) for other, memory in taken.items())
        spare = sum(size * count for (_, size), count in self.capacity.items()) - guaranteed
        is_covered = taken[team] - max(more, default=self._largest()) < team.guaranteed
        if borrowed <= spare or (
            is_covered and taken[team] - sum(more) + charged <= team.guaranteed
        ):
            return None
        return NoFit(Reason.BUDGET_LIMIT, _WOULD_BORROW)
