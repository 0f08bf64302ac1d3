"""GpuNode: what a node has (status, by its plugin) and may do (spec, by an administrator)."""

import dataclasses
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from pydantic import Field

from gpu_core.api.share import MigPlacement
from gpu_core.k8s.model import Record, Shared
from gpu_core.k8s.objects import KubeObject

Mode = Literal["Exclusive", "MPS", "TimeSlicing", "CGPU", "MIG"]


def gpu_name(uuid: str) -> str:
    """From the UUID, because indexes change when a GPU drops out or the node reboots."""
    return "gpu-" + "".join(c for c in uuid.lower().removeprefix("gpu-") if c.isalnum())[:12]


class MigProfile(Record):
    """A size of MIG instance, and where on the GPU it can be."""

    name: str
    memory_mib: int
    multiprocessors: int
    max_instances: int
    size: int = Field(description="Memory slices that one instance takes.")
    starts: tuple[int, ...] = Field(description="Slices at which an instance can start.")
    engines: tuple[int, ...] = Field(
        (), description="Copy, decoder, encoder, JPEG and optical-flow engines, in that order."
    )


class Mig(Record):
    """What a GPU can do with MIG, and the instances that it was found with."""

    enabled: bool = Field(description="The mode in which the GPU was found, and goes back to.")
    pending: bool = Field(False, description="A change of mode waits for a GPU reset.")
    switchable: bool = Field(False, description="The plugin may change the mode on demand.")
    profiles: tuple[MigProfile, ...] = ()
    instances: tuple[MigPlacement, ...] = Field(
        (),
        description="An administrator's instances, and places that are out of use. The latter have no UUID.",
    )

    def profile(self, name: str) -> MigProfile | None:
        return next((profile for profile in self.profiles if profile.name == name), None)

    def closing(self, places: Iterable[MigPlacement]) -> "Mig":
        """The same with these places out of use, which also keeps the GPU in MIG mode."""
        closed = {dataclasses.replace(place, uuid=None) for place in places}
        if not closed:
            return self
        kept = [found for found in self.instances if not any(map(found.overlaps, closed))]
        instances = tuple(sorted([*kept, *closed], key=lambda place: place.start))
        return self.model_copy(update={"enabled": True, "instances": instances})


class GpuCgpu(Record):
    """How the cGPU module shares one GPU."""

    policy: int
    max_instances: int


class InstanceFault(Record):
    """A MIG instance has raised an Xid, and its place is out of use."""

    profile: str
    start: int
    xid: int
    since: datetime
    dead_since: datetime | None = Field(None, description="Set if running work cannot go on there.")

    def describe(self) -> str:
        return f"MIG {self.profile} at {self.start} raised Xid {self.xid}"


class Gpu(Record):
    """One GPU, as its node's plugin found it."""

    name: str
    uuid: str
    index: int
    minor: int | None = None
    product_name: str = ""
    brand: str | None = None
    architecture: str | None = None
    compute_capability: str | None = None
    memory_mib: int | None = Field(None, description="Unset where NVML does not report it.")
    reserved_mib: int = 0
    pci_bus_id: str | None = None
    pcie_root: str | None = None
    numa_node: int | None = None
    nvlink_group: str | None = None
    mig: Shared[Mig] | None = None
    cgpu: GpuCgpu | None = None
    problem: str | None = Field(None, description="Why the GPU is withdrawn.")
    problem_since: datetime | None = Field(None, description="When it was withdrawn.")
    dead_since: datetime | None = Field(None, description="Set if running work cannot go on there.")
    instance_faults: tuple[InstanceFault, ...] = ()
    mps_problem: str | None = Field(None, description="Why the GPU takes no new MPS claims.")
    fixed_time_slice: bool = Field(False, description="The GPU has refused to set a time slice.")
    hard_limits: bool = Field(False, description="Each container's memory can be limited here.")
    unowned_mib: int = Field(0, description="Memory in use by processes that no claim owns.")

    @property
    def bookable_mib(self) -> int:
        return max(0, (self.memory_mib or 0) - self.reserved_mib)


class Mps(Record):
    """Whether the node can run MPS."""

    problem: str | None = Field(None, description="Why the node takes no MPS claims.")
    multi_user: bool = False


class HardLimits(Record):
    """Whether the node can set hard memory limits, and for which pods it has failed to."""

    problem: str | None = Field(None, description="Why a driver that has them cannot offer them.")
    unconfined_pods: tuple[str, ...] = Field(
        (), description="UIDs of pods without the hard limit that they require."
    )
    cooperative_claims: tuple[str, ...] = Field(
        (), description="MPS claims whose containers run without a hard limit."
    )


class Cgpu(Record):
    """The node's cGPU module."""

    version: str
    mix_strategies: bool = False
    restart_required: bool = Field(False, description="The chosen policy needs a node restart.")
    problem: str | None = Field(None, description="Why the node takes no new cGPU claims.")
    unconfined_pods: tuple[str, ...] = Field((), description="UIDs of pods without their quota.")


class PrepareFailure(Record):
    """A claim that the node cannot prepare, and since when."""

    claim_uid: str
    message: str
    since: datetime


class PodFault(Record):
    """What is wrong with a running pod, or with the MPS server that it is attached to."""

    pod_uid: str
    reason: str = Field(description="MpsFault or MemoryOverrun.")
    message: str
    since: datetime


class Suspending(Record):
    """On which GPUs the node has proved that it can suspend a pod."""

    proved: tuple[str, ...] = Field((), description="Their UUIDs.")
    problem: str | None = Field(None, description="Why the others are not offered.")
    failed: bool | None = Field(None, description="Set if that is because a proof has failed.")


class PodActivity(Record):
    """What there is to say of one pod. A pod that simply runs has no entry."""

    pod_uid: str
    idle_since: datetime | None = Field(
        None, description="Since when it has certainly computed nothing, on any of its GPUs."
    )
    suspend_problem: str | None = Field(None, description="Why it cannot be suspended for now.")
    serial: int | None = Field(None, description="Which of its suspensions the rest is about.")
    state: Literal["Suspended", "Running", "Failed"] | None = Field(
        None, description="Where that has come to. Failed means that the pod cannot go on."
    )
    failure: str | None = Field(None, description="Why it has failed, or was not suspended.")
    woke: bool | None = Field(None, description="It is suspended, and has shown signs of life.")


class Check(Record):
    """A finding about the node's set-up, shown by `kubectl gpu doctor`."""

    name: str
    problem: str
    fix: str


class Inventory(Record):
    """A node's GPUs, and what the node can do with them."""

    version: int = Field(1, description="The version of this status format.")
    driver_version: str | None = None
    cuda_driver_version: str | None = None
    problem: str | None = Field(None, description="Why the node offers no GPUs.")
    summary: str | None = Field(None, description="That problem, and those of its GPUs.")
    in_maintenance: bool = Field(False, description="The plugin has let go of the GPU driver.")
    strategy: Mode | None = Field(
        None, description="With kube-scheduler allocating: the one in force."
    )
    gpus: tuple[Gpu, ...] = ()
    mps: Mps = Mps()
    cgpu: Cgpu | None = None
    hard_limits: HardLimits | None = None
    prepare_failures: tuple[PrepareFailure, ...] = ()
    pod_faults: tuple[PodFault, ...] = ()
    suspending: Suspending | None = None
    activity: tuple[PodActivity, ...] = ()
    failed_checks: tuple[Check, ...] = ()
    usage_path: str | None = Field(None, description="API path of the plugin's usage report.")
    usage_token: str | None = Field(None, description="What a request for that report has to give.")


class GpuNodeSpec(Record):
    """What an administrator has set for one node's GPUs."""

    cordoned_gpus: tuple[str, ...] = Field((), description="UUIDs of GPUs that take no new claims.")
    cordon_reasons: dict[str, str] | None = Field(
        None, description="Why GPUs are cordoned, by UUID. It is a note for people."
    )
    allowed_strategies: tuple[Mode, ...] | None = Field(
        None, description="What new claims may use on this node. Unset allows everything."
    )
    maintenance: bool = Field(
        False, description="Let go of the GPU driver, so that it can be reset or upgraded."
    )
    maintenance_cordons: tuple[str, ...] | None = Field(
        None, description="Those of cordonedGpus that end with the maintenance."
    )


class GpuNode(KubeObject):
    """One node's GPUs, under the node's name."""

    spec: GpuNodeSpec = GpuNodeSpec()
    status: Inventory = Inventory()
