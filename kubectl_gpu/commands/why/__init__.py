"""`kubectl gpu why`: for a pod, for a workload, or for all that wait."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_core.api import suspension
from gpu_core.api.budget import MAX_LISTED, WaitingWorkload
from gpu_core.api.share import Role
from gpu_core.client import resources
from gpu_core.client.resources import UNFINISHED_PODS
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from kubectl_gpu import text
from kubectl_gpu.commands.why import workloads
from kubectl_gpu.commands.why.workloads import Workload
from kubectl_gpu.reading import controller, fleet, waiters
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views import answers, suspensions
from kubectl_gpu.views.answers import Answer
from kubectl_gpu.views.standings import (
    CLOSED_ROOM,
    borrows_closed_room,
    guarantee_of,
    limit_of,
    limits_above,
)
from kubectl_gpu.views.waiting import Waiting, is_pending

_MAX_HOLDERS = 16


def _show(subject: str, answer: Answer, more: Sequence[str] = ()) -> None:
    text.paragraph(f"{subject} {answer.headline} ({answer.reason}).", colour="bold")
    for detail in (*answer.details, *more):
        text.paragraph(detail, "  - ")
    if answer.outlook:
        text.paragraph(answer.outlook)


def _held_up(pods: Sequence[Pod], waiting: Waiting) -> list[Pod]:
    """Those that wait, are suspended, or are in trouble.

    They are oldest first, since the head of the queue has the freshest figures.
    """
    keys = {pod.key for pod in waiting.pods()}
    found = (p for p in pods if p.key in keys or suspension.current(p) or answers.trouble_of(p))
    return sorted(found, key=lambda pod: pod.metadata.created_at)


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


async def _holders(session: Session, entry: WaitingWorkload) -> list[str]:
    """The pods on the GPUs that it is nearest to getting. Only those who may see all claims get them."""
    nodes = []
    with unless_forbidden():
        nodes = [await session.client.get(resources.GPU_NODES, entry.node or "")]
    holders = await fleet.holders_in(session, nodes=list(filter(None, nodes)))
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


async def _of_pod(session: Session, pod: Pod) -> None:
    answer = (await waiters.answering(session, [pod])).answer(pod)
    data, lines = await _place_in_line(session, pod) if answer.waiting_can_help else ({}, [])
    if found := suspension.current(pod):
        data["suspension"] = suspensions.as_data(found)
    if not text.structured({"pod": pod.key, **answer.as_data(), **data}, session.flags.output):
        _show(f"Pod {pod.key}", answer, lines)


def _state_of(pod: Pod) -> str:
    if is_pending(pod):
        return "waiting"
    return "in trouble" if answers.trouble_of(pod) else "suspended"


async def _of_workload(session: Session, workload: Workload) -> None:
    answering, count = await waiters.answering(session, workload.pods), len(workload.pods)
    unbound = [pod for pod in workload.pods if is_pending(pod) and not pod.spec.node_name]
    pods = {pod.key: pod for pod in (*_held_up(workload.pods, answering), *unbound)}
    waiting = [(pod, answering.own_answer(pod)) for pod in pods.values()]
    groups, own = _groups(waiting), await workloads.refusal(session, workload)
    for members, first in groups if workload.kind == "Deployment" else ():
        own = own or answering.blocked_rollout(members[0], first)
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
    of_pods = _groups_as_data([(found, answering.answer(found[0])) for found, _ in groups])
    if not text.structured(data | {"waiting": of_pods}, session.flags.output):
        summary = own or replace(answer, details=(), waiting_can_help=None)
        _show(f"{workload.kind} {workload.item.key}", summary)
        # A workload's own reason says whether waiting helps, for its pods too.
        _show_groups([(p, replace(a, waiting_can_help=None) if own else a) for p, a in groups])
        _show_groups(ended)


async def _of_all(session: Session) -> None:
    namespace = "" if session.flags.all_namespaces else session.namespace
    pods, _ = await session.client.list(resources.PODS, namespace=namespace, fields=UNFINISHED_PODS)
    waiting = await waiters.answering(session, pods)
    groups = _groups([(pod, waiting.answer(pod)) for pod in _held_up(pods, waiting)])
    if not text.structured({"waiting": _groups_as_data(groups)}, session.flags.output):
        _show_groups(groups)
        if not groups:
            text.say(f"No pod {f'in {namespace} ' if namespace else ''}is waiting for a GPU.")


async def why(session: Session) -> int:
    await controller.warn_if_down(session)
    if session.flags.pod is None:
        await _of_all(session)
        return 0
    kind, name = workloads.kind_and_name(session.flags.pod)
    if not name:
        raise InputError(f"give the {kind.lower()}'s name after the slash")
    if kind == "Pod":
        await _of_pod(session, await session.find(resources.PODS, kind, name))
    else:
        item = await session.find(workloads.KINDS[kind], kind, name)
        await _of_workload(session, await workloads.read(session, kind, item))
    return 0
