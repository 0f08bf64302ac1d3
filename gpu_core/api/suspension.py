"""A pod's suspension, as the controller stores it in the pod's status, which tenants cannot write.

    SUSPENDING -> SUSPENDED -> RESUMING -> RESUMED

The controller writes each step before the node's plugin takes it, and goes on to the next once the
plugin has reported in its GpuNode. The pod's share is booked in every step but SUSPENDED.
"""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import ValidationError

from gpu_core import names
from gpu_core.api.grant import Grant
from gpu_core.api.share import Role, Strategy
from gpu_core.k8s.model import Record
from gpu_core.k8s.pod import Pod

SUSPEND_SECONDS = 120
"""The most that a node gets to suspend a pod. A guarantee's deadline may leave it less."""
RESUME_SECONDS = 600
"""The same for resuming, which includes the wait for the GPU's memory to be free."""
PAUSE_SECONDS = 60
"""Without it, two pods could swap a GPU as fast as their node can copy."""


def said_in(annotations: Mapping[str, object]) -> bool | None:
    """Whether a pod's or a size's annotation asks for suspending. None if it has none."""
    text = annotations.get(names.SUSPEND)
    return None if text is None else str(text).strip().lower() == "true"


class Step(StrEnum):
    """How far a suspension has got. The words are stored, and are the condition's reason."""

    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    RESUMING = "Resuming"
    RESUMED = "Resumed"
    """It runs again, or was never stopped."""


class Cause(StrEnum):
    """Why a pod is suspended, which decides what makes it ask for its GPU again."""

    IDLE = "Idle"
    """It asks once it wakes, or its owner resumes it."""
    PREEMPTED = "Preempted"
    """It asks at once."""
    ASKED = "Asked"
    """Its owner has suspended it, and it asks once its owner resumes it."""


class Suspension(Record):
    """The pod's latest. It is the message of the pod's condition, and names no other pod."""

    version: Literal[1] = 1
    serial: int
    """It counts the pod's suspensions from 1, so that no word about an earlier one is misread."""
    step: Step
    cause: Cause
    since: datetime
    """When it was decided."""
    step_by: datetime | None = None
    """The end of the time that the node has for SUSPENDING or RESUMING."""
    free_by: datetime | None = None
    """If suspending fails, the eviction's grace period is cut short to end by then."""
    waits_since: datetime | None = None
    """Since when it asks for its GPU. None while it sleeps."""
    resumed_at: datetime | None = None
    """When it was last given its GPU back, after this suspension or an earlier one."""
    withdrew_at: datetime | None = None
    """When its owner last suspended it while room could be made for it."""

    @property
    def is_over(self) -> bool:
        return self.step is Step.RESUMED

    @property
    def keeps_off_the_gpu(self) -> bool:
        """Whether the plugin is to keep the pod's processes suspended."""
        return self.step in (Step.SUSPENDING, Step.SUSPENDED)

    @property
    def is_waiting(self) -> bool:
        """Whether the pod is in the queue for its GPU."""
        return self.step is Step.SUSPENDED and self.waits_since is not None

    def evicted_at(self, limit_seconds: float) -> float | None:
        """When a preempted pod's wait ends in an eviction. The others have no such limit."""
        return self.since.timestamp() + limit_seconds if self.cause is Cause.PREEMPTED else None

    def displaces_from(self) -> float:
        """From when others may be disturbed for it. An idle rule's `after` has been pause enough."""
        moments = () if self.cause is Cause.IDLE else (self.resumed_at, self.withdrew_at)
        return max((at.timestamp() for at in moments if at), default=-math.inf) + PAUSE_SECONDS

    def resuming(self, now: float) -> "Suspension":
        times = {"step_by": _moment(now + RESUME_SECONDS), "resumed_at": _moment(now)}
        return self.at(Step.RESUMING).model_copy(update=times)

    def at(self, step: Step) -> "Suspension":
        """Without the times that belong to the step before."""
        lapsed = {"step_by": None, "free_by": None, "waits_since": None}
        return self.model_copy(update={"step": step, **lapsed})

    def due_by(self, step_by: float) -> "Suspension":
        return self.model_copy(update={"step_by": _moment(step_by)})

    def kept_by_hand(self, now: float) -> "Suspension":
        """Its owner has asked that it stay suspended."""
        may_have_displaced = self.waits_since and now >= self.displaces_from()
        withdrew_at = _moment(now) if may_have_displaced else self.withdrew_at
        kept = self.model_copy(update={"cause": Cause.ASKED, "withdrew_at": withdrew_at})
        return kept.waiting(None)

    def numbered(self, message: str) -> str:
        """For an event, which would be dropped if it only repeated that of an earlier suspension."""
        return message if self.serial == 1 else f"{message} (suspension {self.serial})"

    def waiting(self, since: float | None) -> "Suspension":
        return self.model_copy(update={"waits_since": None if since is None else _moment(since)})


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds), UTC)


def begin(
    last: Suspension | None, cause: Cause, now: float, step_by: float, free_by: float = math.inf
) -> Suspension:
    """The first step of the suspension that follows `last`."""
    return Suspension(
        serial=last.serial + 1 if last else 1,
        step=Step.SUSPENDING,
        cause=cause,
        since=_moment(now),
        step_by=_moment(step_by),
        free_by=_moment(free_by) if free_by < math.inf else None,
        resumed_at=last.resumed_at if last else None,
    )


def read(pod: Pod) -> Suspension | None:
    """One that cannot be read counts as none, so its share stays booked."""
    if (condition := pod.condition(names.SUSPENDED_CONDITION)) is None:
        return None
    try:
        return Suspension.model_validate_json(condition.message)
    except ValidationError:
        return None


def current(pod: Pod) -> Suspension | None:
    """The one that is under way, if the pod is not simply running."""
    found = read(pod)
    return None if found is None or found.is_over else found


def is_suspended(pod: Pod) -> bool:
    """Whether its share is free for others."""
    found = read(pod)
    return found is not None and found.step is Step.SUSPENDED


class Wish(NamedTuple):
    """What a pod's owner asks of one suspension. Whoever may edit the pod can write it."""

    action: Literal["suspend", "resume"]
    serial: int

    def text_for(self, pod: Pod) -> str:
        """The annotation's value. It has the UID, so that it means nothing on a copy of the pod."""
        return f"{self.action} {self.serial} {pod.metadata.uid}"


def wish_of(pod: Pod) -> Wish | None:
    text = pod.metadata.annotations.get(names.OWNER_ASKS, "")
    found = re.fullmatch(r"(suspend|resume) ([0-9]{1,9}) (\S+)", text)
    if found is None or found[3] != pod.metadata.uid:
        return None
    return Wish("suspend" if found[1] == "suspend" else "resume", int(found[2]))


def wish_for(pod: Pod, action: Literal["suspend", "resume"]) -> Wish:
    """For the suspension that is under way. To suspend a pod that has its GPU takes the next."""
    if (found := read(pod)) is None:
        return Wish(action, 1 if action == "suspend" else 0)
    takes_next = action == "suspend" and not found.keeps_off_the_gpu
    return Wish(action, found.serial + 1 if takes_next else found.serial)


def obstacle_in(grants: Sequence[Grant]) -> str | None:
    """Why a pod with these grants, which are all that it has, can never be suspended."""
    if len(grants) != 1:
        return f"it has {len(grants)} GPUs, and only a pod with one can be suspended"
    share, remedy = grants[0].share, "ask for a whole GPU or a time-sliced share"
    if share.mig or share.role is Role.MIG_PARENT:
        return f"the GPU driver cannot suspend a process under MIG; {remedy}"
    if share.role is not Role.USE:
        return f"it has only admin access to its GPU; {remedy}"
    if share.strategy not in (Strategy.EXCLUSIVE, Strategy.TIME_SLICING):
        return f"a process under {share.strategy.value} cannot be suspended; {remedy}"
    return None
