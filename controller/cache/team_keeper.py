"""Keeps the scheduler's teams in step with the budgets and the namespaces' labels."""

import dataclasses
from collections.abc import Iterable, Mapping

from controller.cache.watches import Watches
from controller.scheduler import events
from controller.scheduler.quota.organisation import Organisation
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from gpu_core.api.budget import team_in
from gpu_core.client.informer import Index
from gpu_core.k8s.objects import KubeObject, Unparsed
from gpu_core.runtime.steps import Steps

_TERMS = [f.name for f in dataclasses.fields(Team) if f.name not in ("namespaces", "lost")]


def _terms(team: Team | None) -> object:
    return team and [getattr(team, name) for name in _TERMS]


def _with_descendants(names: Iterable[str], teams: Mapping[str, Team]) -> set[str]:
    found = set(names)
    while more := {team.name for team in teams.values() if team.parent in found} - found:
        found |= more
    return found


class TeamKeeper:
    """Handlers only take a change in, and `refresh` hands the outcome on. So a burst is told once."""

    def __init__(self, watches: Watches, state: ClusterState) -> None:
        self._watches = watches
        self._state = state
        self._organisation = Organisation(lambda name: team_in(watches.standings.items, name))
        self._last: dict[str, Team] = {}
        self._pods_with_claims = Index(
            watches.pods, lambda pod: [pod.metadata.namespace] if pod.spec.resource_claims else ()
        )
        watches.budgets.subscribe(self._on_budget)
        watches.namespaces.subscribe(self._on_namespace)

    def _on_budget(self, old: Unparsed | None, new: Unparsed | None) -> None:
        self._organisation.follow_budget(old, new)
        self._note()

    def _on_namespace(self, old: KubeObject | None, new: KubeObject | None) -> None:
        self._organisation.follow_namespace(old, new)
        self._note()

    def _note(self) -> None:
        if self._organisation.is_stale:
            self._state.events.publish(events.SnapshotStale())

    def knows(self, namespace: str) -> bool:
        """False while a selector could take a namespace of which the watch has not told us yet."""
        return namespace in self._watches.namespaces.items or not self._organisation.has_selectors

    def has_pods(self, namespace: str) -> bool:
        """Whether any of its pods has a claim."""
        return bool(self._pods_with_claims.count(namespace))

    def _is_idle(self, namespace: str) -> bool:
        return not (self.has_pods(namespace) or self._state.quota.counts(namespace))

    def refresh(self) -> Steps[None]:
        if not self._organisation.is_stale:
            return
        if (found := (yield from self._organisation.changes())) is None:
            return
        old, new = self._last, {team.name: team for team in found}
        self._last = new
        other_terms = {
            name for name in {*old, *new} if _terms(old.get(name)) != _terms(new.get(name))
        }
        # A parent's terms bind its children's pods too.
        affected = _with_descendants(other_terms, new)
        touched = set[str]()
        for name in {*old, *new}:
            before, after = (
                teams[name].namespaces if name in teams else () for teams in (old, new)
            )
            if name in affected:
                touched.update(before, after)
            elif before != after:
                touched |= set(before).symmetric_difference(after)
        # Most namespaces that come or go have no GPUs, and are no reason to try every waiting pod again.
        if not other_terms and all(map(self._is_idle, touched)):
            self._state.teams.regroup_idle(found)
        else:
            self._state.teams.set(found)
        self._state.events.publish(events.TeamsRead(frozenset(touched)))
