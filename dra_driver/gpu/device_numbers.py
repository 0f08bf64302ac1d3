"""The numbers of NVIDIA's device nodes. A node need not exist for its device to be usable."""

import contextlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from gpu_core.runtime.files import read_or_none

UVM = "nvidia-uvm"
CAPABILITIES = "driver/nvidia/capabilities"
_GPU_MAJOR = 195
_CONTROL_MINOR = 255
_UVM_MINORS = {UVM: 0, "nvidia-uvm-tools": 1}


@dataclass(frozen=True)
class DeviceNumber:
    """What it takes to make one device node."""

    name: str
    """The node's path under /dev."""
    major: int
    minor: int


def _major(proc_root: Path, module: str) -> int | None:
    found = re.search(rf"(?m)^ *([0-9]+) {module}$", read_or_none(proc_root / "devices") or "")
    return int(found[1]) if found else None


def of_gpu(minor: int) -> list[DeviceNumber]:
    return [
        DeviceNumber(f"nvidia{minor}", _GPU_MAJOR, minor),
        DeviceNumber("nvidiactl", _GPU_MAJOR, _CONTROL_MINOR),
    ]


def of_uvm(proc_root: Path) -> list[DeviceNumber]:
    """Empty while the module is not loaded."""
    if (major := _major(proc_root, UVM)) is None:
        return []
    return [DeviceNumber(name, major, minor) for name, minor in _UVM_MINORS.items()]


def of_capability(proc_root: Path, access_file: Path) -> DeviceNumber | None:
    minor = re.search(r"DeviceFileMinor: *([0-9]+)", read_or_none(access_file) or "")
    major = _major(proc_root, "nvidia-caps")
    if minor is None or major is None:
        return None
    return DeviceNumber(f"nvidia-caps/nvidia-cap{minor[1]}", major, int(minor[1]))


def make_missing_nodes(proc_root: Path, dev: Path) -> None:
    """Adds the nodes of UVM and of MIG instances, which may be newer than this pod's /dev.

    An MPS server that does not run as root cannot make them for itself.
    """
    files = (proc_root / CAPABILITIES).glob("gpu*/mig/gi*/**/access")
    capabilities = (of_capability(proc_root, file) for file in files)
    for number in (*of_uvm(proc_root), *filter(None, capabilities)):
        node = dev / number.name
        with contextlib.suppress(FileExistsError, PermissionError):
            node.parent.mkdir(exist_ok=True)
            os.mknod(node, stat.S_IFCHR, os.makedev(number.major, number.minor))
            node.chmod(0o666)
