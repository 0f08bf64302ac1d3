"""Which claim has which of other drivers' devices, or has been promised them.

A promise is made when a pod is admitted, and lasts until its claim is allocated or the pod is no
longer expected. kube-scheduler chooses a separate claim's devices itself, so the promise is of so
many suitable ones, and moves to others when those that it named are taken.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import structlog

from controller.cache.other_slices import pool_key
from controller.cache.other_stocks import OtherStocks
from controller.cache.pod_states import PodStates
from controller.cache.watches import Watches
from controller.scheduler.events import Events, PodDue
from controller.scheduler.placement import other_matching
from controller.scheduler.placement.other_state import NO_OTHERS, DeviceId, Others
from controller.scheduler.workload import Assignment
from gpu_core import names
from gpu_core.api import mixed_claims
from gpu_core.api.mixed_claims import Additions
from gpu_core.k8s.objects import Claim, Result

log = structlog.get_logger()


class Promised(NamedTuple):
    """One device that a request is to have."""

    request: str
    device: DeviceId
    instead: Sequence[DeviceId]
    """Those that would do as well."""


class Promise(NamedTuple):
    """The devices that one claim is to have."""

    claim_key: str
    node: str
    devices: tuple[Promised, ...]
    is_mixed: bool
    is_exact: bool
    """Other devices might break its constraints."""


def devices_of(claim: Claim | None) -> list[DeviceId]:
    """Those of other drivers that its allocation keeps from all other claims."""
    allocation = claim.status.allocation if claim else None
    return [
        DeviceId(result.driver, result.pool, result.device)
        for result in (allocation.devices.results if allocation else ())
        if result.driver != names.DRIVER and not result.admin_access and not result.share_id
    ]


def _promises_in(assignment: Assignment) -> Iterator[tuple[Claim, Promise]]:
    plan = assignment.plan
    stock, needs = plan.node.others.stock, plan.demand.others
    for number, claim in enumerate(assignment.workload.claims.numbered()):
        picks = [pick for pick in plan.fit.others if pick.claim == number]
        devices = []
        for _, option, index in (pick for pick in picks if not pick.option.wanted.is_admin):
            is_choice = not option.wanted.is_mixed and option.count is not None
            usable = other_matching.offer_for(option.wanted, stock).usable if is_choice else ()
            instead = [stock.devices[other].id for other in usable]
            devices.append(Promised(option.name, stock.devices[index].id, instead))
        if needs and picks:
            is_exact = any(rule.claim == number for rule in needs.constraints)
            is_mixed = picks[0].option.wanted.is_mixed
            yield claim, Promise(claim.key, assignment.node, tuple(devices), is_mixed, is_exact)


class OtherLedger:
    """The bookings of other drivers' devices. It tells `on_change` of each node that they change."""

    def __init__(
        self, watches: Watches, pods: PodStates, events: Events, on_change: Callable[[str], None]
    ) -> None:
        self._watches = watches
        self._pods = pods
        self._events = events
        self._on_change = on_change
        self._stocks = OtherStocks(watches, on_change)
        self._users: dict[DeviceId, dict[str, Claim]] = {}
        self._promises: dict[str, Promise] = {}
        self._by_node: dict[str, dict[str, Promise]] = {}
        """The oldest first."""
        watches.claims.subscribe(self._on_claim)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        before, after = devices_of(old), devices_of(new)
        if old and (new is None or new.status.allocation):
            self._forget(old.key)
        if old:
            for device in set(before):
                del self._users[device][old.key]
                if not self._users[device]:
                    del self._users[device]
        if new:
            for device in after:
                (users := self._users.setdefault(device, {}))[new.key] = new
                if len(users) > 1 and device not in before:
                    # Once either claim is freed, kube-scheduler takes the device to be free.
                    log.warning(
                        "a device is in two claims", device="/".join(device), claims=[*users]
                    )
                    self._alert(users)
        for key in {pool_key(device.driver, device.pool) for device in (*before, *after)}:
            for node in self._stocks.nodes_of(key):
                self._on_change(node)

    def _alert(self, claim_keys: Iterable[str]) -> None:
        for key in claim_keys:
            for pod in self._watches.pods_by_claim[key]:
                self._events.publish(PodDue(pod.key))

    def promise(self, assignment: Assignment) -> None:
        """For a pod that has just been admitted. What an earlier try was promised is void."""
        for claim in assignment.workload.claims.numbered() if self._promises else ():
            if not self._is_live(self._promises.get(claim.key), besides=assignment.workload.key):
                self._forget(claim.key)
        for claim, promise in _promises_in(assignment) if assignment.plan.fit.others else ():
            self._forget(claim.key)
            self._promises[claim.key] = promise
            self._by_node.setdefault(promise.node, {})[claim.key] = promise
            self._on_change(promise.node)
            self._alert([claim.key])

    def _forget(self, claim_key: str) -> None:
        if promise := self._promises.pop(claim_key, None):
            del self._by_node[promise.node][claim_key]
            if not self._by_node[promise.node]:
                del self._by_node[promise.node]
            self._on_change(promise.node)
            self._alert([claim_key])

    def _is_live(self, promise: Promise | None, besides: str = "") -> bool:
        if promise is None:
            return False
        pods = (p for p in self._watches.pods_by_claim[promise.claim_key] if p.key != besides)
        return any(self._pods.get(pod).node == promise.node for pod in pods)

    def promised_to_others(self, claims: Iterable[Claim], pod_key: str) -> dict[str, str]:
        """By key, the nodes on which some of these claims are to be allocated for other pods."""
        promises = filter(None, (self._promises.get(claim.key) for claim in claims))
        return {p.claim_key: p.node for p in promises if self._is_live(p, pod_key)}

    def additions(self, claim: Claim) -> Additions:
        """What a mixed claim's allocation has beside its GPUs."""
        promise = self._promises.get(claim.key)
        results = [
            Result(request=request, driver=device.driver, pool=device.pool, device=device.name)
            for request, device, _ in (promise.devices if promise else ())
        ]
        return mixed_claims.additions(claim, results, self._watches.classes.items)

    def _kept(self, node: str) -> Iterator[tuple[Promise, tuple[DeviceId, ...], DeviceId | None]]:
        """Each live promise, with the devices that it now stands for, and one that it has lost."""
        promises = list(filter(self._is_live, self._by_node.get(node, {}).values()))
        if not promises:
            return
        stock = self._stocks.on_node(node).devices
        free = {device.id for device in stock if device.id not in self._users}
        named = {device for promise in promises for _, device, _ in promise.devices}
        given = set[DeviceId]()
        for promise in promises:
            kept, lost = [], None
            for _, device, instead in promise.devices:
                # If none is spare, it is a later promise that goes short.
                spare = (other for other in instead if other in free)
                found = (
                    device if device in free else min(spare, key=named.__contains__, default=None)
                )
                if found is None or (found != device and promise.is_exact):
                    lost = device
                # One that goes short stands in line for a device in use, which may yet be freed.
                found = found or next((d for d in (device, *instead) if d not in given), device)
                free.discard(found)
                given.add(found)
                kept.append(found)
            yield promise, tuple(kept), lost

    def lost(self, claim: Claim) -> DeviceId | None:
        """A device that the claim was promised and cannot have, or that it has and another has too."""
        if promise := self._promises.get(claim.key):
            return next((lost for p, _, lost in self._kept(promise.node) if p is promise), None)
        ours = devices_of(claim) if claim.results_of(names.DRIVER) else ()
        return next((device for device in ours if len(self._users.get(device, ())) > 1), None)

    def _is_freed_with_its_pods(self, claim: Claim) -> bool:
        """Kubernetes frees a claim when its last pod has gone, and we free one of ours that has none."""
        if claim.is_for_a_group or claim.results_of(names.DRIVER):
            return not claim.is_for_a_group
        # A pod that is being bound is on no node yet, and its claim would seem to have been left.
        reserved = {consumer.uid for consumer in claim.status.reserved_for}
        pods = (p for p in self._watches.pods_by_claim[claim.key] if p.metadata.uid in reserved)
        return bool(reserved) and all(p.spec.node_name or self._pods.get(p).node for p in pods)

    def on_node(self, name: str) -> Others:
        for key, promise in list(self._by_node.get(name, {}).items()):
            if not self._is_live(promise):
                self._forget(key)
        if not (stock := self._stocks.on_node(name)).devices:
            return NO_OTHERS
        taken, claims = Counter[DeviceId](), dict[str, tuple[DeviceId, ...]]()
        for device in (device.id for device in stock.devices):
            for key, claim in self._users.get(device, {}).items():
                taken[device] += 1
                if self._is_freed_with_its_pods(claim):
                    claims[key] = (*claims.get(key, ()), device)
        for promise, devices, _ in self._kept(name):
            taken.update(devices)
            claims[promise.claim_key] = devices
        return Others(stock, taken, claims=claims, in_use=frozenset(taken))
