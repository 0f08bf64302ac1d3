"""Keeps the demo lively: one workload grows and shrinks."""

import contextlib
import itertools
import sys
from pathlib import Path

from gpu_core.client import resources
from gpu_core.client.client import connect
from gpu_core.client.errors import NotFoundError
from gpu_core.runtime import service
from gpu_sandbox.sandbox import Sandbox

SCALED = "vision/thumbnails"
_REPLICAS = (3, 4, 5, 6, 4, 2)


async def _main(folder: Path) -> None:
    replicas = itertools.cycle(_REPLICAS)
    async with connect("gpu-sandbox-demo", str(Sandbox.load(folder).kubeconfig)) as client:

        async def scale() -> None:
            body = {"spec": {"replicas": next(replicas)}}
            with contextlib.suppress(NotFoundError):
                await client.patch(resources.DEPLOYMENTS, SCALED, body)

        await service.Ticker(scale, 8).run()


if __name__ == "__main__":
    service.run(lambda: _main(Path(sys.argv[1])), "info")
