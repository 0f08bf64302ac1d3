"""Who is tried again, and what the waiting pods are told."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_core.api.policy import Policy
from tests.support import make
from tests.support.stage import Stage


def near(app, key="kubernetes.io/hostname"):
    return {"podAffinity": make.apart(app, key)["podAntiAffinity"]}


def translated(gpus):
    config = make.config(kind="TranslatedResources", resources={"nvidia.com/gpu": gpus})
    return make.devices(count=gpus) | {"config": [config]}


def test_a_line_follows_its_head_when_a_lasting_reason_comes_or_goes(stage):
    for name in "abc":
        stage.start(name, cpu="1")
    stage.pod("hog", nodeName="n", cpu="64")
    stage.lead()
    assert [stage.reason(name) for name in "abc"] == ["NoGpuNodes"] * 3
    stage.node("n")
    stage.run()
    assert [stage.reason(name) for name in "abc"] == ["NodeResources"] * 3
    stage.api.delete("gpunodes", "n")
    stage.run()
    assert [stage.reason(name) for name in "abc"] == ["NoGpuNodes"] * 3


def test_a_line_is_left_alone_while_its_head_only_lacks_room(stage):
    stage.node("n")
    stage.lead()
    stage.running("holder")
    for name in "abc":
        stage.start(name, make.seats(1))
    stage.run()
    stage.end("holder")
    stage.run()
    assert [stage.reason(name) for name in "abc"] == ["Granted", "NoRoom", "NoRoom"]
    assert "seats" in stage.condition("b")["message"]
    assert "taken whole" in stage.condition("c")["message"]


def line_whose_shortage_changes(stage, lengths):
    """Its pods lack the GPU, and then CPU. Returns their names, by namespace."""
    lines = {f"team{n}": [f"p{i}" for i in range(length)] for n, length in enumerate(lengths)}
    stage.node("n", cpu="2")
    stage.lead()
    stage.running("holder")
    for namespace, names in lines.items():
        for name in names:
            stage.start(name, namespace=namespace, cpu="1")
    stage.run(5)
    assert reasons_in(stage, lines) == {"NoRoom": sum(lengths)}
    stage.pod("hog", nodeName="n", cpu="2")
    stage.end("holder")
    return lines


def reasons_in(stage, lines):
    return Counter(stage.reason(name, where) for where, names in lines.items() for name in names)


def test_no_pod_of_a_line_keeps_a_kind_of_shortage_that_has_passed(stage):
    lines = line_whose_shortage_changes(stage, [3])
    stage.run(2)
    assert reasons_in(stage, lines) == {"NodeResources": 3}


def test_long_lines_hear_of_a_new_shortage_in_turns_and_then_cost_no_write(stage):
    lines = line_whose_shortage_changes(stage, [200, 3])
    stage.run(3)  # a round for each line
    assert reasons_in(stage, {"team1": lines["team1"]}) == {"NodeResources": 3}
    assert 20 < reasons_in(stage, lines)["NodeResources"] < 100
    stage.run(12)
    assert reasons_in(stage, lines) == {"NodeResources": 203}
    written = len(stage.api.writes)
    stage.run(10)
    assert len(stage.api.writes) == written


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"cpu": "1"}, "NoRoom"),
        ({"cpu": "65"}, "TooLarge"),
        ({"cpu": "64"}, "TooLarge"),
        ({"affinity": near("absent")}, "NoPeer"),
        ({"affinity": near("agent", "no-such-label")}, "NodeAffinity"),
        ({"affinity": make.apart("agent")}, "NodeAffinity"),
        ({"request": {"count": 2}}, "TooLarge"),
        ({"devices": translated(1)}, "TooLarge"),
    ],
)
def test_on_a_full_cluster_a_pod_that_could_never_start_is_not_told_to_wait(stage, fields, reason):
    stage.node("n")
    stage.pod("agent", nodeName="n", cpu="100m", labels={"app": "agent"})
    owner = {"kind": "DaemonSet", "name": "agent", "uid": "d", "controller": True}
    stage.api.patch("pods", "team/agent", {"metadata": {"ownerReferences": [owner]}})
    stage.add("resourcequotas", make.quota({"requests.nvidia.com/gpu": "0"}))
    stage.lead()
    stage.running("holder")
    stage.start("pod", **fields)
    stage.run()
    assert stage.reason("pod") == reason


def test_a_pod_with_required_affinity_starts_beside_its_peer_when_that_comes(stage):
    for name in "ab":
        stage.node(name)
    stage.start("pod", affinity=near("cache"))
    stage.lead()
    stage.pod("cache", nodeName="b", labels={"app": "cache"})
    stage.run()
    assert stage.node_of("pod") == "b"


def test_another_pods_anti_affinity_holds_back_only_the_replicas_that_it_picks(stage):
    stage.node("n", "t4:2")
    stage.pod("shy", nodeName="n", affinity=make.apart("loud"))
    for app in ("loud", "quiet"):
        stage.start(app, labels={"app": app})
    stage.lead()
    assert (stage.reason("loud"), stage.node_of("quiet")) == ("PodAffinity", "n")
    stage.end("shy")
    stage.run()
    assert stage.node_of("loud") == "n"


@pytest.mark.parametrize("allocator", ["controller", "scheduler"])
def test_a_quota_holds_only_the_pods_in_its_scope_and_lets_the_next_in(stage, allocator):
    stage.policy = Policy(allocator=allocator)
    stage.node("n", "t4:4")
    quota = make.quota({"requests.nvidia.com/gpu": "1"})
    quota["spec"]["scopes"] = ["Terminating"]
    stage.add("resourcequotas", quota)
    for name in ("first", "second"):
        stage.start(name, devices=translated(1), activeDeadlineSeconds=60)
    stage.start("endless", devices=translated(1))
    stage.lead()
    assert [stage.is_gated(name) for name in ("first", "second", "endless")] == [False, True, False]
    assert stage.reason("second") == "QuotaExceeded"
    stage.end("first")
    stage.run()
    assert not stage.is_gated("second")


def test_an_old_kubelet_is_named_to_a_pod_that_shares_one_of_several_claims(stage):
    stage.node("n", "t4:2")
    stage.api.patch("nodes", "n", {"status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}})
    for name in "ab":
        stage.claim(name)
    stage.pod("pod", ["a", "b"])
    stage.lead()
    assert "upgrade n to 1.34.4" in stage.events("pod")["OldKubelet"]


SPECS = [None, make.mps(60), make.mps(memory="30Gi"), make.seats(2), make.mig("4g.40gb")]
STARTS = st.fixed_dictionaries(
    {
        "spec": st.sampled_from(SPECS),
        "request": st.sampled_from([{}, {}, {"count": 2}]),
        "cpu": st.sampled_from(["1", "5"]),
        "labels": st.sampled_from([{"app": "a"}, {"app": "b"}]),
        "affinity": st.sampled_from([{}, {}, make.apart("a"), near("b")]),
    }
)


@settings(max_examples=60)
@given(st.lists(STARTS | st.integers(0, 9), min_size=8, max_size=24))
def test_no_pod_goes_on_waiting_that_a_new_leader_would_start(steps):
    stage, names = Stage(), []
    try:
        stage.node("a", "h100:2", cpu="8")
        stage.node("b", "t4:1", cpu="8")
        stage.lead(0.1)
        for number, step in enumerate(steps):
            if isinstance(step, dict):
                names.append(f"p{number}")
                stage.start(names[-1], **step)
            elif names:
                stage.end(names.pop(step % len(names)))
            stage.run(0.2)
        waiting = [name for name in names if stage.is_gated(name)]
        assert all(stage.reason(name) for name in waiting)
        stage.lead()
        assert [name for name in names if stage.is_gated(name)] == waiting
    finally:
        stage.close()


def test_a_pod_with_limits_by_device_is_told_why_it_waits(stage):
    stage.node("n")
    stage.lead()
    stage.running("holder")
    stage.start("pod", make.mps(defaultPerDevicePinnedMemoryLimit={"0": "1Gi"}))
    stage.run()
    assert stage.condition("pod")["message"] == (
        "1 GPU: taken whole | "
        "the room nearest to free, on n, is taken by holder in this namespace | "
        "its start is not known: pod holder has no time limit"
    )
