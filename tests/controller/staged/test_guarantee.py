"""A workload within its team's guarantee starts by its deadline, whatever borrowers do."""

import asyncio

import pytest

from controller.scheduler.preemption import plan
from controller.scheduler.state import Tuning
from tests.support import make

DAY = 86400
SLOW = {"terminationGracePeriodSeconds": DAY}
CRITICAL = 2_000_000_000


def lend(life, gpus=1, guaranteed="80Gi", **borrowers_terms):
    life.stage.node("n", f"h100:{gpus}")
    life.budget("own", guaranteed=guaranteed)
    life.budget("borrower", **borrowers_terms)
    life.stage.lead()


def start(life, app, namespace="borrower", replicas=1, **recipe):
    life.add(app, namespace, replicas, **recipe)
    life.run(3)
    assert life.running().get(app) == replicas


def is_met(life):
    return life.status("own")["GuaranteeMet"]["status"] == "True"


def seconds_until_it_runs(life, app="want", replicas=1, most=1500):
    for seconds in range(2, most, 2):
        life.run(2, tick=2)
        if life.running().get(app) == replicas:
            return seconds
    return None


def adopt(life, app, is_controller):
    owner = {"kind": "DaemonSet", "name": "d", "uid": "d", "controller": is_controller}
    for key in life.pods(app):
        life.api.patch("pods", key, {"metadata": {"ownerReferences": [owner]}})


def test_the_quickest_victim_goes_though_a_slow_one_has_less_to_lose(life):
    lend(life, gpus=2)
    start(life, "quick")
    life.run(100, tick=10)
    start(life, "slow", **SLOW)
    life.add("want", "own")
    assert (seconds_until_it_runs(life), life.evicted) == (pytest.approx(4, abs=2), ["quick"])


@pytest.mark.parametrize("kind", ["slow", "bare"])
def test_on_a_large_cluster_too_a_slow_or_bare_pod_is_not_the_first_choice(life, kind):
    life.budget("own", guaranteed="80Gi")
    for number in range(110):
        life.stage.node(f"n{number}", "h100:1")
    life.stage.lead()
    start(life, "quick")
    life.run(20, tick=10)
    life.add(kind, "borrower", 109, **(SLOW if kind == "slow" else {"owned": False}))
    life.run(6, tick=2)
    life.add("want", "own")
    life.run(6, tick=2)
    assert life.evicted == ["quick"]


def test_a_long_grace_period_is_cut_to_the_deadline(life):
    lend(life)
    start(life, "slow", **SLOW)
    life.add("want", "own")
    life.run(10)
    assert "so it has 5" in life.events("slow")["Reclaimed"]
    assert (life.reason("want"), is_met(life)) == ("MakingRoom", True)
    assert 550 < seconds_until_it_runs(life) < 590


def test_a_pod_that_is_slow_to_go_does_not_stop_a_reclaim(life):
    lend(life, gpus=2)
    start(life, "slow", "third", owned=False, **SLOW)
    start(life, "quick")
    life.delete(*life.pods("slow"))
    life.add("want", "own")
    assert (seconds_until_it_runs(life), life.evicted) == (pytest.approx(4, abs=2), ["quick"])


def test_a_pod_that_will_be_gone_in_time_is_waited_for(life):
    lend(life, gpus=2)
    start(life, "leaving", owned=False, terminationGracePeriodSeconds=300)
    start(life, "quick")
    life.delete(*life.pods("leaving"))
    life.add("want", "own")
    assert (seconds_until_it_runs(life), life.evicted) == (pytest.approx(302, abs=4), [])


@pytest.mark.parametrize("step_seconds", [0, -3600])
def test_borrowed_room_that_is_being_left_slowly_is_hurried(life, step_seconds):
    lend(life)
    start(life, "slow", owned=False, **SLOW)
    life.delete(*life.pods("slow"))
    life.run(1000, tick=100)
    life.stage.clock_step_seconds = step_seconds
    life.add("want", "own")
    assert 550 < seconds_until_it_runs(life) <= 600


def test_a_teams_slow_pod_gives_way_and_not_the_one_that_its_guarantee_covers(life):
    lend(life, gpus=2, guaranteed="80Gi")
    life.budget("borrower", guaranteed="80Gi")
    start(life, "slow", owned=False, **SLOW)
    start(life, "covered")
    life.delete(*life.pods("slow"))
    life.add("want", "own")
    assert (seconds_until_it_runs(life) <= 600, life.evicted) == (True, [])


@pytest.mark.parametrize("grace_seconds", [300, DAY])
@pytest.mark.parametrize("limit", [None, "80Gi"])
def test_a_pod_uses_its_teams_guarantee_until_it_has_gone(life, limit, grace_seconds):
    life.stage.node("a", "h100:1", {"side": "a"})
    life.stage.node("b", "h100:1", {"side": "b"})
    life.budget("own", guaranteed="80Gi", limit=limit)
    life.stage.lead()
    slow = {"owned": False, "terminationGracePeriodSeconds": grace_seconds}
    start(life, "first", "own", nodeSelector={"side": "a"}, **slow)
    start(life, "lent")
    life.delete(*life.pods("first"))
    life.add("want", "own", nodeSelector={"side": "b"})
    life.run(250, tick=10)
    assert life.evicted == []


PROTECTIONS = {
    "disruption budget": lambda life: life.protect("hog", "borrower"),
    "DaemonSet added as its controller": lambda life: adopt(life, "hog", is_controller=True),
}


@pytest.mark.parametrize("failovers", [0, 3])
@pytest.mark.parametrize("protect", PROTECTIONS)
def test_a_protection_holds_until_just_before_the_deadline(life, protect, failovers):
    lend(life, gpus=3, guaranteed="240Gi")
    start(life, "hog", replicas=3, **SLOW)
    PROTECTIONS[protect](life)
    life.add("want", "own", 3)
    for count in range(5):
        life.run(100, tick=10)
        if count < failovers:
            life.stage.lead(seconds=0)
    condition = life.status("own")["GuaranteeMet"]
    assert (life.evicted, condition["status"]) == ([], "False")
    assert "are protected, and give way at 2026-01-01 00:09:0" in condition["message"]
    assert 60 < seconds_until_it_runs(life, replicas=3) <= 100
    life.run(3)
    assert is_met(life)


def test_an_unprotected_borrower_goes_first_even_after_the_deadline(life):
    lend(life, gpus=2)
    life.stage.tuning = Tuning(preemption=False)
    life.stage.lead()
    start(life, "plain")
    life.run(100, tick=50)
    start(life, "hog")
    life.protect("hog", "borrower")
    life.add("want", "own")
    life.run(700, tick=50)
    life.stage.tuning = Tuning()
    life.stage.lead()
    life.run(5)
    assert life.evicted == ["plain"]


def test_the_deadline_runs_from_when_the_guarantee_applies(life):
    lend(life, guaranteed="0")
    start(life, "hog")
    life.protect("hog", "borrower")
    life.add("want", "own")
    life.run(3000, tick=100)
    life.api.patch("gpubudgets", "own", {"spec": {"guaranteed": {"memory": "80Gi"}}})
    assert 530 < seconds_until_it_runs(life) <= 600


def test_a_later_workload_has_a_deadline_of_its_own(life):
    lend(life, gpus=2, guaranteed="160Gi")
    start(life, "hog", replicas=2)
    life.protect("hog", "borrower")
    life.add("early", "own")
    life.run(300, tick=10)
    life.add("want", "own")
    assert 530 < seconds_until_it_runs(life) <= 600


def test_an_owner_that_is_not_the_controller_protects_nothing(life):
    lend(life)
    start(life, "hog", owned=False)
    adopt(life, "hog", is_controller=False)
    life.add("want", "own")
    assert seconds_until_it_runs(life) <= 6


def test_guaranteed_room_keeps_its_protections_for_good(life):
    """The team's two shares are partly borrowed, and one of them would fit elsewhere."""
    life.stage.node("n", "h100:1")
    life.budget("own", guaranteed="80Gi")
    life.budget("borrower", guaranteed="30Gi")
    life.stage.lead()
    start(life, "share", replicas=2, spec=make.mps(memory="20Gi", scope="Cluster"))
    life.stage.node("other", "h100:1")
    life.protect("share", "borrower")
    life.add("want", "own", nodeSelector={"kubernetes.io/hostname": "n"})
    life.run(1500, tick=50)
    assert (life.evicted, is_met(life)) == ([], False)
    assert not any(write.subresource == "eviction" for write in life.api.writes)
    life.api.delete("poddisruptionbudgets", "borrower/keep-share")
    assert seconds_until_it_runs(life) <= 6


def test_a_priority_cuts_no_grace_period_and_overrides_no_disruption_budget(life):
    lend(life, gpus=2, guaranteed="240Gi")
    start(life, "slow", "own", **SLOW)
    start(life, "kept", "own")
    life.protect("kept", "own")
    life.add("want", "own", 2, priority=1)
    life.run(2000, tick=50)
    assert (life.evicted, life.running()) == (["slow"], {"kept": 1})
    condition = life.status("own")["GuaranteeMet"]
    assert (condition["status"], "missed their deadline" in condition["message"]) == ("False", True)


def test_a_team_waits_for_its_own_slow_victim_and_does_not_take_another(life):
    lend(life, gpus=3, guaranteed="0")
    life.budget("own", limit="240Gi")
    start(life, "slow", "own", 3, **SLOW)
    life.add("want", "own", priority=1)
    life.run(2000, tick=50)
    assert life.evicted == ["slow"]


def test_room_that_is_under_way_past_the_deadline_is_not_called_met(life):
    lend(life, guaranteed="160Gi")
    life.stage.node("other", "h100:1", cpu="0")
    start(life, "slow", "own", cpu="1", **SLOW)
    life.add("want", "own", cpu="1", priority=1)
    life.run(590, tick=10)
    assert (life.reason("want"), is_met(life)) == ("MakingRoom", True)
    life.run(20, tick=10)
    assert (life.reason("want"), is_met(life)) == ("MakingRoom", False)


def test_a_pod_too_slow_to_move_is_reclaimed_in_time(life):
    lend(life, gpus=2)
    slow = {"spec": make.mps(memory="30Gi", scope="Cluster"), "notes": {"movable": "true"}, **SLOW}
    start(life, "between", spec=make.mps(memory="40Gi", scope="Cluster"), owned=False)
    start(life, "slow", replicas=2, **slow)
    life.end(*life.pods("between"))
    life.run(3)
    life.add("want", "own")
    assert seconds_until_it_runs(life) <= 600
    assert "Moved" not in life.events("slow")


def test_min_runtime_adds_to_the_deadline(life):
    lend(life, minRuntime="10m")
    start(life, "slow", **SLOW)
    life.add("want", "own")
    assert 1100 < seconds_until_it_runs(life) <= 1200


def test_a_gang_does_not_renew_its_min_runtime_with_each_member(life):
    lend(life, gpus=2, guaranteed="160Gi", minRuntime="10m")
    start(life, "gang", replicas=2, notes={"gang-size": "2"})
    life.add("want", "own", request={"count": 2})
    life.run(300, tick=10)
    life.delete(next(iter(life.pods("gang"))))
    assert seconds_until_it_runs(life) < 310


def test_a_stream_of_new_pods_does_not_keep_min_runtime_going(life):
    life.stage.tuning = Tuning(hold_after_seconds=DAY)
    lend(life, gpus=2, guaranteed="160Gi", minRuntime="10m")
    start(life, "stream", replicas=2)
    life.add("want", "own", request={"count": 2})
    for _ in range(12):
        life.run(100, tick=10)
        for key in list(life.pods("stream", running=True))[:1]:
            life.delete(key)
    assert life.running() == {"want": 1}


def test_one_reclaimed_member_does_not_shelter_a_gang_that_borrows(life):
    lend(life, gpus=3, guaranteed="80Gi")
    life.budget("borrower", guaranteed="80Gi")
    start(life, "filler", "third", 3, owned=False)
    small = {"spec": make.mps(memory="10Gi"), "notes": {"gang-size": "2"}}
    life.add("gang", "borrower", 2, **small)
    life.run(6)
    for key in life.pods("filler"):
        life.end(key)
    life.add("gang", "borrower", 2, notes=small["notes"])
    life.run(6)
    assert life.running() == {"gang": 4}
    life.add("want", "own")
    assert seconds_until_it_runs(life) <= 6


def test_a_hold_against_starvation_gives_way_to_a_guarantee(life):
    life.stage.tuning = Tuning(hold_after_seconds=5)
    lend(life, gpus=2)
    life.budget("borrower", guaranteed="240Gi")
    start(life, "first")
    life.add("large", "borrower", request={"count": 2})
    life.run(20)
    assert "are held for it" in life.condition("large")["message"]
    life.add("want", "own")
    assert seconds_until_it_runs(life) <= 4


UNEVICTABLE = pytest.mark.parametrize("recipe", [{"kind": "DaemonSet"}, {"priority": CRITICAL}])


@UNEVICTABLE
@pytest.mark.parametrize(
    "spec", [None, make.mps(memory="1Gi", scope="Cluster") | {"placement": "Spread"}]
)
def test_what_cannot_be_evicted_borrows_only_what_nobody_is_guaranteed(life, recipe, spec):
    lend(life, gpus=4, guaranteed="240Gi")
    life.add("hog", "borrower", 4, spec=spec, **recipe)
    life.run(5)
    assert (life.running(), life.reason("hog")) == ({"hog": 1}, "BudgetLimit")
    assert "would not give back room that it borrowed" in life.condition("hog")["message"]
    life.add("want", "own", 3)
    assert (seconds_until_it_runs(life, replicas=3) <= 4, life.evicted) == (True, [])
    life.stage.node("more", "h100:1")
    life.run(5)
    assert life.running()["hog"] == 2


@UNEVICTABLE
def test_what_cannot_be_evicted_may_use_its_own_teams_guarantee(life, recipe):
    lend(life, gpus=3, guaranteed="80Gi")
    life.budget("borrower", guaranteed="160Gi")
    life.add("agent", "borrower", 3, **recipe)
    life.run(5)
    assert life.running() == {"agent": 2}


def test_what_cannot_be_evicted_does_not_shelter_reclaimed_room_beside_it(life):
    lend(life, gpus=2)
    life.budget("borrower", guaranteed="80Gi")
    start(life, "filler", "third", 2, owned=False)
    life.add("won", "borrower")
    life.run(6)
    life.end(*life.pods("filler"))
    start(life, "agent", priority=CRITICAL)
    life.add("want", "own")
    assert (seconds_until_it_runs(life) <= 6, life.evicted) == (True, ["filler", "won"])


@pytest.mark.parametrize("is_limited_by", ["budget", "nothing"])
def test_pods_on_a_dead_node_count_for_nobody(life, is_limited_by):
    life.stage.node("dying", "h100:2")
    life.budget("own", guaranteed="160Gi", limit="160Gi" if is_limited_by == "budget" else None)
    life.stage.lead()
    start(life, "want", "own", 2)
    life.stage.node("n", "h100:2")
    start(life, "lent", replicas=2)
    life.kill_node("dying")
    life.run(10)
    assert (life.running(), life.status("own")["used"]["memory"]) == ({"want": 2}, "160Gi")


def test_a_dead_node_is_not_counted_among_the_gpus_that_a_guarantee_could_have(life):
    lend(life)
    life.run(3)
    assert is_met(life)
    life.kill_node("n")
    life.run(3)
    assert life.status("own")["GuaranteeMet"]["reason"] == "Overcommitted"


@pytest.mark.parametrize("step_seconds", [-3600, -200, 200, 3600])
def test_a_clock_that_is_set_moves_no_deadline(life, step_seconds):
    lend(life)
    start(life, "hog", **SLOW)
    life.protect("hog", "borrower")
    life.add("want", "own")
    life.run(100, tick=10)
    life.stage.clock_step_seconds = step_seconds
    assert 460 < seconds_until_it_runs(life) <= 500


@pytest.mark.parametrize("step_seconds", [-3600, 3600])
def test_a_clock_that_is_set_while_a_victim_stops_costs_no_second_victim(life, step_seconds):
    lend(life, gpus=2)
    start(life, "lent", replicas=2, terminationGracePeriodSeconds=120)
    life.add("want", "own")
    life.run(10)
    life.stage.clock_step_seconds = step_seconds
    life.add("unrelated", "third", claim=None, nodeName="n")
    assert (seconds_until_it_runs(life) < 120, life.evicted) == (True, ["lent"])


def test_a_clock_that_is_set_back_does_not_stop_the_search(life):
    lend(life)
    start(life, "hog")
    life.protect("hog", "borrower")
    life.add("want", "own")
    life.run(10)
    life.stage.clock_step_seconds = -3600
    life.api.delete("poddisruptionbudgets", "borrower/keep-hog")
    assert seconds_until_it_runs(life) <= 6


@pytest.mark.parametrize("change", ["overtaken", "deleted"])
def test_a_reclaim_goes_on_when_the_first_in_line_changes_during_the_search(
    life, monkeypatch, change
):
    search, changes = plan.make_room, [change]

    def paused_search(*arguments):
        """The change comes while the search is paused, and is the last thing that happens."""
        if changes:
            if changes.pop() == "overtaken":
                life.add("a-want", "own")
                # On a real server it would be of the same second, and so first by its name.
                (key,) = life.pods("a-want")
                life.api.patch("pods", key, {"metadata": {"creationTimestamp": created}})
            else:
                life.end(min(life.pods("want")))
            until = life.stage.loop.time() + 0.2
            while life.stage.loop.time() < until:
                yield
        return (yield from search(*arguments))

    lend(life, gpus=4, guaranteed="320Gi")
    start(life, "filler", replicas=16, spec=make.mps(25))
    monkeypatch.setattr(plan, "make_room", paused_search)
    life.add("want", "own", 2)
    created = next(iter(life.pods("want").values()))["metadata"]["creationTimestamp"]
    life.stage.run(0.9)  # before any timer could have it search again
    assert len(life.evicted) == (12 if change == "overtaken" else 4)


def test_why_says_that_no_borrowed_room_would_do(life):
    lend(life)
    life.budget("borrower", guaranteed="80Gi")
    start(life, "covered")
    life.add("want", "own")
    life.run(5)
    assert "no borrowed room has been found" in life.status("own")["GuaranteeMet"]["message"]


@pytest.mark.parametrize(
    "spec", [None, make.mps(memory="4Gi", defaultPerDevicePinnedMemoryLimit={"0": "4Gi"})]
)
def test_a_token_guarantee_does_not_let_a_system_critical_pod_borrow(life, spec):
    lend(life, gpus=2, guaranteed="160Gi")
    life.budget("borrower", guaranteed="1Gi" if spec is None else "0")
    life.add("hog", "borrower", spec=spec, priority=CRITICAL)
    life.run(5)
    assert life.reason("hog") == "BudgetLimit"


def test_a_slow_api_server_takes_nothing_from_a_victims_grace_period(life):
    async def delay(write):
        if write.subresource == "eviction":
            await asyncio.sleep(4)

    lend(life, guaranteed="160Gi")
    start(life, "low", "own", terminationGracePeriodSeconds=60)
    (key,) = life.pods("low")
    life.api.before_write = delay
    life.add("want", "own", priority=1)
    life.run(12)
    assert life.api.objects["pods"][key]["metadata"]["deletionGracePeriodSeconds"] == 60


def test_a_new_leader_gives_a_slow_victim_only_the_time_that_is_left(life):
    life.stage.tuning = Tuning(preemption=False)
    lend(life)
    start(life, "slow", **SLOW)
    life.add("want", "own")
    life.run(300, tick=10)
    life.stage.tuning = Tuning()
    life.stage.lead()
    assert seconds_until_it_runs(life) <= 300
