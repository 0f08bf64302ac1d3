"""`kubectl gpu why POD`: the controller's own reasons, or word that the cause lies elsewhere."""

from dataclasses import asdict, dataclass

from controller.state import scheduler_status
from dra_driver.api import devices, names, resource_names
from dra_driver.api.budget import MAX_LISTED, WaitingWorkload
from dra_driver.api.model import InputError
from dra_driver.api.objects import Condition
from dra_driver.api.pod import Pod
from dra_driver.api.reasons import SEPARATOR, Reason
from dra_driver.kube import resources
from dra_driver.kube.errors import RefusedError
from kubectl_gpu import budgets, text
from kubectl_gpu.session import FORBIDDEN, Session

_MAX_HOLDERS = 16
_HEADLINES = {
    Reason.PREPARE_FAILED: "has its GPU, but the node cannot set it up",
    Reason.NO_SCHEDULER: "is waiting for a scheduler",
    Reason.GANG_INCOMPLETE: "is waiting for the rest of its gang",
}
_ADVICE: dict[str, str] = {
    Reason.FRAGMENTED: "There is enough room in total, but not on one GPU.",
    Reason.SCOPE_CONFLICT: "Or set sharing.scope: Cluster on both claims, if the teams trust each other.",
    Reason.USER_MISMATCH: "Or give the containers the same runAsUser.",
    Reason.BUDGET_LIMIT: "They have to be its own team's, unless an administrator raises the limit.",
    Reason.EVICTION_BLOCKED: "The disruption budget's owner can also relax it.",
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
    headline: str
    reason: str
    details: tuple[str, ...] = ()
    waiting_can_help: bool | None = None


def _from_condition(pod: Pod, condition: Condition) -> Answer:
    lines = tuple(condition.message.split(SEPARATOR))
    try:
        reason = Reason(condition.reason)
    except ValueError:  # the controller is newer than this command
        return Answer("is waiting for a GPU", condition.reason, lines)
    if reason is Reason.NOT_BOUND:
        lines += ("it is tried again within five minutes",)
        return Answer("is held up by its scheduler", reason.value, lines)
    if reason is Reason.SCHEDULER_REFUSED:
        lines += (scheduler_status.quote(pod),)
    headline = _HEADLINES.get(reason, "is waiting for a GPU")
    return Answer(headline, reason.value, lines, reason.waiting_can_help)


def answer_for(pod: Pod) -> Answer:
    ours = pod.condition(names.POD_CONDITION)
    if pod.status.phase != "Pending" or pod.started:
        return Answer(
            f"is not waiting for a GPU: it is {pod.status.phase} on {pod.spec.node_name}",
            "NotWaiting",
        )
    if ours and ours.status == "False":
        return _from_condition(pod, ours)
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
    if pod.other_gates:
        detail = f"it is behind the scheduling gate {pod.other_gates[0]}"
        return Answer("is not held up by a GPU", "OtherGate", (detail,))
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


async def _holders(session: Session, entry: WaitingWorkload) -> list[str]:
    """The pods on the GPUs that it is nearest to getting. Only those who may see all claims get them."""
    holders = await session.holders()
    there = (
        h for h in holders if h.node == entry.node and devices.gpu_name_of(h.device) in entry.gpus
    )
    return list(dict.fromkeys(holder.label for holder in there))


async def _place_in_line(session: Session, pod: Pod) -> tuple[dict[str, object], list[str]]:
    """The same as data and in words, as far as the user's rights go."""
    data: dict[str, object] = {}
    lines: list[str] = []
    try:
        standing, name = await session.standing(pod.metadata.namespace), pod.metadata.name
        entry = next((w for w in standing.waiting if name == w.pod or name in w.gang), None)
        if entry and entry.place:
            data |= {"place": entry.place, "placeInTeam": entry.place_in_team}
            of_team = f", and {entry.place_in_team} in its team's" if standing.team else ""
            lines.append(f"its place is {entry.place} in the cluster's line{of_team}")
        elif entry is None and len(standing.waiting) >= MAX_LISTED:
            lines.append(f"at least {MAX_LISTED} workloads of its namespace are ahead of it")
        if team := standing.team:
            data["team"] = team.to_json()
            lines.append(
                f"team {team.name} uses {team.used.memory} (guaranteed: {team.guaranteed.memory}; "
                f"limit: {budgets.limit_of(team)})"
            )
        if entry and entry.place and entry.node and (holders := await _holders(session, entry)):
            data["holders"] = holders
            lines.append(
                f"those GPUs of {entry.node} are used by {', '.join(holders[:_MAX_HOLDERS])}"
            )
    except RefusedError as error:
        if error.status != FORBIDDEN:
            raise
    return data, lines


async def why(session: Session) -> int:
    key = f"{session.namespace}/{session.flags.pod.removeprefix('pod/')}"
    pod = await session.client.get(resources.PODS, key)
    if pod is None:
        raise InputError(f"there is no pod {key}; give its namespace with -n")
    answer = answer_for(pod)
    in_line, lines = await _place_in_line(session, pod) if answer.waiting_can_help else ({}, [])
    data = asdict(answer)
    data["waitingCanHelp"] = data.pop("waiting_can_help")
    if text.structured({"pod": key, **data, **in_line}, session.flags.output):
        return 0
    text.paragraph(f"Pod {key} {answer.headline} ({answer.reason}).", colour="bold")
    for detail in (*answer.details, *lines):
        text.paragraph(detail, "  - ")
    if answer.waiting_can_help is not None:
        outlook = (
            "Waiting can help: it starts when others end."
            if answer.waiting_can_help
            else "Waiting alone will not help."
        )
        text.paragraph(f"{outlook} {_ADVICE.get(answer.reason, '')}")
    return 0
