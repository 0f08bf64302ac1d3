"""Refuses a workload in a Kueue queue whose GPUs Kueue could not charge to the queue."""

from collections.abc import Iterator

from controller.admission import owners
from controller.admission.translation import annotations_of, one_line
from controller.admission.translation.context import Json
from gpu_core import names
from gpu_core.k8s.model import InputError

GROUP = "kueue.x-k8s.io"
QUEUE_LABEL = f"{GROUP}/queue-name"
REMEDY = (
    "ask for nvidia.com/gpu in a namespace with translation, or name a size's DeviceClass in a "
    "ResourceClaimTemplate with nothing else in it"
)
UNCOUNTED = (
    f"Kueue cannot count the annotation {names.GPU}, so the pods would pass its GPU quota for free"
)
POD_REMEDY = (
    "ask for a size from `kubectl gpu sizes`, or a number of whole GPUs, in the annotation "
    f"{names.GPU}"
)
_NEVER_ADMITTED = f"Kueue cannot count a share or a MIG profile that is written out; {POD_REMEDY}"
# Of these Kueue reads each pod, which has its claim by then. Of the rest it reads the templates.
_READ_AS_PODS = ("Pod", "Deployment")
# These pass the label on to what they make, and were judged themselves. A CronJob is not among
# them, as Kueue may put each of its Jobs in the default queue.
_JUDGED_OWNERS = ("ReplicaSet", "StatefulSet", "RayJob", "RayService")


def reads_pods_of(item: Json) -> bool:
    """Whether Kueue sees the claim that the annotation becomes."""
    return item.get("kind") in _READ_AS_PODS


def is_queued(item: Json) -> bool:
    if item.get("kind") == "Workload":
        return str(item.get("apiVersion")).startswith(f"{GROUP}/")
    if item.get("kind") == "CronJob":
        item = (item.get("spec") or {}).get("jobTemplate") or {}
    return bool(((item.get("metadata") or {}).get("labels") or {}).get(QUEUE_LABEL))


def _asked_in(item: Json) -> Iterator[str]:
    """The annotation's values. Each kind keeps its templates in another place, so all is searched."""
    left: list[object] = [item.get("spec")]
    if item.get("kind") == "Pod":
        left = [{"annotations": annotations_of(item)}]
    while left:
        part = left.pop()
        if isinstance(part, list):
            left += part
        elif isinstance(part, dict):
            annotations = part.get("annotations")
            if isinstance(annotations, dict) and names.GPU in annotations:
                yield str(annotations[names.GPU]).strip()
            left += part.values()


def _objection(item: Json) -> str | None:
    if not is_queued(item):
        return None
    asked = set(_asked_in(item))
    if not reads_pods_of(item):
        return f"{UNCOUNTED}; remove it, and {REMEDY}" if asked else None
    has_parameters = any(one_line.is_literal(text) and not text.isdigit() for text in asked)
    return _NEVER_ADMITTED if has_parameters else None


def check(item: Json, old: Json | None, where: str) -> None:
    """Raises InputError, but not for what was stored so: that must stay editable, and deletable."""
    metadata = item.get("metadata") or {}
    if metadata.get("deletionTimestamp") or (old and _objection(old)):
        return
    was_judged = owners.made_by(item) in _JUDGED_OWNERS or owners.is_part_of_a_set(item)
    if was_judged and item.get("kind") != "Workload":
        return
    if objection := _objection(item):
        raise InputError(f"{where} is in a Kueue queue. {objection}")
