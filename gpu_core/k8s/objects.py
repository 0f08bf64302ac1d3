"""Kubernetes objects, cut down to the fields that this driver reads.

They drop everything else, so they are never written back: all changes are patches.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import Base64Str, Field

from gpu_core.k8s.model import Record, Shared

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# Only as the first term of a plain conjunction is the test sure to bind.
_DRIVER_TEST = re.compile(r"""\s*device\.driver\s*==\s*(["'])([\w.-]+)\1\s*(&&[^|?]*)?""")


class Owner(Record):
    """A reference to the object that owns another."""

    kind: str
    name: str
    uid: str
    controller: bool = False

    @property
    def keeps_pod_on_node(self) -> bool:
        """Its pod comes back to the same node whenever it ends."""
        return self.kind in ("DaemonSet", "Node")


class Metadata(Record):
    """An object's identity, labels, owners and times."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Owner, ...] = ()

    @property
    def created_at(self) -> float:
        """In seconds since the epoch. It is 0 for an object that has not been stored."""
        return self.creation_timestamp.timestamp() if self.creation_timestamp else 0

    @property
    def owner(self) -> Owner | None:
        """The one that controls the object, and so would replace it."""
        return next((owner for owner in self.owner_references if owner.controller), None)


class KubeObject(Record):
    """Any object, of which only the metadata is read."""

    metadata: Metadata = Metadata()

    @property
    def key(self) -> str:
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name


class Condition(Record):
    """One entry of a status's conditions."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class Requirement(Record):
    """One test of a label or a field."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class NodeTerm(Record):
    """Tests that a node must all pass."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Record):
    """Terms of which a node must meet one."""

    node_selector_terms: tuple[NodeTerm, ...] = ()


class Taint(Record):
    """A mark that keeps pods off a node or a device."""

    key: str
    value: str = ""
    effect: str


class Toleration(Record):
    """What lets a pod ignore a taint."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator not in ("Gt", "Lt"):
            return self.operator == "Exists" or self.value == taint.value
        if not (_INTEGER.fullmatch(taint.value) and _INTEGER.fullmatch(self.value)):
            return False
        difference = int(taint.value) - int(self.value)
        return difference > 0 if self.operator == "Gt" else difference < 0


class DeviceToleration(Toleration):
    """What lets a request ignore a device's taint, perhaps for a time."""

    toleration_seconds: int | None = None


class NodeSpec(Record):
    """What keeps pods off a node."""

    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Record):
    """The versions of a node's programs."""

    kubelet_version: str = ""
    container_runtime_version: str = ""


class NodeAddress(Record):
    """An address at which a node is reached."""

    type: str
    address: str


class NodeStatus(Record):
    """What a node has, and how it is."""

    allocatable: dict[str, str] = Field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    node_info: NodeInfo = NodeInfo()
    addresses: tuple[NodeAddress, ...] = ()
    declared_features: frozenset[str] = frozenset()


class Node(KubeObject):
    """A machine of the cluster."""

    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)


class Expression(Record):
    """A selector's text, in CEL."""

    expression: str


class DeviceSelector(Record):
    """A test that a device must pass."""

    cel: Expression | None = None


def name_driver(selectors: Iterable[DeviceSelector], driver: str) -> bool:
    return any(s.cel and driver in s.cel.expression for s in selectors)


class Opaque(Record):
    """Parameters that only one driver reads."""

    driver: str
    parameters: Any = None


class DeviceConfig(Record):
    """Parameters, and the requests that they apply to."""

    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: Opaque | None = None

    def covers(self, request: str) -> bool:
        """`request` is `main` or `main/sub`."""
        return not self.requests or bool({request, request.partition("/")[0]} & set(self.requests))

    def parameters_for(self, driver: str) -> dict[str, Any] | None:
        if self.opaque is None or self.opaque.driver != driver:
            return None
        return self.opaque.parameters if isinstance(self.opaque.parameters, dict) else {}


class CapacityRequests(Record):
    """How much of a shared device a request asks for."""

    requests: dict[str, str | int] = Field(default_factory=dict)


class ExactRequest(Record):
    """The body of `exactly`, or an entry of `firstAvailable`."""

    name: str = ""
    device_class_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    capacity: CapacityRequests | None = None
    tolerations: tuple[DeviceToleration, ...] = ()
    derived_attributes: tuple[Any, ...] = ()


class DeviceRequest(Record):
    """One request of a claim, or its alternatives."""

    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    def options(self) -> list[tuple[str, ExactRequest]]:
        """In order of preference, each under the name that its results would carry."""
        if self.exactly:
            return [(self.name, self.exactly)]
        return [(f"{self.name}/{option.name}", option) for option in self.first_available]


class DeviceConstraint(Record):
    """An attribute in which some requests' devices must agree, or differ."""

    requests: tuple[str, ...] = ()
    match_attribute: str | None = None
    distinct_attribute: str | None = None


class DeviceClaim(Record):
    """A claim's requests, constraints and parameters."""

    requests: tuple[DeviceRequest, ...] = ()
    constraints: tuple[DeviceConstraint, ...] = ()
    config: tuple[DeviceConfig, ...] = ()


class ClaimSpec(Record):
    """What a ResourceClaim asks for."""

    devices: DeviceClaim = DeviceClaim()


class Result(Record):
    """One device that a request was given."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    share_id: str | None = Field(None, alias="shareID")
    consumed_capacity: dict[str, str] | None = None
    tolerations: tuple[DeviceToleration, ...] = ()


class AllocatedDevices(Record):
    """The devices of an allocation, and the parameters that go with them."""

    results: tuple[Result, ...] = ()
    config: tuple[DeviceConfig, ...] = ()


class Allocation(Record):
    """What a claim was given, and on which nodes that can be used."""

    devices: AllocatedDevices = AllocatedDevices()
    node_selector: Shared[NodeSelector] | None = None


class Consumer(Record):
    """A pod, or a PodGroup that stands for all its pods."""

    resource: str = "pods"
    name: str
    uid: str

    @property
    def is_pod(self) -> bool:
        return self.resource == "pods"


class ClaimStatus(Record):
    """A claim's allocation, and the pods that it is reserved for."""

    allocation: Allocation | None = None
    reserved_for: tuple[Consumer, ...] = ()


class Claim(KubeObject):
    """A ResourceClaim, by which pods ask for devices."""

    spec: Shared[ClaimSpec] = ClaimSpec()
    status: ClaimStatus = ClaimStatus()

    @property
    def belongs_to_a_pod(self) -> bool:
        """It was made from a template for one pod. Any number of pods may name other claims."""
        return any(owner.kind == "Pod" for owner in self.metadata.owner_references)

    @property
    def is_for_a_group(self) -> bool:
        """Such a claim stays allocated for as long as its PodGroup exists, and does not list its pods."""
        return not all(consumer.is_pod for consumer in self.status.reserved_for)

    def options(self) -> dict[str, ExactRequest]:
        """All its requests and alternatives, by the names that their results would carry."""
        return dict(
            option for request in self.spec.devices.requests for option in request.options()
        )

    def results_of(self, driver: str) -> list[Result]:
        allocation = self.status.allocation
        return [r for r in allocation.devices.results if r.driver == driver] if allocation else []


class ClassSpec(Record):
    """The devices and the parameters of a DeviceClass."""

    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[DeviceConfig, ...] = ()
    extended_resource_name: str | None = None


class DeviceClass(KubeObject):
    """A named kind of device that requests can ask for."""

    spec: ClassSpec = ClassSpec()

    @property
    def only_driver(self) -> str | None:
        """The only driver whose devices the class selects, if it plainly says so."""
        tests = (_DRIVER_TEST.fullmatch(s.cel.expression) for s in self.spec.selectors if s.cel)
        return next((test[2] for test in tests if test), None)

    def rules_out(self, driver: str) -> bool:
        return self.only_driver not in (None, driver)

    def names_driver(self, driver: str) -> bool:
        selects = name_driver(self.spec.selectors, driver)
        return selects or any(c.parameters_for(driver) is not None for c in self.spec.config)


class SliceSpec(Record):
    """Whose devices a ResourceSlice lists."""

    driver: str
    node_name: str = ""


class Slice(KubeObject):
    """A ResourceSlice, without its devices."""

    spec: SliceSpec


class PriorityClass(KubeObject):
    """A named priority for pods."""

    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


class Secret(KubeObject):
    """A Secret, with its values in base64."""

    data: dict[str, Base64Str] = Field(default_factory=dict)


class WebhookTarget(Record):
    """Whom the API server trusts when it calls a webhook."""

    ca_bundle: Base64Str = ""


class Webhook(Record):
    """One hook of a webhook configuration."""

    client_config: WebhookTarget


class WebhookConfiguration(KubeObject):
    """A mutating or validating webhook configuration."""

    webhooks: tuple[Webhook, ...] = ()


class Revision(KubeObject):
    """One version of a DaemonSet's template. The present one has the highest number."""

    revision: int = 0


class Subject(Record):
    """The object that an event is about."""

    uid: str = ""


class Event(KubeObject):
    """A report on an object, as `kubectl describe` shows it."""

    involved_object: Subject = Subject()
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None


class Unparsed(KubeObject):
    """An object whose spec is checked on use, so that a bad one cannot break its whole watch."""

    spec: Any = None
    status: Any = None
