"""The controller against a real API server and kube-scheduler. Nodes have no kubelet."""

import json
import signal
import time

import pytest

from tests.support import checker, make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, bound_pods, end

GATE = {"name": f"{make.GROUP}/allocation"}
FINALIZER = "resource.kubernetes.io/delete-protection"


def test_a_pod_waits_for_a_gpu_node_and_is_retried_when_one_appears(api):
    created = api.start("early")
    assert created["spec"]["schedulingGates"] == [GATE]
    api.waiting("early", "NoGpuNodes")
    add_node(api, "late")
    assert bound(api, "early") == "late"


def test_a_burst_of_64_claims_for_8_gpus_runs_exactly_8(api):
    add_node(api, "a", "t4:8")
    with checker.Watcher(api) as watcher:
        api.create(
            make.template("gpu", make.devices()), make.deployment("burst", 64, templates=["gpu"])
        )
        eventually(lambda: api.metric("gpu_dra_waiting_pods") == 56)
        eventually(lambda: len(bound_pods(api)) == 8)
        decisions = api.metric("gpu_dra_decision_seconds_count")
        api.patch(
            "pods",
            f"{bound_pods(api)[0]['metadata']['name']}/status",
            {"status": {"phase": "Failed"}},
        )
        eventually(lambda: watcher.allocations == 9)
    assert watcher.faults == []
    assert api.metric("gpu_dra_decision_seconds_count") - decisions < 20, (
        "only the head of the line is retried"
    )


def test_room_goes_by_priority_then_age_and_a_large_pod_holds_up_nobody(api):
    add_node(api, "a", "t4:1")
    api.apply(
        json.dumps(
            {
                "apiVersion": "scheduling.k8s.io/v1",
                "kind": "PriorityClass",
                "metadata": {"name": "urgent"},
                "value": 9,
                "preemptionPolicy": "Never",
            }
        )
    )
    api.start("huge", request={"count": 2})
    api.waiting("huge", "TooLarge")
    api.start("holder")
    bound(api, "holder")
    api.start("older", make.mps(60))
    api.waiting("older", "NoRoom")
    api.start("urgent", make.mps(70), priorityClassName="urgent")
    api.waiting("urgent", "NoRoom")
    end(api, "holder")
    bound(api, "urgent")
    eventually(lambda: "needs 8.7Gi; 4.3Gi is free" in api.condition("older")["message"])


def test_a_gpu_with_a_live_share_is_not_handed_out_in_any_other_way(api):
    add_node(api, "a", "h100:1")
    api.create(make.parameters("share", make.mps(memory="4Gi")))
    api.create(
        make.template("share", make.devices() | {"config": [make.config(name="share")]}),
        make.pod("share", ["share"]),
    )
    bound(api, "share")
    before = api.grants("share")
    api.patch("gpuclaimparameters", "share", {"spec": make.mps(memory="60Gi")})
    api.patch("gpunodes", "a", {"spec": {"allowedStrategies": ["Exclusive", "TimeSlicing", "MIG"]}})
    for name, spec in {"whole": None, "seat": make.seats(4), "mig": make.mig("1g.10gb")}.items():
        api.start(name, spec)
        assert api.waiting(name, "StrategyConflict") == (
            "1 GPU: in use with MPS"
            " | the room nearest to free, on a, is taken by share in this namespace"
            " | its start is not known: pod share has no time limit"
        )
    assert (len(bound_pods(api)), api.grants("share")) == (1, before)


def test_accounts_are_rebuilt_from_claims_after_a_gap_and_a_restart(api):
    add_node(api, "a", "t4:2")
    for name in ("stays", "goes"):
        api.start(name, make.mps(60))
        bound(api, name)
    api.start("next", make.mps(60))
    api.start("last", make.mps(61))
    api.waiting("last", "Fragmented")
    api.sandbox.stop("controller", signal.SIGKILL)
    end(api, "goes")
    api.sandbox.start("controller")
    eventually(lambda: len(bound_pods(api)) == 2)
    eventually(lambda: api.metric("gpu_dra_waiting_pods") == 1)
    assert api.metric("gpu_dra_booked_ratio") == pytest.approx(1.2, abs=0.011)


def test_an_allocation_that_the_scheduler_erases_moves_with_all_the_pods_claims(api):
    """Only kube-scheduler sees that two volume claims cannot both have a node's one volume."""
    for name in "abc":
        add_node(api, name, "t4:2" if name != "c" else "a100-80gb:2")
    storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": "local"}
    api.apply(
        json.dumps(
            {
                "apiVersion": "storage.k8s.io/v1",
                "kind": "StorageClass",
                "metadata": {"name": "local"},
                "provisioner": "kubernetes.io/no-provisioner",
                "volumeBindingMode": "WaitForFirstConsumer",
            }
        )
    )
    for number, node in enumerate("abcc"):
        rule = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        spec = storage | {
            "capacity": {"storage": "1Gi"},
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
        }
        volume = {"kind": "PersistentVolume", "metadata": {"name": f"v{number}"}, "spec": spec}
        api.create({"apiVersion": "v1"} | volume)
    for name in ("data", "logs"):
        spec = storage | {"resources": {"requests": {"storage": "1Gi"}}}
        claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        api.create({"apiVersion": "v1"} | claim)
    api.create(make.template("one", make.devices()), make.template("two", make.devices()))
    eventually(
        lambda: all(v["status"]["phase"] != "Pending" for v in api.list("persistentvolumes"))
    )
    refusals = api.metric("gpu_dra_scheduler_refusals_total")
    volumes = [{"name": n, "persistentVolumeClaim": {"claimName": n}} for n in ("data", "logs")]
    api.create(make.pod("first", ["one", "two"], volumes=volumes))
    assert bound(api, "first") == "c"
    assert [grant["node"] for grant in api.grants("first")] == ["c", "c"]
    assert api.metric("gpu_dra_scheduler_refusals_total") == refusals + 2

    end(api, "first")
    eventually(lambda: not api.list("resourceclaims"))
    api.create(make.pod("second", ["one"], volumes=volumes))
    assert bound(api, "second") == "c"
    assert api.metric("gpu_dra_scheduler_refusals_total") == refusals + 2, (
        "a bound volume is filtered for"
    )


@pytest.mark.parametrize("rule", ["anti-affinity", "spread", "host port"])
def test_replicas_that_must_stay_apart_need_one_allocation_each(api, rule):
    for number in range(5):
        add_node(api, f"n{number}")
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }
    fields = {
        "anti-affinity": {"affinity": make.apart("web")},
        "spread": {"topologySpreadConstraints": [spread]},
        "host port": {
            "containers": [
                make.container(claims=["gpu"], ports=[{"containerPort": 80, "hostPort": 80}])
            ]
        },
    }
    with checker.Watcher(api) as watcher:
        api.create(
            make.template("gpu", make.devices(make.mps(10))),
            make.deployment("web", 5, templates=["gpu"], **fields[rule]),
        )
        eventually(lambda: len({pod["spec"]["nodeName"] for pod in bound_pods(api)}) == 5)
    assert watcher.allocations == 5


def test_a_cordon_outlives_its_node_being_deleted_and_made_again(api):
    (gpu,) = add_node(api, "a", "t4:1").gpus
    node = api.get("nodes", "a")
    owner = {"apiVersion": "v1", "kind": "Node", "name": "a", "uid": node["metadata"]["uid"]}
    status = api.get("gpunodes", "a")["status"]
    api.patch("gpunodes", "a", {"metadata": {"ownerReferences": [owner]}})
    api.gpu("cordon", "a")
    eventually(lambda: "ownerReferences" not in api.get("gpunodes", "a")["metadata"])
    api.delete("nodes", "a")
    eventually(lambda: "has been deleted" in api.get("gpunodes", "a")["status"].get("problem", ""))
    add_node(api, "a", gpus=[])
    api.patch("gpunodes", "a/status", {"status": status | {"problem": None}})
    assert api.get("gpunodes", "a")["spec"] == {"cordonedGpus": [gpu.uuid]}
    api.gpu("uncordon", "a")
    owners = eventually(lambda: api.get("gpunodes", "a")["metadata"].get("ownerReferences"))
    assert owners[0]["uid"] == api.get("nodes", "a")["metadata"]["uid"]


def test_what_is_never_reserved_is_freed(api):
    add_node(api, "a")
    api.create(
        make.claim("named", make.devices()),
        make.pod("unscheduled", claims=["named"], schedulerName="nobody"),
    )
    assert (
        FINALIZER
        in eventually(lambda: (c := api.get("resourceclaims", "named"))["status"] and c)[
            "metadata"
        ]["finalizers"]
    )
    end(api, "unscheduled")
    eventually(
        lambda: (
            not (c := api.get("resourceclaims", "named"))["status"]
            and "finalizers" not in c["metadata"]
        )
    )


def test_a_pod_whose_list_of_claims_flaps_is_mended_and_bound(api):
    api.create(*(make.template(name, make.devices()) for name in "ab"), make.pod("two", ["a", "b"]))
    api.waiting("two", "NoGpuNodes")

    def both_claims():
        listed = api.get("pods", "two")["status"]["resourceClaimStatuses"]
        assert len(listed) == 2
        return listed

    # The list can flap by itself too, and only a running controller mends it.
    first, _ = eventually(both_claims)
    api.sandbox.stop("controller")
    # What kube-controller-manager writes when its cache lacks one of the claims.
    partial = {"apiVersion": "v1", "kind": "Pod", "status": {"resourceClaimStatuses": [first]}}
    path = api.path("pods", "two/status") + "?fieldManager=ResourceClaimController&force=true"
    api.call("PATCH", path, partial, "application/apply-patch+yaml")
    api.sandbox.start("controller")
    add_node(api, "a", "t4:2")
    bound(api, "two")
    assert len(api.grants("two")) == len(api.list("resourceclaims")) == 2


@pytest.mark.nightly
def test_1000_claims_on_100_nodes_are_allocated_and_then_nothing_is_written(api):
    for number in range(100):
        add_node(api, f"n{number}", "a100-40gb:8")
    api.create(
        make.template("gpu", make.devices(make.mps(30))),
        make.deployment("many", 1000, templates=["gpu"]),
    )
    eventually(lambda: api.get("deployments", "many")["status"].get("replicas") == 1000, 300)
    eventually(lambda: not api.list("pods", query="fieldSelector=spec.nodeName=&limit=1"), 300)

    def writes():
        counted = ("apiserver_request_total", 'verb="PATCH"')
        lines = [
            line
            for line in api.call("GET", "/metrics").splitlines()
            if all(part in line for part in counted)
        ]
        return [line for line in lines if "leases" not in line]

    before = writes()
    time.sleep(5)
    assert writes() == before != []
