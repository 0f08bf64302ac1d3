"""No work is lost for nothing: who is spared, what a Job sees, and what an owner's past counts for."""

import pytest

from gpu_core.client.errors import error_for
from tests.controller.staged.test_guarantee import CRITICAL, lend, start
from tests.controller.staged.test_healing import set_gpus
from tests.support import make
from tests.support.staged_jobs import TRACKING, StagedJob


def test_a_budget_without_a_guarantee_evicts_nobody_who_has_none(life):
    life.stage.node("n", "h100:2", cpu="8")
    life.budget("limited", limit="160Gi")
    life.stage.lead()
    start(life, "plain", "other", 2, cpu="1")
    life.add("want", "limited")
    life.run(2000, tick=100)
    assert life.evicted == []


@pytest.mark.parametrize(("guaranteed", "evicted"), [("0", []), ("80Gi", ["batch"])])
def test_cpu_is_taken_from_a_namespace_with_no_budget_only_for_a_guarantee(
    life, guaranteed, evicted
):
    lend(life, guaranteed=guaranteed)
    life.add("batch", "other", claim=None, cpu="64", nodeName="n", owned=False)
    life.add("want", "own", cpu="1", priority=1)
    life.run(10)
    assert life.evicted == evicted


@pytest.mark.parametrize("namespace", ["kube-system", "own"])
def test_a_system_critical_pod_is_never_evicted(life, namespace):
    life.stage.node("n", "h100:1")
    life.stage.lead()
    start(life, "critical", namespace, priority=CRITICAL, notes={"movable": "true"})
    life.budget("own", guaranteed="160Gi")
    life.add("want", "own", priority=CRITICAL + 1000)
    life.run(1500, tick=100)
    assert life.evicted == []


def test_a_system_critical_pod_on_a_dead_gpu_is_told_and_left(life):
    life.stage.node("n", "h100:1")
    life.stage.lead()
    start(life, "critical", priority=CRITICAL)
    set_gpus(life, "n", [0], problem="it has fallen off the bus", deadSince=life.time())
    life.run(600, tick=20)
    assert life.evicted == []
    assert "it is system-critical" in "".join(life.events("critical").values())


def test_a_system_critical_member_neither_goes_with_its_gang_nor_shelters_it(life):
    life.stage.node("n", "h100:2")
    life.stage.lead()
    gang = {"notes": {"gang-size": "2"}, "labels": {f"{make.GROUP}/gang": "g"}}
    life.add("critical", "borrower", priority=CRITICAL, **gang)
    start(life, "member", **gang)
    life.budget("own", guaranteed="80Gi")
    life.add("want", "own")
    life.run(10)
    assert (life.evicted, life.running()) == (["member"], {"critical": 1, "want": 1})


def test_a_pod_that_nothing_would_recreate_is_the_last_choice(life):
    lend(life, gpus=2)
    start(life, "owned", replicas=4, spec=make.mps(25))
    life.run(1000, tick=100)
    start(life, "bare", owned=False)
    life.add("want", "own")
    life.run(6)
    assert life.evicted == ["owned"] * 4


def tracked(life, app):
    return [TRACKING in pod["metadata"]["finalizers"] for pod in life.pods(app).values()]


WAYS = {
    "reclaimed": lambda life: life.add("want", "own"),
    "reclaimed past a disruption budget": lambda life: (
        life.protect("sweep", "borrower"),
        life.add("want", "own"),
    ),
    "preempted": lambda life: life.add("want", "borrower", priority=1),
    "healed": lambda life: set_gpus(life, "n", [0], problem="lost", deadSince=life.time()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_job_does_not_count_a_pod_that_we_evict(life, way):
    lend(life, gpus=4)
    job = StagedJob(life, "sweep", "borrower", parallelism=16, spec=make.mps(25))
    life.run(5)
    WAYS[way](life)
    life.run(600, tick=10)
    assert (life.evicted, job.deleted_and_counted) == (["sweep"] * 4, [])
    assert tracked(life, "sweep") == [True] * 16


def test_a_job_with_no_gpu_does_not_count_an_eviction_either(life):
    lend(life)
    job = StagedJob(life, "batch", "own", completions=1, claim=None, cpu="64", nodeName="n")
    life.run(2)
    life.add("want", "own", cpu="1", priority=1)
    life.run(1)
    assert (life.evicted, job.deleted_and_counted) == (["batch"], [])


@pytest.mark.parametrize(
    ("outcome", "untracked_seconds"), [("403", 0), ("500", 40), ("the leader stops", 40)]
)
def test_a_job_gets_its_pod_back_if_the_eviction_fails(life, outcome, untracked_seconds):
    async def refuse(write):
        if write.subresource == "eviction" and not write.body["deleteOptions"]["dryRun"]:
            life.end(*life.pods("want"))
            if outcome.isdigit():
                raise error_for(int(outcome), "not now")
            await life.stage.loop.create_future()

    lend(life)
    StagedJob(life, "train", "borrower")
    life.run(3)
    life.api.before_write = refuse
    life.add("want", "own")
    life.run(2)
    assert tracked(life, "train") == [not untracked_seconds]
    if not outcome.isdigit():
        life.stage.lead()
    life.run(untracked_seconds)
    (pod,) = life.pods("train").values()
    assert (life.evicted, tracked(life, "train"), pod["metadata"]["annotations"]) == (
        [],
        [True],
        {},
    )


@pytest.mark.parametrize("namespace", ["own", "borrower"])
@pytest.mark.parametrize("size", [1, 2])
def test_the_room_is_kept_between_the_pods_of_one_job(life, namespace, size):
    """The Job has it by its guarantee, or by its priority. It takes a tick to make its next pod."""
    lend(life, gpus=2, guaranteed="160Gi")
    start(life, "serve", replicas=2)
    recipe = {"priority": 1, "parallelism": size, "notes": {"gang-size": str(size)}}
    job = StagedJob(life, "steps", namespace, seconds=4, completions=6 * size, **recipe)
    life.run(90, tick=1)
    assert (job.succeeded, life.evicted) == (6 * size, ["serve"] * size)
    life.run(35, tick=1)
    assert life.running() == {"serve": 2}


@pytest.mark.parametrize("namespace", ["own", "borrower"])
def test_the_room_is_kept_if_the_freed_claim_is_seen_before_the_pods_end(life, namespace):
    """Pods and claims have separate watches, so either can tell first."""
    lend(life)
    start(life, "serve")
    life.add("step", namespace, kind="Job", priority=1)
    life.run(6)
    (key,) = life.pods("step", running=True)
    life.api.delete("resourceclaims", key)
    life.run(2)
    life.finish(key)
    life.run(2)
    life.add("step", namespace, kind="Job", priority=1)
    life.run(6)
    assert (life.evicted, life.running()) == (["serve"], {"step": 1})


@pytest.mark.parametrize("policy", ["PreemptLowerPriority", "Never"])
@pytest.mark.parametrize("limit", [None, "80Gi"])
def test_room_is_not_kept_for_a_job_ahead_of_its_teams_older_pods(life, limit, policy):
    lend(life)
    life.budget("own", guaranteed="80Gi", limit=limit)
    start(life, "serve")
    job = StagedJob(life, "steps", "own", seconds=10)
    life.run(5, tick=1)
    life.add("older", "own", preemptionPolicy=policy)
    life.run(20, tick=1)
    assert (job.succeeded, life.running()) == (1, {"older": 1})


def test_an_older_pod_that_cannot_use_the_room_does_not_make_a_job_lose_it(life):
    lend(life)
    start(life, "serve")
    life.stage.node("m", "h100:2")
    life.api.patch("nodes", "m", {"metadata": {"labels": {"on": "m"}}})
    start(life, "system", "borrower", replicas=2, priority=CRITICAL)
    life.add("older", "own", nodeSelector={"on": "m"})
    job = StagedJob(life, "steps", "own", seconds=4, completions=6)
    life.run(90, tick=1)
    assert (job.succeeded, life.evicted) == (6, ["serve"])


def test_an_owner_whose_pods_fail_at_once_evicts_ever_more_rarely(life):
    lend(life)
    start(life, "serve")
    job = StagedJob(life, "broken", "own", seconds=0, fails=True, backoff_limit=8)
    life.run(290, tick=2)
    assert (life.evicted, job.failed) == (["serve"], 3)
    assert "which failed at once" in life.status("own")["GuaranteeMet"]["message"]
    life.run(600, tick=2)
    assert (life.evicted, job.failed) == (["serve"] * 2, 4)


def test_an_owner_whose_short_pods_succeed_is_not_paused(life):
    lend(life)
    start(life, "serve")
    for _ in range(2):
        life.add("step", "own", kind="Workflow")
        life.run(6)
        life.finish(*life.pods("step", running=True))
        life.run(60, tick=2)
    assert life.evicted == ["serve"] * 2
