"""Pods, cut down to the fields that this driver reads."""

import functools
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gpu_core import names
from gpu_core.k8s.model import Record, Shared
from gpu_core.k8s.objects import (
    Condition,
    KubeObject,
    NodeSelector,
    NodeTerm,
    Requirement,
    Toleration,
)

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
MAX_PREFERRED = 128
# The value of system-cluster-critical. No class that an administrator makes can be so high.
SYSTEM_CRITICAL = 2_000_000_000


class Named(Record):
    """A variable or a scheduling gate, of which only the name is read."""

    name: str


class ContainerClaim(Record):
    """A container's use of one of its pod's claims."""

    name: str
    request: str = ""


class Resources(Record):
    """What a container or a pod asks for."""

    requests: dict[str, str] = Field(default_factory=dict)
    claims: tuple[ContainerClaim, ...] = ()


@functools.cache
def _no_resources() -> Resources:
    """As a plain default it would be copied deeply for each use, since it holds a dict."""
    return Resources()


class SecurityContext(Record):
    """The user that processes run as."""

    run_as_user: int | None = None


class Port(Record):
    """A container's port, which may take one of the host's."""

    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = Field("", alias="hostIP")


class RestartRule(Record):
    """What happens when a container exits."""

    action: str = ""


class VolumeMount(Record):
    """Where a container sees a volume."""

    mount_path: str


class Container(Record):
    """One of a pod's containers."""

    name: str
    image: str = ""
    restart_policy: str = ""
    restart_policy_rules: tuple[RestartRule, ...] = ()
    resources: Resources = Field(default_factory=_no_resources)
    env: tuple[Named, ...] = ()
    ports: tuple[Port, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()
    security_context: SecurityContext = SecurityContext()


class PodClaim(Record):
    """A claim that a pod names, or the template of one."""

    name: str
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class LabelSelector(Record):
    """Tests that an object's labels must all pass."""

    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()


class PodTerm(Record):
    """Some pods, and the domain in which to be near them or apart."""

    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None
    topology_key: str


class PreferredPods(Record):
    """A term on other pods, and how much it matters."""

    weight: int = 0
    pod_affinity_term: PodTerm


class PreferredNodes(Record):
    """Some nodes, and how much it matters to be on one."""

    weight: int = 0
    preference: NodeTerm = NodeTerm()


def _heaviest(terms: Any) -> Any:
    """Any tenant's pod can have thousands, which would all be parsed and kept."""
    if not isinstance(terms, list) or len(terms) <= MAX_PREFERRED:
        return terms
    try:
        return sorted(terms, key=lambda term: -term["weight"])[:MAX_PREFERRED]
    except (TypeError, KeyError):
        return terms


class PodAffinity(Record):
    """The terms on other pods that must hold, and those that had better."""

    required: tuple[PodTerm, ...] = Field((), alias=_REQUIRED)
    preferred: Annotated[tuple[PreferredPods, ...], BeforeValidator(_heaviest)] = Field(
        (), alias=_PREFERRED
    )


class NodeAffinity(Record):
    """The nodes that a pod must be on, and those that it prefers."""

    required: NodeSelector | None = Field(None, alias=_REQUIRED)
    preferred: Annotated[tuple[PreferredNodes, ...], BeforeValidator(_heaviest)] = Field(
        (), alias=_PREFERRED
    )


class Affinity(Record):
    """A pod's rules on nodes and on other pods."""

    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class SpreadConstraint(Record):
    """How evenly some pods must be spread over domains."""

    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"


class VolumeClaim(Record):
    """The PersistentVolumeClaim of a volume."""

    claim_name: str


class Volume(Record):
    """One of a pod's volumes, which may tie it to some nodes."""

    name: str
    persistent_volume_claim: VolumeClaim | None = None
    ephemeral: dict[str, Any] | None = None


class SchedulingGroup(Record):
    """The PodGroup that a pod belongs to."""

    pod_group_name: str = ""


class PodSpec(Record):
    """What a pod asks for."""

    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    scheduling_group: SchedulingGroup | None = None
    host_network: bool = False
    host_ipc: bool = Field(False, alias="hostIPC")
    host_users: bool = True
    priority: int = 0
    priority_class_name: str = ""
    preemption_policy: str = ""
    termination_grace_period_seconds: int = 30
    active_deadline_seconds: int | None = None
    containers: tuple[Shared[Container], ...] = ()
    init_containers: tuple[Shared[Container], ...] = ()
    resources: Resources = Field(default_factory=_no_resources)
    overhead: dict[str, str] = Field(default_factory=dict)
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_gates: tuple[Named, ...] = ()
    node_selector: dict[str, str] = Field(default_factory=dict)
    affinity: Shared[Affinity] = Affinity()
    tolerations: tuple[Shared[Toleration], ...] = ()
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    volumes: tuple[Volume, ...] = ()
    security_context: SecurityContext = SecurityContext()

    def all_containers(self) -> tuple[Container, ...]:
        return self.init_containers + self.containers

    def lasting_containers(self) -> tuple[Container, ...]:
        """Those that run for as long as the pod does: its sidecars and its main containers."""
        sidecars = (c for c in self.init_containers if c.restart_policy == "Always")
        return (*sidecars, *self.containers)


def peak(amounts: Iterable[tuple[Container, int]], init_containers: Collection[str]) -> int:
    """The most that runs at once: sidecars add up, and other init containers run alone.

    `amounts` is in the pod's order, and may leave out the containers that take nothing.
    """
    lasting = during_init = 0
    for container, amount in amounts:
        if container.name in init_containers and container.restart_policy != "Always":
            during_init = max(during_init, lasting + amount)
        else:
            lasting += amount
    return max(during_init, lasting)


class Termination(Record):
    """How a container ended."""

    container_id: str = Field("", alias="containerID")
    exit_code: int = 0


class ContainerState(Record):
    """Whether a container runs or has ended."""

    running: dict[str, Any] | None = None
    terminated: Termination | None = None


class ResourceStatus(Record):
    """What the node has set aside, and what is in force. A resize changes the spec before these."""

    allocated_resources: dict[str, str] = Field(default_factory=dict)
    resources: Shared[Resources] = Field(default_factory=_no_resources)


class ContainerStatus(ResourceStatus):
    """One container as its kubelet reports it."""

    name: str
    container_id: str = Field("", alias="containerID")
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class ExtendedResourceClaim(Record):
    """The claim that kube-scheduler made for a pod's extended resources."""

    resource_claim_name: str = ""


class PodStatus(ResourceStatus):
    """How far a pod has got."""

    phase: str = "Pending"
    reason: str = ""
    nominated_node_name: str = ""
    start_time: datetime | None = None
    conditions: tuple[Condition, ...] = ()
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim | None = None
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()

    def all_containers(self) -> tuple[ContainerStatus, ...]:
        return self.init_container_statuses + self.container_statuses


class Pod(KubeObject):
    """A pod, with the questions that the driver asks of one."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def finished(self) -> bool:
        """It will never run again. A bound pod that is being deleted may still be running."""
        deleted_unbound = self.metadata.deletion_timestamp is not None and not self.spec.node_name
        return self.status.phase in ("Succeeded", "Failed") or deleted_unbound

    @property
    def gated(self) -> bool:
        return any(gate.name == names.SCHEDULING_GATE for gate in self.spec.scheduling_gates)

    @property
    def would_be_recreated(self) -> bool:
        """Whether a controller replaces it. Its other owners only have it deleted with them."""
        return self.metadata.owner is not None

    @property
    def belongs_to_node(self) -> bool:
        """Whether it comes back to the same node whenever it ends, as a DaemonSet's pod does."""
        return self.metadata.owner is not None and self.metadata.owner.keeps_pod_on_node

    @property
    def is_system_critical(self) -> bool:
        return self.spec.priority >= SYSTEM_CRITICAL

    @property
    def other_gates(self) -> list[str]:
        return [g.name for g in self.spec.scheduling_gates if g.name != names.SCHEDULING_GATE]

    @property
    def started(self) -> bool:
        return any(status.container_id for status in self.status.all_containers())

    def condition(self, kind: str) -> Condition | None:
        return next((c for c in self.status.conditions if c.type == kind), None)

    def has_condition(self, kind: str) -> bool:
        """Whether it is there, and true."""
        return any(c.type == kind and c.status == "True" for c in self.status.conditions)

    def claim_keys(self) -> dict[str, str | None]:
        """From each name in `resourceClaims` to its claim's key; None until that is generated."""
        generated = {s.name: s.resource_claim_name for s in self.status.resource_claim_statuses}
        keys: dict[str, str | None] = {}
        for entry in self.spec.resource_claims:
            name = entry.resource_claim_name or generated.get(entry.name)
            if name or entry.name not in generated:
                keys[entry.name] = f"{self.metadata.namespace}/{name}" if name else None
        return keys

    def volume_claim_keys(self) -> list[str]:
        meta, keys = self.metadata, []
        for volume in self.spec.volumes:
            if volume.persistent_volume_claim:
                keys.append(f"{meta.namespace}/{volume.persistent_volume_claim.claim_name}")
            elif volume.ephemeral is not None:
                keys.append(f"{meta.namespace}/{meta.name}-{volume.name}")
        return keys

    def used_claim_keys(self) -> set[str]:
        """Its claims that exist, with the one that kube-scheduler makes for extended resources."""
        keys = set(filter(None, self.claim_keys().values()))
        if extended := self.status.extended_resource_claim_status:
            keys.add(f"{self.metadata.namespace}/{extended.resource_claim_name}")
        return keys

    @functools.cached_property
    def _uses(self) -> "_Uses":
        return _Uses(self)

    def users_of(self, claim_key: str, request: str) -> list[Container]:
        """The containers that get the devices of this request (`main` or `main/sub`)."""
        return self._uses.users(claim_key, request.partition("/")[0])

    def clients_of(self, claim_key: str, request: str) -> int:
        """The most of those containers that run at once."""
        return self._uses.clients(claim_key, request.partition("/")[0])


class _Uses:
    """A pod's containers by the claims that they use, so that no question scans the whole pod."""

    __slots__ = ("_clients", "_containers", "_init_names", "_positions")

    def __init__(self, pod: Pod) -> None:
        self._containers = pod.spec.all_containers()
        self._init_names = dict.fromkeys(c.name for c in pod.spec.init_containers)
        self._positions: dict[tuple[str | None, str], list[int]] = {}
        self._clients: dict[tuple[str, str], int] = {}
        keys = pod.claim_keys()
        for position, container in enumerate(self._containers):
            for use in container.resources.claims:
                self._positions.setdefault((keys.get(use.name), use.request), []).append(position)

    def users(self, claim_key: str, request: str) -> list[Container]:
        of_all = self._positions.get((claim_key, ""), ())
        of_request = self._positions.get((claim_key, request), ())
        return [self._containers[position] for position in sorted({*of_all, *of_request})]

    def clients(self, claim_key: str, request: str) -> int:
        if (claim_key, request) not in self._clients:
            ones = ((container, 1) for container in self.users(claim_key, request))
            self._clients[claim_key, request] = peak(ones, self._init_names)
        return self._clients[claim_key, request]
