"""The driver's memory limit for a cgroup, from R615. Paths are absolute, under /sys/fs/cgroup."""

import pynvml as nv

from dra_driver.gpu.calls.library import handle

_ROOT = "/sys/fs/cgroup"


def limit_bytes(uuid: str, cgroup: str) -> int | None:
    limits = nv.c_nvmlGetMemoryLimits_v1_t(nameSpace=cgroup.encode())
    try:
        nv.nvmlDeviceGetMemoryLimits_v1(handle(uuid), limits)
    except nv.NVMLError_NotFound:
        return None
    return int(limits.hardLimit)


def set_limit(uuid: str, cgroup: str, hard_bytes: int) -> None:
    # Under the dmem controller a soft limit would stay on the ancestors once the cgroup is gone.
    limits = nv.c_nvmlSetMemoryLimits_v1_t(
        nameSpace=cgroup.encode(), softLimit=0, hardLimit=hard_bytes
    )
    nv.nvmlDeviceSetMemoryLimits_v1(handle(uuid), limits)


def are_supported(uuid: str, *, in_mig_mode: bool) -> bool:
    """Outside MIG mode, that is: in it, every GPU refuses them."""
    try:
        limit_bytes(uuid, _ROOT)
    except nv.NVMLError as error:
        if error.value == nv.NVML_ERROR_NOT_SUPPORTED:
            return in_mig_mode
        # A driver that objects only to the root cgroup does have the call.
        return error.value not in (nv.NVML_ERROR_FUNCTION_NOT_FOUND, nv.NVML_ERROR_NO_PERMISSION)
    return True
