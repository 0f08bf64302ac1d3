"""Pods leave by themselves, from the simulated fault to their replacements."""

import json
import time
import urllib.request

import pytest

from gpu_sandbox import control_plane, faults, sources
from tests.support import make, prometheus
from tests.support.cluster import Cluster, eventually

pytestmark = pytest.mark.slow
SOON = "health.evictAfterSeconds=8"


def deploy(cluster, name, replicas, spec):
    template = make.template(name, make.devices(spec))
    cluster.create(template, make.deployment(name, replicas, templates=[name]))
    return eventually(lambda: len(pods := running(cluster, name)) == replicas and pods)


def running(cluster, app):
    """From each pod's name to its UID."""
    pods = (p for p in cluster.list("pods") if p["status"]["phase"] == "Running")
    found = (p["metadata"] for p in pods if "deletionTimestamp" not in p["metadata"])
    return {meta["name"]: meta["uid"] for meta in found if meta["name"].startswith(app)}


def replaced(cluster, app, old):
    def check():
        new = running(cluster, app)
        return len(new) == len(old) and not new.keys() & old.keys() and new

    return eventually(check)


def gpus_of(cluster, pods):
    return {cluster.grants(name)[0]["gpuUUID"] for name in pods}


def node_condition(cluster, name="node-1"):
    conditions = cluster.get("nodes", name)["status"]["conditions"]
    return next((c["status"] for c in conditions if c["type"] == "GpuUnhealthy"), None)


def test_replicas_leave_a_lost_gpu_and_stay_on_one_whose_fault_they_survive(cluster):
    cluster.use_gpus("h100:3")
    cluster.set_controller(SOON)
    old = deploy(cluster, "api", 3, make.mps(25))
    training = deploy(cluster, "training", 1, None)
    indexes = {gpu["uuid"]: gpu["index"] for gpu in cluster.inventory()["gpus"]}
    (lost,), (ailing,) = gpus_of(cluster, old), gpus_of(cluster, training)
    cluster.tamper().raise_xid(indexes[ailing], 63)
    cluster.event(*training, "GpuUnhealthy")
    cluster.machine().set(indexes[lost], lost=True)
    cluster.event(min(old), "GpuDead")
    answer = cluster.why("deploy/api")
    assert (answer["reason"], "is dead" in answer["details"][0]) == ("GpuDead", True)
    assert gpus_of(cluster, replaced(cluster, "api", old)) == indexes.keys() - {lost, ailing}
    assert running(cluster, "training") == training
    listed = cluster.run("kubectl", "get", "gpunodes")
    assert f"GPU {indexes[lost]} is dead" in listed
    assert f"GPU {indexes[ailing]} is withdrawn: it raised Xid 63" in listed
    assert node_condition(cluster) == "True"
    assert cluster.metric("gpu_dra_lost_gpu_seconds_total") > 0
    cluster.machine().repair(indexes[lost])
    eventually(lambda: node_condition(cluster) == "False")


def test_a_client_that_keeps_a_faulted_server_shut_is_evicted_and_the_gpu_serves_again(cluster):
    cluster.use_gpus("t4:1")
    cluster.set_controller(SOON)
    stuck = deploy(cluster, "stuck", 1, make.mps(20))
    innocent = deploy(cluster, "innocent", 1, make.mps(20))
    pid = cluster.tamper().add_process(0, 500, *stuck.values())
    cluster.run("gpu-sandbox", "fault", "mps-fault")
    assert min(stuck) in cluster.event(*innocent, "MpsFault")
    eventually(lambda: cluster.inventory()["gpus"][0].get("mpsProblem"))
    cluster.start("newcomer", make.mps(20))
    assert "FAULT" in cluster.waiting("newcomer", "StrategyUnavailable")
    cluster.event(*stuck, "Evicted")
    cluster.machine().end_process(pid)
    cluster.running("newcomer")
    replaced(cluster, "stuck", stuck)
    assert running(cluster, "innocent") == innocent


def test_a_pod_is_evicted_once_its_excess_reaches_into_its_neighbours_memory(cluster):
    cluster.use_gpus("a100-40gb:1")
    cluster.set_controller(SOON)
    greedy = deploy(cluster, "greedy", 1, make.mps(memory="8Gi"))
    pids = [cluster.tamper().add_process(0, 8 * 1024, *greedy.values()) for _ in range(2)]
    cluster.event(*greedy, "OverBudget")
    assert not cluster.inventory().get("podFaults")
    honest = deploy(cluster, "honest", 1, make.mps(memory="30Gi"))
    neighbour = cluster.machine().add_process(0, 30 * 1024 + 600, *honest.values())
    assert "16Gi" in cluster.event(*greedy, "MemoryOverrun")
    cluster.event(*greedy, "Evicted")
    # Simulated processes outlive their pod, and their memory would keep its replacement out.
    for pid in pids:
        cluster.machine().end_process(pid)
    replaced(cluster, "greedy", greedy)
    assert running(cluster, "honest") == honest
    cluster.machine().end_process(neighbour)


@pytest.mark.nightly
def test_with_half_of_several_nodes_gpus_dead_nobody_is_evicted_and_an_alert_fires(tmp_path):
    def firing():
        with urllib.request.urlopen(f"http://{address}/api/v1/alerts") as answer:
            alerts = json.load(answer)["data"]["alerts"]
        return [alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"]

    options = {"nodes": 3, "gpus": "t4:2", "stand_in": True, "settings": [SOON]}
    with Cluster.up(tmp_path / "sandbox", **options) as cluster, cluster.test():
        sandbox, rules = cluster.sandbox, [sources.CHART / "files/alerts.yaml"]
        address = f"127.0.0.1:{control_plane.port(sandbox, 'prometheus')}"
        leader = [f"127.0.0.1:{sandbox.ports['controller']}"]
        sandbox.launch("prometheus", prometheus.command(tmp_path, address, leader, rules))
        pods = deploy(cluster, "work", 6, None)
        for node in sandbox.nodes:
            faults.inject(sandbox, node, 0, "xid", "79")
        eventually(lambda: "GpuHealingPaused" in firing())
        eventually(lambda: {node_condition(cluster, node) for node in sandbox.nodes} == {"Unknown"})
        time.sleep(10)  # longer than a pod would have been given
        assert running(cluster, "work") == pods
        for node in sandbox.nodes[1:]:
            faults.inject(sandbox, node, 0, "repair", "")
        eventually(lambda: len(running(cluster, "work")) == 5)
