"""What the controller remembers of its dealings with kube-scheduler over one pod."""

from dataclasses import dataclass, field

from controller.scheduler.workload import NodeHistory
from gpu_core import names
from gpu_core.api.reasons import Reason
from gpu_core.k8s.objects import Condition
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.scheduler_status import SchedulerStep

_REFUSAL_SECONDS = 60
_QUICK_TRIES = 8
_MAX_PAUSE_SECONDS = 60
_MAX_RELEASE_PAUSE_SECONDS = 300
# Long enough for the scheduling attempt that erased the allocation to have failed.
_PAUSE_SECONDS = 0.2
_TOO_COSTLY_PAUSE_SECONDS = 600


@dataclass(frozen=True)
class Release:
    """The pod was not bound in time, and gets no GPU until there is cause to try again."""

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


@dataclass
class Attempts:
    """For one pod, until it starts. A new leader begins with what the pod's condition shows."""

    first_seen: float
    node: str | None = None
    """Where all the pod's claims are allocated, for as long as we expect it to be bound there."""
    expected_since: float = 0
    earlier_failure: Condition | None = None
    """What its scheduler had said before that, which is no answer to this allocation."""
    steps_seen: set[SchedulerStep] = field(default_factory=set)
    """What its scheduler has done towards binding it there."""
    refusals: dict[str, float] = field(default_factory=dict)
    """Nodes from which kube-scheduler erased an allocation, and until when each is barred."""
    failures: int = 0
    not_before: float = 0
    too_costly_until: float = 0
    observed: bool = False
    evicted_for: str | None = None
    """The purpose of its hold, if it was admitted into room that evictions had made for it."""
    is_forbidden: bool = False
    """The API server has refused to store its allocation, so room would be made for it in vain."""
    release: Release | None = None
    release_pause_seconds: float = 0
    timed_out_on: set[str] = field(default_factory=set)
    """Nodes to which it was not bound in time. Others are tried first."""
    unanswered_on: str = ""
    """The node of its last release, if the scheduler may still be binding it there."""

    def expect_on(self, node: str, failure: Condition | None, now: float) -> None:
        self.node, self.expected_since, self.earlier_failure = node, now, failure
        self.unanswered_on = ""
        self.steps_seen.clear()

    def start_again(self, now: float) -> None:
        self.node = None
        slow_tries = min(max(0, self.failures - _QUICK_TRIES), 16)
        self.not_before = now + min(_MAX_PAUSE_SECONDS, _PAUSE_SECONDS * 2**slow_tries)

    def refuse(self, node: str, now: float) -> None:
        self.refusals[node] = now + _REFUSAL_SECONDS
        self.fail(now)

    def fail(self, now: float) -> None:
        self.failures += 1
        self.start_again(now)

    def find_too_costly(self, now: float) -> None:
        self.too_costly_until = now + _TOO_COSTLY_PAUSE_SECONDS

    def time_out(
        self, node: str, failure: Condition | None, waited_seconds: float, now: float
    ) -> None:
        """The pause doubles, so that a pod which can never be bound seldom holds a GPU."""
        pause = max(waited_seconds, 2 * self.release_pause_seconds)
        self.release_pause_seconds = min(_MAX_RELEASE_PAUSE_SECONDS, pause)
        self.release = Release(failure, now + self.release_pause_seconds)
        self.node = None
        if failure == self.earlier_failure:
            self.unanswered_on = node if failure else ""
        else:
            self.timed_out_on.add(node)

    def forget_old_refusals(self, now: float) -> float | None:
        """Returns the seconds until the next one lapses."""
        self.refusals = {node: until for node, until in self.refusals.items() if until > now}
        return min(self.refusals.values()) - now if self.refusals else None

    def history(self, pod: Pod) -> NodeHistory:
        likely = pod.status.nominated_node_name or self.unanswered_on
        return NodeHistory(frozenset(self.refusals), frozenset(self.timed_out_on), likely)


class AttemptBook:
    """The attempts of the pods that have claims and have not started."""

    def __init__(self) -> None:
        self._by_uid: dict[str, Attempts] = {}

    def get(self, pod: Pod) -> Attempts | None:
        return self._by_uid.get(pod.metadata.uid)

    def of(self, pod: Pod, now: float) -> Attempts:
        if (attempts := self.get(pod)) is None:
            attempts = self._by_uid[pod.metadata.uid] = Attempts(now)
            condition = pod.condition(names.POD_CONDITION)
            if condition and condition.reason == Reason.NO_SCHEDULER:
                attempts.release = Release()
            elif condition and condition.reason == Reason.TOO_COSTLY:
                attempts.find_too_costly(now)
        return attempts

    def forget(self, pod: Pod) -> None:
        self._by_uid.pop(pod.metadata.uid, None)

    def expects(self, pod: Pod) -> bool:
        """Whether the pod is bound or about to be. One that we have yet to look at may be."""
        attempts = self.get(pod)
        return bool(pod.spec.node_name) or attempts is None or attempts.node is not None

    def is_placed(self, pod: Pod) -> bool:
        attempts = self.get(pod)
        return attempts is not None and attempts.node is not None

    def has_released(self, pod: Pod) -> bool:
        attempts = self.get(pod)
        return attempts is not None and attempts.release is not None
