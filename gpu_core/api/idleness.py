"""When a pod counts as idle, and when its owner hears of that."""

from collections.abc import Mapping

from gpu_core import names
from gpu_core.k8s import duration
from gpu_core.k8s.model import quoted

REPORT_AFTER_SECONDS = 300
"""Shorter pauses are not published, unless an idle rule needs them. Each would cost two writes."""
LEAST_AFTER_SECONDS = 10
_LONGEST_AFTER_SECONDS = 365 * duration.DAY_SECONDS
_LONGEST_NOTICE_SECONDS = 600

SOON, IDLE, BUSY, SUSPENDED = "IdleSoon", "Idle", "Busy", "Suspended"
"""The reasons of the pod's condition. It gives way only with the second."""
REPLACEMENT = "ReplacesIdlePod"
"""Its reason on a pod that waits in the place of one which was evicted as idle."""


def parse_after(value: object) -> int:
    """An idle rule's `after`, in whole seconds. Raises ValueError."""
    seconds = duration.parse(value)
    if not LEAST_AFTER_SECONDS <= seconds <= _LONGEST_AFTER_SECONDS:
        limits = f"from {LEAST_AFTER_SECONDS}s to {duration.exact(_LONGEST_AFTER_SECONDS)}"
        raise ValueError(f"{quoted(value)} is out of range; give {limits}, such as 2h")
    return round(seconds)


def warned_after(after_seconds: float) -> float:
    """For how long a pod has been idle when it is first warned."""
    return after_seconds - min(_LONGEST_NOTICE_SECONDS, after_seconds / 5)


def report_after(gpu_node_annotations: Mapping[str, str]) -> int:
    """After how many idle seconds a node is to publish that, as the controller has asked."""
    text = gpu_node_annotations.get(names.REPORT_IDLE_AFTER, "")
    is_valid = text.isascii() and text.isdigit() and len(text) < 4
    return min(REPORT_AFTER_SECONDS, int(text)) if is_valid else REPORT_AFTER_SECONDS
