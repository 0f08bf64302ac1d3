"""Reads budgets and namespaces into teams. All who need to know a namespace's team ask here."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from controller.scheduler.quota import hierarchy
from controller.scheduler.quota.membership import Labels, Membership, Wanted
from controller.scheduler.quota.teams import NO_BUDGET, Fault, Team, linked
from gpu_core.api import budget, node_labels
from gpu_core.api.budget import Accepted
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import KubeObject, Unparsed
from gpu_core.runtime.steps import Steps, finish


def _by_type(gpus: Mapping[str, int] | None) -> dict[str, int]:
    return {node_labels.type_key(name): parts for name, parts in (gpus or {}).items()}


def _team_of(item: Unparsed) -> Team:
    """With the budget's own terms, and no namespaces yet."""
    name = item.key
    try:
        spec = budget.read_spec(item.spec, f"{budget.KIND} {name}")
    except InputError as error:
        # What it has still counts against its parent's limit.
        parent, fault = budget.parent_in(item.spec), Fault("Invalid", str(error))
        return Team(name, problem=fault.message, fault=fault, parent=parent)
    limit, guaranteed = spec.limit or budget.Limit(), spec.guaranteed or budget.Guarantee()
    return Team(
        name,
        guaranteed=spec.guaranteed_bytes,
        limit=limit.memory,
        gpu_limits=_by_type(limit.gpus),
        weight=spec.weight or 1,
        min_runtime_seconds=spec.min_runtime,
        mps_scope=spec.mps_scope,
        parent=spec.parent or "",
        guaranteed_gpus=+Counter(_by_type(guaranteed.gpus)),
        user_label=spec.user_label or "",
        max_runtime_seconds=spec.max_runtime,
        idle_after_seconds=spec.idle.after if spec.idle else None,
        suspend=spec.suspend,
        has_selector=spec.namespace_selector is not None,
    )


def _wanted_by(item: Unparsed, *, is_readable: bool = True) -> Wanted:
    age = (item.metadata.created_at, item.key)
    return Wanted(age, budget.namespaces_in(item.spec), budget.selector_in(item.spec), is_readable)


class Organisation:
    """Takes in budgets and namespaces one by one, and gives the teams that they make.

    `had` names the team in a namespace's GpuStanding, which is where it stays if budgets contend for it.
    """

    def __init__(self, had: Callable[[str], str] = lambda _: "") -> None:
        self._membership = Membership(had)
        self._written: dict[str, Team] = {}
        self._without_guarantee: set[str] = set()
        self._accepted: dict[str, Accepted] = {}
        self._teams: dict[str, Team] = {}
        self._are_terms_stale = False
        self._regrouped: set[str] = set()

    @property
    def has_selectors(self) -> bool:
        return self._membership.has_selectors

    @property
    def is_stale(self) -> bool:
        return self._are_terms_stale or bool(self._membership.unsettled or self._regrouped)

    def put_budget(self, item: Unparsed) -> None:
        name, team = item.key, _team_of(item)
        if name not in self._written and (accepted := budget.accepted_in(item.status)):
            self._accepted[name] = accepted
        self._written[name], self._are_terms_stale = team, True
        self._without_guarantee.discard(name)
        if not team.problem and "guaranteed" not in (item.spec or {}):
            self._without_guarantee.add(name)
        self._membership.put_budget(name, _wanted_by(item, is_readable=not team.problem))

    def remove_budget(self, name: str) -> None:
        self._written.pop(name, None)
        self._accepted.pop(name, None)
        self._without_guarantee.discard(name)
        self._membership.put_budget(name, None)
        self._are_terms_stale = True

    def put_namespace(self, name: str, labels: Labels | None) -> None:
        """None for one that has gone."""
        self._membership.put_namespace(name, labels)

    def follow_budget(self, old: Unparsed | None, new: Unparsed | None) -> None:
        if new and (old is None or old.spec != new.spec):
            self.put_budget(new)
        elif old and new is None:
            self.remove_budget(old.key)

    def follow_namespace(self, old: KubeObject | None, new: KubeObject | None) -> None:
        before, labels = (item.metadata.labels if item else None for item in (old, new))
        if (namespace := new or old) and before != labels:
            self.put_namespace(namespace.key, labels)

    def _check_terms(self) -> None:
        oldest_first = sorted(self._written.values(), key=lambda t: self._membership.age(t.name))
        self._teams = hierarchy.checked(oldest_first, self._without_guarantee, self._accepted)
        for name, team in self._teams.items():
            if not team.problem:
                self._accepted.pop(name, None)
                if team.parent:
                    self._accepted[name] = hierarchy.accepted_of(team)
        self._regrouped.update(self._teams)

    def changes(self) -> Steps[list[Team] | None]:
        """All the teams, oldest first, unless none has changed since the last call."""
        while self._membership.unsettled:
            yield from self._membership.settle(self._regrouped)
        if not self.is_stale:
            return None
        if self._are_terms_stale:
            self._are_terms_stale = False
            self._check_terms()
        for name in self._regrouped.intersection(self._teams):
            self._teams[name] = replace(
                self._teams[name],
                namespaces=self._membership.members(name),
                lost=self._membership.lost_by(name),
                accepted=self._accepted.get(name),
            )
        self._regrouped.clear()
        return list(self._teams.values())

    def teams(self) -> list[Team]:
        """All the teams, oldest first and linked to their parents, for a caller that keeps nobody waiting."""
        finish(self.changes())
        return list(linked(self._teams.values()).values())


def organisation_of(
    budgets: Iterable[Unparsed], labels: Mapping[str, Labels], had: Mapping[str, str]
) -> Organisation:
    organisation = Organisation(lambda namespace: had.get(namespace, ""))
    for name, found in labels.items():
        organisation.put_namespace(name, found)
    for item in budgets:
        organisation.put_budget(item)
    return organisation


def teams_of(
    budgets: Iterable[Unparsed], labels: Mapping[str, Labels] = {}, had: Mapping[str, str] = {}
) -> list[Team]:
    """The teams, oldest first. Selectors choose among the namespaces in `labels`.

    `had` has the team in each namespace's GpuStanding.
    """
    return organisation_of(budgets, labels, had).teams()


def limits_on(
    namespace: str,
    budgets: Iterable[Unparsed],
    labels: Mapping[str, Labels],
    had: Mapping[str, str],
) -> Team:
    """One namespace's team as in `teams_of`, for the limits on its path alone.

    This is asked for single pods, so it reads only the budgets that want the namespace, and their
    ancestors. Guarantees depend on the others too.
    """
    unread, read = {item.key: item for item in budgets}, []
    own, names = labels.get(namespace, {}), [had.get(namespace, "")]
    for name, item in unread.items():
        if namespace in (wanted := _wanted_by(item)).listed or wanted.selects(own):
            names.append(name)
    for name in names:
        if found := unread.pop(name, None):
            read.append(found)
            names.append(budget.parent_in(found.spec))
    return next((t for t in teams_of(read, labels, had) if namespace in t.namespaces), NO_BUDGET)
