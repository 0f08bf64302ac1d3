"""The pods that wait for the controller, and which of them a change makes worth another try."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

from controller.placement import pod_filters
from controller.placement.neighbours import Neighbours, PlacedPod
from controller.placement.snapshot import NodeChange, Snapshot
from controller.scheduling import gains
from controller.scheduling.gains import Footprint, Gain, NeedsIndex
from controller.scheduling.line import Line, Miss, Until
from controller.scheduling.quotas import Quotas
from controller.scheduling.turns import Turns, is_slow
from controller.scheduling.workload import Ask, Workload
from dra_driver.api.reasons import NoFit, Reason
from dra_driver.steps import Job, Steps, batches


def _is_news(old: NoFit | None, new: NoFit) -> bool:
    """Kinds of shortage alternate as pods come and go, which is not worth a write to each pod."""
    if old is None:
        return True
    both_shortages = old.reason.waiting_can_help and new.reason.waiting_can_help
    return old.reason != new.reason and not both_shortages


def _standing(workload: Workload) -> tuple[object, ...]:
    return workload.rank, workload.ask, workload.labels


class PendingQueue:
    """Each pod here is in a line, or set aside because no amount of room would help it.

    A line is either due for a try, or parked until something changes that could help it.
    """

    def __init__(self) -> None:
        self._lines: dict[Ask, Line] = {}
        self._line_of: dict[str, Line] = {}
        self._no_fits: dict[str, NoFit] = {}
        self._set_aside: dict[str, Reason | None] = {}
        self._minding_neighbours: set[Line] = set()
        self._needs = NeedsIndex[Line]()
        self.to_try = Turns(lambda line: is_slow(line.trying))
        self.to_explain = Turns(lambda line: is_slow(line.explaining) or not line.untold)
        self.waking: Job[None] | None = None

    def add(self, workload: Workload) -> None:
        """A workload that is here already, and asks the same as it did, keeps its place."""
        key, line = workload.key, self._line_of.get(workload.key)
        if line and _standing(line.members[key]) == _standing(workload):
            line.members[key] = workload
            return
        self.remove(key)
        self._put_in_line(workload.ask, workload)

    def _put_in_line(self, ask: Ask, workload: Workload) -> Line:
        if (line := self._lines.get(ask)) is None:
            line = self._lines[ask] = Line(ask)
            self.set_footprint(line, Footprint())
        line.add(workload)
        self._line_of[workload.key] = line
        (self.to_explain if line.is_parked else self.to_try).add(line)
        return line

    def remove(self, key: str) -> None:
        self._set_aside.pop(key, None)
        self._no_fits.pop(key, None)
        if line := self._line_of.pop(key, None):
            line.remove(key)
            if not line.members:
                del self._lines[line.ask]
                self._needs.remove(line)
                self._minding_neighbours.discard(line)
                self.to_try.discard(line)
                self.to_explain.discard(line)

    def set_aside(self, key: str, reason: Reason | None) -> None:
        """None is for a pod whose claims are another driver's, as far as we can tell now."""
        self.remove(key)
        self._set_aside[key] = reason

    def keys(self) -> list[str]:
        return [*self._line_of, *self._set_aside]

    def foreign_keys(self) -> list[str]:
        return [key for key, reason in self._set_aside.items() if reason is None]

    def no_fit(self, key: str) -> NoFit | None:
        """What a pod in a line is to be told, once that has been worked out."""
        return self._no_fits.get(key)

    def reasons(self) -> Counter[Reason]:
        in_lines = Counter(no_fit.reason for no_fit in self._no_fits.values())
        return in_lines + Counter(filter(None, self._set_aside.values()))

    def set_footprint(self, line: Line, least: Footprint) -> None:
        if line.ask.demand:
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

    def let_head_go(self, line: Line) -> None:
        """The next in line is tried on the same nodes, since they may have room for it too."""
        self._end_try(line)
        line.also_retry_on(line.trying_on)
        self.remove(line.head.key)

    def park(self, line: Line, miss: Miss) -> None:
        woken = line.woken_meanwhile
        if miss.by_labels and line.ask.labels is None:
            head = line.head
            self.let_head_go(line)
            labels = frozenset(head.labels.items())
            line = self._put_in_line(dataclasses.replace(line.ask, labels=labels), head)
            if len(line.members) > 1:
                return
            line.retry_on = None if woken else set()
        judged_all = line.trying_on is None and miss.no_fit is None
        line.vetoed = miss.vetoed or (line.vetoed and not judged_all)
        self._minding_neighbours.add(line)
        self._end_try(line)
        if miss.no_fit:
            line.retry_on = None
        self.to_explain.add(line)
        if miss != line.miss:
            line.miss, line.explaining = miss, None
        if not woken or miss.until is Until.NEVER:
            line.is_parked = True
            self.to_try.discard(line)

    def tell(self, line: Line, no_fit: NoFit) -> list[str]:
        """Notes why the line waits. Returns the pods that should now be told so."""
        keys = list(line.members if _is_news(line.told, no_fit) else {line.head.key, *line.untold})
        line.told, line.untold = no_fit, set()
        self._no_fits |= dict.fromkeys(keys, no_fit)
        return keys

    def _wake(self, line: Line, nodes: set[str] | None) -> None:
        line.also_retry_on(nodes)
        line.woken_meanwhile = True
        if line.is_parked:
            line.is_parked = False
            self.to_try.add(line)

    def wake_vetoed(self) -> None:
        """For a change to the labels that pods' rules refer to."""
        for line in self._waiting_for(self._minding_neighbours, Until.ROOM):
            self._wake(line, None)

    def wake_for_changes(self, snapshot: Snapshot, quotas: Quotas) -> Steps[None]:
        """Makes those lines due whose inputs have changed."""
        while snapshot.changes:
            change = snapshot.changes.popleft()
            if isinstance(change, PlacedPod):
                yield from self._on_move(change, snapshot.neighbours)
            else:
                yield from self._on_node(change)
        if eased := set(quotas.eased):
            quotas.eased.clear()
            for batch in batches(self._lines.values()):
                for line in self._waiting_for(batch, Until.QUOTA):
                    if line.ask.namespace in eased:
                        self._wake(line, set())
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
                if pod_filters.may_change_vetoes(moved, ask.rules, ask.namespace, labels, around):
                    self._wake(line, None)
            yield

    def _on_node(self, change: NodeChange) -> Steps[None]:
        name, before, after = change
        if before is None or after is None or gains.is_other_hardware(before, after):
            for batch in batches(self._lines.values()):
                for line in self._waiting_for(batch, Until.ROOM, Until.QUOTA, Until.HARDWARE):
                    # What was worked out for the old hardware no longer holds.
                    line.explaining = None
                    self.set_footprint(line, Footprint())
                    self._wake(line, {name})
                yield
        elif self._lines and (gain := Gain.between(before, after)):
            for batch in batches(self._needs.helped_by(gain)):
                for line in self._waiting_for(batch, Until.ROOM):
                    self._wake(line, {name})
                yield
