"""Other drivers' devices, against a real API server and kube-scheduler. Their slices are made up."""

import json
import time
from collections import Counter

import pytest

from tests.support import hardware, make, nics
from tests.support.cluster import Cluster, eventually
from tests.support.pods import allocated, bound, bound_pods, end
from tests.support.rest import ApiError

GANG_SIZE = f"{make.GROUP}/gang-size"


def config(text, **fields):
    return {"opaque": {"driver": nics.DRIVER, "parameters": {"note": text}}, **fields}


@pytest.fixture
def api(api):
    api.add_for_test(nics.CLASS | {"spec": nics.CLASS["spec"] | {"config": [config("class")]}})
    return api


def add_node(api, name, roots, gpus=2):
    """GPU n is under the root pci{n}."""
    cards = [hardware.gpu("t4", False, n, name, pcie_root=f"pci{n}") for n in range(gpus)]
    hardware.add_node(api, name, cards)
    if roots:
        publish(api, name, roots)


def publish(api, name, roots):
    api.create(nics.slice_of(name, [nics.device(f"nic-{n}", f"pci{n}") for n in roots]))


def job(name, templates, size=2):
    spec = make.pod(name, templates, restartPolicy="Never")["spec"]
    template = {"metadata": {"annotations": {GANG_SIZE: str(size)}}, "spec": spec}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {"parallelism": size, "completions": size, "template": template},
    }


def test_a_gang_with_nic_claims_starts_whole_and_fit_and_why_name_the_nic(api):
    add_node(api, "a", [0])
    add_node(api, "b", [])
    api.create(make.template("gpu", make.devices()), make.template("nic", nics.alone()))
    train = job("train", ["gpu", "nic"])
    fit = api.attempt("kubectl", "gpu", "fit", "-f-", "-n", api.namespace, stdin=json.dumps(train))
    assert "0 of 2" in fit.stdout
    assert "no device of DeviceClass nic for request nic" in " ".join(fit.stdout.split())
    api.create(train)
    name = eventually(lambda: api.list("pods"))[0]["metadata"]["name"]
    api.waiting(name, "TooLarge")
    assert "DeviceClass nic" in json.dumps(api.why(name))
    assert allocated(api) == []
    publish(api, "b", [0])
    eventually(lambda: sorted(pod["spec"]["nodeName"] for pod in bound_pods(api)) == ["a", "b"])


def test_one_claim_gets_a_gpu_and_a_nic_under_one_root_with_the_nics_config(api):
    add_node(api, "a", [1])
    devices = nics.with_gpu(make.mps(25, "1Gi"))
    devices["config"] += [config("claim", requests=["nic"]), config("not its", requests=["gpu"])]
    api.create(make.template("both", devices), make.pod("first", ["both"]))
    assert bound(api, "first") == "a"
    (allocation,) = allocated(api)
    assert [(r["request"], r["driver"]) for r in allocation["devices"]["results"]] == [
        ("gpu", make.DRIVER),
        ("nic", nics.DRIVER),
    ]
    grant, *theirs = allocation["devices"]["config"]
    assert grant["opaque"]["parameters"]["gpuUUID"] == api.inventory("a")["gpus"][1]["uuid"]
    assert theirs == [
        config("class", source="FromClass", requests=["nic"]),
        config("claim", source="FromClaim", requests=["nic"]),
    ]
    assert "first" in api.gpu("list")
    late = api.create(make.claim("late", nics.alone()))["metadata"]["name"]
    devices = {"results": allocation["devices"]["results"][1:]}
    with pytest.raises(ApiError, match=r"dra\.net/a/nic-1 has just been given to a claim"):
        api.patch(
            "resourceclaims",
            f"{late}/status",
            {"status": {"allocation": allocation | {"devices": devices}}},
        )
    api.create(make.pod("second", ["both"]))
    assert "too few free devices of DeviceClass nic" in api.waiting("second", "NodeResources")
    end(api, "first")
    assert bound(api, "second") == "a"


def test_what_only_kube_scheduler_could_allocate_is_refused_in_a_claim_with_a_gpu(api):
    ways = [make.exactly(name="gpu"), make.exactly("nic", name="nic")]
    with pytest.raises(ApiError, match="request any: firstAvailable cannot choose between a GPU"):
        api.create(make.template("t", {"requests": [{"name": "any", "firstAvailable": ways}]}))
    api.namespace = api.new_namespace({"resource.kubernetes.io/admin-access": "true"})
    with pytest.raises(ApiError, match=r"request nic: adminAccess is not .* a claim of its own"):
        api.create(make.claim("c", nics.with_gpu(adminAccess=True)))


def skip_the_gate(api, name):
    """As a pod does that asks by an extended resource, or comes while the webhook is down."""
    api.patch("pods", name, {"spec": {"schedulingGates": None}})


@pytest.mark.slow
@pytest.mark.each_release
@pytest.mark.parametrize("is_polite", [True, False])
def test_no_nic_is_in_two_claims_while_kube_scheduler_and_the_controller_race_for_them(
    api, is_polite
):
    add_node(api, "a", range(4), gpus=4)
    api.create(make.template("both", nics.with_gpu()), make.template("nic", nics.alone()))
    winners, doubles = Counter(), set()
    logged = len(api.log("controller"))

    def is_full():
        # One list is of one moment, so a device that is in it twice was booked twice.
        given = Counter(nic for claim in api.list("resourceclaims") for nic in nics.results(claim))
        doubles.update(nic for nic, count in given.items() if count > 1)
        return len(bound_pods(api)) == len(given) == 4

    for turn in range(12):
        # One at a time: before 1.34.4, kube-scheduler can give two of its own the same device.
        waiting = (p["metadata"]["name"] for p in api.list("pods") if "nodeName" not in p["spec"])
        kinds = ["both"] * (2 if turn else 5)
        kinds.insert(turn % 3, "both" if any(n.startswith("nic") for n in waiting) else "nic")
        for number, kind in enumerate(kinds):
            api.create(make.pod(f"{kind}-{turn}-{number}", [kind]))
            if kind == "nic" and not is_polite:
                skip_the_gate(api, f"{kind}-{turn}-{number}")
            time.sleep(0.05 * turn)
        eventually(is_full)
        names = [pod["metadata"]["name"] for pod in bound_pods(api)]
        winners.update(name.partition("-")[0] for name in names)
        end(api, *names[:3])
    assert doubles == set()
    assert "in two claims" not in api.log("controller")[logged:]
    assert set(winners) == {"both", "nic"}


@pytest.mark.slow
@pytest.mark.each_release
def test_a_nic_that_kube_scheduler_keeps_in_memory_while_it_waits_for_a_volume_is_left_to_it(api):
    add_node(api, "a", [0, 1])
    storage = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "slow"},
    }
    api.add_for_test(
        storage | {"provisioner": "example.com/none", "volumeBindingMode": "WaitForFirstConsumer"}
    )
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": "slow"}
    asked = size | {"resources": {"requests": {"storage": "1Gi"}}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}}
    volume_claim = api.create(head | {"spec": asked})
    mounted = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    api.create(make.claim("nic", nics.alone()), make.pod("plain", claims=["nic"], volumes=mounted))
    eventually(lambda: "selected-node" in json.dumps(api.get("persistentvolumeclaims", "data")))
    api.create(make.claim("both", nics.with_gpu()), make.pod("both", claims=["both"]))

    def given(claim):
        return nics.results(api.get("resourceclaims", claim))

    # Later releases write the claim while they wait, and then there is nothing to guess.
    eventually(lambda: given("nic") or "DeviceContested" in api.events("both"))
    if given("nic"):
        assert (bound(api, "both"), given("both")) == ("a", ["a/nic-1"])
    else:
        assert "keeps devices on a" in api.events("both")["DeviceContested"]
        assert allocated(api) == []
    owner = {key: volume_claim["metadata"][key] for key in ("namespace", "name", "uid")}
    offered = size | {
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/none"},
        "claimRef": owner,
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "v"}}
    api.create(volume | {"spec": offered})
    assert bound(api, "plain") == "a"
    assert given("nic") == ["a/nic-0"]


@pytest.mark.slow
def test_when_kube_scheduler_allocates_it_serves_a_share_and_a_nic_in_one_claim(tmp_path):
    options = {"gpus": "t4:4", "stand_in": True, "settings": ["allocator=scheduler"]}
    with Cluster.up(tmp_path, **options) as cluster, cluster.test():
        cluster.patch(
            "nodes", "node-1", {"metadata": {"labels": {f"{make.GROUP}/strategy": "MPS"}}}
        )
        check_the_container_gets_the_gpu_beside_the_nic(cluster)


@pytest.mark.slow
def test_the_plugin_prepares_its_part_of_a_claim_with_a_nic(tmp_path):
    with Cluster.up(tmp_path, gpus="t4:4", stand_in=True) as cluster, cluster.test():
        check_the_container_gets_the_gpu_beside_the_nic(cluster)


def check_the_container_gets_the_gpu_beside_the_nic(cluster):
    gpus = eventually(lambda: cluster.inventory().get("gpus"))
    cluster.add_for_test(
        nics.CLASS, nics.slice_of("node-1", [nics.device("nic", gpus[3]["pcieRoot"])])
    )
    cluster.create(
        make.template("both", nics.with_gpu(make.mps(25, "1Gi"))), make.pod("p", ["both"])
    )
    variables, _ = cluster.seen_by("p")
    assert variables["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "25"
    (claim,) = cluster.list("resourceclaims")
    assert nics.results(claim) == ["node-1/nic"]
    beside = [f"node-1/{gpu['name']}" for gpu in gpus if gpu["pcieRoot"] == gpus[3]["pcieRoot"]]
    assert len(beside) == 2
    assert nics.results(claim, make.DRIVER)[0] in beside
    assert f"{cluster.namespace}/p" in cluster.gpu("list")
