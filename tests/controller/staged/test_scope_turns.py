"""With kube-scheduler allocating, namespaces take turns to start shares that are closed to others."""

import pytest

from gpu_core.api.policy import Policy
from gpu_core.scheduler_mode import scopes
from tests.support import make
from tests.support.stage import GATE


def start(stage, name, namespace, scope="Namespace"):
    stage.start(name, None, namespace, {"cel": scopes.selector(namespace, scope)})
    stage.run(0.5)


@pytest.fixture
def turns(stage):
    """A pod of the first namespace is through, and one of the second waits."""
    stage.policy = Policy(allocator="scheduler")
    stage.node("n")
    stage.lead()
    start(stage, "first", "a")
    start(stage, "second", "b")
    assert (stage.is_gated("first", "a"), stage.is_gated("second", "b")) == (False, True)
    return stage


def test_the_next_namespace_goes_once_the_node_has_published_the_share(turns):
    result = {"request": "gpu", "driver": make.DRIVER, "pool": "n", "device": "d", "shareID": "1"}
    allocation = {"devices": {"results": [result]}}
    turns.api.patch("resourceclaims", "a/first", {"status": {"allocation": allocation}})
    turns.run()
    assert turns.is_gated("second", "b")
    devices = [{"name": "d", "attributes": {scopes.HOLDER: {"string": "a"}}}]
    turns.api.patch("resourceslices", "n", {"spec": {"devices": devices}})
    turns.run()
    assert not turns.is_gated("second", "b")


def test_a_pod_that_is_never_scheduled_delays_the_others_only_so_long(turns):
    start(turns, "open", "c", scope="Cluster")
    start(turns, "more", "a")
    assert (turns.is_gated("open", "c"), turns.is_gated("more", "a")) == (False, True)
    turns.run(9)
    assert (turns.is_gated("second", "b"), turns.is_gated("more", "a")) == (False, True)
    turns.end("second", "b")
    turns.run()
    assert not turns.is_gated("more", "a")


def test_a_pod_behind_another_gate_takes_its_turn_after_that(turns):
    gates = [GATE, {"name": "example.com/queue"}]
    turns.claim("queued", make.devices(cel=scopes.selector("c", "Namespace")), "c")
    turns.pod("queued", ["queued"], "c", gated=False, schedulingGates=gates)
    turns.run(30)
    assert turns.is_gated("queued", "c")
    turns.api.patch("pods", "c/queued", {"spec": {"schedulingGates": [GATE]}})
    turns.run()
    assert not turns.is_gated("queued", "c")
