"""gpu-dra-mps: runs this node's MPS control daemons for the plugin."""

import argparse
import re
from pathlib import Path

import prometheus_client

from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor import protocol, server
from dra_driver.mps_supervisor.supervisor import Supervisor
from gpu_core.k8s.quantity import memory_bytes
from gpu_core.runtime import http, service
from gpu_core.runtime.tasks import gather

_FAULT_SECONDS = 5
_REVIVE_SECONDS = 0.5


def _shm_size(text: str) -> str:
    return text if re.fullmatch(r"[1-9][0-9]?%", text) else str(memory_bytes(text))


async def _serve(flags: argparse.Namespace) -> None:
    root = DriverRoot(flags.driver_root, flags.host_driver_root or flags.driver_root)
    supervisor = Supervisor(flags.mps_dir, root, flags.shm_size if flags.private_shm else None)
    socket = flags.mps_dir / protocol.SOCKET
    app = http.status_app(
        alive=lambda: None,
        ready=lambda: None if socket.exists() else f"{socket} has been removed",
        registry=prometheus_client.REGISTRY,
        token_file=flags.metrics_token_file,
    )
    async with server.serving(supervisor, socket), http.serving(app, flags.http_address):
        await gather(
            service.Ticker(supervisor.look_for_faults, _FAULT_SECONDS).run(),
            service.Ticker(supervisor.revive, _REVIVE_SECONDS).run(),
        )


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
