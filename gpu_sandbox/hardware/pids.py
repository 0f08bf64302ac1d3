"""Real processes, named so that readers in other pid namespaces do not mistake them."""

import contextlib
import os
import re
import signal
from pathlib import Path

from .state import Json


def started_at(pid: int) -> str | None:
    """When a process started, unless it has ended. With the pid, this names one process for good."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().decode().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _namespace(pid: int | str = "self") -> int:
    return Path(f"/proc/{pid}/ns/pid").stat().st_ino


def identity(pid: int) -> Json:
    return {"pid": pid, "namespace": _namespace(), "started_at": started_at(pid)}


def has_ended(process: Json) -> bool:
    """Of an identity. One that was made in another namespace cannot be checked."""
    if process["namespace"] != _namespace():
        return False
    return bool(started_at(process["pid"]) != process["started_at"])


def visible_pid(process: Json) -> int | None:
    """The pid that the caller has for an identity that a process made of itself."""
    if process["namespace"] == _namespace():
        return int(process["pid"])
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if _namespace(folder.name) == process["namespace"]:
                own = re.search(rb"(?m)^NSpid:.*\b([0-9]+)$", (folder / "status").read_bytes())
                if own and int(own[1]) == process["pid"]:
                    return int(folder.name)
    return None


def kill(pid: int, process: Json) -> None:
    """Kills `pid` only if it is the process of this identity."""
    if started_at(pid) == process["started_at"] is not None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def memory_cgroup(pid: int) -> str:
    """Under either version of cgroups."""
    text = Path(f"/proc/{pid}/cgroup").read_bytes().decode()
    found = re.search(r"(?m)^[0-9]+:memory:(.*)$", text) or re.search(r"(?m)^0::(.*)$", text)
    return found[1] if found else "/"
