"""What the cycle is given, and what it decides."""

from dataclasses import dataclass, field

from controller.placement.demand import Demand
from controller.placement.keys import hash_once
from controller.placement.placer import Plan
from controller.placement.pod_rules import Labels, PodRules
from controller.scheduling.claims import PodClaims
from controller.scheduling.quotas import Charge
from controller.scheduling.shared_claims import Join
from dra_driver.api.objects import Toleration
from dra_driver.api.pod import Pod

Rank = tuple[float, ...]
"""The lowest goes first."""


def rank_of(pod: Pod) -> Rank:
    created = pod.metadata.creation_timestamp
    return -pod.spec.priority, created.timestamp() if created else 0


@dataclass(frozen=True)
class NodeHistory:
    """What the pod's scheduler has shown about particular nodes."""

    refused: frozenset[str] = frozenset()
    """It erased an allocation there, so these are barred for now."""
    timed_out: frozenset[str] = frozenset()
    """It did not bind the pod there in time, so these come last."""
    likely: str = ""
    """It may be about to bind the pod there, and would not notice that the claims had moved."""


@dataclass(frozen=True)
class Ask:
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

    __hash__ = hash_once


@dataclass(frozen=True)
class Workload:
    """What starts, or waits, as a whole: one pod with all its claims."""

    key: str
    rank: Rank
    ask: Ask
    pod: Pod | None = None
    """None in a replay, as is all that follows."""
    claims: PodClaims = field(default_factory=PodClaims)
    tolerations: tuple[Toleration, ...] = ()
    """Those that the demand counts on our adding to the pod."""

    @property
    def labels(self) -> Labels:
        return self.pod.metadata.labels if self.pod else {}


@dataclass(frozen=True)
class Admit:
    """The workload starts. Its plan is booked in the snapshot already."""

    workload: Workload
    plan: Plan | None
    seconds: float


@dataclass(frozen=True)
class Wait:
    """A line's head cannot start now, and so neither can the rest of its line."""

    seconds: float
