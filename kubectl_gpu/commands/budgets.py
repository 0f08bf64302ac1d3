"""`kubectl gpu budget`: each team's guarantee, use and borrowing. A tenant sees only their own."""

import time

from controller.engine import teams_of
from gpu_core.api.budget import Terms, may_select, quantity_of, teams_in
from gpu_core.api.reasons import SEPARATOR
from gpu_core.client import resources
from gpu_core.client.errors import NotFoundError
from gpu_core.k8s.quantity import GIB, MIB
from kubectl_gpu import text
from kubectl_gpu.reading import controller, waiters
from kubectl_gpu.session import Session, unless_forbidden
from kubectl_gpu.views import standings
from kubectl_gpu.views.standings import CLOSED_ROOM, KnownTeam

_INDENT = "  "


async def _all_teams(session: Session) -> list[KnownTeam]:
    budgets, _ = await session.client.list(resources.BUDGETS)
    labels, published = {}, {}
    if any(may_select(item.spec) for item in budgets):
        labels = {n.key: n.metadata.labels for n in await session.visible(resources.NAMESPACES, "")}
        published = teams_in(await session.visible(resources.STANDINGS, ""))
    by_name = {item.key: item for item in budgets}
    teams = teams_of(budgets, labels, published)
    return standings.teams_of_budgets(teams, by_name, {} if labels else published)


async def _with_waiting(session: Session, teams: list[KnownTeam]) -> list[KnownTeam]:
    """Counts as `queue` does. The controller's count leaves out pods that it is never asked about."""
    waiting = await waiters.in_queue(session, "", await session.standings()) if teams else None
    if waiting is None:
        return teams
    counts = standings.waiting_by_team(teams, waiting.by_namespace())
    return [team.with_waiting(counts[team.figures.name]) for team in teams]


async def _teams(session: Session) -> list[KnownTeam]:
    try:
        with unless_forbidden():
            found = await _with_waiting(session, await _all_teams(session))
            # A budget with no namespace shows only where none is asked for.
            shown = (team for team in found if any(map(session.shows, team.namespaces or [""])))
            return standings.with_departments(shown, found)
    except NotFoundError:
        return []
    own = {session.namespace: await session.standing(session.namespace)}
    return standings.teams_of_standings(own)


def _as_data(team: KnownTeam) -> dict[str, object]:
    data = team.figures.to_json()
    kept = data.keys() - {"above"} if team.shows_use else Terms.model_fields
    place = {"parent": team.path[-2] if team.figures.above else None, "level": len(team.path)}
    return {key: data[key] for key in data if key in kept} | place | {"namespaces": team.namespaces}


def _cells(known: KnownTeam) -> list[str]:
    team, use = known.figures, ["-", "-", "-"]
    if known.shows_use:
        by_type = standings.use_by_type(team)
        used = f"{team.used.memory} ({by_type})" if by_type else team.used.memory
        use = [used or "?", team.borrowed.memory or "?", str(team.waiting_pods)]
    name = _INDENT * len(team.above) + team.name
    return [name, standings.guarantee_of(team), *use, str(team.weight), standings.limits_of(team)]


def _past(known: KnownTeam) -> str:
    """What it has borrowed on average until now."""
    if not known.shows_use:
        return "-"
    record = known.figures.past_borrowing
    average = record.average_at(time.time()) if record else 0
    unit = GIB if average >= 10 * GIB else MIB
    return quantity_of(unit * round(average / unit))


async def budget(session: Session) -> int:
    await controller.warn_if_down(session)
    found = await _teams(session)
    if text.structured({"budgets": list(map(_as_data, found))}, session.flags.output):
        return 0
    if not found:
        text.paragraph("No GpuBudget applies, so nothing is guaranteed and nothing is limited.")
        return 0
    is_wide = session.flags.output == "wide"
    heading = ["TEAM", "GUARANTEED", "USED", "BORROWED", "WAITING", "WEIGHT", "LIMIT"]
    rows: list[text.Row] = [[*heading, "PAST BORROWING", "NAMESPACES"] if is_wide else heading]
    for team in found:
        more = [_past(team), ",".join(team.namespaces)] if is_wide else []
        rows.append([*_cells(team), *more])
        faults = (c.message for c in team.figures.conditions if c.status == "False")
        rows += [f"{_INDENT * len(team.path)}! {f.replace(SEPARATOR, '; ')}" for f in faults]
    text.table(rows)
    if any(team.figures.above for team in found):
        text.paragraph(
            "A department's figures include the teams under it, and its limit binds them."
        )
    for figures in (team.figures for team in found):
        if standings.borrows_closed_room(figures):
            text.paragraph(
                f"Team {figures.name} borrows more than its use shows, as {CLOSED_ROOM}."
            )
    return 0
