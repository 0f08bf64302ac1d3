"""Every budget's guarantee, given the other budgets and the GPUs that the cluster has."""

from collections import Counter
from collections.abc import Mapping

from controller.scheduler.events import BookingsChanged, BudgetsChanged, Events
from controller.scheduler.placement import node_filters
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.quota import costs
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.teams import Team, Teams, guaranteed_to
from gpu_core.api.budget import PARTS_PER_GPU


def is_open(node: NodeState) -> bool:
    return not node.closed and node_filters.UNSCHEDULABLE not in node.taints


def room_under(parent: Team, gpu_type: str) -> int | None:
    """What its limit on a type leaves beside what it is guaranteed of that, if it has both."""
    limit, guaranteed = parent.gpu_limits.get(gpu_type), parent.guaranteed_gpus.get(gpu_type)
    return None if limit is None or not guaranteed else max(0, limit - guaranteed)


class Entitlements:
    """The GPUs that can be used, and what is guaranteed of them."""

    def __init__(self, teams: Teams, events: Events) -> None:
        self._teams = teams
        self.capacity: Counter[tuple[str, int]] = Counter()
        """How many GPUs of each type and size take new claims."""
        self.node_sizes: Counter[int] = Counter()
        """How many such nodes there are with each number of GPUs."""
        self.sizes: Mapping[str, int] = {}
        """The memory of each type's largest GPU. Pods may still run on one that is not usable."""
        self.memory = 0
        """That all budgets are guaranteed together. A parent's includes its children's."""
        self.gpus: Counter[str] = Counter()
        """The same by type, in millionths."""
        self.spare: Mapping[str, int] = {}
        """What is left of each of those types."""
        self._known: dict[Team, Guarantee] = {}
        events.subscribe(BookingsChanged, self._on_bookings)
        events.subscribe(BudgetsChanged, self._on_budgets)

    def of(self, team: Team) -> Guarantee:
        if (known := self._known.get(team)) is None:
            spare = self._spare_under(team.above) if team.above else self.spare
            known = Guarantee(team.guaranteed, team.guaranteed_gpus, spare, self.sizes)
            self._known[team] = known
        return known

    def _spare_under(self, parent: Team) -> Mapping[str, int]:
        spare = self.of(parent).spare
        rooms = ((name, room_under(parent, name)) for name in parent.gpu_limits)
        return {**spare, **{t: min(n, spare.get(t, 0)) for t, n in rooms if n is not None}}

    def _on_budgets(self, _: BudgetsChanged) -> None:
        self.memory, self.gpus = guaranteed_to(t for t in self._teams.all() if t.above is None)
        self._renew()

    def _on_bookings(self, change: BookingsChanged) -> None:
        before, after = change
        if before and after and before.gpus == after.gpus and is_open(before) == is_open(after):
            return
        for node, sign in ((before, -1), (after, 1)):
            if node:
                self._count(node, sign)
        self.capacity, self.node_sizes = +self.capacity, +self.node_sizes
        self._renew()

    def _count(self, node: NodeState, sign: int) -> None:
        if is_open(node):
            self.node_sizes[len(node.gpus)] += sign
        for info in node.gpus:
            gpu_type, size = costs.kind_of(info)
            if size > self.sizes.get(gpu_type, 0):
                self.sizes = {**self.sizes, gpu_type: size}
            if info.is_usable and is_open(node):
                self.capacity[gpu_type, size] += sign

    def _renew(self) -> None:
        usable: Counter[str] = Counter()
        for (name, _), count in self.capacity.items():
            usable[name] += count * PARTS_PER_GPU
        self.spare = {name: max(0, usable[name] - parts) for name, parts in self.gpus.items()}
        self._known = {}
