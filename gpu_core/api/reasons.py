"""Why a pod waits. The words appear in its condition, its events and the metrics."""

from dataclasses import dataclass
from enum import StrEnum

from gpu_core.k8s.model import InputError

SEPARATOR = " | "
STARTS_BY, START_UNKNOWN = "it starts by ", "its start is not known: "
BEYOND_QUOTA = "that is more than the whole quota; ask for less, or have the quota raised"


class Reason(StrEnum):
    """Why a pod waits. Where nodes refuse it for several, the first in this order is reported."""

    FRAGMENTED = "Fragmented"
    NO_ROOM = "NoRoom"
    STRATEGY_CONFLICT = "StrategyConflict"
    SCOPE_CONFLICT = "ScopeConflict"
    NEIGHBOUR_CONFLICT = "NeighbourConflict"
    USER_MISMATCH = "UserMismatch"
    NODE_RESOURCES = "NodeResources"
    POD_AFFINITY = "PodAffinity"
    QUOTA_EXCEEDED = "QuotaExceeded"
    BUDGET_LIMIT = "BudgetLimit"
    MAKING_ROOM = "MakingRoom"
    HELD = "Held"
    EVICTION_BLOCKED = "EvictionBlocked"
    NODE_REQUESTED = "NodeRequested"
    NODE_COMING = "NodeComing"

    SCHEDULER_REFUSED = "SchedulerRefused"
    SEARCH_LIMIT = "SearchLimit"
    NODE_REFUSED = "NodeRefused"

    STRATEGY_UNAVAILABLE = "StrategyUnavailable"
    DEVICE_TAINT = "DeviceTaint"
    UNHEALTHY = "Unhealthy"
    CORDONED = "Cordoned"
    NODE_NOT_READY = "NodeNotReady"
    TAINT = "Taint"
    NO_PEER = "NoPeer"
    TOO_LARGE = "TooLarge"
    UNKNOWN_PROFILE = "UnknownProfile"
    UNKNOWN_TYPE = "UnknownType"
    NO_MATCH = "NoMatch"
    NODE_AFFINITY = "NodeAffinity"
    NO_GPU_NODES = "NoGpuNodes"
    TOO_COSTLY = "TooCostly"
    INVALID_PARAMETERS = "InvalidParameters"
    INVALID_BUDGET = "InvalidBudget"
    GANG_INCOMPLETE = "GangIncomplete"
    MISSING_CLAIM = "MissingClaim"
    MISSING_PARAMETERS = "MissingParameters"
    NO_SCHEDULER = "NoScheduler"
    NOT_BOUND = "NotBound"
    PREPARE_FAILED = "PrepareFailed"
    INTERNAL_ERROR = "InternalError"

    @property
    def waiting_can_help(self) -> bool | None:
        """Whether the pod would start once others had ended or its node had come. None if unknown."""
        if self in (Reason.SCHEDULER_REFUSED, Reason.SEARCH_LIMIT, Reason.NODE_REFUSED):
            return None
        return self in _SHORTAGES


_SHORTAGES = frozenset(
    {
        Reason.FRAGMENTED,
        Reason.NO_ROOM,
        Reason.STRATEGY_CONFLICT,
        Reason.SCOPE_CONFLICT,
        Reason.NEIGHBOUR_CONFLICT,
        Reason.USER_MISMATCH,
        Reason.NODE_RESOURCES,
        Reason.POD_AFFINITY,
        Reason.QUOTA_EXCEEDED,
        Reason.BUDGET_LIMIT,
        Reason.MAKING_ROOM,
        Reason.HELD,
        Reason.EVICTION_BLOCKED,
        Reason.NODE_REQUESTED,
        Reason.NODE_COMING,
    }
)


class ReasonError(InputError):
    """The input is well formed, and cannot be served for this reason."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class NoFit:
    """What a waiting pod is told."""

    reason: Reason
    lines: tuple[str, ...]
    starts_by: float | None = None
    """Its planned start, in seconds since the epoch. A line says it too."""

    @classmethod
    def of(cls, error: InputError) -> "NoFit":
        reason = error.reason if isinstance(error, ReasonError) else Reason.INVALID_PARAMETERS
        return cls(reason, (str(error),))

    @property
    def message(self) -> str:
        return SEPARATOR.join(self.lines)

    @property
    def why_start_is_unknown(self) -> str | None:
        told = (line for line in self.lines if line.startswith(START_UNKNOWN))
        return next((line.removeprefix(START_UNKNOWN) for line in told), None)

    @property
    def waiting_can_help(self) -> bool | None:
        return False if BEYOND_QUOTA in self.lines else self.reason.waiting_can_help


@dataclass(frozen=True)
class NodeNews:
    """What a waiting pod is told about a new node for it."""

    text: str
    reason: Reason | None = None
    """None if no node is asked for, and the pod's own reason stands."""

    def added_to(self, no_fit: NoFit) -> NoFit:
        if self.reason is None:
            return NoFit(no_fit.reason, (*no_fit.lines, self.text), no_fit.starts_by)
        # That no present node could ever serve the pod is beside the point once one is asked for.
        shortages = no_fit.lines if no_fit.waiting_can_help else ()
        return NoFit(self.reason, (self.text, *shortages), no_fit.starts_by)
