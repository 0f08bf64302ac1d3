"""tests/kubernetes/test_filters.py holds the same rules to the real kube-scheduler."""

import pytest

from controller.scheduler.placement import node_filters
from gpu_core.k8s import pod_resources
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Taint, Toleration
from gpu_core.k8s.pod import Pod
from tests.controller.placement.world import World
from tests.support import make


@pytest.mark.parametrize("level", ["container", "pod"])
@pytest.mark.parametrize(
    ("asked", "allocated", "in_force", "pending", "counted"),
    [
        ("1", "1", "4", None, 4000),
        ("1", "3", "2", None, 3000),
        ("8", "2", "2", "Deferred", 8000),
        ("8", "2", "2", "Infeasible", 2000),
    ],
)
def test_a_pod_in_a_resize_counts_for_the_most_that_it_may_hold(
    level, asked, allocated, in_force, pending, counted
):
    held = {"allocatedResources": {"cpu": allocated}, "resources": {"requests": {"cpu": in_force}}}
    if level == "pod":
        pod, status = make.pod("p", resources={"requests": {"cpu": asked}}), held
    else:
        pod, status = make.pod("p", cpu=asked), {"containerStatuses": [{"name": "main", **held}]}
    if pending:
        status["conditions"] = [{"type": "PodResizePending", "status": "True", "reason": pending}]
    assert (
        dict(pod_resources.requests_of(Pod.model_validate(pod | {"status": status})))["cpu"]
        == counted
    )


@pytest.mark.parametrize(
    ("operator", "tolerated"), [("Gt", ["1000"]), ("Lt", ["-5", "90"]), ("Equal", ["900"])]
)
def test_a_toleration_compares_whole_numbers(operator, tolerated):
    toleration = Toleration(key="sla", operator=operator, value="900")
    values = ["-5", "90", "900", "1000", "0950", "1_000", "high", ""]
    assert [
        v for v in values if toleration.tolerates(Taint(key="sla", value=v, effect="NoSchedule"))
    ] == tolerated


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({"hostNetwork": True}, set()),
        ({"hostUsers": False}, set()),
        ({"hostNetwork": True, "hostUsers": False}, {"UserNamespacesHostNetworkSupport"}),
        ({"initContainers": [make.container(restartPolicyRules=[{"action": "Restart"}])]}, set()),
        (
            {
                "initContainers": [
                    make.container(restartPolicyRules=[{"action": "RestartAllContainers"}])
                ]
            },
            {"RestartAllContainersOnContainerExits"},
        ),
    ],
)
def test_the_features_that_a_pod_needs_of_its_node(fields, needed):
    assert node_filters.features_of(Pod.model_validate(make.pod("p", **fields))) == needed


def test_derived_attributes_are_refused_by_name():
    derived = [{"name": "example.com/numa", "expression": "1"}]
    with pytest.raises(
        InputError, match="request gpu: derivedAttributes is not supported; remove it"
    ):
        World("t4").ask(None, {"derivedAttributes": derived})
