"""The plugin's side of the supervisor's socket."""

from collections.abc import Sequence
from pathlib import Path

import anyio

from dra_driver.errors import NodeError, TransientError
from dra_driver.mps_supervisor import protocol
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import SOCKET, DaemonSpec, Reply, Request


class SupervisorDownError(TransientError):
    """No supervisor listens. Its daemons cannot outlive it, so none is running."""


class DaemonTroubleError(TransientError):
    """A running daemon failed a check, and was left running."""


class SupervisorClient:
    """Asks the supervisor to start, stop and report on daemons."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def folders(self, key: str) -> Folders:
        return Folders(self._folder / key)

    def daemon_keys(self) -> list[str]:
        return [folder.name for folder in self._folder.glob("gpu-*")]

    async def _ask(self, request: Request, seconds: float) -> Reply:
        try:
            stream = await anyio.connect_unix(self._folder / SOCKET)
        except (FileNotFoundError, ConnectionRefusedError) as error:
            raise SupervisorDownError("the MPS supervisor is not running; check its pod") from error
        try:
            with anyio.fail_after(seconds):
                async with stream:
                    await protocol.send(stream, request)
                    reply = Reply.model_validate_json(await protocol.receive(stream))
        except (ValueError, *protocol.BROKEN_OFF) as error:
            raise TransientError("the MPS supervisor did not answer; check its pod") from error
        if reply.error:
            raise DaemonTroubleError(reply.error) if reply.transient else NodeError(reply.error)
        return reply

    async def status(self) -> Reply:
        return await self._ask(Request(action="status"), 3)

    async def ensure(self, spec: DaemonSpec) -> None:
        await self._ask(Request(action="ensure", spec=spec), 35)

    async def terminate(self, key: str, pids: Sequence[int]) -> None:
        await self._ask(Request(action="terminate", key=key, pids=tuple(pids)), 12)

    async def recover(self, key: str) -> None:
        await self._ask(Request(action="recover", key=key), 35)

    async def stop(self, key: str) -> None:
        try:
            await self._ask(Request(action="stop", key=key), 35)
        except SupervisorDownError:
            self.folders(key).remove()
