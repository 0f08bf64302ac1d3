"""A stand-in for libcuda.so.1. It runs no code, and holds its caller to every limit in force."""

import contextlib
import ctypes
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from . import checkpointing, contents, pids, processes
from . import state as store
from .cgroups import Cgroup
from .checkpointing import EXCLUSIVE_PROCESS
from .cuda_errors import Error
from .models import MODELS
from .nvml import Refused, is_busy, value_of, with_result_code
from .state import Json

_MIB = 2**20
_CONTEXT_BYTES = 300 * _MIB
_MULTIPROCESSOR_COUNT = 16
_ALIGNMENT = 2 * _MIB
_POLL_SECONDS = 0.02


class _Device(NamedTuple):
    uuid: str
    gpu: Json
    memory_bytes: int
    multiprocessors: int
    node: str
    """What a container needs in its /dev to see the device."""


def _devices(state: Json) -> Iterator[_Device]:
    for gpu in state["gpus"]:
        model = MODELS[gpu["model"]]
        if not gpu["mig"]:
            memory = (model.memory_mib - model.reserved_mib) * _MIB
            yield _Device(gpu["uuid"], gpu, memory, model.multiprocessors, f"nvidia{gpu['minor']}")
        for instance in gpu["instances"]:
            if instance["uuid"] and (profile := model.profile(instance["profile"])):
                _, count = model.compute_profiles(profile)[instance["compute_profile"]]
                node = f"nvidia-caps/nvidia-cap{store.capability_minors(gpu, instance)[1]}"
                yield _Device(instance["uuid"], gpu, profile.memory_mib * _MIB, count, node)


def _ask_mps_daemon() -> Json | None:
    """The MPS daemon's answer. A client that finds none runs without MPS, and says nothing."""
    with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as link:
        folder = os.open(os.environ["CUDA_MPS_PIPE_DIRECTORY"], os.O_RDONLY)
        link.connect(f"/proc/self/fd/{folder}/control")  # a socket's path is limited to 108 bytes
        link.sendall(b"simulated_client\n")
        link.shutdown(socket.SHUT_WR)
        answer: Json = json.loads(link.recv(65536))
        return answer
    return None


def _mps_limit_mib(daemon: Json, device: _Device, visible: int) -> int | None:
    """The client's limit. An entry for a device that it cannot see drops all, the daemon's too."""
    given = os.environ.get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", "")
    own = {int(ordinal): int(mib) for ordinal, mib in re.findall(r"([0-9]+)=([0-9]+)M", given)}
    if any(ordinal >= visible for ordinal in own):
        return None
    ceiling = daemon["limits_mib"].get(str(daemon["devices"].index(device.uuid)))
    return min(filter(None, (own.get(0), ceiling)), default=None)


def _own_cgroup(machine: Path) -> str:
    if cgroup := Cgroup.of_process(machine, os.getpid()):
        return cgroup.name
    found = re.search(r"(?m)^0::(.*)$", Path("/proc/self/cgroup").read_text())
    return found[1] if found else "/"


class Library:
    """CUDA's calls on device 0, the only usable one. They have the driver's names, less the prefix."""

    def __init__(self, machine: Path) -> None:
        self._machine = machine
        self._state = store.read(machine)
        self._faults = self._state["faults"]
        self._daemon = _ask_mps_daemon()
        self._cgroup = _own_cgroup(machine)
        self._visible = self._find_visible()
        self._is_initialized = False
        self._folder: Path | None = None
        """That of the process's record, once it has a context."""
        self._record: Json = {}
        self._sizes: dict[int, int] = {}
        """Of its allocations, by address."""
        self._next_address = _ALIGNMENT

    def _find_visible(self) -> list[_Device]:
        found = {device.uuid: device for device in _devices(self._state)}
        # Outside a container none of their nodes is in /dev, and all are to be seen.
        found = {key: d for key, d in found.items() if Path("/dev", d.node).exists()} or found
        if self._daemon:
            found = {key: found[key] for key in self._daemon["devices"] if key in found}
        listed = list(found.values())
        found |= {str(ordinal): device for ordinal, device in enumerate(listed)}
        wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
        return listed if wanted is None else [found[n] for n in wanted.split(",") if n in found]

    def __getattr__(self, symbol: str) -> Callable[..., int]:
        name = symbol.removeprefix(checkpointing.PREFIX)
        if name in checkpointing.CALLS:
            if store.driver_series(self._state) < checkpointing.FIRST_SERIES:
                raise AttributeError(symbol)
            return with_result_code(partial(self._on_process, name))
        method = type(self).__dict__.get(symbol.removeprefix("cu"))
        if method is None:
            raise AttributeError(symbol)
        return with_result_code(partial(self._when_running, method))

    def _on_process(self, name: str, pid: Any, argument: Any) -> None:
        if name == "Restore" and not self._is_initialized:
            raise Refused(Error.NOT_INITIALIZED)  # the simulated GPUs are not in persistence mode
        getattr(checkpointing.Call(self._machine, name, value_of(pid)), name)(argument)

    def _when_running(self, method: Callable[..., None], *arguments: Any) -> None:
        """Makes a call once the process is not locked. No lock is taken during the call."""
        while self._folder:
            with processes.changing_client(self._folder) as self._record:
                if processes.state_of(self._record) == processes.RUNNING:
                    return method(self, *arguments)
            time.sleep(_POLL_SECONDS)
        return method(self, *arguments)

    @property
    def _device(self) -> _Device:
        return self._visible[0]

    def _container_limit(self) -> int | None:
        """What a cgroup limit or a cGPU instance leaves to all the container's processes."""
        gpu = self._device.gpu
        limit = None
        if gpu["cgroup_limits"] and "cgroup-v1" not in self._faults:
            charged = Cgroup(self._machine, self._cgroup).charged(self._state["cgroup_backend"])
            limit = charged.nearest_limit(gpu) if charged else None
        if limit and "cgroup-limit-ignored" not in self._faults:
            return int(limit["hard"])
        for size in self._machine.glob(f"proc/cgpu_km/{gpu['minor']}/*/memsize"):
            if size.parent.name in self._cgroup and "cgpu-limit-ignored" not in self._faults:
                return int(size.read_text())
        return None

    def _free_bytes(self) -> int:
        device = self._device
        # As it is now, but for the limits, which hold as they were when the process started.
        gpu = next(g for g in store.read(self._machine)["gpus"] if g["uuid"] == device.gpu["uuid"])
        present = processes.on_gpu(self._machine, gpu)
        taken = [
            (process.get("cgroup"), int(process["mib"] * _MIB))
            for process in present
            if process.get("device", gpu["uuid"]) == device.uuid
        ]
        free = [device.memory_bytes - sum(size for _, size in taken)]
        if (limit := self._container_limit()) is not None:
            free.append(limit - sum(size for cgroup, size in taken if cgroup == self._cgroup))
        mib = self._daemon and _mps_limit_mib(self._daemon, device, len(self._visible))
        if isinstance(mib, int) and "mps-memory-ignored" not in self._faults:
            free.append(mib * _MIB - sum(self._sizes.values()))
        return max(0, min(free))

    def _take(self, size: int) -> int:
        if size > self._free_bytes():
            raise Refused(Error.OUT_OF_MEMORY)
        address = self._next_address
        self._next_address += (size // _ALIGNMENT + 1) * _ALIGNMENT
        self._sizes[address] = size
        self._record["mib"] = sum(self._sizes.values()) / _MIB
        return address

    def _memory(self, address: int, size: int) -> int:
        """The file of the GPU's memory, if these bytes are all within one allocation."""
        if not any(start <= address <= start + own - size for start, own in self._sizes.items()):
            raise Refused(Error.INVALID_VALUE)
        return int(self._record["files"]["gpu"])

    def Init(self, flags: int) -> None:
        if self._daemon and self._daemon["status"] == "FAULT":
            raise Refused(Error.MPS_SERVER_NOT_READY)
        if not self._visible:
            raise Refused(Error.NO_DEVICE)
        self._is_initialized = True

    def DriverGetVersion(self, out: Any) -> None:
        out._obj.value = store.cuda_version(self._state)

    def GetErrorName(self, code: int, out: Any) -> None:
        if value_of(code) not in set(Error):
            raise Refused(Error.INVALID_VALUE)
        out._obj.value = f"CUDA_ERROR_{Error(value_of(code)).name}".encode()

    def DeviceGet(self, out: Any, ordinal: int) -> None:
        out._obj.value = ordinal

    def DeviceGetAttribute(self, out: Any, attribute: int, device: Any) -> None:
        if attribute != _MULTIPROCESSOR_COUNT:
            raise Refused(Error.INVALID_VALUE)
        count = self._device.multiprocessors
        if self._daemon and "mps-threads-ignored" not in self._faults:
            own = float(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", 100))
            count = max(2, int(count * min(own, self._daemon["percent"]) / 200) * 2)  # in pairs
        out._obj.value = count

    def DevicePrimaryCtxRetain(self, out: Any, device: Any) -> None:
        gpu = self._device.gpu
        if not self._daemon and gpu["compute_mode"] == EXCLUSIVE_PROCESS and is_busy(gpu):
            raise Refused(Error.DEVICE_UNAVAILABLE)
        if self._folder is None:
            self._folder = self._become_client()
        out._obj.value = 1

    def _become_client(self) -> Path:
        self._record = {
            "real": pids.identity(os.getpid()),
            "gpu": self._device.gpu["uuid"],
            "device": self._device.uuid,
            "cgroup": self._cgroup,
        }
        self._take(_CONTEXT_BYTES)
        files = {place: contents.new_file(self._machine / "clients") for place in ("gpu", "host")}
        return processes.add_client(self._machine, self._record | {"files": files})

    def CtxSetCurrent(self, context: Any) -> None:
        pass

    def CtxSynchronize(self) -> None:
        pass

    def MemGetInfo_v2(self, free: Any, total: Any) -> None:
        """An MPS limit shows in what is free, and never in the total."""
        free._obj.value = self._free_bytes()
        total._obj.value = self._container_limit() or self._device.memory_bytes

    def MemAlloc_v2(self, out: Any, size: Any) -> None:
        out._obj.value = self._take(value_of(size))

    def MemFree_v2(self, address: Any) -> None:
        if self._sizes.pop(value_of(address), None) is None:
            raise Refused(Error.INVALID_VALUE)
        self._record["mib"] = sum(self._sizes.values()) / _MIB

    def ModuleLoadData(self, out: Any, image: bytes) -> None:
        self._image = image

    def ModuleGetFunction(self, out: Any, module: Any, name: bytes) -> None:
        if b".entry " + name not in self._image:
            raise Refused(Error.NOT_FOUND)

    def LaunchKernel(self, function: Any, *launch: Any) -> None:
        """Every kernel writes each thread's number, squared, to the array that it is given."""
        threads, parameters = launch[0] * launch[3], launch[8]
        address = ctypes.c_uint64.from_address(parameters[0]).value
        if "wrong-results" not in self._faults:
            squares = (ctypes.c_uint32 * threads)(*(n * n for n in range(threads)))
            contents.write(self._memory(address, ctypes.sizeof(squares)), address, bytes(squares))

    def MemcpyHtoD_v2(self, target: Any, source: Any, size: Any) -> None:
        address, count = value_of(target), value_of(size)
        contents.write(self._memory(address, count), address, ctypes.string_at(source, count))

    def MemcpyDtoH_v2(self, target: Any, source: Any, size: Any) -> None:
        address, count = value_of(source), value_of(size)
        ctypes.memmove(target, contents.read(self._memory(address, count), address, count), count)
