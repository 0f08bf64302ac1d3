"""What an allocated claim has."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpu_core.api import devices
from gpu_core.api.grant import Grant


@dataclass(frozen=True, slots=True)
class AllocatedClaim:
    """The grants of one allocated claim, which are all on one node."""

    claim_key: str
    grants: tuple[Grant, ...]

    @property
    def node(self) -> str:
        return self.grants[0].node

    def on_gpus(self) -> Iterator[tuple[str, Grant]]:
        """Each grant, after the name of its GPU."""
        return ((devices.gpu_name_of(grant.device), grant) for grant in self.grants)
