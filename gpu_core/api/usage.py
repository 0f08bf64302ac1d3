"""A plugin's report of what is really in use. None always means unknown, never zero."""

from collections.abc import Iterable

from pydantic import Field

from gpu_core.api.share import Share, Strategy
from gpu_core.k8s.model import Record


def total(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else sum(amount or 0 for amount in listed)


def thread_cap(share: Share) -> float | None:
    """The part of the GPU's threads that the share's clients have together, if MPS caps them.

    cGPU's percentage is no such cap. It is a part of the time, which the measurements show already.
    """
    if share.strategy is Strategy.MPS and share.compute_percent:
        return share.compute_percent * share.clients / 100
    return None


class History(Record):
    """The use of one pod on one GPU, since the pod or its node's plugin started."""

    seconds: int
    idle_seconds: int
    """For how long it has computed nothing, up to now."""
    peak_memory_mib: int | None = None
    usual_compute_percent: int | None = None
    """It has been no busier than this in 95 % of the measurements. No estimate goes into it."""


class PodUsage(Record):
    """What one pod uses of one GPU."""

    namespace: str
    name: str
    memory_mib: int | None = None
    compute_percent: int | None = None
    """The part of the time in which its kernels ran, however few of the GPU's threads they had."""
    compute_estimated: bool = False
    """The figure is an equal part of what the MPS server did for several clients."""
    granted_mib: int | None = None
    share_mib: int | None = None
    """The memory of its share, which it has even if no limit was granted."""
    compute_share_percent: int | None = None
    """How much of its share's compute it uses. With no cap, that can be more than 100."""
    history: History | None = None
    suspended: bool = False
    """Its processes are off the GPU, so it is neither busy nor idle."""

    @property
    def memory_share_part(self) -> float | None:
        if self.memory_mib is None or not self.share_mib:
            return None
        return self.memory_mib / self.share_mib

    @property
    def over_limit(self) -> bool:
        return bool(self.granted_mib and (self.memory_mib or 0) > self.granted_mib)


class GpuUsage(Record):
    """Who uses one GPU."""

    uuid: str
    known: bool = True
    pods: tuple[PodUsage, ...] = ()
    unowned: dict[int, int | None] = Field(default_factory=dict)
    """Processes that no claim owns: from pid to MiB."""


class UsageReport(Record):
    """What a plugin serves at /usage."""

    gpus: tuple[GpuUsage, ...] = ()


class NodeUsage(Record):
    """What came of asking one node: its report, or why there is none."""

    node: str
    report: UsageReport = UsageReport()
    problem: str | None = None
    age_seconds: float = 0
