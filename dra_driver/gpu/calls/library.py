"""Loads NVML, and keeps its handles."""

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml as nv

from dra_driver.gpu.facts import System

T = TypeVar("T")
Error = nv.NVMLError

MIB = 2**20
_NO_INSTANCE = 0xFFFFFFFF
_ABSENT = (
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
    nv.NVML_ERROR_INVALID_ARGUMENT,
    nv.NVML_ERROR_NOT_FOUND,
    nv.NVML_ERROR_NO_PERMISSION,
    nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)

_handles: dict[str, Any] = {}
"""By UUID, because such a look-up can take seconds on a busy node."""


def remember(uuid: str, found: Any) -> None:
    """With None, it is looked up again."""
    _handles[uuid] = found


def handle(uuid: str) -> Any:
    if _handles.get(uuid) is None:
        _handles[uuid] = nv.nvmlDeviceGetHandleByUUID(uuid)
    return _handles[uuid]


def optional(call: Callable[..., T], *arguments: Any, **options: Any) -> T | None:
    try:
        return call(*arguments, **options)
    except nv.NVMLError as error:
        if error.value in _ABSENT:
            return None
        raise


def instance_id(reported: int | None) -> int | None:
    return None if reported == _NO_INSTANCE else reported


def start(library: str) -> None:
    nv.nvmlLib = ctypes.CDLL(library)
    nv.nvmlInit()


def system() -> System:
    cuda = optional(nv.nvmlSystemGetCudaDriverVersion)
    return System(
        driver_version=optional(nv.nvmlSystemGetDriverVersion),
        cuda_driver_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        gpu_count=nv.nvmlDeviceGetCount(),
    )
