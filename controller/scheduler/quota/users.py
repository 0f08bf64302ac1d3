"""Who a pod's user is."""

from controller.scheduler.placement.pod_rules import Labels
from controller.scheduler.quota.teams import Team, Teams


def label_of(teams: Teams, team: Team) -> str:
    """The `userLabel` of the team, or else of the nearest one above it that has one."""
    for _ in teams.budgeted:
        if team.user_label or not team.parent:
            break
        team = teams.named(team.parent)
    return team.user_label


def user_of(teams: Teams, namespace: str, labels: Labels) -> str:
    """For a `Workload` or a `PlacedPod`. The name means something only within the pod's team.

    A pod without the label belongs to its namespace's user, whose name no label's value can be.
    """
    return labels.get(label_of(teams, teams.of(namespace))) or f"namespace/{namespace}"
