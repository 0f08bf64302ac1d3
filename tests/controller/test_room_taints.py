"""`scheduling.keepCpuForGpus`, with a real kube-scheduler to place the pods that have no GPU."""

import json

import pytest

from tests.support import make
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, end

ON = "scheduling.keepCpuForGpus=true"
TAINT = {"key": f"{make.GROUP}/has-room", "effect": "PreferNoSchedule"}
OTHER = {"key": "example.com/other", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}
CONTROLLER = "system:serviceaccount:gpu-dra-driver:gpu-dra-driver-controller"


def taints(cluster):
    return {n["metadata"]["name"]: n["spec"].get("taints", []) for n in cluster.list("nodes")}


def refusal(cluster, change):
    words = [
        "patch",
        "node",
        "a",
        "--dry-run=server",
        f"--as={CONTROLLER}",
        "-p",
        json.dumps(change),
    ]
    return cluster.attempt("kubectl", *words).stderr


@pytest.mark.slow
def test_pods_with_no_gpu_go_where_the_gpus_are_taken_until_the_value_is_turned_off(tmp_path):
    with Cluster.up(tmp_path, nodes=0, stand_in=True, settings=[ON]) as api, api.test():
        for name in "abc":
            add_node(api, name, "t4:2")
        api.patch("nodes", "c", {"spec": {"taints": [OTHER]}})
        eventually(lambda: taints(api) == {"a": [TAINT], "b": [TAINT], "c": [OTHER, TAINT]})
        api.create(make.asking(make.pod("gpus", cpu="8"), "2"))
        full = bound(api, "gpus")
        eventually(lambda: taints(api)[full] == [])
        api.create(*(make.pod(f"plain-{number}", cpu="4") for number in range(4)))
        assert {bound(api, f"plain-{number}") for number in range(4)} == {full}
        end(api, "gpus")
        eventually(lambda: taints(api)[full] == [TAINT])
        for change in ([TAINT | {"effect": "NoSchedule"}], [TAINT, OTHER]):
            assert "may change nothing of a node" in refusal(api, {"spec": {"taints": change}})
        api.set_controller()
        eventually(lambda: taints(api) == {"a": [], "b": [], "c": [OTHER]})


def test_by_default_the_controller_may_neither_taint_a_node_nor_change_it_otherwise(api):
    add_node(api, "a")
    for change in (
        {"spec": {"taints": [TAINT]}},
        {"spec": {"unschedulable": True}},
        {"metadata": {"labels": {f"{make.GROUP}/judged": "true"}}},
        {"metadata": {"annotations": {"other": "x"}}},
    ):
        assert "may change nothing of a node" in refusal(api, change)
    assert taints(api) == {"a": []}
