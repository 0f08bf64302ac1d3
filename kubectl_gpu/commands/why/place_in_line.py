"""Where a waiting pod stands in line, and who has the room that it needs."""

from gpu_core.api.budget import MAX_LISTED, WaitingWorkload
from gpu_core.k8s.pod import Pod
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views.standings import limit_of

_MAX_HOLDERS = 16


async def _holders(session: Session, entry: WaitingWorkload) -> list[str]:
    """The pods on the GPUs that it is nearest to getting. Only those who may see all claims get them."""
    holders = await session.holders()
    there = (h for h in holders if h.node == entry.node and h.gpu_name in entry.gpus)
    return list(dict.fromkeys(holder.label for holder in there))


async def of_pod(session: Session, pod: Pod) -> tuple[dict[str, object], list[str]]:
    """The same as data and in words, as far as the user's rights go."""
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
        if team := standing.team:
            data["team"] = team.to_json()
            lines.append(
                f"team {team.name} uses {team.used.memory} (guaranteed: {team.guaranteed.memory}; "
                f"limit: {limit_of(team)})"
            )
        if entry and entry.place and entry.node and (holders := await _holders(session, entry)):
            data["holders"] = holders
            lines.append(
                f"those GPUs of {entry.node} are used by {', '.join(holders[:_MAX_HOLDERS])}"
            )
    return data, lines
