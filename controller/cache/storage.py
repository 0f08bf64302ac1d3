"""Volumes, their claims and their classes, cut down to what decides where a pod can be bound."""

from pydantic import Field

from gpu_core.client import resources
from gpu_core.client.resources import Resource
from gpu_core.k8s.model import Record, Shared
from gpu_core.k8s.objects import KubeObject, NodeSelector
from gpu_core.k8s.pod import LabelSelector, Resources

_OLD_CLASS = "volume.beta.kubernetes.io/storage-class"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Status(Record):
    """How far a volume or its claim has got."""

    phase: str = "Pending"


class CommonSpec(Record):
    """What a volume and its claim both state."""

    storage_class_name: str = ""
    volume_attributes_class_name: str = ""
    volume_mode: str = "Filesystem"
    access_modes: tuple[str, ...] = ()


class VolumeClaimSpec(CommonSpec):
    """The volume that a claim has, or the kind that it asks for."""

    volume_name: str = ""
    resources: Shared[Resources] = Field(default_factory=Resources)
    selector: LabelSelector | None = None


class VolumeClaim(KubeObject):
    """A PersistentVolumeClaim."""

    spec: VolumeClaimSpec = Field(default_factory=VolumeClaimSpec)
    status: Status = Status()

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(_OLD_CLASS, self.spec.storage_class_name)

    @property
    def selected_node(self) -> str:
        """Where its volume is being made."""
        return self.metadata.annotations.get(_SELECTED_NODE, "")

    @property
    def is_for_one_pod(self) -> bool:
        return "ReadWriteOncePod" in self.spec.access_modes


class ClaimReference(Record):
    """The claim that a volume is bound to, or kept for."""

    namespace: str = ""
    name: str = ""
    uid: str = ""


class VolumeAffinity(Record):
    """The nodes that can reach a volume."""

    required: Shared[NodeSelector] | None = None


class VolumeSpec(CommonSpec):
    """What a volume offers, where, and to whom."""

    capacity: dict[str, str] = Field(default_factory=dict)
    claim_ref: ClaimReference | None = None
    node_affinity: VolumeAffinity = VolumeAffinity()


class Volume(KubeObject):
    """A PersistentVolume."""

    spec: VolumeSpec = Field(default_factory=VolumeSpec)
    status: Status = Status()

    @property
    def class_name(self) -> str:
        return self.metadata.annotations.get(_OLD_CLASS, self.spec.storage_class_name)

    @property
    def claim_key(self) -> str | None:
        claim = self.spec.claim_ref
        return f"{claim.namespace}/{claim.name}" if claim else None

    @property
    def is_available(self) -> bool:
        """Whether any claim that it suits may have it."""
        is_taken = self.spec.claim_ref or self.metadata.deletion_timestamp
        return self.status.phase == "Available" and not is_taken


class TopologyRule(Record):
    """A label, and the values that it may have."""

    key: str
    values: tuple[str, ...] = ()


class Topology(Record):
    """Rules that a node must all meet."""

    match_label_expressions: tuple[TopologyRule, ...] = ()


class StorageClass(KubeObject):
    """When, and where, volumes of one kind are made."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[Topology, ...] = ()

    @property
    def waits_for_a_pod(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"

    @property
    def provisions(self) -> bool:
        return self.provisioner not in ("", "kubernetes.io/no-provisioner")

    @property
    def provisions_anywhere(self) -> bool:
        return self.provisions and not self.allowed_topologies


VOLUME_CLAIMS = Resource("v1", resources.VOLUME_CLAIMS.plural, VolumeClaim)
VOLUMES = Resource("v1", "persistentvolumes", Volume)
STORAGE_CLASSES = Resource("storage.k8s.io/v1", "storageclasses", StorageClass)
