"""What a pod's status shows of its scheduler's work."""

from typing import Literal

from gpu_core.k8s.objects import Condition
from gpu_core.k8s.pod import Pod

# Each is a request of its own, so a scheduler that is short of requests does them in waves.
SchedulerStep = Literal["nominated", "reserved", "bound"]

_MAX_QUOTE = 1500


def failure(pod: Pod) -> Condition | None:
    """The scheduler's last failure to bind the pod, or None if it has reported none.

    The API server writes SchedulingGated itself, and that stays after the gates have gone.
    """
    found = pod.condition("PodScheduled")
    failed = found and found.status == "False" and found.reason != "SchedulingGated"
    return found if failed else None


def quote(pod: Pod) -> str:
    name = pod.spec.scheduler_name
    scheduler = "kube-scheduler" if name == "default-scheduler" else name
    if found := failure(pod):
        return f"{scheduler} says: {(found.message or found.reason)[:_MAX_QUOTE]}"
    if pod.status.nominated_node_name:
        return (
            f"{pod.status.nominated_node_name} is nominated for it, and {scheduler} has not bound it "
            "yet; if this lasts, check that it runs"
        )
    return (
        f"no scheduler has looked at it; its schedulerName is {name}, so check that this one runs"
    )
