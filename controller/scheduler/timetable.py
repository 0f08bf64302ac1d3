"""Planned starts: room that is a waiting workload's from some moment on, and anyone's until then."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from controller.scheduler.events import (
    NodeChanged,
    PodDue,
    PodMoved,
    QuotaFreed,
    TimetableChanged,
    UseDropped,
)
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.quota.teams import Teams
from controller.scheduler.reservations import Reservation, gpus_under
from controller.scheduler.snapshot import Snapshot
from gpu_core.api.hold import HoldRecord
from gpu_core.k8s.duration import DAY_SECONDS
from gpu_core.k8s.pod import Pod

_HORIZON_SECONDS, _HORIZON_IF_LARGE_SECONDS = 7 * DAY_SECONDS, 2 * DAY_SECONDS


def horizon_for(gpus: float) -> float:
    """How far ahead a start is planned. Until a large one, its GPUs are closed to all longer pods."""
    return _HORIZON_IF_LARGE_SECONDS if gpus > 1 else _HORIZON_SECONDS


@dataclass(frozen=True, eq=False)
class PlannedStart:
    """A reservation whose `until` is the moment by which its workload starts."""

    reservation: Reservation
    seconds: float
    """How long the workload may then keep the room."""
    least_memory: int
    """What the workload would cost on the cheapest GPUs, by which sizes are compared."""
    spending: Spending = field(default_factory=Spending)
    """What it will count for in its ResourceQuotas."""

    @property
    def owner(self) -> str:
        return self.reservation.owner

    @property
    def namespace(self) -> str:
        return self.reservation.namespace

    @property
    def starts_by(self) -> float:
        return self.reservation.until

    @property
    def ends_by(self) -> float:
        return self.reservation.until + self.seconds

    @functools.cached_property
    def by_node(self) -> dict[str, list[Spot]]:
        found: dict[str, list[Spot]] = {}
        for spot in self.reservation.spots:
            found.setdefault(spot.node, []).append(spot)
        return found

    @functools.cached_property
    def gpus(self) -> int:
        return gpus_under(self.reservation.spots)

    @property
    def is_large(self) -> bool:
        return self.gpus > 1

    @functools.cached_property
    def waiting_since(self) -> float:
        return max(pod.metadata.created_at for pod, _ in self.reservation.places if pod)

    @functools.cached_property
    def markers(self) -> list[PlacedPod]:
        """They have keys of their own, as its pods may have a reservation elsewhere too."""
        return [dataclasses.replace(m, key=f"{m.key}:planned") for m in self.reservation.markers()]

    @functools.cached_property
    def keeps_pods_away(self) -> bool:
        return any(marker.repels or marker.ports for marker in self.markers)

    def as_old_as(self, earlier: "PlannedStart") -> "PlannedStart":
        reservation = dataclasses.replace(self.reservation, since=earlier.reservation.since)
        return dataclasses.replace(self, reservation=reservation)

    def runs_at(self, moment: float) -> bool:
        return self.starts_by <= moment < self.ends_by

    def overlaps(self, start: float, end: float) -> bool:
        return self.starts_by < end and start < self.ends_by

    def record_for(self, pod_key: str) -> HoldRecord:
        seconds = None if self.seconds == math.inf else self.seconds
        record = self.reservation.record_for(pod_key)
        return record.model_copy(update={"version": 3, "keeps_seconds": seconds})

    @classmethod
    def from_records(
        cls, parts: Sequence[tuple[Pod, HoldRecord]], snapshot: Snapshot, now: float
    ) -> "PlannedStart":
        reservation = Reservation.from_records(parts, snapshot, now)
        return cls(reservation, parts[0][1].keeps_seconds or math.inf, reservation.cost.memory)


class Timetable:
    """All planned starts. None is booked in the snapshot, since its room is still to be used."""

    def __init__(self, snapshot: Snapshot, teams: Teams) -> None:
        self._snapshot = snapshot
        self._teams = teams
        self._by_owner: dict[str, PlannedStart] = {}
        self._by_pod: dict[str, PlannedStart] = {}
        self._large: dict[str, PlannedStart] = {}

    def __len__(self) -> int:
        return len(self._by_owner)

    def __iter__(self) -> Iterator[PlannedStart]:
        """The earliest first."""
        return iter(sorted(self._by_owner.values(), key=lambda planned: planned.starts_by))

    def get(self, owner: str) -> PlannedStart | None:
        return self._by_owner.get(owner)

    def of_pod(self, key: str) -> PlannedStart | None:
        return self._by_pod.get(key)

    def on_node(self, name: str) -> list[PlannedStart]:
        return [planned for planned in self._by_owner.values() if name in planned.by_node]

    def has_large_for(self, namespace: str, waiting_since: float) -> bool:
        """Whether several GPUs are planned for a workload of that team which has waited as long."""
        team = self._teams.of(namespace)
        older = (p for p in self._large.values() if p.waiting_since <= waiting_since)
        return any(self._teams.of(planned.namespace) is team for planned in older)

    def put(self, planned: PlannedStart) -> None:
        self.release(planned.owner)
        self._by_owner[planned.owner] = planned
        if planned.is_large:
            self._large[planned.owner] = planned
        self._by_pod |= dict.fromkeys(planned.reservation.pod_keys, planned)
        self._announce(planned)

    def release(self, owner: str) -> None:
        if (planned := self._by_owner.pop(owner, None)) is None:
            return
        self._large.pop(owner, None)
        for key in planned.reservation.pod_keys:
            if self._by_pod.get(key) is planned:
                del self._by_pod[key]
        self._announce(planned)
        self._announce_gains(planned)

    def _announce(self, planned: PlannedStart) -> None:
        self._snapshot.events.publish(TimetableChanged())
        for key in planned.reservation.pod_keys:
            self._snapshot.events.publish(PodDue(key))

    def _announce_gains(self, ended: PlannedStart) -> None:
        """To those that it has kept waiting, it is as if its pods had been there and gone."""
        events = self._snapshot.events
        for name, spots in ended.by_node.items():
            if node := self._snapshot.node(name):
                events.publish(NodeChanged(name, node.plus(spots), node))
        for marker in ended.markers:
            events.publish(PodMoved(marker))
        for team in self._teams.of(ended.namespace).limited:
            events.publish(UseDropped(team.name))
        if ended.spending.charges:
            events.publish(QuotaFreed(ended.namespace))

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        for planned in self:
            self.put(dataclasses.replace(planned, reservation=planned.reservation.shifted(seconds)))
