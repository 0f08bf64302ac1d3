"""The kubectl commands that need a live node."""

import json

import pytest

from tests.support import make
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow


def test_top_marks_pods_over_their_limit_and_strays_and_never_shows_unknown_as_zero(cluster):
    cluster.use_gpus("t4:2")
    greedy = cluster.start("greedy", make.on_index(0) | make.mps(50, "4Gi"))
    cluster.start("opaque", make.on_index(1) | make.mps(50, "4Gi"))
    cluster.all_running(2)
    machine = cluster.tamper()
    machine.add_process(0, 5120, greedy["metadata"]["uid"], busy_percent=35)
    machine.add_process(0, 300, None)
    machine.fail_call(1, "nvmlDeviceGetComputeRunningProcesses_v3", 3)
    rows = [line.split() for line in cluster.gpu("top").splitlines()[1:]]
    assert rows[0] == [
        "!",
        f"{cluster.namespace}/greedy",
        "node-1/0",
        "5Gi/4Gi",
        "35%",
        "50%",
        "over",
        "its",
        "limit",
    ]
    assert rows[1][3:] == ["node-1/0", "300Mi", "?", "-", "no", "claim", "owns", "it"]
    assert rows[2][2:] == ["?/4Gi", "?", "50%"]


def test_drain_respects_a_disruption_budget_and_moves_the_pods(cluster):
    cluster.use_gpus("t4:2")
    cluster.tamper()
    cluster.create(
        make.template("gpu", make.devices(make.mps(10))),
        make.deployment("web", 1, templates=["gpu"]),
    )
    (pod,) = cluster.all_running(1)
    target = f"node-1/{cluster.grants(pod['metadata']['name'])[0]['device']}"
    cluster.create(make.disruption_budget("keep-one", "web"))
    eventually(lambda: cluster.get("poddisruptionbudgets", "keep-one")["status"]["currentHealthy"])

    blocked = cluster.attempt("kubectl", "gpu", "drain", target, "--dry-run")
    assert (blocked.returncode, "keep-one" in blocked.stdout) == (1, True)
    assert "spec" not in cluster.get("gpunodes", "node-1")
    cluster.delete("poddisruptionbudgets", "keep-one")
    assert cluster.gpu("drain", target).endswith(" drained\n")
    (moved,) = cluster.all_running(1)
    assert cluster.grants(moved["metadata"]["name"])[0]["device"] not in target
    assert [
        gpu["cordoned"] for gpu in json.loads(cluster.gpu("describe", target, "-o=json"))["items"]
    ] == [True]

    cluster.start("bare")
    cluster.waiting("bare", "StrategyConflict")
    cluster.gpu("uncordon", target)
    cluster.running("bare")
    assert "pass --force" in cluster.attempt("kubectl", "gpu", "drain", target).stderr


def test_doctor_finds_a_static_cpu_policy_under_cgpu(cluster):
    cluster.use_gpus("t4:1", cgpu=True)
    state = cluster.sandbox.outside(
        cluster.sandbox.node_paths("node-1")["kubelet-root"] / "cpu_manager_state"
    )
    original = state.read_text()
    state.write_text(original.replace('"none"', '"static"'))
    try:
        eventually(lambda: "FAIL  CPU policy" in cluster.attempt("kubectl", "gpu", "doctor").stdout)
    finally:
        state.write_text(original)
