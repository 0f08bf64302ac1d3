"""Tells a scheduler that is working through a backlog from one that has passed a pod over."""

from collections import deque
from typing import NamedTuple

from controller.cache.pod_states import Attempts
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.scheduler_status import SchedulerStep


class _Step(NamedTuple):
    scheduler: str
    expected_since: float
    at: float


class SchedulerProgress:
    """The steps that schedulers have lately taken towards binding the pods that have GPUs."""

    def __init__(self, release_after_seconds: float) -> None:
        self._release_after_seconds = release_after_seconds
        self._recent: deque[_Step] = deque()

    def note_step(self, pod: Pod, step: SchedulerStep, attempts: Attempts, now: float) -> None:
        """Each step counts once, so that a binding which fails over and over is no progress."""
        while self._recent and self._recent[0].at < now - self._release_after_seconds:
            self._recent.popleft()
        if attempts.node and step not in attempts.steps_seen:
            attempts.steps_seen.add(step)
            self._recent.append(_Step(pod.spec.scheduler_name, attempts.expected_since, now))

    def seconds_left(self, pod: Pod, attempts: Attempts, now: float) -> float:
        """How much longer the pod may keep its GPUs without being bound.

        The time counts from when its scheduler last got further with this pod, or one that may be
        ahead of it. In a burst kube-scheduler falls minutes behind. It has chosen these pods' nodes
        already, so moving their claims would have it bind them away from their GPUs. It also works
        out of order, and queues a pod again if it saw it before its allocation, so pods allocated
        soon after this one count too. Later ones never do, or a steady stream of pods would keep
        this one's GPUs booked for good.
        """
        deadline = attempts.expected_since + self._release_after_seconds
        if deadline > now:
            return deadline - now
        ahead = (
            step.at
            for step in reversed(self._recent)
            if step.scheduler == pod.spec.scheduler_name and step.expected_since <= deadline
        )
        return next(ahead, attempts.expected_since) + self._release_after_seconds - now
