"""Room, and budget, that is kept for a workload which cannot start yet."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team, Teams
from controller.scheduler.snapshot import Snapshot
from gpu_core.k8s.pod import Pod

SLACK_SECONDS = 60
"""Beyond a pod's grace period, for the kubelet to let go of it and for its claims to be freed."""


class Purpose(StrEnum):
    RECLAIM = "Reclaim"
    """Borrowers' pods are being evicted for its team's guarantee, and it is to have their room."""
    EVICTION = "Eviction"
    """The same, for any other cause."""
    DEPARTURE = "Departure"
    """It could have had pods evicted, but enough are leaving anyway."""
    STARVATION = "Starvation"
    """It has waited long, and the room is kept for it as pods end by themselves."""
    LANDING = "Landing"
    """The room is for the replacement of a pod that is being moved."""

    @property
    def evicts(self) -> bool:
        return self in (Purpose.RECLAIM, Purpose.EVICTION)


class ReservedSpot(NamedTuple):
    pod: Pod | None
    """None while the pod is not there yet."""
    spot: Spot | None
    """None if only budget is held."""


@dataclass(frozen=True, eq=False)
class Reservation:
    owner: str
    """The key of the pod or gang. A landing that no pod has taken up yet has the moved pod's UID."""
    namespace: str
    priority: int
    purpose: Purpose
    places: tuple[ReservedSpot, ...]
    cost: Cost
    since: float
    until: float
    lapses: int = 0
    """How many of the workload's holds have expired before this one."""
    nominates: bool = False
    """kube-scheduler has to keep the CPU and RAM too, as they come from pods that it places alone."""
    parent_uid: str = ""
    """For a landing that no pod has taken up yet: the owner of the pod that will."""
    load_at_start: float = float("inf")

    @property
    def spots(self) -> list[Spot]:
        return [place.spot for place in self.places if place.spot]

    @property
    def pod_keys(self) -> list[str]:
        return [place.pod.key for place in self.places if place.pod]

    def markers(self) -> Iterator[PlacedPod]:
        """Its pods as their neighbours are to see them. The spots stand for their room."""
        for pod, spot in self.places:
            if pod and spot and not pod.spec.node_name:
                placed = PlacedPod.of(pod, spot.node)
                key = f"{pod.key}:held"
                yield dataclasses.replace(
                    placed,
                    key=key,
                    requests=(),
                    claim_keys=(),
                    movable=False,
                    won_by=None,
                    is_reserved=True,
                )

    def lift_in(self, trial: Snapshot) -> None:
        """Frees its room in a fork."""
        trial.free(self.spots)
        for key in self.pod_keys:
            trial.put_pod(f"{key}:held", None)


class Backoff(NamedTuple):
    lapses: int = 0
    not_before: float = 0
    failed_on: frozenset[str] = frozenset()
    """The nodes of its expired holds, which come last from now on."""


class Reservations:
    """Each hold is booked in the snapshot and charged to its team for as long as it is here."""

    def __init__(self, snapshot: Snapshot, teams: Teams) -> None:
        self._snapshot = snapshot
        self._teams = teams
        self.by_owner: dict[str, Reservation] = {}
        self.starving: dict[str, Reservation] = {}
        self.starving_on_gpus: Counter[str] = Counter()
        """How many of those hold GPUs, and not only budget, by namespace."""
        self._by_pod: dict[str, Reservation] = {}
        self._replacements: dict[str, dict[str, Reservation]] = {}
        self.backoffs: dict[str, Backoff] = {}
        self.changed: set[str] = set()
        """The pods whose hold has changed, until taken from here."""

    def get(self, owner: str) -> Reservation | None:
        return self.by_owner.get(owner)

    def of_pod(self, key: str) -> Reservation | None:
        return self._by_pod.get(key)

    def starving_cost(self, team: Team) -> Cost:
        """What the team holds against starvation."""
        reservations = (
            reservation
            for reservation in self.starving.values()
            if self._teams.of(reservation.namespace) is team
        )
        return sum((reservation.cost for reservation in reservations), FREE)

    def put(self, reservation: Reservation) -> None:
        self.release(reservation.owner)
        self.by_owner[reservation.owner] = reservation
        if reservation.purpose is Purpose.STARVATION:
            self.starving[reservation.owner] = reservation
        if reservation.parent_uid:
            self._replacements.setdefault(reservation.parent_uid, {})[reservation.owner] = (
                reservation
            )
        self._by_pod |= dict.fromkeys(reservation.pod_keys, reservation)
        self._book(reservation, is_held=True)

    def release(self, owner: str) -> Reservation | None:
        if (reservation := self.by_owner.pop(owner, None)) is None:
            return None
        self.starving.pop(owner, None)
        if reservation.parent_uid:
            del self._replacements[reservation.parent_uid][owner]
            if not self._replacements[reservation.parent_uid]:
                del self._replacements[reservation.parent_uid]
        for key in reservation.pod_keys:
            if self._by_pod.get(key) is reservation:
                del self._by_pod[key]
        self._book(reservation, is_held=False)
        return reservation

    def _book(self, reservation: Reservation, *, is_held: bool) -> None:
        by_node: dict[str, list[Spot]] = {}
        for spot in reservation.spots:
            by_node.setdefault(spot.node, []).append(spot)
        for name, spots in by_node.items():
            self._snapshot.reservation(name, reservation.owner, spots if is_held else ())
        for marker in reservation.markers():
            self._snapshot.put_pod(marker.key, marker if is_held else None)
        self._teams.add_held(reservation.namespace, reservation.cost * (1 if is_held else -1))
        if reservation.purpose is Purpose.STARVATION and reservation.spots:
            self.starving_on_gpus += Counter({reservation.namespace: 1 if is_held else -1})
        self._snapshot.version += 1
        self.changed.update(reservation.pod_keys)

    def beside(self, reservation: Reservation) -> list[Spot]:
        """What others hold of a holder's own GPUs and nodes, and need not keep it waiting for their victims.

        All those holds will fit together. A MIG instance is left in, as it has a place of its own.
        """
        if reservation.purpose is Purpose.STARVATION:
            return []
        gpus = {(spot.node, gpu) for spot in reservation.spots for gpu, _ in spot.shares}
        found = []
        for name in dict.fromkeys(spot.node for spot in reservation.spots):
            for owner, spots in self._snapshot.reserved.get(name, {}).items():
                for spot in spots if owner != reservation.owner else ():
                    shares = (b for b in spot.shares if (name, b.gpu) in gpus and not b.share.mig)
                    found.append(Spot(name, tuple(shares), spot.resources))
        return found

    def take_landing(self, pod: Pod) -> None:
        """Gives a pod the room that was kept for the replacement of one of its owner's pods."""
        owner = pod.metadata.owner
        if owner and owner.uid in self._replacements and pod.key not in self.by_owner:
            replacement = next(iter(self._replacements[owner.uid].values()))
            self.release(replacement.owner)
            places = (ReservedSpot(pod, replacement.spots[0]),)
            self.put(dataclasses.replace(replacement, owner=pod.key, places=places, parent_uid=""))

    def back_off(self, reservation: Reservation, not_before: float) -> None:
        """Ends a hold that has not led to a start."""
        self.release(reservation.owner)
        before = self.backoffs.get(reservation.owner, Backoff()).failed_on
        nodes = before | {spot.node for spot in reservation.spots}
        self.backoffs[reservation.owner] = Backoff(reservation.lapses + 1, not_before, nodes)
