"""Each team's figures, and what each namespace may know of them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from controller.scheduler.queue import waiting
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.queue.waiting import Waiter
from controller.scheduler.quota import costs
from controller.scheduler.quota.teams import Team, gpus_text
from controller.scheduler.state import ClusterState
from gpu_core.api import node_labels
from gpu_core.api.budget import (
    MAX_LISTED,
    Amount,
    BudgetStatus,
    Standing,
    TeamFigures,
    WaitingWorkload,
    quantity_of,
)
from gpu_core.api.reasons import Reason
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Condition
from gpu_core.runtime.steps import Steps

_MAX_NAMES = 5


@dataclass(frozen=True)
class Figures:
    team: Team
    used: costs.Cost
    waiting_pods: int
    kept_waiting: int
    """Workloads within the guarantee for which no room is being made."""
    is_overcommitted: bool

    @property
    def is_valid(self) -> bool:
        return not self.team.problem and not self.team.lost

    @property
    def is_guarantee_met(self) -> bool:
        return not self.kept_waiting and not self.is_overcommitted


@dataclass(frozen=True)
class Report:
    figures: Mapping[str, Figures]
    """By the team's name, the empty one included."""
    waiters: Sequence[Waiter]
    aside: Mapping[str, Reason]
    types: Collection[str]


def report(queue: PendingQueue, state: ClusterState) -> Steps[Report]:
    waiters, aside, teams = (yield from waiting.in_order(queue, state)), queue.aside(), state.teams
    pods = Counter(teams.of(key.partition("/")[0]).name for key in aside)
    kept: Counter[str] = Counter()
    for waiter in waiters:
        pods[waiter.team.name] += len(waiter.keys)
        if waiter.is_guaranteed and waiter.reason not in (
            Reason.MAKING_ROOM,
            Reason.NODE_COMING,
            Reason.QUOTA_EXCEEDED,
        ):
            kept[waiter.team.name] += 1
    models = state.snapshot.model_counts()
    usable = (model for model in models if not model.gpu.problem and not model.settings.cordoned)
    capacity = sum(costs.size_of(model) * models[model] for model in usable)
    is_short = sum(team.guaranteed for team in teams.all()) > capacity
    figures = {
        team.name: Figures(
            team,
            teams.used(team),
            pods[team.name],
            kept[team.name],
            is_short and team.guaranteed > 0,
        )
        for team in teams.all()
    }
    return Report(
        figures, waiters, aside, {node_labels.type_key(m.settings.gpu_type) for m in models}
    )


def _condition(kind: str, reason: str = "", message: str = "") -> Condition:
    """True unless there is a reason against it."""
    return Condition(
        type=kind, status=str(not reason), reason=reason or kind, message=printable(message)
    )


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:_MAX_NAMES])


def _validity(team: Team, *, names_others: bool) -> Condition:
    if team.problem:
        return _condition(
            "Valid", "Invalid", f"{team.problem}. Its namespaces get no new GPUs until then."
        )
    if team.lost:
        others = (
            f"GpuBudget {_some(set(team.lost.values()))}" if names_others else "an older budget"
        )
        text = (
            f"spec.namespaces: {_some(team.lost)} belongs to {others}; take it out of one of them"
        )
        return _condition("Valid", "Overlap", text)
    return _condition("Valid")


def _guarantee(figures: Figures) -> Condition:
    if figures.kept_waiting:
        text = f"{figures.kept_waiting} of its workloads are within the guarantee and cannot start"
        return _condition("GuaranteeMet", "Waiting", f"{text}; `kubectl gpu queue` says why")
    if figures.is_overcommitted:
        text = (
            "all budgets together guarantee more than the usable GPUs have; lower some, or add GPUs"
        )
        return _condition("GuaranteeMet", "Overcommitted", text)
    return _condition("GuaranteeMet")


def _names(team: Team, types: Collection[str], namespaces: Collection[str]) -> Condition:
    """A misspelt name would otherwise be a limit that silently holds nothing."""
    if unknown := [name for name in team.gpu_limits if name not in types]:
        text = f"spec.limit.gpus: no GPU has the type {_some(unknown)}; the types here are {_some(types)}"
        return _condition("NamesFound", "UnknownType", text)
    if missing := [name for name in team.namespaces if name not in namespaces]:
        text = f"spec.namespaces: {_some(missing)} does not exist; create it, or correct the name"
        return _condition("NamesFound", "UnknownNamespace", text)
    return _condition("NamesFound")


def _gpus(parts: Mapping[str, int]) -> dict[str, str] | None:
    return {name: gpus_text(amount) for name, amount in parts.items()} or None


def budget_status(
    figures: Figures,
    types: Collection[str],
    namespaces: Collection[str],
    *,
    names_others: bool = True,
) -> BudgetStatus:
    team, used = figures.team, figures.used
    return BudgetStatus(
        used=Amount(memory=quantity_of(used.memory), gpus=_gpus(used.gpus)),
        borrowed=Amount(memory=quantity_of(team.borrowed(used.memory))),
        waiting_pods=figures.waiting_pods,
        conditions=(
            _validity(team, names_others=names_others),
            _guarantee(figures),
            _names(team, types, namespaces),
        ),
    )


def team_figures(team: Team, status: BudgetStatus) -> TeamFigures:
    limit = None if team.limit is None else quantity_of(team.limit)
    return TeamFigures(
        **dict(status),
        name=team.name,
        guaranteed=Amount(memory=quantity_of(team.guaranteed)),
        limit=Amount(memory=limit, gpus=_gpus(team.gpu_limits)),
        weight=team.weight,
    )


def _entry(waiter: Waiter) -> WaitingWorkload:
    names, first = [key.partition("/")[2] for key in waiter.keys], waiter.first
    node, gpus = waiter.eq_class.nearest or (None, ())
    if waiter.reservation and (spots := waiter.reservation.spots):
        node, gpus = spots[0].node, tuple(dict.fromkeys(gpu for gpu, _ in spots[0].shares))
    created = first.pod.metadata.creation_timestamp if first.pod else None
    return WaitingWorkload(
        pod=names[0],
        gang=tuple(names) if waiter.eq_class.is_gang else (),
        place=waiter.place,
        place_in_team=waiter.place_in_team,
        within_guarantee=waiter.is_guaranteed,
        priority=first.priority,
        since=(created or datetime.fromtimestamp(0, UTC)).isoformat(),
        reason=waiter.reason,
        cost=quantity_of(waiter.memory) if waiter.memory else None,
        reservations=waiter.reservation is not None,
        node=node,
        gpus=gpus,
        new_node=printable(waiter.news.text) if waiter.news else None,
    )


def standings(found: Report, namespaces: Collection[str]) -> Steps[dict[str, Standing]]:
    """For each namespace that exists, and has a budget or pods that wait."""
    entries: dict[str, list[WaitingWorkload]] = {}
    pods: Counter[str] = Counter()
    for waiter in found.waiters:
        namespace = waiter.eq_class.scheduling_key.namespace
        pods[namespace] += len(waiter.keys)
        if len(listed := entries.setdefault(namespace, [])) < MAX_LISTED:
            listed.append(_entry(waiter))
            yield
    for key, reason in found.aside.items():
        namespace, _, name = key.partition("/")
        pods[namespace] += 1
        if len(listed := entries.setdefault(namespace, [])) < MAX_LISTED:
            listed.append(WaitingWorkload(pod=name, place=0, place_in_team=0, reason=reason))
    teams: dict[str, TeamFigures] = {}
    for figures in found.figures.values():
        if figures.team.name:
            status = budget_status(figures, found.types, namespaces, names_others=False)
            teams |= dict.fromkeys(figures.team.namespaces, team_figures(figures.team, status))
            yield
    return {
        name: Standing(
            team=teams.get(name), waiting=tuple(entries.get(name, ())), waiting_pods=pods[name]
        )
        for name in dict.fromkeys((*entries, *teams))
        if name in namespaces
    }
