"""A waiting pod, as the scheduler is given it."""

import dataclasses
import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement import pod_filters
from controller.scheduler.placement.demand import Demand, hash_once
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.placement.pod_rules import Labels, PodRules
from controller.scheduler.quota.resource_quotas import Charge
from controller.scheduler.shared_claims import Join
from controller.scheduler.snapshot import Snapshot
from gpu_core.api import containers, stages
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.containers import Use
from gpu_core.api.grant import Grant
from gpu_core.api.reasons import Reason
from gpu_core.api.topology import Topology
from gpu_core.booking import Refusal
from gpu_core.k8s.objects import Claim, Toleration
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps

_REFUSED = Refusal(Reason.SCHEDULER_REFUSED, "kube-scheduler would not put the pod there")


def avoiding(nodes: Collection[str]) -> list[Veto]:
    return [dict.fromkeys(nodes, _REFUSED).get] if nodes else []


class MixedClaim(NamedTuple):
    """A claim that asks for another driver's devices beside GPUs."""

    whole: Claim
    others: frozenset[str]
    """The names of the requests and alternatives that are not for GPUs."""


@dataclass(frozen=True)
class PodClaims:
    """One pod's claims, as they were when it was resolved. Ours have only their requests for GPUs."""

    by_alias: dict[str, Claim] = field(default_factory=dict)
    """Ours, by their names in the pod's resourceClaims."""
    unallocated: list[Claim] = field(default_factory=list)
    allocated: list[tuple[Claim, AllocatedClaim]] = field(default_factory=list)
    foreign: list[Claim] = field(default_factory=list)
    mixed: dict[str, MixedClaim] = field(default_factory=dict)
    """By key."""
    promised: dict[str, str] = field(default_factory=dict)
    """By key, the node of each foreign claim that is about to be allocated for another pod."""

    def numbered(self) -> list[Claim]:
        """Those that await devices, in the order to which a demand's requests refer."""
        return [*self.unallocated, *(c for c in self.foreign if not c.status.allocation)]

    def granted_uses(self) -> list[Use]:
        each = (containers.uses_of(claim.key, found.grants) for claim, found in self.allocated)
        return [use for uses in each for use in uses]


class Rank(NamedTuple):
    """A pod's place among its team's. The lowest goes first."""

    minus_priority: int = 0
    since: float = 0

    @classmethod
    def of(cls, pod: Pod) -> "Rank":
        return cls(-pod.spec.priority, pod.metadata.created_at)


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
    """How far the scheduler may go to make room for a workload."""

    WAIT = enum.auto()
    RESERVE = enum.auto()
    EVICT = enum.auto()


@dataclass(frozen=True)
class Membership:
    """A pod's place in a gang."""

    gang: str
    size: int
    """As the pod gives it."""
    needed: int
    """How many pods with GPUs must start at once. 0 once the gang has started."""
    is_short: bool = False
    """It replaces a pod that its gang has lost, without which the rest may run to no purpose."""
    topology: Topology = field(default_factory=Topology)
    """What the pod asks, together with what the running members do."""


@dataclass(frozen=True)
class SchedulingKey:
    """All that decides whether a pod can start. Pods with equal keys form an equivalence class."""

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
    hindrance: str = ""
    """Why no room is made for it, in words for its owner."""
    replaces_idle: bool = False
    """It is likely to be idle too. No idle pod gives way to it, and others only to its guarantee."""
    is_unevictable: bool = False
    """Its room could not be taken back in the ordinary way, so it borrows from no guarantee."""
    topology: Topology = field(default_factory=Topology)
    gang: str = ""
    """Set with a topology, since the pod must then join those of its gang that are placed."""
    time_limit: float | None = None
    """In seconds from its start: the least of its own limits and its budgets'."""
    overtime: float = 0
    """The most that it takes to end once that is reached."""

    __hash__ = hash_once

    @property
    def free_after(self) -> float | None:
        """The latest moment, in seconds from its start, at which its GPUs would be free again."""
        return None if self.time_limit is None else self.time_limit + self.overtime


@dataclass(frozen=True)
class Workload:
    """One pod with all its claims. It starts by itself, or with the rest of its gang."""

    key: str
    rank: Rank
    asks: SchedulingKey
    pod: Pod | None = None
    """None in a replay in which nothing leaves, as is all that follows."""
    claims: PodClaims = field(default_factory=PodClaims)
    tolerations: tuple[Toleration, ...] = ()
    """Those that the demand counts on our adding to the pod."""
    membership: Membership | None = None
    awaited: tuple["Awaited", ...] = ()
    """The members of its gang that its owner makes only once the first have started."""
    is_awaited: bool = False
    """It is one of those. Its pod and claims are made up, and only room is kept for it."""
    terms: object = None
    """What its budgets said when `asks` was worked out. None where there are no budgets."""
    resumes_since: float | None = None
    """Set if its pod is suspended: since when it has asked for its GPU back."""

    @property
    def seat(self) -> str:
        return stages.seat_of(self.pod.metadata) if self.pod else ""

    @property
    def demand(self) -> Demand:
        return self.asks.demand or Demand()

    @property
    def labels(self) -> Labels:
        return self.pod.metadata.labels if self.pod else {}

    @property
    def priority(self) -> int:
        return self.pod.spec.priority if self.pod else 0

    @property
    def waiting_since(self) -> float:
        """A running gang's missing member counts as having waited for ever."""
        if self.membership and self.membership.is_short:
            return -math.inf
        if self.resumes_since is not None:
            return self.resumes_since
        created = self.pod.metadata.creation_timestamp if self.pod else None
        return created.timestamp() if created else math.inf

    @property
    def is_resuming(self) -> bool:
        return self.resumes_since is not None

    @property
    def unstarted_gang(self) -> str | None:
        return self.membership.gang if self.membership and self.membership.needed else None

    def only_waiting(self, hindrance: str = "") -> "Workload":
        """The same workload, for which no room is made."""
        asks = dataclasses.replace(self.asks, reach=Reach.WAIT, hindrance=hindrance)
        return dataclasses.replace(self, asks=asks)

    def replacing_an_idle_pod(self, hindrance: str) -> "Workload":
        said = self.asks.hindrance or hindrance
        asks = dataclasses.replace(self.asks, replaces_idle=True, hindrance=said)
        return dataclasses.replace(self, asks=asks)

    def placed_on(self, node: str, since: float = 0) -> PlacedPod | None:
        gang = self.membership.gang if self.membership else None
        placed = PlacedPod.of(self.pod, node, since, gang) if self.pod else None
        return placed and placed.limited_to(self.asks.time_limit, self.asks.overtime)

    def own_vetoes(self, around: Neighbours) -> Steps[list[Veto]]:
        """The nodes that its own rules, or its scheduler, rule out."""
        by_rules = yield from pod_filters.own_vetoes(self.asks.rules, around)
        return by_rules + avoiding(self.asks.history.refused)

    def others_vetoes(self, around: Neighbours) -> Steps[list[Veto]]:
        return pod_filters.others_vetoes(self.asks.namespace, self.labels, around)

    def vetoes(self, around: Neighbours) -> Steps[list[Veto]]:
        if self.demand.node.bound:
            return []
        return (yield from self.own_vetoes(around)) + (yield from self.others_vetoes(around))


class Awaited(NamedTuple):
    """Members of a gang that do not exist yet, and ask for the same."""

    seat: str
    pods: int
    model: Workload


class Assignment(NamedTuple):
    """A workload, and the GPUs that it would get."""

    workload: Workload
    plan: Plan

    @property
    def node(self) -> str:
        return self.plan.node.name

    def grants(self) -> list[tuple[Claim, tuple[Grant, ...]]]:
        """A claim that members of a gang share has its grants in the first one's plan."""
        numbered = enumerate(self.workload.claims.unallocated)
        return [(claim, grants) for n, claim in numbered if (grants := self.plan.grants(n))]

    def come(self, trial: Snapshot) -> None:
        """Books it in a fork, under a key of its own: a pod that is moved may still be there."""
        trial.take([self.plan.spot])
        if placed := self.workload.placed_on(self.node):
            key = f"{self.workload.key}:planned"
            trial.put_pod(key, dataclasses.replace(placed, key=key, claim_keys=()))

    def leave(self, trial: Snapshot) -> None:
        trial.free([self.plan.spot])
        trial.put_pod(f"{self.workload.key}:planned", None)
