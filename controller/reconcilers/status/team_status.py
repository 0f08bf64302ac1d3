"""Writes how each team stands to its GpuBudget and its namespaces' GpuStandings."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import anyio
import structlog

from controller.engine import LiveEngine
from controller.reconcilers.status.team_report import Report, budget_status, report, standings
from controller.scheduler.events import ReservationsChanged, TeamsRead
from controller.tenants.tokens import Tokens
from gpu_core.api.budget import (
    STANDING_NAME,
    BudgetStatus,
    Standing,
)
from gpu_core.client import resources
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.errors import KubeError, NotFoundError
from gpu_core.k8s.objects import Condition, KubeObject
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

_EVERY_SECONDS = 1.0
# In a burst every team's figures change all the time, and pods' own writes matter more.
_PAUSE_SECONDS = 0.1
_RETRY_SECONDS = 10
# After this many writes all is worked out anew, so that news does not wait behind a long backlog.
_MAX_WRITES = 50
# One start moves up everybody behind it. So far back in the queue, a place may be out by a part.
# With 1,000 namespaces waiting, these two make that about 18 writes for each start.
_EXACT_PLACES = 5
_DRIFT = 0.5
_FEW_NAMESPACES = 10
_NEEDS_CONTROLLER = Condition(
    type="Valid",
    status="False",
    reason="NeedsController",
    message="nothing enforces this budget, as that needs the chart value allocator: controller",
)


class _Write(NamedTuple):
    """Of one budget or standing."""

    key: str
    send: Callable[[], Awaitable[object]]


def _is_near(stored: int, wanted: int) -> bool:
    leeway = _DRIFT * wanted if min(stored, wanted) > _EXACT_PLACES else 0
    return abs(stored - wanted) <= leeway


def _is_near_enough(stored: Standing, wanted: Standing) -> bool:
    """Whether they differ only a little, in places that are far back."""
    if len(stored.waiting) != len(wanted.waiting):
        return False
    for old, new in zip(stored.waiting, wanted.waiting, strict=True):
        if not _is_near(old.place, new.place) or not _is_near(old.place_in_team, new.place_in_team):
            return False
        if vars(old) != vars(new) | {"place": old.place, "place_in_team": old.place_in_team}:
            return False
    return vars(stored) == vars(wanted) | {"waiting": stored.waiting}


class TeamStatus:
    """Publishes the teams' figures and the queue. It writes only what differs, so nothing at idle."""

    def __init__(
        self, client: Client, engine: LiveEngine, tokens: Tokens, *, allocates: bool
    ) -> None:
        self._tokens = tokens
        self._client = client
        self._engine = engine
        self._watches = watches = engine.cache.watches
        self._allocates = allocates
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._seen: tuple[int, ...] | None = None
        self._valid_until = math.inf
        self._writing = ""
        self._due_since: dict[str, int] = {}
        """By key, the pass in which each write that is still to be made first came up."""
        self._passes = 0
        watches.namespaces.subscribe(self._on_namespace)
        engine.state.events.subscribe(TeamsRead, self._forget)
        engine.state.events.subscribe(ReservationsChanged, self._forget)
        for store in (watches.budgets, watches.standings):
            store.subscribe(self._on_change)

    def _on_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        is_own = old and new and new.key == self._writing
        if not is_own:
            self._forget()

    def _on_namespace(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if not (old and new):
            self._forget()

    def _forget(self, *_: object) -> None:
        self._seen = None

    async def run(self) -> None:
        engine, watches = self._engine, self._watches
        while True:
            await anyio.sleep(_EVERY_SECONDS)
            # Without budgets, only who waits is reported.
            use_version = engine.state.version if watches.budgets.items else 0
            versions = (use_version, engine.queue.version, self._tokens.version())
            has_waiting = engine.queue.has_reasons() or engine.cache.pods.set_aside
            has_objects = watches.budgets.items or watches.standings.items
            has_holds = engine.state.reservations.all()
            has_work = has_objects or has_waiting or has_holds or self._tokens.current()
            is_current = versions == self._seen and engine.cache.clock.seconds() < self._valid_until
            if is_current or not has_work:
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
        await self._pacer.run(self._engine.cache.keeper.teams.refresh())
        found = await self._pacer.run(report(self._engine))
        self._valid_until = found.valid_until
        wanted = await self._pacer.run(standings(found, self._engine))
        wanted = self._with_tokens(wanted if self._allocates else {})
        writes = self._for_budgets(found) + self._for_standings(wanted)
        for write in self._in_turn(writes):
            self._writing = write.key
            try:
                await write.send()
            except KubeError as error:
                if not isinstance(error, NotFoundError) and "being terminated" not in str(error):
                    log.warning("a team's status was not written", error=str(error))
                    has_failed = True
            self._writing = ""
            await anyio.sleep(_PAUSE_SECONDS)
        if has_failed or len(writes) > _MAX_WRITES:
            self._forget()

    def _with_tokens(self, wanted: dict[str, Standing]) -> dict[str, Standing]:
        return wanted | {
            namespace: wanted.get(namespace, Standing()).model_copy(update={"token": token})
            for namespace, token in self._tokens.current().items()
            if self._watches.namespaces.get(namespace)
        }

    def _in_turn(self, writes: list[_Write]) -> list[_Write]:
        """Half are the newest, so that news is quick, and half the oldest, so that none waits for ever."""
        self._passes += 1
        self._due_since = {w.key: self._due_since.get(w.key, self._passes) for w in writes}
        if len(writes) > _MAX_WRITES:
            writes = sorted(writes, key=lambda write: -self._due_since[write.key])
            writes = writes[: _MAX_WRITES // 2] + writes[-_MAX_WRITES // 2 :]
        for write in writes:
            del self._due_since[write.key]
        return writes

    def _for_budgets(self, found: Report) -> list[_Write]:
        watches, writes = self._watches, list[_Write]()
        for name, stored in watches.budgets.items.items():
            if figures := found.figures.get(name):
                status = budget_status(figures, found.types, watches.namespaces.items)
                if not self._allocates:
                    status = status.model_copy(update={"conditions": (_NEEDS_CONTROLLER,)})
                if status.to_json() != stored.status:
                    writes.append(_Write(name, functools.partial(self._write_budget, name, status)))
        return writes

    async def _write_budget(self, name: str, status: BudgetStatus) -> None:
        patch = [{"op": "add", "path": "/status", "value": status.to_json()}]
        self._watches.budgets.refresh(
            await self._client.patch(
                resources.BUDGETS, name, patch, subresource="status", content_type=JSON_PATCH
            )
        )

    def _for_standings(self, wanted: dict[str, Standing]) -> list[_Write]:
        stored, writes, optional = self._watches.standings, list[_Write](), list[_Write]()
        for namespace, standing in wanted.items():
            before = stored.get(key := f"{namespace}/{STANDING_NAME}")
            if before is None or before.status != standing:
                can_wait = before and _is_near_enough(before.status, standing)
                send = functools.partial(self._write_standing, namespace, standing)
                (optional if can_wait else writes).append(_Write(key, send))
        for item in stored.items.values():
            if item.metadata.namespace not in wanted:
                send = functools.partial(self._client.delete, resources.STANDINGS, item)
                writes.append(_Write(item.key, send))
        # Where few namespaces wait, all places are exact.
        return writes + optional if len(optional) <= _FEW_NAMESPACES else writes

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
