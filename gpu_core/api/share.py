"""What a claim holds of one device, apart from which device that is.

Shares are plain hashable values, because placement compares and caches them by the million.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from pydantic import ConfigDict, with_config
from pydantic.alias_generators import to_camel

_STORED = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="forbid")

Scope = Literal["Namespace", "Team", "Cluster"]
TimeSlice = Literal["Default", "Short", "Medium", "Long"]
Neighbours = Literal["Capped"]
HardLimit = Literal["Required", "Preferred"]


class Strategy(StrEnum):
    """How claims share a device."""

    EXCLUSIVE = "Exclusive"
    MPS = "MPS"
    TIME_SLICING = "TimeSlicing"
    CGPU = "CGPU"


class Role(StrEnum):
    """What a claim holds a device for."""

    USE = "Use"
    MIG_PARENT = "MigParent"
    """Keeps a GPU for the MIG claims of the same family, and injects nothing."""
    ADMIN = "Admin"
    """Admin access: sees the device whoever holds it, and books nothing."""
    SUSPENDED = "Suspended"
    """Its pod's memory is on the host. It books nothing, and keeps the GPU out of MIG mode.
    No grant has this role: it follows from the pod's state."""

    @property
    def books_room(self) -> bool:
        return self not in (Role.ADMIN, Role.SUSPENDED)


@with_config(_STORED)
@dataclass(frozen=True, slots=True)
class MigPlacement:
    """A MIG instance, by its profile and its slices of the GPU."""

    profile: str
    start: int
    size: int
    uuid: str | None = None
    """Set for an instance that an administrator made, which is never destroyed."""

    def overlaps(self, other: "MigPlacement") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


@with_config(_STORED)
@dataclass(frozen=True, slots=True)
class Share:
    """What one claim holds of a device. Limits are per client, and None is no limit or booking."""

    namespace: str
    strategy: Strategy = Strategy.EXCLUSIVE
    role: Role = Role.USE
    whole: bool = True
    """No other claim may use the GPU, or the MIG instance if there is one."""
    clients: int = 1
    scope: Scope = "Cluster"
    mig: MigPlacement | None = None
    family: str | None = None
    """The UID of the parent claim, on that claim and on the MIG claims that name it."""
    memory_mib: int | None = None
    compute_percent: int | None = None
    user: str | None = None
    """MPS: what the clients' user id follows from. None where the daemon serves all users."""
    time_slice: TimeSlice | None = None
    max_clients: int | None = None
    cgpu_memory_gib: int | None = None
    cgpu_weight: int | None = None
    hard_limit: HardLimit | None = None
    """The GPU driver holds each container to `memory_mib`. If that is only preferred, the share
    may also run with MPS's own limit alone."""
    team: str | None = None
    """With scope Team, and only then: the budget of its namespace when it was granted."""
    neighbours: Neighbours | None = None
    """It shares its device only with shares that have a `compute_percent`, as it has itself."""

    def with_clients(self, live: int) -> "Share":
        """A grant cannot be edited, so pods that joined its claim later are booked on top."""
        return self if self.whole or live <= self.clients else replace(self, clients=live)

    def suspended(self) -> "Share":
        """What is left of it on the GPU while its pod is suspended."""
        return replace(self, role=Role.SUSPENDED)
