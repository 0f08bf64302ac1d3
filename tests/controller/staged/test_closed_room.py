"""A GPU that one team's shares close to all others is that team's in full."""

import pytest

from tests.support import make
from tests.support.staged_cloud import StagedCloud, shape

NOTEBOOK = make.mps(memory="4Gi")
USERS = [f"u{number}" for number in range(4)]


def notebooks(life, guaranteed, each=1, users=USERS):
    life.stage.node("n", "h100:4")
    life.api.put("gpubudgets", make.budget("users", USERS, guaranteed))
    life.stage.lead()
    for namespace in users:
        life.add("notebook", namespace, each, spec=NOTEBOOK, owned=False)
    life.run(5)


@pytest.mark.parametrize("each", [1, 3])
@pytest.mark.parametrize(("guaranteed", "covered"), [("48Gi", 1), ("80Gi", 1), ("100Gi", 2)])
def test_a_guarantee_covers_as_many_closed_gpus_as_it_would_fill(life, guaranteed, covered, each):
    notebooks(life, guaranteed, each)
    assert life.status("users")["borrowed"]["memory"] == f"{80 * (4 - covered)}Gi"
    life.budget("own", guaranteed="320Gi")
    life.add("want", "own", 4)
    life.run(20)
    assert life.running() == {"notebook": covered * each, "want": 4 - covered}
    assert life.status("users")["borrowed"]["memory"] == "0"


def test_nobody_is_evicted_for_a_share_that_would_close_a_gpu_beyond_the_guarantee(life):
    notebooks(life, "80Gi", users=USERS[:1])
    life.add("lent", "borrower", 3)
    life.run(3)
    life.add("notebook", USERS[1], spec=NOTEBOOK)
    life.run(700, tick=10)
    assert (life.evicted, life.status("users")["GuaranteeMet"]["status"]) == ([], "True")


@pytest.mark.parametrize("has_failover", [False, True])
def test_small_shares_that_come_together_reclaim_only_the_gpus_that_are_covered(life, has_failover):
    notebooks(life, "80Gi", users=())
    life.add("lent", "borrower", 4, terminationGracePeriodSeconds=30)
    life.run(3)
    for namespace in USERS:
        life.add("notebook", namespace, spec=NOTEBOOK)
    life.run(5)
    if has_failover:
        life.stage.lead()
    life.run(60, tick=2)
    assert (life.evicted, life.running()) == (["lent"], {"lent": 3, "notebook": 1})


def test_a_closed_mig_instance_counts_in_full(life):
    life.stage.node("n", "h100:2")
    life.api.put("gpubudgets", make.budget("users", USERS, "8Gi"))
    life.stage.lead()
    for namespace in USERS[:2]:
        life.add("notebook", namespace, spec=NOTEBOOK | make.mig("7g.80gb"))
    life.run(5)
    assert life.status("users")["borrowed"]["memory"] == "80Gi"


@pytest.mark.parametrize(("limit", "running"), [("1Gi", {}), ("39Gi", {}), ("40Gi", {"seats": 1})])
def test_a_seat_with_no_memory_limit_costs_at_least_an_eighth(life, limit, running):
    life.stage.node("n", "h100:4")
    life.budget("small", limit=limit)
    life.stage.lead()
    life.add("seats", "small", spec=make.seats(1000), request={"count": 4})
    life.run(5)
    assert life.running() == running


@pytest.mark.parametrize("limit", ["160Gi", {"gpus": {"nvidia-h100-80gb": 2}}])
def test_a_limit_bounds_the_gpus_that_are_bought_for_small_shares(life, limit):
    cloud = StagedCloud(life, shape("h100x1"))
    life.api.put("gpubudgets", make.budget("users", USERS, limit=limit))
    life.stage.lead()
    for namespace in USERS:
        life.add("notebook", namespace, spec=NOTEBOOK)
    life.run(600, tick=5)
    assert (len(cloud.bought), life.running()) == (2, {"notebook": 2})


def test_a_teammates_hold_does_not_pay_for_the_gpu_that_a_share_would_close(life):
    """A second L4 would be within the guarantee, but only an H100 could be had."""
    life.stage.node("small", "l4:1")
    life.api.put("gpubudgets", make.budget("users", USERS, "60Gi"))
    life.stage.lead()
    life.add("first", USERS[0], spec=make.mps(memory="20Gi"))
    life.run(3)
    life.stage.node("large", "h100:1")
    life.add("lent", "borrower")
    life.run(3)
    life.add("more", USERS[0], 2, spec=NOTEBOOK)
    life.run(4000, tick=25)
    assert (life.evicted, life.running()) == ([], {"first": 1, "lent": 1})
