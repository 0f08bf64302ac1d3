"""Runs another program, with a deadline."""

import asyncio
import contextlib
import functools
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from dra_driver.errors import NoAnswerError, TransientError


async def run_program(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    stdin: str = "",
    seconds: float = 10,
    root: Path = Path("/"),
) -> str:
    """Returns its output. The program sees `root` as `/`, and is looked up there."""
    change_root = None if root == Path("/") else functools.partial(os.chroot, root)
    name = Path(command[0]).name
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, preexec_fn=change_root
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
            f"{name} failed: {(errors or out).decode(errors='replace').strip()[:300]}"
        )
    return out.decode(errors="replace")
