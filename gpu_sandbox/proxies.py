"""Lets the API server's proxy reach a driver that runs as plain processes.

That proxy leads only to pods and nodes. So the controller's Service gets a pod that never runs, with
the controller's address, and the controller may ask the plugins by their nodes.
"""

import json
from typing import Any

from gpu_sandbox import control_plane
from gpu_sandbox.isolation import NODE_ADDRESS
from gpu_sandbox.sandbox import Sandbox

Json = dict[str, Any]

_NAME = "gpu-sandbox-proxy"
_RBAC = "rbac.authorization.k8s.io"


def objects_for(sandbox: Sandbox, documents: list[Json]) -> list[Json]:
    """`documents` are the chart's."""
    services = (document for document in documents if document["kind"] == "Service")
    service = next(s for s in services if s["metadata"]["name"].endswith("-tenants"))
    account = service["metadata"]["name"].removesuffix("tenants") + "controller"
    port = control_plane.port(sandbox, "controller")
    # Kubernetes makes no endpoint of a pod that is on no node. It mirrors this into a slice.
    target = {"kind": "Pod", "namespace": sandbox.namespace, "name": _NAME}
    subset = {"addresses": [{"ip": NODE_ADDRESS, "targetRef": target}], "ports": [{"port": port}]}
    pod = {
        "schedulerName": "none",
        "serviceAccountName": account,
        "containers": [{"name": "main", "image": "never-pulled"}],
    }
    role = {"apiVersion": f"{_RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": _NAME}}
    binding = {
        "kind": "ClusterRoleBinding",
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": _NAME},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": sandbox.namespace}],
    }
    return [
        role | {"rules": [{"apiGroups": [""], "resources": ["nodes/proxy"], "verbs": ["get"]}]},
        role | binding,
        service | {"spec": {"ports": [{"port": 80, "targetPort": port}]}},
        {
            "apiVersion": "v1",
            "kind": "Endpoints",
            "metadata": service["metadata"],
            "subsets": [subset],
        },
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": _NAME, "namespace": sandbox.namespace},
            "spec": pod,
        },
    ]


def mark_ready(sandbox: Sandbox) -> None:
    status = {
        "phase": "Running",
        "podIP": NODE_ADDRESS,
        "podIPs": [{"ip": NODE_ADDRESS}],
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    where = [f"--namespace={sandbox.namespace}", "--subresource=status", "--type=merge"]
    sandbox.run("kubectl", "patch", "pod", _NAME, *where, "-p", json.dumps({"status": status}))
