"""The interface that each strategy follows on the node."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dra_driver.checkpoint import Checkpoint
from dra_driver.gpu.cgpu_module import CgpuModule
from dra_driver.gpu.cuda_checkpoint import CudaCheckpoint
from dra_driver.gpu.driver_root import DriverRoot, Root
from dra_driver.gpu.facts import Instance
from dra_driver.gpu.nvml import Nvml
from dra_driver.mps_supervisor.client import SupervisorClient
from dra_driver.sharing.cgroups import Cgroups
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import Gpu


class Failures:
    """Why one kind of work last failed on each GPU, by the GPU's UUID."""

    def __init__(self) -> None:
        self._causes: dict[str, str] = {}
        self._noted_at: dict[str, float] = {}

    def note(self, gpu_uuids: Iterable[str], error: Exception) -> None:
        for uuid in gpu_uuids:
            self._causes[uuid], self._noted_at[uuid] = str(error), time.monotonic()

    def clear(self, gpu_uuids: Iterable[str]) -> None:
        for uuid in gpu_uuids:
            self._causes.pop(uuid, None)

    def get(self, gpu_uuid: str, within_seconds: float = math.inf) -> str | None:
        is_recent = time.monotonic() - self._noted_at.get(gpu_uuid, 0) < within_seconds
        return self._causes.get(gpu_uuid) if is_recent else None

    def gpu_uuids(self) -> list[str]:
        return list(self._causes)


class OwnProcesses:
    """The plugin's own short-lived processes on GPUs, whose memory is no stranger's."""

    # A measurement can be older than the end of a process that it lists.
    _REMEMBERED_SECONDS = 10

    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def __contains__(self, pid: int) -> bool:
        return time.monotonic() < self._until.get(pid, 0)

    @contextlib.contextmanager
    def including(self, pid: int) -> Iterator[None]:
        self._until = {key: at for key, at in self._until.items() if key in self} | {pid: math.inf}
        try:
            yield
        finally:
            self._until[pid] = time.monotonic() + self._REMEMBERED_SECONDS


@dataclass(frozen=True)
class Host:
    """The means to act on this node."""

    node_name: str
    nvml: Nvml
    driver_root: DriverRoot
    root: Root
    proc_root: Path
    sys_root: Path
    scratch: Path
    checkpoint: Checkpoint
    supervisor: SupervisorClient
    cgpu: CgpuModule
    cgpu_hook: str
    limits_folder: Path
    """Where containers' hooks ask for their hard limits. It has the same path on the host."""
    offers_hard_limits: bool
    cgpu_policy: int | None
    """The one to set on idle GPUs, if the administrator has chosen one."""
    cgpu_mix_strategies: bool
    keeps_compute_mode: bool = False
    """For a selftest that may change no setting. Clients could then bypass MPS."""
    mps_failures: Failures = field(default_factory=Failures)
    """Daemons that failed to start."""
    stuck_settings: Failures = field(default_factory=Failures)
    """Daemons or settings that could not be undone. No claim can use such a GPU."""
    stuck_migs: Failures = field(default_factory=Failures)
    """Instances or MIG modes that could not be undone. The GPU's other places still serve."""
    own_processes: OwnProcesses = field(default_factory=OwnProcesses)
    _indexes: dict[str, int] = field(default_factory=dict)
    """By GPU UUID: its index when it was last seen."""

    @property
    def cgroups(self) -> Cgroups:
        return Cgroups(self.sys_root)

    @property
    def cuda_checkpoint(self) -> CudaCheckpoint:
        return CudaCheckpoint(self.driver_root, self.scratch)

    def note_indexes(self, gpus: Iterable[Gpu]) -> None:
        self._indexes.update({gpu.uuid: gpu.index for gpu in gpus})

    def name_of(self, gpu_uuid: str) -> str:
        """As `kubectl gpu list` names it, for messages."""
        index = self._indexes.get(gpu_uuid)
        return gpu_uuid if index is None else f"{self.node_name}/{index}"


@dataclass(frozen=True)
class GrantedDevice:
    """A granted device that exists now: a GPU, or a MIG instance on it."""

    grant: Grant
    gpu: Gpu
    instance: Instance | None = None

    @property
    def uuid(self) -> str:
        return (self.instance and self.instance.uuid) or self.gpu.uuid


@dataclass(frozen=True)
class Edits:
    """What a strategy adds to the container, beside the driver's files."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, Path] = field(default_factory=dict)
    """Writable folders, by their path in the container."""
    prestart_hook: str | None = None
    raw_devices: bool = True


class Setup(Protocol):
    """Sets one strategy up on the hardware, and takes it down."""

    async def apply(self, host: Host, devices: Sequence[GrantedDevice]) -> Edits:
        """Makes the hardware match one group of grants, judging by its real state."""

    async def release(self, host: Host, gpu_uuid: str, remaining: Sequence[Grant]) -> None:
        """Undoes what was recorded for this GPU and none of the remaining grants needs."""

    def adopt(self, host: Host, group: Sequence[Grant]) -> None:
        """Records what `apply` would have changed, after the record was lost."""
