"""A gang of four pods with one GPU each, in each way that JobSet and LeaderWorkerSet can make it."""

from tests.support import make

NAME, SIZE, RACK = "gang", 4, "example.com/rack"


def _template(**spec):
    pod = make.annotated(make.pod(NAME, **spec), gpu="1", gang_size=str(SIZE))
    return {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}


def _jobs(name, pods, **fields):
    """One failed pod fails the Job, and that restarts the JobSet."""
    spec = {"parallelism": pods, "completions": pods, "backoffLimit": 0}
    spec["template"] = _template(restartPolicy="Never")
    return {"name": name, "template": {"spec": spec}, **fields}


def _jobset(*jobs, annotations=None):
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": NAME, "annotations": annotations or {}},
        "spec": {"replicatedJobs": jobs, "failurePolicy": {"maxRestarts": 1}},
    }


def _leader_worker_set(annotations=None, **spec):
    group = {"size": SIZE, "leaderTemplate": _template(), "workerTemplate": _template()}
    group["restartPolicy"] = "RecreateGroupOnPodRestart"
    return {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": NAME, "annotations": annotations or {}},
        "spec": {"leaderWorkerTemplate": group, **spec},
    }


JOBSETS = {
    "jobset": _jobset(_jobs("leader", 1), _jobs("workers", SIZE - 1)),
    "jobset-exclusive": _jobset(
        _jobs("workers", SIZE), annotations={"alpha.jobset.sigs.k8s.io/exclusive-topology": RACK}
    ),
    "jobset-depends-on": _jobset(
        _jobs("leader", 1),
        _jobs("workers", SIZE - 1, dependsOn=[{"name": "leader", "status": "Ready"}]),
    ),
}
LEADER_WORKER_SETS = {
    "lws": _leader_worker_set(),
    "lws-exclusive": _leader_worker_set({"leaderworkerset.sigs.k8s.io/exclusive-topology": RACK}),
    "lws-leader-ready": _leader_worker_set(startupPolicy="LeaderReady"),
}
ALL = JOBSETS | LEADER_WORKER_SETS
MADE_AT_ONCE = ("jobset", "lws")
