"""gpu-dra-mps: runs this node's MPS control daemons for the plugin."""

import argparse
import re
from pathlib import Path

import anyio
import prometheus_client

from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor.server import Server
from dra_driver.mps_supervisor.supervisor import Supervisor
from gpu_core.k8s.quantity import memory_bytes
from gpu_core.runtime import http, service

_FAULT_SECONDS = 5


def _shm_size(text: str) -> str:
    return text if re.fullmatch(r"[1-9][0-9]?%", text) else str(memory_bytes(text))


async def _serve(flags: argparse.Namespace) -> None:
    root = DriverRoot(flags.driver_root, flags.host_driver_root or flags.driver_root)
    supervisor = Supervisor(flags.mps_dir, root, flags.shm_size if flags.private_shm else None)

    server = Server(supervisor, flags.mps_dir)
    await server.listen()

    async def keep_up() -> None:
        await server.listen()
        await supervisor.revive()

    registry = prometheus_client.REGISTRY
    app = http.status_app(
        alive=lambda: None,
        ready=server.problem,
        registry=registry,
        token_file=flags.metrics_token_file,
    )
    try:
        async with http.serving(app, flags.http_address), anyio.create_task_group() as tasks:
            tasks.start_soon(service.Ticker(supervisor.look_for_faults, _FAULT_SECONDS).run)
            await service.Ticker(keep_up, 0.5).run()
    finally:
        with anyio.CancelScope(shield=True):
            await server.close()


def main() -> None:
    parser = service.parser(__doc__)
    add = parser.add_argument
    add("--mps-dir", type=Path, default="/run/gpu-dra/mps", help="the same path as on the host")
    add("--driver-root", type=Path, default="/", help="the GPU driver's root, as seen here")
    add("--host-driver-root", type=Path, help="the same folder's path on the host")
    add(
        "--shm-size",
        type=_shm_size,
        default="50%",
        help="each daemon's /dev/shm: 8Gi, or a share of RAM",
    )
    add("--private-shm", type=service.boolean, default=True, help="false needs no privileges")
    flags = parser.parse_args()
    service.run(lambda: _serve(flags), flags.log_level)
