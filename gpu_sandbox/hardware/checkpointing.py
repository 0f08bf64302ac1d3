"""libcuda's cuCheckpointProcess calls, by which one process moves another's GPU memory to RAM.

    RUNNING <-> LOCKED <-> CHECKPOINTED, and FAILED for good

Each step is stored at once, with the time at which its copy will end. So a caller that is killed has
either changed nothing, or left a step that completes without it.
"""

import ctypes
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import accounting, contents, pids, processes
from . import state as store
from .cuda_errors import Error
from .models import MODELS
from .nvml import Refused
from .processes import CHECKPOINTED, FAILED, LOCKED, RUNNING
from .state import Json

PREFIX = "cuCheckpointProcess"
CALLS = ("Lock", "Checkpoint", "Restore", "Unlock", "GetState", "GetRestoreThreadId")
FIRST_SERIES = 570
EXCLUSIVE_PROCESS = 3
_ARGUMENT_BYTES = 64
_START_SECONDS, _BYTES_A_SECOND = 1, 2.5e9
_POLL_SECONDS = 0.02


def _read_arguments(pointer: Any, *, used_bytes: int = 0) -> int:
    """The number at the start of a call's optional struct. The rest is reserved, and must be zero."""
    if not (address := ctypes.cast(pointer, ctypes.c_void_p).value):
        return 0
    if hasattr(pointer, "_obj") and ctypes.sizeof(pointer._obj) < _ARGUMENT_BYTES:
        raise Refused(Error.INVALID_VALUE)  # the real one would read past its end
    raw = ctypes.string_at(address, _ARGUMENT_BYTES)
    if any(raw[used_bytes:]):
        raise Refused(Error.INVALID_VALUE)
    return int.from_bytes(raw[:used_bytes], "little")


def _give(pointer: Any, number: int) -> None:
    if not (out := ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))):
        raise Refused(Error.INVALID_VALUE)
    out[0] = number


class Call:
    """One call on one process. The methods have the driver's names, less the prefix."""

    def __init__(self, machine: Path, name: str, pid: int) -> None:
        self._machine = machine
        self._name = PREFIX + name
        self._pid = pid
        self._look()
        while self._gpu["hangs"] or self._gpu["hanging_call"] == self._name:
            self._wait()
        self._fail_as_told()
        self._finish_copying()  # one thread of the process serves all these calls, in turn

    def _look(self) -> None:
        self._state = store.read(self._machine)
        everywhere = processes.everywhere(self._machine, self._state)
        found = [(gpu, process) for gpu, process in everywhere if process["pid"] == self._pid]
        if not found:
            exists = pids.started_at(self._pid) is not None
            raise Refused(Error.NOT_INITIALIZED if exists else Error.INVALID_VALUE)
        if len(found) > 1:
            raise Refused(Error.NOT_SUPPORTED)  # the real driver can, but only one is simulated
        self._gpu, self._process = found[0]

    def _wait(self) -> None:
        time.sleep(_POLL_SECONDS)
        try:
            self._look()
        except Refused as ended:
            raise Refused(Error.OPERATING_SYSTEM) from ended

    def _finish_copying(self) -> None:
        while processes.seconds_of_copying(self._process):
            self._wait()

    def _fail_as_told(self) -> None:
        if self._gpu["lost"]:
            raise Refused(Error.UNKNOWN)
        if failure := self._gpu["failing"].get(self._name):
            if failure["once"]:
                with store.changing(self._machine) as state:
                    gpu = next(gpu for gpu in state["gpus"] if gpu["uuid"] == self._gpu["uuid"])
                    gpu["failing"].pop(self._name, None)
            raise Refused(failure["code"])

    def _has(self, fault: str) -> bool:
        return fault in self._state["faults"]

    def _step(self, start: int, take: Callable[[Json], Error | None]) -> None:
        """Takes a step from one state. `take` returns the error of one that fails, and is stored."""
        with processes.changing(self._machine, self._process) as process:
            if process is None:
                raise Refused(Error.OPERATING_SYSTEM)
            if processes.state_of(process) != start or processes.seconds_of_copying(process):
                raise Refused(Error.ILLEGAL_STATE)
            self._look()
            try:
                error = take(process)
            except OSError as cause:  # it has ended, or is another user's
                raise Refused(Error.OPERATING_SYSTEM) from cause
        if error:
            raise Refused(error)
        self._process = process

    def _copy(self, process: Json, source: str, target: str, *, corrupts: bool = False) -> None:
        seconds = _START_SECONDS + process["mib"] * 2**20 / _BYTES_A_SECOND
        process["copied_at"] = time.monotonic() + seconds * self._state["copy_time_scale"]
        if files := process.get("files"):
            contents.copy(self._pid, files[source], files[target], corrupts=corrupts)

    def _clear(self, source: str) -> None:
        """Only once the step is stored, or a caller that is killed would lose the contents."""
        if files := self._process.get("files"):
            try:
                contents.clear(self._pid, files[source])
            except OSError as cause:
                raise Refused(Error.OPERATING_SYSTEM) from cause

    def GetRestoreThreadId(self, out: Any) -> None:
        _give(out, self._pid + 1)

    def GetState(self, out: Any) -> None:
        is_hidden = self._process.get("hides_failure")
        _give(out, CHECKPOINTED if is_hidden else processes.state_of(self._process))

    def Lock(self, arguments: Any) -> None:
        timeout_ms = _read_arguments(arguments, used_bytes=4)
        deadline = time.monotonic() + (timeout_ms / 1000 or math.inf)
        while self._has("endless-kernel") and processes.state_of(self._process) == RUNNING:
            if time.monotonic() > deadline:
                raise Refused(Error.NOT_READY)
            self._wait()
        self._step(RUNNING, self._lock)

    def _lock(self, process: Json) -> Error | None:
        if any("daemon" in p for p in processes.on_gpu(self._machine, self._gpu)):
            return Error.NOT_SUPPORTED  # it is a client of MPS, or the server
        processes.update(process, state=LOCKED, busy_when_locked=process.get("busy", 0))
        return None

    def Unlock(self, arguments: Any) -> None:
        _read_arguments(arguments)
        self._step(LOCKED, self._unlock)

    def _unlock(self, process: Json) -> None:
        processes.update(process, state=RUNNING, mib=process.pop("next_mib", process["mib"]))
        del process["busy_when_locked"]

    def Checkpoint(self, arguments: Any) -> None:
        _read_arguments(arguments)
        self._step(LOCKED, self._checkpoint)
        self._clear("gpu")
        self._finish_copying()

    def _checkpoint(self, process: Json) -> Error | None:
        if self._gpu["mig"]:
            return Error.OUT_OF_MEMORY  # MIG is not supported, and users report this code
        if self._has("managed-memory") or process.get("managed"):
            process["state"] = FAILED
            return Error.NOT_SUPPORTED
        if not accounting.has_room_for_copy(self._machine, self._state, process):
            process["oom_killed"] = True
            if "real" in process:
                pids.kill(self._pid, process["real"])
            return Error.OPERATING_SYSTEM
        self._copy(process, "gpu", "host")
        process.update(state=CHECKPOINTED, on_host=True, resets=self._gpu["resets"])
        return None

    def Restore(self, arguments: Any) -> None:
        if _read_arguments(arguments, used_bytes=12):
            raise Refused(Error.NOT_SUPPORTED)  # moving to another GPU is not simulated
        if self._process.get("hides_failure"):
            raise Refused(Error.OPERATING_SYSTEM)
        self._step(CHECKPOINTED, self._restore)
        self._clear("host")
        self._finish_copying()

    def _restore(self, process: Json) -> Error | None:
        if error := self._obstacle_to_restoring(process):
            process.update(state=FAILED, hides_failure=self._has("failed-restore-hidden"))
            return error
        self._copy(process, "host", "gpu", corrupts=self._has("restore-corrupts"))
        process.update(state=LOCKED, on_host=False)
        return None

    def _obstacle_to_restoring(self, process: Json) -> Error | None:
        gpu, model = self._gpu, MODELS[self._gpu["model"]]
        if gpu["resets"] != process["resets"] or gpu["mig"]:
            return Error.UNKNOWN
        others = processes.on_gpu(self._machine, gpu)
        if others and gpu["compute_mode"] == EXCLUSIVE_PROCESS:
            return Error.DEVICE_UNAVAILABLE
        free_mib = model.memory_mib - model.reserved_mib - sum(other["mib"] for other in others)
        if process["mib"] > free_mib or self._has("restore-runs-out"):
            return Error.OUT_OF_MEMORY
        return None
