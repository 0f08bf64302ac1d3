"""The plugin's end of the hook in `cdi.limit_hook`: takes its requests, and answers them."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import structlog
from pydantic import Field, ValidationError

from dra_driver.errors import NodeError
from dra_driver.plugin.cdi import limit_hook
from gpu_core.k8s.model import Record, printable

log = structlog.get_logger()

_LOOK_SECONDS = 5


class RuntimeState(Record):
    """What the container runtime tells a hook about the container."""

    id: str = Field(pattern=r"^[0-9A-Za-z][-_0-9A-Za-z]{0,127}$")
    pid: int


Limit = Callable[[str, RuntimeState], Awaitable[None]]
"""Gets the CDI device and the container. The container starts unless it raises."""


def refusal(error: Exception) -> str:
    return printable(f"the container's GPU memory cannot be limited: {error}")[:500]


def make_doorbell(folder: Path) -> None:
    """From now on a hook waits for its answer. With no doorbell it fails at once."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(folder / limit_hook.DOORBELL, 0o600)


async def _answer(request: Path, reply: int, limit: Limit) -> None:
    answer = "the GPU plugin stopped before it had set the limit"
    try:
        state = request.with_suffix(limit_hook.STATE).read_bytes()
        await limit(request.name.partition(".")[0], RuntimeState.model_validate_json(state))
        answer = limit_hook.OK
    except (NodeError, OSError, ValidationError) as error:
        log.warning("a hook is refused", error=str(error))
        answer = refusal(error)
    except Exception:
        log.exception("a hook was not answered")
    finally:
        with contextlib.suppress(OSError):
            os.write(reply, f"{answer}\n".encode())
        os.close(reply)


async def serve(folder: Path, limit: Limit) -> None:
    """Requests are files, so those that came while no plugin ran are answered too."""
    make_doorbell(folder)
    with (folder / limit_hook.DOORBELL).open("r+b", buffering=0) as doorbell:
        os.set_blocking(doorbell.fileno(), False)
        async with anyio.create_task_group() as tasks:
            while True:
                for request in folder.glob(f"*{limit_hook.REPLY}"):
                    with contextlib.suppress(OSError):  # its hook has timed out
                        reply = os.open(request, os.O_WRONLY | os.O_NONBLOCK)
                        request.unlink()
                        tasks.start_soon(_answer, request, reply, limit)
                with anyio.move_on_after(_LOOK_SECONDS):
                    await anyio.wait_readable(doorbell)
                    doorbell.read(4096)
