"""What the webhook refuses in a Kueue queue. provisioning/test_kueue.py has the real Kueue."""

import pytest

from controller.admission import kueue
from gpu_core.k8s.model import InputError
from tests.support import make
from tests.support.rest import ApiError

LABELS = {kueue.QUEUE_LABEL: "gpus"}
TEMPLATE = make.asking(make.job("j", 1), "1")["spec"]["template"]
SPECS = {
    "Job": {"template": TEMPLATE},
    "StatefulSet": {"template": TEMPLATE},
    "JobSet": {"replicatedJobs": [{}, {"template": {"spec": {"template": TEMPLATE}}}]},
    "LeaderWorkerSet": {"leaderWorkerTemplate": {"leaderTemplate": TEMPLATE}},
    "RayJob": {"rayClusterSpec": {"workerGroupSpecs": [{"template": TEMPLATE}]}},
    "PyTorchJob": {"pytorchReplicaSpecs": {"Worker": {"template": TEMPLATE}}},
    "TrainJob": {"podTemplateOverrides": [{"metadata": TEMPLATE["metadata"]}]},
    "SparkApplication": {"executor": TEMPLATE["metadata"]},
}


def queued(item, **metadata):
    return item | {"metadata": item.get("metadata", {}) | {"labels": LABELS, **metadata}}


def refusal(item, old=None):
    try:
        return kueue.check(item, old, "it")
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("kind", SPECS)
def test_the_annotation_is_refused_in_any_template_but_only_in_a_queue(kind):
    item = {"kind": kind, "spec": SPECS[kind]}
    assert kueue.REMEDY in refusal(queued(item))
    assert refusal(item) is None
    assert refusal(queued(item | {"spec": {"annotations": 1, "template": [None]}})) is None


@pytest.mark.parametrize("item", [make.pod("p"), make.deployment("d", 1)])
@pytest.mark.parametrize(
    ("value", "counts"),
    [("2", True), ("small", True), ("8Gi", False), (" 25%", False), ("1g.10gb", False)],
)
def test_where_kueue_reads_pods_only_what_it_cannot_count_is_refused(item, value, counts):
    assert (refusal(queued(make.asking(item, value))) is None) == counts


@pytest.mark.parametrize(
    ("owner", "is_refused"), [("ReplicaSet", False), ("CronJob", True), ("Workflow", True)]
)
def test_what_an_owner_makes_is_judged_unless_the_owner_was(owner, is_refused):
    pod = make.asking(make.pod("p"), "8Gi")
    owners = [make.owner() | {"kind": owner}]
    assert bool(refusal(queued(pod, ownerReferences=owners))) == is_refused


def test_the_workers_of_a_stored_leader_worker_set_can_still_be_made():
    labels = LABELS | {"leaderworkerset.sigs.k8s.io/name": "llm"}
    metadata = {"labels": labels, "ownerReferences": [make.owner() | {"kind": "Pod"}]}
    workers = {"kind": "StatefulSet", "metadata": metadata, "spec": SPECS["StatefulSet"]}
    assert refusal(workers) is None
    assert refusal(queued(workers))


def test_what_was_stored_stays_editable():
    plain = make.job("j", 1)
    job = make.asking(plain, "1")
    assert refusal(queued(make.asking(job, "2")), old=queued(job)) is None
    assert refusal(queued(job, deletionTimestamp="2027-01-01T00:00:00Z"), old=job) is None
    assert refusal(queued(job), old=job)
    assert refusal(queued(job), old=queued(plain))


def test_the_api_server_asks_about_new_workloads_and_about_a_label_that_is_added(api):
    job = make.asking(make.job("j", 1), "1")
    job["spec"]["suspend"] = True
    spec = {"schedule": "@daily", "jobTemplate": queued({"spec": job["spec"]})}
    pod = queued(make.asking(make.pod("p"), "8Gi"))
    for item in (queued(job), job | {"kind": "CronJob", "spec": spec}, pod):
        with pytest.raises(ApiError, match=f"{item['kind']} . is in a Kueue queue"):
            api.create(item)
    api.create(job)
    with pytest.raises(ApiError, match="Kueue cannot count the annotation"):
        api.patch("jobs", "j", {"metadata": {"labels": LABELS}})
