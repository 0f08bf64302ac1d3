"""`kubectl gpu why`: for a pod, for a workload, or for all that wait."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_core.api import gangs, resource_names, suspension, translating
from gpu_core.api.budget import MAX_LISTED, WaitingWorkload
from gpu_core.api.foreign import known_names
from gpu_core.api.share import Role
from gpu_core.client import resources
from gpu_core.client.resources import UNFINISHED_PODS
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass
from gpu_core.k8s.pod import Pod
from kubectl_gpu import text
from kubectl_gpu.commands.why import answers, workloads
from kubectl_gpu.commands.why.answers import Answer
from kubectl_gpu.commands.why.workloads import Workload
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views import suspensions
from kubectl_gpu.views.standings import (
    CLOSED_ROOM,
    borrows_closed_room,
    guarantee_of,
    limit_of,
    limits_above,
)

Classes = Mapping[str, DeviceClass]
_MAX_HOLDERS = 16


def _show(subject: str, answer: Answer, more: Sequence[str] = ()) -> None:
    text.paragraph(f"{subject} {answer.headline} ({answer.reason}).", colour="bold")
    for detail in (*answer.details, *more):
        text.paragraph(detail, "  - ")
    if answer.outlook:
        text.paragraph(answer.outlook)


def _is_pending(pod: Pod) -> bool:
    return pod.status.phase == "Pending" and not pod.started and not pod.finished


def _waiting(pods: Sequence[Pod], classes: Classes) -> list[tuple[Pod, Answer]]:
    """The pods that wait, are suspended, or are in trouble.

    They are oldest first, since the head of the queue has the freshest figures.
    """
    held_up = (
        pod
        for pod in pods
        if _is_pending(pod) or suspension.current(pod) or answers.trouble_of(pod)
    )
    oldest_first = sorted(held_up, key=lambda pod: pod.metadata.created_at)
    arriving, found = answers.of_arriving_gangs(oldest_first), []
    for pod in oldest_first:
        answer = answers.answer_for(pod, classes)
        if answer.reason == answers.UNSEEN:
            answer = arriving.get(gangs.key_of(pod), answer)
        if answer.reason != "Starting":
            found.append((pod, answer))
    return found


def _groups(waiting: Sequence[tuple[Pod, Answer]]) -> list[tuple[list[Pod], Answer]]:
    """The pods of one owner that wait for one reason, with the answer for the first."""
    groups: dict[tuple[str, str], tuple[list[Pod], Answer]] = {}
    for pod, answer in waiting:
        owner = pod.metadata.owner.uid if pod.metadata.owner else pod.key
        groups.setdefault((owner, answer.reason), ([], answer))[0].append(pod)
    return list(groups.values())


def _groups_as_data(groups: Sequence[tuple[list[Pod], Answer]]) -> list[dict[str, object]]:
    return [{"pods": [pod.key for pod in pods], **answer.as_data()} for pods, answer in groups]


def _show_groups(groups: Sequence[tuple[list[Pod], Answer]]) -> None:
    for pods, answer in groups:
        others = f", like {len(pods) - 1} more," if len(pods) > 1 else ""
        _show(f"Pod {pods[0].key}{others}", answer)


async def _in_namespace(session: Session, pod: Pod, answer: Answer, classes: Classes) -> Answer:
    """The answer, with the remedy that suits the pod's namespace and the claims in it."""
    if answer.reason == "Scheduler":
        with unless_forbidden():
            for alias, key in pod.claim_keys().items():
                if not (key and await session.client.get(resources.CLAIMS, key)):
                    return answers.for_missing_claim(alias, key)
    if answer.reason == "NotTranslated":
        with unless_forbidden():
            if found := await session.client.get(resources.NAMESPACES, pod.metadata.namespace):
                is_on = translating.is_on(found.metadata.labels, classes)
                return answers.answer_for(pod, classes, is_translated=is_on)
    return answer


async def _in_rollout(session: Session, pod: Pod, answer: Answer) -> Answer:
    """The answer, with what the pod's Deployment adds to it."""
    deployment = await workloads.deployment_of(session, pod) if answer.lacks_room else None
    if deployment and (rollout := deployment.rollout([(pod, answer)])):
        blocked = f"Deployment {deployment.item.key} {rollout.headline} ({rollout.reason})"
        details = (*answer.details, f"{blocked}: {'; '.join(rollout.details)}")
        return replace(answer, details=details, waiting_can_help=False)
    return answer


async def _holders(session: Session, entry: WaitingWorkload) -> list[str]:
    """The pods on the GPUs that it is nearest to getting. Only those who may see all claims get them."""
    nodes = []
    with unless_forbidden():
        nodes = [await session.client.get(resources.GPU_NODES, entry.node or "")]
    holders = await session.holders(nodes=list(filter(None, nodes)))
    there = (h for h in holders if h.node == entry.node and h.gpu_name in entry.gpus)
    return list(dict.fromkeys(h.label for h in there if h.share.role is not Role.SUSPENDED))


async def _place_in_line(session: Session, pod: Pod) -> tuple[dict[str, object], list[str]]:
    """Where the pod stands and who has its room, as data and in words, as far as rights go."""
    data: dict[str, object] = {}
    lines: list[str] = []
    with unless_forbidden():
        standing, name = await session.standing(pod.metadata.namespace), pod.metadata.name
        entry = standing.workload_of(name)
        if entry and entry.place:
            data |= {"place": entry.place, "placeInTeam": entry.place_in_team}
            of_team = f", and {entry.place_in_team} in its team's" if standing.team else ""
            lines.append(f"its place is {entry.place} in the cluster's line{of_team}")
        elif entry is None and len(standing.waiting) >= MAX_LISTED:
            lines.append(f"at least {MAX_LISTED} workloads of its namespace are ahead of it")
        if entry and entry.starts_by:
            data["startsBy"] = entry.starts_by
        if team := standing.team:
            data["team"] = team.to_json()
            lines.append(
                f"team {team.name} uses {team.used.memory} (guaranteed: {guarantee_of(team)}; "
                f"limit: {limit_of(team)})"
            )
            lines += limits_above(team)
            if borrows_closed_room(team):
                lines.append(f"the team borrows {team.borrowed.memory}, as {CLOSED_ROOM}")
        if entry and entry.place and entry.node and (holders := await _holders(session, entry)):
            data["holders"] = holders
            lines.append(
                f"those GPUs of {entry.node} are used by {', '.join(holders[:_MAX_HOLDERS])}"
            )
    return data, lines


async def _of_pod(session: Session, pod: Pod, classes: Classes) -> None:
    answer = await _in_namespace(session, pod, answers.answer_for(pod, classes), classes)
    if answer.reason == answers.UNSEEN and (gang := gangs.key_of(pod)):
        with unless_forbidden():
            others, _ = await session.client.list(
                resources.PODS, namespace=pod.metadata.namespace, fields=UNFINISHED_PODS
            )
            answer = answers.of_arriving_gangs(others).get(gang, answer)
    answer = await _in_rollout(session, pod, answer)
    data, lines = await _place_in_line(session, pod) if answer.waiting_can_help else ({}, [])
    if found := suspension.current(pod):
        data["suspension"] = suspensions.as_data(found)
    if not text.structured({"pod": pod.key, **answer.as_data(), **data}, session.flags.output):
        _show(f"Pod {pod.key}", answer, lines)


def _state_of(pod: Pod) -> str:
    if _is_pending(pod):
        return "waiting"
    return "in trouble" if answers.trouble_of(pod) else "suspended"


async def _of_workload(session: Session, workload: Workload, classes: Classes) -> None:
    waiting, count = _waiting(workload.pods, classes), len(workload.pods)
    groups = [(p, await _in_namespace(session, p[0], a, classes)) for p, a in _groups(waiting)]
    own = await workloads.refusal(session, workload) or workload.rollout(waiting)
    if own is None and groups:
        first = groups[0][1]
        state = " or ".join(dict.fromkeys(_state_of(pod) for pod, _ in waiting))
        answer = replace(first, headline=f"has {len(waiting)} of its {count} pods {state}")
    else:
        headline = (
            f"has none of its {count} pods waiting" if count else "has no pod that waits or runs"
        )
        answer = own or Answer(headline, "NotWaiting")
    data = {"kind": workload.kind, "name": workload.item.key, **answer.as_data()}
    last = answers.out_of_time(workload.out_of_time[0]) if workload.out_of_time else None
    ended = [(workload.out_of_time, last)] if last else []
    data |= {"outOfTime": _groups_as_data(ended)} if ended else {}
    if not text.structured(data | {"waiting": _groups_as_data(groups)}, session.flags.output):
        summary = own or replace(answer, details=(), waiting_can_help=None)
        _show(f"{workload.kind} {workload.item.key}", summary)
        # A workload's own reason says whether waiting helps, for its pods too.
        _show_groups([(p, replace(a, waiting_can_help=None) if own else a) for p, a in groups])
        _show_groups(ended)


async def _of_all(session: Session, classes: Classes) -> None:
    namespace = "" if session.flags.all_namespaces else session.namespace
    pods, _ = await session.client.list(resources.PODS, namespace=namespace, fields=UNFINISHED_PODS)
    with_gpus = [
        pod
        for pod in pods
        if pod.spec.resource_claims
        or answers.trouble_of(pod)
        or resource_names.asked_by(pod, classes)
        or known_names.asking(pod.metadata.annotations)
    ]
    groups = _groups(_waiting(with_gpus, classes))
    groups = [(p, await _in_namespace(session, p[0], a, classes)) for p, a in groups]
    groups = [(p, await _in_rollout(session, p[0], a)) for p, a in groups]
    if not text.structured({"waiting": _groups_as_data(groups)}, session.flags.output):
        _show_groups(groups)
        if not groups:
            text.say(f"No pod {f'in {namespace} ' if namespace else ''}is waiting for a GPU.")


async def why(session: Session) -> int:
    classes = {found.key: found for found in await session.visible(resources.CLASSES)}
    if session.flags.pod is None:
        await _of_all(session, classes)
        return 0
    kind, name = workloads.kind_and_name(session.flags.pod)
    if not name:
        raise InputError(f"give the {kind.lower()}'s name after the slash")
    if kind == "Pod":
        await _of_pod(session, await session.find(resources.PODS, kind, name), classes)
    else:
        item = await session.find(workloads.KINDS[kind], kind, name)
        await _of_workload(session, await workloads.read(session, kind, item), classes)
    return 0
