"""What `why` says of a pod that is suspended, or that runs and could lose its GPU."""

import json
import time
from collections.abc import Iterator, Mapping

from gpu_core import names
from gpu_core.api import idleness
from gpu_core.api.suspension import Cause, Step, Suspension
from gpu_core.k8s import duration
from gpu_core.k8s.objects import DeviceClass
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views import suspensions

HEADLINES = {
    Step.SUSPENDING: "is being suspended",
    Step.SUSPENDED: "is suspended",
    Step.RESUMING: "is resuming",
}


def _limit_seconds(classes: Mapping[str, DeviceClass]) -> float | None:
    """The chart notes its values on its class, which not everyone may read."""
    annotations = classes.get(names.GPU_CLASS, DeviceClass()).metadata.annotations
    values = json.loads(annotations.get(names.INSTALLED_WITH, "{}"))
    seconds: float | None = (values.get("scheduling") or {}).get("suspendLimitSeconds")
    return seconds


def details(pod: Pod, found: Suspension, classes: Mapping[str, DeviceClass]) -> Iterator[str]:
    if found.step is Step.SUSPENDING:
        yield f"it is {suspensions.history(found)}: its GPU memory is being moved to host RAM"
    else:
        where = "being moved back" if found.step is Step.RESUMING else "in host RAM"
        yield f"it was {suspensions.history(found)}, and its GPU memory is {where}"
    if found.step is not Step.SUSPENDED:
        if found.step_by:
            left = duration.rough(found.step_by.timestamp() - time.time())
            is_by_hand = found.step is Step.SUSPENDING and found.cause is Cause.ASKED
            outcome = "resumed" if is_by_hand else "evicted"
            yield f"it is {outcome} unless {pod.spec.node_name} has done that in {left}"
    elif found.waits_since:
        waited = suspensions.age_of(found.waits_since)
        yield f"it has waited {waited} for the same GPU of {pod.spec.node_name}"
        if (limit := _limit_seconds(classes)) and (evicted_at := found.evicted_at(limit)):
            yield f"it is evicted if it still waits in {duration.rough(evicted_at - time.time())}"
    else:
        command = f"`kubectl gpu resume -n {pod.metadata.namespace} {pod.metadata.name}`"
        wakes = "when its CPU use rises, or " if found.cause is Cause.IDLE else "only "
        yield f"it sleeps, and asks for its GPU again {wakes}after {command}"


def notes_on_running(pod: Pod) -> Iterator[str]:
    """The controller's words on whether it is idle, and on whether it could be suspended."""
    if pod.finished:
        return
    idle = pod.condition(names.IDLE_CONDITION)
    if idle and idle.reason in (idleness.SOON, idleness.IDLE):
        yield f"{idle.reason}: {idle.message}"
    if told := pod.condition(names.SUSPENDABLE_CONDITION):
        yield f"{told.reason}: {told.message}"
