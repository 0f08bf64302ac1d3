"""A stand-in for libnvidia-ml.so.1, as awkward as the real one. The real pynvml calls it."""

import contextlib
import ctypes
import math
import random
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import processes
from . import state as store
from .cgroups import Cgroup
from .models import HOPPER, MODELS, Model, Profile
from .processes import is_on_gpu
from .state import Json

SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 0, 2, 3, 6, 7
TIMEOUT, LOST, RESET_REQUIRED, IN_USE, NO_ROOM, UNKNOWN = 10, 15, 16, 19, 23, 999
_ERROR_TEXTS = {IN_USE: "In use by another client", NO_ROOM: "Insufficient Resources"}
_MIB = 2**20
_CHANGES = ("DeviceSet", "Create", "Destroy")
_NO_INSTANCE = 0xFFFFFFFF
_NO_LIMIT = 2**64 - 1
_CGROUP_LIMITS_FROM = 615


class Refused(Exception):
    """Ends a call with one of NVML's error codes."""


def with_result_code(function: Callable[..., None]) -> Callable[..., int]:
    """The function as C has it: it returns the code of its refusal."""

    def call(*arguments: Any) -> int:
        try:
            function(*arguments)
        except Refused as refusal:
            return int(refusal.args[0])
        return SUCCESS

    return call


def _with_minor(state: Json, minor: int) -> Json:
    gpus: list[Json] = state["gpus"]
    return next(gpu for gpu in gpus if gpu["minor"] == minor)


def value_of(argument: Any) -> Any:
    return getattr(argument, "value", argument)


def _number(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


def _give_handle(target: Any, gpu: Json, instance: Json | None = None, index: int = 0) -> None:
    """Writes a handle to `target`: the GPU's minor, and above it the id of an instance."""
    number = 1 + gpu["minor"] + 256 * (instance["id"] if instance else 0)
    ctypes.cast(target, ctypes.POINTER(ctypes.c_void_p))[index] = number


def _fill(target: Any, **fields: Any) -> None:
    for name, value in fields.items():
        setattr(target._obj, name, value)


def is_busy(gpu: Json, instance_uuid: str | None = None) -> bool:
    holders = [process.get("device") for process in gpu["processes"] if is_on_gpu(process)]
    return bool(holders) if instance_uuid is None else instance_uuid in holders


class _OnGpu:
    """The calls whose first argument is a handle. They have NVML's names, less the prefix."""

    def __init__(self, machine: Path, state: Json, gpu: Json, instance: Json | None) -> None:
        self.machine, self.state, self.gpu, self.instance = machine, state, gpu, instance
        self.model: Model = MODELS[gpu["model"]]

    def DeviceGetUUID(self, text: Any, _: Any) -> None:
        text.value = (self.instance or self.gpu)["uuid"].encode()

    def DeviceGetName(self, text: Any, _: Any) -> None:
        text.value = self.model.product.encode()

    def DeviceGetBrand(self, out: Any) -> None:
        _fill(out, value=2 if self.model.capability < (7, 5) else 14)

    def DeviceGetVirtualizationMode(self, out: Any) -> None:
        _fill(out, value=2 if self.gpu["vgpu"] else 1)

    def DeviceGetArchitecture(self, out: Any) -> None:
        _fill(out, value=self.model.architecture)

    def DeviceGetMinorNumber(self, out: Any) -> None:
        _fill(out, value=self.gpu["minor"])

    def DeviceGetCudaComputeCapability(self, major: Any, minor: Any) -> None:
        _fill(major, value=self.model.capability[0])
        _fill(minor, value=self.model.capability[1])

    def DeviceGetMemoryInfo(self, out: Any) -> None:
        """This version counts what the driver reserves as used."""
        total = store.memory_bytes(self.gpu)
        used = processes.used_bytes(self.machine, self.gpu) + self.model.reserved_mib * _MIB
        _fill(out, total=total, used=used, free=max(0, total - used))

    def DeviceGetMemoryInfo_v2(self, out: Any) -> None:
        self.DeviceGetMemoryInfo(out)
        reserved = self.model.reserved_mib * _MIB
        _fill(out, reserved=reserved, used=out._obj.used - reserved)

    def DeviceGetPciInfo_v3(self, out: Any) -> None:
        _fill(out, domain=0, bus=self.gpu["bus"], device=0)

    def DeviceGetNvLinkState(self, link: int, out: Any) -> None:
        if not self.model.nvlink or link:
            raise Refused(INVALID_ARGUMENT if self.model.nvlink else NOT_SUPPORTED)
        _fill(out, value=1)

    def DeviceGetNvLinkRemotePciInfo_v2(self, link: int, out: Any) -> None:
        _fill(out, domain=0, bus=0xF0 + self.gpu["minor"] // 4, device=0)

    def DeviceGetFieldValues(self, count: Any, values: Any) -> None:
        values._obj[0].value.uiVal = int(self.gpu["recovery_action"])

    def DeviceGetComputeMode(self, out: Any) -> None:
        _fill(out, value=self.gpu["compute_mode"])

    def DeviceSetComputeMode(self, mode: Any) -> None:
        if self.gpu["mig"]:
            raise Refused(NOT_SUPPORTED)
        self.gpu["compute_mode"] = value_of(mode)

    def _cgroup(self, limits: Any) -> Cgroup:
        """The cgroup that a call names. Neither backend has limits for the root."""
        cgroup = Cgroup.at(limits._obj.nameSpace)
        if cgroup is None or cgroup.parent is None:
            raise Refused(NOT_SUPPORTED)
        if self.gpu["mig"] or "cgroup-v1" in self.state["faults"]:
            raise Refused(NOT_SUPPORTED)
        return cgroup

    def DeviceSetMemoryLimits_v1(self, limits: Any) -> None:
        """The misc backend keeps a limit for any cgroup, even one that it will never charge."""
        cgroup, soft, hard = self._cgroup(limits), limits._obj.softLimit, limits._obj.hardLimit
        if soft > hard or store.memory_bytes(self.gpu) < hard < _NO_LIMIT:
            raise Refused(INVALID_ARGUMENT)
        if self.state["cgroup_backend"] == "dmem" and "dmem" not in cgroup.controllers():
            raise Refused(NOT_FOUND)
        if hard == _NO_LIMIT:
            self.gpu["cgroup_limits"].pop(cgroup.name, None)
        elif "cgroup-limit-not-kept" not in self.state["faults"]:
            self.gpu["cgroup_limits"][cgroup.name] = {"soft": soft, "hard": hard}

    def DeviceGetMemoryLimits_v1(self, limits: Any) -> None:
        """Under misc the nearest limit answers. Under dmem the nearest dmem files do."""
        cgroup, found = self._cgroup(limits), None
        if self.state["cgroup_backend"] == "misc":
            found = cgroup.nearest_limit(self.gpu)
        elif with_files := cgroup.charged("dmem"):
            found = self.gpu["cgroup_limits"].get(with_files.name, {"soft": 0, "hard": _NO_LIMIT})
        if found is None:
            raise Refused(NOT_SUPPORTED)
        _fill(limits, softLimit=found["soft"], hardLimit=found["hard"])

    def DeviceRegisterEvents(self, kinds: Any, event_set: Any) -> None:
        pass

    def _list(self, found: list[Json], count: Any, array: Any) -> None:
        _fill(count, value=len(found))
        if found and array is None:
            raise Refused(INSUFFICIENT_SIZE)
        for index, fields in enumerate(found):
            for name, value in fields.items():
                setattr(array[index], name, value)

    def _list_processes(self, count: Any, array: Any, *, graphics: bool) -> None:
        instance_ids = {i["uuid"]: i["id"] for i in self.gpu["instances"] if i["uuid"]}
        found = [
            {
                "pid": process["pid"],
                "usedGpuMemory": int(process["mib"] * _MIB),
                "gpuInstanceId": instance_ids.get(process.get("device"), _NO_INSTANCE),
            }
            for process in processes.on_gpu(self.machine, self.gpu)
            if process["pid"] and process.get("graphics", False) == graphics
        ]
        self._list(found, count, array)

    def DeviceGetComputeRunningProcesses_v3(self, count: Any, array: Any) -> None:
        self._list_processes(count, array, graphics=False)

    def DeviceGetGraphicsRunningProcesses_v3(self, count: Any, array: Any) -> None:
        self._list_processes(count, array, graphics=True)

    def DeviceGetMPSComputeRunningProcesses_v3(self, count: Any, array: Any) -> None:
        self._list([], count, array)

    def _busy_percents(self) -> dict[int, int]:
        """How busy each pid is. NVIDIA puts the work of all MPS clients down to their server."""
        present = list(filter(is_on_gpu, self.gpu["processes"]))
        server = next((p["pid"] for p in present if "daemon" in p), None)
        percents: dict[int, int] = {}
        for process in present:
            is_client = not (process.get("stray") or process.get("graphics"))
            pid = server if server and is_client else process["pid"]
            factor = random.uniform(0.6, 1.05) if self.state["jitters"] else 1
            busy = math.ceil(processes.busy_percent(process) * factor)
            percents[pid] = min(100, percents.get(pid, 0) + busy)
        return percents

    def DeviceGetProcessUtilization(self, array: Any, count: Any, since: Any) -> None:
        # nvml.h promises a sample only of a process that has been busy.
        samples = [{"pid": p, "smUtil": busy} for p, busy in self._busy_percents().items() if busy]
        if not samples and "empty-samples" in self.state["faults"]:
            return  # as NVIDIA's own mock does; nvml.h says NOT_FOUND
        if self.gpu["mig"] or not samples:
            raise Refused(NOT_SUPPORTED if self.gpu["mig"] else NOT_FOUND)
        self._list(samples, count, array)

    def _need_mig(self, *, enabled: bool) -> None:
        if not self.model.profiles or (enabled and not self.gpu["mig"]):
            raise Refused(NOT_SUPPORTED)

    def _profile(self, profile_id: int) -> Profile:
        if (profile := self.model.profile(profile_id)) is None:
            raise Refused(INVALID_ARGUMENT)
        return profile

    def DeviceGetMigMode(self, current: Any, pending: Any) -> None:
        self._need_mig(enabled=False)
        _fill(current, value=int(self.gpu["mig"]))
        _fill(pending, value=int(self.gpu["mig_pending"]))

    def DeviceSetMigMode(self, mode: int, activation: Any) -> None:
        self._need_mig(enabled=False)
        changes = bool(mode) != self.gpu["mig"]
        if changes and self.gpu["instances"]:
            raise Refused(IN_USE)
        self.gpu["mig_pending"] = bool(mode)
        if changes and is_busy(self.gpu):
            _fill(activation, value=IN_USE)  # the call succeeds, and the mode stays pending
            return
        if self.model.architecture >= HOPPER and not self.gpu["mig_stuck"]:
            self.gpu["mig"] = bool(mode)
            self.gpu["resets"] += int(changes)
        _fill(activation, value=SUCCESS if self.gpu["mig"] == bool(mode) else RESET_REQUIRED)

    def DeviceGetGpuInstanceProfileInfo(self, kind: int, out: Any) -> None:
        profile = next((profile for profile in self.model.profiles if profile.kind == kind), None)
        if profile is None:
            raise Refused(NOT_SUPPORTED)
        _fill(out, id=profile.id, sliceCount=profile.compute_slices, instanceCount=profile.limit)
        _fill(out, multiprocessorCount=profile.multiprocessors, memorySizeMB=profile.memory_mib)
        _fill(out, copyEngineCount=profile.compute_slices, decoderCount=profile.compute_slices // 2)

    def DeviceGetGpuInstanceProfileInfoV(self, kind: int, out: Any) -> None:
        self._need_mig(enabled=True)
        self.DeviceGetGpuInstanceProfileInfo(kind, out)

    def DeviceGetGpuInstancePossiblePlacements_v2(
        self, profile_id: int, array: Any, count: Any
    ) -> None:
        profile = self._profile(profile_id)
        _fill(count, value=len(profile.starts))
        if array is not None:
            self._list(
                [{"start": start, "size": profile.size} for start in profile.starts], count, array
            )

    def DeviceGetGpuInstances(self, profile_id: int, array: Any, count: Any) -> None:
        self._need_mig(enabled=True)
        found = [
            instance for instance in self.gpu["instances"] if instance["profile"] == profile_id
        ]
        _fill(count, value=len(found))
        for index, instance in enumerate(found):
            _give_handle(array, self.gpu, instance, index)

    def DeviceCreateGpuInstanceWithPlacement(
        self, profile_id: int, placement: Any, out: Any
    ) -> None:
        self._need_mig(enabled=True)
        profile = self._profile(profile_id)
        if placement._obj.start not in profile.starts or placement._obj.size != profile.size:
            raise Refused(INVALID_ARGUMENT)
        _give_handle(out, self.gpu, add_instance(self.gpu, profile, placement._obj.start))

    def DeviceGetMaxMigDeviceCount(self, out: Any) -> None:
        _fill(out, value=max((profile.limit for profile in self.model.profiles), default=0))

    def DeviceGetMigDeviceHandleByIndex(self, index: Any, out: Any) -> None:
        usable = [instance for instance in self.gpu["instances"] if instance["uuid"]]
        if value_of(index) >= len(usable):
            raise Refused(NOT_FOUND)
        _give_handle(out, self.gpu, usable[value_of(index)])

    @property
    def _instance(self) -> Json:
        if self.instance is None:
            raise Refused(INVALID_ARGUMENT)
        return self.instance

    def DeviceGetGpuInstanceId(self, out: Any) -> None:
        _fill(out, value=self._instance["id"])

    def DeviceGetComputeInstanceId(self, out: Any) -> None:
        _fill(out, value=0)

    def GpuInstanceGetInfo(self, out: Any) -> None:
        _fill(out, id=self._instance["id"], profileId=self._instance["profile"])
        out._obj.placement.start = self._instance["start"]
        out._obj.placement.size = self._profile(self._instance["profile"]).size

    def GpuInstanceGetComputeInstanceProfileInfo(self, kind: int, engine: int, out: Any) -> None:
        profile = self._profile(self._instance["profile"])
        offered = self.model.compute_profiles(profile)
        if kind not in offered:
            raise Refused(NOT_SUPPORTED)
        slices, multiprocessors = offered[kind]
        _fill(out, id=kind, sliceCount=slices, multiprocessorCount=multiprocessors)
        _fill(out, instanceCount=profile.compute_slices // slices)

    def GpuInstanceGetComputeInstances(self, profile_id: int, array: Any, count: Any) -> None:
        exists = bool(self._instance["uuid"]) and self._instance["compute_profile"] == profile_id
        _fill(count, value=int(exists))
        _give_handle(array, self.gpu, self._instance)

    def GpuInstanceCreateComputeInstance(self, profile_id: int, out: Any) -> None:
        if self._instance["uuid"]:
            raise Refused(NO_ROOM)
        self._instance.update(uuid=f"MIG-{uuid.uuid4()}", compute_profile=profile_id)
        _give_handle(out, self.gpu, self._instance)

    def ComputeInstanceGetInfo_v2(self, out: Any) -> None:
        _fill(out, id=0)

    def ComputeInstanceDestroy(self) -> None:
        if is_busy(self.gpu, self._instance["uuid"]) or self._instance.get("held_open"):
            raise Refused(IN_USE)
        self._instance["uuid"] = None

    def GpuInstanceDestroy(self) -> None:
        if self._instance["uuid"]:
            raise Refused(IN_USE)
        self.gpu["instances"].remove(self._instance)


def add_instance(gpu: Json, profile: Profile, start: int) -> Json:
    model, others = MODELS[gpu["model"]], gpu["instances"]
    sizes = {p.id: p.size for p in model.profiles}
    overlap = any(
        o["start"] < start + profile.size and start < o["start"] + sizes[o["profile"]]
        for o in others
    )
    with_media = {p.id for p in model.profiles if p.takes_media_engines}
    no_engines = profile.id in with_media and any(o["profile"] in with_media for o in others)
    full = sum(other["profile"] == profile.id for other in others) >= profile.limit
    if overlap or no_engines or full:
        raise Refused(NO_ROOM)
    number = min(set(range(1, 15)) - {other["id"] for other in others})
    instance = {"id": number, "profile": profile.id, "start": start, "uuid": None}
    others.append(instance)
    return instance


class Library:
    """What pynvml loads in place of the real library."""

    def __init__(self, machine: Path) -> None:
        self._machine = machine
        self._cached: tuple[object, Json] = (None, {})
        self._xids_seen = 0

    def _state(self) -> Json:
        status = (self._machine / "state.json").stat()
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if self._cached[0] != stamp or time.time_ns() - status.st_mtime_ns < 20_000_000:
            self._cached = (stamp, store.read(self._machine))
        return self._cached[1]

    def __getattr__(self, symbol: str) -> Callable[..., int | bytes]:
        name = symbol.removeprefix("nvml")
        if name == "ErrorString":
            return lambda code: _ERROR_TEXTS.get(code, "Unknown Error").encode()
        own = type(self).__dict__.get(f"_{name}")
        too_new = "MemoryLimits" in name and (
            store.driver_series(self._state()) < _CGROUP_LIMITS_FROM
        )
        if too_new or (own is None and not hasattr(_OnGpu, name)):
            raise AttributeError(symbol)
        return with_result_code(partial(own, self) if own else partial(self._on_gpu, name))

    def _reachable(self, minor: int, name: str) -> Json:
        while (gpu := _with_minor(self._state(), minor))["hangs"]:
            time.sleep(0.1)
        if gpu["lost"]:
            raise Refused(LOST)
        if failure := gpu["failing"].get(f"nvml{name}"):
            if failure["once"]:
                with store.changing(self._machine) as state:
                    _with_minor(state, minor)["failing"].pop(f"nvml{name}", None)
            raise Refused(failure["code"])
        return gpu

    def _on_gpu(self, name: str, handle: Any, *arguments: Any) -> None:
        instance_id, minor = divmod(_number(handle) - 1, 256)
        self._reachable(minor, name)
        changes = any(word in name for word in _CHANGES)
        with (
            store.changing(self._machine)
            if changes
            else contextlib.nullcontext(self._state()) as state
        ):
            gpu = _with_minor(state, minor)
            instance = next((i for i in gpu["instances"] if i["id"] == instance_id), None)
            if instance_id and instance is None:
                raise Refused(NOT_FOUND)
            getattr(_OnGpu(self._machine, state, gpu, instance), name)(*arguments)

    def _InitWithFlags(self, flags: int) -> None:
        store.hold(self._machine / f"clients/nvml-{uuid.uuid4()}")
        time.sleep(self._state()["nvml_start_seconds"])
        self._xids_seen = len(self._state()["xids"])

    def _SystemGetDriverVersion(self, text: Any, _: Any) -> None:
        text.value = self._state()["driver_version"].encode()

    def _SystemGetCudaDriverVersion(self, out: Any) -> None:
        _fill(out, value=store.cuda_version(self._state()))

    def _DeviceGetCount_v2(self, out: Any) -> None:
        _fill(out, value=len(self._state()["gpus"]))

    def _DeviceGetHandleByIndex_v2(self, index: Any, out: Any) -> None:
        minor = self._state()["gpus"][value_of(index)]["minor"]
        _give_handle(out, self._reachable(minor, "DeviceGetHandleByIndex_v2"))

    def _DeviceGetHandleByUUID(self, text: Any, out: Any) -> None:
        gpu = next(
            (gpu for gpu in self._state()["gpus"] if gpu["uuid"] == text.value.decode()), None
        )
        if gpu is None:
            raise Refused(NOT_FOUND)
        time.sleep(gpu["lookup_seconds"])
        _give_handle(out, self._reachable(gpu["minor"], "DeviceGetHandleByUUID"))

    def _EventSetCreate(self, out: Any) -> None:
        _give_handle(out, {"minor": 0})

    def _EventSetWait_v2(self, event_set: Any, out: Any, wait_ms: Any) -> None:
        deadline = time.monotonic() + value_of(wait_ms) / 1000
        while len(xids := self._state()["xids"]) <= self._xids_seen:
            if time.monotonic() > deadline:
                raise Refused(TIMEOUT)
            time.sleep(0.1)
        event, self._xids_seen = xids[self._xids_seen], self._xids_seen + 1
        _fill(out, eventData=event["xid"], gpuInstanceId=event["instance"] or _NO_INSTANCE)
        _give_handle(ctypes.byref(out._obj), event)
