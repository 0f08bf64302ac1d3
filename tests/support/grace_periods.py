"""For nodes with a real kubelet, whether the plugin runs there as a process or as a pod."""

from gpu_sandbox import real_node
from tests.support import make
from tests.support.cluster import eventually

DAY = 86400
DEAF = "trap 'echo SIGTERM' TERM; echo ready; while :; do sleep 1; done"


def _start_deaf(cluster, name):
    """Returns the id of its container, which the kubelet has begun to stop and will give a day."""
    container = make.container(claims=[name], command=["sh", "-c", DEAF])
    spec = make.mps(40) | make.on_index(0)
    cluster.start(name, spec, containers=[container], terminationGracePeriodSeconds=DAY)
    (status,) = cluster.running(name)["status"]["containerStatuses"]
    eventually(lambda: "ready" in cluster.run("kubectl", "logs", "-n", cluster.namespace, name))
    cluster.delete("pods", name)
    eventually(lambda: "SIGTERM" in cluster.run("kubectl", "logs", "-n", cluster.namespace, name))
    return status["containerID"].rpartition("/")[2]


def _running(cluster):
    rows = map(str.split, real_node.ctr(cluster.sandbox, "tasks", "list").splitlines())
    return {row[0] for row in rows if row[-1] == "RUNNING"}


def check_that_cutting_it_ends_the_pod(cluster, grace):
    cut, spared = _start_deaf(cluster, "cut"), _start_deaf(cluster, "spared")
    cluster.start("next", make.mps(40) | make.on_index(0))
    cluster.waiting("next", "NoRoom")
    cluster.delete("pods", "cut", grace=grace)
    eventually(lambda: cut not in _running(cluster))
    cluster.event("cut", "GracePeriodOver")
    cluster.running("next")
    # The GPU is passed on once the pod has ended, which can be before the kubelet removes the pod.
    eventually(lambda: "cut" not in cluster.pod_names())
    assert cluster.pod_names() == {"next", "spared"}
    assert spared in _running(cluster)
