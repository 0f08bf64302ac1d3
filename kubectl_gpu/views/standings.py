"""The teams and the queue, for a reader that has only what the controller has published."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from controller.engine import teams_of
from gpu_core.api.budget import BudgetStatus, Standing, TeamFigures, WaitingWorkload
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.quantity import MIB, stored_quantity

CLOSED_ROOM = "a GPU that its shares close to other teams counts in full"


class KnownTeam(NamedTuple):
    """A team as the reader sees it."""

    figures: TeamFigures
    namespaces: tuple[str, ...]
    """Those that the reader may know of."""


class InLine(NamedTuple):
    """A waiting workload, and whose it is."""

    namespace: str
    team: str
    workload: WaitingWorkload

    @property
    def pod_keys(self) -> list[str]:
        return [f"{self.namespace}/{pod}" for pod in self.workload.pods]


def teams_of_budgets(budgets: Iterable[Unparsed]) -> list[KnownTeam]:
    by_name = {item.key: item for item in budgets}
    found = []
    for team in sorted(teams_of(by_name.values()), key=lambda team: team.name):
        status = BudgetStatus.model_validate(by_name[team.name].status or {})
        found.append(KnownTeam(team.figures(status), team.namespaces))
    return found


def teams_of_standings(standings: Mapping[str, Standing]) -> list[KnownTeam]:
    """The teams, for a reader who may not list the budgets. `standings` is by namespace."""
    found: dict[str, KnownTeam] = {}
    for namespace, standing in sorted(standings.items()):
        if team := standing.team:
            others = found[team.name].namespaces if team.name in found else ()
            found[team.name] = KnownTeam(team, (*others, namespace))
    return [found[name] for name in sorted(found)]


def borrows_closed_room(team: TeamFigures) -> bool:
    """Whether it borrows more than it uses beyond its guarantee. Each figure is rounded to Mi."""
    used, guaranteed, borrowed = (
        int(stored_quantity(amount.memory or "0"))
        for amount in (team.used, team.guaranteed, team.borrowed)
    )
    return borrowed > max(0, used - guaranteed) + MIB


def limit_of(team: TeamFigures) -> str:
    parts = [f"{count} {name}" for name, count in (team.limit.gpus or {}).items()]
    return ", ".join(filter(None, (team.limit.memory, *parts))) or "none"


def line_of(standings: Mapping[str, Standing]) -> list[InLine]:
    """All who wait, in order. Those that waiting alone cannot help have no place, and come last."""
    entries = (
        InLine(namespace, standing.team.name if standing.team else "", workload)
        for namespace, standing in standings.items()
        for workload in standing.waiting
    )
    return sorted(
        entries, key=lambda e: (not e.workload.place, e.workload.place, e.namespace, e.workload.pod)
    )


def pods_left_out(standings: Iterable[Standing]) -> int:
    """How many waiting pods are not listed: a standing has only its first workloads."""
    return sum(s.waiting_pods - sum(len(w.pods) for w in s.waiting) for s in standings)
