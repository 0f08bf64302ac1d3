"""The simulated checkpoint calls, as another process makes them."""

import ctypes
import shutil
import signal
import subprocess
import sys
import uuid
from ctypes import byref, c_int, c_uint32, c_void_p
from pathlib import Path

import pynvml
import pytest

from gpu_sandbox import faults
from gpu_sandbox.hardware import cuda, loader, nvml, processes
from gpu_sandbox.hardware.cuda_errors import Error
from gpu_sandbox.hardware.machine import Machine
from gpu_sandbox.hardware.processes import CHECKPOINTED, FAILED, LOCKED, RUNNING
from tests.support.cluster import eventually, need_real_kubelet

MIB = 2**20
STEPS = ("Lock", "Checkpoint", "Restore", "Unlock")
# It fills 8 MiB of a GiB, and counts the bytes that differ each time that it is asked.
CLIENT = """
import ctypes, os, sys
from ctypes import byref, c_size_t, c_uint64, c_void_p
cuda, start, data = ctypes.CDLL("libcuda.so.1"), c_uint64(), os.urandom(2**23)
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)
assert not cuda.cuMemAlloc_v2(byref(start), c_size_t(2**30))
address, size = c_uint64(start.value + 2**29), c_size_t(len(data))
assert not cuda.cuMemcpyHtoD_v2(address, data, size)
print("ready", flush=True)
for _ in sys.stdin:
    print("reading", flush=True)
    assert not cuda.cuMemcpyDtoH_v2(back := ctypes.create_string_buffer(len(data)), address, size)
    print((int.from_bytes(back.raw) ^ int.from_bytes(data)).bit_count(), flush=True)
"""
CALLER = """
import ctypes, sys
print(getattr(ctypes.CDLL("libcuda.so.1"), sys.argv[1])(int(sys.argv[2]), None))
"""


class Bench:
    def __init__(self, folder):
        self.machine = Machine(folder)
        self.children = []

    def build(self, gpus="t4:1", driver="580.65.06"):
        self.machine.build(gpus, driver=driver).set_node(copy_time_scale=0)
        self.cuda = cuda.Library(self.machine.folder)
        self.cuda.cuInit(0)
        return self

    def python(self, script, *arguments, within=()):
        libraries = next(self.machine.driver_root.glob("usr/lib/*"))
        child = subprocess.Popen(
            [*within, sys.executable, "-c", script, *map(str, arguments)],
            env=self.machine.environment | {"LD_LIBRARY_PATH": str(libraries)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        self.children.append(child)
        return child

    def client(self, within=()):
        child = self.python(CLIENT, within=within)
        assert child.stdout.readline() == "ready\n"
        return child

    def add(self, mib=1000, **details):
        return self.machine.add_process(0, mib, str(uuid.uuid4()), **details)

    def fault(self, name, value=""):
        faults.FAULTS[name][1](self.machine, 0, value)

    def call(self, name, pid, arguments=None):
        return getattr(self.cuda, f"cuCheckpointProcess{name}")(pid, arguments)

    def take(self, pid, *steps):
        assert [self.call(step, pid) for step in steps] == [0] * len(steps)

    def state(self, pid):
        state = c_int()
        assert self.call("GetState", pid, byref(state)) == 0
        return state.value

    def on_gpu(self):
        """NVML's pids, and the MiB that it counts as used."""
        library, gpu = nvml.Library(self.machine.folder), c_void_p()
        library.nvmlDeviceGetHandleByIndex_v2(0, byref(gpu))
        listed, count = (pynvml.c_nvmlProcessInfo_t * 8)(), c_uint32(8)
        library.nvmlDeviceGetComputeRunningProcesses_v3(gpu, byref(count), listed)
        library.nvmlDeviceGetMemoryInfo_v2(gpu, byref(memory := pynvml.c_nvmlMemory_v2_t()))
        return [process.pid for process in listed[: count.value]], memory.used // MIB

    def cgroup_file(self, pid, name):
        cgroup = (self.machine.proc_root / f"{pid}/cgroup").read_text().strip().removeprefix("0::/")
        return (self.machine.sys_root / "fs/cgroup" / cgroup / name).read_text().split()[-1]

    def available_mib(self):
        return int((self.machine.proc_root / "meminfo").read_text().split()[-2]) // 1024


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for call in loader.CGROUP_CALLS:
        monkeypatch.setattr(*call)
    bench = Bench(tmp_path / "machine").build()
    yield bench
    for child in bench.children:
        child.kill()
        child.communicate()


def ask_to_read(client):
    client.stdin.write("\n")
    assert client.stdout.readline() == "reading\n"


def test_each_call_works_from_one_state_only(bench):
    pid = bench.add()
    starts = dict(zip(STEPS, (RUNNING, LOCKED, CHECKPOINTED, LOCKED), strict=True))
    for step, state in starts.items():
        assert bench.state(pid) == state
        for other in (other for other in STEPS if starts[other] != state):
            assert bench.call(other, pid) == Error.ILLEGAL_STATE
        bench.take(pid, step)
    assert bench.state(pid) == RUNNING


def test_a_process_without_cuda_is_told_from_one_that_does_not_exist(bench):
    plain = bench.python("input()").pid
    assert bench.call("GetRestoreThreadId", plain, byref(c_int())) == Error.NOT_INITIALIZED
    assert bench.call("GetRestoreThreadId", 2**30, byref(c_int())) == Error.INVALID_VALUE
    assert bench.call("GetRestoreThreadId", bench.add(), byref(c_int())) == 0


def test_a_struct_must_be_whole_and_zero_where_it_is_reserved(bench):
    pid = bench.add()
    assert bench.call("Lock", pid, byref((c_uint32 * 2)(100))) == Error.INVALID_VALUE
    assert bench.call("Lock", pid, byref((c_uint32 * 16)(100, 1))) == Error.INVALID_VALUE
    assert bench.call("Lock", pid, ctypes.pointer((c_uint32 * 16)(100))) == 0
    assert bench.call("Checkpoint", pid, byref((c_uint32 * 16)(100))) == Error.INVALID_VALUE


def test_restoring_needs_cuda_to_be_initialized(bench):
    bench.take(pid := bench.add(), "Lock", "Checkpoint")
    fresh = cuda.Library(bench.machine.folder)
    assert fresh.cuCheckpointProcessRestore(pid, None) == Error.NOT_INITIALIZED
    bench.take(pid, "Restore")


def test_a_driver_before_r570_lacks_the_calls(bench):
    assert not hasattr(bench.build(driver="550.54.14").cuda, "cuCheckpointProcessLock")


@pytest.mark.parametrize("wrong_bits", [0, 1])
def test_a_clients_memory_leaves_the_gpu_and_comes_back_while_its_calls_wait(bench, wrong_bits):
    client = bench.client()
    assert bench.on_gpu() == ([client.pid], 1324)
    bench.take(client.pid, "Lock", "Checkpoint")
    assert bench.on_gpu() == ([], 0)
    gpu_file = bench.machine.process(client.pid)["files"]["gpu"]
    assert Path(f"/proc/{client.pid}/fd/{gpu_file}").stat().st_size == 0
    ask_to_read(client)  # were it not held up, it would find only zeros
    bench.machine.set_fault("restore-corrupts", present=bool(wrong_bits))
    bench.take(client.pid, "Restore")
    assert bench.on_gpu() == ([client.pid], 1324)
    bench.take(client.pid, "Unlock")
    assert int(client.stdout.readline()) == wrong_bits


def test_a_client_in_a_container_is_known_by_its_pid_on_the_host(bench):
    need_real_kubelet()
    client = bench.client([shutil.which("unshare"), "--pid", "--mount-proc", "--kill-child"])
    (pid,), _ = bench.on_gpu()
    assert f"PPid:\t{client.pid}\n" in Path(f"/proc/{pid}/status").read_text()
    bench.take(pid, *STEPS)
    ask_to_read(client)
    assert client.stdout.readline() == "0\n"


def test_a_lock_that_times_out_leaves_the_process_running(bench):
    pid = bench.add()
    bench.fault("endless-kernel")
    assert bench.call("Lock", pid, byref((c_uint32 * 16)(50))) == Error.NOT_READY
    assert bench.state(pid) == RUNNING


def test_a_call_hangs_until_the_repair_and_changes_nothing_meanwhile(bench):
    bench.take(pid := bench.add(), "Lock")
    bench.fault("hang-call", "cuCheckpointProcessCheckpoint")
    caller = bench.python(CALLER, "cuCheckpointProcessCheckpoint", pid)
    with pytest.raises(subprocess.TimeoutExpired):
        caller.wait(0.5)
    assert bench.state(pid) == LOCKED
    bench.machine.repair(0)
    assert caller.stdout.readline() == "0\n"
    with pytest.raises(ValueError, match="choose from cuCheckpointProcessLock"):
        bench.fault("hang-call", "Lock")


def test_a_copy_takes_its_time_and_goes_on_without_its_caller(bench):
    bench.take(pid := bench.add(10000), "Lock")
    bench.fault("copy-time", "1000")
    caller = bench.python(CALLER, "cuCheckpointProcessCheckpoint", pid)
    left = eventually(lambda: processes.seconds_of_copying(bench.machine.process(pid)))
    assert left / 1000 == pytest.approx(1 + 10000 * MIB / 2.5e9, abs=0.1)
    caller.kill()
    assert bench.on_gpu() == ([pid], 10000)


def test_a_caller_that_is_killed_loses_no_memory(bench):
    client = bench.client()
    bench.take(client.pid, "Lock")
    bench.fault("copy-time", "0.3")
    caller = bench.python(CALLER, "cuCheckpointProcessCheckpoint", client.pid)
    eventually(lambda: bench.machine.process(client.pid).get("on_host"))
    caller.kill()
    assert bench.state(client.pid) == CHECKPOINTED
    assert bench.on_gpu() == ([], 0)
    bench.take(client.pid, "Restore", "Unlock")
    ask_to_read(client)
    assert client.stdout.readline() == "0\n"


def test_the_copy_is_charged_to_the_cgroup_and_the_node(bench):
    pid = bench.add(3000, ram_limit_mib=4096)
    assert int(bench.cgroup_file(pid, "memory.max")) == 4096 * MIB
    used, available = int(bench.cgroup_file(pid, "memory.current")), bench.available_mib()
    bench.take(pid, "Lock", "Checkpoint")
    assert int(bench.cgroup_file(pid, "memory.current")) == used + 3000 * MIB
    assert bench.available_mib() == available - 3000
    bench.take(pid, "Restore")
    assert int(bench.cgroup_file(pid, "memory.current")) == used
    assert bench.available_mib() == available


def test_a_copy_past_the_cgroups_limit_or_the_nodes_ram_kills_the_process(bench):
    bench.take(pid := bench.add(3000, ram_limit_mib=3000), "Lock")
    assert bench.call("Checkpoint", pid) == Error.OPERATING_SYSTEM
    assert bench.on_gpu() == ([], 0)
    client = bench.client()
    bench.fault("node-ram", "5000")
    bench.take(client.pid, "Lock")
    assert bench.call("Checkpoint", client.pid) == Error.OPERATING_SYSTEM
    assert client.wait() == -signal.SIGKILL


def test_a_locked_process_uses_the_cpu_only_once_it_is_given_more_work(bench):
    bench.take(pid := bench.add(busy_percent=40), "Lock", "Checkpoint")
    asleep = bench.cgroup_file(pid, "cpu.stat")
    assert bench.cgroup_file(pid, "cpu.stat") == asleep
    bench.machine.set_busy(pid, 41)
    eventually(lambda: int(bench.cgroup_file(pid, "cpu.stat")) > int(asleep))


def assert_ruined(bench, pid):
    assert bench.state(pid) == FAILED
    assert {bench.call(step, pid) for step in STEPS} == {Error.ILLEGAL_STATE}


def test_managed_memory_ruins_the_process_which_keeps_its_memory(bench):
    bench.take(pid := bench.add(), "Lock")
    bench.fault("managed-memory")
    assert bench.call("Checkpoint", pid) == Error.NOT_SUPPORTED
    assert_ruined(bench, pid)
    assert bench.on_gpu() == ([pid], 1000)


def test_a_restore_with_too_little_free_memory_cannot_be_tried_again(bench):
    bench.take(pid := bench.add(10000), "Lock", "Checkpoint")
    other = bench.add(10000)
    assert bench.call("Restore", pid) == Error.OUT_OF_MEMORY
    bench.machine.end_process(other)
    assert_ruined(bench, pid)


def test_a_driver_may_hide_that_a_restore_has_failed(bench):
    bench.take(pid := bench.add(), "Lock", "Checkpoint")
    bench.fault("restore-runs-out")
    bench.fault("failed-restore-hidden")
    assert bench.call("Restore", pid) == Error.OUT_OF_MEMORY
    bench.fault("repair")
    assert bench.state(pid) == CHECKPOINTED
    assert bench.call("Restore", pid) == Error.OPERATING_SYSTEM


def smi(machine, *words):
    subprocess.run([machine.driver_root / "usr/bin/nvidia-smi", "-i", "0", *words], check=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda machine: smi(machine, "--gpu-reset"),
        lambda machine: [smi(machine, "-mig", mode) for mode in "10"],
        lambda machine: machine.install_driver("580.82.07"),
    ],
    ids=["reset", "mig and back", "new driver"],
)
def test_nothing_stops_a_change_to_the_gpu_that_ruins_a_checkpointed_process(bench, change):
    bench.build("h100:1").take(pid := bench.add(), "Lock", "Checkpoint")
    change(bench.machine)
    assert bench.call("Restore", pid) == Error.UNKNOWN
    assert_ruined(bench, pid)


def test_mig_and_mps_are_not_supported(bench):
    pid = bench.add()
    bench.add(28, daemon=1)
    assert bench.call("Lock", pid) == Error.NOT_SUPPORTED
    bench.build("h100+mig:1").take(pid := bench.add(), "Lock")
    assert bench.call("Checkpoint", pid) == Error.OUT_OF_MEMORY
    bench.take(pid, "Unlock")
