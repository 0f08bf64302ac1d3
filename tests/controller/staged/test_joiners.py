"""Pods that come to an allocated claim without passing the gate."""

import pytest

from tests.controller.staged.test_guarantee import CRITICAL, lend, start
from tests.support import make

SHARED = {"claim": "shared", "spec": make.mps(memory="20Gi")}
PINNED = SHARED | {"gated": False, "nodeName": "n"}


def used(life):
    return life.status("borrower")["used"]["memory"]


@pytest.mark.parametrize("has_leader", [True, False])
def test_those_past_the_limit_are_evicted_and_the_rest_stay(life, has_leader):
    lend(life, limit="40Gi")
    start(life, "first", **SHARED)
    life.protect("pinned", "borrower")
    life.add("pinned", "borrower", 3, owned=False, terminationGracePeriodSeconds=9000, **PINNED)
    if not has_leader:
        for key, pod in life.pods("pinned").items():
            life.start(key, pod)
        life.stage.lead()
    life.run(8)
    assert (life.running(), used(life)) == ({"first": 1, "pinned": 1}, "40Gi")
    assert "limit.memory: needs 20Gi" in life.events("pinned")["SkippedTheGate"]


def test_a_limit_that_is_lowered_later_evicts_none_of_them(life):
    lend(life, limit="60Gi")
    start(life, "first", **SHARED)
    start(life, "gated", **SHARED)
    start(life, "pinned", **PINNED)
    life.budget("borrower", limit="20Gi")
    life.stage.lead()
    life.run(30)
    assert (life.evicted, used(life)) == ([], "60Gi")


def test_their_replacements_are_evicted_slowly_and_not_at_all_once_the_webhook_is_up(life):
    lend(life, limit="20Gi")
    start(life, "first", **SHARED)
    life.add("pinned", "borrower", **PINNED)
    life.run(60)
    assert 3 <= len(life.evicted) <= 7
    life.has_webhook = True
    life.run(20)
    evicted = len(life.evicted)
    life.run(200, tick=5)
    assert (len(life.evicted), life.running(), used(life)) == (evicted, {"first": 1}, "20Gi")


@pytest.mark.parametrize("has_failover", [False, True])
def test_replacements_with_a_node_name_do_not_keep_a_claim_from_being_reclaimed(life, has_failover):
    lend(life)
    start(life, "first", **SHARED)
    start(life, "pinned", terminationGracePeriodSeconds=30, **PINNED)
    life.add("want", "own")
    life.run(10)
    if has_failover:
        life.stage.lead()
    life.run(80)
    assert life.running() == {"want": 1}
    evicted = len(life.evicted)
    life.run(700, tick=10)
    assert (life.running(), len(life.evicted)) == ({"want": 1}, evicted)


@pytest.mark.parametrize("recipe", [SHARED, PINNED])
def test_a_system_critical_pod_does_not_shelter_a_borrowed_claim_by_joining_it(life, recipe):
    lend(life)
    start(life, "first", **SHARED)
    life.add("critical", "borrower", priority=CRITICAL, owned=False, **recipe)
    life.run(6)
    life.add("want", "own")
    life.run(10)
    assert life.running() == {"want": 1}


def test_newcomers_that_are_deleted_slowly_do_not_keep_a_claim_either(life):
    lend(life)
    start(life, "first", **SHARED)
    life.add("want", "own")
    life.stage.run(0.2)
    for _ in range(120):
        if life.running() == {"want": 1}:
            break
        life.add("pinned", "borrower", owned=False, terminationGracePeriodSeconds=9000, **PINNED)
        life.run(1, tick=1)
        for key in life.pods("pinned"):
            life.delete(key)
        life.run(4, tick=1)
    assert life.running() == {"want": 1}


def test_a_pod_that_runs_is_not_taken_for_the_newcomer_after_the_clock_is_set_back(life):
    lend(life, limit="20Gi")
    start(life, "first", **SHARED)
    life.stage.clock_step_seconds -= 3600
    life.add("pinned", "borrower", owned=False, **PINNED)
    life.run(20)
    assert (life.evicted, life.running()) == (["pinned"], {"first": 1})


@pytest.mark.parametrize("is_reclaimed", [False, True])
def test_a_pod_that_is_slow_to_leave_still_counts_against_a_newcomer(life, is_reclaimed):
    lend(life, limit="20Gi")
    start(life, "first", owned=False, terminationGracePeriodSeconds=9000, **SHARED)
    if is_reclaimed:
        life.add("want", "own")
    else:
        life.delete(*life.pods("first"))
    life.run(5)
    life.add("pinned", "borrower", owned=False, **PINNED)
    life.run(20)
    assert ("pinned" in life.evicted, used(life)) == (True, "20Gi")


def test_pods_pinned_away_from_their_claim_are_evicted_slowly_and_refused_by_the_webhook(life):
    lend(life)
    start(life, "first", **SHARED)
    life.stage.node("m")
    life.add("pinned", "borrower", **PINNED | {"nodeName": "m"})
    life.run(60)
    assert 3 <= len(life.evicted) <= 7
    life.has_webhook = True
    life.run(20)
    evicted = len(life.evicted)
    life.run(200, tick=5)
    assert (len(life.evicted), life.running()) == (evicted, {"first": 1})


def test_refused_pods_that_fill_the_gpu_do_not_let_the_next_in_for_nothing(life):
    lend(life, limit="20Gi")
    start(life, "first", **SHARED)
    life.add("pinned", "borrower", 6, owned=False, **PINNED)
    life.run(30)
    assert (life.evicted, life.running()) == (["pinned"] * 6, {"first": 1})
