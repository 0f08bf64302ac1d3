"""Gangs through failed writes, changes of leader, replacements and evictions."""

import asyncio
from pathlib import Path

import pytest

from gpu_core.api.gangs import GangStart
from gpu_core.client.errors import RefusedError
from gpu_core.k8s.pod import Pod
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


SIZE, LABEL = f"{make.GROUP}/gang-size", f"{make.GROUP}/gang"


def member(size, **recipe):
    return {"labels": {LABEL: "x"}, **gang(size), **recipe}


def edit(life, key, size, name="x"):
    metadata = {"annotations": {SIZE: str(size)}, "labels": {LABEL: name}}
    life.api.patch("pods", key, {"metadata": metadata})


def winners(stage, life, new_leader, *ending, **newer):
    """Who gets the room of the pods that end: an older pod of another namespace, or newer ones."""
    life.add("older", "other", replicas=3, request=newer.get("request", {}))
    life.run()
    life.add("newer", **newer)
    life.run()
    if new_leader:
        stage.lead()
    for key in ending:
        life.end(key)
    life.run()
    return {app: count for app, count in life.running().items() if app in ("older", "newer")}


either_leader = pytest.mark.parametrize("new_leader", [False, True])


@pytest.mark.parametrize(("running", "size"), [(1, 1024), (2, 3), (2, 1)])
def test_a_pod_whose_size_differs_from_its_running_gangs_is_refused(stage, life, running, size):
    stage.node("n", "t4:4")
    life.add("job", replicas=running, **member(running))
    stage.lead()
    life.run()
    life.add("odd", **member(size))
    life.run()
    assert life.reason("odd") == "InvalidParameters"
    assert f"is {size}, and its gang runs with {running}" in life.condition("odd")["message"]
    for key in life.pods("job"):
        life.end(key)
    life.run()
    assert life.running() == {"odd": 1} if size == 1 else life.reason("odd") == "GangIncomplete"


@either_leader
@pytest.mark.parametrize("seed", [member(1), {}, member(2, replicas=2)], ids=["1", "none", "2"])
def test_editing_running_pods_wins_no_head_start(stage, life, seed, new_leader):
    stage.node("n", f"t4:{seed.get('replicas', 1) + 1}")
    life.add("seed", **seed)
    life.add("busy", "other")
    stage.lead()
    life.run()
    for key in life.pods("seed"):
        edit(life, key, 1024)
    assert winners(stage, life, new_leader, *life.pods("busy"), **member(1024)) == {"older": 1}


@either_leader
def test_a_member_that_is_only_relabelled_leaves_no_gap(stage, life, new_leader):
    stage.node("n", "t4:3")
    life.add("job", replicas=2, **member(2))
    life.add("busy", "other")
    stage.lead()
    life.run()
    edit(life, min(life.pods("job")), 2, "y")
    assert winners(stage, life, new_leader, *life.pods("busy"), **member(2)) == {"older": 1}


@either_leader
def test_only_as_many_pods_go_ahead_as_the_gang_has_lost(stage, life, new_leader):
    stage.node("a", "t4:2")
    life.add("job", replicas=2, **member(2))
    stage.lead()
    life.run()
    stage.api.patch("nodes", "a", {"spec": {"unschedulable": True}})
    life.end(min(life.pods("job")))
    assert winners(stage, life, new_leader, replicas=5, **member(2)) == {}
    stage.node("b", "t4:3")
    life.run()
    assert life.running() == {"job": 1, "newer": 1, "older": 2}


def test_a_pod_that_asks_for_more_than_any_member_had_replaces_none(stage, life):
    stage.node("n", "t4:4")
    life.add("job", replicas=2, **member(2, spec=make.mps(10)))
    life.add("busy", "other", request={"count": 3})
    stage.lead()
    life.run()
    life.end(min(life.pods("job")))
    large = member(2, request={"count": 3})
    assert winners(stage, life, False, *life.pods("busy"), **large) == {"older": 1}


def test_a_gang_keeps_its_head_start_when_all_its_first_pods_have_been_replaced(stage, life):
    stage.node("n", "t4:2")
    life.add("job", replicas=2, **gang(2))
    stage.lead()
    life.run()
    life.add("older", "other")
    for _ in range(4):
        life.end(min(life.pods("job")), 3)
        life.add("job", **gang(2))
        stage.lead()
        life.run()
        assert life.running() == {"job": 2}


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


def test_a_stored_gang_start_is_read():
    record = (Path(__file__).parents[2] / "fixtures/gang-start-v1.json").read_text()
    condition = {"type": f"{make.GROUP}/GangStarted", "status": "True", "message": record}
    start = GangStart.of(Pod.model_validate({"status": {"conditions": [condition]}}))
    assert (start.gang, start.pods) == ("team/label:train", 4)


JOB_UID, STATEFUL_POD = "batch.kubernetes.io/controller-uid", "statefulset.kubernetes.io/pod-name"


def own_all_by_one(stage):
    owner = {"kind": "VirtualCluster", "name": "inner", "uid": "inner", "controller": True}
    for key in stage.api.objects["pods"]:
        stage.api.patch("pods", key, {"metadata": {"ownerReferences": [owner]}})


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("label", [JOB_UID, STATEFUL_POD, "pod-template-hash", "ray.io/cluster"])
def test_labels_tell_gangs_apart_where_owners_do_not(stage, life, label, is_restored):
    stage.node("n", "t4:3")
    for app in ("first", "second"):
        for number in range(2):
            value = f"{app}-{number}" if label == STATEFUL_POD else app
            life.add(app, labels={label: value}, owned=False, **gang(2))
    if not is_restored:
        own_all_by_one(stage)
    stage.lead()
    life.run()
    assert (life.running(), holding(life, "second")) == ({"first": 2}, 0)


def test_a_restored_pod_that_no_label_places_waits_until_it_is_adopted(stage, life):
    stage.node("n", "t4:2")
    life.add("job", replicas=2, owned=False, labels={"velero.io/restore-name": "r"}, **gang(2))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("job")) == ({}, "GangIncomplete")
    own_all_by_one(stage)
    life.run()
    assert life.running() == {"job": 2}


@pytest.mark.parametrize(("succeeded", "running"), [(0, {}), (1, {"job": 1})])
@pytest.mark.parametrize("in_a_jobset", [False, True])
def test_a_retry_starts_alone_by_its_jobs_count_when_the_finished_pods_have_gone(
    stage, life, in_a_jobset, succeeded, running
):
    stage.node("n", "t4:3")
    labels = {JOB_UID: "team-job"}
    labels |= {f"{JOBSET}/jobset-name": "s", f"{JOBSET}/jobset-uid": "u"} if in_a_jobset else {}
    template = {"metadata": {"annotations": {f"{make.GROUP}/gang-size": "3"}}}
    done = {"metadata": {"name": "job", "uid": "team-job"}, "spec": {"template": template}}
    status = {"succeeded": succeeded, "uncountedTerminatedPods": {"succeeded": ["x"]}}
    stage.add("jobs", done | {"status": status})
    stage.add("jobs", {"metadata": {"name": "with-no-gpus"}, "status": {"succeeded": 5}})
    life.add("job", kind="Job", labels=labels, **gang(3))
    stage.lead()
    life.run()
    assert life.running() == running
