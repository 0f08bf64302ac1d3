"""The plugin's side of the supervisor's socket."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from dra_driver.errors import NodeError, TransientError
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import SOCKET, DaemonSpec, Reply, Request


class SupervisorDownError(TransientError):
    """Nothing listens. Its daemons cannot outlive it, so none is running."""


class DaemonTroubleError(TransientError):
    """A running daemon failed a check, and was left running."""


class SupervisorClient:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def folders(self, key: str) -> Folders:
        return Folders(self._folder / key)

    def daemon_keys(self) -> list[str]:
        return [folder.name for folder in self._folder.glob("gpu-*")]

    async def _ask(self, request: Request, seconds: float) -> Reply:
        try:
            reader, writer = await asyncio.open_unix_connection(self._folder / SOCKET)
        except (FileNotFoundError, ConnectionRefusedError) as error:
            raise SupervisorDownError("the MPS supervisor is not running; check its pod") from error
        try:
            async with asyncio.timeout(seconds):
                writer.write(request.model_dump_json().encode() + b"\n")
                reply = Reply.model_validate_json(await reader.readline())
        except (OSError, ValueError) as error:
            raise TransientError("the MPS supervisor did not answer; check its pod") from error
        finally:
            writer.close()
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
