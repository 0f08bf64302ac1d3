"""Gates, classes, bad parameters and translation, against a real API server and kube-scheduler."""

import json

import pytest

from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound, bound_pods, end
from tests.support.rest import ApiError

GATE = {"name": f"{make.GROUP}/allocation"}


def test_no_pod_stays_gated_by_mistake(api):
    add_node(api, "a")
    api.create(make.device_class("nic", "device.driver == 'nic.example.com'"))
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
    api.create(make.device_class("everything"))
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


def test_bad_parameters_are_refused_in_a_claim_with_no_requests_too(api):
    devices = {"config": make.devices({"sharing": {"strategy": "mps"}})["config"]}
    with pytest.raises(ApiError, match="did you mean MPS"):
        api.create(make.claim("empty", devices))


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
    api.create(make.quota({"requests.nvidia.com/gpu": "2"}))
    eventually(lambda: api.get("resourcequotas", "gpus")["status"].get("used"))
    api.create(make.pod("two", limits={"nvidia.com/gpu": 2}))
    bound(api, "two")
    assert api.warnings() == []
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
    api.patch(
        "namespaces", api.namespace, {"metadata": {"labels": {f"{make.GROUP}/translate": "true"}}}
    )
    assert "translation is on in its namespace" in api.why("plain")["details"][0]


def test_a_pod_that_the_webhook_missed_is_not_told_to_label_a_namespace_that_is_labelled(api):
    add_node(api, "a")
    api.translating()
    api.sandbox.stop("controller")
    api.create(make.pod("missed", limits={"nvidia.com/gpu": 1}))
    api.sandbox.start("controller")
    for told in (api.event("missed", "NotTranslated"), api.why("missed")["details"][0]):
        assert ("was not reached" in told, "kubectl label" in told) == (True, False)


def test_a_claim_for_vfio_is_refused_and_the_pod_of_a_stored_one_is_told(api):
    add_node(api, "a")
    devices = make.devices(device_class="vfio.gpu.nvidia.com")
    for kind in (make.claim, make.template):
        with pytest.raises(ApiError, match="request gpu: this driver has no VFIO"):
            api.create(kind("card", devices))
    api.create(make.pod("refused", claims=["gone"]))
    api.waiting("refused", "MissingClaim")
    told = api.attempt("kubectl", "gpu", "why", "-n", api.namespace, "refused").stdout
    assert "is waiting for a claim" in told
    assert "it may have been refused" in " ".join(told.split())
    api.sandbox.stop("controller")
    api.create(make.claim("card", devices), make.pod("vm", claims=["card"]))
    api.sandbox.start("controller")
    eventually(lambda: "has no VFIO" in api.why("vm")["details"][0])
    assert api.why("vm")["waitingCanHelp"] is False
