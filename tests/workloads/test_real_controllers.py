"""Gangs that the real controllers of JobSet and LeaderWorkerSet make, behind their real webhooks."""

import pytest

from tests.support import make, nics, pods
from tests.support.cluster import ROOT, Cluster, eventually
from tests.workloads import gangs, operators
from tests.workloads.racks import OPTIONS, RACKS, Racks, gpus_of, racks_of, uids

pytestmark = [pytest.mark.upstream, pytest.mark.minutes(4)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster.up(tmp_path_factory.mktemp("workloads"), **OPTIONS) as cluster:
        operators.start_jobset(cluster)
        operators.start_leader_worker_set(cluster)
        yield cluster


@pytest.fixture
def racks(shared):
    with shared.test():
        yield Racks(shared)
        for plural in ("jobsets", "leaderworkersets"):
            shared.delete(plural)


def start_in_just_enough_room(racks, way):
    cluster = racks.cluster
    # Two GPUs are free. For a gang that needs one rack, two are free in each.
    racks.fill("node-2", "node-3", *([] if "exclusive" in way else ["node-4"]))
    if way not in gangs.MADE_AT_ONCE:
        racks.allow_pods(1)
    cluster.create(gangs.ALL[way])
    racks.waits_with_nothing()
    if "exclusive" in way:
        racks.fill("node-4")
    racks.free("node-2")
    if way in gangs.MADE_AT_ONCE:
        return racks.whole()

    first = racks.whole(1)
    return keep_room_from_a_rival(racks, first)


def keep_room_from_a_rival(racks, first):
    cluster, rivals = racks.cluster, racks.cluster.new_namespace()
    cluster.create(make.asking(make.pod("rival"), "1"), namespace=rivals)
    cluster.waiting("rival", "Held", rivals)
    cluster.delete("resourcequotas", "gpus")
    members = racks.whole()
    assert uids(first) < uids(members)
    cluster.remove("rival", namespace=rivals)
    return members


def lose_a_node_and_come_back(racks, members):
    racks.fill("node-1")
    eventually(lambda: not uids(members) & uids(pods.bound_pods(racks.cluster)))
    racks.waits_with_nothing()
    racks.free("node-1")
    return racks.whole(after=members)


@pytest.mark.parametrize("way", gangs.JOBSETS)
def test_a_jobset_starts_whole_is_reclaimed_whole_and_restarts(racks, way):
    cluster = racks.cluster
    members = start_in_just_enough_room(racks, way)
    members = lose_a_node_and_come_back(racks, members)
    status = cluster.get("jobsets", gangs.NAME)["status"]
    assert (status.get("restarts", 0), status.get("terminalState")) == (0, None)

    failing = members[-1]["metadata"]["name"]
    cluster.patch("pods", f"{failing}/status", {"status": {"phase": "Failed"}})
    assert racks_of(racks.whole(after=members)) == {"a"}
    status = cluster.get("jobsets", gangs.NAME)["status"]
    assert (status["restarts"], status.get("terminalState")) == (1, None)


@pytest.mark.parametrize("way", gangs.LEADER_WORKER_SETS)
def test_a_leader_worker_set_starts_whole_is_reclaimed_whole_restarts_and_rolls(racks, way):
    cluster = racks.cluster
    members = start_in_just_enough_room(racks, way)
    members = lose_a_node_and_come_back(racks, members)

    worker = members[-1]
    restarted = [status | {"restartCount": 1} for status in worker["status"]["containerStatuses"]]
    body = {"status": {"containerStatuses": restarted}}
    cluster.patch("pods", f"{worker['metadata']['name']}/status", body)
    members = racks.whole(after=members)

    changed = {"metadata": {"labels": {"version": "2"}}}
    templates = {"leaderTemplate": changed, "workerTemplate": changed}
    cluster.patch("leaderworkersets", gangs.NAME, {"spec": {"leaderWorkerTemplate": templates}})
    members = racks.whole(after=members)
    assert {pod["metadata"]["labels"]["version"] for pod in members} == {"2"}


@pytest.mark.parametrize("way", ["jobset-exclusive", "lws-leader-ready"])
def test_room_for_the_later_pods_outlives_our_controller(racks, way):
    racks.fill("node-3", "node-4")
    racks.allow_pods(1)
    racks.cluster.create(gangs.ALL[way])
    first = racks.whole(1)
    racks.cluster.set_controller()
    keep_room_from_a_rival(racks, first)


@pytest.mark.parametrize(
    "halves",
    [
        gangs.jobset(gangs.jobs("half", 2, replicas=2), annotations=gangs.JOB_IN_A_RACK),
        gangs.leader_worker_set(gangs.SUBGROUP_IN_A_RACK, subGroupPolicy={"subGroupSize": 2}),
    ],
    ids=["jobs", "subgroups"],
)
def test_halves_that_each_need_a_rack_wait_until_both_have_one(racks, halves):
    racks.fill("node-3", "node-4")
    racks.cluster.create(halves)
    racks.waits_with_nothing()
    racks.free("node-4")
    members = racks.whole()
    assert sorted([*racks_of(members[:2]), *racks_of(members[2:])]) == ["a", "b"]


def test_an_exclusive_group_leaves_alone_a_free_rack_that_another_group_has(racks):
    cluster = racks.cluster
    idle = gangs.template(has_gpu=False, nodeSelector={gangs.RACK: "a"})
    other = gangs.leader_worker_set(
        gangs.GROUP_IN_A_RACK, name="other", size=1, leaderTemplate=idle
    )
    cluster.create(other)
    cluster.running("other-0")
    racks.fill("node-3")
    cluster.create(gangs.ALL["lws-exclusive"])
    assert "rack=b, lacks room for 2" in cluster.waiting("gang-0", "NoRoom")
    racks.free("node-3")
    eventually(lambda: len(pods.allocated(cluster)) == 4)
    cluster.delete("leaderworkersets", "other")
    assert racks_of(racks.whole()) == {"b"}


def test_steps_with_no_gpu_run_before_and_after_the_gang(racks):
    """As in Kubeflow Trainer's runtimes, which fetch the data first."""
    cluster = racks.cluster
    steps = [gangs.jobs("fetch", 1, has_gpu=False), gangs.jobs("node", 4, fetch="Complete")]
    cluster.create(gangs.jobset(*steps, gangs.jobs("launcher", 1, has_gpu=False, node="Ready")))
    (fetching,) = eventually(lambda: pods.bound_pods(cluster))
    racks.fill("node-2", "node-3", "node-4")
    racks.succeed(cluster.running(fetching["metadata"]["name"]))
    racks.waits_with_nothing()
    racks.free("node-2")
    eventually(lambda: len(pods.bound_pods(cluster)) == 5)
    assert len(pods.allocated(cluster)) == 4


def test_members_that_wait_for_another_to_complete_start_once_it_has_gone(racks):
    racks.fill("node-3", "node-4")
    steps = gangs.jobs("prepare", 1), gangs.jobs("workers", 3, prepare="Complete")
    racks.cluster.create(gangs.jobset(*steps))
    (first,) = racks.whole(1)
    racks.succeed(first)
    racks.whole(3, after=[first])


def apply_recipe(cluster, name):
    file = ROOT / f"examples/recipes/{name}.yaml"
    done = cluster.attempt("kubectl", "apply", "-n", cluster.namespace, "-f", file)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_serving_recipe_keeps_each_group_in_a_rack_and_rolls_over_on_full_gpus(racks):
    def assert_one_rack_each(members):
        leader_0, worker_0, leader_1, worker_1 = members
        found = [*racks_of([leader_0, worker_0]), *racks_of([leader_1, worker_1])]
        assert sorted(found) == ["a", "b"]
        assert [len(gpus_of(pod)) for pod in members] == [2] * 4

    cluster = racks.cluster
    racks.fill("node-2", "node-3")
    apply_recipe(cluster, "serving")
    eventually(lambda: len(cluster.list("pods")) == 4)
    racks.waits_with_nothing()
    racks.free("node-2")
    eventually(lambda: len(pods.bound_pods(cluster)) == 2)
    assert len(pods.allocated(cluster)) == 2
    racks.free("node-3")
    assert_one_rack_each(members := racks.whole())
    selector = cluster.get("services", "llm-api")["spec"]["selector"]
    served = [p["metadata"] for p in members if selector.items() <= p["metadata"]["labels"].items()]
    assert [metadata["name"] for metadata in served] == ["llm-0", "llm-1"]

    changed = {"workerTemplate": {"metadata": {"labels": {"version": "2"}}}}
    cluster.patch("leaderworkersets", "llm", {"spec": {"leaderWorkerTemplate": changed}})
    assert_one_rack_each(racks.whole(after=members))


def test_the_training_recipe_takes_the_rack_where_each_gpu_has_a_nic_beside_it(racks):
    cluster = racks.cluster
    for node in RACKS:
        # The simulator has a node's first two GPUs on root 00.
        near = "pci0000:7f" if node == "node-2" else "pci0000:00"
        devices = [nics.device("far", "pci0000:7f", rdma=True)]
        devices += [nics.device("ethernet", near, rdma=False)]
        devices += [nics.device(f"near-{n}", near, rdma=True) for n in range(2)]
        cluster.add_for_test(nics.slice_of(node, devices))
    # Only node-1 and node-4 can take a worker now, and they are in different racks.
    racks.fill("node-3")
    apply_recipe(cluster, "training-in-a-rack")
    eventually(lambda: len(cluster.list("pods")) == 2)
    racks.waits_with_nothing()
    racks.free("node-3")
    members = racks.whole(2)
    assert (racks_of(members), [len(gpus_of(pod)) for pod in members]) == ({"b"}, [2, 2])
    given = [sorted(nics.results(claim)) for claim in cluster.list("resourceclaims")]
    assert sorted(given) == [[f"{n}/near-0", f"{n}/near-1"] for n in ("node-3", "node-4")]
    cluster.delete("deviceclasses", "rdma-nic")
