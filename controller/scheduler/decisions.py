"""What the scheduler decides. A decision is data: the engine assumes it, and a reconciler writes it."""

import math
from dataclasses import dataclass
from enum import StrEnum

from controller.scheduler.reservations import Reservation
from controller.scheduler.workload import Assignment, Workload
from gpu_core.k8s.pod import Pod


@dataclass(frozen=True)
class Admit:
    """A pod starts, or a whole gang."""

    workloads: tuple[Workload, ...]
    assignments: tuple[Assignment, ...] = ()
    """One for each workload, or none if kube-scheduler allocates."""
    reservation: Reservation | None = None
    """The one that it had."""

    @property
    def resumes(self) -> bool:
        """It is a suspended pod, which has its allocation already."""
        return any(workload.is_resuming for workload in self.workloads)

    def without_awaited(self) -> "Admit":
        """Only the pods that exist."""
        return Admit(
            tuple(workload for workload in self.workloads if not workload.is_awaited),
            tuple(found for found in self.assignments if not found.workload.is_awaited),
            self.reservation,
        )


class EvictionReason(StrEnum):
    """Why a pod is evicted, as its event and the metrics say."""

    MOVED = "Moved"
    RECLAIMED = "Reclaimed"
    REBALANCED = "Rebalanced"
    PREEMPTED = "Preempted"
    IDLE = "EvictedIdle"
    SUSPEND_FAILED = "SuspendFailed"
    """Its node has not suspended it, or resumed it, and it may hang."""
    SUSPENDED_TOO_LONG = "SuspendedTooLong"
    CONSOLIDATED = "Consolidated"
    STUCK = "Evicted"
    """It cannot work where it is, or harms others."""
    SKIPPED_THE_GATE = "SkippedTheGate"
    """It has joined a claim without the cycle's leave, and would not have got that."""
    REPLACED = "Replaced"
    """It is one of the driver's own pods, and out of date."""


@dataclass(frozen=True)
class Eviction:
    """Pods that go together, as they are a gang or share a claim. Mostly it is one pod."""

    pods: tuple[Pod, ...]
    reason: EvictionReason
    cause: str
    """What they are told."""
    replacement: Reservation | None = None
    """Room for the pod that takes a moved one's place."""
    ends_by: float = math.inf
    """Grace periods that would last beyond this are cut short."""
    overrides: bool = False
    """The pods go whatever their disruption budgets say."""
    suspends_by: float | None = None
    """If set, its one pod is suspended, and is evicted only if that has not happened by then."""

    @classmethod
    def at_once(
        cls, pods: tuple[Pod, ...], reason: EvictionReason, cause: str, now: float
    ) -> "Eviction":
        """For pods that had no right to start, and so have no protection."""
        return cls(pods, reason, cause, ends_by=now + 1, overrides=True)

    def end_of(self, pod: Pod, now: float) -> float:
        """When one of its pods will have ended, if it is evicted now."""
        deleted = pod.metadata.deletion_timestamp
        asked = deleted.timestamp() if deleted else now + pod.spec.termination_grace_period_seconds
        return min(asked, self.ends_by)


@dataclass(frozen=True)
class MakeRoom:
    """Room is reserved for a workload, and whatever is in the way is evicted or given up."""

    reservation: Reservation
    evictions: tuple[Eviction, ...] = ()
    yielded: tuple[Reservation, ...] = ()
    broken_gangs: tuple[Eviction, ...] = ()
    """Those that yield their awaited members' room. They go even if the workload starts there at once."""
    hurried: tuple[tuple[Pod, float], ...] = ()
    """Pods that are being suspended already, each with the earlier time at which that is given up."""


@dataclass(frozen=True)
class Wait:
    """A workload cannot start now, and so neither can the rest of its equivalence class."""


Decision = Admit | MakeRoom | Wait
