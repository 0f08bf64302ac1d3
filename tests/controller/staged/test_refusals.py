"""What a waiting pod keeps and is told when the API server refuses an allocation or an eviction."""

import dataclasses
import math

import pytest

from controller.scheduler.state import Tuning
from gpu_core.client.errors import DisruptionBudgetError, error_for
from tests.support.holds import held_nodes
from tests.support.staged_cloud import StagedCloud, shape

STEPS = {
    "finalizer": lambda write: not write.subresource and write.has("delete-protection"),
    "status": lambda write: write.subresource == "status" and write.has('"allocation": {'),
}
EACH_STEP = pytest.mark.parametrize("step", STEPS)
LONE_AND_GANG = pytest.mark.parametrize("size", [1, 2], ids=["lone", "gang"])
DRY_RUN_OR_NOT = pytest.mark.parametrize("from_the_dry_run", [True, False], ids=["dry", "real"])


def add_refused(life, step, size=1, status=403, times=1, member=-1, **recipe):
    """Adds the app "refused". Returns the list of refused writes, all for one member's claim."""
    notes = {"gang-size": str(size)} if size > 1 else {}
    life.add("refused", replicas=size, notes=notes, **recipe)
    key = list(life.pods("refused"))[member]
    refused = []

    async def refuse(write):
        is_for_the_claim = (write.plural, write.key) == ("resourceclaims", key)
        if is_for_the_claim and STEPS[step](write) and len(refused) < times:
            refused.append(write)
            raise error_for(status, "not this time")

    life.api.before_write = refuse
    return refused


def start(life):
    life.stage.lead()
    life.run(5, tick=1)


@LONE_AND_GANG
@EACH_STEP
@pytest.mark.parametrize("status", [401, 403, 422])
def test_one_refused_allocation_does_not_cost_a_pod_its_priority(life, status, step, size):
    life.stage.node("n", f"t4:{size}")
    refused = add_refused(life, step, size, status, priority=1000)
    life.add("low", replicas=size)
    start(life)
    life.run(114, tick=3)
    assert len(refused) == 1
    assert life.running() == {"refused": size}
    assert len(life.evicted) <= size


@LONE_AND_GANG
@EACH_STEP
def test_one_refused_allocation_does_not_lose_the_room_that_was_made_for_it(life, step, size):
    life.stage.node("n", f"t4:{size}")
    life.add("low", replicas=size)
    start(life)
    refused = add_refused(life, step, size, priority=1000)
    life.run(120, tick=2)
    assert len(refused) == 1
    assert life.running() == {"refused": size}


def test_one_refused_allocation_does_not_cost_a_team_its_guarantee(life):
    life.stage.node("n")
    life.budget("team", guaranteed="15Gi")
    refused = add_refused(life, "status")
    life.add("lent", "borrower")
    start(life)
    life.run(114, tick=3)
    assert len(refused) == 1
    assert life.running() == {"refused": 1}


@LONE_AND_GANG
@EACH_STEP
def test_a_pod_whose_allocation_was_refused_once_can_get_a_hold(life, step, size):
    life.stage.tuning = Tuning(preemption=False, hold_after_seconds=30)
    life.stage.node("n", f"t4:{size}")
    refused = add_refused(life, step, size, priority=1)
    life.add("peer", replicas=size)
    start(life)
    assert (len(refused), life.running()) == (1, {"peer": size})
    life.run(114, tick=3)
    assert held_nodes(life, "refused") == ["n"] * size


@LONE_AND_GANG
@EACH_STEP
def test_a_pod_whose_allocation_was_refused_once_can_get_a_new_node(life, step, size):
    kind = f"t4x{size}"
    cloud = StagedCloud(life, shape(kind))
    life.stage.tuning = dataclasses.replace(life.stage.tuning, preemption=False)
    cloud.add_serving("old", kind)
    refused = add_refused(life, step, size, member=0, priority=1)
    life.add("peer", replicas=size)
    start(life)
    assert (len(refused), life.running()) == (1, {"peer": size})
    life.run(160, tick=4)
    assert (life.running(), cloud.bought) == ({"peer": size, "refused": size}, [kind])


def refuse_for_long(life, step, size, hours):
    life.stage.node("n", f"t4:{size}")
    refused = add_refused(life, step, size, times=math.inf, priority=1000)
    life.add("low", replicas=size)
    start(life)
    life.run(600, tick=10)
    life.run(hours * 3600, tick=300)
    return refused


@LONE_AND_GANG
@EACH_STEP
def test_nobody_is_evicted_for_a_pod_while_its_allocation_stays_refused(life, step, size):
    refused = refuse_for_long(life, step, size, hours=2)
    assert (life.evicted, life.running()) == ([], {"low": size})
    assert 0 < len(refused) < 150  # about one a minute at the most


@pytest.mark.parametrize(("step", "size"), [("finalizer", 1), ("status", 1), ("status", 2)])
def test_a_pod_gets_its_priority_back_when_a_long_refusal_ends(life, step, size):
    refuse_for_long(life, step, size, hours=1)
    life.api.before_write = None
    life.run(670, tick=10)
    assert (life.evicted, life.running()) == (["low"] * size, {"refused": size})


def refuse_evictions(life, error, from_the_dry_run=True, times=math.inf):
    """Returns the list of refused writes. `error` is made from the key of the pod."""
    refused = []

    async def refuse(write):
        is_seen = from_the_dry_run or not write.is_dry_run
        if write.subresource == "eviction" and is_seen and len(refused) < times:
            refused.append(write)
            raise error(write.key)

    life.api.before_write = refuse
    return refused


def by_a_webhook(key):
    return error_for(403, f'admission webhook "keep.example.com" denied the request: {key} stays')


def claim_the_only_gpu(life, victims_namespace):
    life.stage.node("n")
    life.budget("team", guaranteed="15Gi")
    life.add("victim", victims_namespace)
    start(life)
    life.add("claimant", priority=1)


@DRY_RUN_OR_NOT
@pytest.mark.parametrize("namespace", ["team", "strangers"])
def test_a_webhooks_refusal_to_evict_is_not_blamed_on_a_disruption_budget(
    life, namespace, from_the_dry_run
):
    claim_the_only_gpu(life, namespace)
    refuse_evictions(life, by_a_webhook, from_the_dry_run)
    life.run(10, tick=1)
    message = life.condition("claimant")["message"]
    assert life.reason("claimant") != "EvictionBlocked"
    assert "the API server refused to evict" in message
    # The eviction is tried again meanwhile, and nothing that the pod is ever told may differ.
    life.run(70, tick=5)
    (key,) = life.pods("claimant")
    told = str([write.body for write in life.api.writes if write.key == key])
    told += str(life.events("claimant"))
    secrets = ["victim", "strangers"] if namespace == "strangers" else []
    assert [t for t in ("EvictionBlocked", "PodDisruptionBudget", *secrets) if t in told] == []
    life.api.before_write = None
    life.run(60, tick=5)
    assert (life.evicted, life.running()) == (["victim"], {"claimant": 1})


@DRY_RUN_OR_NOT
def test_a_disruption_budgets_refusal_to_evict_is_blamed_on_it(life, from_the_dry_run):
    claim_the_only_gpu(life, "strangers")
    refuse_evictions(life, lambda key: DisruptionBudgetError(429, key), from_the_dry_run)
    life.run(10, tick=1)
    message = life.condition("claimant")["message"]
    assert (life.evicted, life.reason("claimant")) == ([], "EvictionBlocked")
    assert "PodDisruptionBudget" in message
    assert "victim" not in message


@DRY_RUN_OR_NOT
@pytest.mark.parametrize(
    ("status", "victim"), [(429, "cheap"), (403, "dear")], ids=["throttled", "refused"]
)
def test_another_victim_is_taken_after_a_refusal_but_not_after_throttling(
    life, status, victim, from_the_dry_run
):
    life.stage.node("n", "t4:2")
    life.add("cheap", owned=False)
    life.add("dear", priority=5, owned=False)
    start(life)
    refused = refuse_evictions(life, lambda _: error_for(status, "no"), from_the_dry_run, times=1)
    life.add("claimant", priority=10)
    life.run(15, tick=1)
    assert len(refused) == 1
    assert (life.evicted, life.running().get("claimant")) == ([victim], 1)
