"""What the plugin and the supervisor say to each other, one JSON line each way.

The supervisor is upgraded only when its pod is deleted, so the two may be of different releases:
fields may be added here, and none may change its meaning.
"""

from typing import Literal

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import Field

from gpu_core.k8s.model import Record

SOCKET = "supervisor.sock"
KEY_PATTERN = r"^gpu-[a-z0-9-]{1,60}$"
BROKEN_OFF = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound, OSError)
_MAX_LINE = 2**20


class DaemonSpec(Record):
    """The daemon that the plugin wants."""

    key: str = Field(pattern=KEY_PATTERN)
    devices: tuple[str, ...]
    """GPU or MIG UUIDs. Clients see them as 0, 1, ... in this order."""
    uid: int = 0
    multi_user: bool = False
    thread_percent: int | None = None
    memory_mib: tuple[int | None, ...] = ()


class Request(Record):
    """What the plugin asks of the supervisor."""

    version: Literal[1] = 1
    action: Literal["ensure", "stop", "status", "terminate", "recover"]
    """`recover` restarts a daemon, if its server is still in FAULT."""
    spec: DaemonSpec | None = None
    key: str | None = Field(None, pattern=KEY_PATTERN)
    pids: tuple[int, ...] = ()
    """The clients to terminate."""


class Fault(Record):
    """The server is in FAULT, and takes no new client until those that it has have all exited."""

    since: float
    client_pids: tuple[int, ...] = ()


class DaemonStatus(Record):
    """How one daemon has fared."""

    restarts: int = 0
    started_at: float | None = None
    problem: str | None = None
    fault: Fault | None = None


class Reply(Record):
    """The supervisor's answer. Only that to `status` has more than the error."""

    error: str | None = None
    transient: bool = False
    """The error may pass by itself."""
    problem: str | None = None
    """Why no daemon can be started on this node."""
    multi_user: bool = False
    daemons: dict[str, DaemonStatus] = Field(default_factory=dict)


async def send(stream: ByteStream, message: Request | Reply) -> None:
    await stream.send(message.model_dump_json().encode() + b"\n")


async def receive(stream: ByteStream) -> bytes:
    return await BufferedByteReceiveStream(stream).receive_until(b"\n", _MAX_LINE)
