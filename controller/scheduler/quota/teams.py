"""The teams that budgets make of namespaces."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.events import BudgetsChanged, Events
from controller.scheduler.quota.costs import FREE, Cost
from gpu_core.api.budget import (
    PARTS_PER_GPU,
    Accepted,
    Amount,
    BudgetStatus,
    TeamFigures,
    Terms,
    quantity_of,
)
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.share import Scope
from gpu_core.k8s import duration


class Fault(NamedTuple):
    """Why a budget is not valid."""

    reason: str
    message: str
    """It names no budget but this one and those above it."""


@dataclass(eq=False)
class Team:
    """The namespaces of one GpuBudget, with its guarantee and its limits."""

    name: str
    """Its budget's. Empty for the team of all the namespaces that have none."""
    namespaces: tuple[str, ...] = ()
    guaranteed: int = 0
    limit: int | None = None
    gpu_limits: Mapping[str, int] = field(default_factory=dict)
    weight: int = 1
    min_runtime_seconds: float | None = None
    mps_scope: Scope | None = None
    problem: str | None = None
    """Why its terms cannot be known. Its claims then wait, and other teams leave its pods alone."""
    lost: Mapping[str, str] = field(default_factory=dict)
    """The namespaces that it wants and does not have, each with another budget that wants it."""
    parent: str = ""
    """The name of the team above it, if it has one."""
    guaranteed_gpus: Mapping[str, int] = field(default_factory=dict)
    """By type, in millionths of a GPU. `guaranteed` is in bytes, and comes on top."""
    user_label: str = ""
    max_runtime_seconds: float | None = None
    idle_after_seconds: float | None = None
    suspend: bool | None = None
    above: "Team | None" = field(default=None, repr=False)
    """Its parent. `Teams` fills this in, and the next."""
    children: tuple["Team", ...] = field(default=(), repr=False)
    """Their terms. `Teams.named` has each as it is linked."""
    fault: Fault | None = None
    """A team with a problem has one, and so has a parent whose children have asked for too much."""
    accepted: Accepted | None = None
    has_selector: bool = False

    def take_namespaces(self, of: "Team") -> None:
        """The one change that leaves it the same team."""
        for level in (self, self.levels[-1]):
            level._rehouse(of)

    def _rehouse(self, of: "Team") -> None:
        self.namespaces, self.lost = of.namespaces, of.lost

    @functools.cached_property
    def path(self) -> tuple["Team", ...]:
        """From the root of its tree down to itself."""
        return (*self.above.path, self) if self.above else (self,)

    @functools.cached_property
    def levels(self) -> tuple["Team", ...]:
        """What its pods count for: its path, and in a parent its own namespaces as one more child.

        They have the part of its guarantee that no child has, and a name that no budget can have.
        """
        if not self.children:
            return self.path
        memory, gpus = guaranteed_to(self.children)
        own = Team(
            f"{self.name}/",
            self.namespaces,
            self.guaranteed - memory,
            guaranteed_gpus=Counter(self.guaranteed_gpus) - gpus,
            above=self,
        )
        return (*self.path, own)

    @functools.cached_property
    def limited(self) -> tuple["Team", ...]:
        """Those on its path that set a limit, the nearest first."""
        return tuple(t for t in reversed(self.path) if t.limit is not None or t.gpu_limits)

    @property
    def has_limit(self) -> bool:
        """Its own, or an ancestor's."""
        return bool(self.limited)

    @functools.cached_property
    def has_guarantee(self) -> bool:
        """Its own, or an ancestor's."""
        return any(team.guaranteed or team.guaranteed_gpus for team in self.path)

    def shared_levels(self, other: "Team") -> int:
        """How many of their `levels` two teams have in common. At that index their paths part."""
        if self.path[0].name != other.path[0].name:
            return 0
        count = 0
        for mine, theirs in zip(self.levels, other.levels, strict=False):
            if mine.name != theirs.name:
                break
            count += 1
        return count

    def shares_a_limit_with(self, other: "Team") -> bool:
        return bool(self.limited) and self.shared_levels(other) >= len(self.limited[-1].path)

    def may_buy_for(self, used: Cost) -> bool:
        """Whether its limits cover the devices that it would close, rounded up as a guarantee is."""
        if self.limit is not None and used.against(self.limit) > self.limit:
            return False
        for name, limit in self.gpu_limits.items():
            closed = {d.parts: n for d, n in used.closed.devices.items() if d.gpu_type == name}
            if closed and sum(parts * n for parts, n in closed.items()) - max(closed) >= limit:
                return False
        return True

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
        """Which of its own limits `cost` would pass, on top of `used`."""
        excess = self._excess(used, cost) if self.has_limit else None
        return NoFit(Reason.BUDGET_LIMIT, (f"GpuBudget {self.name}: {excess}",)) if excess else None

    def too_large(self, cost: Cost) -> NoFit | None:
        """Which limit on its path `cost` would pass even with nothing used."""
        return next(filter(None, (team.refusal(FREE, cost) for team in self.limited)), None)

    @functools.cached_property
    def terms(self) -> Terms:
        limit = None if self.limit is None else quantity_of(self.limit)
        return Terms(
            name=self.name,
            guaranteed=Amount(
                memory=quantity_of(self.guaranteed), gpus=gpus_by_type(self.guaranteed_gpus)
            ),
            limit=Amount(memory=limit, gpus=gpus_by_type(self.gpu_limits)),
            weight=self.weight,
            max_runtime=duration.exact(most) if (most := self.max_runtime_seconds) else None,
        )

    def figures(self, status: BudgetStatus) -> TeamFigures:
        """Its terms and its status together, as a tenant is shown them."""
        above = tuple(team.terms for team in self.path[:-1])
        return TeamFigures(**dict(status) | {"accepted": None}, **dict(self.terms), above=above)


NO_BUDGET = Team("")


def gpus_text(parts: int) -> str:
    return f"{parts / PARTS_PER_GPU:.3f}".rstrip("0").rstrip(".")


def gpus_by_type(parts: Mapping[str, int]) -> dict[str, str] | None:
    return {name: gpus_text(amount) for name, amount in parts.items()} or None


def guaranteed_to(teams: Iterable[Team]) -> tuple[int, Counter[str]]:
    """Their memory together, and their GPUs by type."""
    memory, gpus = 0, Counter[str]()
    for team in teams:
        memory += team.guaranteed
        gpus.update(team.guaranteed_gpus)
    return memory, gpus


def _with_children(team: Team, by_parent: Mapping[str, list[Team]]) -> Team:
    """A parent is guaranteed at least what its children are."""
    if not (children := [_with_children(t, by_parent) for t in by_parent.get(team.name, ())]):
        return team
    memory, gpus = guaranteed_to(children)
    return dataclasses.replace(
        team,
        guaranteed=max(team.guaranteed, memory),
        guaranteed_gpus=Counter(team.guaranteed_gpus) | gpus,
        children=tuple(children),
    )


def _with_descendants(team: Team) -> Iterator[Team]:
    """Each is linked to its parent, and has that one's terms where it sets none."""
    yield team
    for child in team.children:
        least = child.min_runtime_seconds
        yield from _with_descendants(
            dataclasses.replace(
                child,
                above=team,
                min_runtime_seconds=team.min_runtime_seconds if least is None else least,
                mps_scope=child.mps_scope or team.mps_scope,
                idle_after_seconds=child.idle_after_seconds or team.idle_after_seconds,
                suspend=team.suspend if child.suspend is None else child.suspend,
            )
        )


def linked(teams: Iterable[Team]) -> dict[str, Team]:
    """By name, in the same order."""
    found, by_parent = {team.name: team for team in teams}, dict[str, list[Team]]()
    for team in found.values():
        by_parent.setdefault(team.parent if team.parent in found else "", []).append(team)
    for root in by_parent.get("", ()):
        found |= {team.name: team for team in _with_descendants(_with_children(root, by_parent))}
    return found


class Teams:
    """Which team each namespace is in."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self.budgeted: dict[str, Team] = {}
        self._by_namespace: dict[str, Team] = {}

    def set(self, teams: Iterable[Team]) -> None:
        self.budgeted = linked(teams)
        self._by_namespace = {n: team for team in self.budgeted.values() for n in team.namespaces}
        self._events.publish(BudgetsChanged())

    def regroup_idle(self, teams: Iterable[Team]) -> None:
        """As `set`, where only namespaces that neither have nor want GPUs have changed their team."""
        for team in teams:
            self.budgeted[team.name].take_namespaces(team)
        self._by_namespace = {n: team for team in self.budgeted.values() for n in team.namespaces}

    def all(self) -> list[Team]:
        return [*self.budgeted.values(), NO_BUDGET]

    def of(self, namespace: str) -> Team:
        return self._by_namespace.get(namespace, NO_BUDGET)

    def named(self, name: str) -> Team:
        return self.budgeted.get(name, NO_BUDGET)

    def below(self, team: Team) -> list[Team]:
        """The levels right under it: its children, and then its own namespaces."""
        children = [self.budgeted.get(child.name, child) for child in team.children]
        return [*children, team.levels[-1]] if children else []

    def under(self, team: Team) -> Iterator[Team]:
        """The team and all its descendants."""
        yield team
        for child in team.children:
            yield from self.under(self.budgeted.get(child.name, child))
