"""The plugin's side of what later kubelets ask."""

import json
from pathlib import Path

import grpc
import pytest

from dra_driver.plugin.stubs import health_pb2, registration_pb2, registration_pb2_grpc
from gpu_sandbox import driver, keeper
from tests.support import make, release
from tests.support.cluster import Cluster, eventually, need_real_kubelet

pytestmark = [pytest.mark.each_release, pytest.mark.slow]
KUBELET = Path("/var/lib/kubelet")
CHECKPOINT = KUBELET / "plugins/gpu.nvidia.com/checkpoint.json"


def test_health_is_advertised_and_served_in_both_versions(cluster):
    socket = cluster.sandbox.outside(KUBELET / "plugins/gpu.nvidia.com/dra.sock")
    with keeper.short_path(socket) as path, grpc.insecure_channel(f"unix:{path}") as channel:
        info = registration_pb2_grpc.RegistrationStub(channel).GetInfo(
            registration_pb2.InfoRequest()
        )
        for service in ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"):
            assert service in info.supported_versions
            stream = channel.unary_stream(f"/{service}/NodeWatchResources")(b"", timeout=30)
            report = health_pb2.NodeWatchResourcesResponse.FromString(next(stream))
            assert {device.health for device in report.devices} == {health_pb2.HEALTHY}


@pytest.mark.upstream
def test_a_pods_status_shows_its_gpu_failing(cluster):
    release.need(36)
    cluster.start("victim")
    cluster.running("victim")
    cluster.tamper()
    cluster.run("gpu-sandbox", "fault", "xid", "79")
    eventually(
        lambda: '"health": "Unhealthy"' in json.dumps(cluster.get("pods", "victim")["status"])
    )
    cluster.run("gpu-sandbox", "fault", "repair")
    cluster.gpu("uncordon", "node-1", "--clear-faults")


def test_a_waiting_plugin_is_ready_only_if_it_could_take_over(cluster):
    cluster.use_gpus("t4:1")
    sandbox, file = cluster.sandbox, cluster.sandbox.outside(CHECKPOINT)
    driver.launch_plugin(sandbox, driver.render(sandbox, []), "node-1", name="successor-node-1")
    try:
        eventually(lambda: cluster.fetch("successor-node-1", "/readyz") == "ok\n")
        assert "gpu_dra" not in cluster.fetch("successor-node-1", "/metrics")
        stored = file.read_bytes()
        file.write_text('{"version": 99}')
        eventually(lambda: "from a later release" in cluster.fetch("successor-node-1", "/readyz"))
        file.write_bytes(stored)
        sandbox.stop("plugin-node-1")
        eventually(lambda: "gpu_dra_gpu_healthy{" in cluster.fetch("successor-node-1", "/metrics"))
        cluster.start("served")
        cluster.running("served")
    finally:
        sandbox.stop("successor-node-1")
        sandbox.start("plugin-node-1")


@pytest.mark.upstream
@pytest.mark.parametrize(
    "allocator", ["controller", pytest.param("scheduler", marks=pytest.mark.nightly)]
)
def test_a_claim_that_is_reserved_for_a_pod_group_serves_its_pods(tmp_path, allocator):
    release.need(37)
    need_real_kubelet()
    gates = ["GenericWorkload=true", "DRAWorkloadResourceClaims=true"]
    options = {"gpus": "t4:1", "settings": [f"allocator={allocator}"], "gates": gates}
    with Cluster.up(tmp_path, **options) as cluster, cluster.test():
        group = {
            "apiVersion": "scheduling.k8s.io/v1beta1",
            "kind": "PodGroup",
            "metadata": {"name": "team", "namespace": cluster.namespace},
            "spec": {
                "schedulingPolicy": {"basic": {}},
                "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}],
            },
        }
        cluster.create(make.claim("gpu", make.devices()))
        cluster.apply(json.dumps(group))
        uids = []
        for name in "ab":
            cluster.create(make.pod(name, claims=["gpu"], schedulingGroup={"podGroupName": "team"}))
            uids.append(cluster.running(name)["metadata"]["uid"])
        consumers = cluster.get("resourceclaims", "gpu")["status"]["reservedFor"]
        assert [consumer["resource"] for consumer in consumers] == ["podgroups"]
        assert f"- {cluster.namespace}/a,b  whole GPU" in cluster.gpu("list")
        eventually(
            lambda: [c["podUids"] for c in cluster.leftovers("node-1")["claims"].values()] == [uids]
        )
        cluster.remove("a", "b")
        cluster.run("kubectl", "delete", "podgroup", "team", "-n", cluster.namespace)
        if allocator == "controller":
            a_pod_group_that_is_a_gang_starts_whole(cluster, group)


def a_pod_group_that_is_a_gang_starts_whole(cluster, group):
    """It shares the cluster of the test above, which alone has the gate."""
    metadata = group["metadata"] | {"name": "gang"}
    spec = {"schedulingPolicy": {"gang": {"minCount": 3}}}
    member = {"schedulingGroup": {"podGroupName": "gang"}}
    cluster.start("first", make.mps(50), **member)
    assert "PodGroup" in cluster.waiting("first", "GangIncomplete")
    cluster.apply(json.dumps(group | {"metadata": metadata, "spec": spec}))
    cluster.start("second", make.mps(50), **member)
    assert "needs 3 pods with GPUs, and has 2" in cluster.waiting("second", "GangIncomplete")
    assert cluster.grants("first") == []
    cluster.create(make.pod("launcher", **member))
    cluster.all_running(3)
    cluster.remove("first", "second", "launcher")
    cluster.run("kubectl", "delete", "podgroup", "gang", "-n", cluster.namespace)
