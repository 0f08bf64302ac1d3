"""Which limit a pod gets, when it is written, and the warning before it is reached."""

import asyncio

import pytest

from gpu_core import names
from gpu_core.api import time_limits
from gpu_core.client.errors import error_for
from tests.controller.staged.test_guarantee import DAY, lend, start
from tests.support import make

HOUR = 3600
KUEUE = time_limits.KUEUE_LABEL


def asking(text, **notes):
    return {"notes": {"max-runtime": text, **notes}}


def limits(life, app):
    return [pod["spec"].get("activeDeadlineSeconds") for pod in life.pods(app).values()]


def placed(life, app):
    return life.stage.leader.cache.state.snapshot.neighbours.get(next(iter(life.pods(app))))


def annotate(life, app, text):
    for key in life.pods(app):
        life.api.patch("pods", key, {"metadata": {"annotations": {names.MAX_RUNTIME: text}}})


def warnings(life):
    found = life.api.objects["events"].values()
    return [event["message"] for event in found if event["reason"] == time_limits.NEAR]


def test_the_least_of_its_limits_and_its_budgets_is_written(life):
    life.budget("top", maxRuntime="2d")
    lend(life, gpus=8, maxRuntime="3d", parent="top")
    job = {"name": "queued", "uid": "borrower-queued", "labels": {KUEUE: "500"}}
    life.stage.add("jobs", {"metadata": job}, "borrower")
    wanted = {
        "default": ({}, 2 * DAY),
        "asks": (asking("1h30m"), 5400),
        "generous": ({"activeDeadlineSeconds": 30 * DAY}, 2 * DAY),
        "modest": ({"activeDeadlineSeconds": 700, **asking("1h")}, 700),
        "labelled": ({"labels": {KUEUE: "600"}, **asking("1h")}, 600),
        "queued": ({"kind": "Job", "labels": {KUEUE: "600"}}, 500),
        "no-gpu": ({"claim": None, "nodeName": "n"}, None),
        "launcher": ({"claim": None, "nodeName": "n", **asking("5d")}, 5 * DAY),
    }
    for app, (recipe, _) in wanted.items():
        life.add(app, "borrower", **recipe)
    life.run(3)
    for app, (_, seconds) in wanted.items():
        assert (app, limits(life, app), placed(life, app).time_limit) == (app, [seconds], seconds)


def test_a_pod_with_no_gpu_frees_its_room_after_its_own_deadline_and_all_its_grace(life):
    lend(life)
    long = {"activeDeadlineSeconds": HOUR, "terminationGracePeriodSeconds": DAY}
    start(life, "cpu", claim=None, nodeName="n", **long)
    start(life, "gpu", **long)
    before = [placed(life, app).since for app in ("cpu", "gpu")]
    life.run(100, tick=20)
    life.stage.lead()
    assert [placed(life, app).since for app in ("cpu", "gpu")] == pytest.approx(before)
    assert [placed(life, app).free_after for app in ("cpu", "gpu")] == [HOUR + DAY + 10, HOUR + 610]


def test_one_that_asks_for_more_waits_with_the_figure_until_the_budget_is_raised(life):
    lend(life, maxRuntime="4h")
    life.add("long", "borrower", **asking("2d"))
    life.run(3)
    said = "it asks for 2d, and GpuBudget borrower allows at most 4h (maxRuntime)"
    assert said in life.condition("long")["message"]
    life.budget("borrower", maxRuntime="1w")
    life.run(3)
    assert (life.running(), limits(life, "long")) == ({"long": 1}, [2 * DAY])


def test_an_edit_of_a_budget_reaches_the_pods_that_wait_and_none_that_run(life):
    lend(life)
    start(life, "old")
    life.add("new", "borrower")
    for limit in ("1m", "1h"):
        life.budget("borrower", maxRuntime=limit)
        life.stage.lead()
        life.run(100, tick=10)
    assert (life.running(), limits(life, "old")) == ({"old": 1}, [None])
    life.finish(next(iter(life.pods("old"))))
    life.run(3)
    assert limits(life, "new") == [HOUR]


@pytest.mark.parametrize("edit", [None, "9h"])
def test_the_limit_that_was_decided_on_holds_whatever_the_pod_says_by_then(life, edit):
    lend(life)

    async def slowly(write):
        if write.has("activeDeadlineSeconds"):
            await asyncio.sleep(3)

    life.api.before_write = slowly
    life.add("sly", "borrower", **asking("1h"))
    life.run(1)
    annotate(life, "sly", edit)
    life.run(1)
    assert (limits(life, "sly"), placed(life, "sly").time_limit) == ([None], HOUR)
    assert life.allocation(next(iter(life.pods("sly").values()))) is None
    life.run(4)
    assert (life.running(), limits(life, "sly")) == ({"sly": 1}, [HOUR])


def test_a_running_pod_can_be_given_a_lower_limit_and_a_joiner_gets_its_budgets(life):
    lend(life, maxRuntime="4h")
    shared = {"claim": "shared", "spec": make.mps(memory="20Gi")}
    start(life, "first", **shared)
    start(life, "pinned", gated=False, nodeName="n", **shared)
    annotate(life, "first", "1h")
    life.run(1)
    assert (limits(life, "first"), limits(life, "pinned")) == ([HOUR], [4 * HOUR])


@pytest.mark.parametrize(("limit", "notice"), [(20, 10), (300, 60), (1500, 150)])
def test_it_is_warned_once_and_in_time_across_failovers(life, limit, notice):
    lend(life, maxRuntime=f"{limit}s")
    life.add("work", "borrower", owned=False)
    life.run(1)
    life.stage.lead()
    life.stage.run(limit - notice - 3)
    assert warnings(life) == []
    life.run(3)
    assert len(warnings(life)) == 1
    life.stage.lead()
    life.run(3)
    ((message,), running) = warnings(life), life.running()
    assert (running, "GpuBudget borrower allows at most" in message) == ({"work": 1}, True)


def test_nobody_is_evicted_twice_for_a_pod_whose_limit_cannot_be_written(life):
    lend(life)
    start(life, "serve")

    async def refuse(write):
        if write.has('"activeDeadlineSeconds"'):
            raise error_for(403, "a policy forbids it")

    life.api.before_write = refuse
    life.add("want", "own", **asking("1h"))
    life.run(200, tick=5)
    assert (life.evicted, life.running()) == (["serve"], {"serve": 1})
    assert "cannot be written to spec.activeDeadlineSeconds" in life.condition("want")["message"]
    life.api.before_write = None
    life.run(60, tick=2)
    assert (life.running(), limits(life, "want")) == ({"want": 1}, [HOUR])


def test_an_owner_whose_pods_reach_a_short_limit_is_not_paused(life):
    lend(life)
    start(life, "serve")
    life.add("short", "own", **asking("10s"))
    life.run(16)
    assert life.timed_out == ["short"]
    life.run(4)
    for key in life.pods("short"):
        life.finish(key)
    life.run(40, tick=2)
    assert life.running() == {"serve": 1}
    life.add("short", "own", **asking("10s"))
    life.run(6)
    assert life.running() == {"short": 1}


def test_a_gang_that_reaches_its_limit_waits_its_turn_again_as_a_whole(life):
    lend(life, gpus=2, maxRuntime="5m")
    life.unschedulable = {"borrower/first-1"}
    life.add("first", "borrower", 2, notes={"gang-size": "2"})
    life.run(10)
    life.unschedulable = set()
    life.add("second", "borrower", 2, notes={"gang-size": "2"})
    life.run(280, tick=5)
    assert life.running() == {"first": 2}
    life.run(30)
    assert (life.timed_out, life.running()) == (["first"] * 2, {"second": 2})


@pytest.mark.parametrize(
    ("before", "after", "recipe", "expected"),
    [("1h", "2d", {}, 2 * DAY), ("1w", "1h", asking("2d"), None), ("1w", "1h", {}, HOUR)],
)
def test_an_edit_that_lets_a_pod_start_gives_it_the_new_limit(
    life, before, after, recipe, expected
):
    lend(life, maxRuntime=before)
    life.budget("borrower", maxRuntime=before, limit="0")
    life.add("app", "borrower", **recipe)
    life.run(3)
    assert not life.running()
    life.budget("borrower", maxRuntime=after)
    life.run(3)
    assert (bool(life.running()), limits(life, "app")) == (expected is not None, [expected])
