"""gpu-dra-plugin: the kubelet plugin.

`probe` prints what it finds and changes nothing. `selftest` runs CUDA on each idle GPU, under each
strategy, and shows whether the limits hold and suspending works. Neither needs a cluster.
"""

import argparse
import contextlib
import json
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from dra_driver.checkpoint import FILE_NAME, Checkpoint
from dra_driver.gpu.cgpu_module import CgpuModule
from dra_driver.gpu.driver_root import DriverRoot, Root
from dra_driver.gpu.health import HARMLESS_XIDS
from dra_driver.gpu.nvml import Nvml
from dra_driver.mps_supervisor.client import SupervisorClient
from dra_driver.plugin import app, handover, limit_offer, overruns, selftest, server
from dra_driver.plugin.discovery import Discovery
from dra_driver.sharing.setup import Host
from gpu_core.api import healing
from gpu_core.client.client import connect
from gpu_core.client.errors import KubeError
from gpu_core.runtime import service
from gpu_core.runtime.files import read_or_none
from gpu_core.runtime.tasks import background


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(",") if part)


def parse_flags(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = service.parser(__doc__)
    add = parser.add_argument
    add("command", nargs="?", choices=["probe", "selftest"], help="leave out to run the plugin")
    add("--no-changes", action="store_true", help="selftest: touch no setting of any GPU")
    add("--node-name", default=os.environ.get("NODE_NAME"), help="this node's name in Kubernetes")
    add("--kubeconfig", help="needed only outside a pod")
    add(
        "--kubelet-root", type=Path, default="/var/lib/kubelet", help="the same path as on the host"
    )
    add("--cdi-dir", type=Path, default="/var/run/cdi", help="where the runtime reads CDI specs")
    add("--mps-dir", type=Path, default="/run/gpu-dra/mps", help="the same path as on the host")
    add("--driver-root", type=Path, default="/", help="the GPU driver's root, as seen here")
    add("--host-driver-root", type=Path, help="the same folder's path on the host")
    add("--host-root", type=Path, default="/", help="the host's /, as seen here")
    add("--proc-root", type=Path, default="/proc", help="the host's /proc, as seen here")
    add("--sys-root", type=Path, default="/sys", help="the host's /sys, as seen here")
    add("--cgpu-policy", type=int, choices=range(6), help="set this cGPU policy on idle GPUs")
    add("--cgpu-hook", default="/usr/bin/nvidia-container-runtime-hook", help="path on the host")
    add(
        "--cgpu-mix-strategies", type=service.boolean, default=False, help="MPS and MIG beside cGPU"
    )
    add("--hard-limits", type=service.boolean, default=True, help="where the driver has them")
    add("--harmless-xids", type=_numbers, default=HARMLESS_XIDS, help="Xids that withdraw no GPU")
    add(
        "--heal-after-seconds",
        type=service.seconds_or_never,
        default=healing.EVICT_AFTER_SECONDS,
        help="as the controller has it; a faulted MPS server is restarted a minute later",
    )
    add(
        "--context-margin-mib",
        type=int,
        default=overruns.CONTEXT_MARGIN_MIB,
        help="what each process may use beyond its pod's share",
    )
    add("--usage-path", help="the API path at which kubectl reaches this plugin's /usage")
    service.add_policy_flags(parser)
    flags = parser.parse_args(arguments)
    if not flags.command and not flags.node_name:
        parser.error("give --node-name, or set NODE_NAME")
    return flags


def open_host(flags: argparse.Namespace, folder: Path, tasks: TaskGroup) -> tuple[Host, Discovery]:
    driver_root = DriverRoot(flags.driver_root, flags.host_driver_root or flags.driver_root)
    boot_id = read_or_none(flags.proc_root / "sys/kernel/random/boot_id") or ""
    host = Host(
        node_name=flags.node_name or socket.gethostname(),
        nvml=Nvml(driver_root, tasks),
        driver_root=driver_root,
        root=Root(flags.host_root, Path("/")),
        proc_root=flags.proc_root,
        sys_root=flags.sys_root,
        scratch=folder / "driver",
        checkpoint=Checkpoint(folder / FILE_NAME, boot_id),
        supervisor=SupervisorClient(flags.mps_dir),
        cgpu=CgpuModule(flags.proc_root),
        cgpu_hook=flags.cgpu_hook,
        limits_folder=folder / "limits",
        offers_hard_limits=flags.hard_limits,
        cgpu_policy=flags.cgpu_policy,
        cgpu_mix_strategies=flags.cgpu_mix_strategies,
    )
    judge = limit_offer.untried if flags.command else limit_offer.LimitOffer(host).judge
    return host, Discovery(host, judge)


@contextlib.asynccontextmanager
async def _opened(
    flags: argparse.Namespace, folder: Path
) -> AsyncIterator[tuple[Host, Discovery, TaskGroup]]:
    async with background() as tasks:
        host, discovery = open_host(flags, folder, tasks)
        try:
            yield host, discovery, tasks
        finally:
            with anyio.CancelScope(shield=True):
                await host.nvml.close()


async def _probe(flags: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        async with _opened(flags, Path(folder)) as (_, discovery, _):
            inventory = await discovery.scan()
    print(json.dumps(inventory.to_json(), indent=2))
    return inventory.problem is None


def _selftest(flags: argparse.Namespace) -> str | None:
    verdict: str | None = "interrupted"

    async def test() -> None:
        nonlocal verdict
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for the sockets in it
            async with _opened(flags, Path(folder)) as (host, _, _):
                verdict = await selftest.run(flags, host, Path(folder, "mps"))

    service.run(test, "error")
    return verdict


async def _serve(flags: argparse.Namespace) -> None:
    async with (
        connect("gpu-dra-plugin", flags.kubeconfig) as client,
        handover.sole_plugin(flags, client),
        _opened(flags, server.plugin_folder(flags.kubelet_root)) as (host, discovery, tasks),
    ):
        await app.Plugin(flags, host, discovery, client, tasks).run()


def main() -> None:
    flags = parse_flags()
    if flags.command == "probe":
        sys.exit(0 if anyio.run(_probe, flags) else 1)
    if flags.command == "selftest":
        verdict = _selftest(flags)
        sys.exit(verdict and f"selftest: {verdict}")
    try:
        service.run(lambda: _serve(flags), flags.log_level)
    except KubeError as error:
        sys.exit(f"gpu-dra-plugin: {error}")
