"""Runs another program, with a deadline."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from dra_driver.errors import NoAnswerError, TransientError
from gpu_core.runtime.tasks import gather

# In a process that serves gRPC, code that runs between fork and exec can abort the child.
_IN_ROOT = "import os, sys; os.chroot(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"


async def _read_all(stream: ByteReceiveStream | None) -> bytes:
    return b"".join([chunk async for chunk in stream]) if stream else b""


async def communicate(process: Process, stdin: bytes) -> list[bytes]:
    """Gives it a short input, and returns its output and its errors once it has ended."""
    assert process.stdin
    with contextlib.suppress(anyio.BrokenResourceError, ConnectionError):  # it may not read
        await process.stdin.send(stdin)
    await process.stdin.aclose()
    written = await gather(_read_all(process.stdout), _read_all(process.stderr))
    await process.wait()
    return written


async def run_program(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    stdin: str = "",
    seconds: float = 10,
    root: Path = Path("/"),
) -> str:
    """Returns its output. The program sees `root` as `/`, and is looked up there."""
    name = Path(command[0]).name
    if root != Path("/"):
        command = [sys.executable, "-I", "-S", "-c", _IN_ROOT, root, *command]
    # anyio.run_process would wait past the deadline for a process that the driver holds.
    try:
        process = await anyio.open_process(command, env=environment)
    except (OSError, subprocess.SubprocessError) as error:
        raise NoAnswerError(f"{name} cannot be run: {error}") from error
    try:
        with anyio.fail_after(seconds):
            out, errors = await communicate(process, stdin.encode())
    except TimeoutError as error:
        raise NoAnswerError(f"{name} did not answer within {seconds:g} s") from error
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise TransientError(
            f"{name} failed: {(errors or out).decode(errors='replace').strip()[-300:]}"
        )
    return out.decode(errors="replace")
