"""The chart's `autoscaler` values, and the marks by which people keep an autoscaler off a pod or node."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gpu_core import names
from gpu_core.api.inventory import Mig
from gpu_core.api.parameters import Memory
from gpu_core.k8s.model import LABEL_VALUE, FieldError, Input, WholeNumber, parse, quoted
from gpu_core.k8s.objects import DeviceClass, Metadata, Taint
from gpu_core.k8s.quantity import parse_quantity

Kind = Literal["none", "cluster-autoscaler", "karpenter"]

MAX_SHAPES = 64
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
POD_MARKS = (DO_NOT_DISRUPT, SAFE_TO_EVICT)
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
DELETION_CANDIDATE = "DeletionCandidateOfClusterAutoscaler"
BEING_REMOVED = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
"""The taints of a node that an autoscaler is taking away."""

_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{0,9})?)(ms|h|m|s)"
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


def _amount(value: object) -> str:
    if parse_quantity(str(value)) <= 0:
        raise ValueError(f"{quoted(value)} is not above zero")
    return str(value)


def _label_value(text: str) -> str:
    if not re.fullmatch(LABEL_VALUE, text):
        raise ValueError("a shape's name must be a label value, such as l4x4")
    return text


Amount = Annotated[str, BeforeValidator(_amount)]


class ShapeGpus(Input):
    """The GPUs of a node that an autoscaler could add."""

    count: Annotated[WholeNumber, Field(ge=1, le=64)]
    product_name: str
    memory: Memory
    """What claims can book on one GPU, in bytes."""
    compute_capability: Annotated[str, Field(pattern=r"^[0-9]{1,2}\.[0-9]$")] = "8.0"
    hard_limits: bool = False
    cgpu_policy: Annotated[WholeNumber, Field(ge=0, le=5)] | None = None
    mig: Mig | None = None


class DeclaredShape(Input):
    """A kind of node that an autoscaler could add, as the administrator describes it."""

    labels: dict[str, str]
    gpus: ShapeGpus
    resources: dict[str, Amount]
    """What is left for pods once the node's own are running."""
    taints: tuple[Taint, ...] = ()
    price: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    def selects(self, labels: Mapping[str, str]) -> bool:
        return labels.items() >= self.labels.items()

    @model_validator(mode="after")
    def _can_be_asked_for(self) -> Self:
        if not self.labels or names.HOSTNAME in self.labels:
            raise FieldError("labels", "give labels that all such nodes have, and no other nodes")
        for name in ("cpu", "memory"):
            if name not in self.resources:
                raise FieldError(f"resources.{name}", "is required")
        if parse_quantity(self.resources["memory"]) < 2**20:
            raise FieldError("resources.memory", "is less than 1Mi; write it as 180Gi")
        return self


class Autoscaler(Input):
    """Which autoscaler the cluster has, and how we work with it."""

    kind: Kind = "none"
    node_shapes: Annotated[
        dict[Annotated[str, AfterValidator(_label_value)], DeclaredShape],
        Field(max_length=MAX_SHAPES),
    ] = Field(default_factory=dict)
    max_placeholders: Annotated[WholeNumber, Field(ge=1, le=256)] = 32
    node_start_seconds: Annotated[WholeNumber, Field(ge=1)] = 900
    consolidate: bool = False
    consolidate_after_seconds: Annotated[WholeNumber, Field(ge=0)] = 600
    consolidate_below_percent: Annotated[WholeNumber, Field(ge=1, le=100)] = 50

    @property
    def scales_from_zero(self) -> bool:
        """Whether a cluster with no GPU node can get one, and so is not broken."""
        return self.kind != "none" and bool(self.node_shapes)


def read(values: object) -> Autoscaler:
    """Raises InputError."""
    return parse(Autoscaler, values, "the chart's values", "autoscaler")


def installed_with(own_class: DeviceClass | None) -> Autoscaler:
    """The chart notes its values on its class. Raises InputError."""
    noted = own_class.metadata.annotations.get(names.INSTALLED_WITH) if own_class else None
    return read(json.loads(noted or "{}").get("autoscaler") or {})


def forbids_moving(pod: Metadata, ran_seconds: float) -> bool:
    """Karpenter's mark may be a duration from the pod's start. Any other text protects the pod."""
    if pod.annotations.get(SAFE_TO_EVICT, "").strip().lower() == "false":
        return True
    mark = pod.annotations.get(DO_NOT_DISRUPT, "false").strip()
    if re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", mark):
        parts = re.findall(_DURATION_PART, mark)
        return ran_seconds < sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    return mark.lower() != "false"


def forbids_emptying(node: Metadata) -> bool:
    marks = (node.annotations.get(name, "") for name in (DO_NOT_DISRUPT, SCALE_DOWN_DISABLED))
    return any(mark.strip().lower() == "true" for mark in marks)
