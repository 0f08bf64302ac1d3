"""When a stand-in kubelet ends a pod that is deleted or has a time limit, and what its status says."""

import math
from datetime import datetime
from typing import Any, NamedTuple

from gpu_core.api import time_limits
from gpu_core.client.events import timestamp
from gpu_core.k8s.pod import Pod

ON_SIGTERM = "gpu-sandbox/on-sigterm"
"""The annotation by which a pod says what its containers would do: Fail, Succeed or Ignore."""


class _Reaction(NamedTuple):
    exit_code: int
    waits_for_the_kill: bool = False


_FAIL = _Reaction(143)
_REACTIONS = {"Succeed": _Reaction(0), "Ignore": _Reaction(137, waits_for_the_kill=True)}


def _reaction(pod: Pod) -> _Reaction:
    return _REACTIONS.get(pod.metadata.annotations.get(ON_SIGTERM, ""), _FAIL)


def seconds_left(pod: Pod, now: datetime) -> float:
    """How much longer a deleted pod's containers run."""
    kill_at = pod.metadata.deletion_timestamp
    if kill_at and pod.started and not pod.finished and _reaction(pod).waits_for_the_kill:
        return max(0, (kill_at - now).total_seconds())
    return 0


def seconds_to_its_limit(pod: Pod, now: datetime) -> float:
    """How much longer its activeDeadlineSeconds lets its containers run."""
    if (moment := time_limits.ends_at(pod)) is None or pod.finished:
        return math.inf
    is_deaf = _reaction(pod).waits_for_the_kill
    return max(0, (time_limits.killed_at(pod, 0) if is_deaf else moment) - now.timestamp())


def status_at_its_limit(pod: Pod, now: datetime) -> dict[str, Any]:
    message = "Pod was active on the node longer than the specified deadline"
    failed = {"phase": "Failed", "reason": time_limits.RUN_OUT, "message": message}
    return final_status(pod, now) | failed


def status_without_memory(pod: Pod, now: datetime) -> dict[str, Any]:
    return _ended(pod, now, 137, "OOMKilled")


def final_status(pod: Pod, now: datetime) -> dict[str, Any]:
    code = _reaction(pod).exit_code
    return _ended(pod, now, code, "Error" if code else "Completed")


def _ended(pod: Pod, now: datetime, code: int, reason: str) -> dict[str, Any]:
    """A strategic merge patch. As under the real kubelet, a pod that never started has failed."""
    has_succeeded = pod.started and code == 0
    not_ready = {"status": "False", "reason": "PodCompleted" if has_succeeded else "PodFailed"}
    ended = {
        "exitCode": code,
        "reason": reason,
        "finishedAt": timestamp(now),
    }
    images = {container.name: container.image for container in pod.spec.containers}
    statuses = []
    for status in pod.status.container_statuses:
        named = {"containerID": status.container_id}
        statuses.append(
            {
                "name": status.name,
                "image": images.get(status.name, ""),
                "imageID": "",
                "restartCount": 0,
                "ready": False,
                "started": False,
                "state": {"terminated": {**(status.state.running or {}), **ended, **named}},
                **named,
            }
        )
    return {
        "phase": "Succeeded" if has_succeeded else "Failed",
        "conditions": [{"type": kind, **not_ready} for kind in ("Ready", "ContainersReady")],
        "containerStatuses": statuses,
    }
