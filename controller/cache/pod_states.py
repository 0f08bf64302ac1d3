"""Where each pod is in its life. Only the transitions named here change that.

    NEW -> WAITING -> ASSUMED -> ALLOCATED -> it starts, and is NEW again
            |  ^         |           |
            v  |         v           v
           BLOCKED   BACKING_OFF   RELEASED      each of which leads back to WAITING

A pod in any phase that takes room can also be evicted, so that is a second, small part of its state.
A running pod can be suspended, which is a third. Its steps are in `gpu_core.api.suspension`.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.decisions import Eviction
from controller.scheduler.events import Events, PodStateChanged, QueueChanged
from controller.scheduler.reservations import Purpose
from controller.scheduler.state import Spared
from controller.scheduler.workload import NodeHistory
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.grant import Grant
from gpu_core.api.reasons import Reason
from gpu_core.api.suspension import Suspension
from gpu_core.client.informer import Store
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.objects import Condition
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.scheduler_status import SchedulerStep
from gpu_core.runtime.clock import Clock

_REFUSAL_SECONDS = 60
_QUICK_TRIES = 8
# Long enough for the scheduling attempt that erased the allocation to have failed.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 60
_LONGEST_RELEASE_SECONDS = 300
_TOO_COSTLY_SECONDS = 600
_FIRST_RECHECK_SECONDS, _LONGEST_RECHECK_SECONDS = 30, 600


class Phase(enum.Enum):
    """How far a pod has got towards starting."""

    NEW = enum.auto()
    """The controller has not looked at it, or has nothing more to do for it."""
    WAITING = enum.auto()
    """It is in the queue, or about to be."""
    BLOCKED = enum.auto()
    """No amount of room would help it. It is looked at again when what it refers to changes."""
    FOREIGN = enum.auto()
    """Its claims are another driver's, as far as we can tell now."""
    BACKING_OFF = enum.auto()
    """Its allocation has failed or been erased, and it pauses before the next."""
    ASSUMED = enum.auto()
    """Its GPUs are booked, and its allocations are being written."""
    ALLOCATED = enum.auto()
    """It has its GPUs, and is expected to be bound to their node."""
    RELEASED = enum.auto()
    """It was not bound in time, and gets no GPU until there is cause to try again."""
    DELEGATED = enum.auto()
    """It has passed its quota, and kube-scheduler allocates its claims."""


@dataclass(frozen=True)
class Release:
    """What ends the pause of a pod that was not bound in time."""

    failure: Condition | None = None
    """What its scheduler had said by then."""
    retry_at: float = 0

    def is_over(self, failure: Condition | None, now: float) -> bool:
        if self.failure is None:
            # A scheduler that comes to the pod finds its claims unallocated, and says so.
            return failure is not None
        # An error in binding gives way to a complaint about the freed claims, which is no news.
        was_unschedulable = self.failure.reason == "Unschedulable"
        has_news = failure is not None and failure.message != self.failure.message
        return now >= self.retry_at or (was_unschedulable and has_news)


class RefusedWrite(NamedTuple):
    """An allocation that the API server would not store. While it would not, evictions are in vain."""

    claim_key: str
    grants: tuple[Grant, ...]
    check_at: float
    pause_seconds: float


class PodState:
    """One pod's state. Its times are those of `Clock.now`, but for an eviction's, which are wall time."""

    def __init__(self, first_seen: float, on_change: Callable[["PodState"], None]) -> None:
        self.first_seen = first_seen
        self._on_change = on_change
        self.phase = Phase.NEW
        self.reason: Reason | None = None
        """Why it is BLOCKED or RELEASED."""
        self.paused_until = 0.0
        self.node: str | None = None
        """Where its GPUs are, while it is ASSUMED or ALLOCATED."""
        self.takes_no_room = False
        """Its scheduler will not bind it, even with no gate in the way."""
        self.is_in_the_mix = False
        """The scorer has learnt what it asks for."""
        self.won_by: Purpose | None = None
        self.time_limit: float | None = None
        """The one with which it was last assumed. Nothing that its owner changes later raises it."""
        self.refused_write: RefusedWrite | None = None
        self._failures = 0

        # What its scheduler has shown.
        self.expected_since = 0.0
        self._earlier_failure: Condition | None = None
        self._steps_seen: set[SchedulerStep] = set()
        self._refused_on: dict[str, float] = {}
        self._timed_out_on: set[str] = set()
        self._unanswered_on = ""
        self.release: Release | None = None
        self._release_seconds = 0.0

        self.ends_by: float | None = None
        """Set from our decision to evict it."""
        self.sent_eviction: Eviction | None = None
        self.untracked_since: float | None = None
        """When we saw that an eviction had taken its Job's finalizer."""
        self.spared: Spared | None = None

        self.due_step: Suspension | None = None
        """A step of its suspension that has been decided, and is not stored in the pod yet."""
        self.proposed_step: Suspension | None = None
        """The beginning of its next suspension, which the disruptor may yet call off."""

    @property
    def suspension(self) -> Suspension | None:
        """The latest step that is not stored."""
        return self.proposed_step or self.due_step

    def _enter(
        self, phase: Phase, reason: Reason | None = None, until: float = 0, node: str | None = None
    ) -> None:
        self.phase, self.reason, self.paused_until, self.node = phase, reason, until, node
        self.release = self.release if phase is Phase.RELEASED else None
        self._on_change(self)

    def take_up(self, condition: Condition | None, now: float) -> None:
        """Leaves NEW. A new leader goes on from what the pod's condition shows."""
        self.first_seen, reason = now, condition.reason if condition else None
        if reason == Reason.NO_SCHEDULER:
            self.release = Release()
            self._enter(Phase.RELEASED, Reason.NO_SCHEDULER, math.inf)
        elif reason == Reason.TOO_COSTLY:
            self.block(Reason.TOO_COSTLY, now)
        else:
            self._enter(Phase.WAITING)

    def wait(self) -> None:
        if self.phase is not Phase.WAITING:
            self._enter(Phase.WAITING)

    def block(self, reason: Reason, now: float) -> None:
        self.takes_no_room = True
        until = now + _TOO_COSTLY_SECONDS if reason is Reason.TOO_COSTLY else 0
        self._enter(Phase.BLOCKED, reason, until)

    def disown(self) -> None:
        self._enter(Phase.FOREIGN)

    def delegate(self) -> None:
        self._enter(Phase.DELEGATED)

    def assume(
        self, pod: Pod, node: str, won_by: Purpose | None, time_limit: float | None, now: float
    ) -> None:
        self.won_by, self.time_limit = won_by or self.won_by, time_limit
        if node in self._timed_out_on:
            self._timed_out_on.clear()  # all the others have had their turn
        self._expect(Phase.ASSUMED, pod, node, now)

    def confirm(self, now: float) -> None:
        """Its allocations are stored."""
        self.refused_write, self.expected_since = None, now
        if self.phase is Phase.ASSUMED:
            self._enter(Phase.ALLOCATED, node=self.node)

    def adopt(self, pod: Pod, node: str, now: float) -> None:
        """It has its GPUs from an earlier leader, or by a claim that it shares."""
        self._expect(Phase.ALLOCATED, pod, node, now)

    def _expect(self, phase: Phase, pod: Pod, node: str, now: float) -> None:
        self.expected_since, self.takes_no_room = now, False
        self._earlier_failure, self._unanswered_on = scheduler_status.failure(pod), ""
        self._steps_seen.clear()
        self._enter(phase, node=node)

    def overflow(self) -> None:
        """Its node is too small for it, so it must keep no room from others."""
        self.takes_no_room = True
        self._on_change(self)

    def lose_claim(self, now: float) -> None:
        """We are taking one of its allocations back, which it must not blame on its scheduler."""
        if self.phase in (Phase.WAITING, Phase.BACKING_OFF, Phase.ASSUMED, Phase.ALLOCATED):
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(max(0, self._failures - _QUICK_TRIES), 16)
            self._enter(Phase.BACKING_OFF, until=now + min(_LONGEST_PAUSE_SECONDS, pause))

    def fail(self, now: float, erased_on: str | None = None) -> None:
        """Its allocation was not stored, or its scheduler has erased it on this node."""
        self._failures, self.takes_no_room = self._failures + 1, True
        if erased_on:
            self._refused_on[erased_on] = now + _REFUSAL_SECONDS
        self.lose_claim(now)

    def time_out(self, failure: Condition | None, waited_seconds: float, now: float) -> None:
        """It was not bound. The pause doubles, so that a pod which never will be seldom has a GPU."""
        if failure == self._earlier_failure:
            self._unanswered_on = (self.node or "") if failure else ""
        elif self.node:
            self._timed_out_on.add(self.node)
        pause = max(waited_seconds, 2 * self._release_seconds)
        self._release_seconds = min(_LONGEST_RELEASE_SECONDS, pause)
        self.release, self.takes_no_room = Release(failure, now + self._release_seconds), True
        if failure:
            self._enter(Phase.RELEASED, Reason.NOT_BOUND, self.release.retry_at)
        else:
            self._enter(Phase.RELEASED, Reason.NO_SCHEDULER, math.inf)

    def is_paused(self, pod: Pod, now: float) -> bool:
        """Whether it is to be left alone for now, as it is RELEASED or too costly."""
        if self.release:
            is_over = self.release.is_over(scheduler_status.failure(pod), now)
            return not is_over and not pod.spec.node_name
        return self.phase is Phase.BLOCKED and now < self.paused_until

    def refuse_write(self, claim_key: str, grants: tuple[Grant, ...], now: float) -> None:
        last = self.refused_write.pause_seconds if self.refused_write else 0
        pause = min(_LONGEST_RECHECK_SECONDS, max(_FIRST_RECHECK_SECONDS, 2 * last))
        self.refused_write = RefusedWrite(claim_key, grants, now + pause, pause)

    def accept_writes(self) -> None:
        self.refused_write = None

    def join_the_mix(self) -> None:
        self.is_in_the_mix = True

    def take_step(self, step: SchedulerStep) -> bool:
        """Notes a step of its scheduler towards binding it. Returns whether that is progress."""
        if self.node is None or step in self._steps_seen:
            return False
        self._steps_seen.add(step)
        return True

    def history(self, pod: Pod, now: float) -> tuple[NodeHistory, float | None]:
        """What its scheduler has shown of nodes, and the seconds until some of that lapses."""
        self._refused_on = {node: until for node, until in self._refused_on.items() if until > now}
        likely = pod.status.nominated_node_name or self._unanswered_on
        history = NodeHistory(frozenset(self._refused_on), frozenset(self._timed_out_on), likely)
        return history, min(self._refused_on.values()) - now if self._refused_on else None

    def start(self) -> None:
        self._enter(Phase.NEW)

    def leave(self, ends_by: float, sent: Eviction | None = None) -> None:
        """We have decided to evict it. It counts as leaving before the API server says so."""
        self.ends_by, self.sent_eviction = min(self.ends_by or ends_by, ends_by), sent
        self._on_change(self)

    def stay(self) -> None:
        self.ends_by = self.sent_eviction = None
        self._on_change(self)

    def propose_suspension(self, step: Suspension) -> None:
        self.proposed_step = step
        self._on_change(self)

    def call_off_suspension(self) -> None:
        """A resuming that was decided before still holds, as its write may be on its way."""
        self.proposed_step = None
        self._on_change(self)

    def decide_step(self, step: Suspension) -> None:
        self.due_step, self.proposed_step = step, None
        self._on_change(self)

    def resume(self, step: Suspension, won_by: Purpose | None) -> None:
        self.won_by = won_by
        self.decide_step(step)

    def see_stored(self, step: Suspension) -> None:
        if self.due_step is step:
            self.due_step = None
            self._on_change(self)

    def spare(self, spared: Spared) -> None:
        self.spared = spared

    def see_untracked(self, now: float) -> float:
        """Returns when that was first seen."""
        self.untracked_since = now if self.untracked_since is None else self.untracked_since
        return self.untracked_since

    def see_tracked(self) -> None:
        self.untracked_since = None

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        self.ends_by, self.spared = self.ends_by and self.ends_by + seconds, None
        if sent := self.sent_eviction:
            self.sent_eviction = dataclasses.replace(sent, ends_by=sent.ends_by + seconds)


_UNSEEN = PodState(0, lambda _: None)


class PodStates:
    """The state of each pod that the controller is dealing with. All other pods are NEW."""

    def __init__(self, pods: Store[Pod], events: Events, clock: Clock) -> None:
        self._pods = pods
        self._events = events
        self._clock = clock
        self._by_uid: dict[str, PodState] = {}
        self.set_aside: dict[str, Reason] = {}
        """By key, why the pods wait that are not in the queue."""
        self.foreign: set[str] = set()
        pods.subscribe(self._on_pod)

    def get(self, pod: Pod) -> PodState:
        """For reading."""
        return self._by_uid.get(pod.metadata.uid, _UNSEEN)

    def of(self, pod: Pod) -> PodState:
        """For a transition. That of a pod which has gone meanwhile has no effect."""
        key, uid = pod.key, pod.metadata.uid
        if uid not in self._by_uid:
            if (current := self._pods.get(key)) is None or current.metadata.uid != uid:
                return PodState(self._clock.now(), lambda _: None)
            self._by_uid[uid] = PodState(self._clock.now(), lambda s: self._on_change(key, uid, s))
        return self._by_uid[uid]

    def shift(self, seconds: float) -> None:
        for state in self._by_uid.values():
            state.shift(seconds)

    def suspension_of(self, pod: Pod) -> Suspension | None:
        """Its latest, as decided or else as stored."""
        return self.get(pod).suspension or suspension.read(pod)

    def asks_to_resume(self, pod: Pod) -> bool:
        """Whether it belongs in the queue, although it has started."""
        found = self.suspension_of(pod)
        return found is not None and found.is_waiting and not self.is_leaving(pod)

    def is_admitted(self, pod: Pod) -> bool:
        """Whether it is bound, or may be at any moment."""
        state = self.get(pod)
        is_through = state.node is not None or state.phase is Phase.DELEGATED or not pod.gated
        return bool(pod.spec.node_name) or (is_through and not state.takes_no_room)

    def is_expected(self, pod: Pod) -> bool:
        """Whether it is going to use its claims. One that we have yet to look at may be."""
        state = self.get(pod)
        return bool(pod.spec.node_name or state.node) or state.phase in (Phase.NEW, Phase.DELEGATED)

    def is_leaving(self, pod: Pod) -> bool:
        return pod.metadata.deletion_timestamp is not None or self.get(pod).ends_by is not None

    def _on_change(self, key: str, uid: str, state: PodState) -> None:
        if self._by_uid.get(uid) is not state:
            return
        (self.foreign.add if state.phase is Phase.FOREIGN else self.foreign.discard)(key)
        if self.set_aside.get(key) != state.reason:
            self.set_aside.pop(key, None)
            self.set_aside |= {key: state.reason} if state.reason else {}
            self._events.publish(QueueChanged())
        self._events.publish(PodStateChanged(key))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is None or (state := self._by_uid.get(old.metadata.uid)) is None:
            return
        if new and names.UNTRACKED not in new.metadata.annotations:
            state.see_tracked()
        if new is None or new.finished or new.started:
            state.start()
            is_disturbed = state.ends_by or state.spared or state.untracked_since
            if new is None or not (is_disturbed or state.suspension):
                del self._by_uid[old.metadata.uid]
