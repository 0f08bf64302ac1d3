"""The controller's memory for pods that have no GPU, which are most of a cluster's."""

import functools
import hashlib
from collections.abc import AsyncIterator

from benchmarks.rig import Json, Rig, control_plane, each, node_name, resident_mib
from gpu_core.client import resources
from gpu_core.client.client import MERGE

_PODS = 5000
_TIME = "2026-01-01T00:00:00Z"


def _container(name: str, app: str) -> Json:
    probe = {"httpGet": {"path": "/healthz", "port": 8080}}
    return {
        "name": name,
        "image": f"registry.example.com/{app}/{name}:1.2.3",
        "env": [{"name": f"{app.upper()}_SETTING_{n}", "value": "x" * 30} for n in range(20)],
        "ports": [{"containerPort": 8080}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
        "volumeMounts": [{"name": f"v{n}", "mountPath": f"/etc/{app}/{n}"} for n in range(4)],
        "livenessProbe": probe,
        "readinessProbe": probe,
    }


def _status(pod: Json) -> Json:
    digest = hashlib.sha256(pod["metadata"]["name"].encode()).hexdigest()
    kinds = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    containers = [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"{container['image']}@sha256:{digest}",
            "containerID": f"containerd://{digest}",
            "ready": True,
            "restartCount": 0,
            "state": {"running": {"startedAt": _TIME}},
            "resources": container["resources"],
            "allocatedResources": container["resources"]["requests"],
        }
        for container in pod["spec"]["containers"]
    ]
    conditions = [{"type": kind, "status": "True", "lastTransitionTime": _TIME} for kind in kinds]
    return {"phase": "Running", "conditions": conditions, "containerStatuses": containers}


async def _add(rig: Rig, number: int) -> int:
    """Each pod is of another application, so that none share anything. Returns its size."""
    app = f"app{number}"
    labels = {f"app.kubernetes.io/{key}": app for key in ("name", "instance", "part-of", "version")}
    metadata = {
        "name": f"{app}-7d9c5b6f8-x2k4p",
        "labels": labels | {"pod-template-hash": "7d9c5b6f8", "team": "platform"},
        "annotations": {f"example.com/note-{n}": app * 20 for n in range(4)},
    }
    spec = {
        "nodeName": node_name(number % 100),
        "containers": [_container(name, app) for name in ("server", "proxy")],
        "volumes": [{"name": f"v{n}", "configMap": {"name": f"{app}-{n}"}} for n in range(4)],
    }
    pod: Json = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    await rig.client.write("POST", resources.PODS.collection("default"), pod)
    path = resources.PODS.path(f"default/{metadata['name']}", "status")
    return len(await rig.client.write("PATCH", path, {"status": _status(pod)}, MERGE))


async def plain_pods() -> AsyncIterator[str]:
    async with control_plane(100) as rig:
        size = await _add(rig, _PODS)
        await rig.until_quiet()
        before = resident_mib(rig.controller_pid)

        def each_kib() -> float:
            return (resident_mib(rig.controller_pid) - before) * 1024 / _PODS

        await each(functools.partial(_add, rig, number) for number in range(_PODS))
        await rig.until_quiet()
        yield f"{_PODS} pods of {size / 1024:.0f} KiB each: {each_kib():.1f} KiB for each, as they come"
        rig.sandbox.stop("controller")
        await rig.start_controller()
        yield f"{each_kib():.1f} KiB for each, in a new leader"
