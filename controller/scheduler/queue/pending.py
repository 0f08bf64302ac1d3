"""The pods that wait for the controller, and which of them a change makes worth another try."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from controller.scheduler.placement import pod_filters
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.queue import hints
from controller.scheduler.queue.classes import EquivalenceClass, Planning, RequeueOn, Unschedulable
from controller.scheduler.queue.hints import Footprint, Gain, NeedsIndex
from controller.scheduler.queue.order import ActiveQueue, is_slow
from controller.scheduler.snapshot import NodeChange
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import SchedulingKey, Workload
from gpu_core.api.reasons import NodeNews, NoFit, Reason
from gpu_core.runtime.steps import Job, Steps, batches

# All of a small gang are told of each change, such as how many of them there are.
_SMALL_GANG = 32


def _is_news(old: NoFit | None, new: NoFit) -> bool:
    """Kinds of shortage alternate as pods come and go, which is not worth a write to each pod."""
    if old is None:
        return True
    if old.waiting_can_help != new.waiting_can_help:
        return True
    return old.reason != new.reason and not new.waiting_can_help


def _standing(workload: Workload) -> tuple[object, ...]:
    return workload.rank, workload.scheduling_key, workload.labels, workload.membership


class PendingQueue:
    """Each pod here is in a line, or set aside because no amount of room would help it.

    A line is either due for a try, or parked until something changes that could help it.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._lines: dict[SchedulingKey | str, EquivalenceClass] = {}
        self._line_of: dict[str, EquivalenceClass] = {}
        self._no_fits: dict[str, NoFit] = {}
        self.node_news: dict[str, NodeNews] = {}
        self._set_aside: dict[str, Reason | None] = {}
        self._minding_neighbours: set[EquivalenceClass] = set()
        self._minding_budget: dict[str, dict[EquivalenceClass, None]] = {}
        """By team."""
        self._gangs: dict[EquivalenceClass, None] = {}
        self._needs = NeedsIndex[EquivalenceClass]()
        self.to_try = ActiveQueue(state.teams, lambda eq_class: is_slow(eq_class.trying))
        self.to_explain = ActiveQueue(
            state.teams, lambda eq_class: is_slow(eq_class.explaining) or not eq_class.untold
        )
        self.waking: Job[None] | None = None
        self.version = 0
        """It grows with each change to who waits, or why."""

    def add(self, workload: Workload) -> None:
        """A workload that is here already, and asks the same as it did, keeps its place."""
        key, eq_class = workload.key, self._line_of.get(workload.key)
        if eq_class and _standing(eq_class.members[key]) == _standing(workload):
            eq_class.members[key] = workload
            return
        self.remove(key)
        reservations, gang = self._state.reservations, workload.unstarted_gang
        if gang:
            reservations.release(key)  # from when the gang ran without it
        elif workload.pod:
            reservations.take_landing(workload.pod)
        self._put_in_line(
            workload.scheduling_key, workload, gang or (key if reservations.get(key) else "")
        )

    def _put_in_line(
        self, scheduling_key: SchedulingKey, workload: Workload, owner: str = ""
    ) -> EquivalenceClass:
        if (eq_class := self._lines.get(owner or scheduling_key)) is None:
            eq_class = self._lines[owner or scheduling_key] = EquivalenceClass(
                scheduling_key, owner, is_gang=bool(workload.unstarted_gang)
            )
            self.set_footprint(eq_class, Footprint())
        eq_class.add(workload)
        self._line_of[workload.key] = eq_class
        if eq_class.is_gang:
            self._regroup(eq_class)
        elif eq_class.is_parked and eq_class.head is workload:
            # Its priority may give it rights that the others lack.
            eq_class.planning = Planning()
            self.wake(eq_class, set())
        (self.to_explain if eq_class.is_parked else self.to_try).add(eq_class)
        return eq_class

    def _regroup(self, eq_class: EquivalenceClass) -> None:
        """Nothing that was worked out for a gang holds once a member has come or gone."""
        self._gangs[eq_class] = None
        eq_class.trying, eq_class.explaining, eq_class.price, eq_class.planning = (
            None,
            None,
            None,
            Planning(),
        )
        self.wake(eq_class, None)

    def remove(self, key: str) -> None:
        if any((self._set_aside.pop(key, None), self._no_fits.pop(key, None))):
            self.version += 1
        if (eq_class := self._line_of.pop(key, None)) is None:
            return
        eq_class.remove(key)
        if eq_class.members and eq_class.is_gang:
            self._regroup(eq_class)
        elif not eq_class.members:
            del self._lines[eq_class.owner or eq_class.scheduling_key]
            self._needs.remove(eq_class)
            self._gangs.pop(eq_class, None)
            self._minding_neighbours.discard(eq_class)
            self._minding_budget.get(
                self._state.teams.of(eq_class.scheduling_key.namespace).name, {}
            ).pop(eq_class, None)
            self.to_try.discard(eq_class)
            self.to_explain.discard(eq_class)

    def lines(self) -> list[EquivalenceClass]:
        return list(self._lines.values())

    def has_reasons(self) -> bool:
        """Whether any pod is known to wait."""
        return bool(self._no_fits) or any(self._set_aside.values())

    def is_empty(self) -> bool:
        return not self._lines

    def line_for(self, owner: str) -> EquivalenceClass | None:
        """The line of a pod or a gang."""
        return self._lines.get(owner) or self._line_of.get(owner)

    def is_foreign(self, key: str) -> bool:
        return self._set_aside.get(key, True) is None

    def set_aside(self, key: str, reason: Reason | None) -> None:
        """None is for a pod whose claims are another driver's, as far as we can tell now."""
        self.remove(key)
        self._set_aside[key] = reason
        self.version += 1

    def aside(self) -> dict[str, Reason]:
        return {key: reason for key, reason in self._set_aside.items() if reason}

    def keys(self) -> list[str]:
        return [*self._line_of, *self._set_aside]

    def foreign_keys(self) -> list[str]:
        return [key for key, reason in self._set_aside.items() if reason is None]

    def no_fit(self, key: str) -> NoFit | None:
        """What a pod in a line is to be told, once that has been worked out."""
        no_fit, news = self._no_fits.get(key), self.node_news.get(key)
        return news.added_to(no_fit) if news and no_fit else no_fit

    def set_node_news(self, news: dict[str, NodeNews]) -> list[str]:
        """Returns the pods that have something else to be told now."""
        before, self.node_news = self.node_news, news
        changed = [key for key in before | news if before.get(key) != news.get(key)]
        self.version += bool(changed)
        return changed

    def reasons(self) -> Counter[Reason]:
        in_lines = Counter(
            no_fit.reason for no_fit in filter(None, map(self.no_fit, self._no_fits))
        )
        return in_lines + Counter(filter(None, self._set_aside.values()))

    def set_footprint(self, eq_class: EquivalenceClass, least: Footprint) -> None:
        if eq_class.scheduling_key.demand and not eq_class.is_gang:
            self._needs.put(eq_class, eq_class.scheduling_key.demand, least)

    def begin_try(self, eq_class: EquivalenceClass) -> None:
        """Changes from now on count towards the next try."""
        eq_class.trying_on, eq_class.retry_on, eq_class.woken_meanwhile = (
            eq_class.retry_on,
            set(),
            False,
        )
        self._minding_neighbours.add(eq_class)

    def _end_try(self, eq_class: EquivalenceClass) -> None:
        eq_class.trying = None
        self.to_try.add(eq_class)
        # A peer's coming or going changes what a pod with affinity is told, even with no room.
        if not eq_class.vetoed and not eq_class.scheduling_key.rules.attracted_by:
            self._minding_neighbours.discard(eq_class)

    def let_go(self, eq_class: EquivalenceClass, keys: Iterable[str]) -> None:
        """The next in line is tried on the same nodes, since they may have room for it too."""
        self._end_try(eq_class)
        eq_class.also_retry_on(eq_class.trying_on)
        eq_class.planning = Planning()
        for key in keys:
            self.remove(key)

    def set_head_apart(self, eq_class: EquivalenceClass) -> EquivalenceClass:
        """For a head that has just got a hold. It is tried again, as the room may be free already."""
        if eq_class.owner:
            self._end_try(eq_class)
            eq_class.retry_on = None
            return eq_class
        head = eq_class.head
        self.let_go(eq_class, [head.key])
        return self._put_in_line(head.scheduling_key, head, head.key)

    def park(self, eq_class: EquivalenceClass, miss: Unschedulable) -> None:
        woken = eq_class.woken_meanwhile
        self.version += 1
        if miss.by_labels and eq_class.owner:
            eq_class.scheduling_key = dataclasses.replace(
                eq_class.scheduling_key, labels=frozenset(eq_class.head.labels.items())
            )
        elif miss.by_labels and eq_class.scheduling_key.labels is None:
            head = eq_class.head
            self.let_go(eq_class, [head.key])
            labels = frozenset(head.labels.items())
            eq_class = self._put_in_line(
                dataclasses.replace(eq_class.scheduling_key, labels=labels), head
            )
            if len(eq_class.members) > 1:
                return
            eq_class.retry_on = None if woken else set()
        judged_all = eq_class.trying_on is None and miss.no_fit is None
        eq_class.vetoed = miss.vetoed or (eq_class.vetoed and not judged_all)
        self._minding_neighbours.add(eq_class)
        self._end_try(eq_class)
        if miss.no_fit or eq_class.owner:
            eq_class.retry_on = None
        if miss.by_budget:
            team = self._state.teams.of(eq_class.scheduling_key.namespace)
            self._minding_budget.setdefault(team.name, {})[eq_class] = None
        self.to_explain.add(eq_class)
        if miss != eq_class.miss:
            eq_class.miss, eq_class.explaining = miss, None
        if not woken or miss.until is RequeueOn.NEVER:
            eq_class.is_parked = True
            self.to_try.discard(eq_class)

    def tell(self, eq_class: EquivalenceClass, no_fit: NoFit) -> list[str]:
        """Notes why the line waits. Returns the pods that should now be told so."""
        is_small_gang = eq_class.is_gang and len(eq_class.members) <= _SMALL_GANG
        tells_all = _is_news(eq_class.told, no_fit) or (is_small_gang and no_fit != eq_class.told)
        keys = list(eq_class.members if tells_all else {eq_class.head.key, *eq_class.untold})
        self.version += 1
        eq_class.told, eq_class.untold = no_fit, set()
        self._no_fits |= dict.fromkeys(keys, no_fit)
        return keys

    def wake(self, eq_class: EquivalenceClass, nodes: set[str] | None) -> None:
        eq_class.also_retry_on(nodes)
        eq_class.woken_meanwhile = True
        if eq_class.is_parked:
            eq_class.is_parked = False
            self.to_try.add(eq_class)

    def wake_vetoed(self) -> None:
        """For a change to the labels that pods' rules refer to."""
        for eq_class in self._waiting_for(self._minding_neighbours, RequeueOn.ROOM):
            self.wake(eq_class, None)

    def has_changes(self) -> bool:
        state = self._state
        return bool(
            state.snapshot.changes or state.quotas.eased or state.teams.eased or state.teams.redrawn
        )

    def wake_for_changes(self) -> Steps[None]:
        """Makes those lines due whose inputs have changed."""
        snapshot, quotas, teams = self._state.snapshot, self._state.quotas, self._state.teams
        while snapshot.changes:
            change = snapshot.changes.popleft()
            if isinstance(change, PlacedPod):
                yield from self._on_move(change, snapshot.neighbours)
            else:
                yield from self._on_node(change)
        if eased := set(quotas.eased):
            quotas.eased.clear()
            for batch in batches(self._lines.values()):
                affected = [
                    eq_class for eq_class in batch if eq_class.scheduling_key.namespace in eased
                ]
                for eq_class in self._waiting_for(affected, RequeueOn.QUOTA):
                    self.wake(eq_class, set())
                for eq_class in self._waiting_for(affected, RequeueOn.ROOM, RequeueOn.BUDGET):
                    if eq_class.miss.by_quota:
                        self.wake(eq_class, None)
                yield
        if teams.redrawn:
            teams.redrawn, self._minding_budget = False, {}
            for batch in batches(self._lines.values()):
                for eq_class in self._waiting_for(batch, RequeueOn.ROOM, RequeueOn.BUDGET):
                    eq_class.planning = Planning()
                    self.wake(eq_class, set())
                    self.to_try.add(eq_class)
                yield
        while teams.eased:
            yield from self._on_budget(teams.eased.pop())

    def _on_budget(self, name: str) -> Steps[None]:
        teams = self._state.teams
        team, minding = teams.named(name), self._minding_budget.get(name, {})
        if team.covers(teams.used(team).memory):
            self.to_try.promote(name)
        for batch in batches(minding):
            for eq_class in self._waiting_for(batch, RequeueOn.ROOM, RequeueOn.BUDGET):
                if eq_class.price is None or team.affords(teams.used(team), eq_class.price.least):
                    minding.pop(eq_class, None)
                    self.wake(eq_class, None)
            yield

    def _waiting_for(
        self, lines: Iterable[EquivalenceClass], *causes: RequeueOn
    ) -> list[EquivalenceClass]:
        """The lines that are parked until one of these causes, and those that are not parked."""
        live = (eq_class for eq_class in lines if eq_class.members)
        return [
            eq_class for eq_class in live if not eq_class.is_parked or eq_class.miss.until in causes
        ]

    def _on_move(self, moved: PlacedPod, around: Neighbours) -> Steps[None]:
        for batch in batches(self._minding_neighbours, 32):
            for eq_class in self._waiting_for(batch, RequeueOn.ROOM):
                scheduling_key = eq_class.scheduling_key
                labels = (
                    eq_class.head.labels
                    if scheduling_key.labels is not None or eq_class.trying
                    else None
                )
                rules, namespace = scheduling_key.rules, scheduling_key.namespace
                if eq_class.is_gang or pod_filters.may_change_vetoes(
                    moved, rules, namespace, labels, around
                ):
                    self.wake(eq_class, None)
            yield

    def _on_node(self, change: NodeChange) -> Steps[None]:
        name, before, after = change
        if before is None or after is None or hints.is_other_hardware(before, after):
            for batch in batches(self._lines.values()):
                causes = (RequeueOn.ROOM, RequeueOn.QUOTA, RequeueOn.BUDGET, RequeueOn.HARDWARE)
                for eq_class in self._waiting_for(batch, *causes):
                    # What was worked out for the old hardware no longer holds.
                    eq_class.explaining, eq_class.price = None, None
                    self.set_footprint(eq_class, Footprint())
                    self.wake(eq_class, {name})
                yield
        elif self._lines and (gain := Gain.between(before, after)):
            self._explain_held_room(before)
            # A holder's own room hides its gain, and a gang's members may each need something else.
            holders = filter(
                None, map(self._lines.get, self._state.snapshot.reserved.get(name, ()))
            )
            for batch in batches([*self._needs.helped_by(gain), *holders, *self._gangs]):
                for eq_class in self._waiting_for(batch, RequeueOn.ROOM):
                    self.wake(eq_class, {name})
                yield

    def _explain_held_room(self, before: NodeState) -> None:
        """Room that comes free under a hold wakes nobody, but changes why the others wait."""
        snapshot = self._state.snapshot
        booked = snapshot.booked(before.name) if before.name in snapshot.reserved else None
        if booked and (gain := Gain.between(before, booked)):
            for eq_class in self._needs.helped_by(gain):
                if eq_class.is_parked and eq_class.told and eq_class.told.reason is not Reason.HELD:
                    self.to_explain.add(eq_class)
