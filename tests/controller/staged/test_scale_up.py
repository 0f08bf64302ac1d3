"""Which nodes are asked for, and when the asking stops."""

import math
import random

import pytest

from gpu_core.client.errors import error_for
from tests.support import hardware, make
from tests.support.staged_cloud import TYPE, ZONE, StagedCloud, shape

QUARTER = make.mps(25)
KINDS = pytest.mark.parametrize("kind", ["karpenter", "cluster-autoscaler"])


def cloud_of(life, *shapes, **settings):
    cloud = StagedCloud(life, *(shapes or [shape("t4x4")]), **settings)
    life.stage.lead()
    return cloud


def gang(life, size, app="gang", **recipe):
    life.add(app, replicas=size, notes={"gang-size": str(size)}, **recipe)


def message(life, app):
    return life.condition(app)["message"]


@KINDS
def test_shares_bring_as_few_nodes_as_hold_them_and_all_go_again(life, kind):
    cloud = cloud_of(life, kind=kind)
    cloud.boot_seconds = lambda number: 20 + 40 * number
    life.add("web", replicas=33, spec=QUARTER)
    life.run(10)
    assert (life.reason("web"), message(life, "web")) == (
        "NodeComing",
        "a node of shape t4x4 is on its way",
    )
    (entry, *_) = life.api.objects["gpustandings"]["team/gpu"]["status"]["waiting"]
    assert (entry["reason"], entry["place"], entry["newNode"]) == (
        "NodeComing",
        1,
        message(life, "web"),
    )
    life.run(120, tick=1)
    assert (life.running(), cloud.bought, cloud.placeholders()) == ({"web": 33}, ["t4x4"] * 3, [])
    for key in life.pods():
        life.end(key)
    life.run(60, tick=2)
    assert (cloud.nodes(), len(cloud.bought)) == ({}, 3)


@pytest.mark.parametrize(
    ("replicas", "recipe", "prices", "bought"),
    [
        (32, {"spec": QUARTER}, (None, None, None), ["t4x4"] * 2),
        (3, {"spec": QUARTER}, (None, None, None), ["t4x1"]),
        (5, {}, (1.1, 4, 30), ["t4x4", "t4x1"]),
        (3, {}, (1.1, 4, 30), ["t4x1"] * 3),
        (4, {}, (0.5, 4, 30), ["t4x1"] * 4),
        (1, {"request": {"count": 2}}, (0.5, 4, 30), ["t4x4"]),
        (1, {"spec": make.mps(memory="40Gi")}, (0.5, 4, 30), ["h100x1"]),
        (1, {"spec": {"gpuType": "nvidia-h100-80gb"}}, (0.5, 4, 30), ["h100x1"]),
        (8, {"spec": make.mps(memory="10Gi")}, (1, 4, 5), ["h100x1", "t4x1"]),
        (2, {"spec": QUARTER, "cpu": "40"}, (1, 4, 30), ["t4x1"] * 2),
        (3, {"spec": QUARTER, "affinity": make.apart("app")}, (1, 4, 30), ["t4x1"] * 3),
        (6, {"claim": "shared"}, (1, 4, 30), ["t4x1"]),
    ],
)
def test_the_cheapest_shapes_that_serve_are_taken(life, replicas, recipe, prices, bought):
    priced = zip(("t4x1", "t4x4", "h100x1"), prices, strict=True)
    cloud = cloud_of(life, *(shape(name, **({"price": p} if p else {})) for name, p in priced))
    life.add("app", replicas=replicas, **recipe)
    life.run(45, tick=1)
    assert (life.running(), cloud.bought) == ({"app": replicas}, bought)


@pytest.mark.parametrize("seed", range(4))
def test_mixed_workloads_all_start_on_nodes_that_are_all_needed(life, seed):
    cloud, chance, gpus = cloud_of(life), random.Random(seed), 0
    for app in range(8):
        percent, count = chance.choice([10, 25, 50, 100, 200]), chance.randint(1, 5)
        recipe = (
            {"spec": make.mps(percent)} if percent < 100 else {"request": {"count": percent // 100}}
        )
        life.add(f"app{app}", replicas=count, **recipe)
        gpus += count * percent / 100
    life.run(90, tick=1)
    assert life.pods(running=False) == {}
    assert len(cloud.bought) <= math.ceil(gpus / 4) + 1
    assert cloud.nodes() == {"t4x4": len(cloud.bought)}


def test_a_burst_is_packed_as_a_whole(life):
    cloud = cloud_of(life, shape("t4x1"), shape("t4x4"))
    for _ in range(4):
        life.add("app")
        life.run(1)
    life.run(40, tick=1)
    assert cloud.bought == ["t4x4"]


def test_a_shape_is_learnt_from_a_live_node_with_its_mig_profiles(life):
    cloud = StagedCloud(life)
    cloud.add_serving("old", "h100x1")
    life.stage.lead()
    life.add("app", replicas=9, spec=make.mig("1g.10gb"))
    life.run(45, tick=1)
    assert (life.running(), cloud.bought) == ({"app": 9}, ["h100x1"])


def test_a_declared_shape_offers_mig_from_zero_if_it_lists_the_profiles(life):
    mig = hardware.inventory("h100").gpus[0].mig.to_json()
    cloud = cloud_of(life, shape("t4x4"), shape("h100x1", gpus={"mig": mig}))
    life.add("app", replicas=7, spec=make.mig("1g.10gb"))
    life.run(45, tick=1)
    assert (life.running(), cloud.bought) == ({"app": 7}, ["h100x1"])


@pytest.mark.parametrize(
    "recipe",
    [
        {"request": {"count": 5}},
        {"cpu": "65"},
        {"spec": make.mps(memory="20Gi")},
        {"spec": {"gpuType": "nvidia-l4"}},
        {"nodeSelector": {TYPE: "other"}},
        {"nodeSelector": {"kubernetes.io/hostname": "gone"}},
        {"request": {"cel": "device.attributes['gpu.nvidia.com'].nothing == 1"}},
    ],
)
def test_what_no_shape_could_hold_brings_no_node_and_is_told_so(life, recipe):
    cloud = cloud_of(life)
    life.add("app", **recipe)
    life.run(20, tick=1)
    assert (cloud.bought, cloud.placeholders()) == ([], [])
    assert "would not fit on a new node of any known shape" in message(life, "app")


def test_malformed_incomplete_and_held_back_workloads_bring_no_node(life):
    cloud = cloud_of(life)
    life.add("malformed", spec=make.mps(250))
    life.add("short", replicas=2, notes={"gang-size": "3"})
    life.add("no-volume", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "none"}}])
    life.budget("broken", limit="much")
    life.add("bad-budget", "broken")
    life.run(20, tick=1)
    assert (cloud.bought, cloud.placeholders()) == ([], [])


def test_nodes_are_asked_for_only_up_to_a_teams_limit(life):
    cloud = cloud_of(life, shape("t4x1"))
    life.budget("team", limit="30Gi")
    life.add("app", replicas=10)
    gang(life, 3)
    life.run(120, tick=2)
    assert (life.running(), len(cloud.bought), life.reason("app")) == ({"app": 2}, 2, "BudgetLimit")


def test_nodes_are_asked_for_only_up_to_a_resource_quota(life):
    cloud = cloud_of(life, shape("t4x1"))
    life.stage.add("resourcequotas", make.quota({"requests.nvidia.com/gpu": "2"}))
    translated = make.config(kind="TranslatedResources", resources={"nvidia.com/gpu": 1})
    life.add("app", replicas=5, devices=make.devices() | {"config": [translated]})
    life.run(60, tick=2)
    assert (life.running(), len(cloud.bought), life.reason("app")) == (
        {"app": 2},
        2,
        "QuotaExceeded",
    )


@KINDS
def test_a_gang_uses_the_room_there_is_and_keeps_its_first_nodes_until_the_last(life, kind):
    cloud = cloud_of(life, kind=kind)
    cloud.add_serving("old", "t4x4")
    cloud.boot_seconds = lambda number: (20, 200)[number]
    gang(life, 12)
    life.run(150, tick=2)
    assert (life.running(), cloud.nodes()) == ({}, {"t4x4": 3})
    assert message(life, "gang").startswith(
        "its gang needs 1 more node: a node of shape t4x4 is on its way"
    )
    life.run(70, tick=2)
    assert (life.running(), len(cloud.bought), cloud.placeholders()) == ({"gang": 12}, 2, [])


def test_a_gang_that_cannot_get_all_its_nodes_lets_them_go_for_ever_longer(life):
    cloud = cloud_of(life, nodeStartSeconds=60)
    cloud.most["t4x4"] = 1
    gang(life, 8)
    life.run(60, tick=2)
    assert life.reason("gang") == "NodeRefused"
    life.run(1500, tick=10)
    assert (cloud.nodes(), len(cloud.bought)) == ({}, 3)
    assert "the rest of its gang's nodes did not come" in message(life, "gang")


def test_the_cap_holds_and_teams_take_turns_under_it(life):
    cloud = cloud_of(life, maxPlaceholders=2)
    life.add("many", "big", replicas=6, request={"count": 4})
    life.add("one", "small", request={"count": 4})
    gang(life, 12)
    life.run(10)
    assert (len(cloud.placeholders()), life.reason("one")) == (2, "NodeComing")
    assert "autoscaler.maxPlaceholders allows 2 at a time" in message(life, "gang")


@pytest.mark.slow
@KINDS
def test_a_broken_driver_buys_fewer_and_fewer_nodes(life, kind):
    cloud = cloud_of(life, kind=kind, nodeStartSeconds=100)
    cloud.boot_seconds = lambda number: math.inf
    life.add("app", replicas=16)
    life.run(130, tick=2)
    assert (len(cloud.bought), cloud.placeholders()) == (4, [])
    assert "the GPU plugin never served on node new-" in message(life, "app")
    life.run(3600, tick=20)
    # One more after each pause, of 1, 4 and 16 minutes.
    assert len(cloud.bought) == 7
    cloud.boot_seconds = lambda number: 20
    life.run(2400, tick=20)
    assert (life.running(), len(cloud.bought)) == ({"app": 16}, 11)


def test_a_new_leader_tries_one_node_where_the_last_ones_are_dead(life):
    cloud = cloud_of(life, nodeStartSeconds=100)
    cloud.boot_seconds, cloud.removal_seconds = (lambda number: math.inf), math.inf
    life.add("app", replicas=16)
    life.run(130, tick=2)
    life.stage.lead()
    life.run(100, tick=2)
    assert len(cloud.bought) == 5


def test_a_pod_that_a_new_node_did_not_help_backs_off_and_others_go_on(life):
    cloud = cloud_of(life)
    cloud.cpu = "8"
    life.add("big", cpu="32")
    life.run(100, tick=2)
    assert "it does not fit on the new node new-0" in message(life, "big")
    life.run(1200, tick=10)
    assert (len(cloud.bought), cloud.nodes()) == (3, {})
    life.add("small")
    life.run(40, tick=2)
    assert life.running() == {"small": 1}


def test_a_refusal_is_passed_on_and_the_next_shape_is_tried(life):
    cloud = cloud_of(life, shape("t4x1", price=1), shape("t4x4", price=9))
    cloud.most = {"t4x1": 0, "t4x4": 0}
    life.add("app")
    life.run(20, tick=1)
    assert (life.reason("app"), len(cloud.placeholders())) == ("NodeRefused", 1)
    assert (
        message(life, "app")
        == "the autoscaler adds no node of shape t4x4: the group is at its limit"
    )
    cloud.most["t4x4"] = 1
    life.run(30, tick=1)
    assert (life.running(), cloud.bought) == ({"app": 1}, ["t4x4"])


def test_one_teams_impossible_selectors_keep_no_node_from_another(life):
    cloud = cloud_of(life, maxPlaceholders=2)
    for number in range(3):
        life.add(f"odd{number}", "odd", spec=QUARTER, nodeSelector={"rack": str(number)})
    life.add("app", spec=QUARTER)
    life.run(60, tick=1)
    assert (life.running(), len(cloud.bought)) == ({"app": 1}, 1)


def test_rules_on_open_labels_are_passed_on_and_others_share_that_node(life):
    cloud = cloud_of(life)
    life.add("anywhere", spec=QUARTER)
    life.add("zonal", spec=QUARTER, nodeSelector={ZONE: "b"})
    life.run(40, tick=1)
    assert (life.running(), len(cloud.bought)) == ({"anywhere": 1, "zonal": 1}, 1)


def test_anti_affinity_by_zone_brings_a_node_in_another_zone(life):
    cloud = cloud_of(life)
    life.add("app", replicas=3, spec=QUARTER, affinity=make.apart("app", ZONE))
    life.run(200, tick=2)
    assert (life.running(), len(cloud.bought), life.reason("app")) == ({"app": 2}, 2, "NodeRefused")


def test_an_autoscaler_that_never_answers_is_reported(life):
    cloud_of(life, nodeStartSeconds=100)
    life.on_tick = lambda: None
    life.add("app")
    life.run(10)
    assert life.reason("app") == "NodeRequested"
    life.run(120, tick=5)
    assert "no node of shape t4x4 has come in 100 s" in message(life, "app")


def test_no_node_is_asked_for_while_the_placeholders_priority_class_is_gone(life):
    cloud, name = cloud_of(life), "gpu-dra-driver-placeholder"
    life.run(5)
    life.api.delete("priorityclasses", name)
    life.add("app")
    life.run(20, tick=1)
    assert f"PriorityClass {name} is gone" in message(life, "app")
    assert cloud.placeholders() == []
    life.api.put("priorityclasses", make.priority_class(name, 0))
    life.run(50, tick=1)
    assert life.running() == {"app": 1}


def test_a_placeholder_that_is_refused_by_the_server_is_reported_and_tried_again(life):
    cloud = cloud_of(life)

    async def refuse(write):
        if write.method == "POST" and write.plural == "pods":
            raise error_for(403, "a policy forbids host ports")

    life.api.before_write = refuse
    life.add("app")
    life.run(20, tick=1)
    assert message(life, "app") == "no node could be asked for: a policy forbids host ports"
    life.api.before_write = None
    life.run(50, tick=1)
    assert (life.running(), len(cloud.bought)) == ({"app": 1}, 1)


def test_a_placeholder_that_a_policy_refuses_keeps_no_node_from_others(life):
    cloud = cloud_of(life)

    async def refuse(write):
        if write.method == "POST" and write.plural == "pods" and "rack" in str(write.body):
            raise error_for(403, "a policy forbids choosing a rack")

    life.api.before_write = refuse
    life.add("odd", "odd", spec=QUARTER, nodeSelector={"rack": "1"})
    life.add("app", replicas=5)
    life.run(60, tick=1)
    assert (life.running(), len(cloud.bought)) == ({"app": 5}, 2)
    assert message(life, "odd") == "no node could be asked for: a policy forbids choosing a rack"


@pytest.mark.parametrize(
    "fields",
    [
        {"nodeSelector": {f"key{number}": "x" for number in range(600)}},
        {"tolerations": [{"key": f"key{number}", "operator": "Exists"} for number in range(1100)]},
    ],
)
def test_a_pod_whose_rules_would_make_a_huge_placeholder_gets_none(life, fields):
    cloud = cloud_of(life)
    life.add("odd", **fields)
    life.run(15)
    assert "over 1024 terms and values" in message(life, "odd")
    assert cloud.placeholders() == []


@KINDS
def test_a_new_leader_takes_over_the_placeholders(life, kind):
    cloud = cloud_of(life, kind=kind)
    life.add("app", replicas=8)
    life.run(10)
    before = [pod["metadata"]["uid"] for pod in cloud.placeholders()]
    life.stage.lead()
    life.run(8)
    assert [pod["metadata"]["uid"] for pod in cloud.placeholders()] == before
    life.run(60, tick=1)
    assert (life.running(), len(cloud.bought)) == ({"app": 8}, 2)


def test_placeholders_go_with_their_pods_and_nothing_is_written_meanwhile(life):
    cloud = cloud_of(life)
    cloud.boot_seconds = lambda number: 500
    life.add("app")
    life.run(15)
    writes = len(life.api.writes)
    life.run(100, tick=5)
    assert len(life.api.writes) == writes
    life.end(*life.pods("app"))
    life.run(5)
    assert cloud.placeholders() == []


@pytest.mark.slow
def test_costly_claims_bring_bounded_work_and_keep_no_node_from_others(life):
    mig = hardware.inventory("h100").gpus[0].mig.to_json()
    cloud = cloud_of(life, shape("t4x4"), shape("h100x4", gpus={"mig": mig}))
    for number in range(40):
        life.add(f"hard{number}", "odd", devices=make.hard_to_search(), cpu=f"{number + 1}m")
    life.add("app")
    life.run(120, tick=2)
    assert (life.running(), cloud.bought) == ({"app": 1}, ["t4x4"])
    assert "take too much work to pack" in message(life, "hard39")
