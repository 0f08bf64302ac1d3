"""GPUs, daemons and hooks that fail, on the real kubelet."""

import json
import signal
from pathlib import Path

import pytest

from gpu_sandbox import driver, faults
from tests.support import make
from tests.support.cluster import eventually

pytestmark = [pytest.mark.slow, pytest.mark.minutes(4)]


def fault(cluster, *words):
    cluster.tamper()
    cluster.run("gpu-sandbox", "fault", *words)


def problems(cluster):
    return [gpu.get("problem") for gpu in cluster.inventory()["gpus"]]


@pytest.mark.parametrize("how", ["lost", pytest.param("hang", marks=pytest.mark.nightly)])
def test_one_dead_gpu_is_withdrawn_and_the_other_three_go_on(cluster, how):
    cluster.use_gpus("t4:4")
    cluster.start("victim", make.on_index(1) | make.mps(10))
    cluster.running("victim")
    fault(cluster, how, "--gpu=1")
    assert "is withdrawn" in cluster.event("victim", "GpuUnhealthy", seconds=90)
    health = cluster.sandbox.outside(
        Path("/var/lib/kubelet/dra_health_state")
    )  # what the kubelet was told
    eventually(lambda: health.read_text().count('"Unhealthy"') == 1)
    faults.restart(cluster.sandbox, "plugin", "node-1")
    cluster.start("three", request={"count": 3})
    assert len(cluster.seen_by("three")[1]) == 3
    assert [bool(problem) for problem in problems(cluster)] == [False, True, False, False]
    cluster.remove("victim")
    fault(cluster, "repair", "--gpu=1")
    eventually(lambda: problems(cluster) == [None] * 4)


def test_a_serious_xid_keeps_a_gpu_out_until_it_is_repaired_and_a_harmless_one_does_not(cluster):
    cluster.use_gpus("t4:2")
    cluster.start("tenant", make.on_index(0))
    cluster.running("tenant")
    fault(cluster, "xid", "94")
    assert "node-1/0 reported Xid 94" in cluster.event("tenant", "GpuApplicationError")
    assert problems(cluster) == [None, None]
    fault(cluster, "xid", "79")
    eventually(lambda: problems(cluster) == ["it raised Xid 79", None])
    assert "node-1/0 is withdrawn" in cluster.event("tenant", "GpuUnhealthy")
    since = cluster.inventory()["gpus"][0]["problemSince"].replace("T", " ").removesuffix("Z")
    fault(cluster, "xid", "13")
    eventually(lambda: "Xid 13" in json.dumps(cluster.list("events")))
    cluster.sandbox.stop("plugin-node-1", signal.SIGKILL)
    cluster.sandbox.start("plugin-node-1")
    cluster.remove("tenant")
    cluster.start("next", make.on_index(0))
    assert "Xid 79" in cluster.waiting("next", "Unhealthy")
    assert cluster.metric("gpu_dra_gpu_healthy", "plugin-node-1") == 1
    described = " ".join(cluster.gpu("describe", "node-1/0").split())
    assert f"PCI: 0000:10:00.0 Health: withdrawn: it raised Xid 79 (since {since} UTC)" in described
    fault(cluster, "repair")
    cluster.running("next")


def test_a_server_that_dies_at_start_is_reported_avoided_and_its_pod_replaced(cluster):
    cluster.use_gpus("t4:1,l4:1")
    driver.launch_controller(
        cluster.sandbox, driver.render(cluster.sandbox, ["controller.evictAfterSeconds=3"])
    )
    fault(cluster, "mps-server-exits", "--gpu=0")
    cluster.create(
        make.template("gpu", make.devices(make.mps(memory="1Gi"))),
        make.deployment("web", 1, templates=["gpu"]),
    )
    first = eventually(lambda: cluster.list("pods"))[0]["metadata"]["name"]
    assert "no CUDA-capable device" in cluster.event(first, "FailedPrepareDynamicResources")
    assert "the MPS server did not start" in cluster.event(first, "Evicted")
    second = eventually(
        lambda: [
            p["metadata"]["name"] for p in cluster.list("pods") if p["metadata"]["name"] != first
        ]
    )[0]
    assert "L4" in cluster.seen_by(second)[1][0]
    driver.launch_controller(cluster.sandbox, driver.render(cluster.sandbox, []))
    eventually(lambda: cluster.metric("gpu_dra_capacity_memory_bytes"))


def test_a_killed_daemon_comes_back_in_the_same_pipe_folder_and_its_clients_are_told(cluster):
    cluster.use_gpus("t4:2")
    for name in "ab":
        cluster.start(name, make.on_index(0) | make.mps(20))
    cluster.all_running(2)
    (killed,) = cluster.machine().mps_daemon_pids()
    cluster.start("bystander", make.on_index(1) | make.mps(20))
    cluster.running("bystander")
    (untouched,) = set(cluster.machine().mps_daemon_pids()) - {killed}
    cluster.run("sh", "-c", f"kill -KILL {killed}")
    assert all("was restarted" in cluster.event(name, "MpsRestarted") for name in "ab")
    pid = int(cluster.shell("a", "test -S /tmp/nvidia-mps/control && cat /tmp/nvidia-mps/*.pid"))
    eventually(lambda: cluster.machine().mps_daemon_pids() == sorted([pid, untouched]))
    assert "MpsRestarted" not in cluster.events("bystander")
    assert cluster.metric("gpu_dra_mps_restarts_total", "plugin-node-1") == 1


def test_clients_of_a_daemon_share_a_large_dev_shm_and_other_namespaces_stay_out(cluster):
    cluster.use_gpus("t4:1")
    own = make.container(claims=["writer"], volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}])
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]
    cluster.start("writer", make.mps(10, scope="Cluster"), containers=[own], volumes=volumes)
    cluster.running("writer")
    cluster.shell("writer", "dd if=/dev/zero of=/dev/shm/big bs=1M count=1024")
    other = cluster.new_namespace()
    cluster.start("private", make.mps(10), other)
    cluster.waiting("private", "ScopeConflict", other)
    cluster.start("willing", make.mps(10, scope="Cluster"), other)
    cluster.running("willing", other)
    assert cluster.shell("willing", "stat -c %s /dev/shm/big", other) == f"{2**30}\n"
    (daemon,) = cluster.machine().mps_daemon_pids()
    assert cluster.run("ls", f"/proc/{daemon}/root/dev/shm") == "big\n"


@pytest.mark.parametrize(("multi_user", "daemons"), [(False, 3), (True, 1)])
def test_users_are_placed_apart_unless_the_daemon_serves_them_all(cluster, multi_user, daemons):
    cluster.use_gpus("t4:3", multi_user=multi_user)
    for uid in (1000, 0, 65532):
        cluster.start(f"u{uid}", make.mps(10), securityContext={"runAsUser": uid})
    for pod in cluster.all_running(3):
        cluster.shell(
            pod["metadata"]["name"], "test -w /tmp/nvidia-mps/control && touch /dev/shm/$(id -u)"
        )
    assert len(cluster.machine().mps_daemon_pids()) == daemons


def test_two_processes_that_together_pass_an_mps_limit_raise_an_event_and_a_metric(cluster):
    cluster.use_gpus("a100-40gb:1")
    uid = cluster.start("greedy", make.mps(memory="8Gi"))["metadata"]["uid"]
    cluster.running("greedy")
    assert cluster.grants("greedy")[0]["enforcement"].startswith("per process")
    for _ in range(2):
        cluster.tamper().add_process(0, 6 * 1024, uid)
    assert "MPS limits are per process" in cluster.event("greedy", "OverBudget")
    eventually(lambda: cluster.metric("gpu_dra_over_budget", "plugin-node-1") == 1)
    cluster.remove("greedy")
    eventually(
        lambda: (
            "greedy"
            not in cluster.fetch("plugin-node-1", "/metrics")
            + cluster.fetch("controller", "/metrics")
        )
    )


@pytest.mark.nightly
def test_a_slow_daemon_holds_up_no_other_gpu(cluster):
    cluster.use_gpus("t4:8")
    cluster.tamper().set(0, mps_delay_seconds=3600)
    cluster.start("slow", make.on_index(0) | make.mps(100))
    eventually(lambda: cluster.machine().gpus()[0]["compute_mode"] == 3)
    cluster.create(
        make.template("gpu", make.devices(make.mps(14))),
        make.deployment("many", 49, templates=["gpu"]),
    )
    eventually(
        lambda: (
            sum(claim["ready"] for claim in cluster.leftovers("node-1")["claims"].values()) == 49
        ),
        120,
    )
    assert cluster.get("pods", "slow")["status"]["phase"] == "Pending"
    cluster.machine().repair(0)


def test_a_pod_waits_for_the_uvm_module_and_then_needs_no_device_nodes_on_the_host(cluster):
    cluster.use_gpus("t4:1")
    fault(cluster, "no-uvm")
    fault(cluster, "no-device-nodes")
    eventually(lambda: cluster.inventory().get("problem"))
    cluster.start("early")
    assert "nvidia-uvm" in cluster.waiting("early", "Unhealthy")
    assert "nvidia-modprobe" in cluster.attempt("kubectl", "gpu", "doctor").stdout
    cluster.machine().set_fault("no-uvm", present=False)
    cluster.run(cluster.machine().driver_root / "usr/bin/nvidia-modprobe", "-u", "-c", "0")
    assert len(cluster.seen_by("early")[1]) == 1
    assert cluster.shell("early", "stat -c %t:%T /dev/nvidia0") == "c3:0\n"
    fault(cluster, "driver-upgrade", "580.65.06")
    eventually(lambda: cluster.inventory()["driverVersion"] == "580.65.06")


def test_maintenance_lets_a_reset_through_and_outlasts_a_restart_of_the_plugin(cluster):
    cluster.use_gpus("t4:2")
    for index, name in enumerate(("drained", "bystander")):
        cluster.start(name, make.on_index(index) | make.mps(10))
    cluster.all_running(2)
    reset = (cluster.tamper().driver_root / "usr/bin/nvidia-smi", "-i", "0", "--gpu-reset")
    cluster.gpu("drain", "node-1/0", "--force")
    assert "In use by another client" in cluster.attempt(*reset).stderr
    assert "node-1 is in maintenance" in cluster.gpu("drain", "node-1/0", "--maintenance")
    faults.restart(cluster.sandbox, "plugin", "node-1")
    eventually(lambda: cluster.fetch("plugin-node-1", "/readyz") == "ok\n")
    cluster.start("next")
    assert "in maintenance" in cluster.waiting("next", "Cordoned")
    cluster.run(*reset)
    assert "out of maintenance" in cluster.gpu("uncordon", "node-1/0")
    cluster.all_running(2)
    assert "GpuUnhealthy" not in cluster.events("bystander")


def test_a_failing_cgpu_hook_stops_the_container(cluster):
    cluster.use_gpus("t4:1", cgpu=True)
    fault(cluster, "cgpu-hook-fails")
    cluster.start("quota", make.cgpu("4Gi"))
    assert "Error occurs when creating cGPU instance" in cluster.event("quota", "Failed")

    def failed_start():
        # The kubelet writes the pod's status apart from the event, and may do so much later.
        for status in cluster.get("pods", "quota")["status"].get("containerStatuses", ()):
            ended = status["state"].get("terminated") or status["lastState"].get("terminated")
            if ended:
                return ended["reason"], status["ready"]
        return None

    assert eventually(failed_start) == ("StartError", False)


def test_a_container_without_its_quota_is_evicted_and_the_node_takes_no_more(cluster):
    cluster.use_gpus("t4:1", cgpu=True)
    fault(cluster, "cgpu-hook-skips")
    cluster.start("unconfined", make.cgpu("4Gi"))
    assert "runs without its cGPU quota" in cluster.event("unconfined", "QuotaNotApplied")
    eventually(lambda: not cluster.list("pods"))
    faults.restart(cluster.sandbox, "plugin", "node-1")
    cluster.start("next", make.cgpu("4Gi"))
    assert "cGPU is withdrawn" in cluster.waiting("next", "StrategyUnavailable")
    fault(cluster, "repair")
    cluster.gpu("uncordon", "node-1", "--clear-faults")
    cluster.running("next")


def test_a_cgpu_policy_that_the_module_refuses_asks_for_a_restart(cluster):
    cluster.use_gpus(
        "t4:1",
        cgpu=True,
        settings=["cgpu.policy=2"],
        prepare=lambda m: m.set_fault("cgpu-policy-locked"),
    )
    inventory = cluster.inventory()
    assert (inventory["cgpu"]["restartRequired"], inventory["gpus"][0]["cgpu"]["policy"]) == (
        True,
        5,
    )
    cluster.start("compute", make.cgpu("4Gi", 30))
    assert "policy 5 cannot enforce" in cluster.waiting("compute", "StrategyUnavailable")
    fault(cluster, "repair")
    cluster.running("compute")


@pytest.mark.parametrize(("gpus", "slices"), [("l4,a100-40gb,a100-40gb+mig", 1), ("h100:8", 2)])
def test_the_api_server_accepts_the_slices_of_every_kind_of_node(cluster, gpus, slices):
    cluster.use_gpus(gpus)
    found = eventually(lambda: len(items := cluster.list("resourceslices")) == slices and items)
    assert {item["spec"]["pool"]["resourceSliceCount"] for item in found} == {slices}
    assert sum(len(item["spec"]["devices"]) for item in found) == {1: 3 + 25, 2: 8 * 26}[slices]


def test_a_rejected_slice_fails_readiness(cluster):
    cluster.use_gpus("t4:1")
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["resourceslices"],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "no-slices"}}
    policy = {
        "kind": "ValidatingAdmissionPolicy",
        "spec": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": "false"}],
        },
    }
    binding = {
        "kind": "ValidatingAdmissionPolicyBinding",
        "spec": {"policyName": "no-slices", "validationActions": ["Deny"]},
    }
    cluster.apply(json.dumps(head | policy) + json.dumps(head | binding))

    def not_ready():
        cluster.delete("resourceslices")
        return "could not be published" in cluster.fetch("plugin-node-1", "/readyz")

    eventually(not_ready)
    cluster.run(
        "kubectl",
        "delete",
        "validatingadmissionpolicy,validatingadmissionpolicybinding",
        "no-slices",
    )
    eventually(lambda: cluster.fetch("plugin-node-1", "/readyz") == "ok\n")
