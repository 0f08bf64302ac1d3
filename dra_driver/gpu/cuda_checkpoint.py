"""CUDA's checkpoint calls, which move a process's GPU memory to its own RAM and back.

Each call has a child process of its own, because a call that hangs cannot be cancelled, and must
hold up no other. The child is killed at the deadline, on cancellation, and with the plugin.
"""

import enum
import json
import math
import os
import sys
from pathlib import Path

import anyio

from dra_driver.errors import NoAnswerError, NodeError
from dra_driver.gpu.cuda_checkpoint_call import MODULE, Answer, Code
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.programs import run_program

QUESTION_SECONDS = 20.0
# The driver gives a lock up before we give up on the driver, so that the process surely runs on.
_LOCKS_PART_OF_THE_TIME = 0.6
# The driver answers NOT_INITIALIZED for a process without CUDA, and OPERATING_SYSTEM for none at all.
_MAY_MEAN_NO_CUDA = (Code.INVALID_VALUE, Code.NOT_INITIALIZED, Code.OPERATING_SYSTEM)


class ProcessState(enum.IntEnum):
    """CUprocessState. FAILED is final, and the last two come only with storage that we do not use."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3
    CHECKPOINTING = 4
    RESTORING = 5


class CudaTimeoutError(NoAnswerError):
    """The call did not end in time. It may still have taken effect, so ask for the state."""


class NoCheckpointCallsError(NodeError):
    """The node's GPU driver lacks the calls. No process of a tenant can cause this."""


class NoCudaProcessError(NodeError):
    """The process has ended, or has no CUDA state."""


class CudaRefusedError(NodeError):
    """The driver answered with an error. `code` is its CUresult."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class CudaNotSupportedError(CudaRefusedError):
    """The GPU cannot do it, or else the process cannot, as when it has managed memory."""


def _exists(pid: int) -> bool:
    return Path("/proc", str(pid)).exists()


class CudaCheckpoint:
    """The calls, by the pids of this process's own namespace.

    Besides the errors above, each may raise TransientError: no driver, or a child that failed.
    """

    def __init__(self, root: DriverRoot, scratch: Path) -> None:
        self._root = root
        self._scratch = scratch

    async def has_cuda_state(self, pid: int, seconds: float = QUESTION_SECONDS) -> bool:
        """True of a suspended process too, which NVML does not list."""
        try:
            await self._ask("GetRestoreThreadId", pid, seconds)
        except NoCudaProcessError:
            return False
        return True

    async def state(self, pid: int, seconds: float = QUESTION_SECONDS) -> ProcessState:
        value = await self._ask("GetState", pid, seconds)
        try:
            return ProcessState(value)
        except ValueError as error:
            raise NodeError(f"process {pid} is in the unknown CUDA state {value}") from error

    async def lock(self, pid: int, seconds: float) -> None:
        """RUNNING to LOCKED. Work that was sent finishes, and new CUDA calls wait."""
        await self._step("Lock", pid, seconds)

    async def checkpoint(self, pid: int, seconds: float) -> None:
        """LOCKED to CHECKPOINTED. A failure may ruin the process."""
        await self._step("Checkpoint", pid, seconds)

    async def restore(self, pid: int, seconds: float) -> None:
        """CHECKPOINTED to LOCKED. If the GPU lacks the memory, the process is lost."""
        await self._step("Restore", pid, seconds)

    async def unlock(self, pid: int, seconds: float = QUESTION_SECONDS) -> None:
        """LOCKED to RUNNING."""
        await self._step("Unlock", pid, seconds)

    async def _ask(self, name: str, pid: int, seconds: float) -> int:
        try:
            return await self._call(name, pid, seconds)
        except CudaRefusedError as error:
            # For a process that exists, the operating system's error may be a lack of rights.
            if error.code in (Code.INVALID_VALUE, Code.NOT_INITIALIZED) or not _exists(pid):
                raise NoCudaProcessError(
                    f"process {pid} has ended, or does not use CUDA"
                ) from error
            raise

    async def _step(self, name: str, pid: int, seconds: float) -> None:
        deadline = anyio.current_time() + seconds
        try:
            await self._call(name, pid, seconds)
        except CudaRefusedError as error:
            if name == "Lock" and error.code == Code.NOT_READY:
                raise CudaTimeoutError(
                    f"process {pid} did not finish its work on the GPU"
                ) from error
            if error.code in _MAY_MEAN_NO_CUDA:
                await self._ask("GetRestoreThreadId", pid, deadline - anyio.current_time())
            raise

    async def _call(self, name: str, pid: int, seconds: float) -> int:
        function = f"cuCheckpointProcess{name}"
        subject = f"{function} on process {pid}"
        timeout_ms = max(1, int(1000 * seconds * _LOCKS_PART_OF_THE_TIME))  # 0 would mean for ever
        command = [
            sys.executable,
            "-m",
            MODULE,
            function,
            *map(str, (pid, timeout_ms, os.getpid())),
        ]
        try:
            environment = self._root.cuda_environment(self._scratch)
            with anyio.fail_after(seconds):
                output = await run_program(command, environment, seconds=math.inf)
        except TimeoutError as error:
            raise CudaTimeoutError(f"{subject} did not answer within {seconds:.3g} s") from error
        except OSError as error:
            raise NoAnswerError(f"{subject} cannot be run: {error}") from error
        try:
            answer = Answer(*json.loads(output.strip().rpartition("\n")[2]))
        except (ValueError, TypeError) as error:
            raise NoAnswerError(f"{subject} gave no answer: {output.strip()[-200:]}") from error
        if answer.code is None:
            raise NoCheckpointCallsError(answer.error)
        if answer.code:
            refusal = (
                CudaNotSupportedError if answer.code == Code.NOT_SUPPORTED else CudaRefusedError
            )
            raise refusal(f"{subject}: {answer.error}", answer.code)
        return answer.value
