"""All reservations: books them, hands them on to the pods that come, and ends them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from controller.scheduler.events import PodDue, ReservationsChanged
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.quota.accounts import Quota
from controller.scheduler.reservations import (
    SLACK_SECONDS,
    Purpose,
    Reservation,
    ReservedSpot,
    seat_key,
    starvation_seconds,
)
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.k8s.pod import Pod

# A new leader takes this long to queue the pods whose reservations it has read.
_ORPHAN_SECONDS = 5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 600
# So GPUs are kept in vain for an eighth of the time at the most.
_REST_FACTOR = 7


class Backoff(NamedTuple):
    """The pause after a workload's reservation has expired without a start."""

    lapses: int = 0
    not_before: float = 0
    failed_on: frozenset[str] = frozenset()
    """The nodes of its expired reservations, which come last from now on."""


def _leave(groups: dict[str, dict[str, Reservation]], name: str, owner: str) -> None:
    if name:
        del groups[name][owner]
        if not groups[name]:
            del groups[name]


class Reservations:
    """All reservations. Each is booked in the snapshot and charged to its team while it is here."""

    def __init__(self, snapshot: Snapshot, quota: Quota) -> None:
        self._snapshot = snapshot
        self._quota = quota
        self._by_owner: dict[str, Reservation] = {}
        self._by_pod: dict[str, Reservation] = {}
        self._by_parent: dict[str, dict[str, Reservation]] = {}
        self._by_gang: dict[str, dict[str, Reservation]] = {}
        self._backoffs: dict[str, Backoff] = {}
        self._starvation_backoffs: dict[str, Backoff] = {}
        self.starvation_rests_until = -math.inf
        """After GPUs have been kept in vain, none are kept against starvation for a while."""
        self.starving: dict[str, Reservation] = {}
        self.starving_on_gpus: Counter[str] = Counter()
        """How many of those keep GPUs, and not only budget, by namespace."""

    def all(self) -> Collection[Reservation]:
        return self._by_owner.values()

    def get(self, owner: str) -> Reservation | None:
        return self._by_owner.get(owner)

    def of_pod(self, key: str) -> Reservation | None:
        return self._by_pod.get(key)

    def awaited_by(self, gang: str) -> Collection[Reservation]:
        """Those for the members that a gang has started without."""
        return self._by_gang.get(gang, {}).values()

    def gangs_awaiting_on(self, node: str) -> list[str]:
        each = (self._by_owner.get(owner) for owner in self._snapshot.reserved.get(node, ()))
        return list(dict.fromkeys(found.gang for found in each if found and found.gang))

    def backoff(self, owner: str) -> Backoff:
        return self._backoffs.get(owner, Backoff())

    def starvation_backoff(self, owner: str) -> Backoff:
        return self._starvation_backoffs.get(owner, Backoff())

    def is_empty(self) -> bool:
        return not (self._by_owner or self._backoffs or self._starvation_backoffs)

    def put(self, reservation: Reservation) -> None:
        owner = reservation.owner
        self.release(owner)
        if reservation.load_at_start is None and not reservation.is_promised:
            load = reservation.load(self._snapshot)
            reservation = dataclasses.replace(reservation, load_at_start=load)
        self._by_owner[owner] = reservation
        if not reservation.is_promised:
            self.starving[owner] = reservation
        if reservation.parent_uid:
            self._by_parent.setdefault(reservation.parent_uid, {})[owner] = reservation
        if reservation.gang:
            self._by_gang.setdefault(reservation.gang, {})[owner] = reservation
        self._by_pod |= dict.fromkeys(reservation.pod_keys, reservation)
        self._book(reservation, 1)

    def release(self, owner: str) -> None:
        if (reservation := self._by_owner.pop(owner, None)) is None:
            return
        self.starving.pop(owner, None)
        _leave(self._by_parent, reservation.parent_uid, owner)
        _leave(self._by_gang, reservation.gang, owner)
        for key in reservation.pod_keys:
            if self._by_pod.get(key) is reservation:
                del self._by_pod[key]
        self._book(reservation, -1)

    def _book(self, reservation: Reservation, sign: int) -> None:
        snapshot, by_node = self._snapshot, dict[str, list[Spot]]()
        for spot in reservation.spots:
            by_node.setdefault(spot.node, []).append(spot)
        for name, spots in by_node.items():
            snapshot.reserve(name, reservation.owner, spots if sign > 0 else ())
        for marker in reservation.markers():
            snapshot.put_pod(marker.key, marker if sign > 0 else None)
        self._quota.reserve(reservation.namespace, reservation, sign)
        charge = reservation.charge if sign > 0 else None
        self._quota.resource_quotas.put(f"{reservation.owner}:reserved", charge)
        if by_node and not reservation.is_promised:
            self.starving_on_gpus += Counter({reservation.namespace: sign})
        snapshot.events.publish(ReservationsChanged())
        for key in reservation.pod_keys:
            snapshot.events.publish(PodDue(key))

    def beside(self, reservation: Reservation) -> list[Spot]:
        """What others have reserved of its own GPUs and nodes, and need not keep it waiting.

        All those reservations will fit together. A MIG instance or a NIC is left in, as it is one's alone.
        """
        if reservation.purpose is Purpose.PLANNED:
            # Those against starvation may have come on top of it, and wait their turn.
            nodes = {spot.node for spot in reservation.spots}
            return [s for held in self.starving.values() for s in held.spots if s.node in nodes]
        if not reservation.is_promised:
            return []
        gpus = {(spot.node, gpu) for spot in reservation.spots for gpu, _ in spot.shares}
        found = []
        for name in dict.fromkeys(spot.node for spot in reservation.spots):
            for owner, spots in self._snapshot.reserved.get(name, {}).items():
                for spot in spots if owner != reservation.owner else ():
                    shares = (b for b in spot.shares if (name, b.gpu) in gpus and not b.share.mig)
                    found.append(dataclasses.replace(spot, shares=tuple(shares), devices=()))
        return found

    def hand_to_replacement(self, pod: Pod, owner: str) -> None:
        """Gives a pod, or its gang, the room that was kept after another pod of its parent."""
        parent, has = pod.metadata.owner, self._by_owner.get(owner)
        if not parent or parent.uid not in self._by_parent or pod.key in self._by_pod:
            return
        kept = next(iter(self._by_parent[parent.uid].values()))
        self.release(kept.owner)
        if has is None or has.is_promised:
            places = (*(has.places if has else ()), ReservedSpot(pod, kept.spots[0]))
            cost = kept.cost + has.cost if has else kept.cost
            handed = dataclasses.replace(
                kept, owner=owner, priority=pod.spec.priority, parent_uid=""
            )
            self.put(dataclasses.replace(handed, places=places, cost=cost))

    def hand_to_member(self, workload: Workload) -> None:
        """Gives a pod that its gang has awaited the room that was kept for it."""
        pod, gang = workload.pod, workload.membership.gang if workload.membership else ""
        if not pod or gang not in self._by_gang or pod.key in self._by_pod:
            return
        if kept := next(
            iter(self._by_parent.get(seat_key(gang, workload.seat), {}).values()), None
        ):
            self.release(kept.owner)
            # If the room turns out not to suit it, it must soon be free to look elsewhere.
            until = min(kept.until, pod.metadata.created_at + SLACK_SECONDS)
            places = (ReservedSpot(pod, kept.places[0].spot),)
            self.put(
                dataclasses.replace(
                    kept, owner=pod.key, places=places, until=until, parent_uid="", awaited=None
                )
            )

    def review(
        self, reservation: Reservation, workloads: Mapping[str, Workload], now: float
    ) -> float | None:
        """Ends or renews a reservation. Returns when it is next due for that, or None if it ended.

        `workloads` are those of its pods that still wait, and could use it.
        """
        owner, snapshot = reservation.owner, self._snapshot
        if not workloads and not reservation.parent_uid:
            if now < (orphaned_at := reservation.since + _ORPHAN_SECONDS):
                return orphaned_at
        elif reservation.is_valid(snapshot, workloads):
            if now < reservation.until:
                return reservation.until
            # Against starvation it goes on for as long as its GPUs keep getting emptier.
            if (load := reservation.load(snapshot)) < (reservation.load_at_start or 0):
                until = now + starvation_seconds(reservation.lapses)
                self.put(dataclasses.replace(reservation, until=until, load_at_start=load))
                return until
            if not reservation.parent_uid:
                self._back_off(reservation, now)
        self.release(owner)
        return None

    def _back_off(self, lapsed: Reservation, now: float) -> None:
        backoffs = self._backoffs if lapsed.is_promised else self._starvation_backoffs
        lapses, pause = lapsed.lapses + 1, 0.0
        if lapsed.is_promised or not lapsed.spots:
            pause = _FIRST_PAUSE_SECONDS * 2.0 ** min(lapsed.lapses, 10)
            pause = min(_LONGEST_PAUSE_SECONDS, pause)
        elif not lapsed.idles_gpus(self._snapshot):
            lapses = lapsed.lapses  # its GPUs are still full, so it has kept nobody waiting
        else:
            pause = _REST_FACTOR * starvation_seconds(lapsed.lapses)
            self.starvation_rests_until = max(self.starvation_rests_until, now + pause)
        failed_on = backoffs.get(lapsed.owner, Backoff()).failed_on
        nodes = {spot.node for spot in lapsed.spots}
        backoffs[lapsed.owner] = Backoff(lapses, now + pause, failed_on | nodes)

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        for kept in list(self.all()):
            self.put(kept.shifted(seconds))
        for backoffs in (self._backoffs, self._starvation_backoffs):
            for owner, backoff in backoffs.items():
                backoffs[owner] = backoff._replace(not_before=backoff.not_before + seconds)
        self.starvation_rests_until += seconds

    def forget_backoffs(self, still_waits: Callable[[str], object]) -> None:
        self._backoffs = {key: found for key, found in self._backoffs.items() if still_waits(key)}
        starved = self._starvation_backoffs.items()
        self._starvation_backoffs = {key: found for key, found in starved if still_waits(key)}
