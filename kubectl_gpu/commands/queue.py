"""`kubectl gpu queue`: who waits, in what order, and for what."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

from gpu_core.api import hold
from gpu_core.api.budget import Standing
from gpu_core.client import resources
from gpu_core.k8s import duration
from kubectl_gpu import text
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views.standings import InLine, line_of, pods_left_out

_MAX_CAUSES = 5


async def _standings(session: Session) -> dict[str, Standing]:
    if session.flags.all_namespaces or session.flags.namespace is None:
        with unless_forbidden():
            listed, _ = await session.client.list(resources.STANDINGS)
            return {item.metadata.namespace: item.status for item in listed}
    return {session.namespace: await session.standing(session.namespace)}


def age(since: str) -> str:
    if not since:
        return "-"
    return duration.rough((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds())


def start(moment: str | None) -> str:
    return hold.start_text(datetime.fromisoformat(moment)) if moment else "unknown"


def _row(found: InLine, *, is_wide: bool, has_users: bool, has_starts: bool) -> list[str]:
    namespace, team, entry = found
    gang = f" +{len(entry.gang) - 1}" if len(entry.gang) > 1 else ""
    notes = {
        "suspended": entry.suspended,
        "guaranteed": entry.within_guarantee,
        "holds": entry.holds,
    }
    reason = ", ".join([entry.reason, *(note for note, applies in notes.items() if applies)])
    row = [str(entry.place or "-"), f"{namespace}/{entry.pod}{gang}", team or "-"]
    row += [*([entry.user or "-"] if has_users else []), age(entry.since)]
    more = [str(entry.priority), entry.cost or "-", entry.node or "-"] if is_wide else []
    return [*row, *more, *([start(entry.starts_by)] if has_starts else []), reason]


def _say_why_unknown(entries: Sequence[InLine]) -> None:
    by_cause: dict[str, list[str]] = {}
    for namespace, _, entry in entries:
        if entry.start_unknown:
            by_cause.setdefault(entry.start_unknown, []).append(f"{namespace}/{entry.pod}")
    for cause, keys in list(by_cause.items())[:_MAX_CAUSES]:
        others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        text.paragraph(f"No start is known for {keys[0]}{others}: {cause}.")


async def queue(session: Session) -> int:
    standings = await _standings(session)
    entries, left_out = line_of(standings), pods_left_out(standings.values())
    data = [{"namespace": name, "team": team, **entry.to_json()} for name, team, entry in entries]
    if text.structured({"waiting": data, "podsLeftOut": left_out}, session.flags.output):
        return 0
    if not entries:
        text.say("Nothing is waiting for a GPU.")
        return 0
    is_wide = session.flags.output == "wide"
    more = ["PRIORITY", "COST", "NEAREST"] if is_wide else []
    has_starts = any(found.workload.starts_by for found in entries)
    more += ["STARTS BY"] if has_starts else []
    user = ["USER"] if any(found.workload.user for found in entries) else []
    rows = (_row(e, is_wide=is_wide, has_users=bool(user), has_starts=has_starts) for e in entries)
    text.table([["PLACE", "POD", "TEAM", *user, "WAITED", *more, "REASON"], *rows])
    if left_out:
        text.say(f"... and {left_out} more pods behind these")
    if has_starts:
        text.say("Each starts by that time at the latest, unless a higher claim comes.")
    _say_why_unknown(entries)
    for note, count in Counter(e.new_node for _, _, e in entries if e.new_node).items():
        text.paragraph(f"For {count} of these: {note}")
    return 0
