"""Gangs through failed writes, changes of leader, replacements and evictions."""

import asyncio

import pytest

from gpu_core.client.errors import RefusedError
from tests.support import make


def gang(size):
    return {"notes": {"gang-size": str(size)}}


def holding(life, app):
    return sum(bool(life.allocation(pod)) for pod in life.pods(app).values())


LWS, JOBSET = "leaderworkerset.sigs.k8s.io", "jobset.sigs.k8s.io"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({f"{make.GROUP}/gang": "x"}, {f"{make.GROUP}/gang": "y"}),
        ({f"{LWS}/group-key": "x"}, {f"{LWS}/group-key": "y"}),
        (
            {f"{JOBSET}/jobset-uid": "u", f"{JOBSET}/restart-attempt": "1"},
            {f"{JOBSET}/jobset-uid": "u", f"{JOBSET}/restart-attempt": "0"},
        ),
    ],
)
def test_members_with_different_owners_are_matched_by_their_labels(stage, life, one, other):
    stage.node("n", "t4:4")
    life.add("leader", labels=one, **gang(2))
    life.add("stranger", labels=other, **gang(2))
    life.add("stranger", "elsewhere", labels=one, **gang(2))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("leader")) == ({}, "GangIncomplete")
    assert "needs 2 pods with GPUs, and has 1" in life.condition("leader")["message"]
    life.add("worker", labels=one, spec=make.mps(50), **gang(2))
    life.run()
    assert life.running() == {"leader": 1, "worker": 1}


@pytest.mark.parametrize(
    ("recipe", "text"),
    [
        ({}, "its gang of 4 pods would not fit even if all other pods ended"),
        ({"spec": make.mps(10), "affinity": make.apart("job")}, "would not fit even if"),
        ({"spec": make.seats(3), "claim": "shared"}, "more containers than maxClients"),
    ],
)
def test_a_gang_that_can_never_be_whole_says_so_and_holds_nothing(stage, life, recipe, text):
    stage.node("n", "t4:3")
    life.add("low", priority=-1)
    life.add("job", replicas=4, **recipe, **gang(4))
    stage.lead()
    life.run(700, tick=10)
    assert life.reason("job") == "TooLarge"
    assert text in life.condition("job")["message"]
    life.add("other", replicas=2)
    life.run()
    assert (life.running(), life.evicted) == ({"low": 1, "other": 2}, [])


def test_members_that_disagree_on_the_size_are_told(stage, life):
    stage.node("n", "t4:4")
    life.add("job", **gang(2))
    life.add("job", **gang(3))
    life.add("bad", **gang("four"))
    stage.lead()
    life.run()
    assert (
        "differ in gpu.resource.nvidia.com/gang-size (2 and 3)" in life.condition("job")["message"]
    )
    assert "'four' is not a whole number from 1 to 1024" in life.condition("bad")["message"]


def test_members_keep_their_affinity_to_each_other(stage, life):
    for name, zone in {"a": "small", "b": "large", "c": "large"}.items():
        stage.node(name, "t4:2", {"zone": zone})
    affinity = make.apart("job") | {"podAffinity": make.apart("job", "zone")["podAntiAffinity"]}
    life.add("job", replicas=2, affinity=affinity, **gang(2))
    stage.lead()
    life.run()
    assert {pod["spec"].get("nodeName") for pod in life.pods("job").values()} == {"b", "c"}


def test_members_that_share_a_claim_get_it_once(stage, life):
    stage.node("n", "h100:2")
    life.budget("team")
    life.add("job", replicas=3, claim="shared", spec=make.mps(25), **gang(3))
    stage.lead()
    life.run()
    assert (life.running(), life.status("team")["used"]["memory"]) == ({"job": 3}, "60Gi")


def test_no_gate_is_lifted_and_nothing_is_kept_if_one_allocation_fails(stage, life):
    async def refuse(write):
        if write.key == "team/job-2" and write.has("allocationTimestamp"):
            raise RefusedError(403, "by policy")

    stage.node("n", "t4:3")
    stage.api.before_write = refuse
    life.add("job", replicas=3, **gang(3))
    stage.lead()
    life.run(20)
    assert holding(life, "job") == 0
    assert all(pod["spec"]["schedulingGates"] for pod in life.pods("job").values())
    stage.api.before_write = None
    life.run(120)
    assert life.running() == {"job": 3}


@pytest.mark.parametrize("stalled", ["allocationTimestamp", "schedulingGates"])
def test_a_new_leader_finishes_or_undoes_a_half_written_gang(stage, life, stalled):
    async def stall(write):
        if write.key == "team/job-2" and write.has(stalled):
            await asyncio.sleep(1000)

    stage.node("n", "t4:3")
    stage.api.before_write = stall
    life.add("job", replicas=3, **gang(3))
    stage.lead()
    assert holding(life, "job") >= 2
    stage.api.before_write = None
    life.add("rival", priority=1, preemptionPolicy="Never")
    stage.lead()
    life.run(10)
    is_through = stalled == "schedulingGates"
    assert life.running() == ({"job": 3} if is_through else {"rival": 1})
    assert holding(life, "job") == (3 if is_through else 0)


def test_a_replacement_starts_alone_and_before_older_pods(stage, life):
    stage.node("n", "t4:3")
    life.add("job", replicas=3, **gang(3))
    stage.lead()
    life.run()
    life.add("older")
    life.run()
    life.end(next(iter(life.pods("job"))), 10)
    life.add("job", **gang(3))
    life.run(15)
    assert life.running() == {"job": 3}


def test_pods_beyond_the_size_start_one_by_one(stage, life):
    stage.node("n", "t4:4")
    life.add("job", replicas=5, **gang(3))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("job")) == ({"job": 4}, "NoRoom")


def test_a_gang_is_evicted_whole_and_comes_back_whole(stage, life):
    for name in "ab":
        stage.node(name, "t4:2")
    life.add("job", replicas=4, terminationGracePeriodSeconds=5, **gang(4))
    stage.lead()
    life.run()
    life.add("high", priority=1)
    life.run(30)
    assert (life.evicted, life.running(), holding(life, "job")) == (["job"] * 4, {"high": 1}, 0)
    life.end(*life.pods("high"))
    life.run()
    assert life.running() == {"job": 4}


@pytest.mark.parametrize("stalled", ["/Evicting", '"dryRun": []'])
def test_a_new_leader_finishes_the_eviction_of_a_gang(stage, life, stalled):
    async def stall(write):
        if write.key == "team/job-2" and write.has(stalled):
            await asyncio.sleep(1000)

    stage.node("n", "t4:3")
    life.add("job", replicas=3, **gang(3))
    stage.lead()
    life.run()
    stage.api.before_write = stall
    life.add("high", priority=1)
    stage.run(1)
    stage.api.before_write = None
    life.end(*life.pods("high"))
    stage.lead()
    life.run(30)
    assert (life.evicted, life.running()) == (["job"] * 3, {"job": 3})
