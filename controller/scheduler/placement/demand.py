"""What a pod asks for. Pods that ask for the same have equal demands, and share cached work."""

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from controller.scheduler.placement.node_state import GpuInfo
from gpu_core.api.policy import Policy
from gpu_core.api.selector import Selector
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Share
from gpu_core.cel import CelSelector
from gpu_core.k8s.objects import NodeSelector, Toleration
from gpu_core.k8s.taints import DeviceTaint

H = TypeVar("H", bound=Hashable)


@functools.lru_cache(maxsize=8192)
def _first_seen(value: Hashable) -> Any:
    return value


def one_copy(value: H) -> H:
    """The same object for equal values, which are then compared by identity alone."""
    found: H = _first_seen(value)
    return found


def hash_once(value: Any) -> int:
    """A frozen dataclass's `__hash__`, for one whose fields take long to hash."""
    known: dict[str, int] = value.__dict__
    if "_hash" not in known:
        known["_hash"] = hash(tuple(getattr(value, f.name) for f in dataclasses.fields(value)))
    return known["_hash"]


class OwnShare(NamedTuple):
    """What a suspended pod has to get back: the same share of the same GPU."""

    gpu_name: str
    kind: tuple[str, int | None]
    """The GPU's type and memory, by which it is priced."""
    share: Share


@dataclass(frozen=True)
class DeviceNeeds:
    """What a request asks of each single device."""

    namespace: str
    selectors: tuple[CelSelector, ...] = ()
    on_gpu: Settings = field(default_factory=Settings)
    on_mig: Settings = field(default_factory=Settings)
    """The config that wins depends on the type of the device that the selectors match."""
    wrong_type: Literal["gpu", "mig"] | None = None
    """A config names this request, and cannot apply to devices of this type."""
    role: Role = Role.USE
    family: str | None = None
    clients: int = 1
    own_clients: int = 1
    """Those of the pod being placed. Other pods of a named claim can be kept waiting."""
    user: str = ""
    several: bool = False
    """Its containers use more than one device of this group."""
    policy: Policy = field(default_factory=Policy)
    tolerated: frozenset[DeviceTaint] = frozenset()
    """Those of the cluster's device taints that the request tolerates at present."""
    barred: frozenset[GpuInfo] = frozenset()
    """The models that its team cannot afford."""
    own: OwnShare | None = None
    """Nothing else will do, and nothing that keeps new claims off that GPU applies."""

    __hash__ = hash_once

    @cached_property
    def selector_cost(self) -> int:
        return sum(selector.cost for selector in self.selectors)

    @cached_property
    def trees(self) -> tuple[Selector, ...]:
        return tuple(dict.fromkeys(filter(None, (self.on_gpu.selector, self.on_mig.selector))))

    @cached_property
    def by_device(self) -> bool:
        return bool(self.on_gpu.memory_mib_by_device or self.on_mig.memory_mib_by_device)

    @cached_property
    def reads_identity(self) -> bool:
        """Whether it can tell two GPUs of one model apart."""
        if self.own:
            return True
        by_tree = any({"index", "uuid"}.intersection(tree.properties()) for tree in self.trees)
        return by_tree or self.by_device or any(s.reads_identity for s in self.selectors)


@dataclass(frozen=True)
class Option:
    """An exact request, or one alternative of `firstAvailable`."""

    name: str
    needs: DeviceNeeds
    count: int | None = 1
    """None for every matching device of the node."""
    group: str = ""


@dataclass(frozen=True)
class Request:
    """One request of a claim, which the first of its options that fits will serve."""

    claim: int
    """The claim's position among those being placed."""
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Constraint:
    """Some options' devices must all agree, or all differ, in an attribute."""

    claim: int
    attribute: str
    options: frozenset[str]
    distinct: bool = False


@dataclass(frozen=True)
class Wanted:
    """What a request asks of each single device of another driver."""

    device_class: str
    selectors: tuple[CelSelector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    capacity: tuple[tuple[str, Fraction], ...] = ()
    is_admin: bool = False
    is_mixed: bool = False
    """Its claim has GPUs too, so we allocate the device. Otherwise kube-scheduler does."""
    is_hopeless: bool = False
    """Its class does not exist."""
    note: str = ""
    """What to add when a node has no such device."""

    __hash__ = hash_once


@dataclass(frozen=True)
class OtherOption:
    """An exact request for another driver's devices, or one alternative of `firstAvailable`."""

    name: str
    wanted: Wanted
    count: int | None = 1
    """None for every matching device of the node, and 0 if they cannot be counted."""


@dataclass(frozen=True)
class OtherRequest:
    """One request for another driver's devices."""

    claim: int
    """Separate claims are numbered after the pod's claims with GPUs."""
    options: tuple[OtherOption, ...]


@dataclass(frozen=True)
class OtherNeeds:
    """What a pod asks of other drivers' devices on its node."""

    requests: tuple[OtherRequest, ...]
    constraints: tuple[Constraint, ...] = ()
    """They may name options for GPUs too."""

    @cached_property
    def wanted(self) -> tuple[Wanted, ...]:
        return tuple(dict.fromkeys(o.wanted for request in self.requests for o in request.options))

    def of_claims(self, claims: Container[int]) -> "OtherNeeds | None":
        requests = tuple(request for request in self.requests if request.claim in claims)
        constraints = tuple(rule for rule in self.constraints if rule.claim in claims)
        return OtherNeeds(requests, constraints) if requests else None


@dataclass(frozen=True)
class NodeNeeds:
    """What a pod asks of a node, apart from its GPUs."""

    resources: tuple[tuple[str, int], ...] = ()
    """CPU in millicores, the rest in their own units."""
    selectors: tuple[NodeSelector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    pinned_to: str = ""
    """The node of the pod's claims that are allocated already, or its nodeName."""
    bound: bool = False
    """kube-scheduler is not involved, and the node's accounts include the pod."""
    features: frozenset[str] = frozenset()
    by_class: frozenset[str] = frozenset()
    """Resources that come from a DeviceClass wherever no device plugin offers them."""

    @cached_property
    def amounts(self) -> dict[str, int]:
        return dict(self.resources)

    @cached_property
    def cpu_milli(self) -> int:
        return self.amounts.get("cpu", 0)

    @cached_property
    def ram_bytes(self) -> int:
        return self.amounts.get("memory", 0)


@dataclass(frozen=True)
class Demand:
    """All that one pod asks of one node."""

    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    node: NodeNeeds = NodeNeeds()
    others: OtherNeeds | None = None

    __hash__ = hash_once

    @cached_property
    def device_needs(self) -> tuple[DeviceNeeds, ...]:
        """What its options ask of a device, each different one once."""
        return tuple(dict.fromkeys(o.needs for request in self.requests for o in request.options))

    @cached_property
    def spread(self) -> bool:
        return any("Spread" in (n.on_gpu.placement, n.on_mig.placement) for n in self.device_needs)

    @cached_property
    def single(self) -> Option | None:
        """The only option, in the common case: one device, no alternative and no constraint."""
        options = [option for request in self.requests for option in request.options]
        is_simple = len(options) == 1 and options[0].count == 1 and not self.constraints
        return options[0] if is_simple else None

    def with_device_needs(self, needs_for: Callable[[Request, Option], DeviceNeeds]) -> "Demand":
        requests = (
            Request(r.claim, tuple(replace(o, needs=needs_for(r, o)) for o in r.options))
            for r in self.requests
        )
        return replace(self, requests=tuple(requests))

    def without_others(self) -> "Demand":
        """For a node whose other devices are not known. What ties GPUs to them goes too."""
        tied = self.others.constraints if self.others else ()
        kept = (
            rule
            for rule in self.constraints
            if not any((t.claim, t.attribute) == (rule.claim, rule.attribute) for t in tied)
        )
        return replace(self, constraints=tuple(kept), others=None)

    def pinned_to(self, node: str) -> "Demand":
        return replace(self, node=replace(self.node, pinned_to=node))
