"""What can be taken away as one piece, what that would free, and what harm it does."""

import enum
import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.placement import pod_rules
from controller.scheduler.placement.neighbours import QUICK_SECONDS, PlacedPod
from controller.scheduler.placement.node_state import NodeState, Spot
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from gpu_core.api.share import MigPlacement, Strategy
from gpu_core.k8s.disruption import DisruptionBudget

LOWEST = -math.inf
_Server = tuple[str, MigPlacement | None]
"""An MPS server, by its GPU's name and its MIG instance."""


class Client(NamedTuple):
    """A claim on an MPS server."""

    claim_key: str
    memory: int
    since: float


@dataclass(frozen=True, eq=False, slots=True)
class Victim:
    """A pod with the rest of its gang and all that share its claims; or else a reservation."""

    namespace: str
    priority: int
    """The highest of its pods'."""
    since: float
    """When the first of them started, so that replacing one renews no protection."""
    cost: Cost
    spots: tuple[Spot, ...]
    pods: tuple[PlacedPod, ...] = ()
    reservation: Reservation | None = None
    bystanders: tuple[Client, ...] = ()
    """The other clients of its MPS servers, which its end can harm if it comes in mid-kernel."""
    running: tuple[PlacedPod, ...] = ()
    """Those of its pods that are not being deleted already."""
    bare_pods: int = 0
    """How many of those nothing would recreate, or were suspended to keep their state."""
    awaited: tuple[Reservation, ...] = ()
    """The room of its gang's members that are yet to come, which goes with those that have."""

    @property
    def reservations(self) -> tuple[Reservation, ...]:
        return (self.reservation,) if self.reservation else self.awaited

    @property
    def has_gpus(self) -> bool:
        return any(spot.shares for spot in self.spots)

    @property
    def is_terminating(self) -> bool:
        """Whether its pods are being deleted already, so that all that can be done is to hurry them."""
        return bool(self.pods) and not self.running

    @property
    def is_suspended(self) -> bool:
        """All that its end would free is CPU and RAM, and its GPU for MIG."""
        return any(pod.is_suspended for pod in self.pods)

    def ends_by(self, now: float) -> float:
        """If it were evicted now, with all the time that its pods ask for."""
        ends = (p.ends_by or now + p.pod.spec.termination_grace_period_seconds for p in self.pods)
        return max(ends, default=now)

    @property
    def has_reclaimed(self) -> bool:
        if self.reservation:
            return self.reservation.purpose is Purpose.RECLAIM
        return any(pod.has_reclaimed for pod in self.pods)

    def on(self, node: str) -> list[Spot]:
        return [spot for spot in self.spots if spot.node == node]

    def as_neighbours(self) -> list[PlacedPod]:
        return [*self.pods, *(marker for kept in self.reservations for marker in kept.markers())]

    def leave(self, trial: Snapshot) -> None:
        trial.free(self.spots)
        for pod in self.as_neighbours():
            trial.put_pod(pod.key, None)

    def come_back(self, trial: Snapshot) -> None:
        trial.take(self.spots)
        for pod in self.as_neighbours():
            trial.put_pod(pod.key, pod)


class PreemptionReason(enum.IntEnum):
    """The ways to take a victim's room, the mildest first."""

    YIELD = enum.auto()
    """A reservation gives way, and no pod is touched."""
    IDLE = enum.auto()
    MOVE = enum.auto()
    RECLAIM = enum.auto()
    REBALANCE = enum.auto()
    PREEMPT = enum.auto()


class Harm(NamedTuple):
    """What taking some victims does. The least is the best. It only grows as victims are added."""

    reason: int = 0
    own_priority: float = LOWEST
    """The highest that is preempted. As in Kubernetes, it counts for more than the number of pods."""
    breaks_a_guarantee: bool = False
    bare_pods: int = 0
    overrides: bool = False
    """A protection that has run out is overridden."""
    wait_seconds: float = QUICK_SECONDS
    pods: int = 0
    evicted_idle: tuple[int, int] = (0, 0)
    """Of the pods that give way by an idle rule, the bare ones and all. They count nowhere above."""
    suspended_idle: int = 0
    minus_share: tuple[float, ...] = ()
    """Higher for a team that has borrowed less, from its root down. So priority buys nothing."""
    priority: float = LOWEST
    busy_pods: int = 0
    work_lost: float = 0


class Loss(NamedTuple):
    """The victims under one level of another team."""

    level: Team
    shared_levels: int
    """How many that team has in common with the preemptor's."""
    left: Cost
    """What the level uses without those of them that run, and without all its terminating pods."""
    running: tuple[Victim, ...] = ()
    terminating: tuple[Victim, ...] = ()


@dataclass(frozen=True, slots=True)
class VictimSet:
    """A set of victims, added up."""

    victims: tuple[Victim, ...] = ()
    moved: tuple[Victim, ...] = ()
    idle: tuple[Victim, ...] = ()
    """Those that give way by an idle rule."""
    harm: Harm = field(default_factory=Harm)
    own: Cost = FREE
    """What the preemptor's own team gives up."""
    own_standing: Cost = FREE
    """The part of that which counted against its guarantee."""
    own_secured: Cost = FREE
    """What a level of the preemptor's had won back, and the preemptor takes over."""
    secured_depth: int = 0
    """How many levels there are down to that one."""
    of_relatives: Mapping[str, Cost] = field(default_factory=dict)
    """How other teams' victims change the use of the levels that they share with the preemptor."""
    losses: Mapping[str, Loss] = field(default_factory=dict)
    disruptions: Mapping[str, int] = field(default_factory=dict)


class Victims:
    """Makes victims of pods and reservations, and gives the same object each time for the same one."""

    def __init__(
        self,
        state: ClusterState,
        leaving: Container[str] = (),
        stays: Callable[[PlacedPod], bool] = lambda _: False,
    ) -> None:
        """`leaving` has the keys of the pods that count as gone. One that `stays` frees only its GPU."""
        self._stays = stays
        self._snapshot = state.snapshot
        self._reservations = state.reservations
        self._leaving = leaving
        self._by_pod: dict[str, Victim | None] = {}
        self._by_reservation: dict[Reservation, Victim] = {}
        self._clients_by_node: dict[str, dict[_Server, list[Client]]] = {}

    def of_reservation(self, kept: Reservation) -> Victim:
        new = Victim(kept.namespace, kept.priority, kept.since, kept.cost, (*kept.spots,), (), kept)
        return self._by_reservation.setdefault(kept, new)

    def of_pod(self, pod: PlacedPod) -> Victim | None:
        """The pod's victim, or None if that would have a system-critical pod."""
        if pod.key not in self._by_pod:
            pods = self._tied_to(pod)
            victim = None if any(p.pod.is_system_critical for p in pods) else self._victim(pods)
            self._by_pod |= {other.key: victim for other in pods}
        return self._by_pod[pod.key]

    def unchanged(self, old: Victim) -> Victim | None:
        """An earlier victim as it is now, if it still has the same pods and the same cost."""
        if old.reservation:
            return old
        first = self._snapshot.neighbours.get(old.pods[0].key)
        if not first or first.key in self._leaving or not (new := self.of_pod(first)):
            return None
        old_uids, new_uids = ({pod.pod.metadata.uid for pod in v.pods} for v in (old, new))
        is_same = (old_uids, old.cost, old.is_terminating) == (
            new_uids,
            new.cost,
            new.is_terminating,
        )
        return new if is_same else None

    def _tied_to(self, first: PlacedPod) -> list[PlacedPod]:
        neighbours = self._snapshot.neighbours
        pods, keys, followed = [first], {first.key}, set[str]()
        for pod in pods:
            tied = [
                p for key in set(pod.claim_keys) - followed for p in neighbours.using_claim(key)
            ]
            followed.update(pod.claim_keys)
            if pod.gang and pod.gang not in followed and not pod.terminating:
                followed.add(pod.gang)
                members = neighbours.in_gang(pod.gang)
                tied += (p for p in members if not (p.terminating or p.pod.is_system_critical))
            for other in tied:
                if other.key not in keys and other.key not in self._leaving:
                    keys.add(other.key)
                    pods.append(other)
        return pods

    def _clients_on(self, node: NodeState) -> dict[_Server, list[Client]]:
        if node.name not in self._clients_by_node:
            servers = self._clients_by_node[node.name] = {}
            for key, shares in node.claims.items():
                users = self._snapshot.neighbours.using_claim(key)
                starts = [pod.since for pod in users if not pod.terminating]
                for booked in shares:
                    if starts and booked.share.strategy is Strategy.MPS:
                        client = Client(key, costs.of_shares(node, [booked]).memory, max(starts))
                        servers.setdefault((booked.gpu, booked.share.mig), []).append(client)
        return self._clients_by_node[node.name]

    def _victim(self, pods: list[PlacedPod]) -> Victim:
        spots, cost, counted = [], FREE, set[str]()
        clients: dict[Client, None] = {}
        for pod in pods:
            node, keys = self._snapshot.node(pod.node), set(pod.claim_keys) - counted
            counted |= keys
            if node:
                shares = node.shares_of(keys)
                whole = Spot(node.name, shares, pod.requests, node.others.of_claims(keys))
                spots.append(Spot(node.name, shares) if self._stays(pod) else whole)
                cost += costs.of_shares(node, shares)
                for gpu, share in shares:
                    if share.strategy is Strategy.MPS:
                        clients |= dict.fromkeys(self._clients_on(node).get((gpu, share.mig), ()))
        bystanders = tuple(client for client in clients if client.claim_key not in counted)
        priority, since = max(p.priority for p in pods), min(p.has_gpu_since for p in pods)
        running = tuple(pod for pod in pods if pod.ends_by is None)
        gangs = dict.fromkeys(pod.gang for pod in running if pod.gang)
        each = (kept for gang in gangs for kept in self._reservations.awaited_by(gang))
        awaited = tuple(kept for kept in each if kept.goes_with_its_gang)
        return Victim(
            pods[0].namespace,
            priority,
            since,
            sum((kept.cost for kept in awaited), cost),
            (*spots, *(spot for kept in awaited for spot in kept.spots)),
            tuple(pods),
            bystanders=bystanders,
            running=running,
            bare_pods=sum(pod.stake.is_bare or pod.is_suspended for pod in running),
            awaited=awaited,
        )


class Disruptions:
    """What evicting pods would take of their PodDisruptionBudgets, beside evictions under way."""

    def __init__(self, state: ClusterState, leaving: Collection[PlacedPod] = ()) -> None:
        self._state = state
        self._leaving = leaving
        self._under_way: dict[str, Counter[str]] = {}

    def plus(
        self, before: Mapping[str, int], pods: Sequence[PlacedPod]
    ) -> Mapping[str, int] | None:
        """What is taken of each budget with these pods too, or None if that is more than it allows."""
        namespace = pods[0].namespace if pods else ""
        if not pods or not (budgets := self._state.lookups.disruption_budgets(namespace)):
            return before
        if namespace not in self._under_way:
            leaving = (pod for pod in self._leaving if pod.namespace == namespace)
            unsent = (pod for pod in leaving if not pod.pod.metadata.deletion_timestamp)
            # A suspended pod is mostly still ready, so its budget does not know that it is down.
            down = self._state.snapshot.neighbours.off_their_gpus_in.members(namespace)
            self._under_way[namespace] = self._taken_by((*unsent, *down), budgets)
        under_way, pods = self._under_way[namespace], [p for p in pods if not p.is_suspended]
        after = {key: before.get(key, 0) + n for key, n in self._taken_by(pods, budgets).items()}
        allowed = {budget.key: budget.status.disruptions_allowed for budget in budgets}
        if any(count + under_way[key] > allowed.get(key, 0) for key, count in after.items()):
            return None
        return {**before, **after}

    def _taken_by(
        self, pods: Iterable[PlacedPod], budgets: Sequence[DisruptionBudget]
    ) -> Counter[str]:
        taken: Counter[str] = Counter()
        for placed in pods:
            # A pod's readiness changes without a new state of its node.
            pod = (self._state.snapshot.neighbours.get(placed.key) or placed).pod
            if pod.status.phase == "Pending" or pod.metadata.deletion_timestamp:
                continue
            matches = ((b, pod_rules.match_of(b.spec.selector)) for b in budgets)
            found = [b for b, match in matches if match and match.holds(placed.labels)]
            # The API server evicts no pod that two budgets select, and no budget has this key.
            taken.update([""] if len(found) > 1 else [b.key for b in found if b.counts(pod)])
        return taken
