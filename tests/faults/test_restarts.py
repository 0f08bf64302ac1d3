"""Restarts, reboots and lost state, on the real kubelet."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from gpu_sandbox import faults, real_node
from tests.support import make
from tests.support.cluster import eventually

pytestmark = [pytest.mark.slow, pytest.mark.minutes(3)]
CHECKPOINT = Path("/var/lib/kubelet/plugins/gpu.nvidia.com/checkpoint.json")
KINDS = {"mps": make.mps(50, "4Gi"), "mig": make.mig("2g.20gb"), "seat": make.seats(2, "Long")}


def start_one_of_each(cluster):
    cluster.use_gpus("h100:3")
    cluster.tamper()
    for name, spec in KINDS.items():
        cluster.start(name, spec)
    return {name: limits(cluster, name) for name in KINDS}


def limits(cluster, name):
    env, listed = cluster.seen_by(name)
    return (
        {k: v for k, v in env.items() if "MPS" in k},
        listed[0],
        [line.split()[1] for line in listed[1:]],
    )


def containers(cluster):
    return {
        p["metadata"]["name"]: p["status"]["containerStatuses"][0].get("containerID")
        for p in cluster.list("pods")
    }


def settings(cluster):
    return {
        g["uuid"]: (g["compute_mode"], g["time_slice"], len(g["instances"]))
        for g in cluster.machine().gpus()
    }


def wait_for_a_fresh_plugin(cluster, restart):
    before = cluster.log("plugin-node-1").count("inventory changed")
    restart()
    eventually(lambda: cluster.log("plugin-node-1").count("inventory changed") > before)
    eventually(lambda: cluster.fetch("plugin-node-1", "/readyz") == "ok\n")


def test_pods_come_back_with_the_same_limits_after_a_reboot_and_a_restart_recreates_nothing(
    cluster,
):
    seen = start_one_of_each(cluster)
    hardware, running = cluster.machine().gpus(), containers(cluster)
    for component in ("plugin", "controller"):
        faults.restart(cluster.sandbox, component, "node-1")
    wait_for_a_fresh_plugin(cluster, lambda: faults.restart(cluster.sandbox, "plugin", "node-1"))
    assert (cluster.machine().gpus(), containers(cluster)) == (hardware, running)

    before = settings(cluster)
    cordoned = hardware[0]["uuid"]
    cluster.gpu("cordon", "node-1/0")
    faults.reboot(cluster.sandbox, "node-1", shuffle=True)
    eventually(lambda: not set(containers(cluster).values()) & set(running.values()), 150)
    assert {name: eventually(lambda name=name: limits(cluster, name)) for name in KINDS} == seen
    assert (settings(cluster), len(cluster.machine().mps_daemon_pids())) == (before, 1)
    assert cluster.get("gpunodes", "node-1")["spec"]["cordonedGpus"] == [cordoned]


def test_slices_return_after_the_kubelet_restarts_and_nothing_is_written_at_idle(cluster):
    cluster.use_gpus("h100:3")
    (before,) = cluster.list("resourceslices")
    faults.restart(cluster.sandbox, "kubelet", "node-1")
    eventually(
        lambda: [
            s
            for s in cluster.list("resourceslices")
            if s["metadata"]["uid"] != before["metadata"]["uid"]
        ]
    )
    cluster.start("after", make.mps(10))
    cluster.running("after")
    published = cluster.list("resourceslices") + cluster.list("gpunodes")
    cluster.start("another", make.mig("1g.10gb"))
    cluster.running("another")
    cluster.remove("after", "another")
    assert cluster.list("resourceslices") + cluster.list("gpunodes") == published


def test_a_pod_that_arrives_while_the_plugin_is_away_does_not_wait_for_the_kubelets_resync(cluster):
    cluster.use_gpus("t4:1")
    cluster.sandbox.stop("plugin-node-1")
    cluster.start("early")
    cluster.event("early", "FailedPrepareDynamicResources")
    cluster.sandbox.start("plugin-node-1")
    assert f"{make.GROUP}/reminded" in cluster.running("early")["metadata"]["annotations"]


def test_a_damaged_checkpoint_is_rebuilt_and_busy_gpus_are_not_taken_for_free(cluster):
    start_one_of_each(cluster)
    hardware, running, inventory = (
        cluster.machine().gpus(),
        containers(cluster),
        cluster.inventory(),
    )
    cluster.sandbox.stop("plugin-node-1", signal.SIGKILL)
    file = cluster.sandbox.outside(CHECKPOINT)
    file.write_bytes(file.read_bytes()[:100])
    wait_for_a_fresh_plugin(cluster, lambda: cluster.sandbox.start("plugin-node-1"))
    assert "is being rebuilt" in cluster.event("node-1", "CheckpointDamaged", "default")
    assert len(list(file.parent.glob("*.damaged-*"))) == 1
    assert len(cluster.leftovers("node-1")["claims"]) == 3
    assert (cluster.machine().gpus(), containers(cluster), cluster.inventory()) == (
        hardware,
        running,
        inventory,
    )


def test_without_a_gpu_driver_the_plugin_registers_says_why_and_lets_pods_end(cluster):
    start_one_of_each(cluster)
    cluster.machine().remove_driver()
    wait_for_a_fresh_plugin(cluster, lambda: faults.restart(cluster.sandbox, "plugin", "node-1"))
    eventually(lambda: "no GPU driver" in cluster.inventory().get("problem", ""))
    empty = eventually(
        lambda: [s for s in cluster.list("resourceslices") if not s["spec"].get("devices")]
    )
    listed = json.loads(cluster.gpu("list", "-o", "json"))["items"]
    assert [(gpu["state"], len(gpu["holders"])) for gpu in listed] == [("closed", 1)] * 3
    cluster.remove(*KINDS)
    assert cluster.list("resourceslices") == empty
    cluster.start("next")
    assert "no GPU driver" in cluster.waiting("next", "Unhealthy")
    cluster.machine().install_driver()
    cluster.running("next")


@pytest.mark.nightly
def test_a_claim_that_the_kubelet_forgot_is_swept_but_not_while_the_api_server_is_away(cluster):
    cluster.use_gpus("t4:1")
    sandbox, machine = cluster.sandbox, cluster.tamper()
    uid = cluster.start("lost", make.mps(50))["metadata"]["uid"]
    cluster.running("lost")
    machine.add_process(0, 100, uid)
    for name in ("plugin-node-1", "kubelet-node-1"):
        sandbox.stop(name, signal.SIGKILL)
    real_node.kill_containers(sandbox)
    sandbox.outside(Path("/var/lib/kubelet/dra_manager_state")).unlink()
    cluster.delete("pods", "lost", grace=0)
    eventually(lambda: not cluster.list("resourceclaims"))
    sandbox.start("kubelet-node-1")
    wait_for_a_fresh_plugin(cluster, lambda: sandbox.start("plugin-node-1"))
    assert len(cluster.leftovers("node-1")["claims"]) == 1, "its process still runs"

    sandbox.stop("apiserver", signal.SIGKILL)
    machine.set(
        0, processes=[process for process in machine.gpus()[0]["processes"] if "daemon" in process]
    )
    doubts = cluster.log("plugin-node-1").count("cannot tell whether a claim is held")
    eventually(
        lambda: cluster.log("plugin-node-1").count("cannot tell whether a claim is held") > doubts
    )
    assert len(machine.mps_daemon_pids()) == 1
    cluster.start_api_server()
    cluster.assert_clean()
    cluster.start("next")
    cluster.running("next", seconds=120)


def test_a_plugin_killed_in_teardown_still_restores_the_compute_mode(cluster):
    cluster.use_gpus("t4:1")
    machine = cluster.tamper()
    cluster.start("mps", make.mps(50))
    cluster.running("mps")
    machine.fail_call(0, "nvmlDeviceSetComputeMode")
    cluster.remove("mps")
    cluster.sandbox.stop("plugin-node-1", signal.SIGKILL)
    assert machine.gpus()[0]["compute_mode"] == 3
    machine.repair(0)
    cluster.sandbox.start("plugin-node-1")
    cluster.assert_clean()
    for name in "ab":
        cluster.start(name, make.seats(2))
    cluster.all_running(2)
    assert machine.gpus()[0]["compute_mode"] == 0


@pytest.mark.nightly
def test_a_wrong_kubelet_root_is_named_and_one_value_fixes_it(cluster):
    cluster.use_gpus("t4:1")
    sandbox, moved = cluster.sandbox, Path("/var/lib/moved-kubelet")
    cluster.tamper()
    real_node.start_kubelet(sandbox, moved)
    faults.restart(sandbox, "plugin", "node-1")
    try:
        eventually(
            lambda: "set the chart value kubeletRoot" in cluster.fetch("plugin-node-1", "/readyz")
        )
        eventually(lambda: "kubeletRoot" in cluster.attempt("kubectl", "gpu", "doctor").stdout)
        cluster.relaunch_plugin({"kubelet-root": moved})
        cluster.start("served")
        cluster.running("served")
        cluster.remove("served")
    finally:
        real_node.start_kubelet(sandbox)
        cluster.relaunch_plugin()
        shutil.rmtree(sandbox.outside(moved / "plugins"), ignore_errors=True)
