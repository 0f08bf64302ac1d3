"""Hard limits, stray processes, image tags and /dev/shm, on the real kubelet."""

import json

import pytest

from gpu_sandbox import real_node
from gpu_sandbox.hardware.cgroups import BACKENDS
from tests.support import make
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow
GIB = 2**30
HARD = "hard memory limit per container"
IMAGES = ["example.test/workload:1", "example.test/workload:2"]


def limit_gib(cluster, name):
    container_id = cluster.running(name)["status"]["containerStatuses"][0]["containerID"]
    limits = {
        c: limit for gpu in cluster.machine().gpus() for c, limit in gpu["cgroup_limits"].items()
    }
    (found,) = (limit for c, limit in limits.items() if c.endswith(container_id.rpartition("/")[2]))
    return found["hard"] / GIB


@pytest.mark.parametrize("backend", BACKENDS)
def test_containers_get_hard_limits_and_the_commands_say_so(cluster, backend):
    cluster.use_gpus("l4:2", driver_version="615.21.04", cgroup_backend=backend)
    cluster.start("mps", make.mps(20, "2Gi", clients=3))
    cluster.start("sliced", make.sliced("4Gi"))
    assert [limit_gib(cluster, name) for name in ("mps", "sliced")] == [6, 4]
    for name in ("mps", "sliced"):
        assert f"(enforcement: {HARD})" in cluster.event(name, "Granted")
        assert "the driver holds container main to" in cluster.event(name, "HardLimitSet")
    assert cluster.gpu("list").count("(hard limit)") == 2
    assert " ".join(cluster.gpu("describe", "node-1").split()).count(HARD) == 2


def test_on_a_node_that_keeps_no_limit_a_container_that_requires_one_never_runs(cluster):
    cluster.use_gpus("l4:2", driver_version="615.21.04")
    cluster.tamper().set_fault("cgroup-limit-not-kept")
    cluster.start("prefers", make.mps(20, "2Gi"))
    cluster.start("insists", make.hard(make.mps(20, "2Gi")))
    try:
        assert "only MPS limits it" in cluster.event("prefers", "HardLimitNotSet")
        statuses = cluster.get("pods", "insists")["status"].get("containerStatuses", ())
        assert not any("running" in status["state"] for status in statuses)
        eventually(lambda: "per process, cooperative" in cluster.gpu("list", "-o=wide"))
        assert "did not keep" in " ".join(cluster.gpu("doctor").split())
        cluster.start("later", make.sliced("1Gi"))
        assert "no hard memory limits" in cluster.waiting("later", "StrategyUnavailable")
    finally:
        cluster.gpu("uncordon", "node-1", "--clear-faults")


# Like Bottlerocket's, it takes no script after -c. The sandbox's own one-line commands still run.
STUB_SHELL = """#!/bin/bash
if [ "$1" = -c ] && [[ $2 == *$'\\n'* ]]; then echo "only one program can be run" >&2; exit 1; fi
exec /bin/bash --posix "$@"
"""


def test_a_host_whose_shell_is_a_stub_offers_no_hard_limits_and_runs_mps_shares(cluster, tmp_path):
    (stub := tmp_path / "sh").write_text(STUB_SHELL)
    stub.chmod(0o755)
    assert cluster.sandbox.isolated  # so the mount is seen only inside it
    cluster.run("mount", "--bind", stub, "/bin/sh")
    try:
        # Hardware with `prepare` is always new, so the trial is too.
        cluster.use_gpus("l4:1", driver_version="615.21.04", prepare=lambda machine: None)
        cluster.start("share", make.mps(20, "2Gi"))
        cluster.running("share")
        assert "cooperative" in cluster.event("share", "Granted")
        cause = "/bin/sh cannot run the hook (only one program can be run)"
        assert cause in " ".join(cluster.gpu("doctor").split())
        cluster.start("insists", make.hard(make.mps(20, "2Gi")))
        assert "no hard memory limits" in cluster.waiting("insists", "StrategyUnavailable")
    finally:
        cluster.run("umount", "--lazy", "/bin/sh")


def test_top_marks_compute_that_is_an_estimate(cluster):
    cluster.use_gpus("t4:1")
    for name, busy_percent in {"busy": 80, "quiet": 0}.items():
        uid = cluster.start(name, make.mps(25, "2Gi"))["metadata"]["uid"]
        cluster.running(name)
        cluster.tamper().add_process(0, 512, uid, busy_percent)
    assert " ".join(cluster.gpu("top").split()).count("~40% 25% compute is an estimate") == 2


def test_memory_that_no_claim_owns_is_taken_and_shown(cluster):
    cluster.use_gpus("a100-40gb:2")
    cluster.tamper().add_process(0, 30000, None)
    eventually(lambda: cluster.inventory()["gpus"][0]["unownedMib"])
    cluster.start("pod", make.mps(memory="30Gi"))
    cluster.running("pod")
    assert cluster.grants("pod")[0]["gpuUUID"] == cluster.machine().gpus()[1]["uuid"]
    for command in (["list"], ["describe", "node-1/0"], ["doctor"]):
        shown = " ".join(cluster.gpu(*command).split())
        assert "29.3Gi is in use by processes that no claim owns" in shown


@pytest.mark.parametrize("kind", [pytest.param("claims", marks=pytest.mark.nightly), "templates"])
def test_a_new_tag_rolls_out_on_the_one_gpu(cluster, kind):
    cluster.use_gpus("a100-40gb:1")
    real_node.serve_workload_image(cluster.sandbox, IMAGES)
    whole = make.devices() | {
        "config": [make.config(kind="GpuConfig", sharing={"strategy": "MPS"})]
    }
    source = (
        make.claim("gpu", whole)
        if kind == "claims"
        else make.template("gpu", make.devices(make.mps(20)))
    )
    containers = [make.container(claims=["gpu"], image=IMAGES[0])]
    cluster.create(source, make.deployment("web", 1, containers=containers, **{kind: ["gpu"]}))
    cluster.all_running(1)
    where = ["-n", cluster.namespace, "deploy/web"]
    cluster.run("kubectl", "set", "image", *where, f"main={IMAGES[1]}")
    cluster.run("kubectl", "rollout", "status", *where, "--timeout=90s")


def test_a_replaced_dev_shm_is_told_at_apply_time_and_on_the_pod(cluster):
    def warning(item):
        return cluster.attempt(
            "kubectl", "apply", "-n", cluster.namespace, "-f-", stdin=json.dumps(item)
        ).stderr

    def fields(template):
        mount = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm/"}]}
        return {
            "templates": [template],
            "containers": [
                make.container("main", [template], **mount),
                make.container("side", **mount),
            ],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        }

    cluster.use_gpus("a100-40gb:1")
    by_name = make.devices() | {"config": [make.config(name="share")]}
    cluster.create(
        make.parameters("share", make.mps(20)),
        make.template("mps", by_name),
        make.template("seat", make.devices(make.seats(2))),
    )
    told = "container main uses MPS, which replaces its volume at /dev/shm"
    assert told in warning(make.deployment("web", 0, **fields("mps")))
    template = {"spec": make.pod("job", **fields("mps"))["spec"] | {"restartPolicy": "Never"}}
    schedule = {
        "schedule": "@yearly",
        "suspend": True,
        "jobTemplate": {"spec": {"template": template}},
    }
    cron_job = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "job"}}
    assert told in warning(cron_job | {"spec": schedule})
    assert warning(make.deployment("other", 0, **fields("seat"))) == ""
    on_pod = warning(make.pod("pod", **fields("mps")))
    assert (told in on_pod, "side" in on_pod) == (True, False)
    assert told in cluster.event("pod", "ShmReplaced")
