"""Evictions for pods with volumes, judged by the real volume controller and scheduler."""

import pytest

from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.kubelets import Kubelets
from tests.support.pods import bound

pytestmark = pytest.mark.slow
HOST = "kubernetes.io/hostname"


@pytest.mark.parametrize("mode", ["WaitForFirstConsumer", "Immediate"])
def test_only_the_pod_on_the_volumes_node_is_evicted_and_only_once_it_is_there(api, mode):
    name = f"local-{api.namespace}"
    api.add_for_test(
        make.priority_class("medium", 10),
        make.priority_class("high", 1000),
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name},
            "provisioner": "kubernetes.io/no-provisioner",
            "volumeBindingMode": mode,
        },
    )
    storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
    term = {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["c"]}]}
    on_c = {
        "capacity": {"storage": "1Gi"},
        "local": {"path": "/data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    size = {"resources": {"requests": {"storage": "1Gi"}}}
    claim = {"kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": storage | size}
    volume = {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": storage | on_c}

    with Kubelets(api):
        for node, priority in {"a": {}, "b": {}, "c": {"priorityClassName": "medium"}}.items():
            add_node(api, node)
            api.start(f"on-{node}", nodeSelector={HOST: node}, **priority)
            bound(api, f"on-{node}")
        api.create({"apiVersion": "v1"} | claim)
        volumes = [{"name": "d", "persistentVolumeClaim": {"claimName": "data"}}]
        api.start("db", volumes=volumes, priorityClassName="high")
        api.waiting("db", "NoRoom" if mode == "Immediate" else "NodeAffinity")
        assert api.pod_names() == {"on-a", "on-b", "on-c", "db"}
        api.create({"apiVersion": "v1"} | volume)
        assert bound(api, "db") == "c"
        eventually(lambda: api.pod_names() == {"on-a", "on-b", "db"})
