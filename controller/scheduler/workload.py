"""What the cycle is given, and what it decides."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement.demand import Demand, hash_once
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_rules import Labels, PodRules
from controller.scheduler.quota.resource_quotas import Charge
from controller.scheduler.reservations import Purpose
from controller.scheduler.shared_claims import Join
from gpu_core.api import containers
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.containers import Use
from gpu_core.k8s.objects import Claim, Toleration
from gpu_core.k8s.pod import Pod


@dataclass
class PodClaims:
    """One pod's claims, as they were when it was resolved."""

    by_alias: dict[str, Claim] = field(default_factory=dict)
    """Ours, by their names in the pod's resourceClaims."""
    unallocated: list[Claim] = field(default_factory=list)
    allocated: list[tuple[Claim, AllocatedClaim]] = field(default_factory=list)
    foreign: list[Claim] = field(default_factory=list)

    def granted_uses(self) -> list[Use]:
        return [
            use
            for claim, held in self.allocated
            for use in containers.uses_of(claim.key, held.grants)
        ]


Rank = tuple[float, ...]
"""The lowest goes first."""


def rank_of(pod: Pod) -> Rank:
    return -pod.spec.priority, pod.metadata.created_at


@dataclass(frozen=True)
class NodeHistory:
    """What the pod's scheduler has shown about particular nodes."""

    refused: frozenset[str] = frozenset()
    """It erased an allocation there, so these are barred for now."""
    timed_out: frozenset[str] = frozenset()
    """It did not bind the pod there in time, so these come last."""
    likely: str = ""
    """It may be about to bind the pod there, and would not notice that the claims had moved."""


class Reach(enum.IntEnum):
    """How far the planner may go for a workload."""

    WAIT = enum.auto()
    HOLD = enum.auto()
    EVICT = enum.auto()


@dataclass(frozen=True)
class Membership:
    gang: str
    size: int
    """As the pod gives it."""
    needed: int
    """How many pods with GPUs must start at once. 0 once the gang has started."""
    is_short: bool = False
    """The gang runs with too few pods, and so may hold its GPUs to no purpose."""


@dataclass(frozen=True)
class SchedulingKey:
    """All that decides whether a workload can start. Workloads with equal asks stand in one line."""

    namespace: str
    demand: Demand | None
    """None if kube-scheduler allocates, and only the quota is ours to check."""
    rules: PodRules = field(default_factory=PodRules)
    joins: tuple[Join, ...] = ()
    charge: Charge | None = None
    history: NodeHistory = field(default_factory=NodeHistory)
    labels: frozenset[tuple[str, str]] | None = None
    """Left out until other pods' anti-affinity makes them matter, as replicas' labels often differ."""
    reach: Reach = Reach.EVICT

    __hash__ = hash_once


@dataclass(frozen=True)
class Workload:
    """One pod with all its claims. It starts by itself, or with the rest of its gang."""

    key: str
    rank: Rank
    scheduling_key: SchedulingKey
    pod: Pod | None = None
    """None in a replay in which nothing leaves, as is all that follows."""
    claims: PodClaims = field(default_factory=PodClaims)
    tolerations: tuple[Toleration, ...] = ()
    """Those that the demand counts on our adding to the pod."""

    membership: Membership | None = None

    @property
    def is_urgent(self) -> bool:
        return self.membership is not None and self.membership.is_short

    @property
    def labels(self) -> Labels:
        return self.pod.metadata.labels if self.pod else {}

    @property
    def priority(self) -> int:
        return self.pod.spec.priority if self.pod else 0

    @property
    def waiting_since(self) -> float:
        created = self.pod.metadata.creation_timestamp if self.pod else None
        return created.timestamp() if created else float("inf")

    @property
    def unstarted_gang(self) -> str | None:
        return self.membership.gang if self.membership and self.membership.needed else None

    def placed_on(self, node: str, since: float = 0) -> PlacedPod | None:
        gang = self.membership.gang if self.membership else None
        return PlacedPod.of(self.pod, node, since, gang) if self.pod else None


class Start(NamedTuple):
    workload: Workload
    plan: Plan | None


@dataclass(frozen=True)
class Admit:
    """A pod starts, or a whole gang. The plans are booked in the snapshot already."""

    starts: tuple[Start, ...]
    seconds: float
    purpose: Purpose | None = None
    """Of the hold that it had."""


@dataclass(frozen=True)
class Wait:
    """A line's head cannot start now, and so neither can the rest of its line."""

    seconds: float
