"""Which nodes are left empty, and which are emptied."""

import math

import pytest

from gpu_core.api import autoscaler
from gpu_core.client.errors import error_for
from tests.support import make
from tests.support.staged_cloud import StagedCloud, shape

QUARTER = make.mps(25)


@pytest.fixture
def cloud(life):
    cloud = StagedCloud(life, shape("t4x4"), consolidate=True, consolidateAfterSeconds=20)
    cloud.removal_seconds = math.inf
    return cloud


def spread_out(cloud, light=2, **recipe):
    """Node `busy` has 2.5 of its 4 GPUs booked, and `light` has a few quarters."""
    life = cloud.life
    cloud.add_serving("light", "t4x4")
    life.stage.lead()
    life.add("web", replicas=light, **{"spec": QUARTER, **recipe})
    life.run(3)
    cloud.add_serving("busy", "t4x4", role="busy")
    life.add("base", replicas=10, spec=QUARTER, nodeSelector={"role": "busy"})
    life.run(3)
    cloud.removal_seconds = 30


def nodes_of(life, app):
    return sorted(pod["spec"].get("nodeName", "") for pod in life.pods(app).values())


def annotate(life, plural, key, annotations):
    life.api.patch(plural, key, {"metadata": {"annotations": annotations}})


@pytest.mark.parametrize("spec", [None, QUARTER, QUARTER | {"placement": "Spread"}])
def test_an_empty_node_is_used_last_even_if_it_would_fit_better(cloud, life, spec):
    cloud.add_serving("used", "h100x4")
    life.stage.lead()
    life.add("first")
    life.run(2)
    cloud.add_serving("empty", "t4x1")
    life.add("next", spec=spec)
    life.run(2)
    assert nodes_of(life, "next") == ["used"]


def test_a_node_that_is_about_to_be_removed_comes_after_an_empty_one(cloud, life):
    for name in ("a", "b"):
        cloud.add_serving(name, "t4x1")
    taint = {"key": autoscaler.DELETION_CANDIDATE, "effect": "PreferNoSchedule"}
    life.api.patch("nodes", "a", {"spec": {"taints": [taint]}})
    life.stage.lead()
    life.add("first")
    life.run(2)
    life.add("second")
    life.run(2)
    assert (nodes_of(life, "first"), nodes_of(life, "second")) == (["b"], ["a"])


def test_a_little_used_node_is_emptied_one_pod_at_a_time(cloud, life):
    spread_out(cloud, 3, terminationGracePeriodSeconds=10)
    life.run(10)
    assert life.evicted == []
    for _ in range(100):
        life.run(1)
        assert len(life.ends_at) <= 1
    assert (nodes_of(life, "web"), life.evicted) == (["busy"] * 3, ["web"] * 3)
    assert (list(life.api.objects["nodes"]), cloud.bought) == (["busy"], [])
    assert "node light is little used" in life.events("web")["Consolidated"]


def test_two_little_used_nodes_become_one_and_then_nothing_moves(cloud, life):
    cloud.add_serving("a", "t4x4")
    life.stage.lead()
    life.add("web", replicas=17, spec=QUARTER)
    life.run(40, tick=1)
    on_a = [key for key, pod in life.pods().items() if pod["spec"]["nodeName"] == "a"]
    for key in on_a[:13]:
        life.end(key)
    life.run(600, tick=2)
    assert (len(set(nodes_of(life, "web"))), life.evicted, len(cloud.bought)) == (1, ["web"], 1)


@pytest.mark.parametrize(
    ("light", "recipe"),
    [
        (2, {"owned": False}),
        (2, {"notes": {"movable": "false"}}),
        (2, {"notes": {"gang-size": "2"}}),
        (2, {"claim": "shared"}),
        (7, {}),
        (2, {"nodeSelector": {"kubernetes.io/hostname": "light"}}),
    ],
)
def test_a_node_stays_as_it_is_if_any_of_its_pods_has_to(cloud, life, light, recipe):
    spread_out(cloud, light, **recipe)
    life.run(120, tick=2)
    assert (life.evicted, nodes_of(life, "web")) == ([], ["light"] * light)


def test_pods_are_not_moved_to_an_empty_node(cloud, life):
    cloud.add_serving("light", "t4x4")
    life.stage.lead()
    life.add("web", spec=QUARTER)
    life.run(2)
    cloud.add_serving("empty", "t4x4")
    life.run(120, tick=2)
    assert life.evicted == []


@pytest.mark.parametrize(
    ("on", "name", "value"),
    [
        ("web", autoscaler.SAFE_TO_EVICT, "false"),
        ("web", autoscaler.DO_NOT_DISRUPT, "true"),
        ("web", autoscaler.DO_NOT_DISRUPT, "1h30m"),
        ("plain", autoscaler.DO_NOT_DISRUPT, "true"),
        ("node", autoscaler.DO_NOT_DISRUPT, "true"),
        ("node", autoscaler.SCALE_DOWN_DISABLED, "true"),
    ],
)
def test_the_autoscalers_own_marks_are_respected(cloud, life, on, name, value):
    spread_out(cloud)
    life.add("plain", claim=None, nodeName="light")
    target = ("nodes", "light") if on == "node" else ("pods", max(life.pods(on)))
    annotate(life, *target, {name: value})
    life.run(120, tick=2)
    assert life.evicted == []
    annotate(life, *target, {name: None})
    life.run(30, tick=1)
    assert life.evicted == ["web", "web"]


def test_a_mark_with_a_duration_lapses(cloud, life):
    spread_out(cloud, 1)
    annotate(life, "pods", *life.pods("web"), {autoscaler.DO_NOT_DISRUPT: "2m"})
    life.run(100, tick=2)
    assert life.evicted == []
    life.run(40, tick=2)
    assert life.evicted == ["web"]


def test_a_teams_minimum_runtime_is_respected(cloud, life):
    life.budget("team", minRuntime="5m")
    spread_out(cloud)
    life.run(250, tick=5)
    assert life.evicted == []
    life.run(150, tick=2)
    assert life.evicted == ["web", "web"]


def test_each_move_waits_for_the_disruption_budget(cloud, life):
    def allow(count):
        status = {"status": {"disruptionsAllowed": count}}
        life.stage.add("poddisruptionbudgets", make.disruption_budget("web", "web") | status)

    evict = life.api.end_pod
    life.api.end_pod = lambda *ending: (evict(*ending), allow(0))
    allow(0)
    spread_out(cloud)
    life.run(60, tick=2)
    assert life.evicted == []
    allow(1)
    life.run(120, tick=2)
    assert life.evicted == ["web"]
    # Meanwhile the node is the last resort of new pods, although its GPU would fit this one best.
    life.add("new", spec=make.mps(75))
    life.run(2)
    allow(1)
    life.run(10)
    assert (nodes_of(life, "new"), nodes_of(life, "web")) == (["busy"], ["busy", "busy"])


def test_a_refused_eviction_holds_no_room_and_is_not_repeated_at_once(cloud, life):
    async def refuse(write):
        if write.subresource == "eviction":
            raise error_for(403, "no")

    life.api.before_write = refuse
    spread_out(cloud)
    life.run(300, tick=5)
    assert sum(write.subresource == "eviction" for write in life.api.writes) == 1
    life.add("more", replicas=6, spec=QUARTER, nodeSelector={"role": "busy"})
    life.run(3)
    assert life.running()["more"] == 6


def test_a_moved_pods_room_is_kept_for_its_replacement(cloud, life):
    spread_out(cloud, 1, spec=None)
    evict, evicted = life.api.end_pod, []
    life.api.end_pod = lambda *ending: evicted.append(ending)
    while not evicted:
        life.run(1)
    life.add("rival", nodeSelector={"role": "busy"}, priority=10)
    life.run(1)
    evict(*evicted[0])
    life.run(3)
    assert (nodes_of(life, "web"), nodes_of(life, "rival")) == (["busy"], [""])


def test_without_the_value_nothing_is_moved(life):
    cloud = StagedCloud(life, shape("t4x4"), consolidateAfterSeconds=0)
    spread_out(cloud)
    life.run(120, tick=2)
    assert life.evicted == []
