"""ResourceQuotas on GPU memory and threads count what translated pods are granted."""

import pytest

from gpu_core.api.policy import Policy
from gpu_core.api.reasons import BEYOND_QUOTA
from tests.support import make
from tests.support.translating import claims_of

GPU, MEM = "nvidia.com/gpu", "nvidia.com/gpumem"
PERCENT = "nvidia.com/gpumem-percentage"


def devices(limits=None, notes=None):
    (found,) = claims_of(make.noted(make.pod("p", limits=limits), notes or {})).values()
    return found


@pytest.mark.parametrize(
    ("key", "asked", "needs"),
    [
        (f"limits.{MEM}", devices({GPU: 2, MEM: 4000}), "8000"),
        (f"limits.{MEM}", devices({PERCENT: 90}), "72971"),
        (f"requests.{MEM}", devices({GPU: 1}), "81079"),
        (f"limits.{MEM}", devices({"nvidia.com/gpucores": 10}), "81079"),
        (f"limits.{MEM}", devices({MEM: 5000}, {"nvidia.com/vgpu-mode": "mig"}), "9984"),
        (f"limits.{MEM}", devices(notes={"gpu-fraction": "0.5"}), "40539"),
        ("limits.nvidia.com/gpucores", devices({GPU: 2, MEM: 1, "nvidia.com/gpucores": 30}), "60"),
        ("limits.nvidia.com/gpucores", devices({GPU: 1}), "100"),
        ("requests.volcano.sh/vgpu-memory", devices({"volcano.sh/vgpu-number": 1}), "81079"),
        (f"requests.{GPU}", devices(notes={"gpu-memory": "8192"}), "0.1"),
    ],
)
def test_a_pod_is_charged_for_what_it_would_be_granted(stage, key, asked, needs):
    stage.node("n", "h100:2")
    stage.add("resourcequotas", make.quota({key: "0"}))
    stage.start("pod", devices=asked)
    stage.lead()
    assert stage.reason("pod") == "QuotaExceeded"
    assert (
        f"{key}: needs {needs}; 0 of 0 is used | {BEYOND_QUOTA}"
        in stage.condition("pod")["message"]
    )
    stage.add("resourcequotas", make.quota({key: needs}))
    stage.run()
    assert stage.node_of("pod") == "n"


def test_a_pod_goes_to_a_gpu_that_its_quota_affords_and_waits_for_room_or_quota(stage):
    stage.node("large", "h100:2")
    stage.node("small", "t4:1")
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "90000"}))
    stage.lead()
    whole = devices({GPU: 1})
    stage.running("first", devices=devices({MEM: 20000}))
    stage.running("second", devices=whole)
    assert stage.node_of("second") == "small"
    stage.start("third", devices=whole)
    stage.lead()  # a new leader works out the same use
    assert "needs 81079; 34912 of 90000 is used" in stage.condition("third")["message"]
    stage.end("second")
    stage.run()
    assert stage.node_of("third") == "small"
    stage.running("other", namespace="other", nodeSelector={"kubernetes.io/hostname": "large"})
    stage.end("third")
    stage.end("other", "other")
    stage.running("other", namespace="other", nodeSelector={"kubernetes.io/hostname": "small"})
    stage.start("fourth", devices=whole)
    stage.run()
    assert stage.reason("fourth") == "QuotaExceeded"
    stage.end("first")
    stage.run()
    assert stage.node_of("fourth") == "large"


def test_nobody_is_evicted_from_a_gpu_that_the_quota_does_not_afford(stage, life):
    stage.node("large", "h100:1")
    stage.node("small", "t4:1")
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "20000"}))
    life.add("low", nodeSelector={"kubernetes.io/hostname": "large"})
    life.add("high", nodeSelector={"kubernetes.io/hostname": "small"}, priority=20)
    stage.lead()
    life.run()
    life.add("wanting", devices=devices({GPU: 1}), priority=10)
    life.run()
    assert (life.evicted, life.running()) == ([], {"low": 1, "high": 1})


def test_a_gang_is_charged_as_a_whole(stage, life):
    stage.node("n", "t4:4")
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "20000"}))
    life.add("gang", replicas=2, devices=devices({GPU: 1}), notes={"gang-size": "2"})
    stage.lead()
    life.run()
    assert life.running() == {}
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "30000"}))
    life.run()
    assert life.running() == {"gang": 2}


def test_with_kube_scheduler_a_waiting_pod_is_charged_for_the_largest_gpu(stage):
    stage.policy = Policy(allocator="scheduler")
    stage.node("n", "t4:1,h100:1")
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "86000"}))
    stage.lead()
    for name, limits in (("whole", {GPU: 1}), ("fits", {MEM: 4000}), ("over", {MEM: 4000})):
        stage.start(name, devices=devices(limits))
        stage.run()
    assert [stage.is_gated(name) for name in ("whole", "fits", "over")] == [False, False, True]
    assert "needs 4000; 85079 of 86000" in stage.condition("over")["message"]


def test_with_kube_scheduler_a_quota_holds_before_there_is_any_gpu(stage):
    stage.policy = Policy(allocator="scheduler")
    stage.add("resourcequotas", make.quota({f"limits.{MEM}": "20000"}))
    stage.lead()
    for name, limits in (("fits", {MEM: 4000}), ("over", {MEM: 70000}), ("whole", {GPU: 1})):
        stage.start(name, devices=devices(limits))
        stage.run()
    assert [stage.is_gated(name) for name in ("fits", "over", "whole")] == [False, True, True]
    stage.node("n", "t4:2")
    stage.run(31)
    assert [stage.is_gated(name) for name in ("over", "whole")] == [True, False]
