"""The teams and the queue, for a reader that has only what the controller has published."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from controller.engine import Team
from gpu_core.api.budget import Amount, BudgetStatus, Standing, TeamFigures, Terms, WaitingWorkload
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.quantity import MIB, stored_quantity

CLOSED_ROOM = "a GPU that its shares close to other teams counts in full"


class KnownTeam(NamedTuple):
    """A team as the reader sees it."""

    figures: TeamFigures
    namespaces: tuple[str, ...]
    """Those that the reader may know of."""
    shows_use: bool = True
    """False for a tenant's department, of which they see only the terms."""

    @property
    def path(self) -> tuple[str, ...]:
        """The names from the top of its tree down to its own."""
        return (*(terms.name for terms in self.figures.above), self.figures.name)

    def with_waiting(self, pods: int) -> "KnownTeam":
        return self._replace(figures=self.figures.model_copy(update={"waiting_pods": pods}))


class InLine(NamedTuple):
    """A waiting workload, and whose it is."""

    namespace: str
    workload: WaitingWorkload

    @property
    def pod_keys(self) -> list[str]:
        return [f"{self.namespace}/{pod}" for pod in self.workload.pods]


def _as_tree(teams: Iterable[KnownTeam]) -> list[KnownTeam]:
    """Each department is followed by those under it, by name."""
    return sorted(teams, key=lambda team: team.path)


def teams_of_budgets(
    teams: Iterable[Team], budgets: Mapping[str, Unparsed], published: Mapping[str, str]
) -> list[KnownTeam]:
    """`published` has the team of each namespace whose labels the reader may not see."""
    selected: dict[str, list[str]] = {}
    for namespace, name in sorted(published.items()):
        selected.setdefault(name, []).append(namespace)
    found = []
    for team in teams:
        figures = team.figures(BudgetStatus.model_validate(budgets[team.name].status or {}))
        more = selected.get(team.name, ()) if team.has_selector else ()
        found.append(KnownTeam(figures, tuple(dict.fromkeys((*team.namespaces, *more)))))
    return _as_tree(found)


def teams_of_standings(standings: Mapping[str, Standing]) -> list[KnownTeam]:
    """The teams, for a reader who may not list the budgets. `standings` is by namespace."""
    own: dict[str, KnownTeam] = {}
    departments: dict[str, KnownTeam] = {}
    for namespace, standing in sorted(standings.items()):
        if team := standing.team:
            others = own[team.name].namespaces if team.name in own else ()
            own[team.name] = KnownTeam(team, (*others, namespace))
            for level, terms in enumerate(team.above):
                figures = TeamFigures(**dict(terms), above=team.above[:level])
                departments[terms.name] = KnownTeam(figures, (), shows_use=False)
    return _as_tree((departments | own).values())


def with_departments(chosen: Iterable[KnownTeam], known: Iterable[KnownTeam]) -> list[KnownTeam]:
    names = {name for team in chosen for name in team.path}
    return [team for team in known if team.figures.name in names]


def borrows_closed_room(team: TeamFigures) -> bool:
    """Whether it borrows more than it uses beyond its guarantee. Each figure is rounded to Mi."""
    used, guaranteed, borrowed = (
        int(stored_quantity(amount.memory or "0"))
        for amount in (team.used, team.guaranteed, team.borrowed)
    )
    # Guaranteed memory does not cover the GPUs that others are guaranteed by type.
    return borrowed > (used if team.borrowed.gpus else max(0, used - guaranteed)) + MIB


def _parts_of(amount: Amount) -> list[str]:
    by_type = [f"{count} {name}" for name, count in (amount.gpus or {}).items()]
    return [amount.memory, *by_type] if amount.memory else by_type


def limit_of(terms: Terms) -> str:
    return ", ".join(_parts_of(terms.limit)) or "none"


def limits_of(terms: Terms) -> str:
    """With that on time."""
    time = [f"{terms.max_runtime} per pod"] if terms.max_runtime else []
    return ", ".join([*_parts_of(terms.limit), *time]) or "none"


def guarantee_of(terms: Terms) -> str:
    """Its parts add up, where a limit's each hold alone."""
    return " + ".join(part for part in _parts_of(terms.guaranteed) if part != "0") or "0"


def use_by_type(team: TeamFigures) -> str:
    """Its use of each type that it is guaranteed or limited by."""
    named = {**(team.guaranteed.gpus or {}), **(team.limit.gpus or {})}
    by_type = [f"{count} {name}" for name, count in (team.used.gpus or {}).items() if name in named]
    return ", ".join(by_type)


def limits_above(team: TeamFigures) -> list[str]:
    return [
        f"it shares the limit of {terms.name} with the rest of that department: {limit_of(terms)}"
        for terms in reversed(team.above)
        if _parts_of(terms.limit)
    ]


def line_of(standings: Mapping[str, Standing]) -> list[InLine]:
    """All who wait, in order. Those that waiting alone cannot help have no place, and come last."""
    entries = (
        InLine(namespace, workload)
        for namespace, standing in standings.items()
        for workload in standing.waiting
    )
    return sorted(
        entries, key=lambda e: (not e.workload.place, e.workload.place, e.namespace, e.workload.pod)
    )


def pods_left_out(standings: Iterable[Standing]) -> int:
    """How many waiting pods are not listed: a standing has only its first workloads."""
    return sum(s.waiting_pods - sum(len(w.pods) for w in s.waiting) for s in standings)


def waiting_by_team(teams: Iterable[KnownTeam], by_namespace: Mapping[str, int]) -> Counter[str]:
    """A department's count includes the teams under it."""
    found = Counter[str]()
    for team in teams:
        for name in team.path:
            found[name] += sum(by_namespace.get(namespace, 0) for namespace in team.namespaces)
    return found
