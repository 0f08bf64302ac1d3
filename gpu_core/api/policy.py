"""The administrator's choices, from the chart's values."""

from dataclasses import dataclass, replace
from typing import Literal

from gpu_core.api.settings import Settings
from gpu_core.api.share import Scope, Strategy

Allocator = Literal["controller", "scheduler"]
SHARE_STRATEGIES = ("MPS", "TimeSlicing", "CGPU")


@dataclass(frozen=True)
class Policy:
    """The defaults and rules that the controller and the plugins must agree on."""

    default_mps_scope: Scope = "Namespace"
    allow_cluster_scope: bool = True
    toleration_key: str = "accelerator"
    allocator: Allocator = "controller"
    default_strategy: str = Strategy.MPS.value
    """For a share that is asked for in the annotation."""
    team: str = ""
    """The budget of the claim's namespace, if it has one."""

    def for_team(self, name: str, mps_scope: Scope | None) -> "Policy":
        """As it applies to the namespaces of one budget."""
        return replace(self, team=name, default_mps_scope=mps_scope or self.default_mps_scope)

    def scope_for(self, settings: Settings) -> Scope:
        """A scope that cannot apply narrows to Namespace: those with no budget are not a team."""
        is_mps = settings.strategy is Strategy.MPS
        scope = settings.scope or (self.default_mps_scope if is_mps else "Cluster")
        applies = bool(self.team) if scope == "Team" else self.allow_cluster_scope
        return scope if applies else "Namespace"
