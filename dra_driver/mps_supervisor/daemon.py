"""One MPS control daemon. It exits 0 whatever it is told, so every setting is read back."""

import asyncio
import contextlib
import os
import re
import signal
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import anyio

from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.folders import Folders, die_with_parent
from dra_driver.mps_supervisor.protocol import DaemonSpec
from dra_driver.programs import run_program
from gpu_core.k8s.model import quoted

CONTROL = "nvidia-cuda-mps-control"
_ANSWER_SECONDS = 5.0
_START_SECONDS = 20.0
_SERVER_SECONDS = 10.0
# A tenant can put its own socket in the daemon's place, so answers are not taken on trust.
_PID = re.compile(r"[0-9]{1,10}")
_MAX_CLIENTS = 256
_MIB_PER_UNIT = {"M": 1, "G": 1024}


def shows_limit(answer: str, mib: int) -> bool:
    """The daemon prints a limit rounded down to its largest unit: 1500M comes back as 1G."""
    found = re.fullmatch(r"([0-9]+)([MG])", answer.strip())
    return found is not None and int(found[1]) == mib // _MIB_PER_UNIT[found[2]] > 0


def multi_user_flag(program: Path) -> str | None:
    """As this control daemon spells it: R555 takes one dash only, and later releases have two."""
    content = program.read_bytes()
    if b"multiuser-server" not in content:
        return None
    return "--multiuser-server" if b"--multiuser-server" in content else "-multiuser-server"


class Daemon:
    """Starts, questions and stops one daemon, in a process group with only its server."""

    def __init__(
        self, spec: DaemonSpec, folders: Folders, program: Path, environment: Mapping[str, str]
    ) -> None:
        self.spec = spec
        self._folders = folders
        self._program = program
        self._environment = {
            **environment,
            "CUDA_VISIBLE_DEVICES": ",".join(spec.devices),
            "CUDA_MPS_PIPE_DIRECTORY": str(folders.pipe),
            "CUDA_MPS_LOG_DIRECTORY": str(folders.log),
        }
        self._process: asyncio.subprocess.Process | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def _has_socket(self) -> bool:
        """A link left by a tenant could lead our commands to another tenant's daemon."""
        try:
            return stat.S_ISSOCK((self._folders.pipe / "control").lstat().st_mode)
        except OSError:
            return False

    async def ask(self, *commands: str) -> list[str]:
        if not self._has_socket():
            raise NodeError("the MPS control daemon's socket is gone")
        stdin = "".join(f"{command}\n" for command in commands)
        return (
            await run_program([self._program], self._environment, stdin, _ANSWER_SECONDS)
        ).splitlines()

    async def start(self, *, private_shm: bool) -> None:
        def in_child() -> None:
            die_with_parent()
            if private_shm:
                self._folders.take_shm()

        flags = ["-f"]
        if self.spec.multi_user:
            flag = multi_user_flag(self._program)
            if flag is None:
                raise NodeError("the MPS control daemon did not start: it has no multi-user mode")
            flags.append(flag)
        self._folders.empty_pipe()
        output = self._folders.log / "output.log"
        output.unlink(missing_ok=True)
        with output.open("xb") as log:
            # anyio cannot run code between fork and exec, so this one process is asyncio's.
            self._process = await asyncio.create_subprocess_exec(
                self._program,
                *flags,
                env=self._environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=in_child,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self._has_socket():
            if not self.running or time.monotonic() > deadline:
                raise NodeError(f"the MPS control daemon did not start: {self._folders.log_tail()}")
            await anyio.sleep(0.002)
        await self._set_limits()

    async def _set_limits(self) -> None:
        if (percent := self.spec.thread_percent) is not None:
            name = "default_active_thread_percentage"
            answer = await self.ask(f"set_{name} {percent}", f"get_{name}")
            if answer[-1:] != [f"{percent}.0"]:
                raise NodeError(f"the MPS daemon did not take {percent}% of threads: {answer}")
        for ordinal, mib in enumerate(self.spec.memory_mib):
            if mib is not None:
                name = f"default_device_pinned_mem_limit {ordinal}"
                answer = await self.ask(f"set_{name} {mib}M", f"get_{name}")
                if not answer or not shows_limit(answer[-1], mib):
                    raise NodeError(f"the MPS daemon did not take the limit {mib}M: {answer}")

    async def ensure_server(self, *, fresh: bool = False) -> None:
        """Until a server holds the GPU, a client that misses the daemon would run unlimited."""
        if not fresh and await self._server():
            return
        try:
            await self._start_server()
        except NodeError as error:
            # Only the daemon's output says why.
            raise NodeError(f"the MPS server did not start: {self._folders.log_tail()}") from error

    async def _start_server(self) -> None:
        deadline = time.monotonic() + _SERVER_SECONDS
        answer = await self.ask(f"start_server -uid {self.spec.uid}", "get_server_list")
        while True:
            if pids := [line for line in answer if line.isdigit()]:
                status = " ".join(await self.ask(f"get_server_status {pids[0]}"))
                # Daemons before R525 lack this command; the server's presence must do there.
                if "ACTIVE" in status or "Unknown command" in status:
                    return
            elif "exited with status" in self._folders.log_tail():
                raise NodeError("the server exited")
            if time.monotonic() > deadline:
                raise NodeError("no server became active")
            await anyio.sleep(0.1)
            answer = await self.ask("get_server_list")

    async def _server(self) -> str | None:
        """Its pid. A daemon runs one at a time."""
        return next(filter(_PID.fullmatch, await self.ask("get_server_list")), None)

    async def faulted_clients(self) -> list[int] | None:
        """The clients that keep the server in FAULT. None if it is in any other state."""
        server = await self._server()
        if not server or "FAULT" not in " ".join(await self.ask(f"get_server_status {server}")):
            return None
        clients = await self.ask(f"get_client_list {server}")
        return [int(line) for line in clients[:_MAX_CLIENTS] if _PID.fullmatch(line)]

    async def terminate(self, client_pids: Sequence[int]) -> None:
        """Ends these clients' CUDA contexts, after which a signal to them harms no other client."""
        if server := await self._server():
            answers = await self.ask(*(f"terminate_client {server} {pid}" for pid in client_pids))
            # Each answer is CUDA's result code.
            if [answer.strip() for answer in answers] != ["0"] * len(client_pids):
                raise NodeError(f"terminate_client answered {quoted(' '.join(answers))}, and not 0")

    async def stop(self, *, politely: bool = True) -> None:
        if self._process is None:
            return
        if politely and self.running:
            with contextlib.suppress(NodeError):
                await self.ask("quit")
                with anyio.move_on_after(5):
                    await self._process.wait()
        # The group also holds the server. The pid file is the tenants' to forge, and never read.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()
        self._process = None
