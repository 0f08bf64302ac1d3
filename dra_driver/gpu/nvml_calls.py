"""Everything that is asked of NVML. Runs in the worker process; the only user of pynvml.

Arguments and results are JSON values. Each change is safe to repeat.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pynvml as nv

T = TypeVar("T")
Json = dict[str, Any]
Error = nv.NVMLError

_MIB = 2**20
_ARCHITECTURES = {2: "Kepler", 3: "Maxwell", 4: "Pascal", 5: "Volta", 6: "Turing", 7: "Ampere"}
_ARCHITECTURES |= {8: "Ada Lovelace", 9: "Hopper", 10: "Blackwell"}
_BRANDS = {1: "Quadro", 2: "Tesla", 3: "NVS", 4: "Grid", 5: "GeForce", 6: "Titan", 12: "QuadroRTX"}
_BRANDS |= {13: "NvidiaRTX", 14: "Nvidia", 15: "GeForceRTX", 16: "TitanRTX"}
_PROFILE_SUFFIXES = {7: "+me", 8: "+me", 10: "+gfx", 11: "+gfx", 12: "+gfx", 13: "-me", 14: "-me"}
_PROFILE_SUFFIXES |= {15: "+me.all", 16: "+me.all", 17: "+gfx"}
# From a GPU instance's compute slices to the compute profile that fills it.
_FILLING_PROFILE = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6}
_ABSENT = (
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
    nv.NVML_ERROR_INVALID_ARGUMENT,
    nv.NVML_ERROR_NOT_FOUND,
    nv.NVML_ERROR_NO_PERMISSION,
    nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)

_event_set: Any = None
_watched: set[str] = set()


def _optional(call: Callable[..., T], *arguments: Any, **options: Any) -> T | None:
    try:
        return call(*arguments, **options)
    except nv.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def start(library: str) -> None:
    nv.nvmlLib = ctypes.CDLL(library)
    nv.nvmlInit()


def system() -> Json:
    cuda = _optional(nv.nvmlSystemGetCudaDriverVersion)
    return {
        "driver_version": _optional(nv.nvmlSystemGetDriverVersion),
        "cuda_driver_version": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        "count": nv.nvmlDeviceGetCount(),
    }


def describe(index: int) -> Json:
    gpu = nv.nvmlDeviceGetHandleByIndex(index)
    memory = _optional(nv.nvmlDeviceGetMemoryInfo, gpu, version=nv.nvmlMemory_v2)
    memory = memory or _optional(nv.nvmlDeviceGetMemoryInfo, gpu)
    capability = _optional(nv.nvmlDeviceGetCudaComputeCapability, gpu)
    pci = _optional(nv.nvmlDeviceGetPciInfo, gpu)
    return {
        "uuid": nv.nvmlDeviceGetUUID(gpu),
        "index": index,
        "minor": _optional(nv.nvmlDeviceGetMinorNumber, gpu),
        "product_name": _optional(nv.nvmlDeviceGetName, gpu) or "",
        "brand": _BRANDS.get(_optional(nv.nvmlDeviceGetBrand, gpu) or 0),
        "architecture": _ARCHITECTURES.get(_optional(nv.nvmlDeviceGetArchitecture, gpu) or 0),
        "compute_capability": f"{capability[0]}.{capability[1]}" if capability else None,
        "memory_mib": memory.total // _MIB if memory else None,
        "reserved_mib": -(-getattr(memory, "reserved", 0) // _MIB),
        "pci_bus_id": _bus_id(pci) if pci else None,
        "nvlink_peers": sorted(set(_nvlink_peers(gpu))),
        "needs_recovery": _needs_recovery(gpu),
        "mig": _mig(gpu),
    }


def _bus_id(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _nvlink_peers(gpu: Any) -> Iterator[str]:
    """The bus ids at the far ends of its links: other GPUs, or switches."""
    for link in range(nv.NVML_NVLINK_MAX_LINKS):
        active = _optional(nv.nvmlDeviceGetNvLinkState, gpu, link)
        if active is None:
            return
        if active and (pci := _optional(nv.nvmlDeviceGetNvLinkRemotePciInfo, gpu, link)):
            yield _bus_id(pci)


def _needs_recovery(gpu: Any) -> bool | None:
    fields = _optional(nv.nvmlDeviceGetFieldValues, gpu, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    return None if fields is None or fields[0].nvmlReturn else bool(fields[0].value.uiVal)


def _profiles(gpu: Any) -> dict[str, Any]:
    memory = _optional(nv.nvmlDeviceGetMemoryInfo, gpu)
    profiles: dict[str, Any] = {}
    for kind in range(nv.NVML_GPU_INSTANCE_PROFILE_COUNT if memory else 0):
        # Later versions of this call fail while MIG mode is off.
        info = _optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, gpu, kind, version=1)
        if info and memory:
            eighths = -(-info.memorySizeMB * _MIB * 8 // memory.total)
            gb = (eighths * -(-memory.total // 2**30) + 4) // 8
            profiles.setdefault(f"{info.sliceCount}g.{gb}gb{_PROFILE_SUFFIXES.get(kind, '')}", info)
    return profiles


def _possible_placements(gpu: Any, profile: Any) -> list[Any]:
    count = ctypes.c_uint()
    _optional(
        nv.nvmlDeviceGetGpuInstancePossiblePlacements, gpu, profile.id, None, ctypes.byref(count)
    )
    found = (nv.c_nvmlGpuInstancePlacement_t * count.value)()
    if count.value:
        nv.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile.id, found, ctypes.byref(count))
    return list(found)


def _mig(gpu: Any) -> Json | None:
    mode = _optional(nv.nvmlDeviceGetMigMode, gpu)
    if mode is None:
        return None
    profiles, described = _profiles(gpu), []
    for name, info in profiles.items():
        if placements := _possible_placements(gpu, info):
            engines = (info.copyEngineCount, info.decoderCount, info.encoderCount)
            described.append(
                {
                    "name": name,
                    "memory_mib": info.memorySizeMB,
                    "multiprocessors": info.multiprocessorCount,
                    "max_instances": info.instanceCount,
                    "size": placements[0].size,
                    "starts": sorted(placement.start for placement in placements),
                    "engines": [*engines, info.jpegCount, info.ofaCount],
                }
            )
    return {
        "enabled": bool(mode[0]),
        "pending": mode[0] != mode[1],
        "profiles": described,
        "instances": _instances(gpu, profiles) if mode[0] else [],
    }


def _gpu_instances(gpu: Any, profile: Any) -> list[Any]:
    count, found = ctypes.c_uint(), (nv.c_nvmlGpuInstance_t * profile.instanceCount)()
    nv.nvmlDeviceGetGpuInstances(gpu, profile.id, found, ctypes.byref(count))
    return list(found[: count.value])


def _filling(instance: Any, profile: Any) -> tuple[Any, list[Any]]:
    """The compute profile that fills a GPU instance, and its compute instances there."""
    kind = _FILLING_PROFILE[profile.sliceCount]
    info = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, kind, 0, version=1)
    count, found = ctypes.c_uint(), (nv.c_nvmlComputeInstance_t * max(1, info.instanceCount))()
    nv.nvmlGpuInstanceGetComputeInstances(instance, info.id, found, ctypes.byref(count))
    return info, list(found[: count.value])


def _instances(gpu: Any, profiles: dict[str, Any]) -> list[Json]:
    uuids = {}
    for index in range(nv.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if device := _optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index):
            ids = nv.nvmlDeviceGetGpuInstanceId(device), nv.nvmlDeviceGetComputeInstanceId(device)
            uuids[ids] = nv.nvmlDeviceGetUUID(device)
    found = []
    for name, profile in profiles.items():
        for instance in _gpu_instances(gpu, profile):
            info, (_, computes) = nv.nvmlGpuInstanceGetInfo(instance), _filling(instance, profile)
            compute_id = nv.nvmlComputeInstanceGetInfo(computes[0]).id if computes else None
            found.append(
                {
                    "profile": name,
                    "start": info.placement.start,
                    "size": info.placement.size,
                    "uuid": uuids.get((info.id, compute_id)),
                    "gpu_instance_id": info.id,
                    "compute_instance_id": compute_id,
                }
            )
    return sorted(found, key=lambda instance: instance["start"])


def mig_state(uuid: str) -> Json | None:
    return _mig(nv.nvmlDeviceGetHandleByUUID(uuid))


def minor(uuid: str) -> int | None:
    return _optional(nv.nvmlDeviceGetMinorNumber, nv.nvmlDeviceGetHandleByUUID(uuid))


def set_mig_mode(uuid: str, enabled: bool) -> bool:
    """Whether the mode is now in force, and not merely pending."""
    gpu = nv.nvmlDeviceGetHandleByUUID(uuid)
    activation = nv.nvmlDeviceSetMigMode(gpu, int(enabled))
    if activation == nv.NVML_ERROR_IN_USE:
        raise nv.NVMLError(activation)
    return bool(activation == nv.NVML_SUCCESS and nv.nvmlDeviceGetMigMode(gpu)[0] == enabled)


def _instance_at(gpu: Any, profile: Any, start: int) -> Any:
    instances = _gpu_instances(gpu, profile)
    return next(
        (i for i in instances if nv.nvmlGpuInstanceGetInfo(i).placement.start == start), None
    )


def create_instance(uuid: str, profile_name: str, start: int, size: int) -> None:
    gpu = nv.nvmlDeviceGetHandleByUUID(uuid)
    profile = _profiles(gpu)[profile_name]
    instance = _instance_at(gpu, profile, start)
    if instance is None:
        placement = nv.c_nvmlGpuInstancePlacement_t(start, size)
        instance = nv.nvmlDeviceCreateGpuInstanceWithPlacement(
            gpu, profile.id, ctypes.byref(placement)
        )
    compute_profile, computes = _filling(instance, profile)
    if not computes:
        nv.nvmlGpuInstanceCreateComputeInstance(instance, compute_profile.id)


def destroy_instance(uuid: str, profile_name: str, start: int) -> None:
    gpu = nv.nvmlDeviceGetHandleByUUID(uuid)
    profile = _profiles(gpu).get(profile_name) if nv.nvmlDeviceGetMigMode(gpu)[0] else None
    instance = _instance_at(gpu, profile, start) if profile else None
    if instance is not None:
        with contextlib.suppress(nv.NVMLError_NotFound):
            for compute in _filling(instance, profile)[1]:
                nv.nvmlComputeInstanceDestroy(compute)
            nv.nvmlGpuInstanceDestroy(instance)


def compute_mode(uuid: str) -> int | None:
    return _optional(nv.nvmlDeviceGetComputeMode, nv.nvmlDeviceGetHandleByUUID(uuid))


def set_compute_mode(uuid: str, mode: int) -> None:
    nv.nvmlDeviceSetComputeMode(nv.nvmlDeviceGetHandleByUUID(uuid), mode)


def processes(uuid: str) -> list[Json] | None:
    """None where the driver does not tell. So is each figure that it does not report."""
    gpu = nv.nvmlDeviceGetHandleByUUID(uuid)
    native = _optional(nv.nvmlDeviceGetComputeRunningProcesses, gpu)
    if native is None:
        return None
    clients = _optional(nv.nvmlDeviceGetMPSComputeRunningProcesses, gpu) or []
    samples = _optional(nv.nvmlDeviceGetProcessUtilization, gpu, 0) or []
    busy = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda s: s.timeStamp)}
    return [
        {
            "pid": process.pid,
            "memory_mib": None if process.usedGpuMemory is None else process.usedGpuMemory // _MIB,
            "compute_percent": busy.get(process.pid),
        }
        for process in {process.pid: process for process in [*native, *clients]}.values()
    ]


def watch_xids(uuid: str) -> None:
    global _event_set
    if uuid not in _watched:
        _event_set = _event_set or _optional(nv.nvmlEventSetCreate)
        if _event_set:
            gpu = nv.nvmlDeviceGetHandleByUUID(uuid)
            _optional(
                nv.nvmlDeviceRegisterEvents, gpu, nv.nvmlEventTypeXidCriticalError, _event_set
            )
        _watched.add(uuid)


def next_xid(wait_ms: int) -> Json | None:
    if not _event_set:
        return None
    try:
        event = nv.nvmlEventSetWait(_event_set, wait_ms)
    except nv.NVMLError_Timeout:
        return None
    return {"uuid": nv.nvmlDeviceGetUUID(event.device), "xid": event.eventData}
