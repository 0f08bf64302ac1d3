"""Taking GPUs out and bringing them back, on a real API server."""

import contextlib
import json

from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node


def cordons(api):
    gpus = json.loads(api.gpu("list", "-o=json"))["items"]
    return {gpu["index"]: gpu["cordonReason"] for gpu in gpus if gpu["cordoned"]}


def test_the_end_of_a_maintenance_leaves_all_other_cordons_and_their_notes(api):
    add_node(api, "a", "t4:4")
    api.patch("gpunodes", "a/status", {"status": {"inMaintenance": True}})
    api.gpu("cordon", "a/2", "--reason=fan")
    for _ in range(2):
        api.gpu("drain", "a", "--maintenance", "--reason=new driver")
    assert cordons(api) == {0: "new driver", 1: "new driver", 2: "fan", 3: "new driver"}
    api.gpu("cordon", "a/3", "--reason=found a burn")
    assert "a/2 stays cordoned, apart from the maintenance: fan" in api.gpu("uncordon", "a")
    assert cordons(api) == {2: "fan", 3: "found a burn"}
    assert api.get("gpunodes", "a")["spec"].keys() == {"cordonedGpus", "cordonReasons"}
    api.gpu("uncordon", "a/2", "--clear-faults")
    asked = api.get("gpunodes", "a")["metadata"]["annotations"][f"{make.GROUP}/clear-faults"]
    assert asked.split()[1:] == [api.inventory("a")["gpus"][2]["uuid"]]
    api.gpu("uncordon", "a")
    assert cordons(api) == {}


def test_a_pod_under_two_disruption_budgets_is_named_and_the_others_are_evicted(api):
    add_node(api, "a", "t4:1")
    for name in ("doubly-kept", "free"):
        api.start(name, make.mps(10), labels={"app": name})
        eventually(lambda name=name: api.get("pods", name)["spec"].get("nodeName"))
        api.patch("pods", f"{name}/status", {"status": {"phase": "Running"}})
    for name in ("one", "two"):
        spec = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "doubly-kept"}}}
        head = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
        api.create(head | {"metadata": {"name": name}, "spec": spec})
    done = api.attempt("kubectl", "gpu", "drain", "a", "--force", "--timeout=1s")
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode == 1
    assert f"blocked: pod {api.namespace}/doubly-kept: This pod has more than one" in said
    assert f"pod {api.namespace}/free evicted" in said


def test_only_a_forced_drain_evicts_a_pod_that_is_owned_just_for_garbage_collection(api):
    add_node(api, "a", "t4:1")
    launcher = api.create(make.pod("launcher"))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "launcher"}
    api.start("worker")
    owners = [owner | {"uid": launcher["metadata"]["uid"]}]
    api.patch("pods", "worker", {"metadata": {"ownerReferences": owners}})
    eventually(lambda: api.get("pods", "worker")["spec"].get("nodeName"))
    done = api.attempt("kubectl", "gpu", "drain", "a", "--timeout=1s")
    assert f"nothing would recreate {api.namespace}/worker" in " ".join(done.stderr.split())
    assert "deletionTimestamp" not in api.get("pods", "worker")["metadata"]
    done = api.attempt("kubectl", "gpu", "drain", "a", "--force", "--timeout=1s")
    assert f"pod {api.namespace}/worker evicted" in done.stdout


def test_the_controller_may_change_nothing_of_a_nodes_status_but_its_own_condition(api):
    def refusal(change):
        path = "/api/v1/nodes/a/status?dryRun=All"
        with contextlib.closing(api.connect()) as connection:
            connection.request("PATCH", path, json.dumps(change), headers)
            return json.load(connection.getresponse()).get("message", "")

    add_node(api, "a", "t4:1")
    headers = {
        "Content-Type": "application/strategic-merge-patch+json",
        "Impersonate-User": "system:serviceaccount:gpu-dra-driver:gpu-dra-driver-controller",
    }
    assert refusal({"status": {"conditions": [{"type": "GpuUnhealthy", "status": "True"}]}}) == ""
    for change in (
        {"status": {"conditions": [{"type": "Ready", "status": "False"}]}},
        {"status": {"allocatable": {"cpu": "1"}}},
        {"status": {"addresses": [{"type": "Hostname", "address": "other"}]}},
        {"metadata": {"labels": {"other": "x"}}},
    ):
        assert "but the condition GpuUnhealthy" in refusal(change)
