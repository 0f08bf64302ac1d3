"""A node offers hard limits only after the real hook has had one set there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.plugin import limit_offer, limit_trial
from dra_driver.plugin.cdi import limit_hook
from gpu_sandbox.hardware.cgroups import BACKENDS
from tests.support import make
from tests.support.cluster import eventually

R615 = "615.21.04"
SET = "nvmlDeviceSetMemoryLimits_v1"
NOT_SUPPORTED = 3


def leftovers(node):
    return [
        *node.machine.sys_root.glob("fs/cgroup/*/"),
        *node.folder.glob("plugin/limit-trial"),
        *(name for gpu in node.machine.gpus() for name in gpu["cgroup_limits"]),
    ]


async def problem(node):
    """After another scan. None means that every GPU offers hard limits."""
    inventory = await node.scan()
    assert {gpu.hard_limits for gpu in inventory.gpus} == {inventory.hard_limits.problem is None}
    return inventory.hard_limits.problem


def shell(node, text):
    (path := node.folder / "sh").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def program_flags(node):
    return [f"--driver-root={node.machine.driver_root}", *node.machine.plugin_flags()]


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(limit_offer, "FIRST_PAUSE_SECONDS", 0)


@pytest.mark.parametrize("backend", BACKENDS)
async def test_the_first_scan_offers_them_and_the_trial_leaves_nothing(node, backend):
    await node.boot("l4:2", mps=False, driver=R615, cgroup_backend=backend)
    assert [gpu.hard_limits for gpu in node.inventory.gpus] == [True, True]
    assert leftovers(node) == []


@pytest.mark.parametrize(
    ("stub", "words"),
    [
        ("echo 'no such program is listed' >&2; exit 1", "(no such program is listed)"),
        ("exit 0", "set no limit"),
        ("sleep 600", "did not finish"),
    ],
)
async def test_a_stub_for_a_shell_offers_none_and_mps_shares_get_no_hook(
    node, monkeypatch, stub, words
):
    monkeypatch.setattr(limit_hook, "SHELL", shell(node, stub))
    if "sleep" in stub:
        monkeypatch.setattr(limit_trial, "_HOOK_SECONDS", 0.5)
    await node.boot("l4:1", driver=R615)
    assert words in await problem(node)
    assert (await node.prepare("uid", node.claim(make.mps(50, "4Gi"))))["hooks"] == []
    assert leftovers(node) == []


async def test_a_host_root_that_is_not_that_of_process_1_proves_nothing(node):
    for program in ("bin/sh", "bin/mkfifo"):
        (node.folder / "host/bin").mkdir(parents=True, exist_ok=True)
        (node.folder / "host" / program).touch()
    await node.boot("l4:1", mps=False, driver=R615, flags=[f"--host-root={node.folder}/host"])
    assert "the trial of a limit failed" in await problem(node)


async def test_a_restart_keeps_the_result_and_another_driver_is_tried_anew(node):
    await node.boot("l4:1", mps=False, driver=R615)
    node.machine.fail_call(0, SET, NOT_SUPPORTED)
    await node.restart()
    assert node.inventory.gpus[0].hard_limits
    node.machine.install_driver("620.10.01")
    assert "refuses a memory limit" in await problem(node)


async def test_clearing_faults_repeats_the_trial_whatever_its_last_result(node):
    await node.boot("l4:1", mps=False, driver=R615)
    await node.monitor.scan()
    for present in (True, False):
        node.machine.set_fault("cgroup-limit-not-kept", present=present)
        node.monitor.clear_faults(f"after-{present}")
        assert ("did not keep" in (await problem(node) or "")) == present


async def test_a_passing_failure_is_retried_and_withdraws_nothing_at_first(node, no_pauses):
    await node.boot("l4:1", mps=False, driver=R615)
    node.machine.fail_call(0, SET)
    node.machine.install_driver("620.10.01")
    assert [await problem(node) is None for _ in range(3)] == [True, True, False]
    node.machine.repair(0)
    assert (await problem(node), leftovers(node)) == (None, [])


async def test_a_passing_failure_gives_no_offer_to_a_node_that_never_had_one(node, no_pauses):
    node.machine.build("l4:1", driver=R615).fail_call(0, SET, once=True)
    await node.restart()
    assert not node.inventory.gpus[0].hard_limits
    assert await problem(node) is None


async def test_a_gpu_in_mig_mode_proves_nothing(node):
    await node.boot("h100+mig:1", mps=False, driver=R615)
    assert "out of MIG mode" in await problem(node)
    node.machine.set(0, mig=False, mig_pending=False)
    assert await problem(node) is None


SCAN = """
import anyio, pathlib, sys
from dra_driver.plugin import cli
from dra_driver.plugin.cdi import limit_hook
limit_hook.SHELL = sys.argv[1]
async def scan():
    async with anyio.create_task_group() as tasks:
        await cli.open_host(cli.parse_flags(sys.argv[3:]), pathlib.Path(sys.argv[2]), tasks)[1].scan()
anyio.run(scan)
"""


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


async def test_what_a_killed_plugin_left_of_its_trial_is_removed(node):
    machine, noted = (
        node.machine.build("l4:1", driver=R615, cgroup_backend="misc"),
        node.folder / "pid",
    )
    # It runs the real hook, so that the limit is set, and then keeps the trial from ending.
    stalling = shell(node, f'/bin/sh "$@" && echo $$ > {noted} && exec sleep 600')
    words = [stalling, node.folder / "plugin", "--node-name=node-0", *program_flags(node)]
    with subprocess.Popen([sys.executable, "-c", SCAN, *words]) as plugin:
        try:
            hook_pid = eventually(lambda: noted.exists() and noted.read_text().strip())
            (name,) = machine.gpus()[0]["cgroup_limits"]
            (container_pid,) = machine.cgroup(name).processes()
        finally:
            plugin.kill()
    eventually(lambda: has_ended(hook_pid) and has_ended(container_pid))
    assert len(leftovers(node)) == 3
    await node.restart()
    assert (await problem(node), leftovers(node)) == (None, [])


async def test_a_cgroup_that_holds_another_process_is_left_alone(node):
    cgroup = node.machine.build("l4:1", driver=R615).cgroup("/gpu-dra-trial-other")
    cgroup.make()
    cgroup.add_process(os.getpid())
    await node.restart()
    assert (await problem(node), leftovers(node)) == (None, [cgroup.folder])


def test_probe_makes_no_trial(node):
    machine = node.machine.build("l4:1", driver=R615)
    machine.cgroup("/").make("cpu memory")
    machine.fail_call(0, SET, once=True)
    before = machine.gpus()
    command = [Path(sys.executable).with_name("gpu-dra-plugin"), "probe", *program_flags(node)]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert "have not been tried" in printed["hardLimits"]["problem"]
    assert (machine.gpus(), machine.cgroup("/").subtree_control()) == (before, ["cpu", "memory"])
