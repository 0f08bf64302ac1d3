"""DeviceTaintRules, with Kubernetes' own evictor and the real kubelet."""

import json

import pytest

from tests.support import make
from tests.support.cluster import eventually

pytestmark = [pytest.mark.each_release, pytest.mark.slow]
TAINT = "example.com/repair:NoExecute (DeviceTaintRule repair)"


def pods(cluster, app):
    return [p["metadata"]["name"] for p in cluster.list("pods", query=f"labelSelector=app={app}")]


def made(cluster):
    """How many pods the test's Deployments have had."""
    events = cluster.list("events", query="fieldSelector=reason=SuccessfulCreate")
    return sum(event.get("count", 1) for event in events)


def deploy(cluster, named_claim=False):
    """Returns the Deployment's pod, once it runs, and its device."""
    source = make.claim if named_claim else make.template
    uses = {"claims" if named_claim else "templates": ["gpu"]}
    cluster.create(source("gpu", make.devices()), make.deployment("web", 1, **uses))
    (name,) = eventually(lambda: pods(cluster, "web"))
    cluster.running(name)
    return name, cluster.grants(name)[0]["device"]


def replacement_of(cluster, name):
    (found,) = eventually(lambda: name not in (names := pods(cluster, "web")) and names)
    return found


@pytest.mark.parametrize("named_claim", [False, True])
def test_a_deployment_moves_to_the_other_gpu_with_one_eviction(cluster, named_claim):
    cluster.use_gpus("t4:2")
    first, device = deploy(cluster, named_claim)
    cluster.taint(driver=make.DRIVER, pool="node-1", device=device)
    second = replacement_of(cluster, first)
    cluster.running(second)
    assert (cluster.grants(second)[0]["device"] != device, made(cluster)) == (True, 2)


def test_with_only_the_tainted_gpu_free_the_pod_waits_and_a_tolerant_one_stays(cluster):
    cluster.use_gpus("t4:2")
    # With no effect named, which Kubernetes' evictor would not take for a toleration.
    cluster.start("tolerant", request=make.tolerating())
    cluster.running("tolerant")
    first, _ = deploy(cluster)
    cluster.taint(driver=make.DRIVER)
    second = replacement_of(cluster, first)
    cluster.waiting(second, "DeviceTaint")
    assert cluster.why(second)["details"] == [f"2 GPUs: tainted with {TAINT}"]
    assert cluster.gpu("list").count(f"tainted\n  ! tainted with {TAINT}\n") == 2
    assert TAINT in cluster.gpu("describe", "node-1/0")
    (taint,) = json.loads(cluster.gpu("list", "-o", "json"))["items"][0]["taints"]
    assert (taint["rule"], taint["effect"]) == ("repair", "NoExecute")

    cluster.run("kubectl", "delete", "devicetaintrule", "repair")
    cluster.running(second)
    assert made(cluster) == 2
    assert "deletionTimestamp" not in cluster.running("tolerant")["metadata"]


def test_a_toleration_that_runs_out_costs_one_eviction(cluster):
    cluster.use_gpus("t4:2")
    request = make.tolerating(effect="NoExecute", tolerationSeconds=2)
    cluster.create(
        make.template("gpu", make.devices(**request)), make.deployment("web", 1, templates=["gpu"])
    )
    (first,) = cluster.all_running(1)
    cluster.taint()
    cluster.waiting(replacement_of(cluster, first["metadata"]["name"]), "DeviceTaint")
    assert made(cluster) == 2
