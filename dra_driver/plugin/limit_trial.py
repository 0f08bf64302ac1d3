"""Tries a hard limit as a container would get it: through the hook, run by the host's own shell.

The container is a throwaway process, alone in a new cgroup.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import anyio
from anyio.abc import Process

from dra_driver.errors import NoAnswerError, NodeError
from dra_driver.plugin import hook_launcher, hook_server
from dra_driver.plugin.cdi import limit_hook
from dra_driver.plugin.hook_server import RuntimeState
from dra_driver.programs import communicate
from dra_driver.sharing import hard_limit
from dra_driver.sharing.hard_limit import LimitRefusedError
from dra_driver.sharing.setup import Host

_NAME = "gpu-dra-trial"
_LIMIT_MIB = 1024
_HOOK_SECONDS = 20
# It ends when its input does, and so with the plugin at the latest.
_CONTAINER = "import sys; sys.stdin.read()"
_FIRST_PROCESS_ROOT = Path("/proc/1/root")


def _hosts_root(host: Host) -> Path:
    """Where a hook has to run, as this process sees it."""
    if host.root.path == Path("/"):
        return host.root.path
    # The pod's mount of the host is read-only, and the hook writes. Process 1 has the real one.
    if not _FIRST_PROCESS_ROOT.samefile(host.root.path):
        raise LimitRefusedError(
            f"{host.root.path} is not process 1's root; the plugin needs hostPID"
        )
    return _FIRST_PROCESS_ROOT


@contextlib.asynccontextmanager
async def _python(*arguments: str) -> AsyncIterator[Process]:
    """A new interpreter. It ends with the block, and so does all that it has started."""
    command = (sys.executable, "-I", "-S", *arguments)
    process = await anyio.open_process(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with anyio.move_on_after(_HOOK_SECONDS, shield=True):
            await process.wait()


class _Trial:
    def __init__(self, host: Host, gpu_uuids: Sequence[str]) -> None:
        self._host = host
        self._gpu_uuids = gpu_uuids
        # Apart from the containers' requests, and on the same mount.
        self._folder = host.limits_folder.with_name("limit-trial")
        self._cgroup = f"/{_NAME}-{secrets.token_hex(4)}"
        self._is_limited = False
        self._failure: NodeError | None = None

    async def _limit(self, _: str, container: RuntimeState) -> None:
        host = self._host
        try:
            is_seen = hard_limit.cgroup_of(host, container.pid) == self._cgroup
            if not is_seen or host.cgroups.processes(self._cgroup) != [container.pid]:
                raise LimitRefusedError("its process is not seen alone in the cgroup made for it")
            for uuid in self._gpu_uuids:
                await hard_limit.apply(host, uuid, self._cgroup, _LIMIT_MIB)
        except NodeError as error:
            self._failure = error
            raise
        self._is_limited = True

    async def _run_hook(self, pid: int) -> tuple[int | None, str]:
        """Returns its exit code, which is None if it took too long, and what it complained of."""
        root, hook = _hosts_root(self._host), limit_hook.hook(self._folder, _NAME)
        state = RuntimeState(id=_NAME, pid=pid).model_dump_json().encode()
        errors = b""
        hook_server.make_doorbell(self._folder)
        async with (
            _python(hook_launcher.__file__, str(root), json.dumps(hook), str(os.getpid())) as shell,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(hook_server.serve, self._folder, self._limit)
            with anyio.move_on_after(_HOOK_SECONDS):
                _, errors = await communicate(shell, state)
            code = shell.returncode
            tasks.cancel_scope.cancel()
        return code, errors.decode(errors="replace").strip()[:200]

    async def run(self) -> None:
        cgroups = self._host.cgroups
        cgroups.folder(self._cgroup).mkdir()
        async with _python("-c", _CONTAINER) as container:
            cgroups.add_process(self._cgroup, container.pid)
            code, complaint = await self._run_hook(container.pid)
            if container.returncode is not None:
                raise NoAnswerError("its throwaway process ended too early")
        if self._failure:
            raise self._failure
        if code is None or code < 0:
            raise NoAnswerError(f"the hook did not finish within {_HOOK_SECONDS} s, or was killed")
        # A shell that runs nothing and reports success would start containers with no limit.
        if code or not self._is_limited:
            cause = complaint or f"it ended with {code}, and set no limit"
            raise LimitRefusedError(f"the node's {hard_limit.SHELL} cannot run the hook ({cause})")

    async def clean_up(self) -> None:
        """Also after an earlier trial, if the plugin was killed in the middle of it."""
        shutil.rmtree(self._folder, ignore_errors=True)
        for cgroup in self._host.cgroups.starting_with(f"{_NAME}-"):
            if not self._host.cgroups.processes(cgroup):
                await hard_limit.remove_cgroup(self._host, self._gpu_uuids, cgroup)


async def run(host: Host, gpu_uuids: Sequence[str]) -> None:
    """Raises NodeError unless each of these GPUs took a limit and reported it back."""
    trial = _Trial(host, gpu_uuids)
    try:
        await trial.clean_up()
        try:
            await trial.run()
        finally:
            with anyio.CancelScope(shield=True):
                await trial.clean_up()
    except (OSError, subprocess.SubprocessError, ExceptionGroup) as error:
        raise NoAnswerError(f"it could not be run ({error})") from error
