"""`kubectl gpu budget`: each team's guarantee, use and borrowing. A tenant sees only their own."""

from controller.report import teams as team_reports
from controller.scheduling import teams
from dra_driver.api.budget import BudgetStatus, TeamFigures
from dra_driver.kube import resources
from dra_driver.kube.errors import NotFoundError, RefusedError
from kubectl_gpu import text
from kubectl_gpu.session import FORBIDDEN, Session


async def _all_teams(session: Session) -> list[tuple[TeamFigures, tuple[str, ...]]]:
    budgets = {item.key: item for item in (await session.client.list(resources.BUDGETS))[0]}
    found = []
    for team in sorted(teams.Reader().teams_of(budgets.values()), key=lambda team: team.name):
        if not team.namespaces or any(map(session.shows, team.namespaces)):
            status = BudgetStatus.model_validate(budgets[team.name].status or {})
            found.append((team_reports.team_figures(team, status), team.namespaces))
    return found


async def _teams(session: Session) -> list[tuple[TeamFigures, tuple[str, ...]]]:
    """Each with those of its namespaces that the user may know of."""
    try:
        return await _all_teams(session)
    except NotFoundError:
        return []
    except RefusedError as error:
        if error.status != FORBIDDEN:
            raise
    team = (await session.standing(session.namespace)).team
    return [(team, (session.namespace,))] if team else []


def limit_of(team: TeamFigures) -> str:
    parts = [f"{count} {name}" for name, count in (team.limit.gpus or {}).items()]
    return ", ".join(filter(None, (team.limit.memory, *parts))) or "none"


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
        rows += [f"  ! {c.message}" for c in team.conditions if c.status == "False"]
    text.table(rows)
    return 0
