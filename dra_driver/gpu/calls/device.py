"""A GPU's description, compute mode, processes and Xids."""

from collections.abc import Iterator
from typing import Any

import pynvml as nv

from dra_driver.gpu.calls import cgroup_limits, library, mig
from dra_driver.gpu.calls.library import MIB, handle, optional
from dra_driver.gpu.facts import Activity, GpuFacts, Process, Xid

_ARCHITECTURES = {2: "Kepler", 3: "Maxwell", 4: "Pascal", 5: "Volta", 6: "Turing", 7: "Ampere"}
_ARCHITECTURES |= {8: "Ada Lovelace", 9: "Hopper", 10: "Blackwell"}
_BRANDS = {1: "Quadro", 2: "Tesla", 3: "NVS", 4: "Grid", 5: "GeForce", 6: "Titan", 12: "QuadroRTX"}
_BRANDS |= {13: "NvidiaRTX", 14: "Nvidia", 15: "GeForceRTX", 16: "TitanRTX"}

_event_set: Any = None
_watched: set[str] = set()


def describe(index: int) -> GpuFacts:
    gpu = nv.nvmlDeviceGetHandleByIndex(index)
    uuid = nv.nvmlDeviceGetUUID(gpu)
    library.remember(uuid, gpu)
    memory = optional(nv.nvmlDeviceGetMemoryInfo, gpu, version=nv.nvmlMemory_v2)
    memory = memory or optional(nv.nvmlDeviceGetMemoryInfo, gpu)
    capability = optional(nv.nvmlDeviceGetCudaComputeCapability, gpu)
    pci = optional(nv.nvmlDeviceGetPciInfo, gpu)
    virtualization = optional(nv.nvmlDeviceGetVirtualizationMode, gpu)
    return GpuFacts(
        uuid=uuid,
        index=index,
        minor=minor(uuid),
        product_name=optional(nv.nvmlDeviceGetName, gpu) or "",
        brand=_BRANDS.get(optional(nv.nvmlDeviceGetBrand, gpu) or 0),
        architecture=_ARCHITECTURES.get(optional(nv.nvmlDeviceGetArchitecture, gpu) or 0),
        compute_capability=f"{capability[0]}.{capability[1]}" if capability else None,
        memory_mib=memory.total // MIB if memory else None,
        reserved_mib=-(-getattr(memory, "reserved", 0) // MIB),
        pci_bus_id=_bus_id(pci) if pci else None,
        nvlink_peers=tuple(sorted(set(_nvlink_peers(gpu)))),
        recovery_action=_recovery_action(gpu),
        is_vgpu=virtualization == nv.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
        has_cgroup_limits=cgroup_limits.are_in_library(),
        mig=mig.state(uuid),
    )


def _bus_id(pci: Any) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _nvlink_peers(gpu: Any) -> Iterator[str]:
    """The bus ids at the far ends of its links: other GPUs, or switches."""
    for link in range(nv.NVML_NVLINK_MAX_LINKS):
        active = optional(nv.nvmlDeviceGetNvLinkState, gpu, link)
        if active is None:
            return
        if active and (pci := optional(nv.nvmlDeviceGetNvLinkRemotePciInfo, gpu, link)):
            yield _bus_id(pci)


def _recovery_action(gpu: Any) -> int | None:
    fields = optional(nv.nvmlDeviceGetFieldValues, gpu, [nv.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    return None if fields is None or fields[0].nvmlReturn else int(fields[0].value.uiVal)


def minor(uuid: str) -> int | None:
    return optional(nv.nvmlDeviceGetMinorNumber, handle(uuid))


def compute_mode(uuid: str) -> int | None:
    return optional(nv.nvmlDeviceGetComputeMode, handle(uuid))


def free_mib(uuid: str) -> int | None:
    memory = optional(nv.nvmlDeviceGetMemoryInfo, handle(uuid))
    return memory.free // MIB if memory else None


def set_compute_mode(uuid: str, mode: int) -> None:
    nv.nvmlDeviceSetComputeMode(handle(uuid), mode)


def _samples(gpu: Any) -> list[Any] | None:
    """Of the processes that have worked lately, oldest first. None where the driver does not tell."""

    def samples() -> Any:
        try:
            return nv.nvmlDeviceGetProcessUtilization(gpu, 0)
        except nv.NVMLError as error:
            # pynvml raises even for success, when a query has no samples.
            if error.value in (nv.NVML_ERROR_NOT_FOUND, nv.NVML_SUCCESS):
                return []
            raise

    if (found := optional(samples)) is None:
        return None
    return sorted(found, key=lambda sample: sample.timeStamp)


def processes(uuid: str) -> list[Process] | None:
    found = activity(uuid)
    return found.processes if found else None


def activity(uuid: str) -> Activity | None:
    """None where the driver does not tell. So is each figure that it does not report."""
    gpu = handle(uuid)
    native = optional(nv.nvmlDeviceGetComputeRunningProcesses, gpu)
    if native is None:
        return None
    graphics = optional(nv.nvmlDeviceGetGraphicsRunningProcesses, gpu) or []
    clients = optional(nv.nvmlDeviceGetMPSComputeRunningProcesses, gpu) or []
    samples = _samples(gpu)
    busy = {sample.pid: sample.smUtil for sample in samples or ()}
    listed = [
        Process(
            pid=process.pid,
            memory_mib=None if process.usedGpuMemory is None else process.usedGpuMemory // MIB,
            compute_percent=busy.get(process.pid),
            gpu_instance_id=library.instance_id(getattr(process, "gpuInstanceId", None)),
            is_sampled=samples is not None,
        )
        for process in {process.pid: process for process in [*graphics, *native, *clients]}.values()
    ]
    worked = (s.pid for s in samples or () if s.smUtil or s.memUtil or s.encUtil or s.decUtil)
    return Activity(listed, frozenset(worked))


def watch_xids(uuid: str) -> None:
    global _event_set
    if uuid not in _watched:
        _event_set = _event_set or optional(nv.nvmlEventSetCreate)
        if _event_set:
            gpu = handle(uuid)
            optional(nv.nvmlDeviceRegisterEvents, gpu, nv.nvmlEventTypeXidCriticalError, _event_set)
        _watched.add(uuid)


def next_xid(wait_ms: int) -> Xid | None:
    if not _event_set:
        return None
    try:
        event = nv.nvmlEventSetWait(_event_set, wait_ms)
    except nv.NVMLError_Timeout:
        return None
    uuid = nv.nvmlDeviceGetUUID(event.device)
    return Xid(uuid, event.eventData, library.instance_id(event.gpuInstanceId))
