"""What becomes of a running pod that is in trouble: when it is evicted, or why it stays."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from gpu_core.api import healing
from gpu_core.api.healing import Trouble
from gpu_core.k8s.pod import Pod


@dataclass(frozen=True)
class Departure:
    trouble: Trouble
    outcome: str
    """What the pod is told of it."""
    at: float | None = None
    """When it is evicted, in seconds since the epoch. None if it stays."""


def _departure(
    pod: Pod, trouble: Trouble, after_seconds: float | None, believed_since: float | None
) -> Departure:
    since = trouble.since.timestamp()
    if after_seconds is None:
        return Departure(trouble, "it is not evicted, as health.evictAfterSeconds is null")
    # A pod in others' memory harms them by staying. The rest only suffer themselves.
    if not pod.would_be_recreated and trouble.reason != healing.MEMORY_OVERRUN:
        return Departure(trouble, "nothing would recreate it, so delete it and create it again")
    if trouble.reason == healing.GPU_DEAD:
        if believed_since is None:
            outcome = "it is not evicted, as so many GPUs seem dead that the driver may be wrong"
            return Departure(trouble, outcome)
        # A false alarm ends node by node, and the last ones need their time too.
        since = max(since, believed_since)
    at = since + after_seconds
    moment = f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return Departure(trouble, f"unless that ends, it is evicted at {moment}", at)


def first_departure(
    pod: Pod, troubles: Iterable[Trouble], after_seconds: float | None, believed_since: float | None
) -> Departure | None:
    """`believed_since` is when dead GPUs last came to be believed, and None while they are not."""
    found = [_departure(pod, trouble, after_seconds, believed_since) for trouble in troubles]
    return min(found, key=lambda departure: departure.at or math.inf, default=None)
