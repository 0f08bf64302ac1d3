"""Inventories of the simulator's models, for tests that run no plugin."""

import hashlib
import uuid

from dra_driver.api.inventory import Gpu, Inventory, gpu_name
from dra_driver.plugin.slices import slice_specs
from gpu_sandbox.hardware.models import HOPPER, MODELS, parse_gpus
from tests.support import make


def gpu(model_name, mig=False, index=0, node="node", **fields):
    model = MODELS[model_name]
    identity = f"GPU-{uuid.UUID(bytes=hashlib.md5(f'{node}/{index}'.encode()).digest())}"
    profiles = [
        {"name": p.name, "memory_mib": p.memory_mib, "multiprocessors": p.multiprocessors}
        | {"max_instances": p.limit, "size": p.size, "starts": p.starts}
        for p in model.profiles
    ]
    geometry = {"enabled": mig, "switchable": model.architecture >= HOPPER, "profiles": profiles}
    facts = {
        "name": gpu_name(identity),
        "uuid": identity,
        "index": index,
        "minor": index,
        "product_name": model.product,
        "compute_capability": "{}.{}".format(*model.capability),
        "memory_mib": model.memory_mib,
        "reserved_mib": model.reserved_mib,
        "numa_node": index // 4,
        "mig": geometry | {"instances": fields.pop("instances", ())} if profiles else None,
    }
    return Gpu.model_validate(facts | fields)


def inventory(gpus, node="node", cgpu_policy=None, mix=True, **fields):
    module = {} if cgpu_policy is None else {"cgpu": {"policy": cgpu_policy, "max_instances": 20}}
    if isinstance(gpus, str):
        gpus = [
            gpu(model, mig, index, node, **module)
            for index, (model, mig) in enumerate(parse_gpus(gpus))
        ]
    cgpu = {"version": "1.5.20", "mix_strategies": mix} if module else None
    facts = {
        "driver_version": "570.86.15",
        "cuda_driver_version": "12.8",
        "gpus": gpus,
        "cgpu": cgpu,
    }
    return Inventory.model_validate(facts | fields)


def add_node(cluster, name, gpus="a100-40gb:1", labels=None, cpu="64", found=None, how=None):
    """A node with no kubelet: its pods are bound, and never start."""
    found = found or inventory(gpus, name)
    resources = {"cpu": cpu, "memory": "512Gi", "pods": "110"}
    status = {
        "allocatable": resources,
        "capacity": resources,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    cluster.patch("nodes", name, {"spec": {"taints": None}})
    if gpus:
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
    return found
