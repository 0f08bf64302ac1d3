"""The plugin's end of the hook in `cdi.limit_hook`: takes its requests, and answers them."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog
from pydantic import Field, ValidationError

from dra_driver.errors import NodeError
from dra_driver.plugin.cdi import limit_hook
from gpu_core.k8s.model import Record, printable
from gpu_core.runtime.service import Ticker

log = structlog.get_logger()

_LOOK_SECONDS = 5


class RuntimeState(Record):
    """What the container runtime tells a hook about the container."""

    id: str = Field(pattern=r"^[0-9A-Za-z][-_0-9A-Za-z]{0,127}$")
    pid: int


def refusal(error: Exception) -> str:
    return printable(f"the container's GPU memory cannot be limited: {error}")[:500]


class HookServer:
    """`limit` gets the CDI device and the container. The container starts unless it raises."""

    def __init__(self, folder: Path, limit: Callable[[str, RuntimeState], Awaitable[None]]) -> None:
        self._folder = folder
        self._limit = limit
        self._answering: set[asyncio.Task[None]] = set()

    def make_doorbell(self) -> None:
        """From now on a hook waits for its answer. With no doorbell it fails at once."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._folder / limit_hook.DOORBELL, 0o600)

    async def _answer(self, request: Path, reply: int) -> None:
        answer = "the GPU plugin stopped before it had set the limit"
        try:
            state = request.with_suffix(limit_hook.STATE).read_bytes()
            cdi_device = request.name.partition(".")[0]
            await self._limit(cdi_device, RuntimeState.model_validate_json(state))
            answer = limit_hook.OK
        except (NodeError, OSError, ValidationError) as error:
            log.warning("a hook is refused", error=str(error))
            answer = refusal(error)
        finally:
            with contextlib.suppress(OSError):
                os.write(reply, f"{answer}\n".encode())
            os.close(reply)

    async def _take_requests(self) -> None:
        for request in self._folder.glob(f"*{limit_hook.REPLY}"):
            with contextlib.suppress(OSError):  # its hook has timed out
                reply = os.open(request, os.O_WRONLY | os.O_NONBLOCK)
                request.unlink()
                task = asyncio.create_task(self._answer(request, reply))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)

    async def serve(self) -> None:
        """Requests are files, so those that came while no plugin ran are answered too."""

        def on_ring() -> None:
            os.read(doorbell, 4096)
            ticker.poke()

        ticker, loop = Ticker(self._take_requests, _LOOK_SECONDS), asyncio.get_running_loop()
        self.make_doorbell()
        doorbell = os.open(self._folder / limit_hook.DOORBELL, os.O_RDWR | os.O_NONBLOCK)
        loop.add_reader(doorbell, on_ring)
        try:
            await ticker.run()
        finally:
            loop.remove_reader(doorbell)
            os.close(doorbell)
            for task in self._answering:
                task.cancel()
