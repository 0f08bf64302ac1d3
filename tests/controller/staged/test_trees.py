"""Guarantees by GPU type, and budgets with parents."""

import json
from pathlib import Path

import pytest

from controller.scheduler.state import Tuning
from tests.controller.staged.test_guarantee import CRITICAL, seconds_until_it_runs
from tests.controller.staged.test_joiners import PINNED, SHARED
from tests.support import make, organisation
from tests.support.organisation import h100s, memory
from tests.support.random_trees import of_type
from tests.support.staged_cloud import StagedCloud, shape
from tests.support.tree_judge import H100, L4

FIXTURES = Path(__file__).parents[2] / "fixtures"


def l4s(count):
    return {"gpus": {L4: count}}


def set_up(life, gpus, **specs):
    """Each budget has the namespace of its own name."""
    if gpus:
        life.stage.node("n", gpus)
    for name, spec in specs.items():
        life.api.put("namespaces", {"metadata": {"name": name}})
        life.api.put("gpubudgets", organisation.budget(name, namespaces=[name], **spec))
    life.stage.lead()


def ask(life, team, replicas=1, kind=None, app=None, **recipe):
    life.add(app or team, team, replicas, devices=of_type(kind), **recipe)
    life.run(5, tick=1)


def settles_as(life, running, evicted):
    life.run(1500, tick=25)
    assert (life.running(), sorted(life.evicted)) == (running, evicted)


@pytest.mark.parametrize("bought", [l4s(4), memory(92)], ids=["by type", "as memory"])
def test_a_guarantee_that_was_bought_as_l4s_does_not_keep_anothers_h100(life, bought):
    set_up(life, "h100:1,l4:4", paid={"guaranteed": h100s(1)}, other={"guaranteed": bought})
    ask(life, "other", kind=H100)
    assert life.status("other")["borrowed"] == {"memory": "80Gi", "gpus": {H100: "1"}}
    ask(life, "paid", kind=H100)
    assert "Reclaimed" in life.events("other")
    settles_as(life, {"paid": 1}, ["other"])
    assert life.status("paid")["borrowed"] == {"memory": "0"}


@pytest.mark.parametrize(
    ("guaranteed", "on_h100s", "on_l4s", "borrowed"),
    [
        (l4s(4), 1, 0, "80Gi"),
        (memory(160), 1, 3, "0"),
        (memory(160), 2, 0, "80Gi"),
        (h100s(1) | memory(46), 1, 4, "46Gi"),
    ],
)
def test_what_a_team_borrows_as_in_the_manual(life, guaranteed, on_h100s, on_l4s, borrowed):
    set_up(life, "h100:3,l4:4", vision={"guaranteed": h100s(2)}, speech={"guaranteed": guaranteed})
    ask(life, "speech", on_h100s, H100)
    ask(life, "speech", on_l4s, L4)
    assert life.status("speech")["borrowed"]["memory"] == borrowed


def test_only_the_type_that_is_borrowed_is_taken(life):
    set_up(life, "h100:2,l4:2", one={"guaranteed": h100s(2)}, two={"guaranteed": l4s(2)})
    ask(life, "one", 2, H100, app="owned")
    ask(life, "one", 2, L4, app="lent")
    ask(life, "two", 3)
    settles_as(life, {"owned": 2, "two": 2}, ["lent", "lent"])


def test_a_pod_that_takes_any_type_gets_the_one_that_its_team_is_guaranteed(life):
    set_up(life, "h100:1,l4:1", big={"guaranteed": h100s(1)}, small={"guaranteed": l4s(1)})
    ask(life, "big")
    ask(life, "small")
    assert [life.status(team)["used"]["gpus"] for team in ("big", "small")] == [
        {H100: "1"},
        {L4: "1"},
    ]


def test_memory_comes_on_top_of_the_types_and_covers_what_is_spare_of_them(life):
    set_up(life, "h100:3", both={"guaranteed": h100s(1) | memory(80)}, one={"guaranteed": h100s(1)})
    ask(life, "both", 3)
    ask(life, "one", 2)
    settles_as(life, {"both": 2, "one": 1}, ["both"])


def test_two_guarantees_of_memory_do_not_together_keep_a_gpu_that_is_guaranteed_by_type(life):
    mine = {"guaranteed": memory(80)}
    set_up(life, "h100:2,l4:4", one=mine, two=mine, paid={"guaranteed": h100s(1)})
    for team in ("one", "two", "paid"):
        ask(life, team, kind=H100)
    life.run(1500, tick=25)
    assert (life.running()["paid"], len(life.evicted)) == (1, 1)


@pytest.mark.parametrize("guaranteed", [0, 160])
def test_spare_gpus_that_cannot_be_evicted_leave_less_for_a_guarantee_of_memory(life, guaranteed):
    terms = {"node": {"guaranteed": memory(guaranteed)}, "other": {"guaranteed": memory(160)}}
    set_up(life, "h100:4,l4:8", paid={"guaranteed": h100s(2)}, **terms)
    ask(life, "node", 2, H100, priority=CRITICAL)
    ask(life, "other", 2, H100)
    ask(life, "paid", 2, H100, notes={"gang-size": "2"})
    settles_as(life, {"node": 2, "paid": 2}, ["other", "other"])


def test_a_closed_gpu_counts_in_full_against_a_guarantee_by_type(life):
    set_up(life, "h100:1,l4:1", paid={"guaranteed": h100s(1)}, other={"guaranteed": l4s(1)})
    life.add("notebook", "other", devices=of_type(H100, make.mps(memory="4Gi")))
    life.run(3)
    ask(life, "paid", kind=H100)
    settles_as(life, {"paid": 1}, ["notebook"])


def test_what_cannot_be_evicted_gets_only_the_type_that_its_team_is_guaranteed(life):
    set_up(life, "h100:1,l4:4", paid={"guaranteed": h100s(1)}, other={"guaranteed": l4s(4)})
    for app, kind in (("h100", H100), ("any", None), ("l4", L4)):
        ask(life, "other", kind=kind, app=app, priority=CRITICAL)
    assert (life.running(), life.reason("h100")) == ({"l4": 1}, "BudgetLimit")
    assert "gpu-type" in life.condition("any")["message"]


def test_more_of_a_type_is_guaranteed_than_the_cluster_has(life):
    set_up(life, "h100:1,l4:8", one={"guaranteed": h100s(2)}, two={"guaranteed": l4s(2)})
    life.run(10)
    assert f"2 {H100}, and the cluster has 1" in life.status("one")["GuaranteeMet"]["message"]
    assert life.status("two")["GuaranteeMet"]["status"] == "True"


CHILD = {"parent": "dept"}


@pytest.mark.parametrize("limit", [memory(160), h100s(2)])
def test_a_parents_limit_binds_its_children_together_and_a_sibling_gets_what_is_freed(life, limit):
    set_up(life, "h100:4", dept={"limit": limit}, one=CHILD, two=CHILD)
    ask(life, "one", 2, owned=False)
    ask(life, "two")
    assert (life.running(), life.reason("two")) == ({"one": 2}, "BudgetLimit")
    assert "GpuBudget dept: limit." in life.condition("two")["message"]
    life.finish(next(iter(life.pods("one"))))
    life.run(3)
    assert (life.running(), life.evicted) == ({"one": 1, "two": 1}, [])


@pytest.mark.parametrize("has_webhook", [False, True])
def test_a_pod_with_a_node_name_does_not_pass_a_parents_limit(life, has_webhook):
    set_up(life, "h100:2", dept={"limit": memory(120)}, one=CHILD, two=CHILD)
    ask(life, "two")
    life.add("first", "one", **SHARED)
    life.run(15)
    life.has_webhook = has_webhook
    life.add("pinned", "one", owned=False, **PINNED)
    life.run(70, tick=5)
    life.add("late", "one", owned=False, **PINNED)
    life.run(70, tick=5)
    assert life.running() == {"two": 1, "first": 1, "pinned": 1}
    assert life.evicted == ([] if has_webhook else ["late"])


def test_a_child_takes_its_parents_limit_back_though_gpus_are_free(life):
    owner = CHILD | {"guaranteed": h100s(1)}
    set_up(life, "h100:4", dept={"limit": h100s(2)}, owner=owner, sibling=CHILD)
    ask(life, "sibling", 2)
    ask(life, "owner")
    assert life.running() == {"owner": 1, "sibling": 1}
    settles_as(life, {"owner": 1, "sibling": 1}, ["sibling"])


def test_a_parents_idle_guarantee_goes_to_its_own_children_first(life):
    idle = CHILD | {"guaranteed": h100s(2)}
    set_up(life, "h100:2", dept={}, idle=idle, sibling=CHILD, outsider={"weight": 100})
    ask(life, "outsider", 2)
    ask(life, "sibling", 2)
    settles_as(life, {"sibling": 2}, ["outsider"] * 2)
    ask(life, "idle")
    settles_as(life, {"sibling": 1, "idle": 1}, ["outsider", "outsider", "sibling"])


def test_a_team_at_its_own_limit_is_not_owed_its_parents_guarantee(life):
    capped = CHILD | {"limit": h100s(1)}
    set_up(life, "h100:2", dept={"guaranteed": h100s(2)}, capped=capped, sibling=CHILD, borrower={})
    ask(life, "capped", 2, H100)
    life.protect("borrower", "borrower")
    ask(life, "borrower")
    ask(life, "sibling")
    life.run(300, tick=10)
    assert life.status("capped")["GuaranteeMet"]["status"] == "True"
    life.stage.lead()
    assert seconds_until_it_runs(life, "sibling", most=295)


def test_borrowers_are_levelled_where_their_paths_part(life):
    set_up(life, "h100:4", dept={}, one=CHILD, two=CHILD, alone={})
    ask(life, "one", 4)
    ask(life, "two", 4)
    ask(life, "alone", 4)
    life.run(2500, tick=25)
    assert life.running() == {"one": 1, "two": 1, "alone": 2}
    evicted = list(life.evicted)
    settles_as(life, {"one": 1, "two": 1, "alone": 2}, sorted(evicted))


def test_no_more_nodes_are_bought_than_a_parents_limit_allows(life):
    cloud = StagedCloud(life, shape("h100x1"))
    set_up(life, None, dept={"limit": h100s(3)}, one=CHILD, two=CHILD)
    life.add("one", "one", 2)
    life.add("two", "two", 2)
    life.run(60, tick=2)
    assert (len(cloud.bought), sum(life.running().values())) == (3, 3)


def test_a_siblings_small_pods_do_not_starve_a_large_one_of_their_parents_limit(life):
    life.stage.tuning = Tuning(hold_after_seconds=15, preemption=False)
    set_up(life, "h100:6", dept={"limit": h100s(3)}, large=CHILD, small=CHILD | {"weight": 100})
    ask(life, "small", 3, owned=False)
    life.add("large", "large", request={"count": 3})
    ask(life, "small", 6, owned=False)
    for _ in range(3):
        life.run(30, tick=5)
        life.finish(next(iter(life.pods("small", running=True))))
    life.run(5)
    assert life.running() == {"large": 1}


@pytest.mark.parametrize("replicas", [1, 5])
def test_a_teams_later_holds_on_its_limit_do_not_put_off_its_deadline(life, replicas):
    life.stage.tuning = Tuning(hold_after_seconds=15)
    set_up(life, "h100:3", own={"guaranteed": h100s(1), "limit": h100s(2)}, borrower={})
    life.protect("borrower", "borrower")
    ask(life, "borrower", 3)
    ask(life, "own", replicas, app="want")
    life.add("large", "own", request={"count": 2})
    assert seconds_until_it_runs(life, most=600)


def test_a_stored_budget_without_parent_or_types_keeps_its_meaning(life):
    """The sample guarantees 80Gi, and allows 400Gi, 4.5 H100s, ten safe minutes and a weight of 2."""
    stored = json.loads((FIXTURES / "gpubudget-v1alpha1.json").read_text())
    life.api.put("gpubudgets", stored)
    set_up(life, "h100:6,l4:4", rival={})
    ask(life, "rival", 4, L4, app="small", owned=False)
    ask(life, "vision", 4, L4, app="mine", owned=False)
    # Its memory covers any type, so it takes three L4s of 23Gi, and not a fourth.
    assert (life.running(), life.evicted) == ({"small": 1, "mine": 3}, ["small"] * 3)
    for key in [*life.pods("mine"), *life.pods("small")]:
        life.end(key)
    ask(life, "vision-dev", 6, H100, app="dev")
    assert (life.running(), life.reason("dev")) == ({"dev": 4}, "BudgetLimit")
    ask(life, "vision", 4, L4, app="mine", owned=False)
    life.run(10)
    status = life.status("vision")
    assert status["used"] == {"memory": "389Gi", "gpus": {H100: "4", L4: "3"}}
    assert (status["borrowed"], status["Valid"]["status"]) == ({"memory": "309Gi"}, "True")
    life.budget("rival", guaranteed="240Gi")
    ask(life, "rival", 3, H100)
    life.run(500, tick=25)
    assert life.running()["rival"] == 2
    life.run(150, tick=25)
    assert (life.running()["rival"], life.running()["dev"]) == (3, 3)
