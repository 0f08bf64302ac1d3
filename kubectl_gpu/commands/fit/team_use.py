"""What a workload's team, and each department above it, would use."""

from controller.engine import Account
from gpu_core.api.budget import TeamFigures
from kubectl_gpu.views import standings


def _figures(account: Account | None) -> list[TeamFigures]:
    """The team's, and then its departments' from the nearest up."""
    levels = reversed(account.levels) if account and account.team.name else ()
    return [level.team.figures(level.status()) for level in levels]


def _as_data(team: TeamFigures) -> dict[str, object]:
    return {
        "name": team.name,
        "wouldUse": team.used.memory,
        "wouldBorrow": team.borrowed.memory,
        "guaranteed": team.guaranteed.memory,
        "limit": team.limit.memory,
        "wouldUseGpus": team.used.gpus or {},
        "guaranteedGpus": team.guaranteed.gpus or {},
        "limitGpus": team.limit.gpus or {},
    }


def as_data(account: Account | None) -> dict[str, object] | None:
    found = list(map(_as_data, _figures(account)))
    return found[0] | {"departments": found[1:]} if found else None


def _use(team: TeamFigures) -> str:
    terms = f"guaranteed: {standings.guarantee_of(team)}; limit: {standings.limit_of(team)}"
    of_which = f", of which {by_type}" if (by_type := standings.use_by_type(team)) else ""
    return f"{team.name} would use {team.used.memory}{of_which} ({terms})"


def lines(cost: str, account: Account | None) -> list[str]:
    if not (found := _figures(account)):
        return [f"cost: {cost}"]
    team, *departments = found
    said = [f"cost: {cost}; team {_use(team)}"]
    # Its pods could then be reclaimed, though the team's use reads as within its guarantee.
    if standings.borrows_closed_room(team):
        said.append(f"the team would borrow {team.borrowed.memory}, as {standings.CLOSED_ROOM}")
    elif team.borrowed.gpus and team.guaranteed.memory != "0":
        types = ", ".join(f"{count} {name}" for name, count in team.borrowed.gpus.items())
        said.append(f"the team would borrow {types}")
    return [*said, *(f"department {_use(above)}" for above in departments)]
