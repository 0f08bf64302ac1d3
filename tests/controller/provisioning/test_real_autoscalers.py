"""From no GPU node to four and back, with Karpenter's and cluster-autoscaler's own programs."""

import json
import time
from collections import Counter

import pytest

from tests.controller.provisioning import cloud as clouds
from tests.controller.provisioning import programs
from tests.support import make, skips
from tests.support.cluster import Cluster, eventually, need_real_kubelet

pytestmark = [pytest.mark.upstream, pytest.mark.minutes(4)]

# Longer than either autoscaler, as it is set up here, takes to remove an empty node.
REMOVAL_SECONDS = 45


@pytest.fixture(params=list(clouds.START))
def cloud(request, tmp_path):
    kind = request.param
    if kind == "cluster-autoscaler" and not programs.CLUSTER_AUTOSCALER:
        pytest.skip(skips.NO_CLUSTER_AUTOSCALER)
    need_real_kubelet()
    settings = [f"autoscaler={json.dumps(clouds.values(kind))}"]
    with Cluster.up(tmp_path, nodes=0, settings=settings) as cluster:
        clouds.START[kind](cluster)
        with clouds.Cloud(cluster) as cloud, cluster.test():
            yield cloud


def pods_of(cluster, app):
    pods = cluster.list("pods", None, f"labelSelector=app={app}")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def running_on(cluster, app):
    running = (pod for pod in pods_of(cluster, app) if pod["status"]["phase"] == "Running")
    return Counter(pod["spec"]["nodeName"] for pod in running)


def told(cluster, app, reason):
    """The first pod's answer, once it has this reason."""
    name = eventually(lambda: pods_of(cluster, app))[0]["metadata"]["name"]
    cluster.waiting(name, reason)
    return " ".join(cluster.gpu("why", name, "-n", cluster.namespace).split())


def shares_bring_two_nodes(cloud, cluster):
    cloud.may_serve = lambda name: False
    cluster.create(make.template("quarter", make.devices(make.mps(25))))
    cluster.create(make.deployment("web", 32, templates=["quarter"], cpu="100m"))
    answer = told(cluster, "web", "NodeComing")
    assert "a node of shape l4x4 is on its way" in answer
    assert "it starts when the node has come" in answer
    eventually(lambda: "NodeComing" in cluster.gpu("queue"))
    cloud.may_serve = lambda name: True
    eventually(lambda: sorted(running_on(cluster, "web").values()) == [16, 16], 150)
    eventually(lambda: clouds.placeholders(cluster) == [])
    assert len(cloud.made) == 2


def a_gang_brings_two_more_together(cloud, cluster):
    # The second is slow, so that the first stands empty for longer than the autoscaler would bear.
    cloud.may_serve = lambda name: len(cloud.with_driver) < 3
    cluster.create(make.template("whole", make.devices()))
    cluster.create(make.job("train", 8, gang_size=8, templates=["whole"]))
    eventually(lambda: len(cloud.made) == 4 and len(cloud.with_driver) == 3)
    third, fourth = list(cloud.made.values())[2:]
    assert fourth - third < 15
    eventually(lambda: "its gang needs 1 more node" in told(cluster, "train", "NodeComing"))
    time.sleep(REMOVAL_SECONDS)
    assert (running_on(cluster, "train"), cloud.nodes().keys()) == ({}, cloud.made.keys())
    cloud.may_serve = lambda name: True
    eventually(lambda: sorted(running_on(cluster, "train").values()) == [4, 4], 90)
    eventually(lambda: clouds.placeholders(cluster) == [])


def a_refusal_is_passed_on(cluster):
    cluster.create(make.pod("extra", ["whole"], labels={"app": "extra"}))
    answer = told(cluster, "extra", "NodeRefused")
    assert "the autoscaler adds no node of shape l4x4: " in answer
    assert "limits" in answer or "max node group size" in answer
    eventually(lambda: "the autoscaler adds no node" in cluster.gpu("queue"))
    assert "the autoscaler adds no node" in cluster.gpu("doctor")
    cluster.remove("extra")
    eventually(lambda: clouds.placeholders(cluster) == [])


def favour_two_pods_on_each_node(cluster):
    """Call it well before scaling down, or the ReplicaSet's controller may not have seen them all."""
    by_node = {}
    for pod in pods_of(cluster, "web"):
        by_node.setdefault(pod["spec"]["nodeName"], []).append(pod["metadata"]["name"])
    cost = {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "1"}}}
    for name in (name for names in by_node.values() for name in names[:2]):
        cluster.patch("pods", name, cost)


def consolidation_frees_a_node(cloud, cluster):
    cluster.run("kubectl", "delete", "job", "train", "-n", cluster.namespace)
    # Two pods are left on each node, which the autoscaler alone would leave as they are.
    cluster.patch("deployments", "web", {"spec": {"replicas": 4}})
    eventually(lambda: list(running_on(cluster, "web").values()) == [4], 90)
    eventually(lambda: cloud.nodes().keys() == running_on(cluster, "web").keys(), 120)
    assert cluster.metric('gpu_dra_evictions_total{reason="Consolidated"}') == 2


@pytest.mark.timeout(900)
def test_nodes_come_and_go_with_the_work(cloud):
    cluster = cloud.cluster
    assert "FAIL" not in cluster.gpu("doctor")
    shares_bring_two_nodes(cloud, cluster)
    favour_two_pods_on_each_node(cluster)
    a_gang_brings_two_more_together(cloud, cluster)
    a_refusal_is_passed_on(cluster)
    consolidation_frees_a_node(cloud, cluster)
    cluster.delete("deployments", "web")
    eventually(lambda: cloud.nodes() == {}, 120)
    eventually(lambda: cluster.list("gpunodes") == cluster.list("resourceslices") == [])
    # Nothing went up and down: these four are all the nodes that there ever were.
    assert (len(cloud.made), clouds.placeholders(cluster)) == (4, [])
