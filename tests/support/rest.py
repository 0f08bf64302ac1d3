"""A bare client of the API server, through `kubectl proxy`. It shares no code with the driver's."""

import contextlib
import http.client
import json
import socket

from gpu_sandbox import keeper
from tests.support import make

_GROUPS = {
    "api/v1": "pods nodes namespaces events resourcequotas secrets services serviceaccounts "
    "limitranges persistentvolumes persistentvolumeclaims",
    "apis/apps/v1": "deployments daemonsets replicasets statefulsets",
    "apis/batch/v1": "jobs cronjobs",
    "apis/jobset.x-k8s.io/v1alpha2": "jobsets",
    "apis/leaderworkerset.x-k8s.io/v1": "leaderworkersets",
    "apis/scheduling.k8s.io/v1": "priorityclasses",
    "apis/policy/v1": "poddisruptionbudgets",
    "apis/coordination.k8s.io/v1": "leases",
    "apis/resource.k8s.io/v1": "resourceclaims resourceclaimtemplates resourceslices deviceclasses",
    f"apis/{make.API}": "gpunodes gpuclaimparameters migdeviceclaimparameters gpubudgets gpustandings",
}
_CLUSTER_WIDE = (
    "nodes",
    "namespaces",
    "resourceslices",
    "deviceclasses",
    "gpunodes",
    "gpubudgets",
    "priorityclasses",
    "persistentvolumes",
)


class ApiError(Exception):
    pass


class Rest:
    Error = ApiError

    def __init__(self, proxy_socket):
        self._socket = proxy_socket
        self.namespace = None

    def connect(self):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        with keeper.short_path(self._socket) as path:
            connection.sock.connect(path)
        return connection

    def path(self, plural, name="", namespace=None):
        group = next(group for group, plurals in _GROUPS.items() if plural in plurals.split())
        namespace = self.namespace if namespace is None else namespace
        scope = f"/namespaces/{namespace}" if namespace and plural not in _CLUSTER_WIDE else ""
        return f"/{group}{scope}/{plural}/{name}".rstrip("/")

    def call(self, method, path, body=None, content_type="application/json"):
        with contextlib.closing(self.connect()) as connection:
            connection.request(
                method, path, body and json.dumps(body), {"Content-Type": content_type}
            )
            response = connection.getresponse()
            text = response.read().decode()
        if response.status >= 400:
            raise ApiError(json.loads(text)["message"] if text.startswith("{") else text)
        return json.loads(text) if text.startswith("{") else text

    def get(self, plural, name, namespace=None):
        return self.call("GET", self.path(plural, name, namespace))

    def list(self, plural, namespace=None, query=""):
        return self.call("GET", f"{self.path(plural, '', namespace)}?{query}")["items"]

    def create(self, *items, namespace=None):
        for item in items:
            kind = item["kind"].lower()
            plural = (
                kind
                if kind.endswith("parameters")
                else kind + ("es" if kind.endswith("s") else "s")
            )
            created = self.call("POST", self.path(plural, "", namespace), item)
        return created

    def patch(self, plural, name, body, namespace=None):
        return self.call(
            "PATCH", self.path(plural, name, namespace), body, "application/merge-patch+json"
        )

    def delete(self, plural, name="", namespace=None, grace=None):
        query = "" if grace is None else f"?gracePeriodSeconds={grace}"
        self.call("DELETE", self.path(plural, name, namespace) + query)
