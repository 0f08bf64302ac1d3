"""Proves that a GPU can suspend a process: its memory must be seen to go, and must come back whole.

As a program it does that in a pod, for `kubectl gpu selftest`.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from dra_driver.errors import NodeError
from dra_driver.gpu.calls import device
from dra_driver.gpu.cuda_checkpoint import CudaCheckpoint, ProcessState
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.gpu.nvml import Nvml
from dra_driver.selftest import pattern
from dra_driver.selftest.proofs import NO_FIGURES, Outcome
from dra_driver.sharing.cgroup_usage import CgroupUsage
from dra_driver.sharing.setup import Host, OwnProcesses
from gpu_core.k8s.quantity import format_mib
from gpu_core.runtime.tasks import background

SECONDS = 120.0
END_SECONDS = 3.0
"""The most that a proof takes past its time, to see its process end."""
_LEAST_MIB, _MOST_MIB = 16, 256
# Two processes with CUDA loaded, and the copy of a context, which is some hundreds of MiB.
_OVERHEAD_MIB = 1024
_FREE_SECONDS, _POLL_SECONDS = 5, 0.1
_MAX_LINE_BYTES = 2**16
_TOO_LITTLE_RAM = (
    f"it needs {format_mib(_OVERHEAD_MIB + 2 * _LEAST_MIB)} of free RAM, "
    "on the node and within the memory limit of whatever runs it"
)


def size_for(spare_mib: int | None) -> int | None:
    """The MiB to fill, or None if too few fit. The copy is allowed twice its size in RAM."""
    size_mib = _MOST_MIB if spare_mib is None else min(_MOST_MIB, (spare_mib - _OVERHEAD_MIB) // 2)
    return size_mib if size_mib >= _LEAST_MIB else None


class _Holder:
    """The process that holds the pattern."""

    def __init__(self, process: Process) -> None:
        assert process.stdout
        self._process = process
        self._lines = BufferedByteReceiveStream(process.stdout)
        self.pid = process.pid

    async def expect_ok(self) -> None:
        last = "it said nothing"
        with contextlib.suppress(anyio.IncompleteRead, anyio.DelimiterNotFound):
            while True:
                raw = await self._lines.receive_until(b"\n", _MAX_LINE_BYTES)
                line = raw.decode(errors="replace").strip()
                if line == pattern.PREFIX + pattern.OK:
                    return
                if line.startswith(pattern.PREFIX):
                    raise NodeError(line.removeprefix(pattern.PREFIX))
                last = line[-200:] or last
        raise NodeError(f"its process ended with {await self._process.wait()}: {last}")

    async def check(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(anyio.BrokenResourceError, ConnectionError):  # it may have ended
            await self._process.stdin.send(b"\n")
        await self.expect_ok()


@dataclass(eq=False)
class Proof:
    """One proof on one GPU, which nothing else may use meanwhile. It changes no setting."""

    _gpu_uuid: str
    _nvml: Nvml
    _root: DriverRoot
    _scratch: Path
    _proc_root: Path = Path("/proc")
    _sys_root: Path = Path("/sys")
    _own_processes: OwnProcesses = field(default_factory=OwnProcesses)
    _doing: str = field(init=False, default="starting")

    @classmethod
    def on(cls, host: Host, gpu_uuid: str) -> "Proof":
        roots = (host.proc_root, host.sys_root)
        return cls(gpu_uuid, host.nvml, host.driver_root, host.scratch, *roots, host.own_processes)

    async def run(self, seconds: float = SECONDS) -> Outcome:
        size_mib = size_for(
            CgroupUsage(self._proc_root, [self._sys_root / "fs/cgroup"]).own_spare_mib()
        )
        if size_mib is None:
            return Outcome(obstacle=_TOO_LITTLE_RAM)
        try:
            with anyio.fail_after(seconds):
                async with self._holder(size_mib) as holder:
                    await self._suspend_and_resume(holder, size_mib, seconds)
        except TimeoutError:
            return Outcome(error=f"it was still {self._doing} after {seconds:g} s")
        except (NodeError, OSError) as error:
            return Outcome(error=str(error))
        return Outcome(size_mib)

    @contextlib.asynccontextmanager
    async def _holder(self, size_mib: int) -> AsyncIterator[_Holder]:
        command = [sys.executable, "-m", pattern.MODULE, str(size_mib), str(os.getpid())]
        environment = self._root.cuda_environment(self._scratch)
        environment["CUDA_VISIBLE_DEVICES"] = self._gpu_uuid
        process = await anyio.open_process(command, env=environment, stderr=subprocess.STDOUT)
        with self._own_processes.including(process.pid):
            try:
                yield _Holder(process)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                with anyio.move_on_after(END_SECONDS, shield=True):
                    await process.wait()

    async def _suspend_and_resume(self, holder: _Holder, size_mib: int, seconds: float) -> None:
        cuda, pid = CudaCheckpoint(self._root, self._scratch), holder.pid
        self._doing = "filling the memory"
        await holder.expect_ok()
        free_mib = await self._free_mib()
        self._doing = "suspending"
        await cuda.lock(pid, seconds)
        await cuda.checkpoint(pid, seconds)
        # Recovery from a crash relies on this call.
        if (state := await cuda.state(pid, seconds)) is not ProcessState.CHECKPOINTED:
            raise NodeError(f"the driver calls the suspended process {state.name}")
        self._doing = "waiting for the memory to be free"
        await self._see_freed(free_mib, size_mib)
        self._doing = "resuming"
        await cuda.restore(pid, seconds)
        await cuda.unlock(pid, seconds)
        self._doing = "checking the memory"
        await holder.check()

    async def _free_mib(self) -> int:
        """Of the whole GPU, since in a pod NVML does not name processes by the pids that we know."""
        if (mib := await self._nvml.read(device.free_mib, self._gpu_uuid)) is None:
            raise NodeError(NO_FIGURES)
        return mib

    async def _see_freed(self, free_before_mib: int, size_mib: int) -> None:
        deadline = anyio.current_time() + _FREE_SECONDS
        while (freed_mib := await self._free_mib() - free_before_mib) < size_mib:
            if anyio.current_time() > deadline:
                raise NodeError(
                    f"NVML shows that suspending freed {max(0, freed_mib)} of {size_mib} MiB"
                )
            await anyio.sleep(_POLL_SECONDS)


async def _in_pod(gpu_uuid: str) -> Outcome:
    root = DriverRoot(Path("/"), Path("/"))
    with tempfile.TemporaryDirectory() as scratch:
        async with background() as tasks:
            nvml = Nvml(root, tasks)
            try:
                return await Proof(gpu_uuid, nvml, root, Path(scratch)).run()
            finally:
                await nvml.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu_uuid")
    parser.add_argument("--output", type=Path, default="/dev/stdout")
    flags = parser.parse_args()
    flags.output.write_text(anyio.run(_in_pod, flags.gpu_uuid).to_text())


if __name__ == "__main__":
    main()
