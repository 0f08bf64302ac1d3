"""CDI specs: everything that a CUDA program needs in its container, one file for each claim."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dra_driver.errors import TransientError
from dra_driver.files import read_or_none, write_atomically
from dra_driver.gpu.driver_root import TRIPLET, Root
from dra_driver.sharing.setup import Edits, Host, Unit

Json = dict[str, Any]

KIND = "k8s.gpu.nvidia.com/claim"
_FILE_PREFIX = "k8s.gpu.nvidia.com-claim_"
_READ_ONLY = ["ro", "nosuid", "nodev", "rbind", "rprivate"]
_WRITABLE = ["rw", "nosuid", "nodev", "rbind", "rprivate"]
_PROGRAMS = ("smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server")
_SOCKETS = ("run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket")
_HOOK_FOLDERS = ("usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit")
# glibc searches one of these with no cache and no variable: Debian's family, and Red Hat's.
_LOADER_FOLDERS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")


def device_name(claim_uid: str, position: int) -> str:
    return f"{claim_uid}-{position}"


def _mount(source: str | Path, target: str, options: list[str]) -> Json:
    return {"hostPath": str(source), "containerPath": target, "options": options}


def _node(host: Host, name: str) -> Json | None:
    roots: tuple[Root, ...] = (host.driver_root, host.root)
    for root in roots:
        if found := root.resolve(f"dev/{name}"):
            return {"path": f"/dev/{name}", "hostPath": root.host_path(found)}
    return None


def _required_node(host: Host, name: str) -> Json:
    if node := _node(host, name):
        return node
    raise TransientError(
        f"the device node /dev/{name} does not exist; `nvidia-modprobe -u -c 0` or "
        "nvidia-persistenced creates it"
    )


def _capability_node(host: Host, path: str) -> Json:
    """By number, because these nodes need not exist on the host."""
    file = host.proc_root / "driver/nvidia/capabilities" / path / "access"
    minor = re.search(r"DeviceFileMinor: *([0-9]+)", read_or_none(file) or "")
    major = re.search(
        r"(?m)^ *([0-9]+) nvidia-caps$", read_or_none(host.proc_root / "devices") or ""
    )
    if minor is None or major is None:
        raise TransientError(f"the MIG capability {file} or its device major is missing")
    numbers = {"type": "c", "major": int(major[1]), "minor": int(minor[1]), "fileMode": 0o666}
    return {"path": f"/dev/nvidia-caps/nvidia-cap{minor[1]}", **numbers}


def _device_nodes(host: Host, unit: Unit) -> list[Json]:
    required = (f"nvidia{unit.gpu.minor}", "nvidiactl", "nvidia-uvm")
    nodes = [_required_node(host, name) for name in required]
    nodes += filter(None, (_node(host, name) for name in ("nvidia-uvm-tools", "nvidia-modeset")))
    if unit.instance:
        path = f"gpu{unit.gpu.minor}/mig/gi{unit.instance.gpu_instance_id}"
        nodes.append(_capability_node(host, path))
        nodes.append(_capability_node(host, f"{path}/ci{unit.instance.compute_instance_id}"))
    return nodes


def _library_edits(host: Host) -> tuple[list[Json], list[Json]]:
    root, mounts = host.driver_root, []
    hooks = (host.root.resolve(f"{folder}/nvidia-cdi-hook") for folder in _HOOK_FOLDERS)
    hook = next(filter(None, hooks), None)
    folders = _LOADER_FOLDERS[:1] if hook else _LOADER_FOLDERS
    for library in root.libraries():
        # Under the names that programs ask for, so that nothing has to make links in the container.
        named = [
            name for name in library.aliases if name == "libcuda.so" or not name.endswith(".so")
        ]
        for name in named or [library.path.name]:
            mounts += [
                _mount(root.host_path(library.path), f"{f}/{name}", _READ_ONLY) for f in folders
            ]
    if hook is None:
        return mounts, []
    arguments = ["nvidia-cdi-hook", "update-ldcache", "--folder", folders[0]]
    return mounts, [
        {"hookName": "createContainer", "path": host.root.host_path(hook), "args": arguments}
    ]


def common_edits(host: Host, prestart_hooks: Iterable[str]) -> Json:
    """A runtime applies these once, and a device's edits as often as the device is named."""
    root = host.driver_root
    mounts, hooks = _library_edits(host)
    hooks += [
        {"hookName": "prestart", "path": path, "args": [path, "prestart"]}
        for path in prestart_hooks
    ]
    for name in (f"nvidia-{suffix}" for suffix in _PROGRAMS):
        if found := root.program(name):
            mounts.append(_mount(root.host_path(found), f"/usr/bin/{name}", _READ_ONLY))
    for socket in _SOCKETS:
        if found := root.resolve(socket):
            mounts.append(_mount(root.host_path(found), f"/{socket}", [*_READ_ONLY, "noexec"]))
    return {"mounts": mounts, **({"hooks": hooks} if hooks else {})}


def group_edits(host: Host, units: Sequence[Unit], edits: Edits) -> Json:
    # `void` keeps NVIDIA's legacy runtime from injecting the GPUs that the image asks for.
    env = {"NVIDIA_VISIBLE_DEVICES": "void", **edits.env}
    nodes = {n["path"]: n for unit in units if edits.raw_devices for n in _device_nodes(host, unit)}
    parts = {
        "env": [f"{name}={value}" for name, value in env.items()],
        "deviceNodes": list(nodes.values()),
        "mounts": [_mount(source, target, _WRITABLE) for target, source in edits.mounts.items()],
    }
    return {name: part for name, part in parts.items() if part}


class SpecFolder:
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
