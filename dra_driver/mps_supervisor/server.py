"""Answers the plugin on the supervisor's socket."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import structlog
from anyio.abc import SocketListener, SocketStream
from pydantic import ValidationError

from dra_driver.mps_supervisor import protocol
from dra_driver.mps_supervisor.protocol import Reply, Request
from dra_driver.mps_supervisor.supervisor import Supervisor
from gpu_core.runtime.service import Ticker
from gpu_core.runtime.tasks import background

log = structlog.get_logger()

_LOOK_SECONDS = 0.5


async def _listen(socket: Path) -> SocketListener:
    socket.parent.mkdir(parents=True, exist_ok=True)
    return await anyio.create_unix_listener(socket, mode=0o600)


async def _talk(supervisor: Supervisor, stream: SocketStream) -> None:
    async with stream:
        try:
            try:
                request = Request.model_validate_json(await protocol.receive(stream))
                reply = await supervisor.answer(request)
            except ValidationError:
                reply = Reply(error="the MPS supervisor is too old for this plugin; delete its pod")
            await protocol.send(stream, reply)
        except protocol.BROKEN_OFF:
            pass  # the plugin has given up, and asks again
        except Exception:
            log.exception("a request failed")


@contextlib.asynccontextmanager
async def serving(supervisor: Supervisor, socket: Path) -> AsyncIterator[None]:
    """Answers until the block ends, and then stops the daemons."""
    listener = await _listen(socket)

    async def accept() -> None:
        """Also puts back a socket that was removed, since a restart would end every daemon."""
        nonlocal listener
        if not socket.exists():
            await listener.aclose()
            listener = await _listen(socket)
        with anyio.move_on_after(_LOOK_SECONDS):
            await listener.serve(lambda stream: _talk(supervisor, stream), tasks)

    try:
        async with background() as tasks:
            tasks.start_soon(Ticker(accept, 0).run)
            yield
    finally:
        with anyio.CancelScope(shield=True):
            await listener.aclose()
            await supervisor.close()
