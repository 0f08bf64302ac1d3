"""`kubectl gpu queue`: who waits, in what order, and for what."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from gpu_core.api import hold
from gpu_core.api.budget import Standing
from gpu_core.client import resources
from gpu_core.k8s import duration
from gpu_core.k8s.model import some
from kubectl_gpu import text
from kubectl_gpu.reading import controller, waiters
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views.standings import line_of, pods_left_out
from kubectl_gpu.views.waiting import Waiter

_MAX_CAUSES = 5


async def _standings(session: Session) -> tuple[str, dict[str, Standing]]:
    """The one namespace that is shown, if it is not all, and the standings."""
    if session.flags.all_namespaces or session.flags.namespace is None:
        with unless_forbidden():
            listed, _ = await session.client.list(resources.STANDINGS)
            return "", {item.metadata.namespace: item.status for item in listed}
    return session.namespace, {session.namespace: await session.standing(session.namespace)}


def age(since: str) -> str:
    if not since:
        return "-"
    return duration.rough((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds())


def start(moment: str | None) -> str:
    return hold.start_text(datetime.fromisoformat(moment)) if moment else "unknown"


def _row(
    found: Waiter, team: str, *, is_wide: bool, has_users: bool, has_starts: bool
) -> list[str]:
    entry = found.workload
    gang = f" +{len(entry.gang) - 1}" if len(entry.gang) > 1 else ""
    notes = {
        "suspended": entry.suspended,
        "guaranteed": entry.within_guarantee,
        "holds": entry.holds,
    }
    reason = ", ".join([found.reason, *(note for note, applies in notes.items() if applies)])
    row = [str(entry.place or "-"), f"{found.key}{gang}", team or "-"]
    row += [*([entry.user or "-"] if has_users else []), age(entry.since)]
    nearest = ",".join(found.held_on) or entry.node or "-"
    more = [str(entry.priority), entry.cost or "-", nearest] if is_wide else []
    return [*row, *more, *([start(entry.starts_by)] if has_starts else []), reason]


def _say_why_unknown(entries: Sequence[Waiter]) -> None:
    by_cause: dict[str, list[str]] = {}
    for found in entries:
        if cause := found.workload.start_unknown:
            by_cause.setdefault(cause, []).append(found.key)
    for cause, keys in list(by_cause.items())[:_MAX_CAUSES]:
        text.paragraph(f"No start is known for {some(keys, 1)}: {cause}.")


def _say_advice(entries: Sequence[Waiter]) -> None:
    by_advice: dict[str, list[str]] = {}
    for found in entries:
        if found.answer and found.answer.outlook:
            by_advice.setdefault(found.answer.outlook, []).append(found.key)
    for advice, keys in by_advice.items():
        text.paragraph(f"{some(keys, 1)}: {advice}")


def _as_data(found: Waiter, team: str) -> dict[str, object]:
    data = {"namespace": found.namespace, "team": team, **found.workload.to_json()}
    answer = found.answer.as_data() if found.answer else {}
    return data | answer | {"heldOn": found.held_on}


async def queue(session: Session) -> int:
    await controller.warn_if_down(session)
    namespace, standings = await _standings(session)
    if waiting := await waiters.in_queue(session, namespace, standings):
        entries, left_out = list(map(waiting.waiter, waiting.line(standings))), 0
    else:
        entries = [Waiter(*entry) for entry in line_of(standings)]
        left_out = pods_left_out(standings.values())
    teams = {name: standing.team.name for name, standing in standings.items() if standing.team}
    data = [_as_data(found, teams.get(found.namespace, "")) for found in entries]
    if not text.structured({"waiting": data, "podsLeftOut": left_out}, session.flags.output):
        _show(entries, teams, left_out, is_wide=session.flags.output == "wide")
    return 0


def _show(
    entries: Sequence[Waiter], teams: Mapping[str, str], left_out: int, *, is_wide: bool
) -> None:
    if not entries:
        text.say("Nothing is waiting for a GPU.")
        return
    more = ["PRIORITY", "COST", "NEAREST"] if is_wide else []
    has_starts = any(found.workload.starts_by for found in entries)
    more += ["STARTS BY"] if has_starts else []
    user = ["USER"] if any(found.workload.user for found in entries) else []
    shown = {"is_wide": is_wide, "has_users": bool(user), "has_starts": has_starts}
    rows = (_row(found, teams.get(found.namespace, ""), **shown) for found in entries)
    text.table([["PLACE", "POD", "TEAM", *user, "WAITED", *more, "REASON"], *rows])
    if left_out:
        text.say(f"... and {left_out} more pods behind these")
    _say_advice(entries)
    if has_starts:
        text.say("Each starts by that time at the latest, unless a higher claim comes.")
    _say_why_unknown(entries)
    for note, count in Counter(filter(None, (e.workload.new_node for e in entries))).items():
        text.paragraph(f"For {count} of these: {note}")
