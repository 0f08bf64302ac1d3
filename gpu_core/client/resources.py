"""The API resources that the driver uses, each with the model that it is read into."""

from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote

from gpu_core import names
from gpu_core.api.budget import GpuStanding
from gpu_core.api.gangs import PodGroup
from gpu_core.api.inventory import GpuNode
from gpu_core.k8s import objects
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.jobs import Job, JobSet, LeaderWorkerSet
from gpu_core.k8s.objects import KubeObject, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaintRule

T = TypeVar("T", bound=KubeObject)


@dataclass(frozen=True)
class Resource(Generic[T]):
    """Where one kind of object is served, and the model that it is read into."""

    api_version: str
    plural: str
    model: type[T]
    only_metadata: bool = False
    """The server is to leave out the rest, which is large."""

    def form(self, suffix: str = "") -> str:
        """The media type to ask for. The suffix is `List` for a list."""
        partial = f";as=PartialObjectMetadata{suffix};g=meta.k8s.io;v=v1"
        return f"application/json{partial if self.only_metadata else ''}"

    def collection(self, namespace: str = "") -> str:
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}"

    def path(self, key: str, subresource: str = "") -> str:
        """`key` is NAMESPACE/NAME, or NAME for a cluster-scoped resource."""
        namespace, _, name = key.rpartition("/")
        path = f"{self.collection(namespace)}/{quote(name, safe='')}"
        return f"{path}/{subresource}" if subresource else path


_DRA = "resource.k8s.io/v1"

PODS = Resource("v1", "pods", Pod)
NODES = Resource("v1", "nodes", objects.Node)
NAMESPACES = Resource("v1", "namespaces", KubeObject)
SERVICES = Resource("v1", "services", Unparsed)
SECRETS = Resource("v1", "secrets", objects.Secret)
EVENTS = Resource("v1", "events", objects.Event)
QUOTAS = Resource("v1", "resourcequotas", Unparsed)
LIMIT_RANGES = Resource("v1", "limitranges", Unparsed)
VOLUME_CLAIMS = Resource("v1", "persistentvolumeclaims", Unparsed)
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses", objects.PriorityClass)
DEPLOYMENTS = Resource("apps/v1", "deployments", Unparsed)
REPLICA_SETS = Resource("apps/v1", "replicasets", Unparsed)
STATEFUL_SETS = Resource("apps/v1", "statefulsets", Unparsed)
DAEMON_SETS = Resource("apps/v1", "daemonsets", Unparsed)
REVISIONS = Resource("apps/v1", "controllerrevisions", objects.Revision)
JOBS = Resource("batch/v1", "jobs", Unparsed)
COUNTED_JOBS = Resource("batch/v1", "jobs", Job)
BARE_JOBS = Resource("batch/v1", "jobs", KubeObject)
JOB_SETS = Resource("jobset.x-k8s.io/v1alpha2", "jobsets", JobSet)
LEADER_WORKER_SETS = Resource("leaderworkerset.x-k8s.io/v1", "leaderworkersets", LeaderWorkerSet)
LEASES = Resource("coordination.k8s.io/v1", "leases", Unparsed)
WEBHOOK_CONFIGURATIONS = tuple(
    Resource("admissionregistration.k8s.io/v1", plural, objects.WebhookConfiguration)
    for plural in ("mutatingwebhookconfigurations", "validatingwebhookconfigurations")
)
CLAIMS = Resource(_DRA, "resourceclaims", objects.Claim)
CLAIM_NAMES = Resource(_DRA, "resourceclaims", KubeObject, only_metadata=True)
TEMPLATES = Resource(_DRA, "resourceclaimtemplates", KubeObject)
WHOLE_TEMPLATES = Resource(_DRA, "resourceclaimtemplates", Unparsed)
CLASSES = Resource(_DRA, "deviceclasses", objects.DeviceClass)
SLICES = Resource(_DRA, "resourceslices", objects.Slice)
SLICE_NAMES = Resource(_DRA, "resourceslices", KubeObject, only_metadata=True)
WHOLE_SLICES = Resource(_DRA, "resourceslices", Unparsed)
# Newest first. A server has the first from 1.37, and before that one or none of the others.
TAINT_RULES = tuple(
    Resource(f"resource.k8s.io/{version}", "devicetaintrules", DeviceTaintRule)
    for version in ("v1", "v1beta2", "v1alpha3")
)
GPU_NODES = Resource(names.API_VERSION, "gpunodes", GpuNode)
BUDGETS = Resource(names.API_VERSION, "gpubudgets", Unparsed)
STANDINGS = Resource(names.API_VERSION, "gpustandings", GpuStanding)
DISRUPTION_BUDGETS = Resource("policy/v1", "poddisruptionbudgets", DisruptionBudget)
# Newest first. A server has one only with the feature gate GenericWorkload.
POD_GROUPS = tuple(
    Resource(f"scheduling.k8s.io/{version}", "podgroups", PodGroup)
    for version in ("v1", "v1beta1", "v1alpha2")
)
PARAMETERS = {
    "GpuClaimParameters": Resource(names.API_VERSION, "gpuclaimparameters", Unparsed),
    "MigDeviceClaimParameters": Resource(names.API_VERSION, "migdeviceclaimparameters", Unparsed),
}

UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"
PENDING_PODS = "status.phase=Pending"
