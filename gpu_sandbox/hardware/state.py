"""A machine's hardware state: one locked file, and the files that a real driver would derive."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .models import MODELS

Json = dict[str, Any]

MARKER = "simulated NVML of "
CUDA_MARKER = "simulated CUDA driver of "
CAPS_MAJOR, UVM_MAJOR = 511, 509
_TABLE_BYTES = 16384
_CUDA_VERSIONS = ((615, 13040), (580, 13000), (570, 12080))


def library_folder(machine: Path) -> Path:
    return machine / f"driver/usr/lib/{os.uname().machine}-linux-gnu"


def driver_series(state: Json) -> int:
    return int(state["driver_version"].partition(".")[0])


def cuda_version(state: Json) -> int:
    """The newest that the driver supports, as CUDA numbers them."""
    series = driver_series(state)
    return next((version for first, version in _CUDA_VERSIONS if series >= first), 12040)


def memory_bytes(gpu: Json) -> int:
    return MODELS[gpu["model"]].memory_mib * 2**20


def is_held(lock: Path) -> bool:
    """Whether any live process has this file locked."""
    with contextlib.suppress(FileNotFoundError), lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def hold(lock: Path, text: str = "") -> None:
    """Writes this file, and locks it until the calling process ends."""
    lock.write_text(text)
    fcntl.flock(os.open(lock, os.O_RDONLY), fcntl.LOCK_EX)


def nvml_clients(machine: Path) -> list[Path]:
    """One file for each process that is attached to the GPUs through NVML."""
    return [lock for lock in machine.glob("clients/nvml-*") if is_held(lock)]


def list_device_majors(machine: Path, *, uvm_loaded: bool) -> None:
    majors = {195: "nvidia", CAPS_MAJOR: "nvidia-caps"}
    if uvm_loaded:
        majors[UVM_MAJOR] = "nvidia-uvm"
    lines = "".join(f"{major} {name}\n" for major, name in majors.items())
    (machine / "proc/devices").write_text(f"Character devices:\n{lines}")


def read(machine: Path) -> Json:
    state: Json = json.loads((machine / "state.json").read_bytes())
    return state


@contextlib.contextmanager
def changing(machine: Path) -> Iterator[Json]:
    with (machine / "state.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = read(machine)
        before = json.dumps(state)
        yield state
        if json.dumps(state) != before:
            save(machine, state)


def save(machine: Path, state: Json) -> None:
    _write_capabilities(machine, state)
    _write_table(machine, state)
    (machine / "state.draft").write_text(json.dumps(state))
    (machine / "state.draft").replace(machine / "state.json")


def capability_minors(gpu: Json, instance: Json) -> tuple[int, int]:
    first = 3 + 135 * gpu["minor"] + 9 * instance["id"]
    return first, first + 1


def _write_capabilities(machine: Path, state: Json) -> None:
    root, wanted = machine / "proc/driver/nvidia/capabilities", set()
    for gpu in state["gpus"]:
        for instance in gpu["instances"]:
            folder = root / f"gpu{gpu['minor']}/mig/gi{instance['id']}"
            wanted.add(folder)
            minors = capability_minors(gpu, instance)[: 2 if instance["uuid"] else 1]
            for path, minor in zip((folder, folder / "ci0"), minors, strict=False):
                if not path.exists():
                    path.mkdir(parents=True)
                    (path / "access").write_text(f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\n")
    for folder in set(root.glob("gpu*/mig/gi*")) - wanted:
        shutil.rmtree(folder)


def _write_table(machine: Path, state: Json) -> None:
    """Writes the table that nvidia-smi reads inside containers. The library's file doubles as that.

    It is rewritten in place, at a fixed length, because containers have it mounted.
    """
    rows = [f"{MARKER}{machine}"]
    for gpu in state["gpus"]:
        model = MODELS[gpu["model"]]
        rows.append(f"gpu|nvidia{gpu['minor']}|{gpu['uuid']}|{model.product}")
        for instance in gpu["instances"]:
            if instance["uuid"] and (profile := model.profile(instance["profile"])):
                node = f"nvidia-caps/nvidia-cap{capability_minors(gpu, instance)[1]}"
                rows.append(f"mig|{node}|{instance['uuid']}|{profile.name}")
    library = library_folder(machine) / f"libnvidia-ml.so.{state['driver_version']}"
    if library.exists():
        with library.open("r+") as file:
            file.write("\n".join([*rows, ""]).ljust(_TABLE_BYTES))
