"""The pods that wait for the controller, and which of them a change makes worth another try."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from controller.scheduler.placement import pod_filters
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.queue import hints
from controller.scheduler.queue.classes import Line, Miss, Planning, Until
from controller.scheduler.queue.hints import Footprint, Gain, NeedsIndex
from controller.scheduler.queue.order import Turns, is_slow
from controller.scheduler.snapshot import NodeChange
from controller.scheduler.state import View
from controller.scheduler.workload import Ask, Workload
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
    return workload.rank, workload.ask, workload.labels, workload.membership


class PendingQueue:
    """Each pod here is in a line, or set aside because no amount of room would help it.

    A line is either due for a try, or parked until something changes that could help it.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._lines: dict[Ask | str, Line] = {}
        self._line_of: dict[str, Line] = {}
        self._no_fits: dict[str, NoFit] = {}
        self.node_news: dict[str, NodeNews] = {}
        self._set_aside: dict[str, Reason | None] = {}
        self._minding_neighbours: set[Line] = set()
        self._minding_budget: dict[str, dict[Line, None]] = {}
        """By team."""
        self._gangs: dict[Line, None] = {}
        self._needs = NeedsIndex[Line]()
        self.to_try = Turns(view.teams, lambda line: is_slow(line.trying))
        self.to_explain = Turns(
            view.teams, lambda line: is_slow(line.explaining) or not line.untold
        )
        self.waking: Job[None] | None = None
        self.version = 0
        """It grows with each change to who waits, or why."""

    def add(self, workload: Workload) -> None:
        """A workload that is here already, and asks the same as it did, keeps its place."""
        key, line = workload.key, self._line_of.get(workload.key)
        if line and _standing(line.members[key]) == _standing(workload):
            line.members[key] = workload
            return
        self.remove(key)
        holds, gang = self._view.holds, workload.unstarted_gang
        if gang:
            holds.release(key)  # from when the gang ran without it
        elif workload.pod:
            holds.take_landing(workload.pod)
        self._put_in_line(workload.ask, workload, gang or (key if holds.get(key) else ""))

    def _put_in_line(self, ask: Ask, workload: Workload, owner: str = "") -> Line:
        if (line := self._lines.get(owner or ask)) is None:
            line = self._lines[owner or ask] = Line(
                ask, owner, is_gang=bool(workload.unstarted_gang)
            )
            self.set_footprint(line, Footprint())
        line.add(workload)
        self._line_of[workload.key] = line
        if line.is_gang:
            self._regroup(line)
        elif line.is_parked and line.head is workload:
            # Its priority may give it rights that the others lack.
            line.planning = Planning()
            self.wake(line, set())
        (self.to_explain if line.is_parked else self.to_try).add(line)
        return line

    def _regroup(self, line: Line) -> None:
        """Nothing that was worked out for a gang holds once a member has come or gone."""
        self._gangs[line] = None
        line.trying, line.explaining, line.price, line.planning = None, None, None, Planning()
        self.wake(line, None)

    def remove(self, key: str) -> None:
        if any((self._set_aside.pop(key, None), self._no_fits.pop(key, None))):
            self.version += 1
        if (line := self._line_of.pop(key, None)) is None:
            return
        line.remove(key)
        if line.members and line.is_gang:
            self._regroup(line)
        elif not line.members:
            del self._lines[line.owner or line.ask]
            self._needs.remove(line)
            self._gangs.pop(line, None)
            self._minding_neighbours.discard(line)
            self._minding_budget.get(self._view.teams.of(line.ask.namespace).name, {}).pop(
                line, None
            )
            self.to_try.discard(line)
            self.to_explain.discard(line)

    def lines(self) -> list[Line]:
        return list(self._lines.values())

    def has_reasons(self) -> bool:
        """Whether any pod is known to wait."""
        return bool(self._no_fits) or any(self._set_aside.values())

    def is_empty(self) -> bool:
        return not self._lines

    def line_for(self, owner: str) -> Line | None:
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

    def set_footprint(self, line: Line, least: Footprint) -> None:
        if line.ask.demand and not line.is_gang:
            self._needs.put(line, line.ask.demand, least)

    def begin_try(self, line: Line) -> None:
        """Changes from now on count towards the next try."""
        line.trying_on, line.retry_on, line.woken_meanwhile = line.retry_on, set(), False
        self._minding_neighbours.add(line)

    def _end_try(self, line: Line) -> None:
        line.trying = None
        self.to_try.add(line)
        # A peer's coming or going changes what a pod with affinity is told, even with no room.
        if not line.vetoed and not line.ask.rules.attracted_by:
            self._minding_neighbours.discard(line)

    def let_go(self, line: Line, keys: Iterable[str]) -> None:
        """The next in line is tried on the same nodes, since they may have room for it too."""
        self._end_try(line)
        line.also_retry_on(line.trying_on)
        line.planning = Planning()
        for key in keys:
            self.remove(key)

    def set_head_apart(self, line: Line) -> Line:
        """For a head that has just got a hold. It is tried again, as the room may be free already."""
        if line.owner:
            self._end_try(line)
            line.retry_on = None
            return line
        head = line.head
        self.let_go(line, [head.key])
        return self._put_in_line(head.ask, head, head.key)

    def park(self, line: Line, miss: Miss) -> None:
        woken = line.woken_meanwhile
        self.version += 1
        if miss.by_labels and line.owner:
            line.ask = dataclasses.replace(line.ask, labels=frozenset(line.head.labels.items()))
        elif miss.by_labels and line.ask.labels is None:
            head = line.head
            self.let_go(line, [head.key])
            labels = frozenset(head.labels.items())
            line = self._put_in_line(dataclasses.replace(line.ask, labels=labels), head)
            if len(line.members) > 1:
                return
            line.retry_on = None if woken else set()
        judged_all = line.trying_on is None and miss.no_fit is None
        line.vetoed = miss.vetoed or (line.vetoed and not judged_all)
        self._minding_neighbours.add(line)
        self._end_try(line)
        if miss.no_fit or line.owner:
            line.retry_on = None
        if miss.by_budget:
            team = self._view.teams.of(line.ask.namespace)
            self._minding_budget.setdefault(team.name, {})[line] = None
        self.to_explain.add(line)
        if miss != line.miss:
            line.miss, line.explaining = miss, None
        if not woken or miss.until is Until.NEVER:
            line.is_parked = True
            self.to_try.discard(line)

    def tell(self, line: Line, no_fit: NoFit) -> list[str]:
        """Notes why the line waits. Returns the pods that should now be told so."""
        is_small_gang = line.is_gang and len(line.members) <= _SMALL_GANG
        tells_all = _is_news(line.told, no_fit) or (is_small_gang and no_fit != line.told)
        keys = list(line.members if tells_all else {line.head.key, *line.untold})
        self.version += 1
        line.told, line.untold = no_fit, set()
        self._no_fits |= dict.fromkeys(keys, no_fit)
        return keys

    def wake(self, line: Line, nodes: set[str] | None) -> None:
        line.also_retry_on(nodes)
        line.woken_meanwhile = True
        if line.is_parked:
            line.is_parked = False
            self.to_try.add(line)

    def wake_vetoed(self) -> None:
        """For a change to the labels that pods' rules refer to."""
        for line in self._waiting_for(self._minding_neighbours, Until.ROOM):
            self.wake(line, None)

    def has_changes(self) -> bool:
        view = self._view
        return bool(
            view.snapshot.changes or view.quotas.eased or view.teams.eased or view.teams.redrawn
        )

    def wake_for_changes(self) -> Steps[None]:
        """Makes those lines due whose inputs have changed."""
        snapshot, quotas, teams = self._view.snapshot, self._view.quotas, self._view.teams
        while snapshot.changes:
            change = snapshot.changes.popleft()
            if isinstance(change, PlacedPod):
                yield from self._on_move(change, snapshot.neighbours)
            else:
                yield from self._on_node(change)
        if eased := set(quotas.eased):
            quotas.eased.clear()
            for batch in batches(self._lines.values()):
                affected = [line for line in batch if line.ask.namespace in eased]
                for line in self._waiting_for(affected, Until.QUOTA):
                    self.wake(line, set())
                for line in self._waiting_for(affected, Until.ROOM, Until.BUDGET):
                    if line.miss.by_quota:
                        self.wake(line, None)
                yield
        if teams.redrawn:
            teams.redrawn, self._minding_budget = False, {}
            for batch in batches(self._lines.values()):
                for line in self._waiting_for(batch, Until.ROOM, Until.BUDGET):
                    line.planning = Planning()
                    self.wake(line, set())
                    self.to_try.add(line)
                yield
        while teams.eased:
            yield from self._on_budget(teams.eased.pop())

    def _on_budget(self, name: str) -> Steps[None]:
        teams = self._view.teams
        team, minding = teams.named(name), self._minding_budget.get(name, {})
        if team.covers(teams.used(team).memory):
            self.to_try.promote(name)
        for batch in batches(minding):
            for line in self._waiting_for(batch, Until.ROOM, Until.BUDGET):
                if line.price is None or team.affords(teams.used(team), line.price.least):
                    minding.pop(line, None)
                    self.wake(line, None)
            yield

    def _waiting_for(self, lines: Iterable[Line], *causes: Until) -> list[Line]:
        """The lines that are parked until one of these causes, and those that are not parked."""
        live = (line for line in lines if line.members)
        return [line for line in live if not line.is_parked or line.miss.until in causes]

    def _on_move(self, moved: PlacedPod, around: Neighbours) -> Steps[None]:
        for batch in batches(self._minding_neighbours, 32):
            for line in self._waiting_for(batch, Until.ROOM):
                ask = line.ask
                labels = line.head.labels if ask.labels is not None or line.trying else None
                rules, namespace = ask.rules, ask.namespace
                if line.is_gang or pod_filters.may_change_vetoes(
                    moved, rules, namespace, labels, around
                ):
                    self.wake(line, None)
            yield

    def _on_node(self, change: NodeChange) -> Steps[None]:
        name, before, after = change
        if before is None or after is None or hints.is_other_hardware(before, after):
            for batch in batches(self._lines.values()):
                causes = (Until.ROOM, Until.QUOTA, Until.BUDGET, Until.HARDWARE)
                for line in self._waiting_for(batch, *causes):
                    # What was worked out for the old hardware no longer holds.
                    line.explaining, line.price = None, None
                    self.set_footprint(line, Footprint())
                    self.wake(line, {name})
                yield
        elif self._lines and (gain := Gain.between(before, after)):
            self._explain_held_room(before)
            # A holder's own room hides its gain, and a gang's members may each need something else.
            holders = filter(None, map(self._lines.get, self._view.snapshot.held.get(name, ())))
            for batch in batches([*self._needs.helped_by(gain), *holders, *self._gangs]):
                for line in self._waiting_for(batch, Until.ROOM):
                    self.wake(line, {name})
                yield

    def _explain_held_room(self, before: NodeState) -> None:
        """Room that comes free under a hold wakes nobody, but changes why the others wait."""
        snapshot = self._view.snapshot
        booked = snapshot.booked(before.name) if before.name in snapshot.held else None
        if booked and (gain := Gain.between(before, booked)):
            for line in self._needs.helped_by(gain):
                if line.is_parked and line.told and line.told.reason is not Reason.HELD:
                    self.to_explain.add(line)
