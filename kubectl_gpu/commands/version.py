"""`kubectl gpu version`: of these plugins, of the cluster's driver, and of Kubernetes."""

import argparse
import json

import anyio

import gpu_core
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.client import connect
from kubectl_gpu import text


async def _of_cluster(flags: argparse.Namespace) -> dict[str, str]:
    async with connect("kubectl-gpu", flags.kubeconfig, flags.context) as client:
        kubernetes = json.loads(await client.transport.request("GET", "/version"))["gitVersion"]
        found = await client.get(resources.CLASSES, names.GPU_CLASS)
    notes = found.metadata.annotations if found else {}
    without_version = "unknown" if names.ALLOCATOR in notes else "not installed"
    return {"driver": notes.get(names.DRIVER_VERSION, without_version), "kubernetes": kubernetes}


def version(flags: argparse.Namespace) -> int:
    """As kubectl does, it prints its own version even if the cluster does not answer."""
    found = {"client": gpu_core.VERSION}
    try:
        if not flags.client:
            found |= anyio.run(_of_cluster, flags)
    finally:
        if not text.structured(found, flags.output):
            for key, value in found.items():
                text.say(f"{key.capitalize()}: {value}")
    return 0
