"""Queueing hints: which waiting classes an event could help.

This is asked each time that a pod ends, so it only compares numbers. It may say yes in vain, and
never says no wrongly.
"""

import dataclasses
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.events import (
    BudgetsChanged,
    LabelsChanged,
    NodeChanged,
    PodMoved,
    QuotaFreed,
    UseDropped,
    UserChanged,
)
from controller.scheduler.placement import offers, pod_filters
from controller.scheduler.placement.demand import Demand, DeviceNeeds
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.node_state import GpuInfo, NodeState
from controller.scheduler.queue.active import ActiveQueue
from controller.scheduler.queue.classes import EquivalenceClass, RequeueOn
from controller.scheduler.queue.heads import Heads
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import SchedulingKey
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Role
from gpu_core.k8s.model import InputError
from gpu_core.runtime.steps import Steps, batches

_FEW = 16


class Footprint(NamedTuple):
    """The least GPU memory that a demand books, on any node."""

    on_one_gpu_mib: float = 0
    total_mib: float = 0


def _least_mib(needs: DeviceNeeds, models: Sequence[GpuInfo]) -> Steps[float]:
    if needs.reads_identity or needs.role is not Role.USE:
        return 0
    least = math.inf
    for model in models:
        try:
            least = min(least, offers.least_mib(needs, model))
        except InputError:
            return 0
        yield
    return least


def _footprint(demand: Demand, models: Sequence[GpuInfo]) -> Steps[Footprint]:
    least = {}
    for needs in demand.device_needs:
        least[needs] = yield from _least_mib(needs, models)
    choices = [request.options for request in demand.requests]
    return Footprint(
        max((min(least[option.needs] for option in options) for options in choices), default=0),
        sum(min(least[o.needs] * (o.count or 1) for o in options) for options in choices),
    )


def _is_other_hardware(before: NodeState, after: NodeState) -> bool:
    """Whether more has changed than what is booked."""
    is_restocked = before.others.stock is not after.others.stock
    return (
        is_restocked
        or before.gpus is not after.gpus
        or any(
            getattr(before, name) != getattr(after, name)
            for name in ("labels", "taints", "closed", "features")
        )
    )


@dataclass(frozen=True)
class Gain:
    """What a node has more of than it had."""

    node: str
    resources: dict[str, tuple[int, int]]
    """Each one's free amount, before and after."""
    frees_a_share: bool
    on_one_gpu_mib: int
    total_mib: int

    @classmethod
    def between(cls, before: NodeState, after: NodeState) -> "Gain | None":
        """For two states of the same hardware."""
        amounts = {name: (before.free.get(name, 0), free) for name, free in after.free.items()}
        resources = {name: (old, new) for name, (old, new) in amounts.items() if new > old}
        # Another driver's device counts as one, since whoever has room on the GPUs may have lacked it.
        frees_a_share = after.others.has_more_than(before.others) or any(
            old is not new and Counter(old.shares) - Counter(new.shares)
            for old, new in zip(before.occupancies, after.occupancies, strict=True)
        )
        if not resources and not frees_a_share:
            return None
        return dataclasses.replace(
            cls.of_all(after), resources=resources, frees_a_share=frees_a_share
        )

    @classmethod
    def of_all(cls, node: NodeState) -> "Gain":
        """As if all the GPU memory that it has free were new."""
        free = [occupancy.free_mib for occupancy in node.occupancies]
        return cls(node.name, {}, True, max(free, default=0), sum(free))

    def has_room_for(self, demand: Demand, least: Footprint) -> bool:
        if pinned := demand.node.pinned_to:
            return pinned == self.node  # it may only need one of its claim's clients to leave
        return least.on_one_gpu_mib <= self.on_one_gpu_mib and least.total_mib <= self.total_mib


class _BySize:
    """Classes by their numbers, so that a gain is put only to the few that it comes near to helping."""

    def __init__(self) -> None:
        self._entries: dict[EquivalenceClass, tuple[Demand, Footprint]] = {}
        self._least_mib: dict[EquivalenceClass, float] = {}
        self._by_resource: dict[str, dict[EquivalenceClass, int]] = {}
        self._by_node: dict[str, dict[EquivalenceClass, int]] = {}

    def _groups(
        self, demand: Demand
    ) -> list[tuple[dict[str, dict[EquivalenceClass, int]], str, int]]:
        if pinned := demand.node.pinned_to:
            return [(self._by_node, pinned, 0)]
        return [(self._by_resource, name, amount) for name, amount in demand.node.resources]

    def put(self, owner: EquivalenceClass, least: Footprint) -> None:
        if (demand := owner.asks.demand) is None or owner.is_gang:
            return
        self._entries[owner] = (demand, least)
        self._least_mib[owner] = least.on_one_gpu_mib
        for groups, name, amount in self._groups(demand):
            groups.setdefault(name, {})[owner] = amount

    def remove(self, owner: EquivalenceClass) -> None:
        if (entry := self._entries.pop(owner, None)) is None:
            return
        del self._least_mib[owner]
        for groups, name, _ in self._groups(entry[0]):
            del groups[name][owner]
            if not groups[name]:
                del groups[name]

    def fits(self, owner: EquivalenceClass, gain: Gain) -> bool:
        return owner not in self._entries or gain.has_room_for(*self._entries[owner])

    def helped_by(self, gain: Gain) -> list[EquivalenceClass]:
        near = list(self._by_node.get(gain.node, ()))
        if gain.frees_a_share:
            near += [owner for owner, mib in self._least_mib.items() if mib <= gain.on_one_gpu_mib]
        else:
            for name, (old, new) in gain.resources.items():
                amounts = self._by_resource.get(name, {})
                near += [owner for owner, amount in amounts.items() if old < amount <= new]
        return [owner for owner in near if gain.has_room_for(*self._entries[owner])]


_CHANGES = (NodeChanged, PodMoved, LabelsChanged, QuotaFreed, BudgetsChanged, UseDropped)


class QueueingHints:
    """Follows the events, and requeues those classes that each could help, on the nodes concerned."""

    def __init__(
        self,
        state: ClusterState,
        classes: Mapping[SchedulingKey | str, EquivalenceClass],
        active: ActiveQueue,
        to_explain: ActiveQueue,
        heads: Heads,
    ) -> None:
        self._state = state
        self._classes = classes
        self._active = active
        self._to_explain = to_explain
        self._heads = heads
        self._events: OrderedDict[object, object] = OrderedDict()
        self._by_size = _BySize()
        self._hopeful: dict[EquivalenceClass, str] = {}
        """The classes that are active only because one node has gained room, each with that node."""
        self._freed_for_others: set[str] = set()
        self._gangs: dict[EquivalenceClass, None] = {}
        self._by_neighbours: set[EquivalenceClass] = set()
        self._by_budget: dict[str, dict[EquivalenceClass, None]] = {}
        for kind in _CHANGES:
            state.events.subscribe(kind, self._note)
        state.events.subscribe(UserChanged, self._note_user)

    def _note_user(self, change: UserChanged) -> None:
        if self._heads.depend_on(change):
            self._note(change)

    def _note(self, event: object) -> None:
        """A class that comes later is tried on all nodes, and needs no news of the past."""
        if self._classes:
            # Most kinds say no more for coming twice.
            is_unique = isinstance(event, NodeChanged | PodMoved)
            self._events[id(event) if is_unique else (type(event), event)] = event

    def has_events(self) -> bool:
        return bool(self._events)

    def is_at_rest(self, eq_class: EquivalenceClass) -> bool:
        """Whether it may come to wait on without another attempt."""
        return eq_class.is_inadmissible or eq_class in self._hopeful

    def follow(self, eq_class: EquivalenceClass) -> None:
        if eq_class.is_gang:
            self._gangs[eq_class] = None
        self._by_size.put(eq_class, Footprint())

    def forget(self, eq_class: EquivalenceClass) -> None:
        self._hopeful.pop(eq_class, None)
        self._by_size.remove(eq_class)
        self._gangs.pop(eq_class, None)
        self._by_neighbours.discard(eq_class)
        self._forget_limits(eq_class)

    def _forget_limits(self, eq_class: EquivalenceClass) -> None:
        for team in self._state.teams.of(eq_class.namespace).limited:
            self._by_budget.get(team.name, {}).pop(eq_class, None)

    def measure(self, eq_class: EquivalenceClass) -> Steps[None]:
        """Works out the least that the class needs, so that smaller gains leave it alone."""
        demand = eq_class.asks.demand
        if demand and not eq_class.is_gang and eq_class.failure.calls_for_room:
            least = yield from _footprint(demand, self._state.snapshot.models())
            self._by_size.put(eq_class, least)

    def begin_attempt(self, eq_class: EquivalenceClass) -> None:
        self._hopeful.pop(eq_class, None)
        self._by_neighbours.add(eq_class)

    def end_attempt(self, eq_class: EquivalenceClass) -> None:
        # A peer's coming or going changes what a pod with affinity is told, even with no room.
        if eq_class.is_vetoed or eq_class.asks.rules.attracted_by:
            self._by_neighbours.add(eq_class)
        else:
            self._by_neighbours.discard(eq_class)
        if eq_class.owner and eq_class.is_inadmissible:
            self._explain_reserved_room()
        if eq_class.failure.by_budget:
            for team in self._state.teams.of(eq_class.namespace).limited:
                self._by_budget.setdefault(team.name, {})[eq_class] = None

    def requeue(self, eq_class: EquivalenceClass, nodes: set[str] | None) -> None:
        self._hopeful.pop(eq_class, None)
        was_inadmissible = eq_class.is_inadmissible
        eq_class.requeue(nodes)
        if was_inadmissible:
            self._active.add(eq_class)

    def handle_events(self) -> Steps[None]:
        while self._events:
            match self._events.popitem(last=False)[1]:
                case NodeChanged() as change:
                    yield from self._on_node(change)
                case PodMoved(pod):
                    yield from self._on_neighbours(pod)
                case LabelsChanged():
                    yield from self._on_neighbours(None)
                case QuotaFreed(namespace):
                    yield from self._on_quotas(namespace)
                case BudgetsChanged():
                    yield from self._heads.on_budgets()
                    yield from self._on_budgets()
                case UserChanged(_, user):
                    yield from self._heads.on_user(user)
                case UseDropped(team):
                    yield from self._on_use_dropped(team)

    def _on_node(self, change: NodeChanged) -> Steps[None]:
        name, before, after = change
        if before is None or after is None or _is_other_hardware(before, after):
            for batch in batches(self._classes.values()):
                for eq_class in _waiting_for(batch, *set(RequeueOn) - {RequeueOn.NEVER}):
                    eq_class.forget_hardware()
                    self._by_size.put(eq_class, Footprint())
                    self.requeue(eq_class, {name})
                yield
        elif self._classes and (gain := Gain.between(before, after)):
            # A reservation hides its owner's gain, and a gang's members may each need something else.
            reserved = self._state.snapshot.reserved.get(name, ())
            owners = list(filter(None, map(self._classes.get, reserved)))
            gangs = (gang for gang in self._gangs if not gang.is_too_large)
            # It also hides that of a planned start which it has come on top of.
            planned = (p.owner for p in self._state.timetable.on_node(name)) if reserved else ()
            beneath = filter(None, map(self._classes.get, planned))
            helped = [*self._by_size.helped_by(gain), *owners, *beneath, *gangs]
            self._freed_for_others.update([name] if reserved else ())
            if not owners:
                self._explain_reserved_room()
            for batch in batches(helped):
                for eq_class in _waiting_for(batch, RequeueOn.ROOM):
                    self._requeue_in_hope(eq_class, name)
                yield
        elif self._hopeful and before.occupancies != after.occupancies:
            self._disappoint(name)

    def _requeue_in_hope(self, eq_class: EquivalenceClass, node: str) -> None:
        had_no_hope = eq_class.is_inadmissible and eq_class.has_no_node_to_retry
        is_hopeful = had_no_hope or self._hopeful.get(eq_class) == node
        self.requeue(eq_class, {node})
        if is_hopeful and not eq_class.owner:
            self._hopeful[eq_class] = node

    def _disappoint(self, name: str) -> None:
        """Once the first in line has taken a node's room, the rest need not be tried.

        What they lack may have changed in detail. That is worth a write to each only if they are few.
        """
        snapshot = self._state.snapshot
        # Those that only a reservation keeps out have to be told so.
        if (node := snapshot.booked(name)) is None:
            return
        room = Gain.of_all(node)
        hopeful = (found for found, hoped in self._hopeful.items() if hoped == name)
        too_late = [found for found in hopeful if not self._by_size.fits(found, room)]
        for eq_class in too_late:
            del self._hopeful[eq_class]
            eq_class.unqueue()
            self._active.discard(eq_class)
            if len(too_late) <= _FEW:
                self._to_explain.add(eq_class)

    def _explain_reserved_room(self) -> None:
        """Room that comes free under a reservation helps nobody, but changes why the others wait.

        That is left until its owner has been tried, which mostly takes the room at once.
        """
        snapshot, names = self._state.snapshot, self._freed_for_others
        self._freed_for_others = set()
        for booked in filter(None, map(snapshot.booked, names & snapshot.reserved.keys())):
            for eq_class in self._by_size.helped_by(Gain.of_all(booked)):
                reported = eq_class.reported
                if eq_class.is_inadmissible and reported and reported.reason is not Reason.HELD:
                    self._to_explain.add(eq_class)

    def _on_neighbours(self, moved: PlacedPod | None) -> Steps[None]:
        """For a pod that has come or gone, or else for labels that have changed."""
        around = self._state.snapshot.neighbours
        for batch in batches(self._by_neighbours, 32):
            for eq_class in _waiting_for(batch, RequeueOn.ROOM):
                matters = moved is None or eq_class.is_gang or _matters_to(eq_class, moved, around)
                if matters and not eq_class.is_too_large:
                    self.requeue(eq_class, None)
            yield

    def _on_quotas(self, namespace: str) -> Steps[None]:
        # One pass over the classes serves all the namespaces whose events are still to come.
        later = [key for key, event in self._events.items() if isinstance(event, QuotaFreed)]
        freed = {QuotaFreed(namespace), *map(self._events.pop, later)}
        for batch in batches(self._classes.values()):
            affected = [found for found in batch if QuotaFreed(found.namespace) in freed]
            for eq_class in _waiting_for(affected, RequeueOn.QUOTA):
                self.requeue(eq_class, set())
            for eq_class in _waiting_for(affected, RequeueOn.ROOM, RequeueOn.BUDGET):
                if eq_class.failure.by_quota:
                    self.requeue(eq_class, None)
            yield

    def _on_budgets(self) -> Steps[None]:
        self._by_budget = {}
        for batch in batches(self._classes.values()):
            for eq_class in _waiting_for(batch, RequeueOn.ROOM, RequeueOn.BUDGET):
                eq_class.forget_preemption()
                self._hopeful.pop(eq_class, None)
                eq_class.requeue(set())
                self._active.add(eq_class)
            yield

    def _on_use_dropped(self, name: str) -> Steps[None]:
        quota, teams = self._state.quota, self._state.teams
        yield from self._active.promote(name)
        for batch in batches(self._by_budget.get(name, {})):
            for eq_class in _waiting_for(batch, RequeueOn.ROOM, RequeueOn.BUDGET):
                account = quota.to_order(teams.of(eq_class.namespace))
                if eq_class.price is None or account.affords(eq_class.price.least):
                    self._forget_limits(eq_class)
                    self.requeue(eq_class, None)
            yield


def _matters_to(eq_class: EquivalenceClass, moved: PlacedPod, around: Neighbours) -> bool:
    asks = eq_class.asks
    labels = eq_class.head.labels if asks.labels is not None or eq_class.attempt else None
    return pod_filters.may_change_vetoes(moved, asks.rules, asks.namespace, labels, around)


def _waiting_for(classes: Iterable[EquivalenceClass], *causes: RequeueOn) -> list[EquivalenceClass]:
    """The classes that are inadmissible for one of these causes, and those that are active."""
    live = (eq_class for eq_class in classes if eq_class.members)
    return [c for c in live if not c.is_inadmissible or c.failure.requeue_on in causes]
