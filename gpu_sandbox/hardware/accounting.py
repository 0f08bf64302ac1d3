"""The RAM and CPU time that the simulated kernel reports, with the copies of GPU memory added.

A real container's figures start from those of its real cgroup. No RAM is taken for a copy.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from . import processes
from . import state as store
from .state import Json

_MIB = 2**20
_PROCESS_BYTES = 64 * _MIB
"""What a made-up process takes by itself."""
_SYSTEM_BYTES = 4096 * _MIB
_NO_LIMIT_IN_V1 = 2**63 - 4096
# The plugin's pod has the node's tree at the second.
_REAL_TREES = (Path("/sys/fs/cgroup"), Path("/host/sys/fs/cgroup"))
_V1_HIERARCHIES = ("memory", "cpuacct", "cpu,cpuacct")


class _Usage(NamedTuple):
    limit: int | None = None
    used: int = 0
    cache: int = 0
    """The part of `used` that the kernel would take back before it killed anything."""
    cpu_seconds: float = 0


def _text(file: Path) -> str:
    # Not `read_text`, which the loader sends back here.
    return file.read_bytes().decode().strip()


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _text(file).splitlines())}


def _real_v1(tree: Path, name: str) -> _Usage:
    memory = tree / f"memory{name}"
    limit = int(_text(memory / "memory.limit_in_bytes"))
    return _Usage(
        limit if limit < _NO_LIMIT_IN_V1 // 2 else None,
        int(_text(memory / "memory.usage_in_bytes")),
        _figures(memory / "memory.stat")["total_inactive_file"],
        int(_text(tree / f"cpuacct{name}/cpuacct.usage")) / 1e9,
    )


def _real_v2(tree: Path, name: str) -> _Usage:
    folder = Path(f"{tree}{name}")
    limit = _text(folder / "memory.max")
    return _Usage(
        None if limit == "max" else int(limit),
        int(_text(folder / "memory.current")),
        _figures(folder / "memory.stat")["inactive_file"],
        _figures(folder / "cpu.stat")["usage_usec"] / 1e6,
    )


def _real(name: str) -> _Usage | None:
    for tree in _REAL_TREES:
        for read in (_real_v1, _real_v2):
            with contextlib.suppress(OSError):
                return read(tree, name)
    return None


def _lineage(process: Json) -> list[str]:
    """Its cgroup and those above, without the root."""
    own = PurePosixPath(process.get("cgroup", "/"))
    return [str(cgroup) for cgroup in (own, *own.parents) if cgroup.name]


def _usage(machine: Path, state: Json, name: str) -> _Usage | None:
    """None if there is no such cgroup."""
    members = [p for _, p in processes.everywhere(machine, state) if name in _lineage(p)]
    made_up = [process for process in members if "real" not in process]
    if made_up:
        limit = made_up[0].get("ram_limits", {}).get(name)
        base = _Usage(limit, len(made_up) * _PROCESS_BYTES)
    elif (real := _real(name)) is not None:
        base = real
    else:
        return None
    return base._replace(
        used=base.used + sum(map(processes.host_bytes, members)),
        cpu_seconds=base.cpu_seconds + sum(map(processes.cpu_seconds, members)),
    )


def _available_bytes(machine: Path, state: Json) -> int:
    copies = sum(processes.host_bytes(p) for _, p in processes.everywhere(machine, state))
    return max(0, int(state["ram_mib"]) * _MIB - _SYSTEM_BYTES - copies)


def has_room_for_copy(machine: Path, state: Json, process: Json) -> bool:
    """Whether the node and each of the process's cgroups have the RAM."""
    usages = filter(None, (_usage(machine, state, name) for name in _lineage(process)))
    room = [usage.limit - usage.used + usage.cache for usage in usages if usage.limit is not None]
    return bool(process["mib"] * _MIB <= min([_available_bytes(machine, state), *room]))


def meminfo(machine: Path) -> str:
    state = store.read(machine)
    available = _available_bytes(machine, state) // 1024
    figures = {"MemTotal": state["ram_mib"] * 1024, "MemFree": available, "MemAvailable": available}
    return "".join(f"{name + ':':<16}{kib:>9} kB\n" for name, kib in figures.items())


def _memory_stat(usage: _Usage, prefix: str, anonymous: str, files: str) -> str:
    figures = {anonymous: usage.used - usage.cache, files: usage.cache, "shmem": 0}
    figures |= {"inactive_file": usage.cache, "active_file": 0}
    return "\n".join(f"{prefix}{name} {value}" for name, value in figures.items())


_V1_FILES: dict[str, Callable[[_Usage], object]] = {
    "memory.limit_in_bytes": lambda usage: usage.limit or _NO_LIMIT_IN_V1,
    "memory.usage_in_bytes": lambda usage: usage.used,
    "memory.stat": lambda usage: _memory_stat(usage, "total_", "rss", "cache"),
    "cpuacct.usage": lambda usage: round(usage.cpu_seconds * 1e9),
}
_V2_FILES: dict[str, Callable[[_Usage], object]] = {
    "memory.max": lambda usage: usage.limit or "max",
    "memory.current": lambda usage: usage.used,
    "memory.stat": lambda usage: _memory_stat(usage, "", "anon", "file"),
    "cpu.stat": lambda usage: f"usage_usec {round(usage.cpu_seconds * 1e6)}",
}


def cgroup_file(machine: Path, folder: str, file: str) -> str | None:
    """A file's text, if it is one of these. Both versions answer, since real processes name either."""
    hierarchy, _, below = folder.lstrip("/").partition("/")
    is_v1 = hierarchy in _V1_HIERARCHIES
    if (text_of := (_V1_FILES if is_v1 else _V2_FILES).get(file)) is None:
        return None
    usage = _usage(machine, store.read(machine), f"/{below}" if is_v1 else folder)
    return None if usage is None else f"{text_of(usage)}\n"
