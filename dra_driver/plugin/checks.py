"""Looks over the node's set-up for mistakes that would otherwise show only as stuck pods."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import structlog

from dra_driver.errors import NodeError
from dra_driver.gpu import device_numbers
from dra_driver.programs import run_program
from dra_driver.sharing.setup import Host
from gpu_core.api.inventory import Check, Inventory
from gpu_core.runtime.files import read_or_none

log = structlog.get_logger()
NO_UVM = "the nvidia-uvm module is not loaded"
_UVM_FIX = "run `nvidia-modprobe -u -c 0` on the node, and have that done at each boot"
_RETRY_SECONDS = 60


class UvmLoader:
    """Loads the nvidia-uvm module. CUDA needs it, and on some hosts nothing loads it at boot."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._tried_at = float("-inf")

    async def ensure_loaded(self) -> bool:
        host = self._host
        if device_numbers.of_uvm(host.proc_root):
            return True
        if time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            try:
                program = host.driver_root.host_path(host.driver_root.require("nvidia-modprobe"))
                # In the host's root, where modprobe and the kernel's modules are.
                command = [program, "-u", "-c", "0"]
                await run_program(command, {"PATH": os.defpath}, root=host.root.path)
            except NodeError as error:
                log.warning("nvidia-modprobe did not succeed", error=str(error))
        return bool(device_numbers.of_uvm(host.proc_root))


def _read(host: Host, path: str | Path) -> str:
    found = host.root.resolve(path)
    return (read_or_none(found) if found else None) or ""


def failed_checks(
    host: Host, inventory: Inventory, kubelet_root: Path, *, registered: bool
) -> Iterator[Check]:
    if not registered:
        yield Check(
            name="kubelet root",
            problem=f"the kubelet has not registered the plugin under {kubelet_root}",
            fix="set the chart value kubeletRoot to the kubelet's --root-dir",
        )
    if inventory.problem == NO_UVM:
        yield Check(name="driver root", problem=NO_UVM, fix=_UVM_FIX)
    if re.search(r"(?m)^\s*enable_cdi\s*=\s*false", _read(host, "etc/containerd/config.toml")):
        yield Check(
            name="CDI",
            problem="containerd has enable_cdi = false",
            fix="set enable_cdi = true in /etc/containerd/config.toml and restart containerd",
        )
    static = re.search(r'"policyName": ?"static"', _read(host, kubelet_root / "cpu_manager_state"))
    if static and host.cgpu.version():
        yield Check(
            name="CPU policy",
            problem="cGPU does not work with the kubelet's static CPU manager policy",
            fix="set the kubelet's cpuManagerPolicy to none",
        )
