"""Turns among a team's users, and among borrowers over time."""

import json
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from benchmarks import organisation
from benchmarks.teams import trace_pod
from controller.scheduler.queue.by_user import ByUser
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import Tuning
from gpu_core.api import past_borrowing
from gpu_core.api.budget import BudgetStatus
from kubectl_gpu.commands.simulate.trace import TimedPod
from tests.support.cluster import ROOT

HOUR, MIB, T4_MIB = 3600, 2**20, 15 * 1024
USER = "example.com/user"


def run(life, seconds):
    life.run(seconds, tick=min(seconds / 4, 20))


def add(life, user, namespace="team", replicas=1, **recipe):
    life.add(user, namespace, replicas, labels={USER: user}, **recipe)
    life.run(2, tick=1)


def listed(life):
    """The apps that wait, in the order that users are shown."""
    standings = life.api.objects["gpustandings"].values()
    entries = (entry for item in standings for entry in item["status"].get("waiting", ()))
    return [e["pod"].rpartition("-")[0] for e in sorted(entries, key=lambda e: e["place"])]


def starts(life, count, app="first"):
    """Ends so many of the app's pods one by one. Returns the apps that get their GPUs."""
    found = []
    for key in list(life.pods(app, running=True))[:count]:
        before = set(life.pods(running=True))
        life.finish(key)
        life.run(3, tick=1)
        (new,) = set(life.pods(running=True)) - before
        found.append(new.split("/")[1].rpartition("-")[0])
    return found


def past_mib(life, name, field="pastBorrowing"):
    record = past_borrowing.in_status(life.status(name), field)
    return record.average_at(life.stage.wall().timestamp()) / MIB if record else 0


def test_within_a_team_it_is_priority_then_the_user_who_has_least_then_age(stage, life):
    stage.node("n", "t4:6")
    life.budget("team", userLabel=USER)
    stage.lead()
    life.add("first", "team", 5, labels={USER: "zoe"}, priority=9)
    add(life, "ann", replicas=4, priority=5)
    add(life, "bob", replicas=2, priority=5)
    add(life, "cy", priority=5)
    add(life, "dan", priority=0)
    life.add("urgent", "team", labels={USER: "ann"}, priority=6, preemptionPolicy="Never")
    life.run(4)
    assert listed(life) == ["urgent", "bob", "cy", "bob", "ann", "ann", "ann", "dan"]
    stage.lead()
    assert starts(life, 5) == ["urgent", "bob", "cy", "bob", "ann"]
    assert life.evicted == []


@pytest.mark.parametrize("has_budget", [True, False])
def test_with_no_user_label_each_namespace_is_one_user(stage, life, has_budget):
    stage.node("n", "t4:2")
    if has_budget:
        life.budget("one", namespaces=["one", "two"])
    stage.lead()
    add(life, "first", "one", 3)
    add(life, "invented", "one")
    add(life, "colleague", "two")
    assert starts(life, 1) == ["colleague"]


def test_a_user_label_that_is_set_later_or_above_counts_for_pods_that_are_there(stage, life):
    stage.node("n", "t4:2")
    life.budget("department")
    life.budget("team", parent="department")
    stage.lead()
    add(life, "first", replicas=4)
    add(life, "bob")
    assert listed(life) == ["first", "first", "bob"]
    life.budget("department", userLabel=USER)
    life.run(4)
    assert listed(life) == ["bob", "first", "first"]
    assert starts(life, 1) == ["bob"]


def test_invented_users_get_a_team_no_more_turns(stage, life):
    stage.node("n", "t4:4")
    for name in ("a", "b"):
        life.budget(name, userLabel=USER)
    stage.lead()
    add(life, "first", "other", 4)
    for number in range(30):
        life.add("many", "a", labels={USER: f"user-{number}"})
    add(life, "one", "b", 4)
    assert Counter(starts(life, 4)) == {"many": 2, "one": 2}


def borrow_and_queue(stage, life, half_life_hours):
    """Team a has borrowed both GPUs for ten minutes. Now another has them, and a has waited longest."""
    stage.tuning = Tuning(fair_share_half_life_hours=half_life_hours)
    stage.node("n", "t4:2")
    life.budget("a")
    life.budget("b")
    stage.lead()
    add(life, "earlier", "a", 2)
    run(life, 600)
    for key in life.pods("earlier"):
        life.finish(key)
    add(life, "first", "other", 2)
    add(life, "a", "a", 2)
    add(life, "b", "b", 2)


@pytest.mark.parametrize(("half_life_hours", "order"), [(24, ["b", "a"]), (0, ["a", "b"])])
def test_the_team_that_has_borrowed_less_goes_first_also_after_a_failover(
    stage, life, half_life_hours, order
):
    borrow_and_queue(stage, life, half_life_hours)
    expected = 2 * T4_MIB * (1 - 0.5 ** (600 / (24 * HOUR))) if half_life_hours else 0
    assert past_mib(life, "a") == pytest.approx(expected, abs=2)
    assert listed(life)[0] == order[0]
    stored = life.status("a").get("pastBorrowing")
    stage.lead(3)
    assert life.status("a").get("pastBorrowing") == stored
    # Its past does not let b have both GPUs, as a could then take one back by an eviction.
    assert starts(life, 2) == order


def test_past_borrowing_halves_and_is_not_written_while_nothing_changes(stage, life):
    borrow_and_queue(stage, life, 0.25)
    stored, before = life.api.objects["gpubudgets"]["a"]["status"], past_mib(life, "a")
    version = life.api.objects["gpubudgets"]["a"]["metadata"]["resourceVersion"]
    run(life, 900)
    assert life.api.objects["gpubudgets"]["a"]["status"] == stored
    assert life.api.objects["gpubudgets"]["a"]["metadata"]["resourceVersion"] == version
    assert past_mib(life, "a") == pytest.approx(before / 2, rel=0.01)


def test_a_heavy_past_gets_nobody_evicted_and_costs_no_guarantee(stage, life):
    stage.node("n", "t4:2")
    life.budget("a")
    life.budget("b")
    stage.lead()
    add(life, "first", "a", 2)
    run(life, 600)
    life.finish(next(iter(life.pods("first"))))
    add(life, "b", "b", 3)
    run(life, 900)
    assert past_mib(life, "a") > 2 * past_mib(life, "b") > 0
    assert (life.running(), life.evicted) == ({"first": 1, "b": 1}, [])
    life.budget("a", guaranteed="30Gi")
    add(life, "owed", "a")
    run(life, 20)
    assert (life.running(), life.evicted) == ({"first": 1, "owed": 1}, ["b"])


def test_a_departments_past_counts_against_a_team_that_has_borrowed_nothing(stage, life):
    stage.node("n", "t4:1")
    life.budget("department")
    life.budget("a", parent="department")
    life.budget("b")
    stage.lead()
    add(life, "first", "department")
    add(life, "a", "a")
    add(life, "b", "b")
    run(life, 300)
    stage.lead(3)
    assert past_mib(life, "department", "ownPastBorrowing") == past_mib(life, "department") > 0
    assert past_mib(life, "a") == 0
    assert starts(life, 1) == ["b"]


def test_version_1_of_past_borrowing_opens_whole():
    stored = json.loads((ROOT / "tests/fixtures/gpubudget-past-borrowing-v1.json").read_text())
    status = BudgetStatus.model_validate(stored["status"])
    assert stored["status"].items() <= status.to_json().items()
    a_day_later = datetime(2026, 1, 2, tzinfo=UTC).timestamp()
    assert status.past_borrowing.average_at(a_day_later) == (81920 + 16384) / 2 * MIB
    assert status.own_past_borrowing.average_at(a_day_later) == 2048 * MIB


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"since": "soon"}, {"averageMib": -1}, {"averageMib": 10**30}, {"since": 5}],
)
def test_a_record_that_cannot_be_read_counts_as_no_past(stage, life, change):
    stage.node("n", "t4:1")
    life.budget("a")
    record = {"version": 1, "since": life.time(), "averageMib": 9000, "halfLifeSeconds": 86400}
    life.api.patch("gpubudgets", "a", {"status": {"pastBorrowing": record | change}})
    stage.lead()
    add(life, "first", "a")
    assert life.running() == {"first": 1}
    assert past_mib(life, "a") < 1


@pytest.mark.parametrize(
    ("gpus", "pods", "limit", "weight", "percent"),
    [
        (8, 2, None, 1, 50),
        (8, 2, None, 3, 75),
        (8, 2, HOUR, 3, 75),
        (8, 1, HOUR, 3, 75),
        (4, 1, HOUR, 3, 75),
    ],
)
def test_teams_that_both_want_all_gpus_share_them_over_time_by_weight(
    gpus, pods, limit, weight, percent
):
    teams = [Team("a", ("a",), weight=weight), Team("b", ("b",))]
    gang = TimedPod(trace_pod(100 * gpus), 0, HOUR, time_limit=limit, gang_size=pods)
    outcome = organisation.contest(teams, gang, 2, 8 * HOUR)
    assert organisation.part_of("a", outcome) == pytest.approx(percent, abs=100 / 16 + 0.1)
    assert outcome.evictions.total() == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_first_by_user_is_the_first_of_a_full_sort(seed):
    chance, use, items = random.Random(seed), Counter(), {}
    line = ByUser(use.__getitem__)
    for _ in range(600):
        item, user, action = chance.randrange(30), chance.choice("abcde"), chance.random()
        if action < 0.5:
            items[item] = (chance.randrange(2), user, chance.random())
            line.put(item, user, items[item][0], items[item][2])
        elif action < 0.8:
            items.pop(item, None)
            line.discard(item)
        else:
            use[user] = chance.randrange(3)
            line.reconsider(user)
        keys = {item: (front, use[user], back) for item, (front, user, back) in items.items()}
        assert len(line) == len(keys)
        if keys:
            assert line.first() == min(keys, key=keys.get)
