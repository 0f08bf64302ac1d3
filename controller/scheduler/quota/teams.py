"""The teams that budgets make of namespaces, and what each one uses."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from gpu_core.api import budget, node_labels
from gpu_core.api.budget import PARTS_PER_GPU, quantity_of
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Unparsed


@dataclass(frozen=True, eq=False)
class Team:
    name: str
    """Its budget's. Empty for the team of all the namespaces that have none."""
    namespaces: tuple[str, ...] = ()
    guaranteed: int = 0
    limit: int | None = None
    gpu_limits: Mapping[str, int] = field(default_factory=dict)
    weight: int = 1
    min_runtime_seconds: float = 0
    problem: str | None = None
    """Why its budget cannot be read. Its claims then wait, and other teams leave its pods alone."""
    lost: Mapping[str, str] = field(default_factory=dict)
    """The namespaces that it names and older budgets have, each with that budget's name."""

    @property
    def has_limit(self) -> bool:
        return self.limit is not None or bool(self.gpu_limits)

    def covers(self, memory: int) -> bool:
        """Whether using this much is within its guarantee."""
        return self.guaranteed > 0 and memory <= self.guaranteed

    def borrowed(self, memory: int) -> int:
        return max(0, memory - self.guaranteed)

    def weighted_share(self, memory: int) -> float:
        """What it would have borrowed, over its weight. Lending keeps this level between teams."""
        return self.borrowed(memory) / self.weight

    def affords(self, used: Cost, cost: Cost) -> bool:
        return not self.has_limit or self._excess(used, cost) is None

    def _excess(self, used: Cost, cost: Cost) -> str | None:
        if self.limit is not None and cost.memory > 0 and used.memory + cost.memory > self.limit:
            needed, taken, most = map(quantity_of, (cost.memory, used.memory, self.limit))
            return f"limit.memory: needs {needed}; {taken} of {most} is used or held"
        for name, parts in cost.gpus.items():
            limit, in_use = self.gpu_limits.get(name), used.gpus.get(name, 0)
            if limit is not None and parts > 0 and in_use + parts > limit:
                needed, taken, most = map(gpus_text, (parts, in_use, limit))
                return f"limit.gpus.{name}: needs {needed}; {taken} of {most} is used or held"
        return None

    def refusal(self, used: Cost, cost: Cost) -> NoFit | None:
        excess = self._excess(used, cost)
        return NoFit(Reason.BUDGET_LIMIT, (f"GpuBudget {self.name}: {excess}",)) if excess else None


NO_BUDGET = Team("")


def gpus_text(parts: int) -> str:
    return f"{parts / PARTS_PER_GPU:.3f}".rstrip("0").rstrip(".")


def _team_of(item: Unparsed) -> Team:
    name, namespaces = item.key, budget.namespaces_in(item.spec)
    try:
        spec = budget.read_spec(item.spec, f"{budget.KIND} {name}")
    except InputError as error:
        return Team(name, namespaces, problem=str(error))
    limit = spec.limit or budget.Limit()
    return Team(
        name,
        namespaces,
        spec.guaranteed_bytes,
        limit.memory,
        {node_labels.type_key(key): parts for key, parts in (limit.gpus or {}).items()},
        spec.weight or 1,
        spec.min_runtime or 0,
    )


def _age(item: Unparsed) -> tuple[float, str]:
    return item.metadata.created_at, item.key


class Reader:
    """Makes teams of budgets, and reads again only those that have changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, Team]] = {}

    def teams_of(self, budgets: Iterable[Unparsed]) -> list[Team]:
        """A namespace that several budgets name belongs to the oldest."""
        known, self._known = self._known, {}
        teams, owners = [], dict[str, str]()
        for item in sorted(budgets, key=_age):
            spec, team = known.get(item.key) or (item.spec, _team_of(item))
            team = team if spec == item.spec else _team_of(item)
            self._known[item.key] = item.spec, team
            if lost := {name: owners[name] for name in team.namespaces if name in owners}:
                kept = tuple(name for name in team.namespaces if name not in lost)
                team = dataclasses.replace(team, namespaces=kept, lost=lost)
            owners |= dict.fromkeys(team.namespaces, team.name)
            teams.append(team)
        return teams


class _Sums:
    """Costs by namespace, and the same added up by team."""

    def __init__(self) -> None:
        self.by_namespace: dict[str, Cost] = {}
        self.by_team: dict[str, Cost] = {}

    def add(self, namespace: str, team: str, cost: Cost) -> None:
        if (total := self.by_namespace.pop(namespace, FREE) + cost) != FREE:
            self.by_namespace[namespace] = total
        self.by_team[team] = self.by_team.get(team, FREE) + cost


class Teams:
    """Use follows the shares in the snapshot, so a claim counts once however it came to be there."""

    def __init__(self) -> None:
        self.budgeted: dict[str, Team] = {}
        self._by_namespace: dict[str, Team] = {}
        self._used, self._held = _Sums(), _Sums()
        self.eased: set[str] = set()
        """The teams that use or hold less than they did, until taken from here."""
        self.redrawn = False
        """The budgets have changed, until reset."""

    def set_budgets(self, teams: Iterable[Team]) -> None:
        self.budgeted = {team.name: team for team in teams}
        self._by_namespace = {n: team for team in self.budgeted.values() for n in team.namespaces}
        for sums in (self._used, self._held):
            known, sums.by_namespace, sums.by_team = sums.by_namespace, {}, {}
            for namespace, cost in known.items():
                sums.add(namespace, self.of(namespace).name, cost)
        self.redrawn = True

    def all(self) -> list[Team]:
        return [*self.budgeted.values(), NO_BUDGET]

    def of(self, namespace: str) -> Team:
        return self._by_namespace.get(namespace, NO_BUDGET)

    def named(self, name: str) -> Team:
        return self.budgeted.get(name, NO_BUDGET)

    def in_use(self, team: Team) -> list[str]:
        """Those of its namespaces that have GPUs."""
        named = self._used.by_namespace if team is NO_BUDGET else team.namespaces
        return [name for name in named if self.of(name) is team]

    def used(self, team: Team) -> Cost:
        return self._used.by_team.get(team.name, FREE)

    def held(self, team: Team) -> Cost:
        return self._held.by_team.get(team.name, FREE)

    def on_booking(self, before: NodeState | None, after: NodeState | None) -> None:
        for namespace, cost in costs.between(before, after).items():
            self._add(self._used, namespace, cost)

    def add_held(self, namespace: str, cost: Cost) -> None:
        self._add(self._held, namespace, cost)

    def _add(self, sums: _Sums, namespace: str, cost: Cost) -> None:
        team = self.of(namespace)
        sums.add(namespace, team.name, cost)
        if team is not NO_BUDGET and min(cost.memory, *cost.gpus.values(), 0) < 0:
            self.eased.add(team.name)
