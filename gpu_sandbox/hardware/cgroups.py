"""The kernel's cgroup v2 tree, as far as the GPU driver's memory limits depend on it.

A cgroup that has no folder here was made by a real container runtime, or by the stand-in kubelet.
It counts as one of runc's, which enables every controller all the way down.
"""

import errno
import os
from pathlib import Path, PurePosixPath

from . import state as store
from .state import Json

BACKENDS = ("dmem", "misc")
CONTROLLERS, SUBTREE_CONTROL, PROCS = "cgroup.controllers", "cgroup.subtree_control", "cgroup.procs"
_MOUNT = "/sys/fs/cgroup"


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _words(file: Path) -> list[str]:
    # Not `read_text`, which the loader sends back here.
    return file.read_bytes().decode().split()


def _is_running(pid: str) -> bool:
    """Whether a process is still in its cgroup. It leaves when it ends, even if not yet collected."""
    try:
        return not Path("/proc", pid, "stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False


class Cgroup:
    """One folder of the simulated tree."""

    def __init__(self, machine: Path, name: str) -> None:
        self.machine = machine
        self.name = name
        self.folder = Path(f"{machine}{_MOUNT}{name}")

    @classmethod
    def at(cls, folder: object) -> "Cgroup | None":
        """The cgroup at a path. None outside a simulated machine's tree, as in the real one."""
        machine, mount, name = str(folder).partition(_MOUNT)
        if machine and mount and Path(machine, "state.json").exists():
            return cls(Path(machine), name or "/")
        return None

    @classmethod
    def of_process(cls, machine: Path, pid: int) -> "Cgroup | None":
        """A process's cgroup, if it was moved into one of the simulated tree."""
        for file in cls(machine, "/").folder.glob(f"*/{PROCS}"):
            cgroup = cls(machine, f"/{file.parent.name}")
            if str(pid) in cgroup.processes():
                return cgroup
        return None

    @property
    def parent(self) -> "Cgroup | None":
        if self.name == "/":
            return None
        return Cgroup(self.machine, str(PurePosixPath(self.name).parent))

    def lineage(self) -> list["Cgroup"]:
        """Itself and then its ancestors, without the root."""
        return [self, *self.parent.lineage()] if self.parent else []

    def controllers(self) -> list[str]:
        return self.parent.subtree_control() if self.parent else _words(self.folder / CONTROLLERS)

    def subtree_control(self) -> list[str]:
        file = self.folder / SUBTREE_CONTROL
        return _words(file) if file.exists() else self.controllers()

    def processes(self) -> list[str]:
        try:
            return [pid for pid in _words(self.folder / PROCS) if _is_running(pid)]
        except FileNotFoundError:
            return []

    def make(self, enabled: str = "") -> None:
        """Creates it. `enabled` has the controllers that its children get."""
        os.makedirs(str(self.folder), exist_ok=True)  # noqa: PTH103 (the loader watches for a Path)
        (self.folder / SUBTREE_CONTROL).write_bytes(enabled.encode())

    def enable(self, controller: str) -> None:
        if controller not in self.controllers():
            raise _error(errno.ENOENT)
        if self.parent and self.processes():
            raise _error(errno.EBUSY)  # only the root may have both processes and controllers
        self.make(" ".join(sorted({*self.subtree_control(), controller})))

    def add_process(self, pid: int) -> None:
        (self.folder / PROCS).write_bytes(" ".join([*self.processes(), str(pid)]).encode())

    def empty_for_removal(self) -> None:
        """Clears it. The kernel's dmem limits go with it; those in the driver's table do not."""
        if self.processes() or any(self.folder.glob("*/")):
            raise _error(errno.EBUSY)
        for name in (PROCS, SUBTREE_CONTROL):
            (self.folder / name).unlink(missing_ok=True)
        with store.changing(self.machine) as state:
            if state["cgroup_backend"] == "dmem":
                for gpu in state["gpus"]:
                    gpu["cgroup_limits"].pop(self.name, None)

    def charged(self, backend: str) -> "Cgroup | None":
        """Where its processes' memory counts: the nearest cgroup that has the controller."""
        return next((c for c in self.lineage() if backend in c.controllers()), None)

    def nearest_limit(self, gpu: Json) -> Json | None:
        limits = (gpu["cgroup_limits"].get(cgroup.name) for cgroup in self.lineage())
        return next(filter(None, limits), None)


def mount(machine: Path, state: Json) -> None:
    """Writes the root's files. Only a kernel from 6.14 has dmem, and the driver then uses it."""
    root = Cgroup(machine, "/").folder
    has_dmem = state["cgroup_backend"] == "dmem"
    for name in (CONTROLLERS, "dmem.capacity"):
        (root / name).unlink(missing_ok=True)
    if "cgroup-v1" in state["faults"]:
        return
    (root / CONTROLLERS).write_bytes(b"cpu memory misc dmem" if has_dmem else b"cpu memory misc")
    if has_dmem:
        regions = (
            f"nvidia/00000000:{gpu['bus']:02x}:00.0/vidmem {store.memory_bytes(gpu)}\n"
            for gpu in state["gpus"]
        )
        (root / "dmem.capacity").write_bytes("".join(regions).encode())
