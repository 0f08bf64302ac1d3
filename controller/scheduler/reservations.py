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


class Place(NamedTuple):
    pod: Pod | None
    """None while the pod is not there yet."""
    spot: Spot | None
    """None if only budget is held."""


@dataclass(frozen=True, eq=False)
class Hold:
    owner: str
    """The key of the pod or gang. A landing that no pod has taken up yet has the moved pod's UID."""
    namespace: str
    priority: int
    purpose: Purpose
    places: tuple[Place, ...]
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
                    is_held_for=True,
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


class Holds:
    """Each hold is booked in the snapshot and charged to its team for as long as it is here."""

    def __init__(self, snapshot: Snapshot, teams: Teams) -> None:
        self._snapshot = snapshot
        self._teams = teams
        self.by_owner: dict[str, Hold] = {}
        self.starving: dict[str, Hold] = {}
        self.starving_on_gpus: Counter[str] = Counter()
        """How many of those hold GPUs, and not only budget, by namespace."""
        self._by_pod: dict[str, Hold] = {}
        self._landings: dict[str, dict[str, Hold]] = {}
        self.backoffs: dict[str, Backoff] = {}
        self.changed: set[str] = set()
        """The pods whose hold has changed, until taken from here."""

    def get(self, owner: str) -> Hold | None:
        return self.by_owner.get(owner)

    def of_pod(self, key: str) -> Hold | None:
        return self._by_pod.get(key)

    def starving_cost(self, team: Team) -> Cost:
        """What the team holds against starvation."""
        holds = (hold for hold in self.starving.values() if self._teams.of(hold.namespace) is team)
        return sum((hold.cost for hold in holds), FREE)

    def put(self, hold: Hold) -> None:
        self.release(hold.owner)
        self.by_owner[hold.owner] = hold
        if hold.purpose is Purpose.STARVATION:
            self.starving[hold.owner] = hold
        if hold.parent_uid:
            self._landings.setdefault(hold.parent_uid, {})[hold.owner] = hold
        self._by_pod |= dict.fromkeys(hold.pod_keys, hold)
        self._book(hold, is_held=True)

    def release(self, owner: str) -> Hold | None:
        if (hold := self.by_owner.pop(owner, None)) is None:
            return None
        self.starving.pop(owner, None)
        if hold.parent_uid:
            del self._landings[hold.parent_uid][owner]
            if not self._landings[hold.parent_uid]:
                del self._landings[hold.parent_uid]
        for key in hold.pod_keys:
            if self._by_pod.get(key) is hold:
                del self._by_pod[key]
        self._book(hold, is_held=False)
        return hold

    def _book(self, hold: Hold, *, is_held: bool) -> None:
        by_node: dict[str, list[Spot]] = {}
        for spot in hold.spots:
            by_node.setdefault(spot.node, []).append(spot)
        for name, spots in by_node.items():
            self._snapshot.hold(name, hold.owner, spots if is_held else ())
        for marker in hold.markers():
            self._snapshot.put_pod(marker.key, marker if is_held else None)
        self._teams.add_held(hold.namespace, hold.cost * (1 if is_held else -1))
        if hold.purpose is Purpose.STARVATION and hold.spots:
            self.starving_on_gpus += Counter({hold.namespace: 1 if is_held else -1})
        self._snapshot.version += 1
        self.changed.update(hold.pod_keys)

    def beside(self, hold: Hold) -> list[Spot]:
        """What others hold of a holder's own GPUs and nodes, and need not keep it waiting for their victims.

        All those holds will fit together. A MIG instance is left in, as it has a place of its own.
        """
        if hold.purpose is Purpose.STARVATION:
            return []
        gpus = {(spot.node, gpu) for spot in hold.spots for gpu, _ in spot.shares}
        found = []
        for name in dict.fromkeys(spot.node for spot in hold.spots):
            for owner, spots in self._snapshot.held.get(name, {}).items():
                for spot in spots if owner != hold.owner else ():
                    shares = (b for b in spot.shares if (name, b.gpu) in gpus and not b.share.mig)
                    found.append(Spot(name, tuple(shares), spot.resources))
        return found

    def take_landing(self, pod: Pod) -> None:
        """Gives a pod the room that was kept for the replacement of one of its owner's pods."""
        owner = pod.metadata.owner
        if owner and owner.uid in self._landings and pod.key not in self.by_owner:
            landing = next(iter(self._landings[owner.uid].values()))
            self.release(landing.owner)
            places = (Place(pod, landing.spots[0]),)
            self.put(dataclasses.replace(landing, owner=pod.key, places=places, parent_uid=""))

    def back_off(self, hold: Hold, not_before: float) -> None:
        """Ends a hold that has not led to a start."""
        self.release(hold.owner)
        before = self.backoffs.get(hold.owner, Backoff()).failed_on
        nodes = before | {spot.node for spot in hold.spots}
        self.backoffs[hold.owner] = Backoff(hold.lapses + 1, not_before, nodes)
