"""When the taint of `scheduling.keepCpuForGpus` comes and goes."""

import pytest

from controller.scheduler.state import Tuning
from tests.support import make


@pytest.fixture
def stage(stage):
    stage.tuning = Tuning(keeps_cpu_for_gpus=True)
    return stage


def node(stage, name, gpus):
    stage.node(name, gpus)
    stage.api.patch("nodes", name, {"spec": {}})


def is_tainted(stage, name):
    return bool(stage.api.objects["nodes"][name]["spec"].get("taints"))


def test_a_node_has_it_while_half_a_gpu_is_free_and_usable(stage):
    node(stage, "a", "t4:1")
    stage.lead(15)
    stage.running("first", make.mps(40))
    assert is_tainted(stage, "a")
    stage.running("second", make.mps(20))
    assert not is_tainted(stage, "a")
    stage.end("second")
    stage.run(11)
    assert is_tainted(stage, "a")
    stage.api.delete("resourceslices", "a")
    stage.run(11)
    assert not is_tainted(stage, "a")


def test_gpu_pods_pay_it_no_heed_and_it_makes_none_be_tried_again(stage):
    node(stage, "a", "t4:1")
    node(stage, "b", "t4:1")
    stage.lead(15)
    stage.running("most", make.mps(70))
    stage.running("rest", make.mps(30))
    stage.start("huge", request={"count": 8})
    stage.run(15)
    other = {"a": "b", "b": "a"}[stage.node_of("rest")]
    decisions = stage.decisions()
    stage.api.patch("nodes", other, {"spec": {"taints": None}})
    stage.run(15)
    assert (is_tainted(stage, other), stage.decisions()) == (True, decisions)
    assert stage.leader.cache.state.snapshot.node(other).taints == ()


def test_a_busy_node_is_written_to_at_most_every_ten_seconds(stage):
    node(stage, "a", "t4:1")
    stage.lead()
    for number in range(20):
        stage.running(f"p{number}")
        stage.end(f"p{number}")
        stage.run()
    assert 2 <= sum(write.plural == "nodes" for write in stage.api.writes) <= 7
