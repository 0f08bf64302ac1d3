"""The stand-in workload image: busybox, answering to the names that GPU samples use."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_sandbox import programs

PAUSE = "gpu-sandbox.invalid/pause:1"
DEFAULT_NAMES = (
    PAUSE,
    "busybox:1.37",
    "busybox:latest",
    "ubuntu:22.04",
    "nvcr.io/nvidia/k8s/cuda-sample:nbody-cuda11.7.1-ubuntu18.04",
    "nvcr.io/nvidia/k8s/cuda-sample:nbody-cuda11.6.0-ubuntu18.04",
)
_SCRIPTS = {
    "bin/bash": 'exec /bin/sh "$@"',
    "tmp/sample": "trap 'exit 0' TERM INT; sleep 2147483647 & wait",
    "entrypoint": 'case "$1" in ""|-*) exec /tmp/sample;; esac\n'
    'command -v "$1" >/dev/null && exec "$@"; exec /tmp/sample',
}


def _archive(
    files: Mapping[str, bytes], links: Sequence[str] = (), folders: Sequence[str] = ()
) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in (*folders, *files, *links):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size = 0o1777 if name == "tmp" else 0o755, len(files.get(name, b""))
            if name not in files:
                entry.type = tarfile.DIRTYPE if name in folders else tarfile.SYMTYPE
                entry.linkname = "" if name in folders else "busybox"
            archive.addfile(entry, io.BytesIO(files.get(name, b"")))
    return buffer.getvalue()


def workload_archive(
    busybox: Path, names: Sequence[str], more_files: Mapping[str, bytes] | None = None
) -> bytes:
    files = {"bin/busybox": busybox.read_bytes(), **(more_files or {})}
    files |= {path: f"#!/bin/sh\n{text}\n".encode() for path, text in _SCRIPTS.items()}
    applets = [
        f"bin/{name}" for name in programs.run([busybox, "--list"]).split() if name != "busybox"
    ]
    layer = _archive(files, applets, ("bin", "tmp"))
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin:/bin"], "Entrypoint": ["/entrypoint"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    tagged = [name if ":" in name.rpartition("/")[2] else f"{name}:latest" for name in names]
    manifest = [{"Config": "config.json", "RepoTags": tagged, "Layers": ["layer.tar"]}]
    parts = {"config.json": config, "manifest.json": manifest}
    return _archive(
        {"layer.tar": layer} | {name: json.dumps(part).encode() for name, part in parts.items()}
    )
