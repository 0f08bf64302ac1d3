"""An idle pod is warned, and then gives way to any workload that waits."""

import pytest

from gpu_core import names
from tests.support import make
from tests.support.staged_plugins import StagedPlugins

RULE = {"idle": {"after": "100s"}}
T4 = "15Gi"


@pytest.fixture
def plugins(life):
    return StagedPlugins(life)


def begin(life, gpus="t4:1", **budget):
    life.stage.node("n", gpus)
    life.budget("lab", **RULE | budget)
    life.stage.lead()


@pytest.mark.parametrize("policy", ["PreemptLowerPriority", "Never"])
def test_it_is_warned_first_and_nothing_happens_while_nobody_waits(life, plugins, policy):
    begin(life, guaranteed=T4)
    life.add("notebook", "lab", owned=False)
    life.run()
    plugins.idle("notebook")
    life.run(75)
    assert "IdleSoon" not in life.events("notebook")
    life.run(10)
    assert "it may be evicted" in life.events("notebook")["IdleSoon"]
    life.run(600, tick=10)
    assert "allows 1m40s" in life.events("notebook")["Idle"]
    assert life.running() == {"notebook": 1}

    life.add("batch", "no-budget", preemptionPolicy=policy)
    life.run()
    assert life.running() == {"batch": 1}
    assert "idle for longer than its team's rule allows" in life.events("notebook")["EvictedIdle"]
    assert life.events("batch")["MadeRoom"] == "pods were evicted for it: 1 that were idle"


@pytest.mark.parametrize("has_failover", [False, True])
def test_a_pod_that_waits_already_gets_the_gpu_when_the_time_is_up(life, plugins, has_failover):
    begin(life)
    life.add("notebook", "lab", owned=False)
    life.run()
    life.add("batch", "lab")
    plugins.idle("notebook")
    life.run(95)
    if has_failover:
        life.stage.lead()
    assert life.running() == {"notebook": 1}
    life.run(12)
    assert life.running() == {"batch": 1}


@pytest.mark.parametrize("change", ["works", "rule goes", "plugin stops"])
def test_a_warned_pod_is_safe_again(life, plugins, change):
    begin(life, "t4:1")
    life.add("notebook", "lab", owned=False)
    life.run()
    plugins.idle("notebook")
    life.run(110)
    if change == "works":
        plugins.work("notebook")
    elif change == "rule goes":
        life.budget("lab")
    else:
        life.api.delete("resourceslices", "n")
    life.run(2)
    life.add("batch", "lab")
    life.run(30)
    assert life.running() == {"notebook": 1}
    (pod,) = life.pods("notebook").values()
    told = [c["status"] for c in pod["status"]["conditions"] if c["type"] == names.IDLE_CONDITION]
    assert told == ["False"]


def test_an_idle_pod_goes_before_a_busy_borrower(life, plugins):
    begin(life, "t4:2", guaranteed=T4)
    life.budget("owner", guaranteed=T4)
    life.add("notebook", "lab", owned=False)
    life.add("borrower", "other")
    life.run()
    plugins.idle("notebook")
    life.run(110)
    life.add("owed", "owner")
    life.run()
    assert life.evicted == ["notebook"]


def test_a_large_pod_takes_idle_and_borrowed_gpus_together(life, plugins):
    begin(life, "t4:3")
    life.budget("owner", guaranteed="30Gi")
    life.add("notebook", "lab", owned=False)
    life.add("borrower", "other", replicas=2)
    life.run()
    plugins.idle("notebook")
    life.run(110)
    life.add("owed", "owner", request={"count": 2})
    life.run()
    assert sorted(life.evicted) == ["borrower", "notebook"]


def test_with_no_rule_idleness_only_breaks_ties(life, plugins):
    life.stage.node("n", "t4:2")
    life.stage.lead()
    life.add("old")
    life.run(60)
    life.add("young")
    life.run()
    plugins.idle("old")
    life.add("equal")
    life.run(3600, tick=60)
    assert life.evicted == []
    life.add("urgent", priority=10)
    life.run()
    assert life.evicted == ["old"]


@pytest.mark.parametrize("parent", [False, True])
def test_an_idle_pod_gives_back_a_limit_too(life, plugins, parent):
    life.api.put("gpubudgets", make.budget("dept", ["dept"], limit=T4))
    begin(life, "t4:2", **({"parent": "dept"} if parent else {"limit": T4}))
    life.budget("sibling", parent="dept")
    life.add("notebook", "lab", owned=False)
    life.run()
    life.add("batch", "sibling" if parent else "lab")
    plugins.idle("notebook")
    life.run(90)
    assert life.reason("batch") == "BudgetLimit"
    life.run(20)
    assert life.running() == {"batch": 1}


@pytest.mark.parametrize("why", ["guarantee", "priority"])
def test_no_pod_is_evicted_whose_replacement_would_take_the_room_straight_back(life, plugins, why):
    begin(life, **({"guaranteed": T4} if why == "guarantee" else {}))
    life.add("server", "lab", priority=5)
    life.run()
    life.add("batch", "other" if why == "guarantee" else "lab")
    plugins.idle("server")
    life.run(400, tick=2)
    assert life.evicted == []


def test_of_a_teams_idle_replicas_only_the_borrowed_go(life, plugins):
    begin(life, "t4:3", guaranteed="30Gi")
    life.add("server", "lab", replicas=3)
    life.run()
    life.add("batch", "other", replicas=3)
    plugins.idle("server")
    life.run(400, tick=2)
    assert (life.evicted, life.running()) == (["server"], {"server": 2, "batch": 1})


@pytest.mark.parametrize("has_failover", [False, True])
def test_one_pod_that_waits_does_not_have_every_idle_pod_evicted_in_turn(
    life, plugins, has_failover
):
    begin(life, "t4:3")
    for app in ("ann", "bo", "cy"):
        life.add(app, "lab", kind="StatefulSet")
    life.run()
    for app in ("ann", "bo", "cy"):
        plugins.idle(app)
        life.run()
    life.add("batch", "lab")
    life.run(200, tick=2)
    if has_failover:
        life.stage.lead()
    life.run(200, tick=2)
    assert life.evicted == ["ann"]
    assert "delete it to ask anew" in life.condition("ann")["message"]
    life.delete(next(iter(life.pods("ann"))))
    life.run(10)
    assert life.running() == {"ann": 1, "cy": 1, "batch": 1}


def test_an_idle_pods_replacement_does_not_take_a_fair_share_back(life, plugins):
    begin(life, "t4:2")
    life.budget("other")
    life.add("notebook", "lab", kind="StatefulSet")
    plugins.idlers.add("notebook")
    life.run()
    life.add("batch", "other", replicas=2)
    life.run(2000, tick=20)
    assert (life.evicted, life.running()) == (["notebook"], {"batch": 2})


def test_a_replacement_that_is_guaranteed_only_a_smaller_gpu_leaves_the_room_alone(life, plugins):
    begin(life, "h100:1,t4:1", guaranteed=T4, limit={"gpus": {"nvidia-tesla-t4": 0}})
    life.add("notebook", "lab")
    plugins.idlers.add("notebook")
    life.run()
    life.add("batch", "other", replicas=2)
    life.run(400, tick=4)
    assert (life.evicted, life.running()) == (["notebook"], {"batch": 2})


def test_a_gang_gives_way_only_if_all_of_it_is_idle(life, plugins):
    begin(life, "t4:2")
    gang = {"notes": {"gang-size": "2"}, "labels": {names.GANG: "g"}, "owned": False}
    life.add("leader", "lab", **gang)
    life.add("worker", "lab", **gang)
    life.run()
    life.add("batch", "lab")
    plugins.idle("leader")
    life.run(150)
    assert life.evicted == []
    plugins.idle("worker")
    life.run(110)
    assert life.running() == {"batch": 1}


def test_a_long_grace_period_does_not_keep_an_idle_gpu(life, plugins):
    begin(life)
    life.add("notebook", "lab", owned=False, terminationGracePeriodSeconds=86400)
    life.run()
    life.add("batch", "other")
    plugins.idle("notebook")
    life.run(720, tick=2)
    assert life.running() == {"batch": 1}


def test_an_idle_borrowers_disruption_budget_holds_only_until_a_guarantees_deadline(life, plugins):
    begin(life)
    life.budget("owner", guaranteed=T4)
    life.add("notebook", "lab")
    life.protect("notebook", "lab")
    life.run()
    life.add("batch", "other")
    plugins.idle("notebook")
    life.run(300, tick=2)
    assert life.evicted == []
    life.add("owed", "owner")
    life.run(600, tick=2)
    assert life.running() == {"owed": 1}


def test_nodes_are_asked_only_for_what_the_cluster_needs(life):
    def asked():
        life.run(2)
        return life.api.objects["gpunodes"]["n"]["metadata"].get("annotations") or {}

    begin(life, idle={"after": "2h"})
    assert asked() == {}
    life.budget("lab", suspend=True, **RULE)
    assert asked() == {names.PROVE_SUSPENDING: "true", names.REPORT_IDLE_AFTER: "80"}
    life.budget("lab")
    assert asked() == {names.PROVE_SUSPENDING: "true"}
    life.run(3600, tick=600)
    assert asked() == {}


def test_activity_voids_nothing_that_placement_has_worked_out(life, plugins):
    begin(life, idle={"after": "2h"})
    life.add("notebook", "lab")
    life.add("batch", "lab")
    life.run()
    state = life.stage.leader.cache.state
    before = state.version, life.stage.decisions()
    for _ in range(3):
        plugins.idle("notebook")
        life.run()
        plugins.work("notebook")
        life.run()
    assert (state.version, life.stage.decisions()) == before
