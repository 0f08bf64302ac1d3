"""The controller against a real API server and kube-scheduler. Nodes have no kubelet."""

import json
import signal
import time

import pytest

from gpu_sandbox import driver
from tests.support import checker, make
from tests.support.cluster import ApiError, eventually
from tests.support.hardware import add_node

GATE = {"name": f"{make.GROUP}/allocation"}
FINALIZER = "resource.kubernetes.io/delete-protection"


def bound(api, name, namespace=None):
    return eventually(lambda: api.get("pods", name, namespace)["spec"].get("nodeName"))


def bound_pods(api):
    return [pod for pod in api.list("pods") if pod["spec"].get("nodeName")]


def end(api, *names):
    for name in names:
        api.delete("pods", name, grace=0)


def device_class(name, *expressions):
    selectors = [{"cel": {"expression": expression}} for expression in expressions]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": {"selectors": selectors},
    }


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
        assert api.waiting(name, "StrategyConflict") == "1 GPU: in use with MPS"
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
    """Unbound volumes are kube-scheduler's to judge, so the controller's first choice is wrong."""
    for name in "abc":
        add_node(api, name, "t4:2" if name != "c" else "a100-80gb:2")
    term = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["c"]}]
    }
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
    volume = storage | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    api.create(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "on-c"},
            "spec": volume,
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data"},
            "spec": storage | {"resources": {"requests": {"storage": "1Gi"}}},
        },
        make.template("one", make.devices()),
        make.template("two", make.devices()),
    )
    refusals, volumes = (
        api.metric("gpu_dra_scheduler_refusals_total"),
        [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}],
    )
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


def test_an_allocation_is_released_when_the_pod_can_be_bound_nowhere(api):
    add_node(api, "a")
    driver.launch_controller(
        api.sandbox, driver.render(api.sandbox, ["controller.releaseAfterSeconds=1"])
    )
    api.start("stuck", volumes=[{"name": "d", "persistentVolumeClaim": {"claimName": "missing"}}])
    api.event("stuck", "Released")
    api.start("other")
    bound(api, "other")
    driver.launch_controller(api.sandbox, driver.render(api.sandbox, []))
    eventually(lambda: api.metric("gpu_dra_booked_ratio") == 1)


def test_no_pod_stays_gated_by_mistake(api):
    add_node(api, "a")
    api.create(device_class("nic", "device.driver == 'nic.example.com'"))
    api.start("foreign", request={"device_class": "nic"})
    eventually(lambda: "schedulingGates" not in api.get("pods", "foreign")["spec"])
    assert "nvidia.com/gpu" not in json.dumps(api.get("pods", "foreign")["spec"]["tolerations"])

    api.create(make.pod("early", claims=["later"]))
    api.waiting("early", "MissingClaim")
    api.create(make.claim("later", make.devices()))
    bound(api, "early")
    api.create(make.pod("joiner", claims=["later"]))
    bound(api, "joiner")


def test_a_pod_behind_another_gate_takes_no_gpu_until_that_is_lifted(api):
    add_node(api, "a", "t4:1")
    api.start("queued", schedulingGates=[{"name": "example.com/queue"}])
    api.start("free")
    bound(api, "free")
    end(api, "free")
    api.patch("pods", "queued", {"spec": {"schedulingGates": [GATE]}})
    bound(api, "queued")


def test_a_class_that_selects_everything_is_served_and_causes_no_double_allocation(api):
    add_node(api, "a", "h100:1")  # to kube-scheduler its MIG devices look free
    api.create(device_class("everything"))
    api.start("holder", make.mps(10))
    bound(api, "holder")
    api.sandbox.stop("controller")
    api.start("broad", request={"device_class": "everything"})
    eventually(
        lambda: (
            "only the GPU controller allocates" in json.dumps(api.get("pods", "broad")["status"])
        )
    )
    api.sandbox.start("controller")
    api.waiting("broad", "StrategyConflict")
    end(api, "holder")
    bound(api, "broad")
    assert api.grants("broad")[0]["kind"] == "GpuGrant"


def test_a_claim_that_mixes_drivers_is_refused_by_name(api):
    api.create(device_class("fpga", "device.driver == 'fpga.example.com'"))
    requests = [
        {"name": "gpu", "exactly": make.exactly()},
        {"name": "fpga", "exactly": make.exactly("fpga")},
    ]
    api.create(make.claim("mixed", {"requests": requests}), make.pod("mixed", claims=["mixed"]))
    assert "request fpga is not for gpu.nvidia.com" in api.waiting("mixed", "InvalidParameters")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            make.mps(defaultActiveThreadPercent=5),
            "spec.sharing.mpsConfig.defaultActiveThreadPercent: unknown field",
        ),
        ({"sharing": {"strategy": "mps"}}, "did you mean MPS"),
        (
            {"sharing": {"strategy": "TimeSlicing", "mpsConfig": {}}},
            "mpsConfig: is set, but the strategy is TimeSlicing",
        ),
        (make.mps(defaultPerDevicePinnedMemoryLimit=[]), "must be a map"),
    ],
)
def test_bad_parameters_that_got_past_the_webhook_are_reported_on_the_pod(api, spec, message):
    add_node(api, "a")
    with pytest.raises(ApiError, match=message):
        api.create(make.claim("bad", make.devices(spec)))
    unchecked = make.claim("bad", make.devices(spec))
    unchecked["metadata"]["annotations"] = {"resource.kubernetes.io/pod-claim-name": "x"}
    api.create(unchecked, make.pod("bad", claims=["bad"]))
    api.start("good")
    assert message in api.event("bad", "InvalidParameters")
    bound(api, "good")


def test_a_misspelt_limit_in_a_parameters_object_is_not_pruned_into_no_limit(api):
    add_node(api, "a")
    api.sandbox.stop("controller")
    api.create(make.parameters("typo", make.mps(defaultPinnedMemoryLimit="1Gi")))
    api.create(
        make.template("typo", make.devices() | {"config": [make.config(name="typo")]}),
        make.pod("typo", ["typo"]),
    )
    api.sandbox.start("controller")
    assert "defaultPinnedMemoryLimit: unknown field" in api.waiting("typo", "InvalidParameters")


def test_a_typed_pod_gets_the_tolerations_that_it_needs(api):
    add_node(api, "a", "t4:1", labels={"cloud.google.com/gke-accelerator": "Tesla-T4"})
    taints = [
        {"key": key, "value": value, "effect": "NoSchedule"}
        for key, value in {"accelerator": "Tesla-T4", "nvidia.com/gpu": "present"}.items()
    ]
    api.patch("nodes", "a", {"spec": {"taints": taints}})
    api.start("untyped")
    assert "accelerator=Tesla-T4" in api.waiting("untyped", "Taint")
    api.start("typed", {"gpuType": "Tesla-T4"})
    bound(api, "typed")
    assert taints[0] | {"operator": "Equal"} in api.get("pods", "typed")["spec"]["tolerations"]


def test_translation_does_not_bypass_a_quota_on_the_original_resource(api):
    add_node(api, "a", "t4:4")
    api.patch(
        "namespaces", api.namespace, {"metadata": {"labels": {f"{make.GROUP}/translate": "true"}}}
    )
    api.create(
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "gpus"},
            "spec": {"hard": {"requests.nvidia.com/gpu": "2"}},
        }
    )
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("used"))
    api.create(make.pod("two", limits={"nvidia.com/gpu": 2}))
    bound(api, "two")
    assert f"{make.GROUP}/templates-ready" in api.get("pods", "two")["metadata"]["annotations"]
    api.create(make.pod("one", limits={"nvidia.com/gpu": 1}))
    assert "needs 1; 2 of 2 is used" in api.waiting("one", "QuotaExceeded")
    end(api, "two")
    bound(api, "one")
    with pytest.raises(ApiError, match="exactly one system"):
        api.create(make.pod("both", limits={"nvidia.com/gpu": 1, "aliyun.com/gpu-mem": 1}))


@pytest.mark.slow
def test_unused_templates_of_translated_pods_are_removed(api):
    add_node(api, "a", "t4:4")
    api.patch(
        "namespaces", api.namespace, {"metadata": {"labels": {f"{make.GROUP}/translate": "true"}}}
    )
    eventually(
        lambda: api.call(
            "POST", api.path("pods") + "?dryRun=All", make.pod("p", limits={"nvidia.com/gpu": 1})
        )["spec"].get("resourceClaims")
    )
    assert api.list("resourceclaimtemplates") == []
    api.create(*(make.pod(f"p{count}", limits={"nvidia.com/gpu": count}) for count in (1, 2)))
    eventually(lambda: len(bound_pods(api)) == 2)
    end(api, "p2")
    eventually(lambda: len(api.list("resourceclaimtemplates")) == 1)


def test_an_untranslated_pod_is_told_how_to_turn_translation_on(api):
    add_node(api, "a")
    assert (
        "schedulingGates" not in api.create(make.pod("plain", limits={"nvidia.com/gpu": 1}))["spec"]
    )
    assert f"kubectl label namespace {api.namespace} {make.GROUP}/translate=true" in api.event(
        "plain", "NotTranslated"
    )


@pytest.mark.slow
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
