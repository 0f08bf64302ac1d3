"""Works out how each team stands, and what its GpuBudget and its namespaces' GpuStandings should say."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from controller.engine import LiveEngine
from controller.scheduler.queue import order
from controller.scheduler.queue.order import QueuePlace
from controller.scheduler.quota import ceilings, faults, users
from controller.scheduler.quota.accounts import Account
from controller.scheduler.quota.shortfalls import Shortfall, Shortfalls
from controller.scheduler.quota.teams import Team
from gpu_core.api import node_labels, suspension
from gpu_core.api.budget import (
    MAX_LISTED,
    BudgetStatus,
    MaxRuntime,
    Standing,
    TeamFigures,
    WaitingWorkload,
    quantity_of,
)
from gpu_core.api.past_borrowing import PastBorrowing
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Condition
from gpu_core.runtime.steps import Steps

_UNDER_WAY = (Reason.MAKING_ROOM, Reason.NODE_COMING)
_MAX_HOLDS = 256
"""In one GpuStanding, which must stay well within the size that etcd stores."""


@dataclass(frozen=True)
class Figures:
    """How one team stands."""

    team: Team
    account: Account
    waiting_pods: int
    """These two include the teams under it."""
    own_waiting_pods: int
    kept_waiting: Sequence[NoFit]
    """Of the workloads within the guarantee that are late, or for which nothing is under way."""
    is_late: bool
    shortfall: Shortfall | None
    waiting_since: float | None
    past: PastBorrowing | None
    own_past: PastBorrowing | None

    @property
    def is_valid(self) -> bool:
        return not self.team.fault and not self.team.lost

    @property
    def is_guarantee_met(self) -> bool:
        return not self.kept_waiting and not self.shortfall


@dataclass(frozen=True)
class Report:
    """How all teams stand, and who waits."""

    figures: Mapping[str, Figures]
    """By the team's name, the empty one included."""
    places: Sequence[QueuePlace]
    aside: Mapping[str, Reason]
    types: Collection[str]
    valid_until: float
    """When the next workload's deadline passes, or past borrowing may have changed the order."""


def report(engine: LiveEngine) -> Steps[Report]:
    state, teams = engine.state, engine.state.teams
    places = yield from order.in_order(engine.queue.classes(), engine.queue.node_news, state)
    aside = dict(engine.cache.pods.set_aside)
    pods = Counter(teams.of(key.partition("/")[0]).name for key in aside)
    kept, late = dict[str, list[NoFit]](), set[str]()
    now = engine.cache.clock.seconds()
    valid_until = state.history.next_look(now) if places else math.inf
    for place in places:
        eq_class, first, keys, no_fit = place.waiter
        name = teams.of(eq_class.namespace).name
        pods[name] += len(keys)
        # A ResourceQuota is the administrator's other word on what the team may have.
        if not place.is_guaranteed or no_fit.reason is Reason.QUOTA_EXCEEDED:
            continue
        if (due_at := state.deadlines.of(name, first.waiting_since, now).at) <= now:
            late.add(name)
        else:
            valid_until = min(valid_until, due_at)
        if due_at <= now or no_fit.reason not in _UNDER_WAY:
            kept.setdefault(name, []).append(no_fit)
    shortfalls = Shortfalls(teams.all(), state.quota.entitlements.capacity)
    figures = {
        team.name: Figures(
            team,
            state.quota.of_subtree(team),
            sum(pods[below.name] for below in teams.under(team)),
            pods[team.name],
            kept.get(team.name, ()),
            team.name in late,
            shortfalls.of(team),
            # Even while a relative is ahead for the same guarantee, or a new leader would restart it.
            state.deadlines.since(team.name) if pods[team.name] else None,
            state.history.record(team),
            state.history.record(team.levels[-1]) if team.children else None,
        )
        for team in teams.all()
    }
    types = {node_labels.type_key(model.settings.gpu_type) for model in state.snapshot.models()}
    return Report(figures, places, aside, types, valid_until)


def _condition(kind: str, reason: str = "", message: str = "") -> Condition:
    """True unless there is a reason against it."""
    return Condition(
        type=kind, status=str(not reason), reason=reason or kind, message=printable(message)
    )


def _validity(team: Team, *, names_others: bool) -> Condition:
    return _condition("Valid", *faults.of(team, names_others=names_others) or ())


def _guarantee(figures: Figures, *, names_others: bool) -> Condition:
    if kept := figures.kept_waiting:
        how = "have missed their deadline, or cannot start" if figures.is_late else "cannot start"
        text = f"{len(kept)} of its workloads are within the guarantee and {how}"
        # A pod's message may name other pods of its namespace.
        detail = f": {kept[0].message}" if names_others else "; `kubectl gpu why` says more"
        cause = f"the first waits with {kept[0].reason}{detail}"
        return _condition("GuaranteeMet", "Waiting", f"{text}; {cause}")
    return _condition("GuaranteeMet", *figures.shortfall or ())


def _names(team: Team, types: Collection[str], namespaces: Collection[str]) -> Condition:
    return _condition("NamesFound", *faults.of_names(team, types, namespaces) or ())


def budget_status(
    figures: Figures,
    types: Collection[str],
    namespaces: Collection[str],
    *,
    names_others: bool = True,
) -> BudgetStatus:
    team, use, since = figures.team, figures.account.status(), figures.waiting_since
    return BudgetStatus(
        used=use.used,
        borrowed=use.borrowed,
        past_borrowing=figures.past,
        own_past_borrowing=figures.own_past,
        waiting_pods=figures.waiting_pods,
        waiting_since=None
        if since is None
        else datetime.fromtimestamp(int(since), UTC).isoformat(),
        accepted=team.accepted,
        conditions=(
            _validity(team, names_others=names_others),
            _guarantee(figures, names_others=names_others),
            _names(team, types, namespaces),
        ),
    )


def _entry(place: QueuePlace, engine: LiveEngine) -> WaitingWorkload:
    eq_class, first, keys, no_fit = place.waiter
    names = [key.partition("/")[2] for key in keys]
    reservation = engine.state.room_kept_for(eq_class.owner)
    news, planned = (
        engine.queue.node_news.get(first.key),
        engine.state.timetable.get(eq_class.owner),
    )
    spots = (reservation and reservation.spots) or eq_class.nearest
    on_first_node = [spot for spot in spots if spot.node == spots[0].node]
    created = first.pod.metadata.creation_timestamp if first.pod else None
    suspended = suspension.current(first.pod) if first.pod else None
    since = (suspended and suspended.waits_since) or created
    return WaitingWorkload(
        pod=names[0],
        gang=tuple(names) if eq_class.is_gang else (),
        place=place.overall,
        place_in_team=place.in_team,
        within_guarantee=place.is_guaranteed,
        priority=first.priority,
        user=first.labels.get(users.label_of(engine.state.teams.of(eq_class.namespace))) or None,
        since=(since or datetime.fromtimestamp(0, UTC)).isoformat(),
        reason=no_fit.reason,
        cost=quantity_of(eq_class.least_memory) if eq_class.least_memory else None,
        holds=reservation is not None,
        suspended=True if suspended else None,
        node=spots[0].node if spots else None,
        gpus=tuple(dict.fromkeys(gpu for spot in on_first_node for gpu, _ in spot.shares)),
        starts_by=datetime.fromtimestamp(planned.starts_by, UTC).isoformat() if planned else None,
        start_unknown=None if planned else no_fit.why_start_is_unknown,
        new_node=printable(news.text) if news else None,
    )


def _unstored_holds(engine: LiveEngine) -> Steps[dict[str, list[str]]]:
    """By namespace. No pod stores them, and without them `list` would offer their room."""
    found: dict[str, list[str]] = {}
    for reservation in list(engine.state.reservations.all()):
        for record in reservation.records_by_node(reservation.owner, only_awaited=True):
            if len(holds := found.setdefault(reservation.namespace, [])) < _MAX_HOLDS:
                holds.append(record.as_stored())
        yield
    return found


def standings(found: Report, engine: LiveEngine) -> Steps[dict[str, Standing]]:
    """For each namespace that exists, and has a budget, pods that wait or room that is held."""
    namespaces, entries = engine.cache.watches.namespaces.items, dict[str, list[WaitingWorkload]]()
    pods: Counter[str] = Counter()
    for place in found.places:
        namespace = place.waiter.eq_class.namespace
        pods[namespace] += len(place.waiter.keys)
        if len(listed := entries.setdefault(namespace, [])) < MAX_LISTED:
            listed.append(_entry(place, engine))
            yield
    for key, reason in found.aside.items():
        namespace, _, name = key.partition("/")
        pods[namespace] += 1
        if len(listed := entries.setdefault(namespace, [])) < MAX_LISTED:
            listed.append(WaitingWorkload(pod=name, place=0, place_in_team=0, reason=reason))
    teams: dict[str, TeamFigures] = {}
    most: dict[str, MaxRuntime] = {}
    for figures in found.figures.values():
        if figures.team.name:
            status = budget_status(figures, found.types, namespaces, names_others=False)
            teams |= dict.fromkeys(figures.team.namespaces, figures.team.figures(status))
            if ceiling := ceilings.of_team(figures.team):
                limit = MaxRuntime(seconds=int(ceiling.seconds), budget=ceiling.budget)
                most |= dict.fromkeys(figures.team.namespaces, limit)
            yield
    holds = yield from _unstored_holds(engine)
    return {
        name: Standing(
            team=teams.get(name),
            max_runtime=most.get(name),
            waiting=tuple(entries.get(name, ())),
            waiting_pods=pods[name],
            holds=tuple(holds[name]) if name in holds else None,
        )
        for name in dict.fromkeys((*entries, *teams, *holds))
        if name in namespaces
    }
