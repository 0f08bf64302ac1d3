"""What can be taken away as one piece, and what that would free."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler.placement import pod_rules
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import NodeState, Spot
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.reservations import Purpose, Reservation
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from gpu_core.api.share import MigPlacement, Strategy

_Server = tuple[str, MigPlacement | None]
"""An MPS server, by its GPU's name and its MIG instance."""


class Client(NamedTuple):
    """A claim on an MPS server."""

    claim_key: str
    memory: int
    since: float


@dataclass(frozen=True, eq=False, slots=True)
class Victim:
    """A pod with the rest of its gang and all that share its claims; or else a hold."""

    namespace: str
    priority: int
    """The highest of its pods'."""
    since: float
    """When the last of them started."""
    cost: Cost
    spots: tuple[Spot, ...]
    pods: tuple[PlacedPod, ...] = ()
    reservation: Reservation | None = None
    bystanders: tuple[Client, ...] = ()
    """The other clients of its MPS servers, which its end can harm if it comes in mid-kernel."""

    @property
    def has_gpus(self) -> bool:
        return any(spot.shares for spot in self.spots)

    @property
    def has_reclaimed(self) -> bool:
        if self.reservation:
            return self.reservation.purpose is Purpose.RECLAIM
        return any(pod.has_reclaimed for pod in self.pods)

    def on(self, node: str) -> list[Spot]:
        return [spot for spot in self.spots if spot.node == node]

    def as_neighbours(self) -> list[PlacedPod]:
        return list(self.reservation.markers() if self.reservation else self.pods)

    def leave(self, trial: Snapshot) -> None:
        trial.free(self.spots)
        for pod in self.as_neighbours():
            trial.put_pod(pod.key, None)

    def come_back(self, trial: Snapshot) -> None:
        trial.take(self.spots)
        for pod in self.as_neighbours():
            trial.put_pod(pod.key, pod)


class Victims:
    """Gives the same object each time for the same pod or hold."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_pod: dict[str, Victim | None] = {}
        self._by_reservation: dict[Reservation, Victim] = {}
        self._clients_by_node: dict[str, dict[_Server, list[Client]]] = {}

    def of_reservation(self, reservation: Reservation) -> Victim:
        if reservation not in self._by_reservation:
            spots = tuple(reservation.spots)
            victim = Victim(
                reservation.namespace,
                reservation.priority,
                reservation.since,
                reservation.cost,
                spots,
                reservation=reservation,
            )
            self._by_reservation[reservation] = victim
        return self._by_reservation[reservation]

    def of_pod(self, pod: PlacedPod) -> Victim | None:
        """None if it is tied to a pod that would come straight back, as a DaemonSet's does."""
        if pod.key not in self._by_pod:
            pods = self._tied_to(pod)
            victim = None if any(other.permanent for other in pods) else self._victim(pods)
            self._by_pod |= {other.key: victim for other in pods}
        return self._by_pod[pod.key]

    def _tied_to(self, first: PlacedPod) -> list[PlacedPod]:
        neighbours = self._snapshot.neighbours
        pods, keys, followed = [first], {first.key}, set[str]()
        for pod in pods:
            tied = [
                p for key in set(pod.claim_keys) - followed for p in neighbours.using_claim(key)
            ]
            followed.update(pod.claim_keys)
            if pod.gang and pod.gang not in followed:
                followed.add(pod.gang)
                tied += neighbours.in_gang(pod.gang)
            for other in tied:
                if other.key not in keys and not other.terminating:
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
                shares = tuple(share for key in keys for share in node.claims.get(key, ()))
                spots.append(Spot(node.name, shares, pod.requests))
                cost += costs.of_shares(node, shares)
                for gpu, share in shares:
                    if share.strategy is Strategy.MPS:
                        clients |= dict.fromkeys(self._clients_on(node).get((gpu, share.mig), ()))
        bystanders = tuple(client for client in clients if client.claim_key not in counted)
        priority, since = max(pod.priority for pod in pods), max(pod.since for pod in pods)
        return Victim(
            pods[0].namespace, priority, since, cost, tuple(spots), tuple(pods), None, bystanders
        )


def taken_by(pods: Iterable[PlacedPod], state: ClusterState) -> Counter[str]:
    """By the budget's key."""
    taken: Counter[str] = Counter()
    for placed in pods:
        # A pod's readiness changes without a new state of its node.
        pod = (state.snapshot.neighbours.get(placed.key) or placed).pod
        if pod.status.phase == "Pending":
            continue
        selecting = [
            budget
            for budget in state.disruption_budgets(placed.namespace)
            if (match := pod_rules.match_of(budget.spec.selector)) and match.holds(placed.labels)
        ]
        # The API server evicts no pod that two budgets select, and no budget has this key.
        taken.update([""] if len(selecting) > 1 else [b.key for b in selecting if b.counts(pod)])
    return taken


def allow(pod: PlacedPod, state: ClusterState) -> bool:
    """Whether this one pod could be evicted now."""
    allowing = {
        b.key for b in state.disruption_budgets(pod.namespace) if b.status.disruptions_allowed
    }
    return taken_by([pod], state).keys() <= allowing
