"""A pod that asks for it is suspended in place of being evicted, and gets the same GPU back."""

import pytest

from controller.scheduler.state import Tuning
from gpu_core import names
from tests.support import make
from tests.support.staged_plugins import StagedPlugins

ASKS = {"notes": {"suspend": "true"}}
T4 = "15Gi"


@pytest.fixture
def plugins(life):
    return StagedPlugins(life)


def begin(life, gpus="t4:1", cpu="64", **budget):
    life.stage.node("n", gpus, cpu=cpu)
    life.budget("lab", **{"idle": {"after": "100s"}} | budget)
    life.stage.lead()


def end(life, app):
    for key in life.pods(app):
        life.finish(key)


def preempt(life, **recipe):
    life.add("sweep", "lab", **ASKS | recipe)
    life.run()
    life.add("urgent", "lab", priority=10, owned=False)


def put_to_sleep(life, plugins, waiting_in="other"):
    life.add("notebook", "lab", **ASKS)
    life.run()
    life.add("batch", waiting_in)
    plugins.idle("notebook")
    life.run(115)
    assert (plugins.steps("notebook"), life.running()["batch"]) == (["Suspended"], 1)


def condition(life, app, kind):
    (pod,) = life.pods(app).values()
    return next(c for c in pod["status"]["conditions"] if c["type"] == kind)


def test_a_preempted_pod_is_not_charged_and_resumes_when_the_preemptor_ends(life, plugins):
    begin(life)
    preempt(life)
    life.run(3)
    assert (plugins.steps("sweep"), life.reason("urgent")) == (["Suspending"], "MakingRoom")
    life.run(10)
    assert life.running() == {"sweep": 1, "urgent": 1}
    assert life.status("lab")["used"]["memory"] == T4
    (waiting,) = life.api.objects["gpustandings"]["lab/gpu"]["status"]["waiting"]
    assert (waiting["pod"], waiting["reason"]) == ("sweep-0", "NoRoom")
    assert condition(life, "sweep", names.POD_CONDITION)["status"] == "False"

    life.add("backlog", "lab", replicas=3)
    life.run()
    end(life, "urgent")
    life.run(10)
    assert (plugins.steps("sweep"), life.running(), life.evicted) == (["Resumed"], {"sweep": 1}, [])
    assert condition(life, "sweep", names.POD_CONDITION)["status"] == "True"
    assert {"Suspending", "Suspended", "Resumed"} <= life.events("sweep").keys()


def test_it_waits_for_its_own_gpu_and_holds_up_nobody(life, plugins):
    begin(life, "t4:2")
    life.add("neighbour", "lab", priority=10, owned=False)
    preempt(life)
    life.run(15)
    end(life, "neighbour")
    life.add("later", "lab")
    life.run(15)
    assert (plugins.steps("sweep"), life.running()["later"]) == (["Suspended"], 1)


@pytest.mark.parametrize("by", ["command", "its own work"])
def test_an_idle_pod_sleeps_until_it_wakes_and_then_has_its_teams_rights(life, plugins, by):
    life.stage.tuning = Tuning(suspend_limit_seconds=600)
    begin(life, guaranteed=T4)
    put_to_sleep(life, plugins)
    assert life.status("lab")["used"]["memory"] == "0"
    life.run(1200, tick=60)
    assert (plugins.steps("notebook"), life.evicted) == (["Suspended"], [])
    plugins.ask("notebook", "resume") if by == "command" else plugins.work("notebook")
    life.run(15)
    assert (plugins.steps("notebook"), life.evicted) == (["Resumed"], ["batch"])
    life.run(200)
    assert life.running() == {"notebook": 1}


def test_a_woken_pod_is_held_to_its_teams_limit(life, plugins):
    begin(life, "t4:2", limit=T4)
    life.add("notebook", "lab", **ASKS)
    life.run()
    plugins.ask("notebook", "suspend")
    life.add("batch", "lab", owned=False)
    life.run(10)
    plugins.ask("notebook", "resume")
    life.run(10)
    assert condition(life, "notebook", names.POD_CONDITION)["reason"] == "BudgetLimit"
    end(life, "batch")
    life.run(10)
    assert plugins.steps("notebook") == ["Resumed"]


def test_a_gpu_with_a_sleeping_pod_is_the_last_to_be_taken(life, plugins):
    begin(life, "t4:2")
    life.add("notebook", "lab")
    life.run()
    plugins.ask("notebook", "suspend")
    life.run(10)
    life.add("batch", "lab")
    plugins.work("notebook")
    life.run(10)
    assert plugins.steps("notebook") == ["Suspended"]
    plugins.ask("notebook", "resume")
    life.run(10)
    assert (plugins.steps("notebook"), life.running()["batch"]) == (["Resumed"], 1)


def test_a_pod_resumes_on_a_gpu_that_has_been_cordoned(life, plugins):
    begin(life)
    put_to_sleep(life, plugins)
    (gpu,) = life.api.objects["gpunodes"]["n"]["status"]["gpus"]
    life.api.patch("gpunodes", "n", {"spec": {"cordonedGpus": [gpu["uuid"]]}})
    end(life, "batch")
    plugins.work("notebook")
    life.run(10)
    assert plugins.steps("notebook") == ["Resumed"]


def test_a_seat_is_suspended_and_its_neighbour_runs_on(life, plugins):
    begin(life)
    life.add("neighbour", "lab", spec=make.seats(2), priority=10)
    life.add("sweep", "lab", spec=make.seats(2), **ASKS)
    life.run()
    life.add("urgent", "lab", spec=make.seats(2), priority=10, owned=False)
    life.run(10)
    assert (plugins.suspended, life.running()["urgent"]) == (["sweep"], 1)
    end(life, "urgent")
    life.run(10)
    assert (plugins.steps("sweep"), life.evicted) == (["Resumed"], [])


@pytest.mark.parametrize("source", ["budget", "parent", "size", "opted out"])
def test_who_asks(life, plugins, source):
    life.api.put("gpubudgets", make.budget("dept", ["dept"], suspend=source == "parent"))
    own = {"suspend": True} if source in ("budget", "opted out") else {}
    size = make.device_class("small", "device.driver == 'gpu.nvidia.com'")
    life.api.put("deviceclasses", make.annotated(size, suspend="true"))
    begin(life, parent="dept", **own)
    notes = {"suspend": "false"} if source == "opted out" else {}
    preempt(life, notes=notes, request={"device_class": "small"} if source == "size" else {})
    life.run(10)
    expected = ([], ["sweep"]) if source == "opted out" else (["sweep"], [])
    assert (plugins.suspended, life.evicted) == expected


@pytest.mark.parametrize(
    ("recipe", "told"),
    [
        ({"spec": make.mps(50, "4Gi")}, "under MPS"),
        ({"request": {"count": 2}}, "it has 2 GPUs"),
        ({"replicas": 2, "claim": "both"}, "it shares claim lab/both"),
        ({"replicas": 2, "notes": {"suspend": "true", "gang-size": "2"}}, "one of a gang"),
        ({}, "too little RAM"),
    ],
)
def test_one_that_cannot_be_suspended_is_told_at_its_start_and_evicted(life, plugins, recipe, told):
    begin(life, "t4:2")
    plugins.problems["sweep"] = "it has too little RAM"
    life.add("sweep", "lab", **ASKS | recipe)
    life.run()
    assert told in life.events("sweep")["CannotSuspend"]
    life.add("urgent", "lab", priority=10, request={"count": 2})
    life.run()
    assert (plugins.suspended, life.running()) == ([], {"urgent": 1})


@pytest.mark.parametrize(
    "needs",
    [{"cpu": "6"}, {"spec": make.mig("1g.10gb")}, {"affinity": make.apart("sweep")}],
    ids=["cpu", "mig", "apart"],
)
def test_it_is_evicted_where_its_gpu_alone_would_not_do(life, plugins, needs):
    begin(life, "h100:1", cpu="8")
    life.add("sweep", "lab", cpu="4", **ASKS)
    life.run()
    life.add("urgent", "lab", priority=10, **needs)
    life.run()
    assert (plugins.suspended, life.running()) == ([], {"urgent": 1})
    assert "suspending it would not do" in life.events("sweep")["Preempted"]


def test_the_idle_pod_whose_node_has_room_for_both_is_the_one_to_go(life, plugins):
    begin(life, cpu="8")
    life.add("tight", "lab", cpu="6", **ASKS)
    life.run()
    life.stage.node("roomy")
    life.add("roomy", "lab", cpu="6", **ASKS)
    life.run()
    plugins.idle("tight")
    life.run(50)
    plugins.idle("roomy")
    life.run(110)
    life.add("batch", "other", cpu="6")
    life.run(10)
    assert (plugins.suspended, life.evicted) == (["roomy"], [])


@pytest.mark.parametrize("needs", [{"cpu": "6"}, {"spec": make.mig("1g.10gb")}], ids=["cpu", "mig"])
def test_what_a_suspended_pod_keeps_yields_only_to_a_guarantee(life, plugins, needs):
    begin(life, "h100:1", cpu="8")
    life.budget("owner", guaranteed="80Gi")
    life.add("notebook", "lab", cpu="4", owned=False)
    life.run()
    plugins.ask("notebook", "suspend")
    life.run(10)
    life.add("borrower", "other", **needs)
    life.run(60)
    assert life.running() == {"notebook": 1}
    life.add("owed", "owner", **needs)
    life.run(10)
    assert (life.evicted, life.running()["owed"]) == (["notebook"], 1)


def test_a_guarantee_that_needs_only_the_gpu_leaves_a_suspended_pod_alone(life, plugins):
    begin(life)
    life.budget("owner", guaranteed=T4)
    put_to_sleep(life, plugins)
    life.add("owed", "owner")
    life.run(10)
    assert (life.evicted, plugins.steps("notebook")) == (["batch"], ["Suspended"])


@pytest.mark.parametrize("outcome", ["hang", "refuse", "fail"])
def test_whatever_suspending_comes_to_the_guarantee_is_kept(life, plugins, outcome):
    life.stage.tuning = Tuning(reclaim_deadline_seconds=100)
    begin(life)
    life.budget("owner", guaranteed=T4)
    plugins.outcomes["sweep", "Suspending"] = outcome
    life.add("sweep", "lab", terminationGracePeriodSeconds=3600, **ASKS)
    life.run()
    life.add("owed", "owner")
    life.run(100)
    assert (life.evicted, life.running()) == (["sweep"], {"owed": 1})


@pytest.mark.parametrize("outcome", ["hang", "fail"])
def test_a_pod_that_is_not_resumed_is_evicted_whatever_protects_it(life, plugins, outcome):
    begin(life)
    plugins.outcomes["sweep", "Resuming"] = outcome
    preempt(life)
    life.run(10)
    life.protect("sweep", "lab")
    end(life, "urgent")
    life.run(620, tick=2)
    assert "SuspendFailed" in life.events("sweep")
    assert (plugins.steps("sweep"), life.running()) == ([None], {"sweep": 1})


def test_a_preempted_pods_wait_ends_in_an_eviction(life, plugins):
    life.stage.tuning = Tuning(suspend_limit_seconds=3600)
    begin(life)
    preempt(life)
    life.run(10)
    life.run(3500, tick=100)
    assert life.evicted == []
    life.run(500, tick=10)
    assert "within 1h" in life.events("sweep")["SuspendedTooLong"]


@pytest.mark.parametrize("seconds", [0.001, 0.5, 3, 5, 10, 12, 15])
def test_a_new_leader_goes_on_from_any_step(life, plugins, seconds):
    begin(life)
    preempt(life)
    life.add("backlog", "lab", priority=-1)
    ticks = iter(range(1000))

    def on_tick():
        users = set(life.pods(running=True)) - plugins.off_gpu
        assert len(users) <= 1
        if (tick := next(ticks)) == 20:
            end(life, "urgent")
        if tick == round(2 * seconds):
            life.stage.lead(0.001)

    life.on_tick = on_tick
    life.run(25)
    assert (plugins.steps("sweep"), plugins.suspended, life.evicted) == (["Resumed"], ["sweep"], [])


def test_each_suspension_has_its_own_events(life, plugins):
    begin(life)
    life.add("notebook", "lab")
    life.run()
    for action in ("suspend", "resume", "suspend"):
        plugins.ask("notebook", action)
        life.run(10)
    events = [event["reason"] for event in life.api.objects["events"].values()]
    assert events[-4:] == ["Suspended", "Waking", "Resumed", "Suspended"]


def test_a_wish_that_is_refused_does_not_come_true_later(life, plugins):
    begin(life)
    plugins.problems["notebook"] = "it has too little RAM"
    life.add("notebook", "lab")
    life.run()
    plugins.ask("notebook", "suspend")
    life.run()
    assert condition(life, "notebook", names.SUSPENDABLE_CONDITION)["message"].endswith("RAM")
    del plugins.problems["notebook"]
    life.run(30)
    assert plugins.suspended == []
    plugins.ask("notebook", "suspend")
    life.run(10)
    assert plugins.suspended == ["notebook"]


def test_an_owner_cannot_have_anothers_pod_swapped_more_than_once_a_minute(life, plugins):
    begin(life, guaranteed=T4)
    life.add("fidget", "lab")
    life.run()
    life.add("sweep", "other", **ASKS)
    for _ in range(25):
        for action in ("suspend", "resume"):
            plugins.ask("fidget", action)
            life.run(12)
    assert 3 <= plugins.suspended.count("sweep") <= 11
    assert life.evicted == []


def test_a_disruption_budget_counts_suspended_pods_as_down(life, plugins):
    begin(life, "t4:2")
    life.add("server", "lab", replicas=2, **ASKS)
    status = {"disruptionsAllowed": 1, "currentHealthy": 2, "desiredHealthy": 1}
    budget = make.disruption_budget("one", "server") | {"status": status}
    life.stage.add("poddisruptionbudgets", budget, "lab")
    life.run()
    for key in life.pods("server"):
        life.api.patch(
            "pods", key, {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        )
    life.add("urgent", "lab", replicas=2, priority=10)
    life.run(60)
    assert plugins.suspended == ["server"]


@pytest.mark.parametrize("gated", [True, False])
def test_no_pod_gets_onto_a_lent_gpu_by_a_suspended_claim(life, plugins, gated):
    begin(life)
    put_to_sleep(life, plugins)
    way = {} if gated else {"gated": False, "nodeName": "n"}
    life.add("joiner", "lab", claim="notebook-0", owned=False, **way)
    life.run(10)
    assert life.running() == {"notebook": 1, "batch": 1}
    if gated:
        assert "is suspended with its pod" in life.condition("joiner")["message"]
        life.end("lab/notebook-0")
        life.run(10)
        assert life.running() == {"batch": 1}
