"""The words in which the commands and the console tell of a pod's suspension."""

from datetime import UTC, datetime

from gpu_core.api.suspension import Cause, Step, Suspension
from gpu_core.k8s import duration

_CAUSES = {Cause.IDLE: "as idle", Cause.PREEMPTED: "for another pod", Cause.ASKED: "by hand"}


def age_of(moment: datetime) -> str:
    return duration.rough((datetime.now(UTC) - moment).total_seconds())


def stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def history(found: Suspension) -> str:
    """As in `suspended as idle 2h ago`."""
    if found.step is Step.SUSPENDING:
        return f"being suspended {_CAUSES[found.cause]}"
    return f"suspended {_CAUSES[found.cause]} {age_of(found.since)} ago"


def summary(found: Suspension) -> str:
    if found.step is Step.SUSPENDING:
        return history(found)
    if found.step is Step.RESUMING:
        return f"{history(found)}; is resuming"
    return f"{history(found)}; {'waits for its GPU' if found.waits_since else 'sleeps'}"


def as_data(found: Suspension | None) -> dict[str, str | None] | None:
    if found is None:
        return None
    return {
        "step": found.step.value,
        "cause": found.cause.value,
        "since": stamp(found.since),
        "waitsSince": stamp(found.waits_since) if found.waits_since else None,
    }
