"""A hold as it is stored in a pod's status, which tenants cannot write. It names no other pod."""

import hashlib
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, ValidationError

from gpu_core import names
from gpu_core.api.share import Share
from gpu_core.k8s.model import Record
from gpu_core.k8s.objects import Condition, Metadata
from gpu_core.k8s.pod import Pod, PodClaim, PodSpec, PodStatus

RECLAIM, EVICTION = "Reclaim", "Eviction"
"""Purposes that stay as the condition's reason once the pod has got its GPUs by them."""
ENDED, PLANNED = "Ended", "Planned"
_STAND_IN = "#"  # no real pod's name begins so


class HeldShare(Record):
    """A share that is held on one GPU."""

    gpu: str
    share: Share


class HoldRecord(Record):
    """One pod's part of a hold. It is the message of the pod's condition."""

    version: Literal[1, 2, 3] = 2
    """Only a planned start is version 3."""
    owner: str
    purpose: Literal["Reclaim", "Eviction", "Departure", "Starvation", "Landing", "Planned"]
    until: datetime
    """For a planned start, the moment by which it starts."""
    lapses: int = 0
    node: str | None = None
    shares: tuple[HeldShare, ...] = ()
    devices: tuple[tuple[str, str, str], ...] | None = None
    """Other drivers', each by driver, pool and name. Releases that do not count them skip this."""
    nominates: bool = False
    memory: int = 0
    """With `gpus`: what the whole hold costs."""
    gpus: dict[str, int] = Field(default_factory=dict)
    load_at_start: float | None = None
    """Against starvation: what was booked on its GPUs when it began. Version 1 lacks it."""
    keeps_seconds: float | None = None
    """How long a planned start's pods may keep the room, if they have time limits."""

    def as_stored(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)


def start_text(moment: datetime) -> str:
    """A planned start, which is always on a whole minute."""
    return moment.astimezone(UTC).strftime("%H:%M UTC on %Y-%m-%d")


def read(pod: Pod) -> HoldRecord | None:
    """One that cannot be read counts as none, since the planner can always make another."""
    condition = pod.condition(names.HOLD_CONDITION)
    if condition is None or condition.status != "True":
        return None
    try:
        return HoldRecord.model_validate_json(condition.message)
    except ValidationError:
        return None


def stand_in(namespace: str, stored: str) -> Pod:
    """A pod with this hold, for room that is kept for a pod which the reader does not have."""
    condition = Condition(type=names.HOLD_CONDITION, status="True", message=stored)
    name = _STAND_IN + hashlib.sha256(stored.encode()).hexdigest()[:16]
    metadata = Metadata(name=name, namespace=namespace, uid=f"{namespace}/{name}")
    spec = PodSpec(resource_claims=(PodClaim(name="gpu"),))  # or its status would be trimmed away
    return Pod(metadata=metadata, spec=spec, status=PodStatus(conditions=(condition,)))


def is_stand_in(pod: Pod) -> bool:
    return pod.metadata.name.startswith(_STAND_IN)


def evicted_for_at(pod: Pod) -> float | None:
    """When it got its GPUs, if pods were evicted for that. In seconds since the epoch."""
    condition = pod.condition(names.HOLD_CONDITION)
    if condition is None or condition.status != "False" or condition.reason == ENDED:
        return None
    return condition.last_transition_time.timestamp() if condition.last_transition_time else None


def won_by(pod: Pod) -> str | None:
    """For a pod that has its GPUs: the purpose of its hold, if pods were evicted for it."""
    condition = pod.condition(names.HOLD_CONDITION)
    return condition.reason if condition and condition.reason in (RECLAIM, EVICTION) else None
