"""The RAM and CPU time that the kernel counts, under cgroup v1 or v2."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gpu_core.k8s.quantity import MIB
from gpu_core.runtime.files import read_or_none

_NO_LIMIT_BYTES = 2**60  # version 1 has no word for it


class Cgroup(NamedTuple):
    """A cgroup, as `/proc` names it."""

    hierarchy: str
    """The folder of its controller under version 1, and empty under version 2."""
    path: PurePosixPath

    def lineage(self) -> list["Cgroup"]:
        """Itself and those above, without the root."""
        return [self._replace(path=path) for path in (self.path, *self.path.parents) if path.name]


class Ram(NamedTuple):
    """A cgroup's memory."""

    limit_mib: int | None
    used_mib: int
    """Without the page cache, which the kernel takes back before it kills anything."""


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def _figure(text: str | None, name: str) -> int | None:
    found = re.search(rf"(?m)^{name}:?\s+([0-9]+)", text or "")
    return int(found[1]) if found else None


class CgroupUsage:
    """Reads the kernel's files. None always means that a figure cannot be read."""

    def __init__(self, proc_root: Path, trees: Sequence[Path]) -> None:
        self._proc = proc_root
        self._trees = trees

    def cgroup_of(self, pid: int, controller: str) -> Cgroup | None:
        """`controller` has its name under version 1."""
        text = read_or_none(self._proc / f"{pid}/cgroup") or ""
        in_v1 = re.search(rf"(?m)^[0-9]+:(?:[^:]*,)?{controller}(?:,[^:]*)?:(/.+)$", text)
        found = in_v1 or re.search(r"(?m)^0::(/.+)$", text)
        if found is None or ".." in PurePosixPath(found[1]).parts:  # it is in another namespace
            return None
        return Cgroup(controller if in_v1 else "", PurePosixPath(found[1]))

    def _read(self, cgroup: Cgroup, name: str) -> str | None:
        below = Path(cgroup.hierarchy, cgroup.path.relative_to("/"), name)
        return next(filter(None, (read_or_none(tree / below) for tree in self._trees)), None)

    def cpu_seconds(self, cgroup: Cgroup) -> float | None:
        if cgroup.hierarchy:
            nanoseconds = _number(self._read(cgroup, "cpuacct.usage"))
            return None if nanoseconds is None else nanoseconds / 1e9
        microseconds = _figure(self._read(cgroup, "cpu.stat"), "usage_usec")
        return None if microseconds is None else microseconds / 1e6

    def ram(self, cgroup: Cgroup) -> Ram | None:
        if cgroup.hierarchy:
            usage, prefix = "memory.usage_in_bytes", "total_"
            limit_files = ["memory.limit_in_bytes"]
        else:
            # Past the second, the kernel would slow the copy to a crawl.
            usage, prefix, limit_files = "memory.current", "", ["memory.max", "memory.high"]
        if (used := _number(self._read(cgroup, usage))) is None:
            return None
        stat = self._read(cgroup, "memory.stat")
        # These two leave out shared memory, which `file` and `cache` count and nothing can reclaim.
        cache = sum(_figure(stat, f"{prefix}{kind}_file") or 0 for kind in ("active", "inactive"))
        limits = (_number(self._read(cgroup, name)) for name in limit_files)
        limit = min((limit for limit in limits if limit and limit < _NO_LIMIT_BYTES), default=None)
        return Ram(limit and limit // MIB, max(0, used - cache) // MIB)

    def available_mib(self) -> int | None:
        kib = _figure(read_or_none(self._proc / "meminfo"), "MemAvailable")
        return None if kib is None else kib // 1024

    def own_spare_mib(self) -> int | None:
        """The least RAM that the node, or any cgroup above this process, has left."""
        own = self.cgroup_of(os.getpid(), "memory")
        # A container may see its own cgroup as the root.
        roots = [Cgroup(hierarchy, PurePosixPath("/")) for hierarchy in ("", "memory")]
        rams = filter(None, map(self.ram, [*(own.lineage() if own else ()), *roots]))
        spares = [self.available_mib(), *(r.limit_mib - r.used_mib for r in rams if r.limit_mib)]
        return min((mib for mib in spares if mib is not None), default=None)
