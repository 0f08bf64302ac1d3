"""gpu-dra-mps: runs this node's MPS control daemons for the plugin."""

import argparse
import asyncio
import contextlib
import re
from pathlib import Path

import anyio
import prometheus_client
from pydantic import ValidationError

from dra_driver import http, service
from dra_driver.api.quantity import memory_bytes
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor.protocol import SOCKET, Reply, Request
from dra_driver.mps_supervisor.supervisor import Supervisor


def _shm_size(text: str) -> str:
    return text if re.fullmatch(r"[1-9][0-9]?%", text) else str(memory_bytes(text))


async def _serve(flags: argparse.Namespace) -> None:
    flags.mps_dir.mkdir(parents=True, exist_ok=True)
    root = DriverRoot(flags.driver_root, flags.host_driver_root or flags.driver_root)
    supervisor = Supervisor(flags.mps_dir, root, flags.shm_size if flags.private_shm else None)

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                reply = await supervisor.answer(
                    Request.model_validate_json(await reader.readline())
                )
            except ValidationError:
                reply = Reply(error="the MPS supervisor is too old for this plugin; delete its pod")
            writer.write(reply.model_dump_json().encode() + b"\n")

    socket = flags.mps_dir / SOCKET
    server = await asyncio.start_unix_server(talk, socket)
    socket.chmod(0o600)

    def listening() -> str | None:
        return None if socket.exists() else f"{socket} has been removed"

    app = http.status_app(alive=listening, ready=listening, registry=prometheus_client.REGISTRY)
    try:
        async with http.serving(app, flags.http_address):
            await service.Ticker(supervisor.revive, 0.5).run()
    finally:
        server.close()
        with anyio.CancelScope(shield=True):
            await supervisor.close()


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
