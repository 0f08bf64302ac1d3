"""One plugin at a time serves a node, and its successor waits beside it.

The kubelet deletes a node's slices once no plugin has answered for 30 s, which an image pull
can exceed. So an upgrade starts the new pod first. That pod reports ready while it waits, the
DaemonSet then ends the old one, and the lock passes on within a moment.
"""

import argparse
import contextlib
import fcntl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import anyio
import prometheus_client
import structlog

from dra_driver import checkpoint
from dra_driver.errors import NodeError
from dra_driver.plugin import server
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError
from gpu_core.runtime import http
from gpu_core.runtime.service import Ticker

log = structlog.get_logger()

_POLL_SECONDS = 0.05
_CHECK_SECONDS = 5


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _obstacle(client: Client, node_name: str, folder: Path) -> str | None:
    """Why this plugin could not take over. It is then not ready, and the old one stays."""
    try:
        # A missing or damaged checkpoint is rebuilt, and so is no obstacle.
        with contextlib.suppress(OSError, ValueError, RecursionError):
            checkpoint.decode((folder / checkpoint.FILE_NAME).read_bytes())
        await client.list(resources.GPU_NODES, fields=f"metadata.name={node_name}")
    except (NodeError, KubeError) as error:
        return f"this plugin cannot take over from the running one: {error}"
    return None


async def _stand_by(flags: argparse.Namespace, client: Client, lock: IO[str], folder: Path) -> None:
    problem: str | None = "the plugin is starting"

    async def check() -> None:
        nonlocal problem
        problem = await _obstacle(client, flags.node_name, folder)

    log.info("waiting for the running plugin to end")
    app = http.status_app(
        alive=lambda: None, ready=lambda: problem, registry=prometheus_client.CollectorRegistry()
    )
    async with http.serving(app, flags.http_address), anyio.create_task_group() as tasks:
        tasks.start_soon(Ticker(check, _CHECK_SECONDS).run)
        while not _try_lock(lock):
            await anyio.sleep(_POLL_SECONDS)
        tasks.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def sole_plugin(flags: argparse.Namespace, client: Client) -> AsyncIterator[None]:
    """Two plugins on one checkpoint would undo each other's work. Every release takes this lock."""
    folder = server.plugin_folder(flags.kubelet_root)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "plugin.lock").open("a") as lock:
        if not _try_lock(lock):
            await _stand_by(flags, client, lock, folder)
        yield
