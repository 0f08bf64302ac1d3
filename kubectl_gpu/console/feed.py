"""Keeps a board current, and knows when it is not."""

import gc
import math
import time
from datetime import UTC, datetime
from typing import Any

import anyio

from gpu_core.client import resources
from gpu_core.client.errors import KubeError, RefusedError, UnavailableError
from gpu_core.client.informer import EXPIRED, Informer
from gpu_core.k8s.model import InputError
from kubectl_gpu.console.board import Board
from kubectl_gpu.console.meter import Meter
from kubectl_gpu.console.sources import Sources, rights_of
from kubectl_gpu.reading.controller import Controller, UnansweredError, is_down
from kubectl_gpu.session import FORBIDDEN, Session, unless_forbidden

_PULSE_SECONDS = 1
_PATIENCE_SECONDS = 5
_ASLEEP_SECONDS = 30
_FIRST_WAIT_SECONDS = 2
_RETRY_SECONDS = 2
_RELIST_SECONDS = 5
_UNWATCHED_SECONDS = 10
_OVERVIEW_REST = 10


def _first_of(group: BaseException) -> BaseException:
    return _first_of(group.exceptions[0]) if isinstance(group, BaseExceptionGroup) else group


class Feed:
    """Follows the cluster. After any failure it lists anew, and keeps the last board meanwhile.

    So a board that is called live has missed nothing, whatever became of the cluster in between.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.context = session.client.transport.context.name
        self.meter = Meter(session.client)
        self.board: Board | None = None
        self._has_board = anyio.Event()
        self.problem: str | None = None
        """Why the board is not current."""
        self.heard_at = time.time()
        self.is_controller_down = False
        self.overview_problem: str | None = None
        """Why a tenant's overview is not current."""
        self.teams_seen: dict[str, None] = {}
        """The oldest first. None is taken out, so that no team's colour changes."""
        self._asked_at = -math.inf

    async def _follow(self, informer: Informer[Any]) -> None:
        while True:
            try:
                await informer.follow()
                await anyio.sleep(0.1)
            except RefusedError as error:
                if error.status not in (EXPIRED, FORBIDDEN):
                    raise
                # A role may have `list` without `watch`.
                await anyio.sleep(_RELIST_SECONDS if error.status == FORBIDDEN else 0.1)
                await informer.load()

    async def _read_lease(self, controller: Controller) -> None:
        """Either request goes through to etcd, so it is not answered while that is frozen."""
        lease, session = await controller.lease(), self._session
        if lease is None:
            with unless_forbidden():
                await session.client.get(resources.CLAIM_NAMES, f"{session.namespace}/any")
        self.is_controller_down = lease is not None and is_down(lease, datetime.now(UTC))

    async def _read_overview(self, board: Board, controller: Controller) -> None:
        try:
            board.take(await controller.overview())
            self.overview_problem = None
        except UnansweredError as error:
            self.overview_problem = str(error)

    async def _follow_overview(self, board: Board, controller: Controller) -> None:
        """A large cluster's overview is slow to make, and is then asked for less often."""
        while True:
            began = time.monotonic()
            if began - self._asked_at < _UNWATCHED_SECONDS:
                await self._read_overview(board, controller)
            await anyio.sleep(_PULSE_SECONDS + _OVERVIEW_REST * (time.monotonic() - began))

    async def _feel_pulse(self, controller: Controller) -> None:
        """Raises once the server is lost. A watch says nothing when the network has gone."""
        self.heard_at = time.time()
        while True:
            began = time.monotonic()
            with anyio.move_on_after(_PATIENCE_SECONDS) as waiting:
                await self._read_lease(controller)
            if waiting.cancelled_caught:
                raise UnavailableError("the API server does not answer")
            # New requests work once a laptop has woken, but its old watches are dead.
            if time.time() - self.heard_at > _ASLEEP_SECONDS:
                raise UnavailableError("this machine has been asleep")
            self.heard_at = time.time()
            self.meter.note_server_up(began)
            await anyio.sleep(_PULSE_SECONDS)

    async def _attend(self) -> None:
        session = self._session
        sources = Sources(session.client, await rights_of(session), session.flags.selector or "")
        board = Board(sources)
        # A large cluster is millions of objects, and each full collection would stall the page.
        gc.unfreeze()
        gc.collect()
        gc.disable()
        try:
            async with anyio.create_task_group() as tasks:
                for informer in sources.informers:
                    tasks.start_soon(informer.load)
            controller = Controller(session, sources.classes.items)
            await self._read_lease(controller)
            if sources.rights.tenant_of:
                await sources.read_own_namespace()
                await self._read_overview(board, controller)
            await session.client.pacer.run(board.refresh())
        finally:
            gc.freeze()
            gc.enable()
        self.board, self.problem = board, None
        self._has_board.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._feel_pulse, controller)
            if sources.rights.tenant_of:
                tasks.start_soon(self._follow_overview, board, controller)
                tasks.start_soon(self.meter.run_for_tenant, board, controller)
            else:
                tasks.start_soon(self.meter.run, board)
                tasks.start_soon(session.client.pacer.run, board.prepare_search())
            for informer in sources.informers:
                tasks.start_soon(self._follow, informer)

    async def catch_up(self) -> None:
        """Brings the board up to the changes that have come in.

        It waits a little for the first board, so that the page shows that as soon as it is there.
        """
        self._asked_at = time.monotonic()
        with anyio.move_on_after(_FIRST_WAIT_SECONDS):
            await self._has_board.wait()
        if self.board:
            await self._session.client.pacer.run(self.board.refresh())
            self.teams_seen |= dict.fromkeys(self.board.teams_by_age())

    async def run(self) -> None:
        while True:
            try:
                await self._attend()
            except* (KubeError, InputError) as errors:
                self.problem = str(_first_of(errors))
            await anyio.sleep(_RETRY_SECONDS)
