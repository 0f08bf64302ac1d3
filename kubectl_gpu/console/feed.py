"""Keeps a board current, and knows when it is not."""

import gc
import time
from typing import Any

import anyio

from gpu_core.client.errors import KubeError, RefusedError, UnavailableError
from gpu_core.client.informer import EXPIRED, Informer
from gpu_core.k8s.model import InputError
from kubectl_gpu.console.board import Board
from kubectl_gpu.console.meter import Meter
from kubectl_gpu.console.sources import Sources, rights_of
from kubectl_gpu.session import FORBIDDEN, Session

_PULSE_SECONDS = 1
_PATIENCE_SECONDS = 5
_ASLEEP_SECONDS = 30
_FIRST_WAIT_SECONDS = 2
_RETRY_SECONDS = 2
_RELIST_SECONDS = 5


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

    async def _feel_pulse(self) -> None:
        """Raises once the server is lost. A watch says nothing when the network has gone."""
        self.heard_at = time.time()
        while True:
            with anyio.move_on_after(_PATIENCE_SECONDS) as waiting:
                await self._session.client.transport.request("GET", "/version")
            if waiting.cancelled_caught:
                raise UnavailableError("the API server does not answer")
            # New requests work once a laptop has woken, but its old watches are dead.
            if time.time() - self.heard_at > _ASLEEP_SECONDS:
                raise UnavailableError("this machine has been asleep")
            self.heard_at = time.time()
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
            await session.client.pacer.run(board.refresh())
        finally:
            gc.freeze()
            gc.enable()
        self.board, self.problem = board, None
        self._has_board.set()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._feel_pulse)
            tasks.start_soon(self.meter.run, board)
            for informer in sources.informers:
                tasks.start_soon(self._follow, informer)

    async def catch_up(self) -> None:
        """Brings the board up to the changes that have come in.

        It waits a little for the first board, so that the page shows that as soon as it is there.
        """
        with anyio.move_on_after(_FIRST_WAIT_SECONDS):
            await self._has_board.wait()
        if self.board:
            await self._session.client.pacer.run(self.board.refresh())

    async def run(self) -> None:
        while True:
            try:
                await self._attend()
            except* (KubeError, InputError) as errors:
                self.problem = str(_first_of(errors))
            await anyio.sleep(_RETRY_SECONDS)
