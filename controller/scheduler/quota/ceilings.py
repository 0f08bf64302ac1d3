"""The most time that budgets allow a pod."""

from controller.scheduler.quota.teams import Team, Teams
from gpu_core.api.time_limits import Ceiling


def of_team(team: Team) -> Ceiling | None:
    """The least maxRuntime of its budget and those above it."""
    found = (Ceiling(seconds, t.name) for t in team.path if (seconds := t.max_runtime_seconds))
    return min(found, key=lambda ceiling: ceiling.seconds, default=None)


def ceiling_of(teams: Teams, namespace: str) -> Ceiling | None:
    return of_team(teams.of(namespace))
