"""Soft rules in bursts, gangs and moves, and what one tenant's can cost another."""

import math
import random
from collections import Counter

import pytest

from controller.scheduler import preferences
from controller.scheduler.placement import pod_rules
from controller.scheduler.placement.neighbours import ChangedNeighbours, Neighbours, PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.soft_scores import Weighing
from controller.scheduler.state import Tuning
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import finish
from tests.support import make
from tests.support.staged_cloud import StagedCloud, shape

HOST = "kubernetes.io/hostname"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
SMALL = make.mps(10)


def spread(app, key=HOST):
    rule = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "ScheduleAnyway"}
    return {"topologySpreadConstraints": [rule | {"labelSelector": {"matchLabels": {"app": app}}}]}


def liking(name, weight=1):
    rule = {"key": HOST, "operator": "In", "values": [name]}
    return {"weight": weight, "preference": {"matchExpressions": [rule]}}


def nodes_of(life, app):
    return Counter(pod["spec"].get("nodeName") for pod in life.pods(app).values())


APART = [{"affinity": make.rather_apart("web")}, spread("web")]


@pytest.mark.parametrize("rules", APART)
@pytest.mark.parametrize("notes", [{}, {"gang-size": "6"}])
def test_pods_that_come_at_once_see_each_other_and_share_when_they_must(stage, life, rules, notes):
    for name in "abc":
        stage.node(name, "t4:2")
    life.add("web", replicas=6, spec=SMALL, notes=notes, **rules)
    stage.lead()
    life.run()
    assert nodes_of(life, "web") == {"a": 2, "b": 2, "c": 2}


def test_packing_chooses_among_the_nodes_that_are_liked_best(stage, life):
    for name in "abcd":
        stage.node(name, "t4:1")
    stage.lead()
    for name, percent in (("a", 70), ("c", 50)):
        life.add("other", spec=make.mps(percent), nodeSelector={HOST: name})
    life.run()
    wishes = {"nodeAffinity": {PREFERRED: [liking(name) for name in "bcd"]}}
    life.add("web", spec=make.mps(30), affinity=wishes)
    life.run()
    assert nodes_of(life, "web") == {"c": 1}


def test_a_node_that_is_liked_but_full_or_barred_is_passed_over(stage, life):
    for name in "abcd":
        stage.node(name)
    life.add("whole", nodeSelector={HOST: "d"})
    life.add("foe", spec=SMALL, nodeSelector={HOST: "c"}, affinity=make.apart("web"))
    stage.lead()
    life.run()
    wishes = [liking("d", 100), liking("c", 50), liking("b", 1)]
    life.add("web", spec=SMALL, affinity={"nodeAffinity": {PREFERRED: wishes}})
    life.run()
    assert (nodes_of(life, "web"), life.evicted) == ({"b": 1}, [])


@pytest.mark.parametrize(("tolerations", "node"), [([], "b"), ([{"operator": "Exists"}], "a")])
def test_a_soft_taint_outweighs_packing(stage, life, tolerations, node):
    stage.node("a")
    life.add("first", spec=SMALL)
    stage.lead()
    life.run()
    stage.node("b")
    taint = {"key": "spot", "effect": "PreferNoSchedule"}
    life.api.patch("nodes", "a", {"spec": {"taints": [taint]}})
    life.add("web", spec=SMALL, tolerations=tolerations)
    life.run()
    assert nodes_of(life, "web") == {node: 1}


def test_a_gang_that_would_take_too_long_to_weigh_still_starts(stage, life, monkeypatch):
    monkeypatch.setattr(preferences, "MAX_LOOKS", 10)
    for name in "abcdef":
        stage.node(name)
    life.add("web", replicas=6, spec=SMALL, notes={"gang-size": "6"}, **spread("web"))
    stage.lead()
    life.run()
    assert life.running() == {"web": 6}
    assert len(nodes_of(life, "web")) < 6


@pytest.mark.parametrize(("rules", "moves"), [({}, 1), *((rules, 0) for rules in APART)])
def test_consolidation_does_not_put_together_what_asked_to_be_apart(life, rules, moves):
    cloud = StagedCloud(life, shape("t4x4"), consolidate=True, consolidateAfterSeconds=20)
    cloud.removal_seconds = math.inf
    for name in "ab":
        cloud.add_serving(name, "t4x4")
        life.add("web", spec=SMALL, nodeName=name, **rules)
    life.stage.lead()
    life.run(120, tick=2)
    assert (len(life.evicted), len(nodes_of(life, "web"))) == (moves, 2 - moves)


def test_consolidation_moves_a_pod_to_where_its_soft_rules_are_as_well_met(life):
    cloud = StagedCloud(life, shape("t4x4"), consolidate=True, consolidateAfterSeconds=20)
    cloud.removal_seconds = math.inf
    for name in "abc":
        cloud.add_serving(name, "t4x4")
    for name in "ab":
        life.add("web", spec=SMALL, nodeName=name, **APART[0])
    life.add("base", spec=make.mps(50), nodeName="b", owned=False)
    life.add("base", nodeName="c", owned=False)
    life.stage.lead()
    life.run(120, tick=2)
    assert (life.evicted, nodes_of(life, "web")) == (["web"], {"b": 1, "c": 1})


def test_a_pod_that_is_moved_to_make_room_keeps_apart_if_it_can(stage, life):
    for name in "abc":
        stage.node(name)
    life.add("web", spec=SMALL, nodeName="a", notes={"movable": "true"}, **APART[0])
    life.add("web", spec=make.mps(80), nodeName="b")
    life.add("other", spec=SMALL, nodeName="c")
    stage.lead()
    life.run()
    life.add("whole")
    life.run(30)
    assert (nodes_of(life, "whole"), nodes_of(life, "web")) == ({"a": 1}, {"b": 1, "c": 1})


def pile(number, count):
    """Different terms that each pick every pod in the cluster."""
    rules = ({"key": f"k{number}-{n}", "operator": "DoesNotExist"} for n in range(count))
    terms = (
        {"topologyKey": HOST, "namespaceSelector": {}, "labelSelector": {"matchExpressions": [r]}}
        for r in rules
    )
    return {"podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": t} for t in terms]}}


def test_one_tenants_pile_of_terms_costs_another_little_and_hides_none_of_its_own(stage, life):
    for name in "abc":
        stage.node(name)
    life.add("db", claim=None, nodeName="c", affinity=make.rather_near("web"))
    stage.lead()
    alone = stage.work_for(lambda: life.add("web", spec=SMALL))
    for number in range(30):
        life.add("noise", "rude", claim=None, nodeName="c", affinity=pile(number, 300))
    life.run()
    assert stage.work_for(lambda: life.add("web", spec=SMALL)) <= alone + 20
    life.run()
    assert nodes_of(life, "web") == {"c": 2}


def test_of_too_many_terms_the_heaviest_count_and_the_pod_starts(stage, life):
    for name in "abc":
        stage.node(name)
    life.add("db", claim=None, nodeName="a")
    affinity = pile(0, 1000)
    affinity["podAffinity"] = make.rather_near("db")["podAffinity"]
    affinity["nodeAffinity"] = {PREFERRED: [liking(f"gone-{n}") for n in range(1000)]}
    life.add("web", spec=SMALL, affinity=affinity)
    wishes = [*affinity["nodeAffinity"][PREFERRED], liking("c", 2)]
    life.add("picky", spec=SMALL, affinity={"nodeAffinity": {PREFERRED: wishes}})
    stage.lead()
    life.run()
    assert (nodes_of(life, "web"), nodes_of(life, "picky")) == ({"a": 1}, {"c": 1})


@pytest.mark.parametrize("seed", range(3))
def test_the_indexes_agree_with_counting_afresh(seed):
    rng, base, apps = random.Random(seed), Neighbours(), ("web", "db")

    def change(around, known):
        name, app, rules = f"p{rng.randrange(40)}", rng.choice(apps), make.rather_apart(apps[0])
        pod = make.pod(name, labels={"app": app}, affinity=rng.choice([{}, rules]))
        pod = Pod.model_validate(pod | {"metadata": pod["metadata"] | {"namespace": "team"}})
        known[pod.key] = PlacedPod.of(pod, rng.choice("abc")) if rng.random() < 0.7 else None
        around.put(pod.key, known[pod.key])

    def check(around, known):
        pods = list(filter(None, known.values()))
        tally = finish(around.tally(term, with_terminating=True)).by_node
        assert tally == Counter(pod.node for pod in pods if pod.labels["app"] == "web")
        weights = Counter()
        for _, by_node in around.pulling("team", {"app": "web"}):
            weights.subtract(by_node)
        assert weights == Counter(pod.node for pod in pods if pod.pulls for _ in range(100))

    asker = make.pod("asker", affinity=make.rather_apart("web")) | {
        "metadata": {"namespace": "team"}
    }
    ((term, _),), known = pod_rules.pulls_on_others(Pod.model_validate(asker)), {}
    for changes in (5, 1, 30, 0, 1500, 3):
        for _ in range(changes):
            change(base, known)
        check(base, known)
        around, in_fork = base, dict(known)
        for _ in range(2):
            around = ChangedNeighbours(around)
            for _ in range(10):
                change(around, in_fork)
            check(around, in_fork)


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(preemption=False)])
@pytest.mark.parametrize("policy", ["PreemptLowerPriority", "Never"])
def test_a_gang_that_fits_only_against_its_wishes_starts(stage, life, tuning, policy):
    stage.tuning = tuning
    for name in "ab":
        stage.node(name)
    gang = {"notes": {"gang-size": "3"}, "preemptionPolicy": policy}
    life.add("web", replicas=2, spec=SMALL, cpu="2", **gang, **APART[0])
    life.add("web", cpu="1", **gang)
    stage.lead()
    life.run(3)
    assert life.running() == {"web": 3}


def test_a_wish_does_not_take_the_only_node_that_a_later_member_may_have(stage, life):
    """The gang's volume is not bound, so no room would be made for it."""
    for name in "ab":
        stage.node(name)
    life.add("foe", claim=None, nodeName="a", affinity=make.apart("second"))
    stage.add("persistentvolumeclaims", {"metadata": {"name": "data"}, "spec": {}})
    volumes = [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]
    gang = {"notes": {"gang-size": "2"}, "labels": {f"{make.GROUP}/gang": "g"}, "volumes": volumes}
    life.add("first", affinity={"nodeAffinity": {PREFERRED: [liking("b")]}}, **gang)
    life.add("second", **gang)
    stage.lead()
    life.run(3)
    assert (nodes_of(life, "first"), nodes_of(life, "second")) == ({"a": 1}, {"b": 1})


@pytest.mark.parametrize(("max_skew", "points"), [(1, [20, 60, 100, 0]), (2, [33, 66, 100, 16])])
def test_a_spread_gives_the_points_that_kube_schedulers_own_tests_expect(max_skew, points):
    def web(name, **fields):
        pod = make.pod(name, labels={"app": "web"}, **fields)
        return Pod.model_validate(pod | {"metadata": pod["metadata"] | {"namespace": "team"}})

    around, fields = Neighbours(), spread("web")
    for number, node in enumerate("aabddd"):
        around.put(f"team/p{number}", PlacedPod.of(web(f"p{number}"), node))
    fields["topologySpreadConstraints"][0]["maxSkew"] = max_skew
    rules = pod_rules.rules_of(web("new", **fields), around.labels_of).soft
    nodes = [NodeState(name, (), (), {}, {HOST: name}) for name in "abcd"]
    scores = finish(Weighing(nodes, around, ()).scores(rules, ()))
    assert scores.totals(4) == [2 * each for each in points]
