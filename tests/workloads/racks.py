"""Two racks of two nodes, with two T4s in each node, and the verbs for gangs on them."""

import json
import re

from gpu_sandbox.stand_in import ANNOTATION
from tests.support import make, pods
from tests.support.cluster import CONDITION, eventually
from tests.workloads.gangs import RACK, SIZE

RACKS = {"node-1": "a", "node-2": "a", "node-3": "b", "node-4": "b"}
OPTIONS = {"stand_in": True, "nodes": len(RACKS), "gpus": "t4:2"}


def uids(found):
    return {pod["metadata"]["uid"] for pod in found}


def gpus_of(pod):
    """Each GPU that the plugin gave to the pod, with its node."""
    given = json.loads(pod["metadata"]["annotations"][ANNOTATION]).values()
    paths = {path for container in given for path in container["devices"]}
    return {(pod["spec"]["nodeName"], path) for path in paths if re.search(r"nvidia\d+$", path)}


def racks_of(found):
    return {RACKS[pod["spec"]["nodeName"]] for pod in found}


class Racks:
    """The gang is in the test's namespace, which has no budget. Another team is guaranteed six GPUs."""

    def __init__(self, cluster):
        self.cluster = cluster
        self._others = cluster.new_namespace()
        cluster.add_for_test(make.budget("others", [self._others], guaranteed="90Gi"))
        for node, rack in RACKS.items():
            cluster.patch("nodes", node, {"metadata": {"labels": {RACK: rack}}})

    def fill(self, *nodes):
        """The other team takes these nodes."""
        for node in nodes:
            pod = make.pod(node, nodeSelector={"kubernetes.io/hostname": node})
            self.cluster.create(make.asking(pod, "2"), namespace=self._others)
        for node in nodes:
            self.cluster.running(node, self._others)

    def free(self, node):
        self.cluster.remove(node, namespace=self._others)

    def allow_pods(self, count):
        """A ResourceQuota keeps a gang's later pods from being made, until the test deletes it."""
        self.cluster.create(make.quota({"pods": str(count)}))
        eventually(lambda: self.cluster.get("resourcequotas", "gpus")["status"].get("hard"))

    def succeed(self, pod):
        """Ends the pod well, and removes it once its Job has counted it."""
        name = pod["metadata"]["name"]
        self.cluster.patch("pods", f"{name}/status", {"status": {"phase": "Succeeded"}})
        eventually(lambda: not self.cluster.get("pods", name)["metadata"].get("finalizers"))
        self.cluster.remove(name)

    def whole(self, count=SIZE, after=()):
        """Waits until just so many pods run, each with GPUs of its own, and none is among `after`."""

        def check():
            found = self.cluster.list("pods")
            states = {
                pod["metadata"]["name"]: pod["metadata"].get("deletionTimestamp")
                or pod["status"]["phase"]
                for pod in found
            }
            assert list(states.values()) == ["Running"] * count, (states, self.reasons())
            assert not uids(found) & uids(after)
            return found

        found = eventually(check, 90)
        each = [gpus_of(pod) for pod in found]
        assert all(each)
        assert len(set.union(*each)) == sum(map(len, each))
        return found

    def reasons(self):
        """What the controller says of each pod, as its reason and its message."""
        return {
            pod["metadata"]["name"]: next(
                (
                    (c.get("reason"), c.get("message"))
                    for c in pod["status"].get("conditions", ())
                    if c["type"] == CONDITION and c["status"] == "False"
                ),
                (None, None),
            )
            for pod in self.cluster.list("pods")
        }

    def waits_with_nothing(self):
        """Waits until the gang has been tried and has found no room."""

        def check():
            reasons = self.reasons()
            assert reasons
            assert not {None, "GangIncomplete"} & {r for r, _ in reasons.values()}, reasons
            assert pods.allocated(self.cluster) == pods.bound_pods(self.cluster) == []
            return True

        eventually(check)
