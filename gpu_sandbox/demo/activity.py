"""Keeps the demo lively: pods seem to use their simulated GPUs, and one workload grows and shrinks."""

import contextlib
import itertools
import random
import sys
from pathlib import Path

import anyio

from gpu_core.api.grant import read_grants
from gpu_core.client import resources
from gpu_core.client.client import Client, connect
from gpu_core.client.errors import NotFoundError
from gpu_core.client.informer import Informer
from gpu_core.k8s.pod import Pod
from gpu_core.runtime import service
from gpu_sandbox.sandbox import Sandbox

LOAD = "gpu-sandbox/load"
"""A pod's annotation: the MiB that it uses and how much of the time it is busy, as 8000,25."""
SCALED = "vision/thumbnails"
_REPLICAS = (3, 4, 5, 6, 4, 2)


class _Activity:
    def __init__(self, sandbox: Sandbox, client: Client) -> None:
        self._sandbox = sandbox
        self._client = client
        self._pods = Informer(client, resources.PODS)
        self._claims = Informer(client, resources.CLAIMS)
        self._replicas = itertools.cycle(_REPLICAS)

    def _gpus_of(self, pod: Pod) -> list[str]:
        claims = filter(None, map(self._claims.get, pod.used_claim_keys()))
        return [grant.gpu_uuid for claim in claims for grant in read_grants(claim)]

    async def _work(self) -> None:
        loads: dict[str, dict[str, tuple[int, int]]] = {}
        for pod in self._pods.items.values():
            load = pod.metadata.annotations.get(LOAD)
            if load and pod.started and not pod.metadata.deletion_timestamp:
                mib, percent = map(int, load.split(","))
                now = (
                    int(mib * random.uniform(0.95, 1)),
                    round(percent * random.uniform(0.6, 1.05)),
                )
                for uuid in self._gpus_of(pod):
                    loads.setdefault(uuid, {})[pod.metadata.uid] = now
        for node in self._sandbox.nodes:
            self._sandbox.machine(node).set_loads(loads)

    async def _scale(self) -> None:
        body = {"spec": {"replicas": next(self._replicas)}}
        with contextlib.suppress(NotFoundError):
            await self._client.patch(resources.DEPLOYMENTS, SCALED, body)

    async def run(self) -> None:
        working = service.Ticker(self._work, 2)
        self._pods.subscribe(working.poke)  # a process that outlived its pod would look unowned
        async with anyio.create_task_group() as tasks:
            for part in (self._pods, self._claims, working, service.Ticker(self._scale, 8)):
                tasks.start_soon(part.run)


async def _main(folder: Path) -> None:
    sandbox = Sandbox.load(folder)
    async with connect("gpu-sandbox-demo", str(sandbox.kubeconfig)) as client:
        await _Activity(sandbox, client).run()


if __name__ == "__main__":
    service.run(lambda: _main(Path(sys.argv[1])), "info")
