"""The pods that wait for the scheduler, in their equivalence classes, and what each has been told."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable

from controller.scheduler.events import PodDue, PodExplained, QueueChanged
from controller.scheduler.queue.active import ActiveQueue
from controller.scheduler.queue.classes import EquivalenceClass, Unschedulable
from controller.scheduler.queue.heads import Heads
from controller.scheduler.queue.hints import QueueingHints
from controller.scheduler.queue.order import is_slow
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import SchedulingKey, Workload
from gpu_core.api.reasons import NodeNews, NoFit, Reason
from gpu_core.runtime.steps import Steps


class PendingQueue:
    """Each class here is either active, or inadmissible until something changes that could help it."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._classes: dict[SchedulingKey | str, EquivalenceClass] = {}
        self._by_pod: dict[str, EquivalenceClass] = {}
        self._no_fits: dict[str, NoFit] = {}
        self._outdated: dict[EquivalenceClass, None] = {}
        """The classes whose members may still have an earlier reason, in the order of their turns."""
        self.node_news: dict[str, NodeNews] = {}
        self.active = ActiveQueue(state, lambda found: is_slow(found.attempt))
        self.to_explain = ActiveQueue(
            state, lambda found: is_slow(found.explanation) or not found.unreported
        )
        self._heads = Heads(state, self.active)
        self.hints = QueueingHints(state, self._classes, self.active, self.to_explain, self._heads)

    @property
    def version(self) -> int:
        """It grows with each change to who waits, or why."""
        return self._state.events.count(QueueChanged)

    def classes(self) -> list[EquivalenceClass]:
        return list(self._classes.values())

    def class_of(self, owner: str) -> EquivalenceClass | None:
        """The class of a pod or a gang."""
        return self._classes.get(owner) or self._by_pod.get(owner)

    def keys(self) -> list[str]:
        return list(self._by_pod)

    def is_empty(self) -> bool:
        return not self._classes

    def add(self, workload: Workload) -> None:
        """A workload that is here already, and asks the same as it did, keeps its place."""
        key, reservations = workload.key, self._state.reservations
        if key in self._by_pod and self._by_pod[key].refresh(workload):
            return
        self.remove(key)
        if gang := workload.unstarted_gang:
            reservations.release(key)  # from when the gang ran without it
        else:
            reservations.hand_to_member(workload)
        if workload.pod and not workload.is_resuming:
            reservations.hand_to_replacement(workload.pod, gang or key)
        has_room_kept = reservations.get(key) or self._state.timetable.get(key)
        self._put(workload.asks, workload, gang or (key if has_room_kept else ""))

    def _put(self, asks: SchedulingKey, workload: Workload, owner: str = "") -> EquivalenceClass:
        if (eq_class := self._classes.get(owner or asks)) is None:
            is_gang = bool(workload.unstarted_gang)
            use_of = functools.partial(self._heads.use_of, asks.namespace)
            eq_class = EquivalenceClass(asks, owner, is_gang=is_gang, use_of=use_of)
            self._classes[owner or asks] = eq_class
            self.hints.follow(eq_class)
        is_spare = eq_class.is_spare(workload)
        self._heads.add(eq_class, workload)
        self._by_pod[workload.key] = eq_class
        if eq_class.is_gang and not is_spare:
            eq_class.regroup()
            self.hints.requeue(eq_class, None)
        elif self.hints.is_at_rest(eq_class) and eq_class.head is workload:
            # Its priority may give it rights that the others lack.
            eq_class.forget_preemption()
            self.hints.requeue(eq_class, set())
        if self.hints.is_at_rest(eq_class):
            self.to_explain.add(eq_class)
        if not eq_class.is_inadmissible:
            self.active.add(eq_class)
        return eq_class

    def remove(self, key: str) -> None:
        if self._no_fits.pop(key, None):
            self._state.events.publish(QueueChanged())
        if (eq_class := self._by_pod.pop(key, None)) is None:
            return
        is_spare = eq_class.is_spare(eq_class.members[key])
        self._heads.remove(eq_class, key)
        if not eq_class.members:
            del self._classes[eq_class.owner or eq_class.asks]
            self.hints.forget(eq_class)
            self.active.discard(eq_class)
            self.to_explain.discard(eq_class)
            self._outdated.pop(eq_class, None)
        elif eq_class.is_gang and not is_spare:
            eq_class.regroup()
            self.hints.requeue(eq_class, None)

    def requeue(self, owner: str) -> None:
        """For a pod or gang that has lost its reservation, and may need another."""
        if eq_class := self.class_of(owner):
            self.hints.requeue(eq_class, None)

    def single_out(self, owner: str) -> None:
        """For a pod or gang whose planned start has changed. It is tried, and told, by itself."""
        if (eq_class := self.class_of(owner)) is None:
            return
        if eq_class.owner:
            eq_class.set_explanation(None)
            self.hints.requeue(eq_class, None)
        else:
            workload = eq_class.members[owner]
            self.remove(owner)
            self.add(workload)

    def begin_attempt(self, eq_class: EquivalenceClass) -> None:
        eq_class.begin_placing()
        self.hints.begin_attempt(eq_class)

    def _end_attempt(self, eq_class: EquivalenceClass) -> None:
        eq_class.set_attempt(None)
        self.hints.end_attempt(eq_class)

    def let_go(self, eq_class: EquivalenceClass, keys: Iterable[str]) -> None:
        """Takes these pods out. The next is tried on the same nodes, which may have room for it too."""
        self._end_attempt(eq_class)
        eq_class.retry_on(eq_class.nodes_to_try)
        eq_class.forget_preemption()
        for key in keys:
            self.remove(key)
        if eq_class.members:
            self.active.add(eq_class)

    def set_apart(self, eq_class: EquivalenceClass, key: str, preempts_from: float) -> None:
        """For a pod or gang that is getting a reservation. It is tried again, as the room may be free."""
        member = None if eq_class.owner else eq_class.members[key]
        self.let_go(eq_class, [key] if member else [])
        own = self._put(member.asks, member, key) if member else eq_class
        own.pause_preemption(preempts_from, 0)

    def mark_inadmissible(self, tried: EquivalenceClass, failure: Unschedulable) -> None:
        """Ends a failed attempt. The class stays active if something has happened meanwhile."""
        self._state.events.publish(QueueChanged())
        eq_class, head = tried, tried.head
        if failure.by_labels and tried.owner:
            tried.mind_labels()
        elif failure.by_labels and tried.asks.labels is None:
            self.let_go(tried, [head.key])
            labels = frozenset(head.labels.items())
            eq_class = self._put(dataclasses.replace(tried.asks, labels=labels), head)
            if len(eq_class.members) > 1:
                return
        eq_class.fail(failure, tried)
        self._end_attempt(eq_class)
        self.to_explain.add(eq_class)
        if eq_class.is_inadmissible:
            self.active.discard(eq_class)
        else:
            self.active.add(eq_class)

    def report(self, eq_class: EquivalenceClass, no_fit: NoFit) -> None:
        """Notes why the class waits, for those of its pods that are to be told."""
        before, keys = eq_class.reported, eq_class.report(no_fit)
        self._tell(keys, no_fit)
        if before and before.reason is not no_fit.reason and len(keys) < len(eq_class.members):
            self._outdated[eq_class] = None

    def retell(self, most: int) -> Steps[None]:
        """Gives their class's present reason to at most so many of the pods that `report` left out."""
        for eq_class in list(self._outdated):
            self._outdated.pop(eq_class, None)
            if no_fit := eq_class.reported:
                outdated = (
                    key
                    for key in eq_class.members
                    if self._no_fits.get(key, no_fit).reason is not no_fit.reason
                )
                if keys := list(itertools.islice(outdated, most)):
                    self._tell(keys, no_fit)
                    most -= len(keys)
            if not most:
                self._outdated[eq_class] = None  # it may have more, and the others go first
                return
            yield

    def _tell(self, keys: Iterable[str], no_fit: NoFit) -> None:
        self._state.events.publish(QueueChanged())
        for key in keys:
            self._no_fits[key] = no_fit
            self._state.events.publish(PodExplained(key))

    def set_node_news(self, news: dict[str, NodeNews]) -> None:
        """Notes what pods are to be told of new nodes."""
        before, self.node_news = self.node_news, news
        for key in before | news:
            if before.get(key) != news.get(key):
                self._state.events.publish(QueueChanged())
                self._state.events.publish(PodDue(key))

    def no_fit(self, key: str) -> NoFit | None:
        """What a pod is to be told, once that has been worked out."""
        no_fit, news = self._no_fits.get(key), self.node_news.get(key)
        return news.added_to(no_fit) if news and no_fit else no_fit

    def has_reasons(self) -> bool:
        return bool(self._no_fits)

    def reasons(self) -> Counter[Reason]:
        return Counter(no_fit.reason for no_fit in filter(None, map(self.no_fit, self._no_fits)))
