"""GpuBudget: what a team may use (spec, by an administrator) and does use (status, by the controller).

The CRD schemas are generated from these models, descriptions included.
"""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from gpu_core.api import idleness, node_labels, time_limits
from gpu_core.api.namespace_selector import NamespaceSelector
from gpu_core.api.parameters import GpuType
from gpu_core.api.past_borrowing import PastBorrowing
from gpu_core.k8s import duration
from gpu_core.k8s.model import (
    LABEL_VALUE,
    OBJECT_NAME,
    FieldError,
    Input,
    Record,
    parse,
    quoted,
    whole_number,
)
from gpu_core.k8s.objects import Condition, KubeObject, Requirement
from gpu_core.k8s.quantity import GIB, MIB, parse_quantity

KIND = "GpuBudget"
PARTS_PER_GPU = 10**6
MAX_NAMESPACES = 1000
MAX_LEVELS = 5
MAX_WEIGHT = 1000
STANDING_NAME = "gpu"
MAX_LISTED = 200
"""Of one namespace's waiting workloads, in its GpuStanding."""

_LABEL_KEY = re.compile(f"({OBJECT_NAME}/)?{LABEL_VALUE}")
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _memory(value: object) -> int:
    if not _is_scalar(value):
        raise ValueError(f"{quoted(value)} is not a quantity; write it as 160Gi")
    amount = parse_quantity(str(value))
    if amount < 0:
        raise ValueError(f"{quoted(value)} is negative; write it as 160Gi, or 0")
    if 0 < amount < MIB:
        digits = re.match(r"[1-9][0-9]*", str(value))
        hint = f"did you mean {digits[0]}Gi?" if digits else "write it as 160Gi, or 0"
        raise ValueError(f"{quoted(value)} is less than 1Mi; {hint}")
    if amount > 2**60:
        raise ValueError(f"{quoted(value)} is more than any cluster has; write it as 160Gi")
    return int(amount)


def _gpus(value: object) -> int:
    if not _is_scalar(value) or not re.fullmatch(r"[0-9]{1,7}(\.[0-9]{1,6})?", str(value)):
        raise ValueError(f"{quoted(value)} is not a number of GPUs; write it as 2 or 0.5")
    return int(Fraction(str(value)) * PARTS_PER_GPU)


def is_namespace(name: str) -> bool:
    return _NAMESPACE.fullmatch(name) is not None


def _label_key(key: str) -> str:
    if not _LABEL_KEY.fullmatch(key):
        raise ValueError(f"{quoted(key)} is not a label's key; write one such as example.com/user")
    return key


def _namespace(name: str) -> str:
    if not is_namespace(name):
        raise ValueError(f"{quoted(name)} is not a namespace's name; list each one in full")
    return name


def _budget_name(name: str) -> str:
    if not re.fullmatch(OBJECT_NAME, name):
        raise ValueError(
            f"{quoted(name)} is not a {KIND}'s name; write it as in that budget's metadata.name"
        )
    return name


def _check_each_type_once(gpus: Mapping[str, int] | None) -> None:
    if len({node_labels.type_key(name) for name in gpus or ()}) < len(gpus or ()):
        raise FieldError("gpus", "names a type twice; case does not matter, so keep one")


Bytes = Annotated[int, BeforeValidator(_memory)]
# No type of a CRD takes both 0.5 and "0.5".
GpuParts = Annotated[int, BeforeValidator(_gpus), WithJsonSchema({"type": "any"})]
Duration = Annotated[float, BeforeValidator(duration.parse), WithJsonSchema({"type": "integer"})]
TimeLimit = Annotated[int, BeforeValidator(time_limits.parse)]


class Guarantee(Input):
    """What a team can always have."""

    memory: Bytes | None = Field(None, description="GPU memory, such as 160Gi.")
    gpus: dict[GpuType, GpuParts] | None = Field(
        None, description="A number of GPUs for each gpuType. It adds to the memory."
    )

    @model_validator(mode="after")
    def _each_type_once(self) -> Self:
        _check_each_type_once(self.gpus)
        return self


class Limit(Input):
    """The most that a team may have."""

    memory: Bytes | None = Field(None, description="GPU memory, such as 320Gi.")
    gpus: dict[GpuType, GpuParts] | None = Field(
        None,
        description="A number of GPUs, such as 2 or 0.5, for each gpuType. Shares count as fractions.",
    )

    @model_validator(mode="after")
    def _each_type_once(self) -> Self:
        _check_each_type_once(self.gpus)
        return self


class IdleRule(Input):
    """When a team's idle pods give way."""

    after: Annotated[int, BeforeValidator(idleness.parse_after)] = Field(
        description="A pod that has been idle so long, such as 2h, gives way to any that waits."
    )


class BudgetSpec(Input):
    """What one team is guaranteed, and what it may borrow."""

    namespaces: tuple[Annotated[str, AfterValidator(_namespace)], ...] = Field(
        (), description="The team's namespaces. Each belongs to one budget at most."
    )
    namespace_selector: NamespaceSelector | None = Field(
        None, description="Namespaces with these labels are the team's too."
    )
    parent: Annotated[str, AfterValidator(_budget_name)] | None = Field(
        None, description=f"The GpuBudget of its department. A tree has up to {MAX_LEVELS} levels."
    )
    guaranteed: Guarantee | None = Field(None, description="What the team can always take back.")
    limit: Limit | None = Field(None, description="What it never passes, borrowing included.")
    weight: Annotated[int, Field(ge=1, le=MAX_WEIGHT), BeforeValidator(whole_number)] | None = (
        Field(None, description="Its part of what is lent, against other borrowers. 1 if unset.")
    )
    min_runtime: Duration | None = Field(
        None, description="How long other teams leave its pods alone, such as 10m."
    )
    max_runtime: TimeLimit | None = Field(
        None, description="The default and the most for each pod's time limit, such as 24h."
    )
    user_label: Annotated[str, AfterValidator(_label_key)] | None = Field(
        None, description="The pod label that names its user. If unset, each namespace is one user."
    )
    mps_scope: Literal["Namespace", "Team"] | None = Field(
        None, description="Whom its MPS claims share with if they name no scope."
    )
    idle: IdleRule | None = None
    suspend: StrictBool | None = Field(
        None, description="Its pods are suspended in place of being evicted, where they can be."
    )

    @property
    def guaranteed_bytes(self) -> int:
        return (self.guaranteed and self.guaranteed.memory) or 0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (
            "namespaces" in self.model_fields_set
            and not 1 <= len(self.namespaces) <= MAX_NAMESPACES
        ):
            text = f"list from 1 to {MAX_NAMESPACES} namespaces, or leave the field out"
            raise FieldError("namespaces", text)
        most = self.limit.memory if self.limit else None
        if most is not None and most < self.guaranteed_bytes:
            raise FieldError("limit.memory", "is below guaranteed.memory; raise it, or lower that")
        owed = (self.guaranteed and self.guaranteed.gpus) or {}
        by_key = {node_labels.type_key(name): parts for name, parts in owed.items()}
        for name, parts in ((self.limit and self.limit.gpus) or {}).items():
            if parts < by_key.get(node_labels.type_key(name), 0):
                text = f"is below guaranteed.gpus.{name}; raise it, or lower that"
                raise FieldError(f"limit.gpus.{name}", text)
        return self


def read_spec(spec: object, where: str) -> BudgetSpec:
    return parse(BudgetSpec, {} if spec is None else spec, where, "spec")


def namespaces_in(spec: object) -> tuple[str, ...]:
    """Those of a spec that may be wrong in any way."""
    listed = spec.get("namespaces") if isinstance(spec, dict) else None
    names = listed if isinstance(listed, list) else [listed]
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))


def selector_in(spec: object) -> tuple[Requirement, ...]:
    """That of a spec that may be wrong in any way. It is empty if there is none that can be read."""
    if not isinstance(spec, dict) or not may_select(spec):
        return ()
    try:
        return NamespaceSelector.model_validate(spec["namespaceSelector"]).requirements
    except ValidationError:
        return ()


def may_select(spec: object) -> bool:
    return isinstance(spec, dict) and "namespaceSelector" in spec


def parent_in(spec: object) -> str:
    """That of a spec that may be wrong in any way."""
    name = spec.get("parent") if isinstance(spec, dict) else None
    return name if isinstance(name, str) else ""


def quantity_of(size_bytes: int) -> str:
    """Rounded up to Mi, so that three thirds of a card read as the card."""
    mib = -(-size_bytes // MIB)
    if not mib:
        return "0"
    return f"{mib}Mi" if mib % (GIB // MIB) else f"{mib // (GIB // MIB)}Gi"


class Amount(Record):
    """GPU memory, and GPUs by type."""

    memory: str | None = None
    gpus: dict[str, str] | None = Field(None, description="By gpuType.")


class Accepted(Record):
    """A child's terms when it was last valid. They tell whose change has overdrawn the parent."""

    parent: str = ""
    memory_bytes: int = 0
    gpu_millionths: dict[str, int] = Field(default_factory=dict, description="By gpuType.")


class BudgetStatus(Record):
    """What a team uses, and whether its budget holds."""

    used: Amount = Field(Amount(), description="What the team's allocated claims cost.")
    borrowed: Amount = Field(Amount(), description="The part of that beyond its guarantee.")
    past_borrowing: PastBorrowing | None = Field(None, description="It orders the borrowers.")
    own_past_borrowing: PastBorrowing | None = Field(
        None, description="The same for a parent's own namespaces, without its children."
    )
    waiting_pods: int = 0
    waiting_since: str | None = Field(
        None, description="Since when it has had a workload waiting that is within its guarantee."
    )
    accepted: Accepted | None = None
    conditions: tuple[Condition, ...] = ()


def waiting_since_in(status: Mapping[str, Any] | None) -> datetime | None:
    """Of a status that may be wrong in any way."""
    try:
        return datetime.fromisoformat((status or {})["waitingSince"])
    except (KeyError, TypeError, ValueError):
        return None


def accepted_in(status: Mapping[str, Any] | None) -> Accepted | None:
    """Of a status that may be wrong in any way."""
    try:
        return Accepted.model_validate((status or {})["accepted"])
    except (KeyError, TypeError, ValidationError):
        return None


class Terms(Record):
    """What a budget guarantees and allows."""

    name: str = Field(description="Of the GpuBudget.")
    guaranteed: Amount = Amount()
    limit: Amount = Amount()
    weight: int = 1
    max_runtime: str | None = Field(None, description="Its own. A department's may be less.")


class TeamFigures(BudgetStatus, Terms):
    """A team's terms and its use, as its tenants may see them."""

    above: tuple[Terms, ...] = Field((), description="Its departments, the highest first.")


class WaitingWorkload(Record):
    """A pod or a gang that waits, and its place in the queue."""

    pod: str = Field(description="For a gang, its first member.")
    gang: tuple[str, ...] = Field((), description="All the gang's waiting members.")
    place: int = Field(description="In the whole cluster's order, from 1.")
    place_in_team: int
    within_guarantee: bool = False
    priority: int = 0
    user: str | None = Field(None, description="The value of its budget's userLabel.")
    since: str = ""
    reason: str = ""
    cost: str | None = Field(None, description="The least that it would be charged.")
    holds: bool = False
    suspended: bool | None = Field(None, description="It lives on, and waits for its own GPU.")
    node: str | None = Field(None, description="Where it holds room, or room is nearest to free.")
    gpus: tuple[str, ...] = ()
    starts_by: str | None = Field(
        None, description="Its planned start, unless a higher claim comes."
    )
    start_unknown: str | None = Field(None, description="Why it has no planned start.")
    new_node: str | None = Field(None, description="What has come of asking for a node for it.")

    @property
    def pods(self) -> tuple[str, ...]:
        return self.gang or (self.pod,)


class MaxRuntime(Record):
    """The time limit that a namespace's GPU pods get by default, and may not pass."""

    seconds: int
    budget: str = Field(description="The one that sets it: the team's, or one above.")


class Standing(Record):
    """The figures of one namespace's team, and its workloads that wait."""

    version: int = Field(1, description="The version of this status format.")
    team: TeamFigures | None = None
    max_runtime: MaxRuntime | None = None
    waiting: tuple[WaitingWorkload, ...] = Field((), description="The first ones, in order.")
    waiting_pods: int = 0
    holds: tuple[str, ...] | None = Field(
        None, description="Room for pods that do not exist yet, each as in a pod's condition Hold."
    )
    token: str | None = Field(
        None, description="With this, `kubectl gpu` may ask the controller about this namespace."
    )

    def workload_of(self, pod: str) -> WaitingWorkload | None:
        return next((workload for workload in self.waiting if pod in workload.pods), None)


class GpuStanding(KubeObject):
    """All that one namespace may know of the budgets and the queue. It names no other team."""

    status: Standing = Standing()


def teams_in(standings: Iterable[GpuStanding]) -> dict[str, str]:
    """The team that each namespace was last published to be in."""
    return {s.metadata.namespace: s.status.team.name for s in standings if s.status.team}


def team_in(standings: Mapping[str, GpuStanding], namespace: str) -> str:
    """The same for one namespace, or nothing. `standings` is by key."""
    found = standings.get(f"{namespace}/{STANDING_NAME}")
    return found.status.team.name if found and found.status.team else ""
