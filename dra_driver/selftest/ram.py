"""How much more RAM this process and its children may take."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpu_core.runtime.files import read_or_none

_MIB = 2**20
# For each version of cgroups: its line in /proc, its tree, and the names of three figures.
_VERSIONS = (
    (r"0::", "", "memory.max", "memory.current", "inactive_file"),
    (
        r"\d+:memory:",
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def _figure(file: Path, label: str = "") -> int | None:
    found = re.search(rf"(?m)^{label}\s*(\d+)", read_or_none(file) or "")
    return int(found[1]) if found else None


def _spare_bytes(proc_root: Path, sys_root: Path) -> Iterator[int]:
    if (kib := _figure(proc_root / "meminfo", "MemAvailable:")) is not None:
        yield kib * 1024
    cgroups = read_or_none(proc_root / str(os.getpid()) / "cgroup") or ""
    for line, tree, limit_file, used_file, cache in _VERSIONS:
        if found := re.search(rf"(?m)^{line}/(.*)$", cgroups):
            for name in (found[1], *PurePosixPath(found[1]).parents):
                folder = sys_root / "fs/cgroup" / tree / name
                if (limit := _figure(folder / limit_file)) is not None:
                    used = _figure(folder / used_file) or 0
                    yield limit - used + (_figure(folder / "memory.stat", cache) or 0)


def spare_mib(proc_root: Path, sys_root: Path) -> int | None:
    """The least that the host, or any cgroup above this process, has left. None if none tells."""
    least = min(_spare_bytes(proc_root, sys_root), default=None)
    return None if least is None else least // _MIB
