"""Inventories of the simulated models, for nodes that exist only in the API."""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Any

from gpu_core.api.inventory import Gpu, Inventory, gpu_name
from gpu_sandbox.hardware.models import HOPPER, MODELS, parse_gpus


def gpu(
    model_name: str, mig: bool = False, index: int = 0, node: str = "node", **fields: Any
) -> Gpu:
    model = MODELS[model_name]
    identity = f"GPU-{uuid.UUID(bytes=hashlib.sha256(f'{node}/{index}'.encode()).digest()[:16])}"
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


def inventory(
    gpus: str | Sequence[Gpu], node: str = "node", cgpu_policy: int | None = None, **fields: Any
) -> Inventory:
    """`gpus` may be written as for `gpu-sandbox up --gpus`."""
    module = {} if cgpu_policy is None else {"cgpu": {"policy": cgpu_policy, "max_instances": 20}}
    if isinstance(gpus, str):
        gpus = [
            gpu(model, mig, index, node, **module)
            for index, (model, mig) in enumerate(parse_gpus(gpus))
        ]
    cgpu = {"version": "1.5.20", "mix_strategies": True} if module else None
    facts = {
        "driver_version": "570.86.15",
        "cuda_driver_version": "12.8",
        "gpus": gpus,
        "cgpu": cgpu,
    }
    return Inventory.model_validate(facts | fields)
