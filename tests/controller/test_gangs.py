"""Gangs on a real API server, with its scheduler and Job controller."""

import json

import pytest

from tests.support import make, release
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound_pods
from tests.workloads import gangs
from tests.workloads.gangs import RACK


def racks(cluster, **gpus):
    for name, count in gpus.items():
        add_node(cluster, name, f"t4:{count}", {RACK: name[0]})


def bound_in(cluster, count):
    """The rack of each pod, once so many are bound."""
    eventually(lambda: len(bound_pods(cluster)) == count)
    return "".join(sorted(pod["spec"]["nodeName"][0] for pod in bound_pods(cluster)))


def job(name, size, **notes):
    made = make.job(name, size)
    template = made["spec"]["template"]
    made["spec"]["template"] = make.annotated(template, gpu="1", gang_size=str(size), **notes)
    return made


def fit(api, *items):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    done = api.attempt("kubectl", "gpu", "fit", "-f-", "-n", api.namespace, stdin=text)
    return " ".join((done.stdout + done.stderr).split())


def test_fit_and_why_name_the_rack_and_what_it_lacks(api):
    racks(api, a1=2, a2=1, b1=2, b2=2)
    first, second = job("first", 4, topology=RACK), job("second", 4, topology=RACK)
    lack = f"within one {RACK}, and the nearest, {RACK}=a, lacks room for 1 of them"
    foretold = fit(api, first, second)
    assert "first: 4 of 4 would start now" in foretold
    assert lack in foretold.partition("second: 0 of 4 would start now")[2]
    api.create(first)
    assert bound_in(api, 4) == "bbbb"
    api.create(second)
    (name, *_) = eventually(
        lambda: [p["metadata"]["name"] for p in api.list("pods", None, "labelSelector=app=second")]
    )
    api.waiting(name, "NoRoom")
    assert lack in " ".join(api.gpu("why", name, "-n", api.namespace).split())


def test_fit_gives_each_exclusive_group_a_rack_and_tells_deployments_apart(api):
    racks(api, a1=8, b1=3)
    groups = gangs.leader_worker_set(gangs.GROUP_IN_A_RACK)
    groups["spec"]["replicas"] = 2
    assert fit(api, groups).count("of 2 would start now") == 1
    assert "3 of 6 would start now" in fit(api, groups)
    jobs = gangs.jobset(gangs.jobs("workers", 2, replicas=2), annotations=gangs.JOB_IN_A_RACK)
    assert all(text in fit(api, jobs) for text in ("4 of 4 would start now", "a1/", "b1/"))
    halves = gangs.leader_worker_set(gangs.SUBGROUP_IN_A_RACK, subGroupPolicy={"subGroupSize": 2})
    assert all(text in fit(api, halves) for text in ("3 of 3 would start now", "a1/", "b1/"))
    services = [make.deployment(name, 6) for name in ("one", "two")]
    for service in services:
        spec = service["spec"] | {"strategy": {"type": "Recreate"}}
        spec["template"] = make.annotated(spec["template"], gpu="1", gang_size="6")
        service["spec"] = spec
    assert "two: 0 of 6 would start now" in fit(api, *services)


@pytest.mark.slow
def test_a_retry_starts_alone_when_the_pods_that_succeeded_have_gone(api):
    racks(api, a1=3)
    train = job("train", 3)
    train["spec"]["completionMode"] = "Indexed"
    api.create(train)
    bound_in(api, 3)
    *done, last = (pod["metadata"]["name"] for pod in bound_pods(api))
    for name in done:
        api.patch("pods", f"{name}/status", {"status": {"phase": "Succeeded"}})
    eventually(lambda: api.get("jobs", "train")["status"].get("succeeded") == 2)
    for name in done:
        api.delete("pods", name, grace=0)
    api.patch("pods", f"{last}/status", {"status": {"phase": "Failed"}})
    eventually(lambda: [p for p in bound_pods(api) if p["status"]["phase"] == "Pending"], 60)


def test_a_restored_statefulsets_pods_start_together_before_it_is_there(api):
    racks(api, a1=2)
    for number in range(2):
        name = f"shards-{number}"
        pod = make.pod(name, labels={"statefulset.kubernetes.io/pod-name": name})
        api.create(make.annotated(pod, gpu="1", gang_size="2"))
        if number == 0:
            api.waiting(name, "GangIncomplete")
    assert bound_in(api, 2) == "aa"


@pytest.mark.upstream
def test_kube_scheduler_binds_a_pod_group_where_its_topology_key_has_put_it(tmp_path):
    release.need(37)
    gates = ["GenericWorkload=true", "TopologyAwareWorkloadScheduling=true"]
    with Cluster.up(tmp_path, nodes=0, stand_in=True, gates=gates) as cluster, cluster.test():
        # Packing alone would begin with the small rack.
        racks(cluster, a1=1, b1=2, b2=2)
        spec = {"schedulingPolicy": {"gang": {"minCount": 3}}}
        spec["schedulingConstraints"] = {"topology": [{"key": RACK}]}
        group = {"apiVersion": "scheduling.k8s.io/v1beta1", "kind": "PodGroup", "spec": spec}
        cluster.apply(
            json.dumps(group | {"metadata": {"name": "g", "namespace": cluster.namespace}})
        )
        for name in ("one", "two", "three"):
            cluster.start(name, schedulingGroup={"podGroupName": "g"})
        assert bound_in(cluster, 3) == "bbb"
        cluster.delete("pods", "one", grace=0)
        cluster.start("again", schedulingGroup={"podGroupName": "g"})
        eventually(lambda: cluster.get("pods", "again")["spec"].get("nodeName", "").startswith("b"))
        cluster.delete("pods", grace=0)
        cluster.run("kubectl", "delete", "podgroup", "g", "-n", cluster.namespace)
