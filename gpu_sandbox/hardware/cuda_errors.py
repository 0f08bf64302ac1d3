"""CUDA's result codes."""

from enum import IntEnum


class Error(IntEnum):
    """They have the driver's names, less the prefix."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    OPERATING_SYSTEM = 304
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    NOT_SUPPORTED = 801
    MPS_SERVER_NOT_READY = 807
    UNKNOWN = 999
