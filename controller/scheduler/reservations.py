"""Room, and budget, that is kept for a workload which cannot start yet. Users call it a hold."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from controller.scheduler.placement import node_filters, offers
from controller.scheduler.placement.demand import DeviceNeeds
from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import Booked, GpuInfo, NodeState, Spot, positions
from controller.scheduler.placement.other_state import DeviceId
from controller.scheduler.quota import costs
from controller.scheduler.quota.accounts import Spending
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.resource_quotas import Charge
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core import booking
from gpu_core.api.hold import HeldShare, HoldRecord
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Share
from gpu_core.api.topology import Topology
from gpu_core.booking import Refusal
from gpu_core.k8s import pod_resources
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import SYSTEM_CRITICAL, Pod

SLACK_SECONDS = 60
"""Beyond a pod's grace period, for the kubelet to let go of it and for its claims to be freed."""
# The first and the longest reservation against starvation. One of budget alone idles no GPU.
_ON_GPUS_SECONDS, _ON_BUDGET_SECONDS = (300, 4 * 3600), (3600, 24 * 3600)
_LATEST_SECONDS = 2**35


def starvation_seconds(lapses: int, *, keeps_gpus: bool = True) -> float:
    """Each such reservation lasts twice as long as the last, so that one outlasts the pods under it."""
    first, longest = _ON_GPUS_SECONDS if keeps_gpus else _ON_BUDGET_SECONDS
    return min(longest, first * 2.0 ** min(lapses, 10))


def gpus_of(spots: Iterable[Spot]) -> set[tuple[str, str]]:
    """Each with its node."""
    return {(spot.node, gpu) for spot in spots for gpu, _ in spot.shares}


def gpus_under(spots: Iterable[Spot]) -> int:
    return len(gpus_of(spots))


def seat_key(gang: str, seat: str) -> str:
    return f"{gang}:{seat}"


class Purpose(StrEnum):
    """Why room is reserved. The words are stored in pods."""

    RECLAIM = "Reclaim"
    """Borrowers' pods are being evicted for its team's guarantee, and it is to have their room."""
    EVICTION = "Eviction"
    """The same, for any other cause."""
    DEPARTURE = "Departure"
    """It could have had pods evicted, but enough are leaving anyway."""
    STARVATION = "Starvation"
    """It has waited long, and the room is kept for it as pods end by themselves."""
    REPLACEMENT = "Landing"
    """The room is for the replacement of a pod that is being moved."""
    PLANNED = "Planned"
    """The pods in its way end by `until`. It is in the timetable, and others use its room meanwhile."""

    @property
    def evicts(self) -> bool:
        return self in (Purpose.RECLAIM, Purpose.EVICTION)


class ReservedSpot(NamedTuple):
    """One pod's part of a reservation."""

    pod: Pod | None
    """None while the pod is not there yet."""
    spot: Spot | None
    """None if only budget is reserved."""

    @classmethod
    def of(cls, workload: Workload, spot: Spot | None) -> "ReservedSpot":
        return cls(None if workload.is_awaited else workload.pod, spot)


def _could_serve(info: GpuInfo, needs: DeviceNeeds, share: Share) -> bool:
    try:
        # A selector on a GPU's identity is costly to ask again, and its answer cannot change.
        offered = () if needs.reads_identity else offers.offers(needs, info.model, 0)
    except InputError:
        return False
    return not isinstance(offered, Refusal) and not offers.taint_against(needs, info, share)


def _is_usable(node: NodeState | None, spot: Spot, workload: Workload | None) -> bool:
    """Whether the workload could have the spot, if nothing else were booked on the node."""
    if node is None:
        return False
    refusal = node_filters.refusal(node, workload.demand.node) if workload else node.closed
    if refusal and refusal.reason is not Reason.NODE_RESOURCES:
        return False
    for name, share in spot.shares:
        position = positions(node.gpus).get(name)
        if position is None or (info := node.gpus[position]).gpu.problem:
            return False
        if info.settings.cordoned and not (workload and workload.is_resuming):
            return False
        if workload and not any(_could_serve(info, n, share) for n in workload.demand.device_needs):
            return False
    return not spot.devices or set(spot.devices) <= {
        device.id for device in node.others.stock.devices
    }


def _needs_a_suspended_pod_gone(spot: Spot, snapshot: Snapshot) -> bool:
    """Such a pod does not end until it has resumed, which reserving its GPU would prevent."""
    pods = (pod for pod in snapshot.neighbours.on_node(spot.node) if pod.is_suspended)
    staying, node = [pod for pod in pods if not pod.terminating], snapshot.node(spot.node)
    if not staying or node is None:
        return False
    gpus = {gpu for pod in staying for gpu, _ in node.shares_of(pod.claim_keys)}
    if any(gpu in gpus and booking.mode_of(share) == "MIG" for gpu, share in spot.shares):
        return True
    kept = sum((Counter(dict(pod.requests)) for pod in staying), Counter[str]())
    capacity = node.capacity or {}
    return any(kept[name] + n > capacity.get(name, math.inf) for name, n in spot.resources)


def _cost_of(spots: Sequence[Spot], snapshot: Snapshot) -> Cost:
    cost, trial = FREE, snapshot.fork()
    for spot in spots:
        if node := trial.node(spot.node):
            cost += costs.of_adding(node, spot.shares)
            trial.take([spot])
    return cost


@dataclass(frozen=True, eq=False)
class Reservation:
    """The room and the budget that are kept for one pod or gang, and until when."""

    owner: str
    """The key of the pod or gang. Until a replacement is there, it is the moved pod's UID."""
    namespace: str
    priority: int
    purpose: Purpose
    places: tuple[ReservedSpot, ...]
    cost: Cost
    since: float
    until: float
    lapses: int = 0
    """How many of the workload's reservations have expired before this one."""
    nominates: bool = False
    """kube-scheduler has to keep the CPU and RAM too, as they come from pods that it places alone."""
    parent_uid: str = ""
    """Until a replacement is there: the owner that will make it. For an awaited pod, its seat."""
    load_at_start: float | None = None
    """What was booked on its GPUs when it began, or was last renewed."""
    gang: str = ""
    """The gang that has started without the member for which this is."""
    awaited: Workload | None = None
    """That member, until its pod is there."""
    charge: Charge | None = None
    """What that member will count for in its ResourceQuotas."""

    @property
    def goes_with_its_gang(self) -> bool:
        """Whether it is taken only by evicting the started members, which may be system-critical."""
        return bool(self.gang) and self.priority < SYSTEM_CRITICAL

    @property
    def is_promised(self) -> bool:
        """Whether its room is on its way. Against starvation it only waits for pods to end."""
        return self.purpose not in (Purpose.STARVATION, Purpose.PLANNED)

    @property
    def made_at(self) -> float:
        """For one against starvation. Unlike `since`, it outlives the leader."""
        keeps_gpus = any(place.spot for place in self.places)
        return min(self.since, self.until - starvation_seconds(self.lapses, keeps_gpus=keeps_gpus))

    @property
    def spots(self) -> list[Spot]:
        spots = (place.spot for place in self.places if place.spot)
        return [dataclasses.replace(s, is_held=True) if s.devices else s for s in spots]

    @property
    def pod_keys(self) -> list[str]:
        return [place.pod.key for place in self.places if place.pod]

    def is_valid(self, snapshot: Snapshot, workloads: Mapping[str, Workload]) -> bool:
        """Whether its pods could still start on its nodes and GPUs, once those were free."""
        if self.gang and not self.started_members(snapshot):
            return False
        for pod, spot in self.places:
            workload = workloads.get(pod.key) if pod else self.awaited
            if spot and not _is_usable(snapshot.node(spot.node), spot, workload):
                return False
        is_starving = self.purpose is Purpose.STARVATION
        if is_starving and any(_needs_a_suspended_pod_gone(spot, snapshot) for spot in self.spots):
            return False
        # A node's labels may have changed since its domain was chosen.
        asked = Topology.of_all(workload.asks.topology for workload in workloads.values())
        nodes = filter(None, (snapshot.node(spot.node) for spot in self.spots))
        return asked.is_kept_on([node.labels for node in nodes])

    def shifted(self, seconds: float) -> "Reservation":
        return dataclasses.replace(self, since=self.since + seconds, until=self.until + seconds)

    def started_members(self, snapshot: Snapshot) -> list[PlacedPod]:
        """Those of its gang that run, and are of no use without the awaited pod."""
        return [pod for pod in snapshot.neighbours.in_gang(self.gang) if not pod.terminating]

    def credit(self) -> Spending:
        """What its pod need not find in its ResourceQuotas a second time."""
        return Spending().plus(FREE, self.charge and self.charge.negated())

    def load(self, snapshot: Snapshot) -> float:
        """How much is still booked on its GPUs."""
        load = 0.0
        for spot in self.spots:
            if node := snapshot.booked(spot.node):
                gpus = {positions(node.gpus).get(name) for name, _ in spot.shares}
                load += sum(found.load for gpu, found in enumerate(node.occupancies) if gpu in gpus)
        return load

    def idles_gpus(self, snapshot: Snapshot) -> bool:
        return self.load(snapshot) < gpus_under(self.spots)

    def markers(self) -> Iterator[PlacedPod]:
        """Its pods as their neighbours are to see them. The spots stand for their room."""
        for there, spot in self.places:
            pod = self.awaited.pod if self.awaited else there
            if pod and spot and not pod.spec.node_name:
                yield dataclasses.replace(
                    PlacedPod.of(pod, spot.node),
                    key=f"{there.key if there else self.owner}:reserved",
                    requests=(),
                    claim_keys=(),
                    movable=False,
                    won_by=None,
                    is_reserved=True,
                )

    def lift_in(self, trial: Snapshot) -> None:
        """Frees its room in a fork."""
        trial.free(self.spots)
        self.unmark_in(trial)

    def unmark_in(self, trial: Snapshot) -> None:
        """Hides its pods from the rules of affinity and ports, in a fork."""
        for key in self.pod_keys:
            trial.put_pod(f"{key}:reserved", None)

    def record_for(self, pod_key: str) -> HoldRecord:
        """One pod's part, as it is stored in the pod."""
        spot = next(spot for pod, spot in self.places if pod and pod.key == pod_key)
        record = self._record(self.owner, spot.node if spot else None, spot.shares if spot else ())
        return (
            record.model_copy(update={"devices": spot.devices}) if spot and spot.devices else record
        )

    def _record(self, owner: str, node: str | None, shares: Iterable[Booked]) -> HoldRecord:
        return HoldRecord(
            owner=owner,
            purpose=self.purpose.value,
            until=datetime.fromtimestamp(math.ceil(min(self.until, _LATEST_SECONDS)), UTC),
            lapses=self.lapses,
            node=node,
            shares=tuple(HeldShare(gpu=gpu, share=share) for gpu, share in shares),
            nominates=self.nominates,
            memory=self.cost.memory,
            gpus=dict(self.cost.gpus),
            load_at_start=self.load_at_start,
        )

    def records_by_node(self, owner: str, *, only_awaited: bool = False) -> list[HoldRecord]:
        """Its room, for readers that lack its pods. Each record has the cost of the whole."""
        by_node: dict[str | None, list[Booked]] = {}
        for pod, spot in self.places:
            if not (pod and only_awaited):
                by_node.setdefault(spot.node if spot else None, []).extend(
                    spot.shares if spot else ()
                )
        return [self._record(owner, node, shares) for node, shares in by_node.items()]

    @classmethod
    def from_records(
        cls, parts: Sequence[tuple[Pod, HoldRecord]], snapshot: Snapshot, now: float
    ) -> "Reservation":
        places = []
        for pod, record in parts:
            shares = tuple(Booked(found.gpu, found.share) for found in record.shares)
            resources = () if pod.spec.node_name else pod_resources.requests_of(pod)
            devices = tuple(DeviceId(*device) for device in record.devices or ())
            spot = Spot(record.node, shares, resources, devices) if record.node else None
            places.append(ReservedSpot(pod, spot))
        pod, record = parts[0]
        closed = _cost_of([spot for _, spot in places if spot], snapshot).closed
        return cls(
            record.owner,
            pod.metadata.namespace,
            min(member.spec.priority for member, _ in parts),
            Purpose(record.purpose),
            tuple(places),
            Cost(record.memory, record.gpus, closed),
            now,
            record.until.timestamp(),
            record.lapses,
            record.nominates,
            load_at_start=record.load_at_start,
        )
