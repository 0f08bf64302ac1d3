"""A gang of four pods with one GPU each, in each way that JobSet and LeaderWorkerSet can make it."""

from tests.support import make

NAME, SIZE, RACK = "gang", 4, "example.com/rack"
JOB_IN_A_RACK = {"alpha.jobset.sigs.k8s.io/exclusive-topology": RACK}
GROUP_IN_A_RACK = {"leaderworkerset.sigs.k8s.io/exclusive-topology": RACK}
SUBGROUP_IN_A_RACK = {"leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology": RACK}


def template(*, has_gpu=True, **spec):
    pod = make.pod(NAME, **spec)
    if has_gpu:
        pod = make.annotated(pod, gpu="1", gang_size=str(SIZE))
    annotations = pod["metadata"].get("annotations", {})
    return {"metadata": {"annotations": annotations}, "spec": pod["spec"]}


def jobs(name, pods, *, replicas=1, has_gpu=True, **after):
    """`leader="Ready"` makes them depend on the Jobs of that name. One failed pod fails its Job."""
    spec = {"parallelism": pods, "completions": pods, "backoffLimit": 0}
    spec["template"] = template(has_gpu=has_gpu, restartPolicy="Never")
    depends = [{"name": other, "status": status} for other, status in after.items()]
    made = {"name": name, "replicas": replicas, "template": {"spec": spec}}
    return made | ({"dependsOn": depends} if depends else {})


def jobset(*replicated, annotations=None, **spec):
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": NAME, "annotations": annotations or {}},
        "spec": {"replicatedJobs": replicated, "failurePolicy": {"maxRestarts": 1}, **spec},
    }


def leader_worker_set(annotations=None, startup="LeaderCreated", name=NAME, **group):
    usual = {"size": SIZE, "leaderTemplate": template(), "workerTemplate": template()}
    group = usual | {"restartPolicy": "RecreateGroupOnPodRestart"} | group
    return {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"leaderWorkerTemplate": group, "startupPolicy": startup},
    }


_LEADER, _WORKERS = jobs("leader", 1), jobs("workers", SIZE - 1)
JOBSETS = {
    "jobset": jobset(_LEADER, _WORKERS),
    "jobset-exclusive": jobset(jobs("workers", SIZE), annotations=JOB_IN_A_RACK),
    "jobset-depends-on": jobset(_LEADER, jobs("workers", SIZE - 1, leader="Ready")),
    "jobset-in-order": jobset(_LEADER, _WORKERS, startupPolicy={"startupPolicyOrder": "InOrder"}),
}
LEADER_WORKER_SETS = {
    "lws": leader_worker_set(),
    "lws-exclusive": leader_worker_set(GROUP_IN_A_RACK),
    "lws-leader-ready": leader_worker_set(startup="LeaderReady"),
}
ALL = JOBSETS | LEADER_WORKER_SETS
MADE_AT_ONCE = ("jobset", "lws")
