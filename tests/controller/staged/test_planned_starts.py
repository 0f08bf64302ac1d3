"""A waiting workload is told when it starts, and others use its room until then."""

from pathlib import Path

import pytest

from controller.scheduler.state import Tuning
from gpu_core import names
from gpu_core.api import hold
from gpu_core.k8s.pod import Pod
from tests.support import make
from tests.support.staged_cloud import StagedCloud, shape

MINUTE = 60


def job(minutes=None, gpus=1, gang=None, **recipe):
    """A pod that runs until its limit, and is not replaced."""
    notes = {"max-runtime": f"{minutes}m"} if minutes else {}
    notes |= {"gang-size": str(gang)} if gang else {}
    labels = {f"{make.GROUP}/gang": "gang"} if gang else {}
    return {"notes": notes, "labels": labels, "request": {"count": gpus}, "owned": False, **recipe}


def on(node):
    return {"nodeSelector": {names.HOSTNAME: node}}


def told(life, app):
    """The planned start in the status of the app's first pod that waits."""
    pod = Pod.model_validate(next(iter(life.pods(app, running=False).values())))
    record = hold.read(pod)
    return record.until if record and record.purpose == hold.PLANNED else None


def minutes_until(life, moment):
    return (moment - life.stage.wall()).total_seconds() / MINUTE


def run_until(life, moment):
    life.run((moment - life.stage.wall()).total_seconds(), tick=10)


def arrive(life, app, namespace="team", replicas=1, **recipe):
    life.add(app, namespace, replicas, **job(**recipe))
    life.run(4)


@pytest.fixture
def planned(life):
    """One of two GPUs is in use for 20 minutes, and `large` waits for both."""
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=20)
    arrive(life, "large", minutes=10, gpus=2)
    return told(life, "large")


def test_it_is_told_its_start_and_starts_by_then(life, planned):
    assert 20 < minutes_until(life, planned) < 23
    text = f"it starts by {planned:%H:%M} UTC on {planned:%Y-%m-%d} at the latest, unless a higher"
    assert text in life.condition("large")["message"]
    run_until(life, planned)
    assert (life.running(), life.evicted) == ({"large": 1}, [])


@pytest.mark.parametrize("namespace", ["team", "other"])
def test_only_pods_that_end_before_it_run_in_its_room(life, planned, namespace):
    arrive(life, "endless", namespace)
    arrive(life, "long", namespace, minutes=30)
    assert life.running() == {"first": 1}
    assert life.reason("long") == "Held"
    assert "only for pods whose time limits end before" in life.condition("long")["message"]
    arrive(life, "short", namespace, 3, minutes=7)
    assert life.running() == {"first": 1, "short": 1}
    run_until(life, planned)
    assert (life.running(), life.timed_out.count("short")) == ({"large": 1}, 2)


def test_a_long_grace_period_counts_as_time_in_the_room(life, planned):
    arrive(life, "slow", minutes=15, terminationGracePeriodSeconds=600)
    assert life.running() == {"first": 1}


def test_starts_are_planned_one_after_another(life, planned):
    arrive(life, "second", minutes=30)
    arrive(life, "third", minutes=30)
    later = told(life, "second")
    assert later == told(life, "third")
    assert 10 < (later - planned).total_seconds() / MINUTE < 14
    run_until(life, later)
    assert life.running() == {"second": 1, "third": 1}


def test_it_starts_as_soon_as_the_pods_in_its_way_have_ended(life, planned):
    life.finish(*life.pods("first"))
    life.run(3)
    assert life.running() == {"large": 1}
    assert not life.stage.leader.cache.state.timetable


def test_its_start_is_brought_forward_when_the_last_pod_in_its_way_ends_early(life):
    life.stage.node("n", "h100:3")
    life.stage.lead()
    arrive(life, "first", minutes=20)
    arrive(life, "generous", minutes=120)
    arrive(life, "large", minutes=10, gpus=3)
    assert minutes_until(life, told(life, "large")) > 120
    life.finish(*life.pods("generous"))
    life.run(15)
    assert minutes_until(life, told(life, "large")) < 23


def test_its_room_is_free_again_once_it_is_deleted(life, planned):
    arrive(life, "endless")
    life.delete(*life.pods("large"), 0)
    life.run(5)
    assert life.running() == {"first": 1, "endless": 1}


def test_a_new_leader_keeps_the_start(life, planned):
    life.add("endless", **job())
    life.stage.lead()
    life.run(5)
    assert (life.running(), told(life, "large")) == ({"first": 1}, planned)
    run_until(life, planned)
    assert life.running() == {"large": 1}


def test_a_gang_is_planned_as_one(life):
    for name in "ab":
        life.stage.node(name, "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=10, gpus=2)
    arrive(life, "gang", replicas=4, minutes=10, gang=4)
    planned = told(life, "gang")
    arrive(life, "endless", replicas=2)
    life.stage.lead()
    arrive(life, "short", replicas=2, minutes=5)
    assert life.running() == {"first": 1, "short": 2}
    run_until(life, planned)
    assert life.running() == {"gang": 4}


def test_shares_of_a_gpu_are_planned_for(life):
    life.stage.node("n", "h100:1")
    life.stage.lead()
    arrive(life, "first", minutes=10, spec=make.mps(50, "30Gi"))
    arrive(life, "wide", minutes=10, spec=make.mps(80, "30Gi"))
    planned = told(life, "wide")
    arrive(life, "too-wide", spec=make.mps(30, "10Gi"))
    arrive(life, "short", minutes=5, spec=make.mps(30, "10Gi"))
    assert life.running() == {"first": 1, "short": 1}
    run_until(life, planned)
    assert life.running() == {"wide": 1}


def test_a_start_under_a_limit_keeps_its_part_of_the_budget(life):
    life.stage.node("a", "h100:2")
    life.stage.node("b", "h100:2")
    life.budget("team", limit="160Gi")
    life.stage.lead()
    arrive(life, "first", minutes=20)
    arrive(life, "large", minutes=10, gpus=2)
    planned = told(life, "large")
    arrive(life, "endless")
    arrive(life, "short", minutes=5)
    assert life.running() == {"first": 1, "short": 1}
    run_until(life, planned)
    assert life.running() == {"large": 1}


def test_a_pod_that_would_keep_a_shared_claim_past_the_start_waits(life):
    life.stage.node("n", "h100:2")
    life.stage.lead()
    shared = {"spec": make.seats(4), "claim": "shared"}
    arrive(life, "first", minutes=20, **shared)
    arrive(life, "large", minutes=10, gpus=2)
    planned = told(life, "large")
    arrive(life, "long", minutes=60, **shared)
    arrive(life, "short", minutes=5, **shared)
    assert (life.running(), life.reason("long")) == ({"first": 1, "short": 1}, "Held")
    run_until(life, planned)
    assert life.running() == {"large": 1}


def test_a_pod_that_comes_to_share_its_waiting_claim_does_not_delay_it(life):
    life.stage.node("n", "h100:1")
    life.stage.lead()
    arrive(life, "first", minutes=5, spec=make.seats(2))
    arrive(life, "endless", spec=make.seats(2))
    shared = {"minutes": 10, "spec": make.seats(2), "claim": "shared"}
    arrive(life, "early", **shared)
    planned = told(life, "early")
    arrive(life, "late", **shared)
    life.stage.lead()
    run_until(life, planned)
    assert life.running() == {"endless": 1, "early": 1}


def test_a_pod_that_starts_early_on_another_node_keeps_no_planned_pod_from_it(life):
    life.stage.node("a", "h100:1")
    life.stage.node("b", "h100:2")
    life.stage.lead()
    term = {"labelSelector": {"matchLabels": {"app": "shy"}}, "topologyKey": names.HOSTNAME}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    arrive(life, "first", minutes=10, **on("a"))
    arrive(life, "second", minutes=20, gpus=2, **on("b"))
    arrive(life, "shy", minutes=60)
    arrive(life, "apart", minutes=10, affinity=apart, **on("b"))
    planned = told(life, "apart")
    life.finish(*life.pods("second"))
    run_until(life, planned)
    assert "Granted" in life.events("apart")
    assert life.running()["shy"] == 1


def under_a_limit(life, **first):
    """`large` waits only for the part of the budget that `first` has, on another node."""
    life.budget("team", limit="160Gi")
    life.stage.lead()
    life.add("first", **job(20) | first)
    life.run(4)
    life.stage.node("b", "h100:2")
    arrive(life, "large", minutes=10, gpus=2, **on("b"))
    return told(life, "large")


def test_a_pod_that_would_keep_a_shared_claims_budget_past_the_start_waits(life):
    life.stage.node("a", "h100:1")
    planned = under_a_limit(life, claim="shared")
    arrive(life, "long", minutes=60, claim="shared")
    arrive(life, "short", minutes=5, claim="shared")
    assert (life.running(), life.reason("long")) == ({"first": 1, "short": 1}, "Held")
    assert told(life, "large") == planned
    life.delete(*life.pods("large"), 0)
    life.run(5)
    assert life.running() == {"first": 1, "short": 1, "long": 1}


def test_a_pod_is_not_moved_if_its_replacement_would_keep_the_budget_past_the_start(life):
    life.stage.node("a", "h100:2")
    planned = under_a_limit(life, notes={"max-runtime": "20m", "movable": "true"}, owned=True)
    life.stage.node("c", "h100:1")
    life.run(7 * MINUTE, tick=20)
    arrive(life, "pair", "other", gpus=2, **on("a"))
    life.run(10)
    assert (life.evicted, told(life, "large")) == ([], planned)
    life.delete(*life.pods("large"), 0)
    life.run(20)
    assert (life.evicted, life.running()) == (["first"], {"first": 1, "pair": 1})


def test_a_pod_is_not_moved_to_a_gpu_whose_cost_would_keep_the_gang_out(life):
    life.budget("team", limit="200Gi")
    life.stage.node("small", "l4:2")
    life.stage.lead()
    life.add("first", notes={"movable": "true", "max-runtime": "20m"})
    life.run(4)
    life.stage.node("large", "h100:2")
    arrive(life, "gang", replicas=3, minutes=10, gang=3)
    assert life.evicted == []
    run_until(life, told(life, "gang"))
    assert life.running()["gang"] == 3


def test_those_that_wait_for_their_teams_limit_keep_no_idle_gpu_from_others(life):
    life.budget("team", limit="320Gi")
    life.stage.node("z", "h100:4")
    life.stage.lead()
    arrive(life, "first", minutes=600, gpus=4)
    life.stage.node("b", "h100:4")
    arrive(life, "endless", "other")
    arrive(life, "next", replicas=4, minutes=600, gpus=2)
    arrive(life, "endless", "other", 3)
    assert told(life, "next")
    assert life.running() == {"first": 1, "endless": 4}


@pytest.mark.parametrize("nodes", [{"n": "h100:3"}, {"b": "h100:1", "n": "h100:2"}])
def test_a_pod_for_which_room_is_being_made_does_not_take_planned_room_instead(life, nodes):
    life.budget("other")
    for name, gpus in nodes.items():
        life.stage.node(name, gpus)
    life.stage.lead()
    arrive(life, "low", "other", terminationGracePeriodSeconds=30, **on(min(nodes)))
    arrive(life, "first", minutes=20)
    arrive(life, "large", minutes=10, gpus=2)
    planned = told(life, "large")
    arrive(life, "high", "other", priority=1)
    assert (life.evicted, life.running()) == (["low"], {"first": 1})
    life.run(40, tick=2)
    assert (life.running(), told(life, "large")) == ({"first": 1, "high": 1}, planned)


def test_another_teams_priority_does_not_keep_a_shared_claim_past_the_start(life):
    life.budget("other")
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", "other", minutes=20, claim="shared")
    arrive(life, "large", minutes=10, gpus=2)
    planned = told(life, "large")
    arrive(life, "high", "other", priority=1, claim="shared")
    life.run(2 * MINUTE, tick=5)
    assert (life.running(), told(life, "large")) == ({"first": 1}, planned)
    assert life.reason("high") == "Held"


@pytest.mark.parametrize(
    ("limit", "recipe"), [(None, {}), (None, {"affinity": make.apart("next")}), ("160Gi", {})]
)
def test_it_goes_ahead_under_a_later_hold_against_starvation(life, limit, recipe):
    if limit:
        life.budget("team", limit=limit)
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=12)
    arrive(life, "endless")
    arrive(life, "next", minutes=10)
    arrive(life, "starving", gpus=2, **recipe)
    planned = told(life, "next")
    life.run(11 * MINUTE, tick=10)
    assert "held for it as pods end" in life.condition("starving")["message"]
    run_until(life, planned)
    assert life.running() == {"endless": 1, "next": 1}


def test_a_gang_keeps_its_start_while_others_start_around_it(life):
    life.stage.node("n", "h100:4")
    life.stage.lead()
    arrive(life, "first", minutes=20, spec=make.seats(4), claim="shared")
    arrive(life, "gang", replicas=4, minutes=10, gang=4)
    planned, seen = told(life, "gang"), set()
    life.on_tick = lambda: seen.add((told(life, "gang"), life.reason("gang")))
    life.add("joiner", replicas=2, **job(1, spec=make.seats(4), claim="shared"))
    life.add("short", replicas=9, **job(1))
    life.run(3 * MINUTE, tick=2)
    assert seen == {(planned, "NoRoom")}


def test_a_gang_that_is_held_for_a_start_gets_new_nodes(life):
    cloud = StagedCloud(life, shape("h100x4"))
    cloud.add_serving("n", "h100x4")
    life.stage.lead()
    arrive(life, "first", minutes=60)
    arrive(life, "large", minutes=10, gpus=4, **on("n"))
    arrive(life, "gang", replicas=2, gang=2)
    life.run(MINUTE, tick=2)
    assert (life.running(), cloud.bought) == ({"first": 1, "gang": 2}, ["h100x4"])


def test_no_node_is_bought_for_a_pod_whose_budget_is_planned_for_another(life):
    cloud = StagedCloud(life, shape("h100x1"))
    cloud.add_serving("n", "h100x2")
    life.budget("team", limit="160Gi")
    life.stage.lead()
    arrive(life, "first", minutes=60)
    arrive(life, "large", minutes=10, gpus=2)
    arrive(life, "endless")
    life.run(MINUTE, tick=2)
    assert (life.running(), cloud.bought) == ({"first": 1}, [])


def test_pods_with_planned_starts_still_get_all_the_nodes_that_their_limit_allows(life):
    cloud = StagedCloud(life, shape("h100x1"))
    cloud.add_serving("n", "h100x1")
    life.budget("team", limit="240Gi")
    life.stage.lead()
    arrive(life, "jobs", replicas=4, minutes=60)
    life.run(40, tick=2)
    assert (life.running(), cloud.bought) == ({"jobs": 3}, ["h100x1"] * 2)


def test_a_start_that_was_too_far_ahead_is_planned_once_it_is_near_enough(life):
    life.stage.tuning = Tuning(hold_after_seconds=10**6)
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=48 * 60 + 30)
    arrive(life, "large", gpus=2)
    assert "starts are planned 2d ahead" in life.condition("large")["message"]
    life.run(61 * MINUTE, tick=20)
    assert told(life, "large")


def test_a_pod_that_cannot_be_bound_keeps_no_room_and_is_not_told_that_others_come_first(life):
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=20)
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}
    arrive(life, "large", minutes=10, gpus=2, volumes=[volume])
    arrive(life, "endless")
    assert life.running() == {"first": 1, "endless": 1}
    assert "come first" not in life.condition("large")["message"]


def test_room_is_not_planned_again_for_a_pod_that_its_scheduler_has_not_bound(life, planned):
    (key,) = life.pods("large")
    life.unschedulable.add(key)
    failure = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    life.api.patch("pods", key, {"status": {"conditions": [failure]}})
    life.finish(*life.pods("first"))
    arrive(life, "second", minutes=60)
    life.run(3 * MINUTE, tick=10)
    arrive(life, "endless")
    assert life.running() == {"second": 1, "endless": 1}


@pytest.mark.parametrize("second", ["team", "rival"])
def test_two_that_only_a_smaller_gpu_would_keep_in_their_guarantees_keep_their_order(life, second):
    life.stage.node("n", "h100:1,l4:3")
    life.stage.tuning = Tuning(preemption=False)
    for team in ("team", "rival"):
        life.budget(team, guaranteed="30Gi")
    life.stage.lead()
    arrive(life, "endless", "own", 3)
    arrive(life, "first", "own", minutes=20)
    arrive(life, "one", minutes=10)
    planned = told(life, "one")
    arrive(life, "two", second, minutes=10)
    later, seen = told(life, "two"), set()
    life.on_tick = lambda: seen.add((told(life, "one"), told(life, "two")))
    life.run(10)
    assert seen == {(planned, later)}
    assert planned < later


def test_a_higher_priority_of_its_own_team_goes_first_and_it_is_told_again(life, planned):
    arrive(life, "urgent", minutes=60, priority=10)
    assert life.running() == {"first": 1, "urgent": 1}
    assert 60 < minutes_until(life, told(life, "large")) < 63


def test_a_guarantee_goes_first_and_another_teams_priority_does_not(life, planned):
    life.budget("rival")
    life.budget("own", guaranteed="80Gi")
    arrive(life, "pushy", "rival", priority=1000)
    assert told(life, "large") == planned
    arrive(life, "owed", "own")
    assert life.running() == {"first": 1, "owed": 1}
    assert told(life, "large") is None
    assert "a pod of another team has no time limit" in life.condition("large")["message"]


def test_a_pod_with_no_limit_is_named_as_what_makes_the_start_unknown(life):
    life.stage.node("n", "h100:2")
    life.stage.lead()
    arrive(life, "first", minutes=20)
    arrive(life, "endless")
    arrive(life, "large", gpus=2)
    text = "its start is not known: pod endless-1 has no time limit"
    assert text in life.condition("large")["message"]


def test_a_start_is_taken_back_when_its_node_is_lost(life, planned):
    life.stage.node("b", "h100:2")
    arrive(life, "second", minutes=10, gpus=2)
    before = told(life, "second")
    life.kill_node("b")
    life.run(10)
    assert told(life, "second") == planned > before


def test_a_pod_that_is_stuck_past_its_limit_is_no_longer_counted_on(life, planned):
    life.dead_nodes.add("n")
    run_until(life, planned)
    life.run(7 * MINUTE, tick=10)
    assert told(life, "large") is None
    assert "pod first-0 should have ended, and has not" in life.condition("large")["message"]


def test_only_the_first_of_a_long_queue_are_planned(life):
    life.stage.node("n", "h100:4")
    life.stage.lead()
    arrive(life, "many", replicas=60, minutes=10)
    life.run(20)
    pods = [Pod.model_validate(pod) for pod in life.pods("many", running=False).values()]
    unplanned = [pod.metadata.name for pod in pods if hold.read(pod) is None]
    assert (len(pods), len(unplanned)) == (56, 24)
    last = life.stage.condition(unplanned[-1])["message"]
    assert "the workloads ahead of it come first" in last


def test_a_stored_planned_start_is_read(life):
    gpu = life.stage.node("n").gpus[0].name
    record = (Path(__file__).parents[2] / "fixtures/hold-v3.json").read_text()
    life.add("older")
    life.add("planned", **job(10))
    stored = {"type": names.HOLD_CONDITION, "status": "True", "message": record.replace("GPU", gpu)}
    life.api.patch("pods", "team/planned-1", {"status": {"conditions": [stored]}})
    life.stage.lead()
    life.run(5)
    assert life.running() == {"planned": 1}
