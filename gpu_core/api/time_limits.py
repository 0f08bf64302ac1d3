"""How long a pod may run.

The limit that counts is `spec.activeDeadlineSeconds`, which the kubelet enforces and nobody can raise
or remove. The controller lowers it to the least of all the pod's limits before the pod gets a GPU.
"""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpu_core import names
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError, quoted
from gpu_core.k8s.pod import Pod

KUEUE_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
NEAR = "TimeLimitNear"
"""The reason of the warning, and of the condition that records it."""
RUN_OUT = "DeadlineExceeded"
"""The kubelet's reason in the status of a pod that it has ended."""
MAX_SECONDS = 3650 * duration.DAY_SECONDS
_LEAST_GRACE_CAP_SECONDS, _MOST_GRACE_SECONDS = 30, 600
_LAST_SECONDS, _MOST_NOTICE_SECONDS = 60, 900
_ENDING_SECONDS = 10
"""From the end of the grace period until the containers are killed, and that has been reported."""


class Ceiling(NamedTuple):
    """The least maxRuntime of a team's budget and those above it."""

    seconds: float
    budget: str

    def __str__(self) -> str:
        return f"GpuBudget {self.budget} allows at most {duration.exact(self.seconds)} (maxRuntime)"


def parse(value: object) -> int:
    """A limit in whole seconds, as the kubelet takes it. Raises ValueError."""
    seconds = duration.parse(value)
    if seconds < 1:
        raise ValueError(f"{quoted(value)} leaves no time to run; give 1s or more, or remove it")
    if seconds > MAX_SECONDS:
        most = duration.exact(MAX_SECONDS)
        raise ValueError(f"{quoted(value)} is more than {most}; give less, or remove it")
    return math.ceil(round(seconds, 3))


def asked(annotations: Mapping[str, object], ceiling: Ceiling | None = None) -> int | None:
    """What our annotation asks for. Raises InputError if that is not valid, or not allowed."""
    if names.MAX_RUNTIME not in annotations:
        return None
    where = f"annotation {names.MAX_RUNTIME}"
    try:
        seconds = parse(annotations[names.MAX_RUNTIME])
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    if ceiling and seconds > ceiling.seconds:
        raise InputError(
            f"{where}: it asks for {duration.exact(seconds)}, and {ceiling}; "
            "ask for less, or have the budget raised"
        )
    return seconds


def of_kueue(labels: Mapping[str, object]) -> int | None:
    """What Kueue's label gives. Raises InputError for a value that Kueue would not take either."""
    if KUEUE_LABEL not in labels:
        return None
    text = str(labels[KUEUE_LABEL])
    if not re.fullmatch(r"[0-9]{1,10}", text) or not int(text):
        raise InputError(
            f"label {KUEUE_LABEL}: {quoted(text)} is not a number of seconds above 0; "
            'write it as "3600", or remove it'
        )
    return min(int(text), MAX_SECONDS)


def least(*limits: float | None) -> float | None:
    return min((limit for limit in limits if limit is not None), default=None)


def limit_of(
    pod: Pod, ceiling: Ceiling | None, job_labels: Mapping[str, object] = {}
) -> float | None:
    """The least of a GPU pod's limits. Raises InputError."""
    try:
        own = (
            asked(pod.metadata.annotations, ceiling),
            *map(of_kueue, (pod.metadata.labels, job_labels)),
        )
    except InputError as error:
        raise InputError(f"pod {pod.key}: {error}") from error
    return least(*own, pod.spec.active_deadline_seconds, ceiling.seconds if ceiling else None)


def grace_of(pod: Pod, limit: float) -> float:
    """How much of its grace period it may use past its limit. The node plugin holds GPU pods to that."""
    if not (pod.spec.resource_claims or pod.status.extended_resource_claim_status):
        return pod.spec.termination_grace_period_seconds
    most = max(_LEAST_GRACE_CAP_SECONDS, min(_MOST_GRACE_SECONDS, limit))
    return min(pod.spec.termination_grace_period_seconds, most)


def overtime_of(pod: Pod, limit: float | None) -> float:
    """The most that passes between a pod's limit and its room being free."""
    return 0 if limit is None else grace_of(pod, limit) + _ENDING_SECONDS


def ends_at(pod: Pod) -> float | None:
    """When the kubelet begins to stop it."""
    limit, started = pod.spec.active_deadline_seconds, pod.status.start_time
    return None if limit is None or started is None else started.timestamp() + limit


def killed_at(pod: Pod, known_since: float) -> float:
    """When its grace period is over too. A limit that was past already counts from `known_since`."""
    if (moment := ends_at(pod)) is None:
        return math.inf
    late = max(0, known_since - moment)
    return moment + late + grace_of(pod, (pod.spec.active_deadline_seconds or 0) + late)


def last_moments_of(limit: float) -> float:
    """How long before its limit a pod stops counting as a running member of its gang."""
    return min(limit / 2, _LAST_SECONDS)


def notice_of(limit: float) -> float:
    """How long before its limit a pod is warned."""
    return max(last_moments_of(limit), min(limit / 10, _MOST_NOTICE_SECONDS))


def is_running_out(pod: Pod, now: float) -> bool:
    moment, limit = ends_at(pod), pod.spec.active_deadline_seconds or 0
    return moment is not None and moment - now <= last_moments_of(limit)


def has_run_out(pod: Pod) -> bool:
    """Whether the kubelet has ended it at its limit."""
    return pod.status.reason == RUN_OUT


def source_of(
    pod: Pod, ceiling: Ceiling | None = None, job_labels: Mapping[str, object] = {}
) -> str:
    """Says where a pod's activeDeadlineSeconds has come from, as far as can still be told."""
    limit = pod.spec.active_deadline_seconds
    if ceiling and limit == ceiling.seconds:
        return str(ceiling)
    with contextlib.suppress(InputError):
        if limit == asked(pod.metadata.annotations):
            return f"that is its annotation {names.MAX_RUNTIME}"
        if limit in map(of_kueue, (pod.metadata.labels, job_labels)):
            return f"that is the label {KUEUE_LABEL}"
    return "that is its spec.activeDeadlineSeconds, where the least of its limits is written"
