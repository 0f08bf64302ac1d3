"""The driver's memory limit for a cgroup, from R615. Paths are absolute, under /sys/fs/cgroup."""

import pynvml as nv

from dra_driver.gpu.calls.library import handle

_SYMBOLS = ("nvmlDeviceGetMemoryLimits_v1", "nvmlDeviceSetMemoryLimits_v1")


def are_in_library() -> bool:
    """No query tells whether they work, since a cgroup with no limit may answer "not supported"."""
    return all(hasattr(nv.nvmlLib, symbol) for symbol in _SYMBOLS)


def limit_bytes(uuid: str, cgroup: str) -> int | None:
    """None if there is no limit. A cgroup with none of its own may report an ancestor's."""
    limits = nv.c_nvmlGetMemoryLimits_v1_t(nameSpace=cgroup.encode())
    try:
        nv.nvmlDeviceGetMemoryLimits_v1(handle(uuid), limits)
    except (nv.NVMLError_NotFound, nv.NVMLError_NotSupported):
        return None
    return None if limits.hardLimit == nv.NVML_DEVICE_MEMORY_LIMIT_MAX else int(limits.hardLimit)


def set_limit(uuid: str, cgroup: str, hard_bytes: int) -> None:
    # Under the dmem controller a soft limit would stay on the ancestors once the cgroup is gone.
    limits = nv.c_nvmlSetMemoryLimits_v1_t(
        nameSpace=cgroup.encode(), softLimit=0, hardLimit=hard_bytes
    )
    nv.nvmlDeviceSetMemoryLimits_v1(handle(uuid), limits)


def lift_limit(uuid: str, cgroup: str) -> None:
    set_limit(uuid, cgroup, nv.NVML_DEVICE_MEMORY_LIMIT_MAX)
