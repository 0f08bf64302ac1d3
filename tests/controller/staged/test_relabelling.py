"""Namespaces that change their labels, and mistakes in a tree of budgets, while pods run."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.organisation import H100, budget, h100s, memory, selecting


def put(life, *budgets):
    """As an edit does, it leaves a budget's status and age alone."""
    for item in budgets:
        before = life.api.objects["gpubudgets"].get(item["metadata"]["name"], item)
        life.api.put("gpubudgets", before | {"spec": item["spec"]})


def label(life, namespace, **labels):
    before = life.api.objects["namespaces"].get(namespace, {"metadata": {"name": namespace}})
    life.api.put("namespaces", {"metadata": before["metadata"] | {"labels": labels}})


def used(life, *names):
    return [life.status(name)["used"]["memory"] for name in names]


def standing(life, namespace):
    return life.api.objects["gpustandings"][f"{namespace}/gpu"]["status"]


def test_relabelling_a_namespace_moves_its_use_and_its_waiting_pods(stage, life):
    stage.node("n", "h100:4")
    put(life, selecting("a", limit=memory(80)), selecting("b", limit=memory(160)))
    label(life, "x", team="a")
    life.add("app", "x", 3)
    stage.lead()
    life.run()
    assert (life.running(), used(life, "a", "b")) == ({"app": 1}, ["80Gi", "0"])
    assert life.status("b")["NamesFound"]["reason"] == "NoNamespace"
    label(life, "x", team="b")
    life.run()
    assert (life.running(), used(life, "a", "b")) == ({"app": 2}, ["0", "160Gi"])
    assert [life.status(name)["waitingPods"] for name in "ab"] == [0, 1]
    assert "GpuBudget b: limit.memory" in life.condition("app")["message"]
    assert standing(life, "x")["team"]["name"] == "b"
    label(life, "x")
    life.run()
    assert (life.running(), used(life, "a", "b"), life.evicted) == ({"app": 3}, ["0", "0"], [])


def test_a_pod_that_is_heard_of_before_its_namespace_does_not_pass_the_limit(stage, life):
    stage.node("n", "h100:2")
    put(life, selecting("a", limit=memory(80)))
    stage.lead()
    for name in ("one", "two"):
        stage.start(name, namespace="x")
    stage.run(2)
    label(life, "x", team="a")
    stage.run(2)
    assert sorted(stage.is_gated(name, "x") for name in ("one", "two")) == [False, True]


def test_namespaces_with_no_gpus_come_and_go_without_a_new_try_for_those_who_wait(stage, life):
    stage.node("n", "h100:2")
    put(life, selecting("a", limit=memory(80)))
    label(life, "x", team="a")
    life.add("app", "x", 2)
    stage.lead()
    life.run(10)
    before = stage.decisions()
    for number in range(5):
        label(life, f"new-{number}", team="a")
        life.run(1)
    life.api.delete("namespaces", "new-0")
    life.run(3)
    assert stage.decisions() == before
    assert standing(life, "new-4")["team"]["name"] == "a"
    life.add("late", "new-4")
    life.run()
    assert life.reason("late") == "BudgetLimit"


def department(stage, life):
    """Both of research's teams use their guarantee, and sales has one GPU and waits for another."""
    stage.node("n", "h100:6")
    put(
        life,
        selecting("older", "project"),
        budget("research", guaranteed=h100s(4), limit=h100s(5)),
        selecting("vision", parent="research", guaranteed=h100s(2)),
        selecting("speech", parent="research", guaranteed=h100s(2)),
        selecting("sales", guaranteed=h100s(2)),
    )
    for name, replicas in (("vision", 2), ("speech", 2), ("sales", 2)):
        label(life, name, team=name)
        life.add(name, name, replicas)
    stage.lead()
    life.run()
    assert life.running() == {"vision": 2, "speech": 2, "sales": 2}


MISTAKES = {
    "MissingParent": lambda life: life.api.delete("gpubudgets", "research"),
    "Loop": lambda life: put(life, budget("research", parent="vision")),
    "TooDeep": lambda life: put(
        life,
        budget("l1"),
        *(budget(f"l{level + 1}", parent=f"l{level}") for level in range(1, 4)),
        budget("research", parent="l4", guaranteed=h100s(4), limit=h100s(5)),
    ),
    "InvalidParent": lambda life: put(life, budget("research", limit=memory("much"))),
    "Invalid": lambda life: put(life, budget("vision", parent="research", namespaceSelector={})),
    "OverGuaranteed": lambda life: put(life, budget("research", guaranteed=h100s(1))),
    "Valid": lambda life: label(life, "vision", team="vision", project="older"),
}


@pytest.mark.parametrize("reason", MISTAKES)
def test_a_mistake_evicts_nobody_and_lifts_no_limit_even_after_a_failover(stage, life, reason):
    department(stage, life)
    MISTAKES[reason](life)
    # This would let sales take any GPU that research had come to borrow.
    put(life, selecting("sales", guaranteed=h100s(6)))
    life.add("sales", "sales", 4)
    for _ in range(2):
        life.run(700, tick=25)
        assert (life.evicted, used(life, "vision")) == ([], ["160Gi"])
        assert life.status("vision")["Valid"]["reason"] == reason
        stage.lead()
    stage.node("more", "h100:8")
    life.add("vision", "vision", 3)
    life.run(10)
    assert life.running() == {"vision": 3 if reason == "Valid" else 2, "speech": 2, "sales": 6}


def test_a_child_that_overdraws_its_parent_gains_nothing_and_its_sibling_goes_on(stage, life):
    department(stage, life)
    put(life, selecting("sales"))
    put(life, selecting("vision", parent="research", guaranteed=h100s(3)))
    life.add("more", "vision")
    life.run()
    stage.lead()
    life.run(700, tick=25)
    assert (life.evicted, life.reason("more")) == ([], "InvalidBudget")
    valid = [life.status(name)["Valid"]["reason"] for name in ("research", "vision", "speech")]
    assert valid == ["OverGuaranteed", "OverGuaranteed", "Valid"]
    assert "speech" not in json.dumps([standing(life, "vision"), life.condition("more")])
    life.delete(next(iter(life.pods("speech"))))
    life.run(60, tick=5)
    assert life.running()["speech"] == 2
    put(life, budget("research", guaranteed=h100s(5)))
    life.run(60, tick=5)
    assert (life.running()["more"], life.evicted) == (1, ["sales"])


def test_a_departments_status_includes_its_teams_and_no_metric_counts_twice(stage, life):
    stage.node("n", "h100:4")
    put(
        life,
        selecting("top", guaranteed=h100s(4), limit=memory(320)),
        budget("middle", parent="top"),
        selecting("leaf", parent="middle", guaranteed=h100s(1)),
    )
    label(life, "top", team="top")
    label(life, "leaf", team="leaf")
    life.add("own", "top")
    stage.lead()
    life.run()
    life.add("app", "leaf", 5)
    life.run()
    found = [life.status(name) for name in ("top", "middle", "leaf")]
    assert [(s["used"]["memory"], s["waitingPods"]) for s in found] == [
        ("320Gi", 2),
        ("240Gi", 2),
        ("240Gi", 2),
    ]
    assert [s["GuaranteeMet"]["status"] for s in found] == ["True"] * 3
    assert (found[0]["borrowed"], found[2]["borrowed"]) == (
        {"memory": "0"},
        {"memory": "160Gi", "gpus": {H100: "2"}},
    )
    text = stage.loop.run_until_complete(stage.leader.scrape()).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}

    def by_team(name, unit=1):
        return {s.labels["team"]: s.value / unit for s in families[f"gpu_dra_{name}"].samples}

    assert by_team("team_used_bytes", 2**30) == {"top": 80, "middle": 0, "leaf": 240}
    assert by_team("team_guaranteed_bytes", 2**30) == {"top": 240, "middle": 0, "leaf": 80}
    assert by_team("team_guaranteed_gpus") == {"top": 3, "leaf": 1}
    assert by_team("team_waiting_pods") == {"top": 0, "middle": 0, "leaf": 2}
    assert by_team("department_used_gpus") == {"top": 4, "middle": 3}
    assert by_team("department_limit_bytes", 2**30) == {"top": 320}
