"""The CUDA processes of a machine, and where their memory is.

Made-up ones are listed in the machine's state. A **client** is a real process that has a context in
the simulated libcuda. It may belong to any user, so it keeps a record of the same form by itself.
"""

import contextlib
import fcntl
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from . import pids
from . import state as store
from .state import Json

RUNNING, LOCKED, CHECKPOINTED, FAILED = range(4)


def is_alive(process: Json) -> bool:
    """Whether a process lives. An MPS server does while its daemon holds the lock file that it names."""
    if process.get("oom_killed") or ("real" in process and pids.has_ended(process["real"])):
        return False
    return "lock" not in process or store.is_held(Path(process["lock"]))


def state_of(process: Json) -> int:
    """A copy that is under way counts as done."""
    return int(process.get("state", RUNNING))


def seconds_of_copying(process: Json) -> float:
    """What is left of a copy, either way. The process makes it, so it outlasts whoever asked."""
    return max(0, float(process.get("copied_at", 0)) - time.monotonic())


def is_on_gpu(process: Json) -> bool:
    return is_alive(process) and (not process.get("on_host") or seconds_of_copying(process) > 0)


def host_bytes(process: Json) -> int:
    """The RAM that the copy of its GPU memory takes."""
    has_copy = process.get("on_host") or seconds_of_copying(process) > 0
    return int(process["mib"] * 2**20) if has_copy else 0


def busy_percent(process: Json) -> int:
    return int(process.get("busy", 0)) if state_of(process) == RUNNING else 0


def cpu_seconds(process: Json) -> float:
    """A busy process takes as much of a core as of its GPU.

    A locked one takes none, unless it has been given more work since. Then it takes a whole core.
    """
    has_woken = process.get("busy", 0) > process.get("busy_when_locked", 100)
    cores = 1 if has_woken else busy_percent(process) / 100
    now = time.monotonic()
    return float(process.get("cpu_seconds", 0) + cores * (now - process.get("cpu_since", now)))


def update(process: Json, **fields: object) -> None:
    """Changes a process, and keeps the CPU time that it has used so far."""
    process.update(fields, cpu_seconds=cpu_seconds(process), cpu_since=time.monotonic())


def _read(folder: Path) -> Json:
    record: Json = json.loads((folder / "record").read_bytes())
    return record


def _write(folder: Path, record: Json) -> None:
    (draft := folder / f"draft-{uuid.uuid4()}").write_bytes(json.dumps(record).encode())
    draft.replace(folder / "record")


def add_client(machine: Path, record: Json) -> Path:
    """Makes the calling process one until it ends. Returns its folder."""
    (folder := machine / f"clients/cuda-{uuid.uuid4()}").mkdir()
    (folder / "turn").touch()
    _write(folder, record | {"folder": str(folder)})
    store.hold(folder / "alive")
    return folder


@contextlib.contextmanager
def changing_client(folder: Path) -> Iterator[Json]:
    with (folder / "turn").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        record = _read(folder)
        before = dict(record)
        yield record
        if record != before:
            _write(folder, record)


def clients(machine: Path) -> list[Json]:
    """Each has the pid that the caller knows it by, or None if it is in a hidden namespace."""
    locks = filter(store.is_held, machine.glob("clients/cuda-*/alive"))
    records = [_read(lock.parent) for lock in locks]
    return [record | {"pid": pids.visible_pid(record["real"])} for record in records]


def everywhere(machine: Path, state: Json) -> Iterator[tuple[Json, Json]]:
    """Each live process, after its GPU."""
    real = clients(machine)
    for gpu in state["gpus"]:
        yield from ((gpu, process) for process in gpu["processes"] if is_alive(process))
        yield from ((gpu, client) for client in real if client["gpu"] == gpu["uuid"])


def on_gpu(machine: Path, gpu: Json) -> list[Json]:
    real = [client for client in clients(machine) if client["gpu"] == gpu["uuid"]]
    return list(filter(is_on_gpu, [*gpu["processes"], *real]))


def used_bytes(machine: Path, gpu: Json) -> int:
    return int(sum(process["mib"] for process in on_gpu(machine, gpu)) * 2**20)


@contextlib.contextmanager
def changing(machine: Path, process: Json) -> Iterator[Json | None]:
    """The process as it is now, for one change at a time. None if it has ended."""
    if "folder" in process:
        with changing_client(Path(process["folder"])) as record:
            yield record if store.is_held(Path(process["folder"], "alive")) else None
        return
    with store.changing(machine) as state:
        listed = (p for gpu in state["gpus"] for p in gpu["processes"] if is_alive(p))
        yield next((p for p in listed if p["pid"] == process["pid"]), None)
