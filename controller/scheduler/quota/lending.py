"""How much of what the cluster has to lend may go to pods that cannot be evicted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from controller.scheduler.events import BookingsChanged, Events
from controller.scheduler.placement.node_state import GpuInfo, NodeState, positions
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost, Price
from controller.scheduler.quota.entitlements import Entitlements, is_open, room_under
from controller.scheduler.quota.teams import Team, Teams
from gpu_core.api.budget import PARTS_PER_GPU
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.share import Role
from gpu_core.booking import parts

_WOULD_BORROW = (
    "it is a DaemonSet's, system-critical or on a PodGroup's claim, so it would not give back "
    "room that it borrowed from a guarantee",
    "each GPU that such a pod is on counts in full; raise its team's guarantee, or add GPUs",
)
_ANY_TYPE = "it could get a type that others are guaranteed; the annotation gpu-type rules that out"
_Kind = tuple[str, int]
"""A GPU's type and its size."""


def _inputs(node: NodeState) -> object:
    return node.gpus, node.closed, node.taints, node.unevictable


def _whole(kinds: Sequence[_Kind]) -> Cost:
    return sum((Cost(size, {name: PARTS_PER_GPU}) for name, size in kinds), FREE)


def _holder(team: Team) -> Team:
    """The level whose guarantee such pods may use.

    A team with none has what its nearest ancestor with one has given to nobody.
    """
    own = team.levels[-1]
    giver = next((t for t in reversed(team.levels) if t.guaranteed or t.guaranteed_gpus), own)
    return giver.levels[-1] if giver.children and not giver.namespaces else own


class _Pool(NamedTuple):
    """Room that guarantees are met from: the cluster's GPUs, or a parent's limit."""

    under: Team | None
    memory: int
    gpus: Mapping[str, int]
    """These two are guaranteed of it."""
    spare_memory: int | None
    spare_gpus: Mapping[str, int]
    """And these are guaranteed to nobody. What has no bound is left out."""


class _Ask(NamedTuple):
    """One team's, in one unit."""

    taken: int
    """With `more`."""
    more: int
    largest: int
    charged: int

    def is_within(self, guaranteed: int) -> bool:
        """Rounded up to a whole GPU."""
        so_far = self.taken - self.more
        return self.taken - self.largest < guaranteed and so_far + self.charged <= guaranteed


class Lending:
    """The GPUs with a share that no ordinary eviction would free.

    One such share keeps its whole GPU from a workload that needs all of it, so it counts as that.
    """

    def __init__(self, teams: Teams, entitlements: Entitlements, events: Events) -> None:
        self._teams = teams
        self._entitlements = entitlements
        self._unevictable: dict[str, Cost] = {}
        """By namespace."""
        events.subscribe(BookingsChanged, self._on_bookings)

    @property
    def capacity(self) -> Counter[_Kind]:
        return self._entitlements.capacity

    def _on_bookings(self, change: BookingsChanged) -> None:
        before, after = change
        if before and after and _inputs(before) == _inputs(after):
            return
        for node, sign in ((before, -1), (after, 1)):
            if node and is_open(node):
                self._count(node, sign)

    def _count(self, node: NodeState, sign: int) -> None:
        holders = {gpu: s.namespace for gpu, s in node.unevictable if parts.is_charged(s)}
        for name, namespace in holders.items():
            if (gpu := positions(node.gpus).get(name)) is not None:
                change = _whole([costs.kind_of(node.gpus[gpu])]) * sign
                if (total := self._unevictable.pop(namespace, FREE) + change) != FREE:
                    self._unevictable[namespace] = total

    def unevictable(self, team: Team) -> Cost:
        """In its own namespaces."""
        return sum((self._unevictable.get(name, FREE) for name in team.namespaces), FREE)

    def kept_for_good(self, gpu_type: str) -> Counter[str | None]:
        """How much of a type they have beyond guarantees of that type: by level, and under None in all."""
        found = Counter[str | None]()
        for holder, cost in self._by_holder().items():
            beyond = cost.gpus.get(gpu_type, 0) - holder.guaranteed_gpus.get(gpu_type, 0)
            for name in (None, *(level.name for level in holder.path)) if beyond > 0 else ():
                found[name] += beyond
        return found

    def _by_holder(self) -> dict[Team, Cost]:
        taken: dict[Team, Cost] = {}
        for namespace, cost in self._unevictable.items():
            level = _holder(self._teams.of(namespace))
            taken[level] = taken.get(level, FREE) + cost
        return taken

    def refusal(self, team: Team, price: Price, joined: Sequence[GpuInfo]) -> NoFit | None:
        """For a workload that could not be evicted, and joins claims on these GPUs.

        It may use its own team's guarantee, rounded up, and the room that nobody is guaranteed.
        """
        if not (each := [*([costs.kind_of(info)] for info in joined), *self._needed_by(price)]):
            return None
        # It is judged on the largest GPUs that it could get, and on each type that is contested.
        possible = {name for kinds in each for name, _ in kinds} if self._entitlements.gpus else ()
        for worst in (None, *sorted(possible)):
            more = [max(kinds, key=lambda kind: (kind[0] == worst, kind[1])) for kinds in each]
            if no_fit := self.overdraft(team, more, price.least.memory):
                has_choice = len(possible) > 1 and team.guaranteed_gpus.keys() & possible
                return NoFit(no_fit.reason, (*no_fit.lines, _ANY_TYPE)) if has_choice else no_fit
        return None

    def _needed_by(self, price: Price) -> Iterator[Sequence[_Kind]]:
        """For each GPU that a workload may come to be on, what that could be."""
        for demand, count in price.counts.items():
            size = price.sizes[demand]
            kinds = {*map(costs.kind_of, size.models or ())} or {*self._entitlements.capacity}
            if self._entitlements.gpus and (reached := size.cost.types):
                kinds = {kind for kind in kinds if kind[0] in reached} or kinds
            for request in demand.requests:
                options = (o for o in request.options if o.needs.role is not Role.ADMIN)
                most = max((option.count or 1 for option in options), default=0)
                yield from [sorted(kinds) or [("", 0)]] * (count * most)

    def overdraft(self, team: Team, more: Sequence[_Kind] = (), charged: int = 0) -> NoFit | None:
        """Whether the team's unevictable pods borrow from a guarantee.

        `more` are further GPUs that they would be on, for which it would be `charged`.
        """
        holder, taken = _holder(team), self._by_holder()
        taken[holder] = taken.get(holder, FREE) + _whole(more)
        for pool in self._pools(holder):
            inside = {t: cost for t, cost in taken.items() if pool.under in (None, *t.path)}
            fits_by_type = self._fits_by_type(pool, holder, inside, more, charged)
            if not (fits_by_type and self._fits_by_memory(pool, holder, inside, more, charged)):
                return NoFit(Reason.BUDGET_LIMIT, _WOULD_BORROW)
        return None

    def _memory_of(self, gpus: Mapping[str, int]) -> int:
        sizes = self._entitlements.sizes
        return sum(n * sizes.get(name, 0) for name, n in gpus.items()) // PARTS_PER_GPU

    def _pools(self, holder: Team) -> Iterator[_Pool]:
        cluster, usable = self._entitlements, Counter[str]()
        capacity = sum(size * count for (_, size), count in cluster.capacity.items())
        for (name, _), count in cluster.capacity.items():
            usable[name] += count * PARTS_PER_GPU
        spare = capacity - self._memory_of(cluster.gpus & usable) - cluster.memory
        yield _Pool(None, cluster.memory, cluster.gpus, spare, cluster.spare)
        for parent in (team for team in holder.limited if team.children):
            memory, gpus = parent.guaranteed, parent.guaranteed_gpus
            room = None if parent.limit is None else parent.limit - memory - self._memory_of(gpus)
            by_type = {name: n for name in gpus if (n := room_under(parent, name)) is not None}
            yield _Pool(parent, memory, gpus, room, by_type)

    def _fits_by_type(
        self,
        pool: _Pool,
        holder: Team,
        taken: Mapping[Team, Cost],
        more: Sequence[_Kind],
        charged: int,
    ) -> bool:
        for name in {name for name, _ in more} or taken[holder].gpus:
            own = holder.guaranteed_gpus.get(name, 0)
            if name not in pool.spare_gpus or pool.gpus[name] == own:
                continue
            beyond = (
                c.gpus.get(name, 0) - t.guaranteed_gpus.get(name, 0) for t, c in taken.items()
            )
            if sum(max(0, parts) for parts in beyond) > pool.spare_gpus[name]:
                added = _whole(more).gpus.get(name, 0)
                paid = min(added, charged * PARTS_PER_GPU // self._entitlements.sizes[name])
                if not _Ask(taken[holder].gpus[name], added, PARTS_PER_GPU, paid).is_within(own):
                    return False
        return True

    def _beyond_types(self, team: Team, cost: Cost) -> int:
        """The memory of the GPUs that the team is not guaranteed by type, rounded up."""
        rounded = {name: n + -n % PARTS_PER_GPU for name, n in team.guaranteed_gpus.items()}
        return max(0, cost.memory - self._memory_of(Counter(cost.gpus) & Counter(rounded)))

    def _fits_by_memory(
        self,
        pool: _Pool,
        holder: Team,
        taken: Mapping[Team, Cost],
        more: Sequence[_Kind],
        charged: int,
    ) -> bool:
        # A limit on memory is shared with the GPUs that others under it are guaranteed by type.
        is_shared = pool.under is not None and pool.gpus != holder.guaranteed_gpus
        if pool.spare_memory is None or (pool.memory == holder.guaranteed and not is_shared):
            return True
        beyond = {team: self._beyond_types(team, cost) for team, cost in taken.items()}
        added = beyond[holder] - self._beyond_types(holder, taken[holder] - _whole(more))
        if holder.guaranteed_gpus and not (added if more else beyond[holder]):
            return True
        if sum(max(0, n - team.guaranteed) for team, n in beyond.items()) <= pool.spare_memory:
            return True
        largest = max((size for _, size in more or self._entitlements.capacity), default=0)
        paid = min(added, charged) if holder.guaranteed_gpus else charged
        return _Ask(beyond[holder], added, largest, paid).is_within(holder.guaranteed)
