"""Pods that have their GPUs and wait for a scheduler to bind them."""

from collections import deque
from dataclasses import dataclass

import structlog

from controller.placement.explain import NoFit
from controller.reconcilers.attempts import Attempts, Release
from controller.reconcilers.writes import Writes
from controller.report import metrics
from controller.scheduling.queue import PendingQueue
from controller.state import scheduler_status
from controller.state.pod_resolver import PodClaims
from controller.state.scheduler_status import SchedulerStep
from dra_driver.api import names
from dra_driver.api.objects import Claim
from dra_driver.api.pod import Pod
from dra_driver.kube.events import Recorder

log = structlog.get_logger()


def inherited_release(pod: Pod) -> Release | None:
    """An earlier leader's finding that no scheduler serves the pod."""
    condition = pod.condition(names.POD_CONDITION)
    return Release() if condition and condition.reason == scheduler_status.NO_SCHEDULER else None


def lacking_timestamp(pod: Pod, claims: PodClaims) -> list[Claim]:
    """The claims that keep kube-scheduler from binding the pod, as it cannot add their timestamp.

    A server without binding conditions drops the field, so its absence alone is no fault.
    """
    failure = scheduler_status.failure(pod)
    if failure is None or failure.reason != "SchedulerError":
        return []
    return [
        claim
        for claim, _ in claims.held
        if claim.status.allocation and claim.status.allocation.allocation_timestamp is None
    ]


@dataclass(frozen=True, slots=True)
class _Progress:
    scheduler: str
    expected_since: float
    at: float


class Binding:
    """Gives up on a pod that is not bound in time. Claims that no pod then expects are freed."""

    def __init__(
        self, writes: Writes, waiting: PendingQueue, events: Recorder, release_after_seconds: float
    ) -> None:
        self._writes = writes
        self._waiting = waiting
        self._events = events
        self._release_after_seconds = release_after_seconds
        self._recent_progress: deque[_Progress] = deque()

    def note_step(self, pod: Pod, step: SchedulerStep, attempts: Attempts, now: float) -> None:
        """Each step counts once, so that a binding which fails over and over is no progress."""
        recent = self._recent_progress
        while recent and recent[0].at < now - self._release_after_seconds:
            recent.popleft()
        if attempts.node and step not in attempts.steps_seen:
            attempts.steps_seen.add(step)
            recent.append(_Progress(pod.spec.scheduler_name, attempts.expected_since, now))

    def _first_in_line_since(self, pod: Pod, attempts: Attempts) -> float:
        """When its scheduler last got further with this pod, or one that may be ahead of it.

        In a burst kube-scheduler falls minutes behind. It has chosen these pods' nodes already, so
        moving their claims would have it bind them away from their GPUs. It also works out of
        order, and queues a pod again if it saw it before its allocation, so pods allocated soon
        after this one count too. Later ones never do, or a steady stream of pods would keep this
        one's GPUs booked for good.
        """
        allocated_by = attempts.expected_since + self._release_after_seconds
        ahead = (
            progress.at
            for progress in reversed(self._recent_progress)
            if progress.scheduler == pod.spec.scheduler_name
            and progress.expected_since <= allocated_by
        )
        return next(ahead, attempts.expected_since)

    async def watch(self, pod: Pod, node: str, attempts: Attempts, now: float) -> float:
        """Returns the seconds after which to look at the pod again."""
        seconds = self._release_after_seconds
        if (left := attempts.expected_since + seconds - now) > 0:
            return left
        if (left := self._first_in_line_since(pod, attempts) + seconds - now) > 0:
            return left
        failure = scheduler_status.failure(pod)
        no_fit = NoFit(
            scheduler_status.NOT_BOUND if failure else scheduler_status.NO_SCHEDULER,
            (
                scheduler_status.quote(pod),
                f"it was not bound to {node} within {seconds:g} s, so no GPU is kept for it",
            ),
        )
        # First, because the reply shows whether the pod has been bound since we last heard.
        await self._writes.set_condition(pod, False, no_fit.reason, no_fit.message)
        attempts.time_out(node, failure, seconds, now)
        metrics.REFUSALS.inc()
        log.info("the pod was not bound in time", pod=pod.key, node=node)
        self._events.warn(pod, "Released", no_fit.message)
        return 0

    def hold_back(self, pod: Pod, release: Release, now: float) -> float | None:
        if release.failure is None:
            self._waiting.wait_for_objects(pod.key, scheduler_status.NO_SCHEDULER)
            return None
        self._waiting.wait_for_objects(pod.key, scheduler_status.NOT_BOUND)
        return release.retry_at - now
