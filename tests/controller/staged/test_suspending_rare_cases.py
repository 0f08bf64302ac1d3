"""Suspending where it meets deadlines, holds, failed writes and owners who cannot keep still."""

import asyncio

import pytest

from controller.engine import Admit, Engine
from controller.scheduler.state import Tuning
from gpu_core import names
from gpu_core.client.client import STRATEGIC
from gpu_core.client.errors import ConflictError, UnavailableError, error_for
from gpu_core.client.resources import PODS
from gpu_core.runtime.steps import finish
from tests.controller.staged.test_suspending import ASKS, T4, begin, end, preempt
from tests.controller.staged.test_team_properties import starvation_holds
from tests.support import make
from tests.support.staged_plugins import StagedPlugins

DAY = 86400


@pytest.fixture
def plugins(life):
    return StagedPlugins(life)


def suspend_by_hand(life, plugins, app, namespace="lab", **recipe):
    life.add(app, namespace, **recipe)
    life.run()
    plugins.ask(app, "suspend")
    life.run(10)


def test_asking_and_taking_that_back_swaps_nobody_more_than_once_a_minute(life, plugins):
    begin(life, guaranteed=T4)
    suspend_by_hand(life, plugins, "fidget")
    life.add("sweep", "other", **ASKS)
    for _ in range(15):
        life.run(17, tick=1)
        plugins.ask("fidget", "resume")
        life.run(3)
        plugins.ask("fidget", "suspend")
    assert 3 <= plugins.suspended.count("sweep") <= 5


def test_a_preempted_pod_has_nobody_suspended_for_it_within_a_minute_of_resuming(life, plugins):
    begin(life)
    preempt(life)
    life.run(10)
    end(life, "urgent")
    life.run(6)
    life.budget("owner", guaranteed=T4)
    life.add("owed", "owner", **ASKS)
    life.run(10)
    life.budget("owner")
    life.budget("lab", guaranteed=T4)
    life.run(35)
    assert plugins.suspended == ["sweep", "sweep"]
    life.run(25)
    assert (plugins.steps("sweep"), plugins.steps("owed")) == (["Resumed"], ["Suspended"])


def test_an_idle_pod_that_a_guarantee_takes_late_has_only_the_time_that_is_left(life, plugins):
    begin(life)
    life.budget("owner", guaranteed=T4)
    life.add("notebook", "lab", terminationGracePeriodSeconds=DAY)
    life.protect("notebook", "lab")
    life.run()
    plugins.idle("notebook")
    life.add("owed", "owner")
    life.run(400, tick=5)
    life.api.delete("poddisruptionbudgets", "lab/keep-notebook")
    life.run(200, tick=5)
    assert "EvictedIdle" in life.events("notebook")
    assert life.running() == {"owed": 1}


@pytest.mark.parametrize("has_failover", [False, True])
def test_a_guarantee_does_not_wait_for_a_suspension_that_could_end_too_late(
    life, plugins, has_failover
):
    begin(life)
    life.budget("owner", guaranteed=T4)
    life.add("notebook", "lab")
    life.protect("notebook", "lab")
    life.run()
    life.add("owed", "owner")
    life.run(525, tick=5)
    plugins.outcomes["notebook", "Suspending"] = "hang"
    plugins.ask("notebook", "suspend")
    life.run(5)
    if has_failover:
        life.stage.lead()
    life.run(68, tick=1)
    assert life.running() == {"owed": 1}


@pytest.mark.parametrize("needs", [{"cpu": "6"}, {"spec": make.mig("1g.10gb")}], ids=["cpu", "mig"])
@pytest.mark.parametrize("is_held_first", [False, True])
def test_no_gpu_is_held_for_a_pod_that_needs_a_suspended_one_to_end(
    life, plugins, needs, is_held_first
):
    life.stage.tuning = Tuning(hold_after_seconds=15)
    begin(life, "h100:1", cpu="8")
    life.add("notebook", "lab", cpu="4")
    life.run()
    life.add("large", "lab", **needs)
    life.run(30 if is_held_first else 0)
    assert bool(starvation_holds(life)) == is_held_first
    plugins.ask("notebook", "suspend")
    life.run(30)
    assert not starvation_holds(life)
    plugins.ask("notebook", "resume")
    life.run(10)
    assert plugins.steps("notebook") == ["Resumed"]


def test_a_pod_is_not_evicted_for_its_long_wait_while_room_is_made_for_it(life, plugins):
    life.stage.tuning = Tuning(suspend_limit_seconds=100)
    begin(life)
    life.budget("owner", guaranteed=T4)
    life.add("sweep", "lab", **ASKS)
    life.run()
    life.add("owed", "owner", terminationGracePeriodSeconds=60)
    life.run(80, tick=2)
    life.budget("owner")
    life.budget("lab", guaranteed=T4)
    life.run(80, tick=2)
    assert (plugins.steps("sweep"), life.evicted) == (["Resumed"], ["owed"])


@pytest.mark.parametrize("how", ["suspending fails", "its CPU is needed"])
def test_a_pod_that_is_evicted_in_its_sleep_is_replaced_by_an_idle_one(life, plugins, how):
    begin(life, cpu="8")
    life.budget("owner", guaranteed=T4)
    plugins.outcomes["notebook", "Suspending"] = "fail" if how == "suspending fails" else None
    life.add("notebook", "lab", cpu="4", **ASKS)
    life.run()
    life.add("batch", "other")
    plugins.idle("notebook")
    life.run(115)
    life.add("owed", "owner", cpu="6")
    life.run(10)
    assert "delete it to ask anew" in life.condition("notebook")["message"]


def test_a_bare_pod_is_suspended_though_a_search_has_seen_it_before_its_start(life, plugins):
    begin(life)
    life.unschedulable.add("lab/sweep-0")
    life.add("sweep", "lab", owned=False, **ASKS)
    life.run(1)
    life.add("backlog", "lab")
    life.run(2)
    life.unschedulable.clear()
    life.run(30)
    life.add("urgent", "lab", priority=10)
    life.run(10)
    assert (plugins.suspended, life.evicted) == (["sweep"], [])


def test_a_guarantee_hurries_a_pod_that_was_evicted_while_being_suspended(life, plugins):
    begin(life)
    life.budget("owner", guaranteed=T4)
    plugins.outcomes["notebook", "Suspending"] = "fail"
    suspend_by_hand(life, plugins, "notebook", owned=False, terminationGracePeriodSeconds=DAY)
    life.add("owed", "owner")
    life.run(600, tick=10)
    assert life.running() == {"owed": 1}


def test_a_guarantee_hurries_a_suspended_pod_that_is_slow_to_give_up_its_cpu(life, plugins):
    begin(life, cpu="8")
    life.budget("owner", guaranteed=T4)
    slow = {"owned": False, "terminationGracePeriodSeconds": DAY}
    suspend_by_hand(life, plugins, "notebook", cpu="4", **slow)
    life.delete("lab/notebook-0")
    life.add("owed", "owner", cpu="6")
    life.run(600, tick=10)
    assert life.running() == {"owed": 1}


def test_a_pod_that_could_never_be_evicted_resumes_into_no_guarantee_of_others(life, plugins):
    begin(life, "t4:2", guaranteed=T4)
    life.budget("owner", guaranteed=T4)
    suspend_by_hand(life, plugins, "first", kind="DaemonSet")
    life.add("second", "lab", kind="DaemonSet")
    life.run()
    plugins.ask("first", "resume")
    life.run(10)
    life.add("owed", "owner")
    life.run(10)
    assert (plugins.steps("first"), life.evicted) == (["Suspended"], [])
    assert life.running()["owed"] == 1


def test_room_is_kept_for_a_pod_that_resumes_on_a_cordoned_gpu(life, plugins):
    begin(life, guaranteed=T4)
    suspend_by_hand(life, plugins, "notebook")
    life.add("batch", "other", terminationGracePeriodSeconds=60)
    life.run()
    (gpu,) = life.api.objects["gpunodes"]["n"]["status"]["gpus"]
    life.api.patch("gpunodes", "n", {"spec": {"cordonedGpus": [gpu["uuid"]]}})
    plugins.ask("notebook", "resume")
    life.run(70, tick=1)
    assert plugins.steps("notebook") == ["Resumed"]
    assert sum(write.has(names.HOLD_CONDITION) for write in life.api.writes) == 2


def test_a_resuming_that_the_last_leader_has_sent_cannot_land_later(life, plugins):
    sent = []

    async def hold_up(write):
        if write.has("Resuming"):
            sent.append(write)
            await asyncio.sleep(DAY)

    begin(life)
    preempt(life)
    life.run(10)
    life.api.before_write = hold_up
    end(life, "urgent")
    life.run(2)
    life.add("next", "lab", priority=10)

    async def land(write):
        if write.has(names.POD_CONDITION):
            await asyncio.sleep(1)  # or its new reason for waiting would change the pod by chance
        elif write.plural == "resourceclaims" and sent:
            late = sent.pop()
            with pytest.raises(ConflictError):
                await life.stage.client().patch(
                    PODS, late.key, late.body, subresource="status", content_type=STRATEGIC
                )

    life.api.before_write = land
    life.stage.lead()
    life.run(10)
    assert (plugins.steps("sweep"), life.running()["next"]) == (["Suspended"], 1)


def test_a_resuming_outlasts_a_rebuild_of_its_node_that_was_under_way(life, plugins, monkeypatch):
    begin(life)
    life.stage.node("a")
    life.api.patch("nodes", "a", {"spec": {"unschedulable": True}})
    preempt(life)
    life.run(10)
    life.add("backlog", "lab")
    life.run()
    keeper, decide = life.stage.leader.cache.keeper, Engine.decide
    keeper.recheck_node("a")
    keeper.recheck_node("n")
    next(paused := keeper.refresh())

    def decide_and_rebuild(engine, now):
        decisions = list(decide(engine, now))
        if any(isinstance(found, Admit) and found.resumes for found, _ in decisions):
            finish(paused)
        return decisions

    monkeypatch.setattr(Engine, "decide", decide_and_rebuild)
    end(life, "urgent")
    life.run(10)
    assert (plugins.steps("sweep"), life.running()) == (["Resumed"], {"sweep": 1})


def refusing_dry_runs(seconds):
    async def refuse(write):
        if write.subresource == "eviction":
            await asyncio.sleep(seconds)
            raise error_for(403, "by policy")

    return refuse


def test_a_resuming_stays_booked_when_the_pods_next_suspension_is_called_off(life, plugins):
    async def fail(write):
        if write.has("Resuming"):
            raise UnavailableError("no answer")
        await refusing_dry_runs(0)(write)

    begin(life)
    preempt(life)
    life.run(10)
    life.api.before_write = fail
    end(life, "urgent")
    life.run(2)
    life.add("next", "lab", priority=10)
    life.run(10)
    assert life.pods("next", running=False)


@pytest.mark.parametrize("step_seconds", [0.0001, 0.001, 0.01])
def test_a_pod_is_unharmed_when_its_first_suspension_is_called_off(life, plugins, step_seconds):
    life.stage.step_seconds = step_seconds  # with longer ones, the snapshot lags
    errors = [error_for(429, "not now")]

    async def fail_once(write):
        if write.has(names.HOLD_CONDITION) and errors:
            raise errors.pop()

    begin(life)
    life.api.before_write = fail_once
    preempt(life)
    life.run(15)
    assert (errors, plugins.suspended, life.evicted) == ([], ["sweep"], [])


def test_a_pod_goes_on_resuming_when_its_next_suspension_is_called_off(life, plugins):
    begin(life)
    preempt(life)
    life.run(10)
    end(life, "urgent")
    life.run(2)
    life.api.before_write = refusing_dry_runs(5)
    life.add("next", "lab", priority=10)
    life.run(15)
    assert plugins.steps("sweep") == ["Resumed"]


def test_a_suspended_pod_is_back_in_the_queue_when_its_eviction_is_called_off(life, plugins):
    begin(life, cpu="8")
    preempt(life, cpu="4")
    life.run(10)
    life.api.before_write = refusing_dry_runs(3)
    life.add("large", "lab", priority=20, cpu="6")
    life.run(1)
    life.api.patch("pods", "lab/sweep-0", {"metadata": {"labels": {"seen": "yes"}}})
    life.run(1)
    end(life, "large")
    life.run(5)
    end(life, "urgent")
    life.run(10)
    assert plugins.steps("sweep") == ["Resumed"]


def test_the_refused_eviction_of_a_jobs_suspended_pod_is_not_tried_without_a_pause(life, plugins):
    life.stage.tuning = Tuning(suspend_limit_seconds=60)
    begin(life)
    preempt(life, kind="Job", finalizers=[names.JOB_FINALIZER])
    life.run(10)
    life.protect("sweep", "lab")
    before = len(life.api.writes)
    life.run(100, tick=5)
    assert "EvictionBlocked" in life.events("sweep")
    assert len(life.api.writes) - before < 40
