"""`gpu-dra-plugin selftest`: the plugin's parts, set up beside any plugin that runs here."""

import argparse
import dataclasses
from pathlib import Path

from dra_driver import checkpoint
from dra_driver.errors import NodeError
from dra_driver.mps_supervisor.client import SupervisorClient
from dra_driver.mps_supervisor.protocol import SOCKET
from dra_driver.mps_supervisor.server import serving
from dra_driver.mps_supervisor.supervisor import Supervisor
from dra_driver.plugin import limit_offer, server
from dra_driver.plugin.discovery import Discovery
from dra_driver.selftest import local, report
from dra_driver.sharing.setup import Host


def _claimed_gpus(kubelet_root: Path) -> set[str]:
    try:
        stored = (server.plugin_folder(kubelet_root) / checkpoint.FILE_NAME).read_bytes()
        claims = checkpoint.decode(stored).claims.values()
    except FileNotFoundError:
        return set()
    except (OSError, ValueError) as error:
        raise NodeError(f"cannot tell which GPUs the node's claims hold: {error}") from error
    return {grant.gpu_uuid for claim in claims for grant in claim.grants}


async def _test(flags: argparse.Namespace, host: Host) -> str | None:
    inventory = await Discovery(host, limit_offer.left_to_selftest).scan()
    if inventory.problem:
        return inventory.problem
    claimed, results = _claimed_gpus(flags.kubelet_root), []
    print(report.HEADING)
    async for result in local.results(host, inventory, claimed, no_changes=flags.no_changes):
        results.append(result)
        print(report.line(result), flush=True)
    return report.verdict(results)


async def run(flags: argparse.Namespace, host: Host, mps_folder: Path) -> str | None:
    """Returns why the node is not proved, or None if it is."""
    host = dataclasses.replace(
        host, supervisor=SupervisorClient(mps_folder), keeps_compute_mode=flags.no_changes
    )
    async with serving(Supervisor(mps_folder, host.driver_root, None), mps_folder / SOCKET):
        try:
            return await _test(flags, host)
        except NodeError as error:
            return str(error)
