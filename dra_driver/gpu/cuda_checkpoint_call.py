"""A program that makes one of CUDA's checkpoint calls, and prints the answer as JSON.

It takes the call's name, the pid to act on, the lock's timeout in milliseconds, and its parent's
pid. It makes no context, and imports little, so that it starts quickly.
"""

import ctypes
import enum
import json
import os
import sys
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64
from typing import Any, NamedTuple

from dra_driver.lifeline import die_with

MODULE = "dra_driver.gpu.cuda_checkpoint_call"


class Code(enum.IntEnum):
    """The values of CUresult that we tell apart."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    OPERATING_SYSTEM = 304
    ILLEGAL_STATE = 401
    NOT_READY = 600
    NOT_SUPPORTED = 801


class LockArguments(ctypes.Structure):
    """CUcheckpointLockArgs."""

    _fields_ = (("timeoutMs", c_uint), ("reserved0", c_uint), ("reserved1", c_uint64 * 7))


class NoArguments(ctypes.Structure):
    """All zeros, which mean the same GPU, and the process's own RAM for the copy."""

    _fields_ = (("reserved", c_uint64 * 8),)


SECOND_ARGUMENTS: dict[str, Any] = {
    "cuCheckpointProcessGetRestoreThreadId": c_int,
    "cuCheckpointProcessGetState": c_int,
    "cuCheckpointProcessLock": LockArguments,
    "cuCheckpointProcessCheckpoint": NoArguments,
    "cuCheckpointProcessRestore": NoArguments,
    "cuCheckpointProcessUnlock": NoArguments,
}
"""Each call takes a pid, and then a pointer to this."""


class Answer(NamedTuple):
    """What the program prints."""

    code: int | None
    """None if the library or the call is not there."""
    error: str = ""
    value: int = 0


def _call(function: str, pid: int, timeout_ms: int) -> Answer:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        call = getattr(library, function)
    except OSError as error:
        return Answer(None, f"the CUDA driver cannot be loaded: {error}")
    except AttributeError:
        return Answer(None, f"the GPU driver has no {function}; upgrade it to R580 or later")
    argument = SECOND_ARGUMENTS[function]()
    if isinstance(argument, LockArguments):
        argument.timeoutMs = timeout_ms
    if function == "cuCheckpointProcessRestore":
        # Only a restore needs this, and only without persistence mode: so a failure here is no answer.
        library.cuInit(0)
    if code := call(pid, byref(argument)):
        name = c_char_p()
        library.cuGetErrorName(code, byref(name))
        return Answer(code, name.value.decode() if name.value else f"error {code}")
    return Answer(0, value=argument.value if isinstance(argument, c_int) else 0)


def main() -> None:
    function, (pid, timeout_ms, parent) = sys.argv[1], map(int, sys.argv[2:])
    die_with(parent)
    # On a line of its own, whatever the library has printed.
    print(f"\n{json.dumps(_call(function, pid, timeout_ms))}", flush=True)
    os._exit(0)  # the library's own clean-up could hang


if __name__ == "__main__":
    main()
