"""`gpu-dra-plugin selftest`: the plugin's parts, set up beside any plugin that runs here."""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import anyio

from dra_driver import checkpoint
from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.client import SupervisorClient
from dra_driver.mps_supervisor.server import Server
from dra_driver.mps_supervisor.supervisor import Supervisor
from dra_driver.plugin import limit_offer, server
from dra_driver.plugin.discovery import CgpuChoices, Discovery
from dra_driver.selftest import local, report
from dra_driver.selftest.cases import Result
from dra_driver.sharing.setup import Host
from gpu_core.runtime import service


def _claimed_gpus(kubelet_root: Path) -> set[str]:
    try:
        stored = (server.plugin_folder(kubelet_root) / checkpoint.FILE_NAME).read_bytes()
        claims = checkpoint.decode(stored).claims.values()
    except FileNotFoundError:
        return set()
    except (OSError, ValueError) as error:
        raise NodeError(f"cannot tell which GPUs the node's claims hold: {error}") from error
    return {grant.gpu_uuid for claim in claims for grant in claim.grants}


async def _test(flags: argparse.Namespace, host: Host, folder: Path) -> str | None:
    host = dataclasses.replace(
        host, supervisor=SupervisorClient(folder), keeps_compute_mode=flags.no_changes
    )
    supervisor = Server(Supervisor(folder, host.driver_root, None), folder)
    results: list[Result] = []
    try:
        await supervisor.listen()
        inventory = await Discovery(host, CgpuChoices(), limit_offer.left_to_selftest).scan()
        if inventory.problem:
            return inventory.problem
        claimed = _claimed_gpus(flags.kubelet_root)
        print(report.HEADING)
        async for result in local.results(host, inventory, claimed, no_changes=flags.no_changes):
            results.append(result)
            print(report.line(result), flush=True)
    except NodeError as error:
        return str(error)
    finally:
        with anyio.CancelScope(shield=True):
            await supervisor.close()
            await host.nvml.close()
    return report.verdict(results)


def run(flags: argparse.Namespace, open_host: Callable[[Path], Host]) -> str | None:
    """Returns why the node is not proved, or None if it is."""
    verdict: str | None = "interrupted"

    async def main() -> None:
        nonlocal verdict
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for the sockets in it
            verdict = await _test(flags, open_host(Path(folder)), Path(folder, "mps"))

    service.run(main, "error")
    return verdict
