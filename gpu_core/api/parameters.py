"""What users write about a GPU request: our parameter kinds and NVIDIA's config kinds.

The CRD schemas are generated from these models, descriptions included.
"""

import dataclasses
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from gpu_core import names
from gpu_core.api.selector import Selector
from gpu_core.api.settings import Placement, Settings
from gpu_core.api.share import Neighbours, Scope, Strategy, TimeSlice
from gpu_core.k8s.model import LABEL_VALUE, FieldError, Input, quoted, whole_number
from gpu_core.k8s.quantity import GIB, MIB, memory_bytes

MAX_MPS_CLIENTS = 48
MAX_DEVICES = 32
MAX_GPU_TYPES = 16
_PROFILE = re.compile(r"[1-9][0-9]?g\.[1-9][0-9]{0,3}gb([+-][a-z]{1,8}(\.[a-z]{1,8})?)?")


def check_profile(text: str) -> str:
    if _PROFILE.fullmatch(text):
        return text
    near = re.fullmatch(r"(?:.*mig-)?([1-9])g[-._ ]?([1-9][0-9]{0,3})gi?b?", text.strip().lower())
    hint = f"did you mean {near[1]}g.{near[2]}gb?" if near else "write it as 1g.10gb"
    raise ValueError(f"{quoted(text)} is not a MIG profile; {hint}")


def check_gpu_type(text: str) -> str:
    if not re.fullmatch(LABEL_VALUE, text):
        raise ValueError(f"{quoted(text)} is not a label value; write it as nvidia-tesla-a100")
    return text


def check_gpu_types(text: str) -> str:
    """Returns them joined by commas, with no spaces and each once."""
    types = [part.strip() for part in text.split(",", MAX_GPU_TYPES)]
    if len(types) > MAX_GPU_TYPES or not all(types):
        raise ValueError(
            f"{quoted(text)} is not valid; list from 1 to {MAX_GPU_TYPES} types with commas between, "
            "as nvidia-l4,nvidia-tesla-t4"
        )
    return ",".join(dict.fromkeys(map(check_gpu_type, types)))


def _whole_gib(amount: int) -> int:
    if amount % GIB:
        below = amount // GIB
        choices = f"{below}Gi or {below + 1}Gi" if below else "1Gi"
        raise ValueError(f"cGPU splits memory in whole Gi; write {choices}")
    return amount


def _device_key(key: object) -> str:
    if re.fullmatch(r"0|[1-9][0-9]?|(GPU|MIG)-[0-9a-fA-F-]{36}", str(key)):
        return str(key)
    raise ValueError(f"{quoted(key)} is neither a position among the claim's GPUs nor a UUID")


Memory = Annotated[int, BeforeValidator(memory_bytes)]
Percentage = Annotated[int, Field(ge=1, le=100), BeforeValidator(whole_number)]
Clients = Annotated[int, Field(ge=1, le=MAX_MPS_CLIENTS), BeforeValidator(whole_number)]
Seats = Annotated[int, Field(ge=1, le=1000), BeforeValidator(whole_number)]
Count = Annotated[int, Field(ge=1, le=MAX_DEVICES), BeforeValidator(whole_number)]
Profile = Annotated[str, AfterValidator(check_profile)]
GpuType = Annotated[str, AfterValidator(check_gpu_type)]
DeviceKey = Annotated[str, BeforeValidator(_device_key)]


def _mib(amount: int | None) -> int | None:
    return None if amount is None else amount // MIB


class MpsLimits(Input):
    """The threads and the memory that each MPS client may use."""

    default_active_thread_percentage: Percentage | None = Field(
        None, description="The share of the GPU's threads that each client process may use."
    )
    default_pinned_device_memory_limit: Memory | None = Field(
        None, description="The GPU memory that each client process may use, such as 10Gi."
    )
    default_per_device_pinned_memory_limit: dict[DeviceKey, Memory] | None = Field(
        None, description="Overrides the memory limit, by position among the claim's GPUs or UUID."
    )

    def fields(self) -> dict[str, Any]:
        by_device = self.default_per_device_pinned_memory_limit or {}
        return {
            "compute_percent": self.default_active_thread_percentage,
            "memory_mib": _mib(self.default_pinned_device_memory_limit),
            "memory_mib_by_device": tuple(
                (int(key) if key.isdigit() else key, amount // MIB)
                for key, amount in sorted(by_device.items())
            ),
        }


class MpsConfig(MpsLimits):
    """The limits and the clients of an MPS share."""

    clients: Clients = Field(1, description="Book the limits for at least this many clients.")

    def fields(self) -> dict[str, Any]:
        return {**super().fields(), "clients": self.clients}


class TimeSlicingConfig(Input):
    """The time slice, the seats and the memory of a time-sliced share."""

    time_slice: TimeSlice = Field("Default", description="How long each client's turn lasts.")
    max_clients: Seats | None = Field(
        None, description="Share the GPU with other claims, up to this many clients."
    )
    memory: Memory | None = Field(
        None,
        description="A hard limit on each container's GPU memory, such as 8Gi. Needs driver R615.",
    )

    def fields(self) -> dict[str, Any]:
        return {
            "time_slice": self.time_slice,
            "max_clients": self.max_clients,
            "memory_mib": _mib(self.memory),
        }


class CgpuConfig(Input):
    """The quotas of a cGPU share."""

    memory: Annotated[Memory, AfterValidator(_whole_gib)] | None = Field(
        None, description="The memory of each container on each GPU, in whole Gi."
    )
    compute_percentage: Percentage | None = Field(
        None, description="The compute share of each container. Needs cGPU policy 2 or 3."
    )

    def fields(self) -> dict[str, Any]:
        return {"memory_mib": _mib(self.memory), "compute_percent": self.compute_percentage}


_BLOCKS = {"MPS": "mpsConfig", "TimeSlicing": "timeSlicingConfig", "CGPU": "cgpuConfig"}


def _refuse_other_blocks(strategy: str, blocks: dict[str, object]) -> None:
    for owner, block in blocks.items():
        if block is not None and owner != strategy:
            raise FieldError(
                _BLOCKS[owner],
                f"is set, but the strategy is {strategy}; set strategy: {owner} or remove it",
            )


class Sharing(Input):
    """How a claim shares its device."""

    strategy: Literal["MPS", "TimeSlicing", "CGPU"] = Field(
        "TimeSlicing", description="How the device is shared. Only its own block may be set."
    )
    scope: Scope | None = Field(
        None,
        description="Whom to share with. Team is the namespaces of one GpuBudget. The default is "
        "Cluster, but for MPS the budget's mpsScope, or else Namespace.",
    )
    enforcement: Literal["BestEffort", "Hard"] = Field(
        "BestEffort",
        description="Hard takes only devices on which the memory limit cannot be lifted.",
    )
    neighbours: Neighbours | None = Field(
        None,
        description="Capped shares a device only with claims that book a percentage of its "
        "compute, so that this claim's percentage is a floor too.",
    )
    mps_config: MpsConfig | None = None
    time_slicing_config: TimeSlicingConfig | None = None
    cgpu_config: CgpuConfig | None = None

    @model_validator(mode="after")
    def _matching_block(self) -> Self:
        blocks = (self.mps_config, self.time_slicing_config, self.cgpu_config)
        _refuse_other_blocks(self.strategy, dict(zip(_BLOCKS, blocks, strict=True)))
        if self.neighbours and self.settings().compute_percent is None:
            raise FieldError(
                "neighbours",
                "the share has no percentage to protect; set mpsConfig.defaultActiveThreadPercentage "
                "or cgpuConfig.computePercentage, or remove it",
            )
        return self

    def check_for_mig(self) -> None:
        if self.strategy == "CGPU":
            raise FieldError("sharing.strategy", "cGPU cannot share a MIG instance; use MPS")
        if self.time_slicing_config and self.time_slicing_config.time_slice != "Default":
            raise FieldError(
                "sharing.timeSlicingConfig.timeSlice", "cannot be set on a MIG instance; remove it"
            )
        if self.time_slicing_config and self.time_slicing_config.memory is not None:
            raise FieldError(
                "sharing.timeSlicingConfig.memory",
                "cannot be set on a MIG instance; remove it, and choose a profile of that size",
            )

    def settings(self) -> Settings:
        block = self.mps_config or self.time_slicing_config or self.cgpu_config
        fields = block.fields() if block else {}
        return Settings(
            strategy=Strategy(self.strategy),
            scope=self.scope,
            neighbours=self.neighbours,
            enforcement=self.enforcement,
            **fields,
        )


class MigRequest(Input):
    """The MIG instance that a claim asks for."""

    profile: Profile | None = Field(None, description="A profile, such as 1g.10gb.")
    memory: Memory | None = Field(
        None, description="Take the smallest profile that holds this much, such as 10Gi."
    )

    @model_validator(mode="after")
    def _one_of(self) -> Self:
        if (self.profile is None) == (self.memory is None):
            raise ValueError("needs exactly one of profile and memory")
        return self


class GpuClaimParameters(Input):
    """Which GPUs a claim wants, and how it shares them."""

    count: Count | None = Field(None, description="Must agree with the request's count.")
    gpu_type: GpuType | None = Field(
        None, description="The node's gke-accelerator label, else the type of the GPU's model."
    )
    selector: Selector | None = None
    mig: MigRequest | None = Field(None, description="Ask for a MIG instance, not a GPU.")
    placement: Placement | None = Field(None, description="Pack (the default) or Spread.")
    sharing: Sharing | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_suspend(cls, data: Any) -> Any:
        if isinstance(data, dict) and "suspend" in data:
            raise FieldError(
                "suspend",
                f'is no part of the spec; put the annotation {names.SUSPEND}: "true" on the '
                "GpuClaimParameters or on the pod, or suspend: true beside a size's parameters",
            )
        return data

    @model_validator(mode="after")
    def _shareable_mig(self) -> Self:
        if self.mig and self.sharing:
            self.sharing.check_for_mig()
        return self

    def settings(self) -> Settings:
        memory = self.mig.memory if self.mig else None
        return dataclasses.replace(
            self.sharing.settings() if self.sharing else Settings(),
            count=self.count,
            gpu_type=self.gpu_type,
            selector=self.selector,
            placement=self.placement,
            mig_profile=self.mig.profile if self.mig else None,
            mig_memory_mib=None if memory is None else -(-memory // MIB),
        )


class MigDeviceClaimParameters(Input):
    """A MIG instance, in the classic form."""

    profile: Profile = Field(description="A profile, such as 1g.10gb.")
    gpu_claim_name: str | None = Field(
        None, description="Use the GPU of the claim with this name in the pod's resourceClaims."
    )
    sharing: Sharing | None = None

    @model_validator(mode="after")
    def _shareable_mig(self) -> Self:
        if self.sharing:
            self.sharing.check_for_mig()
        return self

    def settings(self) -> Settings:
        return dataclasses.replace(
            self.sharing.settings() if self.sharing else Settings(),
            mig_profile=self.profile,
            parent_claim=self.gpu_claim_name or None,
        )


class Refinement(Input):
    """What a pod's annotations add to the config that wins."""

    gpu_type: Annotated[str, AfterValidator(check_gpu_types)] | None = None
    placement: Placement | None = None
    neighbours: Neighbours | None = None

    def settings(self) -> Settings:
        return Settings(
            "winner", gpu_type=self.gpu_type, placement=self.placement, neighbours=self.neighbours
        )


class _NvidiaMpsConfig(MpsLimits):
    multi_user: StrictBool = False

    def fields(self) -> dict[str, Any]:
        return {**super().fields(), "multi_user": self.multi_user}


class _NvidiaTimeSlicingConfig(Input):
    interval: TimeSlice = "Default"

    def fields(self) -> dict[str, Any]:
        return {"time_slice": self.interval}


class _NvidiaSharing(Input):
    strategy: Literal["MPS", "TimeSlicing"]
    mps_config: _NvidiaMpsConfig | None = None
    time_slicing_config: _NvidiaTimeSlicingConfig | None = None

    @model_validator(mode="after")
    def _matching_block(self) -> Self:
        blocks = {"MPS": self.mps_config, "TimeSlicing": self.time_slicing_config}
        _refuse_other_blocks(self.strategy, dict(blocks))
        return self


class NvidiaConfig(Input):
    """NVIDIA's GpuConfig and MigDeviceConfig. As in its driver, they hold the whole device."""

    sharing: _NvidiaSharing | None = None

    def settings(self, applies_to: Literal["gpu", "mig"]) -> Settings:
        if self.sharing is None:
            return Settings(applies_to=applies_to)
        block = self.sharing.mps_config or self.sharing.time_slicing_config
        return Settings(
            applies_to=applies_to,
            strategy=Strategy(self.sharing.strategy),
            whole=True,
            **(block.fields() if block else {}),
        )
