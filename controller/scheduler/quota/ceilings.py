"""The most time that budgets allow a pod."""

from controller.scheduler.quota.teams import Teams
from gpu_core.api.time_limits import Ceiling


def ceiling_of(teams: Teams, namespace: str) -> Ceiling | None:
    """The least maxRuntime of the namespace's budget and those above it."""
    team, seen, found = teams.of(namespace), set[str](), []
    while team.name and team.name not in seen:
        seen.add(team.name)
        if team.max_runtime_seconds is not None:
            found.append(Ceiling(team.max_runtime_seconds, team.name))
        team = teams.named(team.parent)
    return min(found, key=lambda ceiling: ceiling.seconds, default=None)
