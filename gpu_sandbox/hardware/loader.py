"""Stands in for the dynamic loader and the kernel, from sitecustomize, in the driver's processes."""

import ctypes
import os
from pathlib import Path
from typing import Any

from . import accounting, cgroups, state
from .cgroups import Cgroup

_load, _open, _make_folder, _remove_folder = ctypes.CDLL, os.open, os.mkdir, os.rmdir
_read, _write = Path.read_text, Path.write_text


def _first_line(name: str) -> str:
    """The first line of the file that the loader would find under this name."""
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


def _make_cgroup(path: Any, *arguments: Any, **options: Any) -> None:
    _make_folder(path, *arguments, **options)
    if isinstance(path, Path) and (cgroup := Cgroup.at(path)) and cgroup.parent:
        cgroup.make()


def _remove_cgroup(path: Any, **options: Any) -> None:
    if isinstance(path, Path) and (cgroup := Cgroup.at(path)):
        cgroup.empty_for_removal()
    _remove_folder(path, **options)


def _open_file(path: Any, flags: int, *arguments: Any, **options: Any) -> int:
    """Opens a file. The cGPU module reports success for a policy that it refuses."""
    is_policy = flags & os.O_WRONLY and isinstance(path, Path) and path.match("cgpu_km/*/policy")
    if is_policy and "cgpu-policy-locked" in state.read(path.parents[3])["faults"]:
        path = os.devnull
    return _open(path, flags, *arguments, **options)


def _is_simulated(proc: Path) -> bool:
    return proc.name == "proc" and (proc.parent / "state.json").exists()


def _read_text(path: Path, *arguments: Any, **options: Any) -> str:
    """Reads a file. The simulated /proc also shows real processes, and some files are worked out."""
    if path.name == "meminfo" and _is_simulated(path.parent) and not path.exists():
        return accounting.meminfo(path.parents[1])
    if path.name in ("stat", "status") and _is_simulated(path.parent.parent) and not path.exists():
        return _read(Path("/proc", path.parent.name, path.name), *arguments, **options)
    if path.name == "cgroup" and path.match("proc/*/cgroup") and not path.exists():
        if moved_to := Cgroup.of_process(path.parents[2], int(path.parent.name)):
            return f"0::{moved_to.name}\n"
        path = Path("/proc", path.parent.name, "cgroup")
    elif cgroup := Cgroup.at(path.parent):
        listings = {
            cgroups.CONTROLLERS: cgroup.controllers,
            cgroups.SUBTREE_CONTROL: cgroup.subtree_control,
            cgroups.PROCS: cgroup.processes,
        }
        if path.name in listings:
            return " ".join(listings[path.name]())
        if not path.exists() and (
            text := accounting.cgroup_file(cgroup.machine, cgroup.name, path.name)
        ):
            return text
    return _read(path, *arguments, **options)


def _write_text(path: Path, data: str, *arguments: Any, **options: Any) -> int:
    """Writes a file. What is written to a cgroup's file is a request to the kernel."""
    cgroup = Cgroup.at(path.parent)
    if cgroup and path.name == cgroups.PROCS:
        cgroup.add_process(int(data))
    elif cgroup and path.name == cgroups.SUBTREE_CONTROL and data.startswith("+"):
        cgroup.enable(data[1:].strip())
    else:
        return _write(path, data, *arguments, **options)
    return len(data)


CGROUP_CALLS = (
    (os, "mkdir", _make_cgroup),
    (os, "rmdir", _remove_cgroup),
    (Path, "read_text", _read_text),
    (Path, "write_text", _write_text),
)
"""Each is an owner, a name and its replacement. Tests put them into their own process too."""


def install() -> None:
    setattr(ctypes, "CDLL", _load_library)  # noqa: B010
    os.open = _open_file
    for owner, name, replacement in CGROUP_CALLS:
        setattr(owner, name, replacement)
