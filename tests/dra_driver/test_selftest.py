"""`gpu-dra-plugin selftest`, as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_sandbox.hardware.cgroups import BACKENDS
from tests.support import make

R615 = "615.21.04"
HARD = "hard memory limit per container"


def selftest(node, *flags):
    """Returns its exit code, and its rows by GPU and strategy. The GPUs must be left as they were."""
    machine, before = node.machine, node.machine.gpus()
    program = Path(sys.executable).with_name("gpu-dra-plugin")
    paths = [f"--driver-root={machine.driver_root}", f"--kubelet-root={node.folder}/kubelet"]
    command = [program, "selftest", *paths, *machine.plugin_flags(), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    settings = ("compute_mode", "time_slice", "mig", "mig_pending", "instances", "cgroup_limits")
    for was, now in zip(before, machine.gpus(), strict=True):
        assert [now[key] for key in settings] == [was[key] for key in settings]
    assert (machine.mps_daemon_pids(), list(machine.sys_root.glob("fs/cgroup/*/"))) == ([], [])
    rows = [re.split(r"  +", line) for line in done.stdout.splitlines()[1:]]
    return done.returncode, {(row[0], row[1]): row[2:] for row in rows}


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_passes_and_shows_each_limit(node, backend):
    node.machine.build("h100:1", driver=R615, cgroup_backend=backend)
    assert selftest(node) == (
        0,
        {
            ("0", "whole GPU"): ["ok", "held to 79.1Gi", "132 SMs"],
            ("0", "time slicing"): ["ok", "held to 79.1Gi", "132 SMs"],
            ("0", "time slicing, hard"): ["ok", "held to 2Gi", "132 SMs", HARD],
            ("0", "MPS"): ["ok", "held to 2Gi", "32 of 132 SMs", HARD],
            ("0", "MIG 1g.10gb"): ["ok", "held to 9.7Gi", "16 SMs", "hardware"],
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
    assert selftest(node)[1]["0", "MPS"][0] == "FAIL"


def test_with_no_changes_it_enables_no_cgroup_controller(node):
    root = node.machine.build("l4:1", driver=R615).cgroup("/")
    root.make("cpu memory")
    row = selftest(node, "--no-changes")[1]["0", "time slicing, hard"]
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
