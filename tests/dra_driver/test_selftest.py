"""`gpu-dra-plugin selftest`, as a user runs it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.selftest import pattern, suspending
from dra_driver.sharing.cgroup_usage import CgroupUsage
from gpu_sandbox.hardware.cgroups import BACKENDS
from tests.support import make
from tests.support.checkpoints import R580, children_of, is_running
from tests.support.cluster import eventually

R615 = "615.21.04"
SUSPENDING = "suspend and resume"
CAME_BACK = "the memory was freed, and came back whole"
HARD = "hard memory limit per container"


def command(node, *flags):
    program = Path(sys.executable).with_name("gpu-dra-plugin")
    paths = [f"--driver-root={node.machine.driver_root}", f"--kubelet-root={node.folder}/kubelet"]
    return [program, "selftest", *paths, *node.machine.plugin_flags(), *flags]


def selftest(node, *flags):
    """Returns its exit code, and its rows by GPU and strategy. The GPUs must be left as they were."""
    machine, before = node.machine, node.machine.gpus()
    done = subprocess.run(command(node, *flags), capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    settings = ("compute_mode", "time_slice", "mig", "mig_pending", "instances", "cgroup_limits")
    for was, now in zip(before, machine.gpus(), strict=True):
        assert [now[key] for key in settings] == [was[key] for key in settings]
    assert (machine.mps_daemon_pids(), list(machine.sys_root.glob("fs/cgroup/*/"))) == ([], [])
    rows = [re.split(r"  +", line) for line in done.stdout.splitlines()[1:]]
    return done.returncode, {(row[0], row[1]): row[2:] for row in rows}


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_passes_and_shows_each_limit(node, backend):
    node.machine.build("h100:1", driver=R615, cgroup_backend=backend).set_node(copy_time_scale=0)
    assert selftest(node) == (
        0,
        {
            ("0", "whole GPU"): ["ok", "held to 79.1Gi", "132 SMs"],
            ("0", "time slicing"): ["ok", "held to 79.1Gi", "132 SMs"],
            ("0", "time slicing, hard"): ["ok", "held to 2Gi", "132 SMs", HARD],
            ("0", "MPS"): ["ok", "held to 2Gi", "32 of 132 SMs", HARD],
            ("0", "MIG 1g.10gb"): ["ok", "held to 9.7Gi", "16 SMs", "hardware"],
            ("0", SUSPENDING): ["ok", "kept 256Mi", "-", CAME_BACK],
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "driver", "failing", "words"),
    [
        ("mps-memory-ignored", "570.86.15", {"MPS"}, "more than its 2Gi was allocated"),
        ("mps-threads-ignored", "570.86.15", {"MPS"}, "cap of 25% of the threads is not in force"),
        ("cgroup-limit-ignored", R615, {"MPS", "time slicing, hard"}, "more than its 2Gi"),
        ("cgroup-limit-not-kept", R615, {"MPS", "time slicing, hard"}, "did not keep"),
        ("restore-corrupts", R580, {SUSPENDING}, "the memory came back changed"),
        ("wrong-results", "570.86.15", {"whole GPU", "time slicing", "MPS"}, "results are wrong"),
    ],
)
def test_it_fails_when_a_limit_is_planted_wrong(node, fault, driver, failing, words):
    node.machine.build("l4:1", driver=driver).set_fault(fault)
    code, rows = selftest(node)
    failed = {name: row[-1] for (_, name), row in rows.items() if row[0] == "FAIL"}
    assert (code, set(failed)) == (1, failing)
    assert all(words in note for note in failed.values())


@pytest.mark.slow
def test_with_no_changes_it_calls_nothing_that_would_change_a_gpu(node):
    machine = node.machine.build("h100:1")
    for call in ("nvmlDeviceSetComputeMode", "nvmlDeviceSetMigMode"):
        machine.fail_call(0, call)
    code, rows = selftest(node, "--no-changes")
    assert (code, rows["0", "MPS"][0], rows["0", "MIG 1g.10gb"][0]) == (0, "ok", "skipped")
    assert rows["0", SUSPENDING][::3] == [
        "skipped",
        "it needs driver R580 or later, and this is 570.86.15",
    ]
    assert selftest(node)[1]["0", "MPS"][0] == "FAIL"


def test_with_no_changes_it_enables_no_cgroup_controller(node):
    root = node.machine.build("l4:1", driver=R615).cgroup("/")
    root.make("cpu memory")
    node.machine.set_node(copy_time_scale=0)
    _, rows = selftest(node, "--no-changes")
    assert rows["0", SUSPENDING][0] == "ok"
    row = rows["0", "time slicing, hard"]
    assert (row[0], row[-1]) == ("skipped", "it would enable the cgroup controller dmem")
    assert root.subtree_control() == ["cpu", "memory"]


async def test_it_leaves_gpus_in_use_alone(node):
    await node.boot("l4:2", mps=False)
    await node.prepare("uid", node.claim(make.on_index(0)))
    (node.folder / "kubelet/plugins").mkdir(parents=True)
    (node.folder / "kubelet/plugins/gpu.nvidia.com").symlink_to(node.folder / "plugin")
    node.machine.add_process(1, 500, None)
    in_use = ["skipped", "-", "-", "the GPU is in use"]
    assert selftest(node) == (1, {("0", "all"): in_use, ("1", "all"): in_use})


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_it_leaves_no_process_when_it_is_ended_during_a_hung_call(node, ending):
    hanging = "cuCheckpointProcessRestore"
    node.machine.build("l4:1", driver=R580).set(0, hanging_call=hanging)
    with subprocess.Popen(command(node, "--no-changes"), stdout=subprocess.DEVNULL) as run:
        try:
            eventually(lambda: children_of(run.pid, hanging))
            assert children_of(run.pid, pattern.MODULE)
            children = children_of(run.pid)
        finally:
            run.send_signal(ending)
    assert run.returncode
    eventually(lambda: not any(map(is_running, children)))


async def test_the_proof_fails_if_nvml_does_not_show_the_memory_free(node, monkeypatch):
    monkeypatch.setattr(suspending, "_FREE_SECONDS", 0)
    await node.boot("l4", mps=False, driver=R580)
    node.machine.set_node(copy_time_scale=0)
    checkpoint = suspending.CudaCheckpoint.checkpoint

    async def keeping_the_memory(cuda, pid, seconds):
        (held,) = await node.processes(0)
        await checkpoint(cuda, pid, seconds)
        node.machine.add_process(0, held.memory_mib, None)

    monkeypatch.setattr(suspending.CudaCheckpoint, "checkpoint", keeping_the_memory)
    outcome = await suspending.Proof.on(node.host, node.inventory.gpus[0].uuid).run()
    assert outcome.error == "NVML shows that suspending freed 0 of 256 MiB"


V1 = (
    "4:memory:",
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)
V2 = ("0::", "", "memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize("limited", ["pod", ""])  # a container sees its own cgroup as the root
@pytest.mark.parametrize(
    ("host_mib", "limit_mib", "size_mib"),
    [(9000, 9000, 256), (1224, 9000, 100), (9000, 1324, 100), (9000, 512, None)],
)
def test_the_pattern_fits_the_host_and_each_cgroup_above(
    tmp_path, version, limited, host_mib, limit_mib, size_mib
):
    line, tree, limit, used, cache = version
    pod = f"sys/fs/cgroup/{tree}/{limited}"
    files = {
        "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {host_mib * 1024} kB",
        f"proc/{os.getpid()}/cgroup": f"{line}/pod/container",
        f"{pod}/container/{limit}": "max",
        f"{pod}/{limit}": limit_mib << 20,
        f"{pod}/{used}": 300 << 20,
        f"{pod}/memory.stat": f"anon 7\n{cache} {200 << 20}",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(f"{content}\n".encode())
    usage = CgroupUsage(tmp_path / "proc", [tmp_path / "sys/fs/cgroup"])
    assert suspending.size_for(usage.own_spare_mib()) == size_mib
