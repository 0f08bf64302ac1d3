"""The workload that the planner works for, and what it decides."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.gangs import Member
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.placer import Plan
from controller.scheduler.quota.costs import Price
from controller.scheduler.reservations import Reservation, ReservedSpot
from controller.scheduler.workload import Reach


@dataclass(frozen=True)
class Preemptor:
    """A lone pod, or the members of a gang. A gang has only the rights that all its members have."""

    key: str
    namespace: str
    members: Sequence[Member]
    price: Price
    priority: int
    reach: Reach
    waiting_since: float

    @classmethod
    def of(cls, key: str, members: Sequence[Member], price: Price) -> "Preemptor":
        workloads = [member.workload for member in members]
        is_urgent = any(workload.is_urgent for workload in workloads)
        return cls(
            key,
            workloads[0].scheduling_key.namespace,
            members,
            price,
            min(workload.priority for workload in workloads),
            min(workload.scheduling_key.reach for workload in workloads),
            -math.inf if is_urgent else max(workload.waiting_since for workload in workloads),
        )

    def places(self, plans: Sequence[Plan]) -> tuple[ReservedSpot, ...]:
        pairs = zip(self.members, plans, strict=True)
        return tuple(ReservedSpot(member.workload.pod, plan.spot) for member, plan in pairs)


class PreemptionReason(enum.IntEnum):
    """The ways to make room, the mildest first."""

    YIELD = enum.auto()
    """A hold gives way, and no pod is touched."""
    MOVE = enum.auto()
    RECLAIM = enum.auto()
    REBALANCE = enum.auto()
    PREEMPT = enum.auto()


class Eviction(NamedTuple):
    pods: tuple[PlacedPod, ...]
    """They go together: they are a gang, or share a claim."""
    means: PreemptionReason
    replacement: Reservation | None = None


@dataclass(frozen=True)
class MakeRoom:
    """The hold is booked before anything is evicted."""

    reservation: Reservation
    evictions: tuple[Eviction, ...] = ()
    yielded: tuple[Reservation, ...] = ()
    seconds: float = 0


@dataclass
class Obstacles:
    """What has kept the planner from pods that it could otherwise have evicted."""

    disruption_budget: bool = False
    guarantee: bool = False
    """A team would have lost more than it has borrowed."""
    too_new_until: float = math.inf
    retry_at: float = math.inf

    def note_retry(self, moment: float) -> None:
        self.retry_at = min(self.retry_at, moment)

    def note_too_new(self, until: float) -> None:
        self.too_new_until = min(self.too_new_until, until)
        self.note_retry(until)
