"""The spec files, their entries, and the names by which the kubelet asks for their devices."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_core.runtime.files import read_or_none, write_atomically

KIND = "k8s.gpu.nvidia.com/claim"
_FILE_PREFIX = "k8s.gpu.nvidia.com-claim_"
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


def device_name(claim_uid: str, position: int) -> str:
    return f"{claim_uid}-{position}"


class SpecFolder:
    """The folder from which the container runtime reads one spec for each claim."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, claim_uid: str) -> Path:
        return self._folder / f"{_FILE_PREFIX}{claim_uid}.json"

    def write(self, claim_uid: str, common: Json, devices: dict[str, Json]) -> None:
        listed = [{"name": name, "containerEdits": edits} for name, edits in devices.items()]
        spec = {"cdiVersion": "0.5.0", "kind": KIND, "containerEdits": common, "devices": listed}
        text = json.dumps(spec)
        if read_or_none(self._file(claim_uid)) != text:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._file(claim_uid), text)

    def remove(self, claim_uid: str) -> None:
        self._file(claim_uid).unlink(missing_ok=True)

    def claim_uids(self) -> list[str]:
        return [
            f.stem.removeprefix(_FILE_PREFIX) for f in self._folder.glob(f"{_FILE_PREFIX}*.json")
        ]
