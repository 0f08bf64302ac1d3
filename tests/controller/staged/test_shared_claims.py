"""Pods that come to a claim which is allocated already, or that share one which is not."""

import pytest

from tests.support import make


@pytest.fixture
def shared(stage):
    """The claim `first` is in use on node a, whose other GPU is idle."""
    stage.found = stage.node("a", "t4:2", cpu="8")
    stage.lead()
    stage.running("first", make.mps(10), request={"cel": f"{GPU}.index == 0"})
    return stage


GPU = "device.attributes['gpu.nvidia.com']"


@pytest.mark.parametrize("gated", [True, False])
def test_a_joiner_that_the_node_cannot_hold_takes_nothing_from_it(shared, gated):
    shared.pod("huge", ["first"], cpu="500", gated=gated)
    shared.run()
    shared.start("small", namespace="other", cpu="1")
    shared.run()
    assert (shared.node_of("small", "other"), shared.is_gated("huge")) == ("a", gated)


def test_replicas_that_overflow_the_node_stay_gated_until_there_is_room(shared):
    for name in "xyz":
        shared.pod(name, ["first"], cpu="3")
    shared.run()
    assert [shared.is_gated(name) for name in "xyz"] == [False, False, True]
    assert shared.reason("z") == "NodeResources"
    shared.end("x")
    shared.run()
    assert not shared.is_gated("z")


def test_a_joiner_that_is_never_bound_gives_its_cpu_back(shared):
    shared.pod("lost", ["first"], cpu="8", schedulerName="nobody")
    shared.run()
    shared.start("small", cpu="1")
    shared.run()
    assert shared.reason("small") == "NodeResources"
    shared.run(35)
    assert shared.node_of("small") == "a"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"nodeSelector": {"zone": "far"}}, "NodeAffinity"),
        ({"affinity": make.apart("web")}, "PodAffinity"),
    ],
)
def test_a_joiner_is_held_to_the_same_filters_as_any_pod(shared, fields, reason):
    shared.pod("web", nodeName="a", labels={"app": "web"})
    shared.pod("joiner", ["first"], **fields)
    shared.run()
    assert (shared.is_gated("joiner"), shared.reason("joiner")) == (True, reason)


@pytest.mark.parametrize("reason", ["Cordoned", "Unhealthy"])
def test_no_pod_joins_a_claim_on_a_gpu_that_is_out_of_use(shared, reason):
    gpus = [gpu.to_json() for gpu in shared.found.gpus]
    changes = {
        "Cordoned": {"spec": {"cordonedGpus": [gpus[0]["uuid"]]}},
        "Unhealthy": {"status": {"gpus": [gpus[0] | {"problem": "Xid 79"}, gpus[1]]}},
    }
    shared.api.patch("gpunodes", "a", changes[reason])
    shared.pod("joiner", ["first"])
    shared.run()
    assert (shared.is_gated("joiner"), shared.reason("joiner")) == (True, reason)
    shared.api.patch("gpunodes", "a", {"spec": None, "status": {"gpus": gpus}})
    shared.run()
    assert not shared.is_gated("joiner")


def test_a_pod_does_not_free_the_claim_that_another_pod_has_just_been_given(stage):
    stage.node("a")
    for name in ("shared", "second"):
        stage.claim(name)
    stage.lead()
    stage.pod("fits", ["shared"])
    stage.pod("does-not", ["shared", "second"])
    stage.run(10)
    assert (stage.node_of("shared"), stage.is_gated("fits")) == ("a", False)
    assert not [write for write in stage.api.writes if write.has('"allocation": null')]


def test_a_pod_that_joins_one_claim_and_brings_another_needs_room_for_both(stage):
    stage.node("a")
    stage.lead()
    stage.running("first", make.mps(40))
    stage.claim("own", make.devices(make.mps(40)))
    containers = [make.container(name, [name]) for name in ("first", "own")]
    stage.pod("both", ["first", "own"], containers=containers)
    stage.run()
    assert (stage.node_of("own"), stage.reason("both")) == (None, "NoRoom")


def test_a_joiner_gets_the_toleration_for_a_type_that_the_class_gives(stage):
    stage.node("a")
    config = [make.config({"gpuType": "nvidia-tesla-t4"})]
    stage.api.put("deviceclasses", make.device_class("t4", f"{GPU}.type == 'gpu'", config=config))
    stage.lead()
    stage.running("first", request={"device_class": "t4"})
    stage.pod("joiner", ["first"])
    stage.run()
    first, joiner = (stage.get("pods", name)["spec"]["tolerations"] for name in ("first", "joiner"))
    assert "nvidia-tesla-t4" in {toleration["value"] for toleration in first}
    assert joiner == first


def test_an_ungated_joiner_that_asks_for_what_the_node_lacks_takes_nothing_from_it(shared):
    requests = {"cpu": "8", "example.com/fpga": "1"}
    container = make.container("main", ["first"])
    container["resources"]["requests"] = requests
    shared.pod("odd", ["first"], gated=False, containers=[container])
    shared.run()
    shared.start("small", namespace="other", cpu="1")
    shared.run()
    assert shared.node_of("small", "other") == "a"


@pytest.mark.parametrize("gated", [True, False])
def test_a_joiner_is_held_to_the_limits_on_one_pod(shared, gated):
    containers = [make.container(f"c{number}", ["first"]) for number in range(129)]
    shared.pod("wide", ["first"], gated=gated, containers=containers)
    shared.run()
    assert shared.reason("wide") == "TooCostly"
    assert "129 containers with claims" in shared.condition("wide")["message"]
