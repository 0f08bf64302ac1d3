"""Gangs that the real controllers of JobSet and LeaderWorkerSet make, behind their real webhooks."""

import pytest

from tests.support import make, pods
from tests.support.cluster import ROOT, Cluster, eventually
from tests.workloads import gangs, operators
from tests.workloads.racks import OPTIONS, Racks, gpus_of, racks_of, uids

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
        # This keeps the later pods from being made, for as long as the test needs.
        cluster.create(make.quota({"pods": "1"}))
        eventually(lambda: cluster.get("resourcequotas", "gpus")["status"].get("hard"))
    cluster.create(gangs.ALL[way])
    racks.waits_with_nothing()
    if "exclusive" in way:
        racks.fill("node-4")
    racks.free("node-2")
    if way in gangs.MADE_AT_ONCE:
        return racks.whole()

    first = racks.whole(1)
    rivals = cluster.new_namespace()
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
    racks.free("node-3")
    assert_one_rack_each(members := racks.whole())
    selector = cluster.get("services", "llm-api")["spec"]["selector"]
    served = [p["metadata"] for p in members if selector.items() <= p["metadata"]["labels"].items()]
    assert [metadata["name"] for metadata in served] == ["llm-0", "llm-1"]

    changed = {"workerTemplate": {"metadata": {"labels": {"version": "2"}}}}
    cluster.patch("leaderworkersets", "llm", {"spec": {"leaderWorkerTemplate": changed}})
    assert_one_rack_each(racks.whole(after=members))
