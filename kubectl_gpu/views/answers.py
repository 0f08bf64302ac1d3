"""Why one pod waits: the controller's own reasons, or word that the cause lies elsewhere."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from gpu_core import names
from gpu_core.api import gangs, healing, resource_names, suspension, time_limits, translating, vfio
from gpu_core.api.foreign import known_names, options
from gpu_core.api.reasons import SEPARATOR, NoFit, Reason
from gpu_core.k8s import duration, scheduler_status
from gpu_core.k8s.objects import Condition, DeviceClass
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views import suspended

UNSEEN, SCHEDULER, NOT_TRANSLATED = "Unseen", "Scheduler", "NotTranslated"
_HEADLINES = {
    Reason.NODE_REQUESTED: "is waiting for a new node",
    Reason.NODE_COMING: "is waiting for a new node",
    Reason.PREPARE_FAILED: "has its GPU, but the node cannot set it up",
    Reason.NO_SCHEDULER: "is waiting for a scheduler",
    Reason.GANG_INCOMPLETE: "is waiting for the rest of its gang",
    Reason.MISSING_CLAIM: "is waiting for a claim",
}
_TROUBLES = {
    healing.GPU_DEAD: "is on a dead GPU",
    healing.MPS_FAULT: "is attached to a faulted MPS server",
    healing.MEMORY_OVERRUN: "uses GPU memory that is booked for others",
}
# BudgetLimit is also the reason of a pod that could not be evicted, and so may not borrow.
_MAY_NOT_BORROW = "would not give back room"
_NO_DEVICES = "cannot allocate all claims"
_VOLUMES_BOUND = "its volume claims are bound"
_WAIT_COUNTS = "with spec.nodeName, the time that it waits counts too; use nodeSelector instead"
ADVICE: dict[str, str] = {
    Reason.FRAGMENTED: "There is enough room in total, but not on one GPU.",
    Reason.SCOPE_CONFLICT: (
        "Or set sharing.scope: Team on both claims, if one budget has both namespaces, or "
        "sharing.scope: Cluster, if the teams trust each other."
    ),
    Reason.MISSING_CLAIM: (
        "If your manifest has what is missing, it may have been refused, as one for VFIO is; "
        "`kubectl gpu fit -f FILE` says why."
    ),
    Reason.USER_MISMATCH: "Or give the containers the same runAsUser.",
    Reason.BUDGET_LIMIT: (
        "They have to count against that same limit, unless an administrator raises the limit."
    ),
    Reason.EVICTION_BLOCKED: (
        "A disruption budget gives way only to a guarantee, just before its deadline. Its owner "
        "can relax it at any time."
    ),
    Reason.NODE_REQUESTED: "If this lasts, an administrator can run `kubectl gpu doctor`.",
    Reason.TAINT: "Add the toleration, or a gpuType that brings it.",
    Reason.DEVICE_TAINT: (
        "An administrator has to delete the rule, or the claim's request has to tolerate it."
    ),
    Reason.NO_PEER: "It starts once a pod that its affinity names runs near a GPU with room.",
    Reason.NO_SCHEDULER: "It gets a GPU again once a scheduler looks at it.",
    Reason.CORDONED: "An administrator has to uncordon the GPU or node.",
    Reason.UNHEALTHY: "The GPU returns by itself once it is repaired.",
    Reason.PREPARE_FAILED: "The node keeps trying, and a pod that has an owner is replaced in the end.",
}


@dataclass(frozen=True)
class Answer:
    """Why a pod or a workload waits, or that it does not."""

    headline: str
    reason: str
    details: tuple[str, ...] = ()
    waiting_can_help: bool | None = None

    @property
    def lacks_room(self) -> bool:
        """Whether it waits for room, and none is being made for it."""
        by_scheduler = any(_NO_DEVICES in detail for detail in self.details)
        is_coming = self.reason == Reason.MAKING_ROOM or self.awaits_node
        return not is_coming and bool(self.waiting_can_help or by_scheduler)

    @property
    def awaits_node(self) -> bool:
        return self.reason in (Reason.NODE_REQUESTED, Reason.NODE_COMING)

    @property
    def outlook(self) -> str:
        """Whether waiting helps, and what else would. It is empty if that is not known."""
        if self.waiting_can_help is None:
            return ""
        if any(_MAY_NOT_BORROW in detail for detail in self.details):
            return "Waiting helps only if other pods end that cannot be evicted either."
        when = "the node has come" if self.awaits_node else "others end"
        if any(_VOLUMES_BOUND in detail for detail in self.details):
            when = f"{_VOLUMES_BOUND}, and there is room"
        helps = f"Waiting can help: it starts when {when}."
        outlook = helps if self.waiting_can_help else "Waiting alone will not help."
        return f"{outlook} {ADVICE.get(self.reason, '')}".strip()

    def as_data(self) -> dict[str, object]:
        data = asdict(self)
        data["waitingCanHelp"] = data.pop("waiting_can_help")
        return data | {"advice": self.outlook}


def of_no_fit(no_fit: NoFit) -> Answer:
    headline = _HEADLINES.get(no_fit.reason, "is waiting for a GPU")
    return Answer(headline, no_fit.reason.value, no_fit.lines, no_fit.waiting_can_help)


def _from_condition(pod: Pod, condition: Condition) -> Answer:
    lines = tuple(condition.message.split(SEPARATOR))
    try:
        reason = Reason(condition.reason)
    except ValueError:  # the controller is newer than this command
        return Answer("is waiting for a GPU", condition.reason, lines)
    if reason is Reason.NOT_BOUND:
        lines += ("it is tried again within five minutes",)
        return Answer("is held up by its scheduler", reason.value, lines)
    if reason is Reason.NO_MATCH and names.TRANSLATED in (notes := pod.metadata.annotations):
        lines += tuple(
            f"it has the annotation {k}: {notes[k]}" for k in options.SELECTING if k in notes
        )
    if reason is Reason.SCHEDULER_REFUSED:
        lines += (scheduler_status.quote(pod),)
    if left := _time_left(pod):
        lines += left if suspension.current(pod) else (*left, _WAIT_COUNTS)
    return of_no_fit(NoFit(reason, lines))


def trouble_of(pod: Pod) -> Answer | None:
    """What is wrong, if the pod has its GPU and should not stay there."""
    health = pod.condition(names.HEALTH_CONDITION)
    if health is None or health.status != "False" or pod.finished:
        return None
    headline = _TROUBLES.get(health.reason, "has trouble with its GPU")
    return Answer(headline, health.reason, tuple(health.message.split(SEPARATOR)))


def out_of_time(pod: Pod) -> Answer | None:
    """For a pod that has ended at its time limit."""
    if not time_limits.has_run_out(pod) or not (limit := pod.spec.active_deadline_seconds):
        return None
    warned = pod.condition(names.TIME_LIMIT_CONDITION)
    source = warned.message.split(SEPARATOR)[1:2] if warned else [time_limits.source_of(pod)]
    remedy = "a limit counts from the pod's start, and only a new pod can have a longer one"
    ours = pod.condition(names.POD_CONDITION)
    if ours and ours.status == "False" and not pod.started:
        remedy = f"it never got a GPU; {_WAIT_COUNTS}"
    return Answer(
        f"has ended at its time limit of {duration.exact(limit)}", "TimeLimit", (*source, remedy)
    )


def _time_left(pod: Pod) -> tuple[str, ...]:
    limit, ends_at = pod.spec.active_deadline_seconds, time_limits.ends_at(pod)
    if not limit or not ends_at or pod.finished:
        return ()
    left = ends_at - time.time()
    when = f"ends it in {duration.rough(left)}" if left > 0 else "is up, and it is being stopped"
    return (f"its time limit of {duration.exact(limit)} {when}",)


def _of_suspension(pod: Pod, classes: Mapping[str, DeviceClass]) -> Answer | None:
    found = suspension.current(pod)
    if found is None or pod.finished:
        return None
    details, ours = (
        tuple(suspended.details(pod, found, classes)),
        pod.condition(names.POD_CONDITION),
    )
    if found.is_waiting and ours and ours.status == "False":
        answer = _from_condition(pod, ours)
        headline = "is suspended, and is waiting for its GPU"
        return replace(answer, headline=headline, details=(*answer.details, *details))
    return Answer(suspended.HEADLINES[found.step], found.step.value, (*details, *_time_left(pod)))


def answer_for(
    pod: Pod, classes: Mapping[str, DeviceClass], *, is_translated: bool | None = None
) -> Answer:
    """`is_translated` says whether its namespace has translation on, if that is known."""
    answer = out_of_time(pod) or trouble_of(pod) or _of_suspension(pod, classes)
    answer = answer or _why_waiting(pod, classes, is_translated)
    if any(names.VFIO_CLASS in detail for detail in answer.details):
        return Answer("asks for VFIO", "NoVfio", (vfio.UNSUPPORTED,), waiting_can_help=False)
    return answer


def _why_waiting(
    pod: Pod, classes: Mapping[str, DeviceClass], is_translated: bool | None
) -> Answer:
    ours = pod.condition(names.POD_CONDITION)
    if pod.status.phase != "Pending" or pod.started:
        return Answer(
            f"is not waiting for a GPU: it is {pod.status.phase} on {pod.spec.node_name}",
            "NotWaiting",
            (*_time_left(pod), *suspended.notes_on_running(pod)),
        )
    if ours and ours.status == "False":
        return _from_condition(pod, ours)
    asked = resource_names.asked_by(pod, classes)
    if not asked and not pod.spec.resource_claims:
        asked = known_names.asking(pod.metadata.annotations)
    delegated = ours is not None and ours.reason == names.DELEGATED
    if asked and not delegated and not pod.spec.node_name:
        hint = translating.hint(asked[0], pod.metadata.namespace, is_translated=is_translated)
        return Answer("was not translated", NOT_TRANSLATED, (hint,), waiting_can_help=False)
    if pod.other_gates:
        detail = f"it is behind the scheduling gate {pod.other_gates[0]}"
        return Answer("is not held up by a GPU", "OtherGate", (detail,))
    if pod.gated:
        detail = "if this lasts, the controller is down: run `kubectl gpu doctor`"
        return Answer("has not been looked at by the GPU controller yet", UNSEEN, (detail,))
    if pod.spec.node_name:
        detail = (
            f"it is starting on {pod.spec.node_name}; `kubectl describe pod` shows how far it is"
        )
        return Answer("is not held up by a GPU", "Starting", (detail,))
    said = scheduler_status.quote(pod)
    what = (
        "is waiting for a GPU or another device"
        if _NO_DEVICES in said
        else "is not held up by a GPU"
    )
    return Answer("is waiting for its scheduler" if delegated else what, SCHEDULER, (said,))


def arriving_gang_of(pod: Pod) -> str | None:
    """Its gang, if it has been told to wait for that. While the pods pour in, only the first is."""
    ours = pod.condition(names.POD_CONDITION)
    return gangs.key_of(pod) if ours and ours.reason == Reason.GANG_INCOMPLETE else None


def for_missing_claim(alias: str, key: str | None) -> Answer:
    """kube-scheduler says nothing of a pod that lacks a claim. `key` is None if none was made."""
    detail = f"no claim has been made for {alias}; check that its ResourceClaimTemplate exists"
    detail = f"ResourceClaim {key} does not exist; create it" if key else detail
    reason = Reason.MISSING_CLAIM
    return Answer(_HEADLINES[reason], reason.value, (detail,), waiting_can_help=False)
