"""One real kubelet, and two stand-ins."""

import pytest

from tests.support import make
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    with Cluster.up(tmp_path_factory.mktemp("three-nodes"), nodes=3, gpus="a100-40gb:2") as cluster:
        yield cluster


@pytest.fixture
def cluster(three_nodes):
    with three_nodes.test():
        yield three_nodes


def node_of(cluster, name):
    return cluster.running(name)["spec"]["nodeName"]


def test_a_pod_lands_where_its_selector_tolerations_and_cpu_allow(cluster):
    taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
    cluster.patch(
        "nodes", "node-2", {"metadata": {"labels": {"zone": "b"}}, "spec": {"taints": [taint]}}
    )
    cluster.patch("nodes", "node-3", {"metadata": {"labels": {"zone": "c"}}})
    cluster.start("selected", make.mps(10), nodeSelector={"zone": "c"}, cpu="20")
    assert node_of(cluster, "selected") == "node-3"
    cluster.start("intolerant", make.mps(10), nodeSelector={"zone": "b"})
    assert "team=vision:NoSchedule" in cluster.waiting("intolerant", "Taint")
    cluster.start(
        "hungry",
        make.mps(10),
        cpu="20",
        tolerations=[taint],
        nodeSelector={"gpu-sandbox/kubelet": "stand-in"},
    )
    assert node_of(cluster, "hungry") == "node-2"
    cluster.start("starved", make.mps(10), cpu="20", nodeSelector={"zone": "c"})
    assert "not enough CPU (needs 20000m; 12000m is free)" in cluster.waiting(
        "starved", "NodeResources"
    )
    cluster.remove("selected")
    assert cluster.seen_by("starved")[0]["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "10"


def test_pods_with_two_claims_and_anti_affinity_end_with_both_on_their_node(cluster):
    containers = [make.container("a", ["whole"]), make.container("b", ["share"])]
    cluster.create(
        make.template("whole", make.devices()), make.template("share", make.devices(make.mps(10)))
    )
    cluster.create(
        make.deployment(
            "web",
            3,
            templates=["whole", "share"],
            containers=containers,
            affinity=make.apart("web"),
        )
    )
    pods = cluster.all_running(3)
    assert sorted(pod["spec"]["nodeName"] for pod in pods) == ["node-1", "node-2", "node-3"]
    for pod in pods:
        assert [grant["node"] for grant in cluster.grants(pod["metadata"]["name"])] == [
            pod["spec"]["nodeName"]
        ] * 2


def test_a_pod_with_a_node_name_is_served_there(cluster):
    cluster.start("pinned", make.mps(10), nodeName="node-3")
    cluster.running("pinned")
    assert [grant["node"] for grant in cluster.grants("pinned")] == ["node-3"]
