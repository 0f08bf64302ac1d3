"""The stand-in kubelet ends deleted pods as the real one does."""

import pytest

from gpu_sandbox.pod_endings import ON_SIGTERM
from tests.support import make
from tests.support.cluster import Cluster, eventually


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    with Cluster.up(tmp_path_factory.mktemp("endings"), gpus="t4:1", stand_in=True) as cluster:
        yield cluster


@pytest.fixture
def cluster(stand_in):
    with stand_in.test():
        yield stand_in


def start_kept(cluster, name, on_sigterm):
    """A finalizer keeps the pod, so that its last status can be read."""
    pod = make.asking(make.pod(name, terminationGracePeriodSeconds=86400), "1")
    pod = make.noted(pod, {ON_SIGTERM: on_sigterm} if on_sigterm else {})
    pod["metadata"]["finalizers"] = ["example.com/keep"]
    cluster.create(pod)
    cluster.running(name)


def last_status(cluster, name):
    """Returns the phase and the exit code, and lets the pod go."""
    eventually(lambda: cluster.get("pods", name)["metadata"]["deletionGracePeriodSeconds"] == 0)
    status = cluster.get("pods", name)["status"]
    cluster.patch("pods", name, {"metadata": {"finalizers": None}})
    (container,) = status["containerStatuses"]
    conditions = {condition["type"]: condition["status"] for condition in status["conditions"]}
    assert (conditions["Ready"], conditions["PodScheduled"]) == ("False", "True")
    assert (container["ready"], list(container["state"])) == (False, ["terminated"])
    return status["phase"], container["state"]["terminated"]["exitCode"]


@pytest.mark.parametrize(
    ("on_sigterm", "ending"), [(None, ("Failed", 143)), ("Succeed", ("Succeeded", 0))]
)
def test_a_deleted_pod_ends_at_once_and_frees_its_gpu_despite_a_finalizer(
    cluster, on_sigterm, ending
):
    start_kept(cluster, "first", on_sigterm)
    cluster.delete("pods", "first", grace=86400)
    cluster.start("next")
    cluster.running("next")
    assert last_status(cluster, "first") == ending


def test_a_pod_that_ignores_sigterm_runs_until_its_grace_period_is_cut_short(cluster):
    start_kept(cluster, "deaf", "Ignore")
    cluster.delete("pods", "deaf", grace=86400)
    cluster.start("next")
    cluster.waiting("next", "NoRoom")
    assert cluster.get("pods", "deaf")["status"]["phase"] == "Running"
    cluster.delete("pods", "deaf", grace=3)
    assert last_status(cluster, "deaf") == ("Failed", 137)
    cluster.running("next")


def test_a_job_that_waits_for_its_pod_to_fail_replaces_it(cluster):
    job = make.asking(make.job("train", 1), "1")
    job["spec"]["podReplacementPolicy"] = "Failed"
    cluster.create(job)
    (first,) = cluster.all_running(1)
    cluster.remove(first["metadata"]["name"])
    cluster.all_running(1)
