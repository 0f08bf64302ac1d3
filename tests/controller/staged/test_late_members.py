"""Gangs whose owner makes some members only once the first have started."""

import hashlib

import pytest

from gpu_core.client.errors import RefusedError
from tests.support import make, nics
from tests.support.staged_cloud import StagedCloud, shape
from tests.support.translating import claims_of

RACK = "example.com/rack"
LWS, JOBSET = "leaderworkerset.sigs.k8s.io", "jobset.sigs.k8s.io"
INDEX = "batch.kubernetes.io/job-completion-index"


def template(size, gpus=1):
    notes = {f"{make.GROUP}/gpu": str(gpus), f"{make.GROUP}/gang-size": str(size)}
    return {"metadata": {"annotations": notes}, "spec": {"containers": [{"name": "main"}]}}


def add(life, app, size, labels, annotations=None, gpus=1, **recipe):
    before = set(life.pods())
    recipe |= {"request": {"count": gpus}, "owned": False}
    life.add(app, labels=labels, notes={"gang-size": str(size)}, **recipe)
    for key in set(life.pods()) - before:
        life.api.patch("pods", key, {"metadata": {"annotations": annotations or {}}})


def leader_worker_set(stage, size, gpus=1, policy="LeaderReady", workers=None):
    group = {"size": size, "workerTemplate": workers or template(size, gpus)}
    spec = {"startupPolicy": policy, "leaderWorkerTemplate": group}
    stage.add("leaderworkersets", {"metadata": {"name": "llm"}, "spec": spec})


def of_group(index, revision="one"):
    labels = {"name": "llm", "group-key": "k", "worker-index": str(index)}
    return {f"{LWS}/{k}": v for k, v in (labels | {"template-revision-hash": revision}).items()}


def nodes_of(life, app):
    return sorted(pod["spec"]["nodeName"] for pod in life.pods(app, running=True).values())


def kept(stage):
    return sum(len(s.shares) for r in stage.leader.cache.state.reservations.all() for s in r.spots)


@pytest.mark.parametrize("fails_over", [False, True])
def test_a_leader_starts_only_with_room_kept_for_its_larger_workers(stage, life, fails_over):
    stage.node("n", "t4:6")
    life.add("other", replicas=2)
    stage.lead()
    life.run()
    leader_worker_set(stage, 3, gpus=2)
    add(life, "leader", 3, of_group(0))
    life.run()
    assert (life.running(), life.reason("leader")) == ({"other": 2}, "NoRoom")
    assert "its gang needs 3 pods at once" in life.condition("leader")["message"]
    life.finish("team/other-0")
    life.run()
    life.add("rival")
    if fails_over:
        stage.lead()
    life.run(300, tick=20)
    assert (life.running(), life.reason("rival")) == ({"other": 1, "leader": 1}, "Held")
    for index in (1, 2):
        add(life, "worker", 3, of_group(index), gpus=2)
    life.run()
    assert (life.running(), kept(stage)) == ({"other": 1, "leader": 1, "worker": 2}, 0)


def test_a_plain_group_still_waits_for_its_workers(stage, life):
    stage.node("n", "t4:4")
    leader_worker_set(stage, 2, policy="LeaderCreated")
    add(life, "leader", 2, of_group(0))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("leader")) == ({}, "GangIncomplete")


def test_an_exclusive_leader_takes_a_rack_for_its_group_even_with_no_owner_to_read(stage, life):
    for name, rack in {"a0": "a", "b0": "b", "b1": "b"}.items():
        stage.node(name, "t4:2", {RACK: rack})
    exclusive = {f"{LWS}/exclusive-topology": RACK}
    add(life, "leader", 3, of_group(0), exclusive)
    stage.lead()
    life.run()
    life.add("rival", replicas=4)
    life.run()
    assert life.running() == {"leader": 1, "rival": 3}
    for index in (1, 2):
        add(life, "worker", 3, of_group(index), exclusive)
    life.run()
    assert [node[0] for node in nodes_of(life, "leader") + nodes_of(life, "worker")] == ["b"] * 3


@pytest.mark.parametrize("ending", ["the leader ends", "no worker comes"])
def test_the_room_is_not_kept_for_ever(stage, life, ending):
    stage.node("n", "t4:3")
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    stage.lead()
    life.run()
    life.add("rival", replicas=2)
    life.run()
    assert life.running() == {"leader": 1}
    assert "a hold for the later pods of a gang" in life.condition("rival")["message"]
    if ending == "the leader ends":
        life.finish("team/leader-0", "Failed")
        life.run()
    else:
        life.run(1840, tick=20)
    assert life.running()["rival"] == 2


def test_room_is_made_for_the_workers_too(stage, life):
    stage.node("n", "t4:4")
    life.add("low", replicas=4, priority=-1)
    stage.lead()
    life.run()
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    life.run(60)
    assert (life.running(), life.evicted, kept(stage)) == ({"low": 1, "leader": 1}, ["low"] * 3, 2)


def test_kept_room_is_charged_and_a_guarantee_takes_it_back_with_the_leader(stage, life):
    stage.node("n", "h100:3")
    life.budget("team")
    life.budget("owner", guaranteed="80Gi")
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    stage.lead()
    life.run()
    life.add("rightful", "owner")
    life.run(60)
    assert (life.running(), life.evicted, kept(stage)) == ({"rightful": 1}, ["leader"], 0)


def start_leader(stage, life, size=3, workers=None, **recipe):
    leader_worker_set(stage, size, workers=workers)
    add(life, "leader", size, of_group(0), **recipe)
    stage.lead()
    life.run()
    assert life.running() == {"leader": 1}


@pytest.mark.parametrize(("namespace", "priority"), [("owner", 0), ("team", 5)])
def test_one_pod_gives_way_before_a_gang_that_awaits_members(stage, life, namespace, priority):
    stage.node("n", "h100:4")
    life.budget("team", guaranteed="240Gi")
    life.budget("owner", guaranteed="80Gi")
    start_leader(stage, life)
    life.add("extra")
    life.run()
    life.add("strong", namespace, priority=priority)
    life.run(90, tick=5)
    assert (life.running(), life.evicted, kept(stage)) == ({"leader": 1, "strong": 1}, ["extra"], 2)


@pytest.mark.parametrize("protection", ["disruption budget", "minRuntime"])
def test_kept_room_has_the_protection_of_the_pods_that_have_started(stage, life, protection):
    stage.node("a", "h100:1", {"role": "leader"})
    stage.node("b", "h100:2")
    # The leader is within the guarantee, and only its workers' room is borrowed.
    life.budget("team", guaranteed="80Gi", minRuntime="5m" if protection == "minRuntime" else "0s")
    life.budget("owner", guaranteed="160Gi")
    start_leader(stage, life, nodeSelector={"role": "leader"})
    if protection == "disruption budget":
        life.protect("leader", "team")
    life.add("rightful", "owner", request={"count": 2})
    life.run(200, tick=20)
    assert (life.running(), kept(stage)) == ({"leader": 1}, 2)
    life.run(400, tick=20)
    assert (life.running(), kept(stage)) == ({"rightful": 1}, 0)


def test_a_rival_that_may_not_evict_the_gang_does_not_get_its_room_as_a_worker_comes(stage, life):
    stage.node("n", "h100:2")
    life.budget("team", limit="160Gi")
    start_leader(stage, life, 2)
    life.protect("leader", "team")
    life.add("rival", priority=5)
    add(life, "worker", 2, of_group(1))
    life.run()
    assert life.running() == {"leader": 1, "worker": 1}


def test_the_workers_part_of_a_resource_quota_is_kept_for_them(stage, life):
    stage.node("n", "t4:8")
    stage.add("resourcequotas", make.quota({"requests.nvidia.com/gpu": "3"}))
    (one,) = claims_of(make.pod("p", limits={"nvidia.com/gpu": 1})).values()
    start_leader(stage, life, devices=one)
    life.add("rival", devices=one)
    life.run()
    for index in (1, 2):
        add(life, "worker", 3, of_group(index), devices=one)
    life.run()
    assert (life.running(), life.reason("rival")) == ({"leader": 1, "worker": 2}, "QuotaExceeded")


def test_a_workers_host_port_is_kept_for_it(stage, life):
    stage.node("n", "t4:4")
    workers, ports = template(2), [{"containerPort": 80, "hostPort": 80}]
    containers = workers["spec"]["containers"] = [make.container(ports=ports)]
    start_leader(stage, life, 2, workers)
    life.add("rival", containers=containers)
    life.run()
    add(life, "worker", 2, of_group(1), containers=containers)
    life.run()
    assert life.running() == {"leader": 1, "worker": 1}


@pytest.mark.parametrize("fails_over", [False, True])
def test_each_worker_gets_the_nic_that_was_kept_for_it(stage, life, fails_over):
    stage.node("n", "t4:6")
    stage.api.put("deviceclasses", nics.CLASS)
    stage.api.put("resourceslices", nics.slice_of("n", 2))
    stage.add("resourceclaimtemplates", make.template("nic", nics.alone()))
    workers, both = template(3), make.devices()
    workers["spec"]["resourceClaims"] = [{"name": "nic", "resourceClaimTemplateName": "nic"}]
    both["requests"].append(nics.request())
    start_leader(stage, life, workers=workers)
    if fails_over:
        stage.lead()
    life.add("rival", devices=both)
    for index in (1, 2):
        life.run()
        add(life, "worker", 3, of_group(index), devices=both)
    life.run()
    assert life.running() == {"leader": 1, "worker": 2}


def test_kept_room_moves_off_a_node_that_is_cordoned(stage, life):
    for name in "abc":
        stage.node(name, "t4:1")
    start_leader(stage, life, 2)
    (name,) = stage.leader.cache.state.snapshot.reserved
    stage.api.patch("nodes", name, {"spec": {"unschedulable": True}})
    life.run()
    life.add("rival")
    life.run()
    add(life, "worker", 2, of_group(1))
    life.run()
    assert life.running() == {"leader": 1, "worker": 1}


@pytest.mark.parametrize("kind", ["karpenter", "cluster-autoscaler"])
def test_the_autoscaler_keeps_the_workers_nodes_for_as_long_as_the_room_is_kept(stage, life, kind):
    cloud = StagedCloud(life, shape("t4x1"), kind=kind)
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    stage.lead()
    life.run(150, tick=2)
    assert (life.running(), cloud.nodes(), len(cloud.bought)) == ({"leader": 1}, {"t4x1": 3}, 3)
    life.finish("team/leader-0", "Failed")
    life.run(60, tick=2)
    assert cloud.nodes() == {}


def test_a_hold_against_starvation_covers_the_workers_after_a_failover_too(stage, life):
    stage.node("n", "t4:3")
    life.add("small", replicas=3)
    stage.lead()
    life.run()
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    life.run(620, tick=20)
    stage.lead()
    life.add("later", replicas=3)
    for key in life.pods("small"):
        life.run()
        life.finish(key)
    life.run()
    assert (life.running(), kept(stage)) == ({"leader": 1}, 2)


def test_a_hold_against_starvation_does_not_cost_the_workers_their_room_at_a_failover(stage, life):
    stage.node("n", "t4:3")
    start_leader(stage, life)
    life.add("large", request={"count": 3})
    life.run(620, tick=20)
    assert kept(stage) == 2 + 3
    stage.lead()
    for index in (1, 2):
        add(life, "worker", 3, of_group(index))
    life.run()
    assert life.running() == {"leader": 1, "worker": 2}


def test_a_limit_counts_the_workers_before_they_exist(stage, life):
    stage.node("n", "h100:4")
    life.budget("team", limit="160Gi")
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("leader")) == ({}, "TooLarge")


def test_a_leader_is_told_what_is_wrong_with_its_workers_until_that_is_mended(stage, life):
    stage.node("n", "t4:4")
    leader_worker_set(stage, 2, gpus="8Gb")
    add(life, "leader", 2, of_group(0))
    stage.lead()
    life.run()
    assert "which its gang is to get later" in life.condition("leader")["message"]
    leader_worker_set(stage, 2)
    life.run(45)
    assert life.running() == {"leader": 1}


def test_a_new_revisions_leader_does_not_pass_for_a_replacement(stage, life):
    stage.node("n", "t4:2")
    leader_worker_set(stage, 2)
    add(life, "leader", 2, of_group(0))
    add(life, "worker", 2, of_group(1))
    stage.lead()
    life.run()
    life.delete("team/leader-0", 0)
    add(life, "new", 2, of_group(0, "two"))
    life.run()
    assert life.running() == {"worker": 1}
    life.delete("team/worker-1", 0)
    life.run()
    assert (life.running(), kept(stage)) == ({"new": 1}, 1)


def jobset(stage, jobs, annotations=None, **spec):
    metadata = {"name": "set", "annotations": annotations or {}}
    stage.add("jobsets", {"metadata": metadata, "spec": {"replicatedJobs": jobs, **spec}})


def job(name, pods, of_template, **fields):
    spec = {"parallelism": pods, "completions": pods, "template": of_template}
    return {"name": name, "template": {"spec": spec}, **fields}


def of_job(name, replica=0, index=0):
    key = hashlib.sha1(f"team/set-{name}-{replica}".encode(), usedforsecurity=False).hexdigest()
    labels = {"jobset-name": "set", "jobset-uid": "u", "replicatedjob-name": name, "job-key": key}
    return {f"{JOBSET}/{k}": v for k, v in labels.items()} | {INDEX: str(index)}


@pytest.mark.parametrize("way", ["dependsOn", "InOrder"])
def test_a_jobsets_first_stage_starts_whole_with_room_for_the_second(stage, life, way):
    stage.node("n", "t4:4")
    after = {"dependsOn": [{"name": "nodes", "status": "Ready"}]} if way == "dependsOn" else {}
    order = {"startupPolicy": {"startupPolicyOrder": way}} if way == "InOrder" else {}
    jobset(
        stage, [job("nodes", 2, template(3)), job("launcher", 1, template(3, 2), **after)], **order
    )
    add(life, "nodes", 3, of_job("nodes"))
    stage.lead()
    life.run()
    assert (life.running(), life.reason("nodes")) == ({}, "GangIncomplete")
    add(life, "nodes", 3, of_job("nodes", index=1))
    life.run()
    life.add("rival")
    life.run()
    assert (life.running(), kept(stage)) == ({"nodes": 2}, 2)
    add(life, "launcher", 3, of_job("launcher"), gpus=2)
    life.run()
    assert (life.running(), kept(stage)) == ({"nodes": 2, "launcher": 1}, 0)


def test_a_new_leader_keeps_no_room_for_members_that_have_succeeded(stage, life):
    stage.node("n", "t4:2")
    late = job("late", 1, template(2), dependsOn=[{"name": "first"}])
    jobset(stage, [job("first", 1, template(2)), late])
    stage.lead()
    for name in ("first", "late"):
        add(life, name, 2, of_job(name))
        life.run()
    life.finish("team/late-1")
    stage.lead()
    life.run()
    assert (life.running(), kept(stage)) == ({"first": 1}, 0)


def test_each_exclusive_job_gets_a_rack_of_its_own_that_holds_it(stage, life):
    for name, gpus in {"a": 3, "b": 1, "c": 8, "d": 2}.items():
        stage.node(name, f"t4:{gpus}", {RACK: name})
    exclusive = {f"alpha.{JOBSET}/exclusive-topology": RACK}
    jobset(stage, [job("work", 3, template(6), replicas=2)], exclusive)
    for replica in (0, 1):
        add(life, f"job{replica}", 6, of_job("work", replica), exclusive)
    stage.lead()
    life.run()
    assert (life.running(), kept(stage)) == ({"job0": 1, "job1": 1}, 4)
    for replica in (1, 0):
        for index in (1, 2):
            add(life, f"job{replica}", 6, of_job("work", replica, index), exclusive)
    life.run()
    assert sorted([nodes_of(life, "job0"), nodes_of(life, "job1")]) == [["a"] * 3, ["c"] * 3]


def test_a_gang_whose_allocation_fails_keeps_no_room_and_starts_later(stage, life):
    async def refuse(write):
        if write.has("allocationTimestamp"):
            raise RefusedError(403, "by policy")

    stage.node("n", "t4:4")
    stage.api.before_write = refuse
    leader_worker_set(stage, 2)
    add(life, "leader", 2, of_group(0))
    stage.lead()
    life.run(20)
    assert life.running() == {}
    stage.api.before_write = None
    life.run(90)
    assert (life.running(), kept(stage)) == ({"leader": 1}, 1)


def test_leaders_that_each_promise_a_thousand_workers_keep_nobody_else_waiting(stage, life):
    stage.node("n", "t4:4", {RACK: "a"})
    for number in range(30):
        labels = of_group(0) | {f"{LWS}/group-key": str(number)}
        add(life, "leader", 1024, labels, {f"{LWS}/exclusive-topology": RACK})
    stage.lead()
    life.add("polite", "elsewhere")
    life.run(1)
    assert life.running() == {"polite": 1}
    life.run(60)
    assert life.reason("leader") == "TooLarge"
    waiting = stage.leader._engine.queue.classes()
    assert [len(gang.head.awaited) for gang in waiting] == [1] * 30
    decisions = stage.decisions()
    life.finish(*life.pods("polite"))
    life.run()
    assert stage.decisions() == decisions


def test_a_gang_that_was_too_large_starts_in_room_that_is_freed_after_a_node_has_come(stage, life):
    stage.node("a", "t4:2")
    life.add("other")
    leader_worker_set(stage, 3)
    add(life, "leader", 3, of_group(0))
    stage.lead()
    life.run()
    assert life.reason("leader") == "TooLarge"
    assert "there is room for 1, which count as claims below" in life.condition("leader")["message"]
    stage.node("b", "t4:1")
    life.run()
    life.finish("team/other-0")
    life.run()
    assert life.running() == {"leader": 1}


def test_a_gang_with_too_many_late_groups_is_told_so(stage, life):
    stage.node("n", "t4:4", {RACK: "a"})
    late = job("late", 2, template(999), replicas=10**9, dependsOn=[{"name": "first"}])
    jobset(
        stage, [job("first", 1, template(999)), late], {f"alpha.{JOBSET}/exclusive-topology": RACK}
    )
    add(life, "first", 999, of_job("first"))
    stage.lead()
    life.run()
    assert "over 64 groups of its gang's pods" in life.condition("first")["message"]
