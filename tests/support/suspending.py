"""Suspendable pods on a real cluster, and what the simulated GPU says of them."""

from gpu_core import names
from gpu_sandbox.hardware import processes
from gpu_sandbox.loads import LOAD
from tests.support import make
from tests.support.cluster import eventually

DRIVER = "580.65.06"
ON_GPU, ON_HOST = processes.RUNNING, processes.CHECKPOINTED


def begin(cluster, copy_time=0):
    """One T4 on which suspending works, and the PriorityClass `urgent`."""
    cluster.use_gpus("t4:1", driver_version=DRIVER)
    cluster.machine().set_node(copy_time_scale=copy_time)
    cluster.add_for_test(make.priority_class("urgent", 100))


def loaded(name, load="12000,50", ram="16Gi", suspend=True, **fields):
    """Two such pods do not fit into a T4 together."""
    resources = {"limits": {"memory": ram}, "requests": {"memory": "32Mi"}}
    pod = make.pod(name, containers=[make.container(resources=resources)], **fields)
    notes = {LOAD: load} | ({names.SUSPEND: "true"} if suspend else {})
    return make.noted(make.asking(pod, "1"), notes)


def urgent():
    return loaded("urgent", suspend=False, priorityClassName="urgent")


def condition(cluster, name, kind):
    conditions = cluster.get("pods", name)["status"].get("conditions", ())
    return next((c for c in conditions if c["type"] == kind), {})


def step(cluster, name):
    return condition(cluster, name, names.SUSPENDED_CONDITION).get("reason")


def reaches(cluster, name, wanted, seconds=90):
    def check():
        assert step(cluster, name) == wanted, cluster.events(name)
        return True

    eventually(check, seconds)


def process_of(cluster, pod):
    return cluster.machine().loads().get(pod["metadata"]["uid"])


def state_of(cluster, pod):
    process = process_of(cluster, pod)
    return process and processes.state_of(process)


def start_suspendable(cluster, name, load="12000,50"):
    cluster.create(loaded(name, load))
    pod = cluster.running(name)
    eventually(
        lambda: condition(cluster, name, names.SUSPENDABLE_CONDITION).get("status") == "True"
    )
    eventually(lambda: process_of(cluster, pod))
    return pod


def containers_of(pod):
    return [(s["containerID"], s["restartCount"]) for s in pod["status"]["containerStatuses"]]
