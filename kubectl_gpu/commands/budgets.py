"""`kubectl gpu budget`: each team's guarantee, use and borrowing. A tenant sees only their own."""

from gpu_core.api.reasons import SEPARATOR
from gpu_core.client import resources
from gpu_core.client.errors import NotFoundError
from kubectl_gpu import text
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views import standings
from kubectl_gpu.views.standings import CLOSED_ROOM, KnownTeam, borrows_closed_room, limit_of


async def _teams(session: Session) -> list[KnownTeam]:
    try:
        with unless_forbidden():
            found = standings.teams_of_budgets((await session.client.list(resources.BUDGETS))[0])
            return [t for t in found if not t.namespaces or any(map(session.shows, t.namespaces))]
    except NotFoundError:
        return []
    own = {session.namespace: await session.standing(session.namespace)}
    return standings.teams_of_standings(own)


async def budget(session: Session) -> int:
    found = await _teams(session)
    data = [team.to_json() | {"namespaces": namespaces} for team, namespaces in found]
    if text.structured({"budgets": data}, session.flags.output):
        return 0
    if not found:
        text.paragraph("No GpuBudget applies, so nothing is guaranteed and nothing is limited.")
        return 0
    is_wide = session.flags.output == "wide"
    heading = ["TEAM", "GUARANTEED", "USED", "BORROWED", "WAITING", "WEIGHT", "LIMIT"]
    rows: list[text.Row] = [[*heading, "NAMESPACES"] if is_wide else heading]
    for team, namespaces in found:
        amounts = [amount.memory or "?" for amount in (team.guaranteed, team.used, team.borrowed)]
        row = [team.name, *amounts, str(team.waiting_pods), str(team.weight), limit_of(team)]
        rows.append([*row, ",".join(namespaces)] if is_wide else row)
        faults = (c.message for c in team.conditions if c.status == "False")
        rows += [f"  ! {fault.replace(SEPARATOR, '; ')}" for fault in faults]
    text.table(rows)
    for team, _ in found:
        if borrows_closed_room(team):
            text.paragraph(f"Team {team.name} borrows more than its use shows, as {CLOSED_ROOM}.")
    return 0
