"""What NVML reports. Plain dataclasses, so that the worker process stays small."""

from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    """The driver as a whole."""

    driver_version: str | None
    cuda_driver_version: str | None
    gpu_count: int


@dataclass(frozen=True)
class Profile:
    """A size of MIG instance, and where one can be placed."""

    name: str
    memory_mib: int
    multiprocessors: int
    max_instances: int
    size: int
    starts: tuple[int, ...]
    engines: tuple[int, ...]


@dataclass(frozen=True)
class Instance:
    """A MIG instance that exists."""

    profile: str
    start: int
    size: int
    uuid: str | None
    """Unset unless a compute instance fills it."""
    gpu_instance_id: int
    compute_instance_id: int | None


@dataclass(frozen=True)
class MigState:
    """A GPU's MIG mode, with what it can hold and does hold."""

    enabled: bool
    pending: bool
    profiles: tuple[Profile, ...]
    instances: tuple[Instance, ...]


@dataclass(frozen=True)
class GpuFacts:
    """One GPU as NVML describes it. A field is None where the driver does not tell."""

    uuid: str
    index: int
    minor: int | None
    product_name: str
    brand: str | None
    architecture: str | None
    compute_capability: str | None
    memory_mib: int | None
    reserved_mib: int
    pci_bus_id: str | None
    nvlink_peers: tuple[str, ...]
    recovery_action: int | None
    """What the driver asks for, as NVML numbers it: 0 is nothing. None before R570."""
    is_vgpu: bool
    has_cgroup_limits: bool
    """The driver has the calls for them. Only a trial shows whether they work."""
    mig: MigState | None


@dataclass(frozen=True)
class Process:
    """What one process uses of a GPU."""

    pid: int
    memory_mib: int | None
    compute_percent: int | None
    gpu_instance_id: int | None
    is_sampled: bool = False
    """The driver samples compute on this GPU. It has no sample of a process that has done nothing."""


@dataclass(frozen=True)
class Activity:
    """Who is on a GPU, and who has worked there lately."""

    processes: list[Process]
    worked: frozenset[int]
    """The pids with work of any kind in any sample that the driver still has. Some may have ended."""


@dataclass(frozen=True)
class Xid:
    """A fault that the driver has reported."""

    gpu_uuid: str
    number: int
    gpu_instance_id: int | None
    """Set if the driver blames one MIG instance."""


@dataclass(frozen=True)
class Failure:
    """The worker's answer to a call that did not succeed."""

    text: str
    code: int = 0
    """NVML's return code, or 0 if NVML gave none."""
