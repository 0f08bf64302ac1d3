"""Stands in for the dynamic loader and the kernel, from sitecustomize, in the driver's processes."""

import ctypes
import os
from pathlib import Path
from typing import Any

from . import state

_load, _open = ctypes.CDLL, os.open


def _load_library(name: Any, *arguments: Any, **options: Any) -> Any:
    if name and "libnvidia-ml.so" in str(name):
        with Path(name).open(errors="replace") as file:
            line = file.readline(4096).rstrip("\n")
        if line.startswith(state.MARKER):
            from .nvml import Library

            return Library(Path(line.removeprefix(state.MARKER)))
    return _load(name, *arguments, **options)


def _open_file(path: Any, flags: int, *arguments: Any, **options: Any) -> int:
    """The cGPU module reports success for a policy that it refuses."""
    is_policy = flags & os.O_WRONLY and isinstance(path, Path) and path.match("cgpu_km/*/policy")
    if is_policy and "cgpu-policy-locked" in state.read(path.parents[3])["faults"]:
        path = os.devnull
    return _open(path, flags, *arguments, **options)


def install() -> None:
    setattr(ctypes, "CDLL", _load_library)  # noqa: B010
    os.open = _open_file
