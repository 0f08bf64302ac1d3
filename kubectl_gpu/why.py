"""`kubectl gpu why POD`: the controller's own reasons, or word that the cause lies elsewhere."""

from dataclasses import asdict, dataclass

from controller.placement import explain
from controller.state import scheduler_status
from dra_driver.api import names, resource_names
from dra_driver.api.model import InputError
from dra_driver.api.pod import Pod
from dra_driver.kube import resources
from kubectl_gpu import text
from kubectl_gpu.session import Session

_HEADLINES = {
    "PrepareFailed": "has its GPU, but the node cannot set it up",
    scheduler_status.NO_SCHEDULER: "is waiting for a scheduler",
}
_ADVICE = {
    "Fragmented": "There is enough room in total, but not on one GPU.",
    "ScopeConflict": "Or set sharing.scope: Cluster on both claims, if the teams trust each other.",
    "UserMismatch": "Or give the containers the same runAsUser.",
    "Taint": "Add the toleration, or a gpuType that brings it.",
    "DeviceTaint": "An administrator has to delete the rule, or the claim's request has to tolerate it.",
    scheduler_status.NO_SCHEDULER: "It gets a GPU again once a scheduler looks at it.",
    "Cordoned": "An administrator has to uncordon the GPU or node.",
    "Unhealthy": "The GPU returns by itself once it is repaired.",
    "PrepareFailed": "The node keeps trying, and a pod that has an owner is replaced in the end.",
}


@dataclass(frozen=True)
class Answer:
    headline: str
    reason: str
    details: tuple[str, ...] = ()
    waiting_can_help: bool | None = None


def answer_for(pod: Pod) -> Answer:
    ours = pod.condition(names.POD_CONDITION)
    if pod.status.phase != "Pending" or pod.started:
        return Answer(
            f"is not waiting for a GPU: it is {pod.status.phase} on {pod.spec.node_name}",
            "NotWaiting",
        )
    if ours and ours.status == "False" and ours.reason == scheduler_status.NOT_BOUND:
        lines = (*ours.message.split(explain.SEPARATOR), "it is tried again within five minutes")
        return Answer("is held up by its scheduler", ours.reason, lines)
    if ours and ours.status == "False":
        what = _HEADLINES.get(ours.reason, "is waiting for a GPU")
        lines = tuple(ours.message.split(explain.SEPARATOR))
        if ours.reason == "SchedulerRefused":
            lines += (scheduler_status.quote(pod),)
        return Answer(what, ours.reason, lines, explain.waiting_can_help(ours.reason))
    asked = [
        n
        for c in pod.spec.all_containers()
        for n in c.resources.requests
        if resource_names.is_gpu_resource(n)
    ]
    delegated = ours is not None and ours.reason == "Delegated"
    if asked and not delegated and not pod.spec.node_name:
        hint = resource_names.hint(asked[0], pod.metadata.namespace)
        return Answer("was not translated", "NotTranslated", (hint,), waiting_can_help=False)
    if others := [
        gate.name for gate in pod.spec.scheduling_gates if gate.name != names.SCHEDULING_GATE
    ]:
        return Answer(
            "is not held up by a GPU",
            "OtherGate",
            (f"it is behind the scheduling gate {others[0]}",),
        )
    if pod.gated:
        detail = "if this lasts, the controller is down: run `kubectl gpu doctor`"
        return Answer("has not been looked at by the GPU controller yet", "Unseen", (detail,))
    if pod.spec.node_name:
        detail = (
            f"it is starting on {pod.spec.node_name}; `kubectl describe pod` shows how far it is"
        )
        return Answer("is not held up by a GPU", "Starting", (detail,))
    what = "is waiting for its scheduler" if delegated else "is not held up by a GPU"
    return Answer(what, "Scheduler", (scheduler_status.quote(pod),))


async def why(session: Session) -> int:
    key = f"{session.namespace}/{session.flags.pod.removeprefix('pod/')}"
    pod = await session.client.get(resources.PODS, key)
    if pod is None:
        raise InputError(f"there is no pod {key}; give its namespace with -n")
    answer = answer_for(pod)
    data = asdict(answer)
    data["waitingCanHelp"] = data.pop("waiting_can_help")
    if text.structured({"pod": key, **data}, session.flags.output):
        return 0
    text.paragraph(f"Pod {key} {answer.headline} ({answer.reason}).", colour="bold")
    for detail in answer.details:
        text.paragraph(detail, "  - ")
    if answer.waiting_can_help is not None:
        outlook = (
            "Waiting can help: it starts when others end."
            if answer.waiting_can_help
            else "Waiting alone will not help."
        )
        text.paragraph(f"{outlook} {_ADVICE.get(answer.reason, '')}")
    return 0
