"""The controller picks at once the node that kube-scheduler will accept. Nodes have no kubelet."""

import functools

import pytest

from tests.support import make, release
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node
from tests.support.pods import bound

pytestmark = [pytest.mark.each_release, pytest.mark.slow]
BY_CLASS = "deviceclass.resource.kubernetes.io/"


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    gates = ["TaintTolerationComparisonOperators=true"] if release.minor() >= 35 else []
    folder = tmp_path_factory.mktemp("filters")
    with Cluster.up(folder, nodes=0, stand_in=True, gates=gates) as cluster:
        yield cluster


def held_back(api, name, reason):
    """Returns the controller's message. The pod must never have reached kube-scheduler."""
    message = api.waiting(name, reason)
    assert "schedulingGates" in api.get("pods", name)["spec"]
    return message


def report_cpu(api, name, cpu, conditions=()):
    held = {"allocatedResources": {"cpu": cpu}, "resources": {"requests": {"cpu": cpu}}}
    container = {
        "name": "main",
        "image": "busybox",
        "imageID": "",
        "ready": True,
        "restartCount": 0,
    }
    status = {"containerStatuses": [container | held], "conditions": list(conditions)}
    api.patch("pods", f"{name}/status", {"status": status})


def test_room_follows_a_resize(api):
    add_node(api, "a", "t4:2", cpu="8")
    api.create(make.pod("shrinking", cpu="1", nodeName="a"))
    report_cpu(api, "shrinking", "7")
    api.start("first", cpu="4")
    assert "needs 4000m; 1000m is free" in held_back(api, "first", "NodeResources")
    report_cpu(api, "shrinking", "1")
    bound(api, "first")

    api.create(make.pod("growing", cpu="100", nodeName="a"))
    api.start("second", cpu="1")
    held_back(api, "second", "NodeResources")
    report_cpu(
        api,
        "growing",
        "1",
        [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}],
    )
    bound(api, "second")


def test_a_sidecars_host_port_counts_and_an_init_containers_does_not(api):
    add_node(api, "a", "t4:2")
    ports = [{"containerPort": 80, "hostPort": 80}]
    sidecar = make.container("proxy", ports=ports, restartPolicy="Always")
    api.create(make.pod("holder", nodeName="a", initContainers=[sidecar]))
    api.start("clashing", initContainers=[sidecar])
    assert "host port" in held_back(api, "clashing", "NodeResources")
    api.start("brief", initContainers=[make.container("setup", ports=ports)])
    bound(api, "brief")


def test_gpus_are_taken_where_a_scheduler_has_begun_to_put_the_pod(api):
    for name in "abc":
        add_node(api, name)
    metadata = {"name": "data", "annotations": {"volume.kubernetes.io/selected-node": "b"}}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    api.create(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}
    )
    volumes = [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]
    api.create(
        make.pod("provisioning", claims=["one"], volumes=volumes, schedulerName="nobody"),
        make.pod("nominated", claims=["two"], schedulerName="nobody"),
    )
    api.patch("pods", "nominated/status", {"status": {"nominatedNodeName": "c"}})
    for name, claim, node in (("provisioning", "one", "b"), ("nominated", "two", "c")):
        api.waiting(name, "MissingClaim")
        api.create(make.claim(claim, make.devices()))
        assert eventually(functools.partial(api.grants, name))[0]["node"] == node


@pytest.mark.upstream
def test_a_toleration_that_compares_numbers(api):
    release.need(35)
    add_node(api, "a", "t4:2")
    api.patch(
        "nodes", "a", {"spec": {"taints": [{"key": "sla", "value": "950", "effect": "NoSchedule"}]}}
    )
    for operator in ("Gt", "Lt"):
        api.start(
            operator.lower(), tolerations=[{"key": "sla", "operator": operator, "value": "900"}]
        )
    bound(api, "gt")
    held_back(api, "lt", "Taint")


@pytest.mark.upstream
def test_a_pod_waits_for_a_node_that_declares_the_feature_that_it_needs(api):
    release.need(36)
    add_node(api, "a")
    rule = {"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [42]}}
    container = make.container(claims=["it"], restartPolicy="Never", restartPolicyRules=[rule])
    api.start("it", containers=[container])
    feature = "RestartAllContainersOnContainerExits"
    assert feature in held_back(api, "it", "NodeAffinity")
    api.patch("nodes", "a/status", {"status": {"declaredFeatures": [feature]}})
    bound(api, "it")


@pytest.mark.upstream
@pytest.mark.parametrize("resource", ["example.com/nic", f"{BY_CLASS}nic"])
def test_a_gpu_pod_that_also_asks_for_another_drivers_extended_resource_is_bound(api, resource):
    release.need(35)
    add_node(api, "a")
    add_node(api, "b")
    api.patch("nodes", "b/status", {"status": {"allocatable": {"example.com/nic": "0"}}})
    pool = {"name": "nics", "generation": 1, "resourceSliceCount": 1}
    nics = {
        "driver": "nic.example.com",
        "nodeName": "b",
        "pool": pool,
        "devices": [{"name": "nic-0"}],
    }
    api.add_for_test(
        make.device_class(
            "nic", "device.driver == 'nic.example.com'", extendedResourceName="example.com/nic"
        ),
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": "nics"},
            "spec": nics,
        },
    )
    api.start("trainer", limits={resource: 1})
    assert bound(api, "trainer") == api.grants("trainer")[0]["node"] == "b"


def test_an_extended_resource_that_nothing_offers_or_has_enough_of_holds_the_pod_back(api):
    add_node(api, "a")
    api.start("unknown", limits={"example.com/fpga": 1})
    held_back(api, "unknown", "TooLarge")
    api.patch("nodes", "a/status", {"status": {"allocatable": {"example.com/nic": "1"}}})
    api.add_for_test(make.device_class("nic", "false", extendedResourceName="example.com/nic"))
    api.start("two", limits={"example.com/nic": 2})
    assert "needs 2; at most 1 on one node" in held_back(api, "two", "TooLarge")


def test_our_classes_own_resource_names_are_translated_and_kept_to_a_quota(api):
    add_node(api, "a", "h100:4")
    gpu, mig = f"{BY_CLASS}gpu.nvidia.com", f"{BY_CLASS}mig.nvidia.com"
    api.translating()
    api.create(make.quota({f"requests.{gpu}": "2"}))
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("hard"))
    api.create(make.pod("two", limits={gpu: 2}))
    api.create(make.pod("instance", containers=[make.container(resources={"requests": {mig: 1}})]))
    bound(api, "two")
    bound(api, "instance")
    assert [(g["share"]["whole"], "mig" in g["share"]) for g in api.grants("two")] == [
        (True, False)
    ] * 2
    assert ["mig" in grant["share"] for grant in api.grants("instance")] == [True]

    api.create(make.pod("third", limits={gpu: 1}))

    def held_by_the_quota():
        # Where Kubernetes counts claims under this name, it refuses the claim before we see it.
        # It gives the same reason while a translated pod's template is still being made.
        events = api.events("third")
        return "QuotaExceeded" in events or "exceeded quota" in events.get(
            "FailedResourceClaimCreation", ""
        )

    eventually(held_by_the_quota)
    assert "nodeName" not in api.get("pods", "third")["spec"]


@pytest.mark.upstream
def test_an_untranslated_pod_that_asks_by_our_classes_name_gets_the_hint(api):
    release.need(35)
    add_node(api, "a")
    api.create(make.pod("plain", limits={f"{BY_CLASS}gpu.nvidia.com": 1}))
    assert "translate=true" in api.event("plain", "NotTranslated")
    assert api.why("plain")["reason"] == "NotTranslated"
