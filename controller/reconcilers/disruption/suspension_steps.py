"""What follows each step of a suspension, by what its node has reported and its owner has asked."""

import math
from typing import NamedTuple

from controller.scheduler.decisions import EvictionReason
from gpu_core.api.inventory import PodActivity
from gpu_core.api.suspension import Cause, Step, Suspension, Wish
from gpu_core.k8s import duration

_HOW_IT_RESUMES = {
    Cause.IDLE: "it asks for its GPU again when its CPU use rises, or by `kubectl gpu resume`",
    Cause.PREEMPTED: "it waits in the queue for the same GPU, and then goes on by itself",
    Cause.ASKED: "it asks for its GPU again by `kubectl gpu resume`",
}


class Store(NamedTuple):
    """Go on to this, and tell the pod."""

    step: Suspension
    event: str = ""
    message: str = ""


class Evict(NamedTuple):
    """Give the suspension up."""

    reason: EvictionReason
    cause: str
    ends_by: float = math.inf


class Wait(NamedTuple):
    """Nothing is to be done until something changes, or until then."""

    until: float | None = None


def next_for(
    found: Suspension, said: PodActivity | None, wish: Wish | None, limit_seconds: float, now: float
) -> Store | Evict | Wait:
    said = said if said and said.serial == found.serial else PodActivity(pod_uid="")
    free_by = found.free_by.timestamp() if found.free_by else math.inf
    if found.is_over:
        return Wait()
    if said.state == "Failed":
        cause = f"it cannot go on after being suspended: {said.failure}"
        return Evict(EvictionReason.SUSPEND_FAILED, cause, free_by)
    if found.step is Step.SUSPENDED:
        asked = wish.action if wish and wish.serial == found.serial else None
        return _while_suspended(found, bool(said.woke), asked, limit_seconds, now)
    if found.step is Step.SUSPENDING and said.state == "Suspended":
        step = found.at(Step.SUSPENDED).waiting(now if found.cause is Cause.PREEMPTED else None)
        text = f"its GPU memory is kept in host RAM; {_HOW_IT_RESUMES[found.cause]}"
        return Store(step, "Suspended", text)
    if said.state == "Running" and found.step is Step.RESUMING:
        return Store(found.at(Step.RESUMED), "Resumed", "it has its GPU again")
    if said.state == "Running":
        return Store(found.at(Step.RESUMED), "CannotSuspend", f"it runs on: {said.failure}")
    if now < (step_by := (found.step_by or found.since).timestamp()):
        return Wait(step_by)
    if found.step is Step.SUSPENDING and found.cause is Cause.ASKED:
        # Nobody waits for its GPU, so its node gets the time to undo what it may have begun.
        return Store(found.resuming(now), "CannotSuspend", "its node has not answered in time")
    what = "suspended" if found.step is Step.SUSPENDING else "resumed"
    return Evict(EvictionReason.SUSPEND_FAILED, f"its node has not {what} it in time", free_by)


def _while_suspended(
    found: Suspension, has_woken: bool, asked: str | None, limit_seconds: float, now: float
) -> Store | Evict | Wait:
    if asked == "suspend" and (found.waits_since or found.cause is not Cause.ASKED):
        return Store(found.kept_by_hand(now))
    if found.waits_since is None:
        if asked == "resume":
            return Store(found.waiting(now), "Waking", "its owner has asked for its GPU")
        if has_woken and found.cause is Cause.IDLE:
            return Store(found.waiting(now), "Waking", "it is at work again, and asks for its GPU")
    if (evicted_at := found.evicted_at(limit_seconds)) is not None and now >= evicted_at:
        cause = (
            f"it has not got its GPU back within {duration.exact(limit_seconds)} "
            "(scheduling.suspendLimitSeconds)"
        )
        return Evict(EvictionReason.SUSPENDED_TOO_LONG, cause)
    return Wait(evicted_at)
