"""The entries that a spec is made of."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]

READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
WRITABLE = ("rw", "nosuid", "nodev", "rbind", "rprivate")
_HOOK_ENVIRONMENT = ("PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",)


def mount(source: str | Path, target: str, options: Sequence[str] = READ_ONLY) -> Json:
    return {"hostPath": str(source), "containerPath": target, "options": list(options)}


def hook(stage: str, path: str, *arguments: str) -> Json:
    """Every hook is made here, so that each has an environment of its own.

    Before 1.3, runc gives a hook that has none the container's. An image's LD_PRELOAD would then
    reach a root process on the host (CVE-2025-23266).
    """
    command = [Path(path).name, *arguments]
    return {"hookName": stage, "path": path, "args": command, "env": list(_HOOK_ENVIRONMENT)}


def without_empty_parts(edits: Json) -> Json:
    return {name: part for name, part in edits.items() if part}
