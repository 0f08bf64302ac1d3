"""Runs another program, with a deadline."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from dra_driver.errors import NoAnswerError, TransientError

# In a process that serves gRPC, code that runs between fork and exec can abort the child.
_IN_ROOT = "import os, sys; os.chroot(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"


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
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise NoAnswerError(f"{name} cannot be run: {error}") from error
    try:
        async with asyncio.timeout(seconds):
            out, errors = await process.communicate(stdin.encode())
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
