"""Room is made only where, and when, a pod's volumes and other drivers' devices let it be bound."""

import pytest

from gpu_core.k8s.objects import DeviceClass
from tests.support import make
from tests.support.stage import GATE
from tests.support.staged_cloud import StagedCloud, shape

HOST = "kubernetes.io/hostname"
BOUND = {"phase": "Bound"}


def mounting(name="data"):
    return {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]}


def storage_class(stage, provisioner="kubernetes.io/no-provisioner", nodes=(), **fields):
    topologies = [{"matchLabelExpressions": [{"key": HOST, "values": [node]}]} for node in nodes]
    fields = {"volumeBindingMode": "WaitForFirstConsumer", "provisioner": provisioner} | fields
    item = {"metadata": {"name": "local"}, "allowedTopologies": topologies}
    stage.api.put("storageclasses", item | fields)


def volume(stage, node, phase="Available", metadata=None, **spec):
    term = {"matchExpressions": [{"key": HOST, "operator": "In", "values": [node]}]}
    usual = {
        "storageClassName": "local",
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "2Gi"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    metadata = {"name": f"on-{node}", "labels": {"disk": "fast"}, **(metadata or {})}
    item = {"metadata": metadata, "spec": usual | spec, "status": {"phase": phase}}
    stage.api.put("persistentvolumes", item)


def volume_claim(stage, name="data", status=None, metadata=None, **spec):
    usual = {
        "storageClassName": "local",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "2Gi"}},
    }
    item = {"metadata": {"name": name, **(metadata or {})}, "spec": usual | spec}
    stage.add("persistentvolumeclaims", item | {"status": status or {}})


@pytest.fixture
def full(stage, life):
    """Nodes a, b and c, each with a pod of its name. That on c is the last choice of victim."""
    for priority, name in enumerate("abc"):
        stage.node(name)
        life.add(name, priority=priority, nodeSelector={HOST: name})
    stage.lead()
    life.run()


def asks(stage, key):
    return stage.leader._engine.queue.class_of(key).asks


@pytest.mark.parametrize(
    "claim",
    [
        None,
        {},
        {"storageClassName": "absent"},
        {"volumeName": "on-c"},
        {"volumeName": "on-c", "status": {"phase": "Lost"}},
        {"volumeName": "absent", "status": BOUND},
        {
            "volumeName": "on-c",
            "status": BOUND,
            "metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"},
        },
    ],
    ids=["missing", "immediate", "no class", "half bound", "lost", "no volume", "deleted"],
)
def test_nobody_is_evicted_until_the_volume_claim_is_bound(stage, life, full, claim):
    storage_class(stage, "csi.example.com", volumeBindingMode="Immediate")
    volume(stage, "c")
    if claim is not None:
        volume_claim(stage, **claim)
    life.add("db", priority=10, **mounting())
    life.run(60)
    assert life.evicted == []
    assert "until its volume claims are bound" in asks(stage, *life.pods("db")).hindrance
    volume_claim(stage, volumeName="on-c", status=BOUND)
    life.run()
    assert (life.evicted, life.running()["db"]) == (["c"], 1)


@pytest.mark.parametrize(
    "unsuitable",
    [
        {"storageClassName": "other"},
        {"capacity": {"storage": "2G"}},
        {"accessModes": ["ReadOnlyMany"]},
        {"volumeMode": "Block"},
        {"volumeAttributesClassName": "gold"},
        {"metadata": {"labels": {"disk": "slow"}}},
        {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}},
        {"claimRef": {"namespace": "team", "name": "other"}},
        {"claimRef": {"namespace": "team", "name": "data", "uid": "an-earlier-one"}},
        {"phase": "Released"},
    ],
    ids=str,
)
def test_room_is_made_only_where_a_volume_suits_the_claim(stage, life, full, unsuitable):
    storage_class(stage)
    volume(stage, "a", **unsuitable)
    volume_claim(stage, selector={"matchLabels": {"disk": "fast"}})
    life.add("db", priority=10, **mounting())
    life.run()
    assert (life.evicted, life.reason("db")) == ([], "NodeAffinity")
    volume(stage, "c")
    life.run()
    assert (life.evicted, life.running()["db"]) == (["c"], 1)


@pytest.mark.parametrize(
    ("allowed", "volumes", "victim"),
    [("", "c", "a"), ("c", "", "c"), ("c", "b", "b"), ("b", "c", "b")],
)
def test_a_provisioners_topologies_add_to_the_volumes(stage, life, full, allowed, volumes, victim):
    for node in volumes:
        volume(stage, node)
    volume_claim(stage)
    life.add("db", priority=10, **mounting())
    life.run()
    storage_class(stage, "csi.example.com", allowed)
    life.run()
    assert life.evicted == [victim]


def test_a_volume_that_is_kept_for_the_claim_is_its_only_choice(stage, life, full):
    storage_class(stage)
    volume(stage, "a")
    volume(stage, "c", claimRef={"namespace": "team", "name": "data"})
    volume_claim(stage)
    life.add("db", priority=10, **mounting())
    life.run()
    assert life.evicted == ["c"]


def test_nobody_is_evicted_while_another_pod_has_a_volume_that_is_for_one(stage, life, full):
    stage.node("d")
    volume(stage, "any", nodeAffinity={})
    volume_claim(stage, volumeName="on-any", status=BOUND, accessModes=["ReadWriteOncePod"])
    life.add("first", priority=10, **mounting())
    life.run()
    life.add("second", priority=10, nodeSelector={HOST: "a"}, **mounting())
    life.run()
    assert life.evicted == []
    life.end(*life.pods("first"))
    life.run()
    assert life.evicted == ["a"]


def test_a_volume_costs_only_the_pods_that_it_could_serve_and_each_of_them_little(
    stage, life, full
):
    storage_class(stage)
    for number in range(200):
        volume(stage, f"far-{number}")
    for number in range(50):
        volume_claim(stage, f"data-{number}")
        life.add("db", **mounting(f"data-{number}"))
    life.run()
    assert stage.work_for(lambda: volume(stage, "x", storageClassName="other")) < 10
    assert stage.work_for(lambda: volume(stage, "y", capacity={"storage": "1Gi"})) < 10
    assert 50 < stage.work_for(lambda: volume(stage, "z")) < 50 * 200 / 2


def nics(stage, node, count, **device):
    devices = [{"name": f"nic-{number}", **device} for number in range(count)]
    spec = {"driver": "dra.net", "devices": devices} | ({"nodeName": node} if node else {})
    spec["pool"] = {"name": node or "network", "generation": 1, "resourceSliceCount": 1}
    stage.api.put("resourceslices", {"metadata": {"name": f"nics-{node}"}, "spec": spec})


def with_nics(stage, *counts):
    names = [f"nic-{number}" for number in range(len(counts))]
    for name, count in zip(names, counts, strict=True):
        stage.claim(name, make.devices(device_class="nic", count=count))
    stage.claim("gpu")
    stage.pod("rdma", ["gpu", *names], priority=10)
    stage.run(5)


NIC_CLASS = make.device_class("nic", "device.driver == 'dra.net'")


def test_nobody_is_evicted_while_another_drivers_class_is_missing(stage, life, full):
    nics(stage, "b", 1)
    with_nics(stage, 1)
    assert life.evicted == []
    assert "DeviceClass that does not exist" in asks(stage, "team/rdma").hindrance
    stage.api.put("deviceclasses", NIC_CLASS)
    stage.run(5)
    assert life.evicted == ["b"]


def test_room_is_made_only_where_another_driver_lists_enough_devices(stage, life, full):
    stage.api.put("deviceclasses", NIC_CLASS)
    nics(stage, "b", 2)
    with_nics(stage, 2, 1)
    assert life.evicted == []
    nics(stage, "c", 3)
    stage.run(5)
    assert life.evicted == ["c"]


def test_a_node_is_asked_for_though_no_other_drivers_devices_are_listed_yet(stage, life):
    cloud = StagedCloud(life, shape("t4x1"))
    stage.api.put("deviceclasses", NIC_CLASS)
    stage.lead()
    with_nics(stage, 1)
    stage.run(10)
    assert len(cloud.placeholders()) == 1


@pytest.mark.parametrize(
    ("node", "device", "victim"), [("", {}, "a"), ("b", {"allowMultipleAllocations": True}, "b")]
)
def test_devices_that_nodes_or_requests_share_are_not_counted(
    stage, life, full, node, device, victim
):
    stage.api.put("deviceclasses", NIC_CLASS)
    nics(stage, "c", 2)
    nics(stage, node, 1, **device)
    with_nics(stage, 1, 1)
    assert life.evicted == [victim]


@pytest.mark.parametrize(
    ("expression", "driver"),
    [
        ('device.driver == "dra.net"', "dra.net"),
        ("device.driver=='dra.net' &&\n device.attributes['dra.net'].rdma\n", "dra.net"),
        ("device.driver == 'dra.net' && false || true", None),
        ("device.driver == 'dra.net' && true ? false : true", None),
        ("device.driver != 'dra.net'", None),
    ],
)
def test_a_class_names_its_driver_only_if_it_could_select_no_other(expression, driver):
    assert DeviceClass.model_validate(make.device_class("c", expression)).only_driver == driver


@pytest.mark.parametrize("kind", ["plain", "critical", "daemon", "group's claim", "own claim"])
def test_a_pod_whose_room_could_not_be_taken_back_is_known_as_such(stage, kind):
    pod = make.pod("p", claims=["gpu"], schedulingGates=[GATE])
    if kind == "critical":
        pod["spec"]["priority"] = 2_000_000_000
    elif kind == "daemon":
        pod["metadata"]["ownerReferences"] = [make.owner() | {"kind": "DaemonSet"}]
    elif kind != "plain":
        pod["spec"]["schedulingGroup"] = {"podGroupName": "g"}
        entry = {"name": "gpu", "resourceClaimName": "gpu" if kind == "group's claim" else "other"}
        stage.add("podgroups", {"metadata": {"name": "g"}, "spec": {"resourceClaims": [entry]}})
    stage.claim("gpu")
    stage.add("pods", pod)
    stage.lead()
    assert asks(stage, "team/p").is_unevictable == (kind not in ("plain", "own claim"))
