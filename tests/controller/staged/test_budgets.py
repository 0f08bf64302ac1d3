"""What teams are charged, and the order in which they get room."""

import pytest

from gpu_core.api.policy import Policy
from tests.support import make


@pytest.mark.parametrize(
    ("gpus", "recipe", "used"),
    [
        ("h100:1", {}, "80Gi"),
        ("l4:1", {}, "23Gi"),
        ("h100:2", {"request": {"count": 2}}, "160Gi"),
        ("h100:1", {"spec": make.mps(25)}, "20Gi"),
        ("h100:1", {"spec": make.mps(10, "30Gi")}, "30Gi"),
        ("h100:1", {"spec": make.mps(50, "1Gi")}, "40Gi"),
        ("h100:1", {"spec": make.mps(10, "1Gi", clients=3)}, "24Gi"),
        ("h100:1", {"spec": make.mps()}, "80Gi"),
        ("h100:1", {"spec": make.seats(8)}, "10Gi"),
        ("h100:1", {"spec": make.seats(3), "replicas": 3}, "80Gi"),
        ("h100:1", {"spec": make.mig("1g.10gb")}, "10Gi"),
        ("h100:1", {"spec": make.mig("3g.40gb")}, "40Gi"),
        ("h100:1", {"spec": make.mig("3g.40gb") | make.mps(50, "1Gi")}, "20Gi"),
        ("h100:1", {"request": {"adminAccess": True}}, "0"),
        ("h100:1", {"claim": "one", "replicas": 3}, "80Gi"),
        ("h100:1", {"claim": "one", "replicas": 3, "spec": make.mps(10)}, "24Gi"),
        (
            "h100:1",
            {
                "devices": make.devices()
                | {"config": [make.config(kind="GpuConfig", sharing={"strategy": "MPS"})]}
            },
            "80Gi",
        ),
        (
            "h100:1",
            {
                "devices": make.devices()
                | {
                    "config": [
                        make.config(
                            kind="TranslatedResources",
                            resources={"nvidia.com/gpu": 1, "nvidia.com/gpumem": 10240},
                        )
                    ]
                }
            },
            "10Gi",
        ),
    ],
)
def test_one_currency_covers_every_way_of_asking(stage, life, gpus, recipe, used):
    stage.node("n", gpus)
    life.budget("a")
    life.add("app", "a", **recipe)
    stage.lead()
    life.run()
    assert life.running() == {"app": recipe.get("replicas", 1)}
    assert life.status("a")["used"]["memory"] == used


def test_a_limit_sends_a_pod_to_the_gpus_that_its_team_affords(stage, life):
    stage.node("n", "h100:2,l4:1")
    life.budget("a", limit="30Gi")
    life.budget("b", limit={"gpus": {"NVIDIA-L4": 0, "nvidia-h100-80gb": 0.5}})
    life.add("half", "b", 2, spec=make.mps(50))
    life.add("whole", "a", 2)
    stage.lead()
    life.run()
    assert life.running() == {"half": 1, "whole": 1}
    assert life.status("a")["used"] == {"memory": "23Gi", "gpus": {"nvidia-l4": "1"}}
    assert life.status("b")["used"]["gpus"] == {"nvidia-h100-80gb": "0.5"}
    assert life.reason("half") == life.reason("whole") == "BudgetLimit"
    assert "limit.memory: needs 23Gi; 23Gi of 30Gi is used" in life.condition("whole")["message"]


def test_a_limit_takes_the_alternative_that_it_allows(stage, life):
    stage.node("n", "t4:2")
    life.budget("a", limit="15Gi")
    options = [make.exactly(name="two", count=2), make.exactly(name="one")]
    life.add("app", "a", devices={"requests": [{"name": "gpu", "firstAvailable": options}]})
    stage.lead()
    life.run()
    assert (life.running(), life.status("a")["used"]["memory"]) == ({"app": 1}, "15Gi")


def test_pods_that_join_a_claim_cannot_grow_it_past_the_limit(stage, life):
    stage.node("n", "h100:1")
    life.budget("a", limit="40Gi")
    stage.lead()
    for _ in range(3):
        life.add("app", "a", claim="shared", spec=make.mps(25))
        life.run()
    assert (life.running(), life.reason("app")) == ({"app": 2}, "BudgetLimit")


def test_a_pod_that_is_over_the_limit_by_itself_is_told_that_waiting_will_not_help(stage, life):
    stage.node("n", "t4:2")
    life.budget("a", limit="20Gi")
    life.add("app", "a", request={"count": 2})
    stage.lead()
    life.run()
    assert life.reason("app") == "TooLarge"
    life.budget("a", limit="30Gi")
    life.run()
    assert life.running() == {"app": 1}


def test_lowering_a_limit_or_deleting_a_budget_evicts_nobody(stage, life):
    stage.node("n", "t4:3")
    life.budget("a", limit="30Gi")
    life.add("app", "a", 3)
    stage.lead()
    life.run()
    life.budget("a", limit="0")
    life.run(30)
    assert (life.running(), life.evicted) == ({"app": 2}, [])
    stage.api.delete("gpubudgets", "a")
    life.run()
    assert (life.running(), life.evicted) == ({"app": 3}, [])
    assert not stage.api.objects["gpustandings"]


def test_a_stored_budget_that_is_wrong_stops_only_its_own_team(stage, life):
    stage.node("n", "t4:3")
    life.add("old", "a")
    stage.lead()
    life.run()
    life.budget("a", limit={"memroy": "10Gi"})
    life.budget("b", guaranteed="45Gi")
    life.add("new", "a")
    life.add("other", "b", 3)
    life.run()
    assert (life.running(), life.evicted) == ({"old": 1, "other": 2}, [])
    assert life.reason("new") == "InvalidBudget"
    assert (
        "spec.limit.memroy: unknown field; did you mean memory?"
        in life.status("a")["Valid"]["message"]
    )


def test_the_older_of_two_stored_budgets_keeps_a_namespace(stage, life):
    stage.node("n", "t4:2")
    life.budget("z", limit="15Gi")
    life.budget("b", namespaces=["b", "z", "absent"], limit={"gpus": {"nvidia-t5": 1}})
    life.add("app", "z", 2)
    stage.lead()
    life.run()
    assert life.running() == {"app": 1}
    assert "z belongs to GpuBudget z" in life.status("b")["Valid"]["message"]
    assert "no GPU has the type nvidia-t5" in life.status("b")["NamesFound"]["message"]
    assert "GpuBudget z" not in str(stage.get("gpustandings", "gpu", "b"))


def test_idle_gpus_are_lent_by_weight_and_priority_buys_none(stage, life):
    life.budget("a", guaranteed="30Gi")
    life.budget("b", weight=3)
    life.add("rich", "c", 12, priority=10**6)
    life.add("light", "a", 12)
    life.add("heavy", "b", 12)
    stage.lead()
    stage.node("n", "t4:12")
    life.run()
    assert (life.running(), life.evicted) == ({"rich": 2, "light": 4, "heavy": 6}, [])
    assert life.status("a")["borrowed"] == {"memory": "30Gi"}
    assert life.status("a")["waitingPods"] == 8


def test_a_guarantee_that_cannot_be_met_is_reported(stage, life):
    stage.node("n", "t4:1")
    life.budget("a", guaranteed="15Gi")
    life.budget("b", guaranteed="15Gi")
    life.add("first", "a")
    stage.lead()
    life.run()
    assert life.status("b")["GuaranteeMet"]["reason"] == "Overcommitted"
    life.add("second", "b")
    life.run()
    assert (life.status("b")["GuaranteeMet"]["reason"], life.evicted) == ("Waiting", [])
    metrics = stage.loop.run_until_complete(stage.leader.scrape()).decode()
    assert 'gpu_dra_team_guarantee_met{team="b"} 0.0' in metrics
    writes = len(stage.api.writes)
    life.run(60)
    assert len(stage.api.writes) == writes


def test_a_stored_budget_says_that_nothing_enforces_it_while_kube_scheduler_allocates(stage, life):
    stage.policy = Policy(allocator="scheduler")
    life.budget("a", limit="10Gi")
    stage.lead()
    life.run()
    valid = life.status("a")["Valid"]
    assert (valid["status"], valid["reason"]) == ("False", "NeedsController")
