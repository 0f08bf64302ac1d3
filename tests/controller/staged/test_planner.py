"""Whom the planner evicts, and what becomes of its holds as time passes and leaders change."""

import json
from pathlib import Path

import pytest

from controller.scheduler import cycle
from controller.scheduler.preemption import search
from controller.scheduler.state import Tuning
from gpu_core.client.errors import DisruptionBudgetError
from tests.support import make

MOVABLE = {"movable": "true"}
HALF = make.mps(50, scope="Cluster")


def settled(stage, life):
    stage.lead()
    life.run()


def hold_of(life, app):
    (pod,) = life.pods(app).values()
    found = (c for c in pod["status"]["conditions"] if c["type"] == f"{make.GROUP}/Hold")
    return next(found, {})


def test_the_lowest_priority_goes_and_then_the_least_work(stage, life):
    stage.node("n", "t4:3")
    stage.lead()
    for app, priority in (("old", 0), ("young", 0), ("important", 5)):
        life.add(app, priority=priority)
        life.run(30)
    life.add("urgent", priority=1_000_000)
    life.run()
    assert (life.evicted, life.running()) == (["young"], {"old": 1, "important": 1, "urgent": 1})
    assert "pod team/urgent-3 has a higher priority" in life.events("young")["Preempted"]
    assert "1 of lower priority" in life.events("urgent")["MadeRoom"]


@pytest.mark.parametrize(
    ("tuning", "fields"),
    [
        (Tuning(preemption=False), {}),
        (Tuning(), {"preemptionPolicy": "Never"}),
        (Tuning(), {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "absent"}}]}),
        (Tuning(), {"nodeSelector": {"no": "such"}}),
        (Tuning(), {"cpu": "65"}),
    ],
)
def test_nobody_is_evicted_where_that_is_forbidden_or_useless(stage, life, tuning, fields):
    stage.tuning = tuning
    stage.node("n")
    life.add("low")
    settled(stage, life)
    life.add("high", priority=10, **fields)
    life.run(30)
    assert (life.evicted, life.running()) == ([], {"low": 1})


def test_the_gpu_with_the_fewest_pods_is_freed(stage, life):
    stage.node("n", "h100:3")
    life.budget("b", guaranteed="80Gi")
    for index, (app, count) in enumerate({"many": 4, "few": 2, "more": 3}.items()):
        life.add(app, "a", count, spec=make.mps(20) | make.on_index(index))
    settled(stage, life)
    life.add("whole", "b")
    life.run()
    assert (life.evicted, life.running()["whole"]) == (["few", "few"], 1)
    assert not any(name in life.events("few")["Reclaimed"] for name in ("whole", "b/"))


def test_the_mig_instances_that_are_in_the_way_go(stage, life):
    stage.node("n", "h100:1")
    life.add("small", replicas=7, spec=make.mig("1g.10gb"))
    settled(stage, life)
    life.add("large", priority=1, spec=make.mig("3g.40gb"))
    life.run()
    assert life.running() == {"small": 4, "large": 1}
    assert len(life.evicted) == 3  # the last four slices hold only three


def test_another_namespaces_mps_daemon_has_to_go_whole(stage, life):
    stage.node("n", "h100:1")
    life.add("theirs", "a", 3, spec=make.mps(10))
    settled(stage, life)
    life.add("ours", "b", priority=1, spec=make.mps(10))
    life.run()
    assert (life.evicted, life.running()) == (["theirs"] * 3, {"ours": 1})


def test_pods_with_no_gpu_go_where_cpu_is_short(stage, life):
    stage.node("n", "t4:1", cpu="8")
    life.add("batch", claim=None, cpu="6", nodeName="n")
    life.add("tiny", claim=None, cpu="1", nodeName="n")
    settled(stage, life)
    life.add("train", priority=1, cpu="4", terminationGracePeriodSeconds=1)
    stage.run(0.5)
    (pod,) = life.pods("train").values()
    assert pod["status"]["nominatedNodeName"] == "n"
    life.run()
    assert (life.evicted, life.running()) == (["batch"], {"tiny": 1, "train": 1})


def test_the_pod_that_repels_the_claimant_goes_and_stays_away(stage, life):
    stage.node("n", "t4:2")
    life.add("rival", affinity=make.apart("high"), terminationGracePeriodSeconds=5)
    settled(stage, life)
    life.add("high", priority=1)
    life.run(30)
    assert (life.evicted, life.running()) == (["rival"], {"high": 1})


def test_the_peer_that_the_claimant_needs_is_spared(stage, life):
    stage.node("n", "t4:2")
    life.add("other", priority=1, owned=False)
    life.add("peer")
    settled(stage, life)
    life.add("high", priority=2, affinity={"podAffinity": make.apart("peer")["podAntiAffinity"]})
    life.run()
    assert (life.evicted, life.running()) == (["other"], {"peer": 1, "high": 1})


def test_a_team_at_its_limit_preempts_its_own_for_budget(stage, life):
    stage.node("n", "t4:4")
    life.budget("a", limit="30Gi")
    life.add("low", "a", 2)
    settled(stage, life)
    life.add("high", "a", priority=1)
    life.run(30)
    assert (life.evicted, life.running()) == (["low"], {"low": 1, "high": 1})


def test_pods_that_share_a_claim_go_together_and_their_replacements_let_it_be_freed(stage, life):
    stage.node("n")
    life.add("low", replicas=2, claim="shared", terminationGracePeriodSeconds=5)
    settled(stage, life)
    life.add("high", priority=1)
    life.run(30)
    assert (life.evicted, life.running()) == (["low"] * 2, {"high": 1})


def test_many_claimants_wait_for_their_victims_side_by_side(stage, life):
    stage.node("n", "h100:2")
    life.budget("b", guaranteed="160Gi")
    share = make.mps(20, scope="Cluster")
    life.add("lent", "a", 10, spec=share, terminationGracePeriodSeconds=30)
    settled(stage, life)
    life.add("own", "b", 6, spec=share)
    life.run(3)
    assert life.reason("own") == "MakingRoom"
    life.run(30)
    assert (len(life.evicted), life.running()) == (6, {"lent": 4, "own": 6})


def test_a_claimant_does_not_wait_for_a_later_ones_victim_on_its_gpu(stage, life):
    stage.node("n")
    life.add("low", replicas=2, spec=HALF, terminationGracePeriodSeconds=30)
    settled(stage, life)
    for app in ("first", "second"):
        life.add(app, priority=1, spec=HALF)
        life.run(17)
    assert life.running() == {"first": 1}
    life.run(17)
    assert life.running() == {"first": 1, "second": 1}


def test_a_borrower_keeps_its_guarantee_where_another_victim_will_do(stage, life):
    stage.node("n", "t4:5")
    life.budget("a", guaranteed="60Gi")
    life.budget("b", guaranteed="15Gi")
    life.add("small", "a", priority=9, owned=False)
    life.add("large", "a", request={"count": 4})
    settled(stage, life)
    life.add("own", "b")
    life.run()
    assert life.evicted == ["small"]


def test_a_borrower_loses_more_than_it_borrowed_only_if_its_guarantee_fits_elsewhere(stage, life):
    stage.node("n", "h100:2")
    life.budget("a", guaranteed="80Gi")
    life.budget("b", guaranteed="80Gi")
    life.add("spread", "a", 4, spec=make.mps(30) | {"placement": "Spread"})
    settled(stage, life)
    life.add("whole", "b")
    life.run(30)
    assert (life.evicted, life.running()) == (["spread"] * 2, {"spread": 3, "whole": 1})


def test_two_guarantees_that_cannot_share_one_gpu_do_not_evict_each_other(stage, life):
    stage.node("n", "h100:1")
    life.budget("a", guaranteed="40Gi")
    life.budget("b", guaranteed="40Gi")
    life.add("mps", "a", 4, spec=make.mps(25))
    settled(stage, life)
    life.add("seats", "b", 4, spec=make.seats(4))
    life.run(60)
    assert (life.evicted, life.status("b")["GuaranteeMet"]["status"]) == ([], "False")


def test_two_teams_do_not_reclaim_and_preempt_one_gpu_in_turn(stage, life):
    stage.node("n", "h100:1")
    for team in "ab":
        life.budget(team, guaranteed="40Gi")
        life.add(f"{team}-whole", team, priority=1)
    settled(stage, life)
    for team in "ab":
        life.add(f"{team}-half", team, spec=make.mps(50))
    life.run(30)
    stage.lead()
    life.run(60)
    assert (life.evicted, life.running()) == (["a-whole"], {"b-half": 1})


def test_what_a_guarantee_has_won_still_gives_way_to_a_higher_priority_of_its_size(stage, life):
    stage.node("n")
    life.budget("b", guaranteed="15Gi")
    life.add("lent", "a")
    settled(stage, life)
    for app, priority in (("low", 0), ("high", 1)):
        life.add(app, "b", priority=priority)
        life.run()
    assert (life.evicted, life.running()) == (["lent", "low"], {"high": 1})


def test_min_runtime_delays_a_reclaim(stage, life):
    stage.node("n")
    life.budget("a", minRuntime="2m")
    life.budget("b", guaranteed="15Gi")
    life.add("lent", "a")
    settled(stage, life)
    life.add("own", "b")
    life.run(110)
    assert life.evicted == []
    assert (
        "have not run long enough yet; the first has at 2026-01-01 00:02"
        in life.condition("own")["message"]
    )
    life.run(12)
    assert life.running() == {"own": 1}


def test_borrowers_are_levelled_after_ten_minutes_and_then_left_alone(stage, life):
    stage.node("n", "t4:5")
    life.budget("a")
    life.budget("b")
    life.add("first", "a", 5, priority=10**6)
    settled(stage, life)
    life.add("second", "b", 5)
    life.run(580, tick=5)
    assert life.evicted == []
    life.run(3000, tick=5)
    assert (life.evicted, life.running()) == (["first"] * 2, {"first": 3, "second": 2})
    assert "Rebalanced" in life.events("first")


def fragmented(stage, life, **recipe):
    stage.node("n", "t4:2")
    life.add("half", replicas=2, spec=HALF | {"placement": "Spread"}, **recipe)
    settled(stage, life)


@pytest.mark.parametrize(
    ("tuning", "recipe", "moves"),
    [
        (Tuning(), {"notes": MOVABLE}, 1),
        (Tuning(preemption=False), {"notes": MOVABLE}, 1),
        (Tuning(movable_by_default=True), {}, 1),
        (Tuning(), {}, 0),
        (Tuning(), {"notes": MOVABLE, "owned": False}, 0),
        (Tuning(movable_by_default=True), {"notes": {"movable": "false"}}, 0),
    ],
)
def test_only_movable_pods_are_moved_and_only_for_one_that_waits(
    stage, life, tuning, recipe, moves
):
    stage.tuning = tuning
    fragmented(stage, life, **recipe)
    life.run(30)
    assert life.evicted == []
    life.add("whole")
    life.run(30)
    assert life.evicted == ["half"] * moves
    assert life.running() == {"half": 2} | ({"whole": 1} if moves else {})


def test_a_move_comes_before_a_preemption(stage, life):
    stage.node("other")
    life.add("low", priority=-1)
    settled(stage, life)
    fragmented(stage, life, notes=MOVABLE)
    life.add("whole")
    life.run()
    assert (life.evicted, life.running()) == (["half"], {"low": 1, "half": 2, "whole": 1})


def test_a_pod_that_would_not_fit_elsewhere_is_not_moved(stage, life):
    stage.node("n", "t4:2")
    for index in (0, 1):
        life.add("pinned", spec=HALF | make.on_index(index), notes=MOVABLE)
    settled(stage, life)
    life.add("whole")
    life.run(30)
    assert life.evicted == []


def test_the_room_for_a_moved_pod_is_kept_from_others(stage, life):
    fragmented(stage, life, notes=MOVABLE)

    def evict_and_intrude(key, grace_seconds):
        life.add("intruder", spec=HALF)
        evict(key, grace_seconds)

    evict, stage.api.end_pod = stage.api.end_pod, evict_and_intrude
    life.add("whole")
    life.run(30)
    assert life.running() == {"half": 2, "whole": 1}


def test_a_hold_is_stored_before_any_eviction_and_outlives_the_leader(stage, life):
    stage.node("n", "t4:2")
    life.budget("b", guaranteed="30Gi")
    life.add("quick", "a")
    life.add("slow", "a", terminationGracePeriodSeconds=60)
    settled(stage, life)
    life.add("own", "b", request={"count": 2})
    life.run()
    real = [w for w in stage.api.writes if w.has("/Hold") or w.has('"dryRun": []')]
    assert [write.subresource for write in real][:1] == ["status"]
    assert "slow" not in json.dumps(life.pods("own"))
    stage.tuning = Tuning(preemption=False)  # so that only the stored hold can keep the room
    stage.lead()
    life.run(60)
    assert (sorted(life.evicted), life.running()) == (["quick", "slow"], {"own": 1})
    assert hold_of(life, "own")["status"] == "False"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_hold_of_each_version_is_read(stage, life, version):
    stage.node("n")
    found = stage.api.objects["gpunodes"]["n"]["status"]["gpus"][0]["name"]
    sample = Path(__file__).parents[2] / f"fixtures/hold-v{version}.json"
    record = sample.read_text().replace("GPU", found)
    life.add("older")
    life.add("holder")
    hold = {"type": f"{make.GROUP}/Hold", "status": "True", "reason": "Eviction", "message": record}
    stage.api.patch("pods", "team/holder-1", {"status": {"conditions": [hold]}})
    settled(stage, life)
    assert life.running() == {"holder": 1}


def test_a_hold_ends_with_its_pod(stage, life):
    stage.node("n")
    life.add("low", terminationGracePeriodSeconds=3)
    settled(stage, life)
    life.add("high", priority=1)
    life.run(1)
    life.end(*life.pods("high"))
    life.run(10)
    assert (life.evicted, life.running()) == (["low"], {"low": 1})


def test_a_hold_yields_to_a_better_claimant(stage, life):
    stage.node("n")
    life.add("low", terminationGracePeriodSeconds=20)
    settled(stage, life)
    life.add("middle", priority=1)
    life.run()
    life.add("high", priority=2)
    life.run(30)
    assert (life.evicted, life.running()) == (["low"], {"high": 1})


def test_a_hold_under_a_pod_that_never_ends_expires_and_moves_on(stage, life):
    for name in "ab":
        stage.node(name)
    life.add("other", priority=1)
    life.add("stuck")
    settled(stage, life)
    life.add("high", priority=2)
    stage.run(1)
    life.ends_at = dict.fromkeys(life.ends_at, float("inf"))
    life.run(55)
    assert life.evicted == ["stuck"]
    life.run(60)
    assert (life.evicted, life.running()) == (["stuck", "other"], {"high": 1})


def test_a_claimant_that_is_never_bound_evicts_ever_more_rarely(stage, life):
    stage.node("n")
    life.add("low")
    settled(stage, life)
    life.add("high", priority=1)
    (key,) = life.pods("high")
    failure = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "no",
    }
    stage.api.patch("pods", key, {"status": {"conditions": [failure]}})
    life.unschedulable = {key}
    life.run(200, tick=2)
    assert (
        "was then not bound, so no more are evicted for it until"
        in life.condition("high")["message"]
    )
    stage.lead()
    life.run(90, tick=2)
    assert (life.evicted, life.running()) == (["low"], {"low": 1})
    life.run(1200, tick=2)
    assert (life.evicted, life.running()) == (["low"] * 2, {"low": 1})
    life.unschedulable = set()
    life.run(600, tick=2)
    assert (life.evicted, life.running()) == (["low"] * 3, {"high": 1})


def test_nobody_goes_unless_the_api_server_would_let_all_go(stage, life):
    async def refuse(write):
        if write.subresource == "eviction" and "kept" in write.key:
            raise DisruptionBudgetError(429, "by a budget")

    stage.node("n", "t4:2")
    life.add("kept")
    life.add("free")
    settled(stage, life)
    stage.api.before_write = refuse
    life.add("high", priority=1, request={"count": 2})
    life.run(20)
    assert (life.evicted, life.reason("high")) == ([], "EvictionBlocked")
    stage.api.before_write = None
    life.run(20)
    assert life.running() == {"high": 1}


def test_a_starving_pod_outlasts_pods_that_run_for_hours(stage, life):
    stage.node("n", "t4:2")
    life.add("long")
    settled(stage, life)
    life.add("large", request={"count": 2})
    life.run(590, tick=10)
    life.add("early")
    life.run(20)
    life.end(*life.pods("early"))
    life.add("late")
    life.run(20)
    assert (life.running(), life.reason("late")) == ({"long": 1}, "Held")
    assert "GPUs on n are held for it" in life.condition("large")["message"]
    # Both GPUs are always taken again, each for an hour, and never come free together.
    for _ in range(48):
        life.run(1800, tick=20)
        if "large" in life.running():
            break
        life.end(next(iter(life.pods(running=True))))
        life.add("later")
    assert (life.running(), life.evicted) == ({"large": 1}, [])


def test_a_teams_small_pods_cannot_starve_its_large_one_of_budget(stage, life):
    stage.node("n", "t4:8")
    life.budget("a", limit="30Gi")
    life.add("small", "a", 2)
    settled(stage, life)
    life.add("large", "a", request={"count": 2})
    life.run(610, tick=10)
    life.add("other", "b", 6)
    for key in life.pods("small"):
        life.end(key)
        life.add("small", "a")
        life.run()
    assert life.running() == {"large": 1, "other": 6}


def test_budget_that_victims_give_up_is_not_taken_by_a_pod_that_has_waited_long(stage, life):
    stage.node("n", "h100:4")
    life.budget("team", limit="160Gi")
    stage.tuning = Tuning(hold_after_seconds=5)
    life.add("quick", terminationGracePeriodSeconds=1)
    life.add("slow", terminationGracePeriodSeconds=20)
    settled(stage, life)
    life.add("patient")
    life.run(10)
    life.add("urgent", priority=9, request={"count": 2})
    life.run(30)
    assert (sorted(life.evicted), life.running()) == (["quick", "slow"], {"urgent": 1})


@pytest.fixture
def hurried(monkeypatch):
    """As in a large cluster, only the best-ranked nodes are searched."""
    monkeypatch.setattr(search, "_EFFORT", 0)
    monkeypatch.setattr(search, "_LEAST_EFFORT", 0)


@pytest.mark.parametrize("namespace", ["team", "borrower"])
def test_a_node_is_ranked_by_the_pods_that_may_go(stage, life, hurried, namespace):
    life.budget("team", guaranteed="160Gi")
    stage.lead()
    stage.node("n0", "h100:1")
    life.add("whole", namespace)
    life.run()
    stage.node("n1", "h100:2")
    life.add("important", priority=9)
    life.run()
    life.add("half", namespace, replicas=2, spec=HALF)
    life.run()
    life.add("urgent", priority=9)
    life.run()
    assert life.evicted == ["whole"]


@pytest.mark.parametrize("count", [1, 2])
def test_gpus_that_are_held_for_others_do_not_pass_for_cheap_ones(stage, life, hurried, count):
    slow = {"owned": False, "terminationGracePeriodSeconds": 100}
    stage.lead()
    for name in ("n0", "n1"):
        stage.node(name, f"h100:{2 * count}")
        life.add("whole", replicas=count, **slow)
        life.run()
        life.add("half", replicas=2 * count, spec=HALF, **slow)
        life.run()
    for _ in range(2):
        life.add("urgent", priority=9, request={"count": count})
        life.run()
    assert life.evicted == ["whole"] * 2 * count


def test_a_gangs_later_members_look_beyond_the_node_of_its_first(stage, life, hurried):
    stage.lead()
    for name in ("n0", "n1"):
        stage.node(name, "h100:2")
        life.add("whole")
        life.run()
        life.add("half", replicas=2, spec=HALF)
        life.run()
    life.add("gang", replicas=2, priority=9, notes={"gang-size": "2"})
    life.run()
    assert life.evicted == ["whole", "whole"]


def test_in_a_backlog_all_get_a_reason_and_the_first_learn_who_has_the_room(
    stage, life, monkeypatch
):
    monkeypatch.setattr(cycle, "_MAX_WITH_OCCUPANTS", 1)
    stage.node("n", "t4:1")
    life.add("holder", spec=make.mps(90))
    settled(stage, life)
    apps = [f"wants{percent}" for percent in range(20, 60)]
    for percent, app in enumerate(apps, 20):
        life.add(app, spec=make.mps(percent))
    life.run()
    assert {life.reason(app) for app in apps} == {"NoRoom"}
    assert 0 < sum("taken by holder" in life.condition(app)["message"] for app in apps) < len(apps)
    life.add("later", spec=make.mps(70))
    life.run()
    assert "taken by holder" in life.condition("later")["message"]


def test_a_victim_with_no_mps_neighbours_goes_first_though_it_has_a_little_more_to_lose(life):
    life.stage.node("a", "h100:2")
    life.stage.lead()
    life.add("alone", spec=make.on_index(0) | make.mps(memory="50Gi"))
    life.add("server", spec=make.on_index(1) | make.mps(memory="30Gi"), priority=100)
    life.add("beside-it", spec=make.on_index(1) | make.mps(memory="45Gi"))
    life.run()
    life.run(6000, tick=100)
    life.add("urgent", spec=make.mps(memory="40Gi"), priority=50)
    life.run()
    assert life.evicted == ["alone"]
