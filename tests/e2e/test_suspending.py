"""Idle and preempted pods give up their GPU and keep their state, on the real kubelet."""

import json
import signal

import pytest

from gpu_core import names
from tests.support import make, suspending
from tests.support.cluster import eventually
from tests.support.suspending import ON_GPU, ON_HOST, containers_of, loaded, reaches, state_of

pytestmark = [pytest.mark.slow, pytest.mark.minutes(2)]


def test_an_idle_pod_is_suspended_and_resumes_by_the_command_and_by_its_own_cpu_use(cluster):
    suspending.begin(cluster)
    rule = {"idle": {"after": "10s"}}
    cluster.add_for_test(make.budget("lab", [cluster.namespace], "15Gi", **rule))
    tenant, other = cluster.tenant_kubeconfig(role="edit"), cluster.new_namespace()
    notebook = suspending.start_suspendable(cluster, "notebook", "12000,0")
    cluster.event("notebook", "Idle")
    assert state_of(cluster, notebook) == ON_GPU

    for number, wake in enumerate(
        (
            lambda: cluster.gpu("resume", "notebook", f"--kubeconfig={tenant}"),
            lambda: cluster.shell("notebook", "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done"),
        )
    ):
        cluster.create(loaded(f"batch-{number}", suspend=False), namespace=other)
        cluster.running(f"batch-{number}", other)
        assert (suspending.step(cluster, "notebook"), state_of(cluster, notebook)) == (
            "Suspended",
            ON_HOST,
        )
        eventually(lambda: cluster.budget_status("lab")["used"]["memory"] == "0")
        assert "suspended" in cluster.why("notebook")["headline"]
        wake()
        reaches(cluster, "notebook", "Resumed")
        assert state_of(cluster, notebook) == ON_GPU
        cluster.event(f"batch-{number}", "Reclaimed", other)

    assert containers_of(cluster.running("notebook")) == containers_of(notebook)
    assert {"IdleSoon", "Suspending", "Suspended", "Resumed"} <= cluster.events("notebook").keys()


def test_a_preempted_pod_resumes_when_the_preemptor_ends(cluster):
    suspending.begin(cluster)
    sweep = suspending.start_suspendable(cluster, "sweep")
    cluster.create(suspending.urgent())
    cluster.running("urgent")
    assert state_of(cluster, sweep) == ON_HOST
    eventually(lambda: "sweep" in cluster.gpu("queue", "-n", cluster.namespace))
    cluster.remove("urgent")
    reaches(cluster, "sweep", "Resumed")
    assert state_of(cluster, sweep) == ON_GPU
    assert containers_of(cluster.running("sweep")) == containers_of(sweep)


def test_a_pod_with_too_little_ram_is_told_so_and_evicted(cluster):
    suspending.begin(cluster)
    cluster.create(loaded("small", ram="1Gi"))
    assert "under its memory limit of 1Gi" in cluster.event("small", "CannotSuspend")
    cluster.create(suspending.urgent())
    cluster.running("urgent")
    cluster.event("small", "Preempted")
    eventually(lambda: cluster.pod_names() == {"urgent"})


def test_a_tenant_suspends_only_its_own_pods(cluster):
    suspending.begin(cluster)
    pod = suspending.start_suspendable(cluster, "mine")
    stranger = cluster.tenant_kubeconfig(cluster.new_namespace(), role="edit")
    words = ("mine", "-n", cluster.namespace)
    refused = cluster.attempt("kubectl", "gpu", "suspend", *words, f"--kubeconfig={stranger}")
    assert refused.returncode != 0
    owner = cluster.tenant_kubeconfig(role="edit")
    order = {"status": {"conditions": [{"type": names.SUSPENDED_CONDITION, "status": "True"}]}}
    forging = ("patch", "pod", *words, "--subresource=status", f"--patch={json.dumps(order)}")
    assert "Forbidden" in cluster.attempt("kubectl", *forging, f"--kubeconfig={owner}").stderr
    assert (suspending.step(cluster, "mine"), state_of(cluster, pod)) == (None, ON_GPU)
    cluster.gpu("suspend", *words, f"--kubeconfig={owner}")
    assert state_of(cluster, pod) == ON_HOST  # it is then deleted as it is, and must leave nothing


def test_idleness_outlasts_the_plugin_and_the_controller_and_then_costs_no_write(cluster):
    suspending.begin(cluster)
    cluster.add_for_test(make.budget("lab", [cluster.namespace], idle={"after": "10s"}))
    cluster.create(loaded("notebook", "4000,0", suspend=False))
    cluster.event("notebook", "Idle")
    before = cluster.inventory()["activity"]
    for name in ("plugin-node-1", "controller"):
        cluster.sandbox.stop(name, signal.SIGKILL)
        cluster.sandbox.start(name)
    cluster.wait_for_leader()
    eventually(lambda: cluster.fetch("plugin-node-1", "/readyz") == "ok\n")

    def idle_seconds():
        return cluster.metric("gpu_dra_pod_idle_seconds", "plugin-node-1")

    def versions():
        objects = (cluster.get("gpunodes", "node-1"), cluster.get("pods", "notebook"))
        return [item["metadata"]["resourceVersion"] for item in objects]

    settled, seconds = versions(), eventually(idle_seconds)
    eventually(lambda: idle_seconds() > seconds + 6)
    assert (cluster.inventory()["activity"], versions()) == (before, settled)
    assert "notebook" in cluster.gpu("top", "-A", "--idle", "10s", "-o", "json")
    assert "notebook" not in cluster.gpu("top", "-A", "--idle", "2h", "-o", "json")
    cluster.create(loaded("batch", suspend=False))
    cluster.running("batch")
    cluster.event("notebook", "EvictedIdle")
