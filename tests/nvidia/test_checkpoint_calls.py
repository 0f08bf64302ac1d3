"""Our use of CUDA's checkpoint calls, against NVIDIA's own cuda.h and libcuda."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import pytest

from dra_driver.gpu import cuda_checkpoint_call as calls
from dra_driver.gpu.cuda_checkpoint import ProcessState
from gpu_sandbox import programs
from tests.support import nvidia

pytestmark = pytest.mark.upstream
POINTED_TO = {
    "cuCheckpointProcessGetRestoreThreadId": "int",
    "cuCheckpointProcessGetState": "CUprocessState",
    "cuCheckpointProcessLock": "CUcheckpointLockArgs",
    "cuCheckpointProcessCheckpoint": "CUcheckpointCheckpointArgs",
    "cuCheckpointProcessRestore": "CUcheckpointRestoreArgs",
    "cuCheckpointProcessUnlock": "CUcheckpointUnlockArgs",
}


def untrue(claims):
    """Those of these C expressions that a compiler finds false, given NVIDIA's header."""
    lines = ["#include <stddef.h>", "#include <cuda.h>"]
    lines += [f'_Static_assert({claim}, "claim {n}.");' for n, claim in enumerate(claims)]
    command = ["cc", "-fsyntax-only", f"-I{nvidia.cuda_header().parent}", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    failed = {int(n) for n in re.findall(r"claim (\d+)\.", done.stderr)}
    assert failed or not done.returncode, done.stderr
    return [claims[n] for n in sorted(failed)]


def has_type(function, *parameters):
    return f"_Generic(&{function}, CUresult (*)({', '.join(parameters)}): 1, default: 0)"


def test_a_wrong_size_value_or_signature_is_noticed():
    wrong = [
        "sizeof(CUcheckpointLockArgs) == 56",
        "CU_PROCESS_STATE_LOCKED == 2",
        has_type("cuCheckpointProcessLock", "long", "CUcheckpointLockArgs *"),
    ]
    assert untrue(["sizeof(int) == 4", *wrong]) == wrong


def test_each_call_takes_a_pid_and_a_pointer_to_what_we_give_it():
    claims = []
    for function, ours in calls.SECOND_ARGUMENTS.items():
        theirs = POINTED_TO[function]
        claims += [
            has_type(function, "int", f"{theirs} *"),
            f"sizeof({theirs}) == {ctypes.sizeof(ours)}",
            f"_Alignof({theirs}) == {ctypes.alignment(ours)}",
        ]
    assert untrue(claims) == []


def test_no_call_is_a_macro_for_a_later_version_of_itself():
    renamed = re.findall(r"#\s*define\s+(cuCheckpoint\w+)", nvidia.cuda_header().read_text())
    assert renamed == []


def test_the_locks_arguments_have_the_headers_layout():
    claims = []
    for name, _ in calls.LockArguments._fields_:
        field = getattr(calls.LockArguments, name)
        claims += [
            f"offsetof(CUcheckpointLockArgs, {name}) == {field.offset}",
            f"sizeof(((CUcheckpointLockArgs *)0)->{name}) == {field.size}",
        ]
    assert untrue(claims) == []


def test_the_states_and_the_errors_have_the_headers_values():
    claims = [f"CU_PROCESS_STATE_{state.name} == {state.value}" for state in ProcessState]
    claims += [f"CUDA_ERROR_{code.name} == {code.value}" for code in calls.Code]
    assert untrue(claims) == []
    named = set(re.findall(r"CU_PROCESS_STATE_(\w+)", nvidia.cuda_header().read_text()))
    assert named == {state.name for state in ProcessState}


def test_the_copies_of_the_proof_take_what_we_give_them():
    claims = [
        has_type("cuMemcpyHtoD_v2", "CUdeviceptr", "const void *", "size_t"),
        has_type("cuMemcpyDtoH_v2", "void *", "CUdeviceptr", "size_t"),
        f"sizeof(CUdeviceptr) == {ctypes.sizeof(ctypes.c_uint64)}",
    ]
    assert untrue(claims) == []


EACH_CALL = """
import anyio, pathlib, sys
from dra_driver.gpu.cuda_checkpoint import CudaCheckpoint
from dra_driver.gpu.driver_root import DriverRoot

root, pid = pathlib.Path(sys.argv[1]), int(sys.argv[2])
cuda = CudaCheckpoint(DriverRoot(root, root), root / "scratch")
for call in (cuda.has_cuda_state, cuda.state, cuda.lock, cuda.checkpoint, cuda.restore, cuda.unlock):
    try:
        print(anyio.run(call, pid, 60))
    except Exception as error:
        print(type(error).__name__)
"""


def outcomes(library, root, pid):
    """Of each call, made by our own code with this libcuda, on a machine with no GPU."""
    version = library.name.partition(".so.")[2]
    shutil.copyfile(library, root / library.name)
    (root / f"libnvidia-ml.so.{version}").touch()
    for stem in ("libcuda", "libnvidia-ml"):
        (root / f"{stem}.so.1").symlink_to(f"{stem}.so.{version}")
    # As root, cuInit would leave a /dev/nvidiactl on this machine.
    careful = [] if os.geteuid() else ["setpriv", "--bounding-set=-mknod"]
    return programs.run([*careful, sys.executable, "-c", EACH_CALL, root, str(pid)]).split()


@pytest.mark.parametrize("has_ended", [False, True])
def test_the_real_library_has_each_call_and_tells_a_process_without_cuda(tmp_path, has_ended):
    library = next(nvidia.forward_compatible_driver().rglob("libcuda.so.595*"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        if has_ended:
            process.communicate()
        assert outcomes(library, tmp_path, process.pid) == ["False", *["NoCudaProcessError"] * 5]


def test_the_real_library_of_r550_is_seen_to_lack_the_calls(tmp_path):
    library = next(nvidia.whole_driver_root().rglob("libcuda.so.550*"))
    assert outcomes(library, tmp_path, os.getpid()) == ["NoCheckpointCallsError"] * 6
