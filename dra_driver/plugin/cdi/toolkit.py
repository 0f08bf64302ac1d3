"""NVIDIA's nvidia-cdi-hook, which a host has if the container toolkit is installed."""

import functools
from dataclasses import dataclass
from pathlib import Path

from dra_driver.gpu.driver_root import Root
from dra_driver.plugin.cdi import entries
from dra_driver.plugin.cdi.entries import Json

FORWARD_COMPATIBILITY = "enable-cuda-compat"
_NAME = "nvidia-cdi-hook"
_HOST_FOLDERS = (
    "usr/bin",
    "usr/local/bin",
    "usr/local/nvidia/toolkit",
    "home/kubernetes/bin/nvidia/toolkit",
)


@dataclass(frozen=True)
class Toolkit:
    path_on_host: str
    has_forward_compatibility: bool

    def hook(self, *arguments: str) -> Json:
        return entries.hook("createContainer", self.path_on_host, *arguments)


@functools.lru_cache(maxsize=8)
def _mentions(program: Path, changed_ns: int, word: str) -> bool:
    """The program is read and not run, because it may need the host's libc."""
    return word.encode() in program.read_bytes()


def find(root: Root) -> Toolkit | None:
    for folder in _HOST_FOLDERS:
        if path := root.resolve(f"{folder}/{_NAME}"):
            # The GPU Operator installs a wrapper, with the program beside it.
            real = path.with_name(f"{path.name}.real")
            program = real if real.exists() else path
            knows = _mentions(program, program.stat().st_ctime_ns, FORWARD_COMPATIBILITY)
            return Toolkit(root.host_path(path), knows)
    return None
