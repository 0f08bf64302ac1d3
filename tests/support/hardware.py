"""Nodes that exist only in the API."""

from dra_driver.plugin.slices import every_device, slice_specs
from gpu_sandbox.inventories import gpu, inventory
from tests.support import make

__all__ = ["add_node", "gpu", "inventory"]


def add_node(
    cluster, name, gpus="a100-40gb:1", labels=None, cpu="64", found=None, how=every_device
):
    """A node with no kubelet: its pods are bound, and never start."""
    found = found or inventory(gpus, name)
    resources = {"cpu": cpu, "memory": "512Gi", "pods": "110"}
    status = {
        "allocatable": resources,
        "capacity": resources,
        "nodeInfo": {"kubeletVersion": "v1.34.4"},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    cluster.patch("nodes", name, {"spec": {"taints": None}})
    if gpus:
        serve(cluster, name, found, how)
    return found


def serve(cluster, name, found, how=every_device):
    """Publishes what the node's plugin would."""
    cluster.create({"apiVersion": make.API, "kind": "GpuNode", "metadata": {"name": name}})
    cluster.patch("gpunodes", f"{name}/status", {"status": found.to_json()})
    for slice_name, spec in slice_specs(name, found, (), 1, how).items():
        cluster.create(
            {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceSlice",
                "metadata": {"name": slice_name},
                "spec": spec,
            }
        )
