"""MIG mode, profiles and instances."""

import contextlib
import ctypes
from typing import Any, NamedTuple

import pynvml as nv

from dra_driver.gpu.calls import library
from dra_driver.gpu.calls.library import MIB, handle, optional
from dra_driver.gpu.facts import Instance, MigState, Profile

_PROFILE_SUFFIXES = {7: "+me", 8: "+me", 10: "+gfx", 11: "+gfx", 12: "+gfx", 13: "-me", 14: "-me"}
_PROFILE_SUFFIXES |= {15: "+me.all", 16: "+me.all", 17: "+gfx"}


class _Known(NamedTuple):
    id: int
    compute_slices: int
    profile: Profile


# Profiles never change, and walking them can take seconds on a busy node.
_profiles_by_gpu: dict[str, dict[str, _Known]] = {}
_filling_by_profile: dict[tuple[str, int], list[Any]] = {}


def _possible_placements(gpu: Any, profile: Any) -> list[Any]:
    count = ctypes.c_uint()
    optional(
        nv.nvmlDeviceGetGpuInstancePossiblePlacements, gpu, profile.id, None, ctypes.byref(count)
    )
    found = (nv.c_nvmlGpuInstancePlacement_t * count.value)()
    if count.value:
        nv.nvmlDeviceGetGpuInstancePossiblePlacements(gpu, profile.id, found, ctypes.byref(count))
    return list(found)


def _read_profiles(gpu: Any) -> dict[str, _Known]:
    memory = optional(nv.nvmlDeviceGetMemoryInfo, gpu)
    profiles: dict[str, _Known] = {}
    for kind in range(nv.NVML_GPU_INSTANCE_PROFILE_COUNT if memory else 0):
        # Later versions of this call fail while MIG mode is off.
        info = optional(nv.nvmlDeviceGetGpuInstanceProfileInfo, gpu, kind, version=1)
        if info and memory and (placements := _possible_placements(gpu, info)):
            eighths = -(-info.memorySizeMB * MIB * 8 // memory.total)
            gb = (eighths * -(-memory.total // 2**30) + 4) // 8
            engines = (info.copyEngineCount, info.decoderCount, info.encoderCount)
            profile = Profile(
                name=f"{info.sliceCount}g.{gb}gb{_PROFILE_SUFFIXES.get(kind, '')}",
                memory_mib=info.memorySizeMB,
                multiprocessors=info.multiprocessorCount,
                max_instances=info.instanceCount,
                size=placements[0].size,
                starts=tuple(sorted(placement.start for placement in placements)),
                engines=(*engines, info.jpegCount, info.ofaCount),
            )
            profiles.setdefault(profile.name, _Known(info.id, info.sliceCount, profile))
    return profiles


def _profiles(uuid: str) -> dict[str, _Known]:
    if not _profiles_by_gpu.get(uuid):
        _profiles_by_gpu[uuid] = _read_profiles(handle(uuid))
    return _profiles_by_gpu[uuid]


def _gpu_instances(uuid: str, known: _Known) -> list[Any]:
    count, found = ctypes.c_uint(), (nv.c_nvmlGpuInstance_t * known.profile.max_instances)()
    nv.nvmlDeviceGetGpuInstances(handle(uuid), known.id, found, ctypes.byref(count))
    return list(found[: count.value])


def _compute_profiles(instance: Any) -> list[Any]:
    query = nv.nvmlGpuInstanceGetComputeInstanceProfileInfo
    kinds = range(nv.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [info for kind in kinds if (info := optional(query, instance, kind, 0, version=1))]


def _filling_profiles(uuid: str, instance: Any, known: _Known) -> list[Any]:
    """The compute profiles that take all of an instance's slices, with the most SMs first.

    A double-memory 1g instance has two. On a tie the plain one stays ahead of its NVL variant.
    """
    key = (uuid, known.id)
    if not _filling_by_profile.get(key):
        filling = [p for p in _compute_profiles(instance) if p.sliceCount == known.compute_slices]
        _filling_by_profile[key] = sorted(filling, key=lambda p: -p.multiprocessorCount)
    return _filling_by_profile[key]


def _compute_instances(instance: Any, compute_profiles: list[Any]) -> list[Any]:
    computes = []
    for info in compute_profiles:
        count, found = ctypes.c_uint(), (nv.c_nvmlComputeInstance_t * max(1, info.instanceCount))()
        nv.nvmlGpuInstanceGetComputeInstances(instance, info.id, found, ctypes.byref(count))
        computes += found[: count.value]
    return computes


def _instances(uuid: str) -> tuple[Instance, ...]:
    gpu, uuids = handle(uuid), {}
    for index in range(nv.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if device := optional(nv.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index):
            ids = nv.nvmlDeviceGetGpuInstanceId(device), nv.nvmlDeviceGetComputeInstanceId(device)
            uuids[ids] = nv.nvmlDeviceGetUUID(device)
    found = []
    for name, known in _profiles(uuid).items():
        for instance in _gpu_instances(uuid, known):
            info = nv.nvmlGpuInstanceGetInfo(instance)
            computes = _compute_instances(instance, _filling_profiles(uuid, instance, known))
            compute_id = nv.nvmlComputeInstanceGetInfo(computes[0]).id if computes else None
            place, mig_uuid = info.placement, uuids.get((info.id, compute_id))
            found.append(Instance(name, place.start, place.size, mig_uuid, info.id, compute_id))
    return tuple(sorted(found, key=lambda instance: instance.start))


def state(uuid: str) -> MigState | None:
    modes = optional(nv.nvmlDeviceGetMigMode, handle(uuid))
    if modes is None:
        return None
    current, pending = modes
    return MigState(
        enabled=bool(current),
        pending=current != pending,
        profiles=tuple(known.profile for known in _profiles(uuid).values()),
        instances=_instances(uuid) if current else (),
    )


def set_mig_mode(uuid: str, enabled: bool) -> bool:
    """Whether the mode is now in force, and not merely pending."""
    gpu = handle(uuid)
    activation = nv.nvmlDeviceSetMigMode(gpu, int(enabled))
    current = nv.nvmlDeviceGetMigMode(gpu)[0]
    if activation == nv.NVML_ERROR_IN_USE:
        # The call has succeeded all the same, and would leave the mode pending.
        nv.nvmlDeviceSetMigMode(gpu, current)
        raise nv.NVMLError(activation)
    # The driver attaches the GPU anew, so nothing that was learnt of it is relied on.
    library.remember(uuid, None)
    _profiles_by_gpu.pop(uuid, None)
    return bool(activation == nv.NVML_SUCCESS and current == enabled)


def _instance_at(uuid: str, known: _Known, start: int) -> Any:
    instances = _gpu_instances(uuid, known)
    return next(
        (i for i in instances if nv.nvmlGpuInstanceGetInfo(i).placement.start == start), None
    )


def create_instance(uuid: str, profile_name: str, start: int, size: int) -> None:
    known = _profiles(uuid)[profile_name]
    instance = _instance_at(uuid, known, start)
    if instance is None:
        placement = nv.c_nvmlGpuInstancePlacement_t(start, size)
        instance = nv.nvmlDeviceCreateGpuInstanceWithPlacement(
            handle(uuid), known.id, ctypes.byref(placement)
        )
    filling = _filling_profiles(uuid, instance, known)
    if not _compute_instances(instance, filling):
        nv.nvmlGpuInstanceCreateComputeInstance(instance, filling[0].id)


def destroy_instance(uuid: str, profile_name: str, start: int) -> None:
    known = _profiles(uuid).get(profile_name) if nv.nvmlDeviceGetMigMode(handle(uuid))[0] else None
    instance = _instance_at(uuid, known, start) if known else None
    if instance is not None:
        with contextlib.suppress(nv.NVMLError_NotFound):
            for compute in _compute_instances(instance, _compute_profiles(instance)):
                nv.nvmlComputeInstanceDestroy(compute)
            nv.nvmlGpuInstanceDestroy(instance)
