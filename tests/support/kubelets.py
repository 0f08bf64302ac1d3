"""For nodes that exist only in the API: reports their pods as ready, and ends deleted ones."""

import contextlib
from collections import Counter
from datetime import UTC, datetime

from gpu_core.k8s.pod import Pod
from gpu_sandbox import pod_endings
from tests.support.background import Background
from tests.support.rest import ApiError


class Kubelets(Background):
    def __init__(self, cluster):
        super().__init__(join_seconds=10)
        self._cluster = cluster

    def _end(self, found):
        pod, now = Pod.model_validate(found), datetime.now(UTC)
        if pod_endings.seconds_left(pod, now):
            return
        meta = pod.metadata
        if not pod.finished:
            status = pod_endings.final_status(pod, now)
            # This patch replaces whole lists, and Jobs read the DisruptionTarget condition.
            conditions = [*found["status"].get("conditions", ()), *status["conditions"]]
            status["conditions"] = list({c["type"]: c for c in conditions}.values())
            body = {"metadata": {"resourceVersion": meta.resource_version}, "status": status}
            self._cluster.patch("pods", f"{meta.name}/status", body, meta.namespace)
        self._cluster.delete("pods", meta.name, meta.namespace, grace=0)

    def _serve(self, pod):
        meta = pod["metadata"]
        name, namespace = meta["name"], meta["namespace"]
        if "deletionTimestamp" in meta:
            self._end(pod)
        elif pod["status"]["phase"] == "Pending":
            container = {"name": "main", "image": "", "imageID": "", "containerID": "c://1"}
            container |= {"ready": True, "restartCount": 0}
            conditions = [*pod["status"].get("conditions", ()), {"type": "Ready", "status": "True"}]
            status = {
                "phase": "Running",
                "conditions": conditions,
                "containerStatuses": [container],
            }
            body = {"metadata": {"resourceVersion": meta["resourceVersion"]}, "status": status}
            self._cluster.patch("pods", f"{name}/status", body, namespace)

    def run(self):
        while not self.stopping.wait(0.15):
            for pod in self._cluster.list("pods", "", "fieldSelector=spec.nodeName!="):
                with contextlib.suppress(ApiError):
                    self._serve(pod)

    def running(self):
        """How many pods of each app run."""
        pods = self._cluster.list("pods", "", "fieldSelector=status.phase=Running,spec.nodeName!=")
        staying = (pod["metadata"] for pod in pods if "deletionTimestamp" not in pod["metadata"])
        return dict(Counter(meta.get("labels", {}).get("app", meta["name"]) for meta in staying))
