"""A pod's claims, and what the allocated ones hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu_core.api import containers, devices
from gpu_core.api.containers import Use
from gpu_core.api.grant import Grant
from gpu_core.k8s.objects import Claim


@dataclass(frozen=True, slots=True)
class Holding:
    """The grants of one allocated claim, which are all on one node."""

    claim_key: str
    grants: tuple[Grant, ...]

    @property
    def node(self) -> str:
        return self.grants[0].node

    def on_gpus(self) -> Iterator[tuple[str, Grant]]:
        """Each grant, after the name of its GPU."""
        return ((devices.gpu_name_of(grant.device), grant) for grant in self.grants)


@dataclass
class PodClaims:
    """One pod's claims, as they were when it was resolved."""

    by_alias: dict[str, Claim] = field(default_factory=dict)
    """Ours, by their names in the pod's resourceClaims."""
    unallocated: list[Claim] = field(default_factory=list)
    held: list[tuple[Claim, Holding]] = field(default_factory=list)
    foreign: list[Claim] = field(default_factory=list)

    def granted_uses(self) -> list[Use]:
        return [
            use for claim, held in self.held for use in containers.uses_of(claim.key, held.grants)
        ]
