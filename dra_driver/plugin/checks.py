"""Looks over the node's set-up for mistakes that would otherwise show only as stuck pods."""

import re
from collections.abc import Iterator
from pathlib import Path

from dra_driver.plugin import uvm
from dra_driver.sharing.setup import Host
from gpu_core.api.inventory import Check, Inventory
from gpu_core.runtime.files import read_or_none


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
    if inventory.problem == uvm.PROBLEM:
        yield Check(name="driver root", problem=uvm.PROBLEM, fix=uvm.FIX)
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
