"""Works out how each team stands, and writes that to its GpuBudget and its namespaces' GpuStandings."""

import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio
import structlog

from controller.engine import LiveEngine
from controller.scheduler.queue import order
from controller.scheduler.queue.order import QueuePlace
from controller.scheduler.quota import costs
from controller.scheduler.quota.teams import Team, gpus_by_type
from gpu_core.api import node_labels
from gpu_core.api.budget import (
    MAX_LISTED,
    STANDING_NAME,
    Amount,
    BudgetStatus,
    Standing,
    TeamFigures,
    WaitingWorkload,
    quantity_of,
)
from gpu_core.api.reasons import Reason
from gpu_core.client import resources
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.errors import KubeError, NotFoundError
from gpu_core.k8s.model import printable
from gpu_core.k8s.objects import Condition
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps

log = structlog.get_logger()

_EVERY_SECONDS = 1.0
# In a burst every team's figures change all the time, and pods' own writes matter more.
_PAUSE_SECONDS = 0.1
_RETRY_SECONDS = 10
_NEEDS_CONTROLLER = Condition(
    type="Valid",
    status="False",
    reason="NeedsController",
    message="nothing enforces this budget, as that needs the chart value allocator: controller",
)
_MAX_NAMES = 5
_NOT_KEPT_WAITING = (Reason.MAKING_ROOM, Reason.NODE_COMING, Reason.QUOTA_EXCEEDED)
Write = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Figures:
    """How one team stands."""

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
    """How all teams stand, and who waits."""

    figures: Mapping[str, Figures]
    """By the team's name, the empty one included."""
    places: Sequence[QueuePlace]
    aside: Mapping[str, Reason]
    types: Collection[str]


def report(engine: LiveEngine) -> Steps[Report]:
    state, teams = engine.state, engine.state.teams
    places = yield from order.in_order(engine.queue.classes(), engine.queue.node_news, state)
    aside = dict(engine.cache.pods.set_aside)
    pods, kept = Counter(teams.of(key.partition("/")[0]).name for key in aside), Counter[str]()
    for place in places:
        name = teams.of(place.waiter.eq_class.namespace).name
        pods[name] += len(place.waiter.keys)
        if place.is_guaranteed and place.waiter.no_fit.reason not in _NOT_KEPT_WAITING:
            kept[name] += 1
    models = state.snapshot.model_counts()
    capacity = sum(costs.size_of(model) * models[model] for model in models if model.is_usable)
    is_short = sum(team.guaranteed for team in teams.all()) > capacity
    figures = {
        team.name: Figures(
            team,
            state.quota.used(team),
            pods[team.name],
            kept[team.name],
            is_short and team.guaranteed > 0,
        )
        for team in teams.all()
    }
    return Report(
        figures, places, aside, {node_labels.type_key(m.settings.gpu_type) for m in models}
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


def budget_status(
    figures: Figures,
    types: Collection[str],
    namespaces: Collection[str],
    *,
    names_others: bool = True,
) -> BudgetStatus:
    team, used = figures.team, figures.used
    return BudgetStatus(
        used=Amount(memory=quantity_of(used.memory), gpus=gpus_by_type(used.gpus)),
        borrowed=Amount(memory=quantity_of(team.borrowed(used.memory))),
        waiting_pods=figures.waiting_pods,
        conditions=(
            _validity(team, names_others=names_others),
            _guarantee(figures),
            _names(team, types, namespaces),
        ),
    )


def _entry(place: QueuePlace, engine: LiveEngine) -> WaitingWorkload:
    eq_class, first, keys, no_fit = place.waiter
    names = [key.partition("/")[2] for key in keys]
    reservation = engine.state.reservations.get(eq_class.owner)
    news = engine.queue.node_news.get(first.key)
    spot = next(iter(reservation.spots if reservation else ()), eq_class.nearest)
    created = first.pod.metadata.creation_timestamp if first.pod else None
    return WaitingWorkload(
        pod=names[0],
        gang=tuple(names) if eq_class.is_gang else (),
        place=place.overall,
        place_in_team=place.in_team,
        within_guarantee=place.is_guaranteed,
        priority=first.priority,
        since=(created or datetime.fromtimestamp(0, UTC)).isoformat(),
        reason=no_fit.reason,
        cost=quantity_of(eq_class.least_memory) if eq_class.least_memory else None,
        holds=reservation is not None,
        node=spot.node if spot else None,
        gpus=tuple(dict.fromkeys(gpu for gpu, _ in spot.shares)) if spot else (),
        new_node=printable(news.text) if news else None,
    )


def standings(found: Report, engine: LiveEngine) -> Steps[dict[str, Standing]]:
    """For each namespace that exists, and has a budget or pods that wait."""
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
    for figures in found.figures.values():
        if figures.team.name:
            status = budget_status(figures, found.types, namespaces, names_others=False)
            teams |= dict.fromkeys(figures.team.namespaces, figures.team.figures(status))
            yield
    return {
        name: Standing(
            team=teams.get(name), waiting=tuple(entries.get(name, ())), waiting_pods=pods[name]
        )
        for name in dict.fromkeys((*entries, *teams))
        if name in namespaces
    }


class TeamStatus:
    """Publishes the teams' figures and the queue. It writes only what differs, so nothing at idle."""

    def __init__(self, client: Client, engine: LiveEngine, *, allocates: bool) -> None:
        self._client = client
        self._engine = engine
        self._watches = watches = engine.cache.watches
        self._allocates = allocates
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._seen: tuple[int, int] | None = None
        for store in (watches.budgets, watches.standings, watches.namespaces):
            store.subscribe(self._forget)

    def _forget(self, *_: object) -> None:
        self._seen = None

    async def run(self) -> None:
        engine, watches = self._engine, self._watches
        while True:
            await anyio.sleep(_EVERY_SECONDS)
            # Without budgets, only who waits is reported.
            versions = (engine.state.version if watches.budgets.items else 0, engine.queue.version)
            has_waiting = engine.queue.has_reasons() or engine.cache.pods.set_aside
            has_work = watches.budgets.items or watches.standings.items or has_waiting
            if versions == self._seen or not has_work:
                continue
            self._seen = versions
            try:
                await self._write_all()
            except Exception:
                log.exception("the teams' status could not be worked out")
                self._forget()
                await anyio.sleep(_RETRY_SECONDS)

    async def _write_all(self) -> None:
        has_failed = False
        found = await self._pacer.run(report(self._engine))
        wanted = await self._pacer.run(standings(found, self._engine))
        for write in (
            *self._for_budgets(found),
            *self._for_standings(wanted if self._allocates else {}),
        ):
            try:
                await write()
            except KubeError as error:
                if not isinstance(error, NotFoundError) and "being terminated" not in str(error):
                    log.warning("a team's status was not written", error=str(error))
                    has_failed = True
            await anyio.sleep(_PAUSE_SECONDS)
        if has_failed:
            self._forget()

    def _for_budgets(self, found: Report) -> list[Write]:
        watches, writes = self._watches, list[Write]()
        for name, stored in watches.budgets.items.items():
            if figures := found.figures.get(name):
                status = budget_status(figures, found.types, watches.namespaces.items)
                if not self._allocates:
                    status = status.model_copy(update={"conditions": (_NEEDS_CONTROLLER,)})
                if status.to_json() != stored.status:
                    writes.append(functools.partial(self._write_budget, name, status))
        return writes

    async def _write_budget(self, name: str, status: BudgetStatus) -> None:
        patch = [{"op": "add", "path": "/status", "value": status.to_json()}]
        self._watches.budgets.refresh(
            await self._client.patch(
                resources.BUDGETS, name, patch, subresource="status", content_type=JSON_PATCH
            )
        )

    def _for_standings(self, wanted: dict[str, Standing]) -> list[Write]:
        stored, writes = self._watches.standings, list[Write]()
        for namespace, standing in wanted.items():
            before = stored.get(f"{namespace}/{STANDING_NAME}")
            if before is None or before.status != standing:
                writes.append(functools.partial(self._write_standing, namespace, standing))
        unwanted = (item for item in stored.items.values() if item.metadata.namespace not in wanted)
        return writes + [
            functools.partial(self._client.delete, resources.STANDINGS, item) for item in unwanted
        ]

    async def _write_standing(self, namespace: str, standing: Standing) -> None:
        stored, key = self._watches.standings, f"{namespace}/{STANDING_NAME}"
        if stored.get(key):
            patch = [{"op": "add", "path": "/status", "value": standing.to_json()}]
            stored.refresh(
                await self._client.patch(resources.STANDINGS, key, patch, content_type=JSON_PATCH)
            )
        else:
            metadata = {"name": STANDING_NAME, "namespace": namespace}
            body = {"kind": "GpuStanding", "metadata": metadata, "status": standing.to_json()}
            await self._client.create(resources.STANDINGS, body)
