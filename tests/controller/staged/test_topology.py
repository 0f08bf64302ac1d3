"""Gangs that keep to one rack: where they start, where room is made, and what they are told."""

import pytest

from controller.scheduler import cycle
from tests.support import make, nics

RACK = "example.com/rack"


def gang(size, **notes):
    given = {key.replace("_", "-"): value for key, value in notes.items()}
    return {"replicas": size, "notes": {"gang-size": str(size), **given}}


def racks(stage, gpus="t4:2", **nodes):
    for rack, count in nodes.items():
        for number in range(count):
            stage.node(f"{rack}{number}", gpus, {RACK: rack})


def racks_of(life, app):
    return sorted(pod["spec"]["nodeName"][0] for pod in life.pods(app, running=True).values())


def fill(life, app, nodes, namespace="team", **recipe):
    for node in nodes:
        life.add(app, namespace, nodeName=node, **recipe)


def test_a_gang_takes_the_fullest_rack_that_holds_it(stage, life):
    racks(stage, a=4, b=1, c=3, d=3)
    stage.node("x", "t4:4")
    fill(life, "other", ["d0"])
    stage.lead()
    life.run()
    life.add("job", **gang(4, topology=RACK))
    life.run()
    assert racks_of(life, "job") == ["d"] * 4


def test_a_gang_waits_for_one_rack_and_is_told_what_the_nearest_lacks(stage, life):
    racks(stage, a=2, b=2)
    fill(life, "other", ["a0", "a1", "b0"])
    stage.lead()
    life.run()
    life.add("job", **gang(4, topology=RACK))
    life.run()
    assert (life.running(), life.reason("job")) == ({"other": 3}, "NoRoom")
    message = life.condition("job")["message"]
    assert f"within one {RACK}, and the nearest, {RACK}=b, lacks room for 1 of them" in message
    life.finish("team/other-2")
    life.run()
    assert racks_of(life, "job") == ["b"] * 4


@pytest.mark.parametrize(
    ("label", "reason", "text"),
    [
        (RACK, "TooLarge", f"would not fit within one {RACK} even if all other pods ended"),
        ("rakc", "NodeAffinity", "no GPU node has the label rakc"),
        ("rack=a", "InvalidParameters", "'rack=a' is not the key of a node label"),
    ],
)
def test_a_domain_that_cannot_be_had_is_named(stage, life, label, reason, text):
    racks(stage, a=1, b=1)
    life.add("job", **gang(3, topology=label))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("job")) == ({}, reason)
    assert text in life.condition("job")["message"]


def test_a_gang_starts_once_the_nodes_are_labelled(stage, life):
    stage.node("n", "t4:2")
    life.add("job", **gang(2, topology=RACK))
    stage.lead()
    life.run()
    assert life.running() == {}
    stage.api.patch("nodes", "n", {"metadata": {"labels": {RACK: "a"}}})
    life.run()
    assert life.running() == {"job": 2}


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_replacement_joins_its_gangs_rack_or_waits(stage, life, fails_over):
    racks(stage, a=2, b=3)
    life.add(
        "leader", labels={f"{make.GROUP}/gang": "g"}, **gang(4, topology=RACK) | {"replicas": 1}
    )
    life.add("job", labels={f"{make.GROUP}/gang": "g"}, **gang(4) | {"replicas": 3})
    stage.lead()
    life.run()
    key, pod = next(iter(life.pods("job").items()))
    node = pod["spec"]["nodeName"]
    stage.api.patch("nodes", node, {"spec": {"unschedulable": True}})
    life.delete(key, 0)
    if fails_over:
        stage.lead()
    life.run()
    assert racks_of(life, "job") == ["a"] * 2
    assert f"it has to join its gang in {RACK}=a" in life.condition("job")["message"]
    stage.api.patch("nodes", node, {"spec": {"unschedulable": False}})
    life.run()
    assert racks_of(life, "job") == ["a"] * 3


def test_a_replacement_does_not_follow_one_relabelled_node_out_of_the_rack(stage, life):
    racks(stage, "t4:1", a=4, b=1)
    life.add("job", **gang(4, topology=RACK))
    stage.lead()
    life.run()
    (_, first), *_, (key, last) = life.pods("job").items()
    stage.api.patch("nodes", first["spec"]["nodeName"], {"metadata": {"labels": {RACK: "b"}}})
    life.delete(key, 0)
    life.run()
    assert last["spec"]["nodeName"] in [p["spec"]["nodeName"] for p in life.pods("job").values()]


def test_room_is_made_in_the_one_rack_where_the_fewest_pods_go(stage, life):
    racks(stage, a=2, b=2, c=2)
    fill(life, "low", ["a0", "a0", "a1", "b0", "b1"], priority=-1)
    fill(life, "equal", ["c0"])
    stage.lead()
    life.run()
    life.add("job", **gang(4, topology=RACK))
    life.run(40)
    assert (racks_of(life, "job"), life.evicted) == (["b"] * 4, ["low"] * 2)


def test_racks_whose_teams_have_borrowed_too_little_do_not_use_up_the_work(
    stage, life, monkeypatch
):
    racks(stage, "h100:4", **{f"r{number:02}": 1 for number in range(24)})
    nodes = sorted(stage.api.objects["nodes"])
    # Each of four teams has borrowed one GPU, and only the last rack has pods of them all.
    for team, own in {"a": nodes + nodes[:-1], "b": nodes, "c": nodes, "d": nodes[-1:]}.items():
        life.budget(team, guaranteed=f"{80 * (len(own) - 1)}Gi")
        fill(life, team, own, team)
    life.budget("team", guaranteed="320Gi")
    stage.lead()
    life.run()
    monkeypatch.setattr(cycle, "LIMIT_SECONDS", 600 * stage.step_seconds)
    life.add("job", **gang(4, topology=RACK))
    life.run()
    assert sorted(life.evicted) == ["a", "b", "c", "d"]


def test_nobody_is_evicted_where_no_one_rack_could_be_freed(stage, life):
    racks(stage, a=2, b=2)
    fill(life, "low", ["a0", "a0", "a1", "b0", "b0", "b1"], priority=-1)
    fill(life, "equal", ["a1", "b1"])
    stage.lead()
    life.run()
    life.add("job", **gang(4, topology=RACK))
    life.run(40)
    assert (racks_of(life, "job"), life.evicted) == ([], [])


def test_sparing_a_victim_never_takes_a_member_out_of_the_rack(stage, life):
    racks(stage, a=1, b=1)
    fill(life, "small", ["a0"], priority=-2)
    fill(life, "wide", ["a0", "b0"], priority=-1, notes={"gang-size": "2"})
    fill(life, "equal", ["b0"])
    stage.lead()
    life.run()
    life.add("job", **gang(2, topology=RACK))
    stage.run(0.2)
    assert (held_nodes(stage), sorted(life.evicted)) == (["a0"] * 2, ["small", "wide", "wide"])
    life.run(40)
    assert racks_of(life, "job") == ["a"] * 2


def held_nodes(stage):
    kept = stage.leader.cache.state.reservations.all()
    return sorted(spot.node for reservation in kept for spot in reservation.spots)


def test_a_hold_is_within_one_rack_and_ends_if_a_node_leaves_that(stage, life):
    racks(stage, "t4:1", a=2, b=2, c=2)
    stage.node("large", "t4:2")
    fill(life, "other", ["a0", "b0", "b1", "c0", "c1"])
    stage.lead()
    life.run()
    life.add("job", **gang(2, topology=RACK))
    life.run(640, tick=20)
    assert held_nodes(stage) == ["a0", "a1"]
    stage.api.patch("nodes", "a1", {"metadata": {"labels": {RACK: "d"}}})
    life.run()
    assert held_nodes(stage) in ([], ["b0", "b1"], ["c0", "c1"])


@pytest.mark.parametrize(("size", "expected"), [(4, "bbbb"), (7, "aaaaaac"), (9, "aaaaaabbb")])
def test_a_gang_takes_the_fewest_of_its_preferred_racks(stage, life, size, expected):
    racks(stage, a=3, b=2, c=1)
    life.add("job", **gang(size, preferred_topology=RACK))
    stage.lead()
    life.run()
    assert "".join(racks_of(life, "job")) == expected


def test_a_preference_costs_nobody_their_work(stage, life):
    racks(stage, a=2, b=2)
    stage.node("x", "t4:1")
    fill(life, "low", ["a0", "a0", "a1", "b0", "b0", "b1"], priority=-1)
    stage.lead()
    life.run()
    life.add("job", **gang(4, preferred_topology=RACK))
    life.run(40)
    assert (len(racks_of(life, "job")), life.evicted) == (4, ["low"])


def test_members_of_different_sizes_are_packed_again_before_a_rack_is_given_up(stage, life):
    racks(stage, "t4:6", a=2)
    for count in (3, 3, 2, 2, 2):
        life.add("job", request={"count": count}, **gang(5, topology=RACK) | {"replicas": 1})
    stage.lead()
    life.run()
    assert life.running() == {"job": 5}


KUEUE = "kueue.x-k8s.io"


def annotate(stage, annotations):
    for key in stage.api.objects["pods"]:
        stage.api.patch("pods", key, {"metadata": {"annotations": annotations}})


@pytest.mark.parametrize(
    ("annotations", "running", "text"),
    [
        ({f"{KUEUE}/podset-required-topology": RACK}, 0, f"within one {RACK}"),
        ({"leaderworkerset.sigs.k8s.io/exclusive-topology": RACK}, 0, f"within one {RACK}"),
        ({f"{KUEUE}/podset-preferred-topology": RACK}, 3, ""),
        # Kueue has chosen the nodes then, and each of its PodSets may have a rack of its own.
        ({f"{KUEUE}/podset-required-topology": RACK, f"{KUEUE}/workload": "w"}, 3, ""),
        ({f"{KUEUE}/podset-slice-required-topology": RACK}, 0, "this driver has no slices"),
        ({"kai.scheduler/topology-required-placement": RACK}, 0, f"put {make.GROUP}/topology"),
    ],
)
def test_other_projects_requests_are_honoured_or_refused(stage, life, annotations, running, text):
    racks(stage, a=1, b=1)
    life.add("job", **gang(3))
    annotate(stage, annotations)
    stage.lead()
    life.run()
    assert len(racks_of(life, "job")) == running
    assert running or text in life.condition("job")["message"]


@pytest.mark.parametrize("key", [f"{make.GROUP}/topology", f"{KUEUE}/podset-required-topology"])
def test_a_topology_with_no_gang_is_not_dropped_in_silence(stage, life, key):
    racks(stage, a=1)
    life.add("job")
    annotate(stage, {key: RACK})
    stage.lead()
    life.run()
    assert f"add {make.GROUP}/gang-size" in life.condition("job")["message"]


def pod_group(stage, policy):
    spec = {"schedulingPolicy": policy, "schedulingConstraints": {"topology": [{"key": RACK}]}}
    stage.add("podgroups", {"metadata": {"name": "g"}, "spec": spec})
    return {"schedulingGroup": {"podGroupName": "g"}}


def test_a_pod_groups_key_holds_and_its_pods_with_no_gpu_count(stage, life):
    racks(stage, a=1, b=2, c=3)
    life.add("job", replicas=3, **pod_group(stage, {"gang": {"minCount": 3}}))
    stage.lead()
    life.run()
    assert racks_of(life, "job") == ["b"] * 3
    life.add("launcher", claim=None, nodeName="c0", schedulingGroup={"podGroupName": "g"})
    for key in life.pods("job"):
        life.delete(key, 0)
    life.run()
    assert racks_of(life, "job") == ["c"] * 3


def test_a_pod_group_that_is_no_gang_is_told_that_its_key_needs_one(stage, life):
    racks(stage, a=1)
    life.add("job", **pod_group(stage, {"basic": {}}))
    stage.lead()
    life.run()
    assert "give it schedulingPolicy.gang" in life.condition("job")["message"]


@pytest.mark.parametrize(
    ("key", "size", "expected"), [("topology", 2, "bb"), ("preferred_topology", 3, "abb")]
)
def test_a_rack_counts_for_as_many_members_as_it_has_nics(stage, life, key, size, expected):
    racks(stage, "t4:4", a=1, b=1, c=1)
    stage.api.put("deviceclasses", nics.CLASS)
    for node, count in {"a0": 1, "b0": 2, "c0": 1}.items():
        stage.api.put("resourceslices", nics.slice_of(node, count))
    devices = make.devices()
    devices["requests"].append(nics.request())
    life.add("job", devices=devices, **gang(size, **{key: RACK}))
    stage.lead()
    life.run(20)
    assert "".join(racks_of(life, "job")) == expected
