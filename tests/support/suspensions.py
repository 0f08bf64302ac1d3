"""Reads suspensions and holds from raw pods, for the judges. It imports nothing of the product."""

import json
from datetime import datetime

GROUP = "gpu.resource.nvidia.com"
PAUSE_SECONDS = 60
"""After a pod has been resumed, nobody is disturbed for it for so long, unless it fell idle."""


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def condition(pod, kind):
    found = pod.get("status", {}).get("conditions", ())
    return next((c for c in found if c["type"] == f"{GROUP}/{kind}"), {})


def record(pod, kind):
    """The JSON in a condition that holds, or else nothing."""
    found = condition(pod, kind)
    return json.loads(found["message"]) if found.get("status") == "True" else {}


def is_suspended(pod):
    return record(pod, "Suspended").get("step") == "Suspended"


def asks_to_resume(pod):
    is_waiting = is_suspended(pod) and "waitsSince" in record(pod, "Suspended")
    return is_waiting and "deletionTimestamp" not in pod["metadata"]


def pause_of(pod):
    """For how long, from its asking to resume, nobody is disturbed for it."""
    found = record(pod, "Suspended")
    if "waitsSince" not in found or found["cause"] == "Idle":
        return 0
    ends = (seconds(found[k]) + PAUSE_SECONDS for k in ("resumedAt", "withdrewAt") if k in found)
    return max(0, max(ends, default=0) - seconds(found["waitsSince"]))


def is_idle(pod):
    return condition(pod, "Idle").get("status") == "True"


def is_preempted_by(write):
    """Whether the controller's write orders a pod suspended for another's rights."""
    is_status = (write.plural, write.subresource) == ("pods", "status")
    found = record(write.body, "Suspended") if is_status else {}
    return (found.get("step"), found.get("cause")) == ("Suspending", "Preempted")


def cpu_of(pod):
    return int(pod["spec"]["containers"][0]["resources"].get("requests", {}).get("cpu", 0))
