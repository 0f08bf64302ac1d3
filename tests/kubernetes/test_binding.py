"""Pods that have their GPUs, and that a scheduler does not bind. Nodes have no kubelet."""

import json

import pytest

from gpu_core.api.grant import allocation_for
from gpu_core.k8s.objects import Claim
from gpu_sandbox.control_plane import launch_scheduler
from tests.controller.placement.world import World
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import allocated, bound, bound_pods
from tests.support.rest import ApiError

pytestmark = pytest.mark.each_release
QUICKLY = "controller.releaseAfterSeconds=2"


def released(api, name, reason):
    """Returns what `why` says, once the pod's GPU is free."""
    api.waiting(name, reason)
    eventually(lambda: not allocated(api))
    return " ".join(api.why(name)["details"])


def test_a_pod_that_no_scheduler_looks_at_keeps_no_gpu_until_one_does(api):
    add_node(api, "a", "t4:1")
    api.set_controller(QUICKLY)
    api.start("lost", schedulerName="hami-scheduler")
    assert "no scheduler has looked at it; its schedulerName is hami-scheduler" in released(
        api, "lost", "NoScheduler"
    )
    assert "hami-scheduler" in api.event("lost", "Released")

    api.set_controller()  # a new leader knows it too
    eventually(lambda: api.metric('gpu_dra_waiting_pods{reason="NoScheduler"}'))
    assert allocated(api) == []
    looked = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no"}
    body = {"status": {"conditions": [looked]}}
    api.call(
        "PATCH", api.path("pods", "lost/status"), body, "application/strategic-merge-patch+json"
    )
    eventually(lambda: allocated(api))
    eventually(lambda: api.why("lost")["details"] == ["hami-scheduler says: no"])


def test_an_unschedulable_pod_frees_its_gpu_for_another_and_is_tried_again(api):
    add_node(api, "a", "t4:1")
    api.set_controller(QUICKLY)
    api.start("stuck", volumes=[{"name": "d", "persistentVolumeClaim": {"claimName": "missing"}}])
    words = 'kube-scheduler says: 0/1 nodes are available: persistentvolumeclaim "missing"'
    eventually(lambda: words in api.event("stuck", "Released"))
    eventually(lambda: api.metric("gpu_dra_allocations_total") >= 2)
    api.start("other")
    bound(api, "other")
    api.set_controller()
    eventually(lambda: api.metric("gpu_dra_booked_ratio") == 1)


def deny_bindings(api, node):
    metadata = {"name": "no-bindings"}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/binding"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": f"object.target.name != '{node}'", "message": "not there"}],
    }
    binding = {"policyName": "no-bindings", "validationActions": ["Deny"]}
    api.add_for_test(
        *(
            {
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": kind,
                "metadata": metadata,
                "spec": spec,
            }
            for kind, spec in (
                ("ValidatingAdmissionPolicy", policy),
                ("ValidatingAdmissionPolicyBinding", binding),
            )
        )
    )
    api.create(make.pod("probe", schedulerName="nobody"))
    probe = {"metadata": {"name": "probe"}, "target": {"name": node}}

    def in_force():
        try:
            api.call("POST", api.path("pods", "probe/binding") + "?dryRun=All", probe)
        except ApiError as error:
            return "not there" in str(error)

    eventually(in_force)


@pytest.mark.slow
def test_a_pod_whose_binding_fails_frees_its_gpu_and_goes_to_another_node(api):
    add_node(api, "a", "t4:1")
    deny_bindings(api, "a")
    api.set_controller("controller.releaseAfterSeconds=4")
    api.start("refused")
    eventually(lambda: "not there" in released(api, "refused", "NotBound"), 120)
    add_node(api, "b", "a100-80gb:2")
    assert bound(api, "refused") == "b"


@pytest.mark.slow
def test_a_scheduler_that_dies_midway_leaves_no_gpu_booked(api):
    add_node(api, "a", "t4:1")
    api.set_controller("controller.releaseAfterSeconds=4")
    api.sandbox.stop("scheduler")
    try:
        api.create(make.claim("gpu", make.devices()))
        uid = api.create(make.pod("half", claims=["gpu"]))["metadata"]["uid"]
        eventually(lambda: allocated(api))
        consumer = {"resource": "pods", "name": "half", "uid": uid}
        api.patch("resourceclaims", "gpu/status", {"status": {"reservedFor": [consumer]}})
        api.patch("pods", "half/status", {"status": {"nominatedNodeName": "a"}})
        words = "a is nominated for it, and kube-scheduler has not bound it"
        assert words in released(api, "half", "NoScheduler")
    finally:
        api.sandbox.start("scheduler")
    assert bound(api, "half") == "a"


@pytest.mark.slow
def test_a_shared_claim_is_freed_when_all_its_pods_are_stuck_and_not_while_one_runs(api):
    add_node(api, "a", "t4:2")
    api.set_controller(QUICKLY)
    api.create(make.claim("gpu", make.devices()))
    api.create(*(make.pod(name, claims=["gpu"], schedulerName="nobody") for name in "ab"))
    released(api, "a", "NoScheduler")
    api.create(make.pod("runs", claims=["gpu"]))
    bound(api, "runs")
    before = allocated(api)
    api.create(make.pod("c", claims=["gpu"], schedulerName="nobody"))
    api.event("c", "Released")
    api.start("later")
    bound(api, "later")
    assert before[0] in allocated(api)


@pytest.mark.nightly
def test_pods_keep_their_gpus_while_a_slow_scheduler_works_through_those_ahead(api):
    add_node(api, "a", "a100-40gb:8")
    add_node(api, "b", "a100-40gb:8")
    api.set_controller("controller.releaseAfterSeconds=6")
    launch_scheduler(api.sandbox, requests_per_second=8)
    try:
        api.create(make.pod("once-it-has-started"))
        bound(api, "once-it-has-started")
        api.create(
            make.template("gpu", make.devices(make.mps(10))),
            make.deployment("burst", 80, templates=["gpu"]),
        )
        eventually(lambda: len(bound_pods(api)) == 1 + 80, 180)
    finally:
        launch_scheduler(api.sandbox)
    assert api.metric("gpu_dra_allocations_total") == 80


def stage_old_allocation(api, inventory):
    """Leaves the pod `stuck` on a claim that is allocated as the first release did it."""
    api.sandbox.stop("controller")
    claim = make.claim("old", make.devices())
    claim["metadata"]["finalizers"] = ["resource.kubernetes.io/delete-protection"]
    api.create(claim)
    allocation = allocation_for(Claim.model_validate(claim), World(inventory).ask(), "")
    del allocation["allocationTimestamp"]
    api.run(
        "kubectl",
        "--as=system:serviceaccount:gpu-dra-driver:gpu-dra-driver-controller",
        "--as-group=system:masters",
        *(
            "patch",
            "resourceclaim",
            "old",
            "-n",
            api.namespace,
            "--subresource=status",
            "--type=merge",
        ),
        f"--patch={json.dumps({'status': {'allocation': allocation}})}",
    )
    api.create(make.pod("stuck", claims=["old"]))
    eventually(
        lambda: "is invalid: status.allocation" in json.dumps(api.get("pods", "stuck")["status"])
    )
    api.sandbox.start("controller")


def test_an_allocation_that_the_scheduler_cannot_reserve_is_released_and_made_again(api):
    api.set_controller(QUICKLY)
    stage_old_allocation(api, add_node(api, "node-0", "t4:1"))
    bound(api, "stuck")
    assert allocated(api)[0]["allocationTimestamp"]
