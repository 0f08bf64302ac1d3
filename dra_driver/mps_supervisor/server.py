"""The supervisor's side of its socket."""

import asyncio
import contextlib
from pathlib import Path

from pydantic import ValidationError

from dra_driver.mps_supervisor.protocol import SOCKET, Reply, Request
from dra_driver.mps_supervisor.supervisor import Supervisor


class Server:
    def __init__(self, supervisor: Supervisor, folder: Path) -> None:
        self._supervisor = supervisor
        self._socket = folder / SOCKET
        self._listener: asyncio.Server | None = None

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                request = Request.model_validate_json(await reader.readline())
                reply = await self._supervisor.answer(request)
            except ValidationError:
                reply = Reply(error="the MPS supervisor is too old for this plugin; delete its pod")
            writer.write(reply.model_dump_json().encode() + b"\n")

    def problem(self) -> str | None:
        return None if self._socket.exists() else f"{self._socket} has been removed"

    async def listen(self) -> None:
        """Also puts back a socket that was removed, since a restart would end every daemon."""
        if self._listener and self._socket.exists():
            return
        if self._listener:
            self._listener.close()
        self._socket.parent.mkdir(parents=True, exist_ok=True)
        self._listener = await asyncio.start_unix_server(self._talk, self._socket)
        self._socket.chmod(0o600)

    async def close(self) -> None:
        if self._listener:
            self._listener.close()
        await self._supervisor.close()
