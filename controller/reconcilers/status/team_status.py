"""Writes each GpuBudget's status, and each namespace's GpuStanding."""

import functools
from collections.abc import Awaitable, Callable

import anyio
import structlog

from controller.reconcilers.handle import Handle
from controller.reconcilers.status import team_figures
from controller.reconcilers.status.team_figures import Report
from gpu_core.api.budget import STANDING_NAME, BudgetStatus, Standing
from gpu_core.client import resources
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.errors import KubeError, NotFoundError
from gpu_core.k8s.objects import Condition
from gpu_core.runtime.pacing import Pacer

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

Write = Callable[[], Awaitable[object]]


class TeamStatus:
    """It writes only what differs from what is stored, so nothing at idle."""

    def __init__(self, client: Client, handle: Handle, *, allocates: bool) -> None:
        self._client = client
        self._handle = handle
        self._allocates = allocates
        self._pacer = Pacer(handle.clock.cpu)
        self._seen: tuple[int, int] | None = None
        for store in (handle.watches.budgets, handle.watches.standings, handle.watches.namespaces):
            store.subscribe(self._forget)

    def _forget(self, *_: object) -> None:
        self._seen = None

    async def run(self) -> None:
        handle, watches = self._handle, self._handle.watches
        while True:
            await anyio.sleep(_EVERY_SECONDS)
            # Without budgets, only who waits is reported.
            view_version = handle.cluster.state.version if watches.budgets.items else 0
            versions = (view_version, handle.pending.version)
            has_work = (
                watches.budgets.items or watches.standings.items or handle.pending.has_reasons()
            )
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
        handle, has_failed = self._handle, False
        found = await self._pacer.run(team_figures.report(handle.pending, handle.cluster.state))
        standings = await self._pacer.run(
            team_figures.standings(found, handle.watches.namespaces.items)
        )
        for write in (
            *self._for_budgets(found),
            *self._for_standings(standings if self._allocates else {}),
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
        watches, writes = self._handle.watches, list[Write]()
        for name, stored in watches.budgets.items.items():
            if figures := found.figures.get(name):
                status = team_figures.budget_status(figures, found.types, watches.namespaces.items)
                if not self._allocates:
                    status = status.model_copy(update={"conditions": (_NEEDS_CONTROLLER,)})
                if status.to_json() != stored.status:
                    writes.append(functools.partial(self._write_budget, name, status))
        return writes

    async def _write_budget(self, name: str, status: BudgetStatus) -> None:
        patch = [{"op": "add", "path": "/status", "value": status.to_json()}]
        self._handle.watches.budgets.refresh(
            await self._client.patch(
                resources.BUDGETS, name, patch, subresource="status", content_type=JSON_PATCH
            )
        )

    def _for_standings(self, wanted: dict[str, Standing]) -> list[Write]:
        stored, writes = self._handle.watches.standings, list[Write]()
        for namespace, standing in wanted.items():
            before = stored.get(f"{namespace}/{STANDING_NAME}")
            if before is None or before.status != standing:
                writes.append(functools.partial(self._write_standing, namespace, standing))
        unwanted = (item for item in stored.items.values() if item.metadata.namespace not in wanted)
        return writes + [
            functools.partial(self._client.delete, resources.STANDINGS, item) for item in unwanted
        ]

    async def _write_standing(self, namespace: str, standing: Standing) -> None:
        stored, key = self._handle.watches.standings, f"{namespace}/{STANDING_NAME}"
        if stored.get(key):
            patch = [{"op": "add", "path": "/status", "value": standing.to_json()}]
            stored.refresh(
                await self._client.patch(resources.STANDINGS, key, patch, content_type=JSON_PATCH)
            )
        else:
            metadata = {"name": STANDING_NAME, "namespace": namespace}
            body = {"kind": "GpuStanding", "metadata": metadata, "status": standing.to_json()}
            await self._client.create(resources.STANDINGS, body)
