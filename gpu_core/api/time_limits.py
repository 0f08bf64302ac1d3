"""How long a pod may run.

The limit that counts is `spec.activeDeadlineSeconds`, which the kubelet enforces and nobody can raise
or remove. The controller lowers it to the least of all the pod's limits before the pod gets a GPU.
"""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpu_core import names
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError, quoted
from gpu_core.k8s.pod import Pod

KUEUE_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"
MAX_SECONDS = 3650 * duration.DAY_SECONDS
_LEAST_GRACE_CAP_SECONDS, _MOST_GRACE_SECONDS = 30, 600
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


def limit_of(pod: Pod, ceiling: Ceiling | None) -> float | None:
    """The least of a GPU pod's limits. Raises InputError."""
    meta = pod.metadata
    try:
        own = asked(meta.annotations, ceiling), of_kueue(meta.labels)
    except InputError as error:
        raise InputError(f"pod {pod.key}: {error}") from error
    return least(*own, pod.spec.active_deadline_seconds, ceiling.seconds if ceiling else None)


def grace_of(pod: Pod, limit: float) -> float:
    """How much of its grace period a GPU pod may use past its limit. The node plugin sees to that."""
    most = max(_LEAST_GRACE_CAP_SECONDS, min(_MOST_GRACE_SECONDS, limit))
    return min(pod.spec.termination_grace_period_seconds, most)


def overtime_of(pod: Pod, limit: float | None) -> float:
    """The most that passes between a pod's limit and its room being free."""
    if limit is None:
        return 0
    whole = pod.spec.termination_grace_period_seconds
    return (grace_of(pod, limit) if pod.spec.resource_claims else whole) + _ENDING_SECONDS
