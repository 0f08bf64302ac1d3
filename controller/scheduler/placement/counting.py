"""Shows by counting that a demand cannot fit on a node, which a search would take very long to.

Each count is an upper bound, so nothing that can fit is refused here.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from controller.scheduler.placement import likeness, offers
from controller.scheduler.placement.demand import Constraint, Demand, DeviceNeeds, Option, Request
from controller.scheduler.placement.likeness import Views
from controller.scheduler.placement.node_state import NodeState
from gpu_core.api.reasons import Reason
from gpu_core.api.share import MigPlacement, Role, Share
from gpu_core.booking import Refusal
from gpu_core.runtime.steps import Steps


class _Device(NamedTuple):
    gpu: int
    placement: MigPlacement | None


class Room:
    """What each of a demand's DeviceNeeds could take of one node, if it were the only one."""

    def __init__(self, demand: Demand, node: NodeState, views: Views) -> None:
        self.demand = demand
        self.node = node
        self.views = views
        self._fitting: dict[DeviceNeeds, dict[_Device, Share]] = {}
        self._offered: dict[DeviceNeeds, int] = {}
        self.refusals: dict[DeviceNeeds, list[Refusal]] = {}
        """Those of the GPUs that can give those needs nothing."""

    def measure(self) -> Steps[None]:
        for needs in self.demand.device_needs:
            self._fitting[needs], self._offered[needs], self.refusals[needs] = {}, 0, []
            gpus = likeness.gpus_for(needs, self.node, self.views)
            for gpu, (info, occupancy) in enumerate(zip(gpus, self.node.occupancies, strict=True)):
                offered, moves = offers.offers(needs, info, 0), offers.moves(needs, info, occupancy)
                if not isinstance(offered, Refusal):
                    self._offered[needs] += len(offered)
                if isinstance(moves, Refusal):
                    self.refusals[needs].append(moves)
                else:
                    self._fitting[needs] |= {_Device(gpu, s.mig): s for s, _ in moves}
                yield

    def needed(self, option: Option) -> int:
        """How many devices the option takes. For `All`, every one that matches, free or not."""
        return option.count or self._offered[option.needs] or 1

    def is_countable(self, request: Request) -> bool:
        """Whether counting is sound: not where earlier picks can make more fit."""
        if self.demand.single:
            return True
        has_parent_here = any(needs.role is Role.MIG_PARENT for needs in self.demand.device_needs)
        for needs in (option.needs for option in request.options):
            is_child = needs.family and needs.role is Role.USE and self._offered[needs]
            if needs.by_device or (is_child and has_parent_here):
                return False
        return True

    def _devices(self, request: Request) -> dict[_Device, bool]:
        """Those that any option could take, and whether it would surely take each alone."""
        found: dict[_Device, bool] = {}
        for option in request.options:
            for device, share in self._fitting[option.needs].items():
                is_alone = share.whole and share.role is Role.USE
                found[device] = found.get(device, True) and is_alone
        return found

    def _least(self, request: Request) -> int:
        return min(map(self.needed, request.options))

    def _most(self, requests: Sequence[Request], among: Iterable[_Device] | None = None) -> int:
        """The most picks that these requests could make together."""
        allowed, alone, shared = None if among is None else set(among), set(), 0
        for request in requests:
            devices = self._devices(request).items()
            usable = {d: is_alone for d, is_alone in devices if not allowed or d in allowed}
            alone |= {device for device, is_alone in usable.items() if is_alone}
            shared += min(self._least(request), sum(not is_alone for is_alone in usable.values()))
        return _side_by_side(alone) + shared

    def rules_out(self, request: Request, option: Option, gpus: Collection[int]) -> bool:
        """Whether too few of these GPUs' devices fit the option, even one by one."""
        fitting = sum(device.gpu in gpus for device in self._fitting[option.needs])
        return fitting < self.needed(option) and self.is_countable(request)

    def too_few(self, option: Option) -> Refusal | None:
        """The shortage of devices for one option by itself, if there is one."""
        return self._too_few([Request(0, (option,))])

    def _too_few(self, requests: Sequence[Request]) -> Refusal | None:
        needed, most = sum(map(self._least, requests)), self._most(requests)
        if needed > most:
            return Refusal(Reason.NO_ROOM, "too few free devices", "devices", needed, most)
        return None

    def _too_few_slices(self, requests: Sequence[Request]) -> Refusal | None:
        needed, covered = 0, set[tuple[int, int]]()
        for request in requests:
            usable = self._devices(request)
            instances = [(gpu, placement) for gpu, placement in usable if placement]
            if instances and len(instances) == len(usable) and all(usable.values()):
                needed += self._least(request) * min(p.size for _, p in instances)
                covered |= {(gpu, p.start + n) for gpu, p in instances for n in range(p.size)}
        if needed > (free := len(covered)):
            return Refusal(Reason.NO_ROOM, "too few free MIG slices", "slices", needed, free)
        return None

    def _against(self, rule: Constraint, requests: Sequence[Request]) -> Refusal | None:
        bound = [
            request
            for request in requests
            if request.claim == rule.claim and all(o.name in rule.options for o in request.options)
        ]
        by_value: dict[Hashable, set[_Device]] = {}
        for device in {device for request in bound for device in self._devices(request)}:
            described = offers.device_of(self.node.gpus[device.gpu], device.placement)
            if (value := described.attribute(rule.attribute)) is not None:
                by_value.setdefault(value, set()).add(device)
        needed, name = sum(map(self._least, bound)), rule.attribute.rpartition("/")[2]
        if rule.distinct:
            most, text = len(by_value), f"no {needed} of its devices differ in {name}"
        else:
            most = max((self._most(bound, among) for among in by_value.values()), default=0)
            text = f"no {needed} of its devices have the same {name}"
            if name in ("parentUUID", "parentIndex"):
                text = f"no GPU holds {needed} instances"
        return Refusal(Reason.NO_ROOM, f"{text} (at most {most})") if needed > most else None

    def short_request(self) -> Request | None:
        """The first request that does not fit even by itself."""
        countable = filter(self.is_countable, self.demand.requests)
        return next((r for r in countable if all(map(self.too_few, r.options))), None)

    def _joint_refusals(self) -> Iterator[Refusal | None]:
        requests = list(filter(self.is_countable, self.demand.requests))
        for rule in self.demand.constraints:
            yield self._against(rule, requests)
        # Requests for the same devices compete, whatever else there is.
        rivals: dict[frozenset[_Device], list[Request]] = {}
        for request in requests:
            rivals.setdefault(frozenset(self._devices(request)), []).append(request)
        for group in (*rivals.values(), requests):
            yield self._too_few(group) or self._too_few_slices(group)

    def joint_shortage(self) -> Steps[Refusal | None]:
        """Why requests that each fit alone cannot all fit."""
        for refusal in self._joint_refusals():
            if refusal:
                return refusal
            yield
        return None


def _side_by_side(devices: Iterable[_Device]) -> int:
    """The most of these that do not overlap. A GPU with no instance among them counts once."""
    instances: dict[int, list[MigPlacement]] = {}
    for gpu, placement in devices:
        instances.setdefault(gpu, []).extend([placement] if placement else [])
    return sum(_most_instances(on_gpu) or 1 for on_gpu in instances.values())


def _most_instances(instances: Iterable[MigPlacement]) -> int:
    """How many fit side by side. Taking each one that ends first is the best way."""
    count = end = 0
    for instance in sorted(instances, key=lambda instance: instance.start + instance.size):
        if instance.start >= end:
            count, end = count + 1, instance.start + instance.size
    return count
