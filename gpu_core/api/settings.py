"""The one model that every input dialect becomes. `node_labels` may adjust it for one node."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from gpu_core.api.selector import Selector
from gpu_core.api.share import Neighbours, Scope, Strategy, TimeSlice

Placement = Literal["Pack", "Spread"]
Enforcement = Literal["Hard", "BestEffort", "Cooperative"]


@dataclass(frozen=True, slots=True)
class Settings:
    """How a request wants its devices chosen and shared."""

    applies_to: Literal["gpu", "mig", "any", "none", "winner"] = "any"
    """A config that applies to none leaves the request to its class. The last kind only refines."""
    count: int | None = None
    gpu_type: str | None = None
    """One type, or several joined by commas."""
    selector: Selector | None = None
    placement: Placement | None = None
    mig_profile: str | None = None
    mig_memory_mib: int | None = None
    parent_claim: str | None = None

    strategy: Strategy = Strategy.EXCLUSIVE
    scope: Scope | None = None
    neighbours: Neighbours | None = None
    enforcement: Enforcement = "BestEffort"
    """BestEffort takes a hard limit where there is one. Cooperative never does."""
    whole: bool = False
    """Hold the device alone even though limits are given."""
    clients: int = 1
    compute_percent: int | None = None
    memory_mib: int | None = None
    memory_percent: int | Fraction | None = None
    memory_mib_by_device: tuple[tuple[int | str, int], ...] = ()
    """By position among the request's devices, or by UUID."""
    multi_user: bool = False
    time_slice: TimeSlice | None = None
    max_clients: int | None = None

    node_labels: Literal["GKE", "ACK"] | None = None
    """Whose node labels have a say in the strategy. NVIDIA's count as GKE's."""
    is_part: bool = False
    """Its container asked for more GPUs than these, and has the rest through other claims."""
    is_size: bool = False
    """An administrator has fixed these settings."""

    @property
    def gpu_types(self) -> list[str]:
        return self.gpu_type.split(",") if self.gpu_type else []

    @property
    def wants_mig(self) -> bool:
        return self.mig_profile is not None or self.mig_memory_mib is not None

    def for_named_claim(self) -> "Settings":
        """Its `clients` may be pods, or processes of one container, so no limit is right for both."""
        is_unclear = self.clients > 1 and self.enforcement == "BestEffort"
        return replace(self, enforcement="Cooperative") if is_unclear else self

    def memory_mib_on(self, position: int, uuid: str = "") -> int | None:
        by_device = dict(self.memory_mib_by_device)
        return by_device.get(uuid) or by_device.get(position) or self.memory_mib
