"""The pods for which kube-scheduler may be choosing other drivers' devices at this moment.

It keeps its choice in memory from Reserve until PreBind, and writes it then without another look.
So a device that no claim shows is known to be free only once such pods have settled.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from controller.cache import Cache
from controller.cache.other_ledger import devices_of
from controller.scheduler.workload import Assignment
from gpu_core import names
from gpu_core.api import resource_names
from gpu_core.k8s import pod_resources, scheduler_status
from gpu_core.k8s.objects import Claim, DeviceClass
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, batches

PATIENCE_SECONDS = 10
"""For a scheduler's first word on a pod."""
QUIET_SECONDS = 2
"""For a pod that it has turned down, and may be trying again because of the same change as we."""
ANY = ""


class Interest(NamedTuple):
    """What one pod may take."""

    node: str = ANY
    drivers: frozenset[str] = frozenset([ANY])
    separate: Hashable = ANY
    """What kube-scheduler is to choose for it, if that is known. None if nothing."""
    is_mixed: bool = False
    """We choose devices for it."""

    @classmethod
    def of(cls, assignment: Assignment) -> "Interest | None":
        plan, claims = assignment.plan, assignment.workload.claims
        stock, needs = plan.node.others.stock.devices, plan.demand.others
        written = [
            d for claim, _ in claims.allocated if _awaits_pod(claim) for d in devices_of(claim)
        ]
        chosen = [stock[pick.device].id for pick in plan.fit.others]
        if not written and not chosen:
            return None
        numbers = {pick.claim for pick in plan.fit.others if not pick.option.wanted.is_mixed}
        return cls(
            assignment.node,
            frozenset(device.driver for device in (*written, *chosen)),
            needs and needs.of_claims(numbers),
            bool(written) or any(pick.option.wanted.is_mixed for pick in plan.fit.others),
        )

    def clashes_with(self, other: "Interest") -> bool:
        """Whether one could take what the other counts on. What we have counted alike cannot."""
        if ANY not in (self.node, other.node) and self.node != other.node:
            return False
        if ANY not in self.drivers | other.drivers and self.drivers.isdisjoint(other.drivers):
            return False
        if self.separate is None and other.separate is None:
            return False
        is_alike = self.separate == other.separate != ANY
        return self.is_mixed or other.is_mixed or not is_alike


class Interests:
    """Those of a gang, by node."""

    def __init__(self, interests: Iterable[Interest]) -> None:
        self._by_node: dict[str, set[Interest]] = {}
        for interest in interests:
            self._by_node.setdefault(interest.node, set()).add(interest)

    def __iter__(self) -> Iterator[Interest]:
        return (interest for here in self._by_node.values() for interest in here)

    def is_on(self, node: str) -> bool:
        return node in self._by_node

    def clash_with(self, other: Interest) -> bool:
        near = (*self._by_node.get(other.node, ()), *self._by_node.get(ANY, ()))
        return any(map(other.clashes_with, self if other.node == ANY else near))


def _awaits_pod(claim: Claim) -> bool:
    """A mixed claim that kube-scheduler has not reserved, and so may not know to be allocated."""
    return not claim.status.reserved_for and bool(claim.results_of(names.DRIVER))


class Rivals:
    """Follows the pods that have been let through to a scheduler, until they start."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._watches = cache.watches
        self._since: dict[str, float] = {}
        self._known: dict[str, Interest] = {}
        cache.watches.pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        # A pod that is bound stays, as we may hear of that before we hear of its claims.
        if new is None or new.finished or new.status.phase == "Running":
            if old:
                self._since.pop(old.key, None)
                self._known.pop(old.key, None)
        elif _is_with_a_scheduler(new) and (new.spec.resource_claims or _extended_resources(new)):
            self._since.setdefault(new.key, self._cache.clock.now())

    def expect(self, key: str) -> None:
        """For a pod whose gate is being lifted. kube-scheduler may hear of that before we do."""
        if self._watches.pods.get(key):
            self._since[key] = self._cache.clock.now()

    def note(self, key: str, interest: Interest) -> None:
        """For one of our pods that is about to be let through."""
        self.expect(key)
        if key in self._since:
            self._known[key] = interest

    def _classes(self, pod: Pod) -> list[DeviceClass]:
        """Those of which it has yet to be given devices."""
        classes = self._watches.classes.items
        claims = (c for c in self._watches.claims_of(pod) if c and not c.status.allocation)
        named = {
            option.device_class_name for claim in claims for option in claim.options().values()
        }
        if not pod.spec.node_name and (asked := _extended_resources(pod)):
            named.update(name.removeprefix(resource_names.CLASS_PREFIX) for name in asked)
            named.update(c.key for c in classes.values() if c.spec.extended_resource_name in asked)
        return [classes[name] for name in named if name in classes]

    def interest_of(self, pod: Pod) -> Interest | None:
        """None once kube-scheduler has nothing to choose for it, and has seen what we chose."""
        others = (c for c in self._classes(pod) if not _is_ours(c))
        drivers = frozenset(found.only_driver or ANY for found in others)
        claims = filter(None, self._watches.claims_of(pod))
        written = frozenset(d.driver for c in claims if _awaits_pod(c) for d in devices_of(c))
        if not drivers and not written:
            return None
        node, known = pod.spec.node_name or self._cache.pods.get(pod).node, self._known.get(pod.key)
        if known and known.node == node:
            return known
        return Interest(node or ANY, drivers | written, ANY if drivers else None, bool(written))

    def against(self, interests: Interests, own: Collection[str]) -> Steps[list[str]]:
        """The keys of the pods that could upset these interests, or be upset by them."""
        found = []
        for batch in batches(self._since, 32):
            for key in batch:
                known, pod = self._known.get(key), self._watches.pods.get(key)
                if pod is None or key in own:
                    continue
                is_known = known and known.node == self._cache.pods.get(pod).node
                interest = known if is_known else self.interest_of(pod)
                if interest and interests.clash_with(interest):
                    found.append(key)
            yield
        return found

    def ours_against(self, interests: Interests) -> Steps[list[str]]:
        """The same, of only those for which we have counted devices that are not settled yet."""
        found = []
        for batch in batches(self._known.items(), 32):
            for key, interest in batch:
                pod = self._watches.pods.get(key)
                is_open = pod and self._cache.pods.get(pod).node and self.interest_of(pod)
                if is_open and interests.clash_with(interest):
                    found.append(key)
            yield
        return found

    def _being_bound_to(self, pod: Pod) -> str:
        """The node on which kube-scheduler keeps devices for it, as it may for minutes."""
        if pod.spec.node_name or pod.status.nominated_node_name:
            return "" if pod.spec.node_name else pod.status.nominated_node_name
        # Before 1.35 nothing is nominated, but it is for a volume that the pod waits so long.
        volumes = filter(None, map(self._watches.volume_claims.get, pod.volume_claim_keys()))
        return next(
            (v.selected_node for v in volumes if v.selected_node and not v.spec.volume_name), ""
        )

    def unsettled(
        self, keys: Iterable[str], interests: Interests, began: float
    ) -> Steps[Mapping[str, str]]:
        """Those still to wait for, each with the node on which it keeps devices, if that is known."""
        left = {}
        for batch in batches(keys, 32):
            for pod in filter(None, map(self._watches.pods.get, batch)):
                if pod.key not in self._since or self.interest_of(pod) is None:
                    continue
                node, until = self._being_bound_to(pod), began + QUIET_SECONDS
                if node and interests.is_on(node):
                    until = math.inf
                elif pod.spec.resource_claims and not scheduler_status.failure(pod):
                    node, until = "", max(until, self._since[pod.key] + PATIENCE_SECONDS)
                if self._cache.clock.now() < until:
                    left[pod.key] = node if until == math.inf else ""
            yield
        return left


def _is_with_a_scheduler(pod: Pod) -> bool:
    return not pod.spec.node_name and not pod.spec.scheduling_gates


def _is_ours(device_class: DeviceClass) -> bool:
    is_named = device_class.key in names.OWN_CLASSES or device_class.names_driver(names.DRIVER)
    return is_named and not device_class.rules_out(names.DRIVER)


def _extended_resources(pod: Pod) -> set[str]:
    """kube-scheduler makes a claim itself for one that a DeviceClass stands behind."""
    return {name for name, _ in pod_resources.requests_of(pod) if "/" in name}
