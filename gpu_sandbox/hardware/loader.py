"""Stands in for the dynamic loader and the kernel, from sitecustomize, in the driver's processes."""

import ctypes
import os
from pathlib import Path
from typing import Any

from . import state

_load, _open, _remove_folder, _read = ctypes.CDLL, os.open, os.rmdir, Path.read_text


def _first_line(name: str) -> str:
    """Of the file that the loader would find under this name."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for folder in (*folders, f"/usr/lib/{os.uname().machine}-linux-gnu"):
        if Path(folder, name).exists():
            with Path(folder, name).open(errors="replace") as file:
                return file.readline(4096).rstrip("\n")
    return ""


def _load_library(name: Any, *arguments: Any, **options: Any) -> Any:
    is_nvidias = any(stem in str(name) for stem in ("libnvidia-ml.so", "libcuda.so"))
    line = _first_line(str(name)) if is_nvidias else ""
    if line.startswith(state.MARKER):
        from . import nvml

        return nvml.Library(Path(line.removeprefix(state.MARKER)))
    if line.startswith(state.CUDA_MARKER):
        from . import cuda

        return cuda.Library(Path(line.removeprefix(state.CUDA_MARKER)))
    return _load(name, *arguments, **options)


def _remove_cgroup(path: Any, **options: Any) -> None:
    """A cgroup's own files do not keep it from being removed, and its limits go with it."""
    if isinstance(path, Path) and path.match("sys/fs/cgroup/*") and len(path.parents) > 4:
        (path / "cgroup.procs").unlink(missing_ok=True)
        with state.changing(path.parents[3]) as current:
            for gpu in current["gpus"]:
                gpu["cgroup_limits"].pop(f"/{path.name}", None)
    _remove_folder(path, **options)


def _open_file(path: Any, flags: int, *arguments: Any, **options: Any) -> int:
    """The cGPU module reports success for a policy that it refuses."""
    is_policy = flags & os.O_WRONLY and isinstance(path, Path) and path.match("cgpu_km/*/policy")
    if is_policy and "cgpu-policy-locked" in state.read(path.parents[3])["faults"]:
        path = os.devnull
    return _open(path, flags, *arguments, **options)


def _read_text(path: Path, *arguments: Any, **options: Any) -> str:
    """The simulated /proc also shows the cgroups of real processes, such as a container's."""
    if path.name == "cgroup" and path.match("proc/*/cgroup") and not path.exists():
        path = Path("/proc", path.parent.name, "cgroup")
    return _read(path, *arguments, **options)


def install() -> None:
    setattr(ctypes, "CDLL", _load_library)  # noqa: B010
    os.open = _open_file
    os.rmdir = _remove_cgroup
    setattr(Path, "read_text", _read_text)  # noqa: B010
