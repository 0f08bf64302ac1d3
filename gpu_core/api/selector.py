"""The classic selector tree of GpuClaimParameters.

The controller evaluates it, and kube-scheduler is given it as CEL. Each kind of test has its two
forms side by side, and both read the same attributes of the same device.
"""

import functools
import json
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator
from pydantic.alias_generators import to_camel

from gpu_core.api import cel_text
from gpu_core.api.devices import Device, Version
from gpu_core.k8s.model import Input, InputError, WholeNumber
from gpu_core.k8s.quantity import parse_quantity
from gpu_core.k8s.version import parse_version, strict_semver

MAX_DEPTH = 8
_OPERATORS: dict[str, tuple[Callable[[Any, Any], bool], str]] = {
    "Equals": (operator.eq, "=="),
    "LessThan": (operator.lt, "<"),
    "LessThanOrEqualTo": (operator.le, "<="),
    "GreaterThan": (operator.gt, ">"),
    "GreaterThanOrEqualTo": (operator.ge, ">="),
}
_OF_THE_PARENT = {"index": "parentIndex", "uuid": "parentUUID"}
Operator = Literal["Equals", "LessThan", "LessThanOrEqualTo", "GreaterThan", "GreaterThanOrEqualTo"]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _checked(parser: Any) -> AfterValidator:
    return AfterValidator(lambda text: (parser(text), text)[1])


class _Test(Protocol):
    def holds(self, value: Any) -> bool: ...

    def cel(self) -> str:
        """What follows the value in a CEL expression."""


@dataclass(frozen=True)
class _Exact:
    wanted: object

    def holds(self, value: object) -> bool:
        return value == self.wanted

    def cel(self) -> str:
        return cel_text.equals(self.wanted)


@dataclass(frozen=True)
class _Pattern:
    """Parts that stood between stars. It is unanchored and case-blind, as in the classic driver."""

    parts: list[str]

    def holds(self, value: str) -> bool:
        text, position = value.lower(), 0
        for part in self.parts:
            position = text.find(part, position)
            if position < 0:
                return False
            position += len(part)
        return True

    def cel(self) -> str:
        pattern = ".*".join(re.sub(r"([^\w ])", r"\\\1", part) for part in self.parts)
        return f".lowerAscii().matches({json.dumps(pattern)})"


class MemoryComparison(Input):
    """A test of a GPU's memory."""

    value: Annotated[str, BeforeValidator(_as_text), _checked(parse_quantity)] = Field(
        description="A quantity, such as 40Gi.", json_schema_extra={"type": "integer"}
    )
    operator: Operator

    def holds(self, value: int) -> bool:
        compare, _ = _OPERATORS[self.operator]
        return compare(value, int(parse_quantity(self.value)))

    def cel(self) -> str:
        _, symbol = _OPERATORS[self.operator]
        return f".compareTo(quantity('{int(parse_quantity(self.value))}')) {symbol} 0"


class VersionComparison(Input):
    """A test of a version number."""

    value: Annotated[str, BeforeValidator(_as_text), _checked(parse_version)] = Field(
        description="A version, as a number or as text, such as 7.5 or 550.54.15.",
        json_schema_extra={"type": "any"},
    )
    operator: Operator

    def holds(self, value: Version) -> bool:
        compare, _ = _OPERATORS[self.operator]
        return compare(parse_version(value.text), parse_version(self.value))

    def cel(self) -> str:
        _, symbol = _OPERATORS[self.operator]
        return f".compareTo(semver('{strict_semver(self.value)}')) {symbol} 0"


class Selector(Input):
    """Each node of the tree holds exactly one property, or one list of further nodes."""

    index: WholeNumber | None = Field(None, description="A whole number: its index on its node.")
    uuid: str | None = None
    mig_enabled: StrictBool | None = None
    product_name: str | None = None
    brand: str | None = None
    architecture: str | None = None
    memory: MemoryComparison | None = None
    cuda_compute_capability: VersionComparison | None = None
    driver_version: VersionComparison | None = None
    cuda_driver_version: VersionComparison | None = None
    cuda_runtime_version: VersionComparison | None = Field(
        None, description="The older name of cudaDriverVersion."
    )
    and_expression: tuple["Selector", ...] | None = Field(None, min_length=1)
    or_expression: tuple["Selector", ...] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("is empty and would match no GPU; name a property or remove it")
        if len(self.model_fields_set) > 1:
            raise ValueError("holds several keys; list them under andExpression or orExpression")
        if self._depth() > MAX_DEPTH:
            raise ValueError(f"is nested more than {MAX_DEPTH} levels deep; flatten it")
        return self

    def _children(self) -> tuple["Selector", ...]:
        return self.and_expression or self.or_expression or ()

    def _depth(self) -> int:
        return 1 + max((child._depth() for child in self._children()), default=0)

    def properties(self) -> Iterator[str]:
        yield from self.model_fields_set
        for child in self._children():
            yield from child.properties()

    @functools.cached_property
    def _leaf(self) -> tuple[str, _Test]:
        """The attribute that this node reads, and its test."""
        (field,) = self.model_fields_set
        attribute, wanted = to_camel(field).replace("Runtime", "Driver"), getattr(self, field)
        if isinstance(wanted, MemoryComparison | VersionComparison):
            return attribute, wanted
        if field in ("product_name", "brand", "architecture"):
            return attribute, _Pattern([part for part in wanted.lower().split("*") if part])
        return attribute, _Exact(wanted)

    def matches(self, gpu: Device, *, mig_enabled: bool) -> bool:
        """Tests a GPU, in the MIG mode that it would have under the grant being considered."""
        if children := self._children():
            combine = all if self.and_expression else any
            return combine(child.matches(gpu, mig_enabled=mig_enabled) for child in children)
        attribute, test = self._leaf
        if attribute == "migEnabled":
            return test.holds(mig_enabled)
        value = (gpu.capacity if attribute == "memory" else gpu.attributes).get(attribute)
        return value is not None and test.holds(value)

    def to_cel(self, *, on_mig: bool) -> str:
        """The same for kube-scheduler, which has to test a MIG instance in place of its GPU."""
        if children := self._children():
            joint = " && " if self.and_expression else " || "
            return f"({joint.join(child.to_cel(on_mig=on_mig) for child in children)})"
        attribute, test = self._leaf
        if attribute == "migEnabled":
            return json.dumps(test.holds(on_mig))
        if attribute == "memory":
            if on_mig:
                raise InputError(
                    "selector.memory cannot choose a MIG instance's GPU here; use gpuType"
                )
            return cel_text.where(cel_text.MEMORY, test.cel())
        name = _OF_THE_PARENT.get(attribute, attribute) if on_mig else attribute
        return cel_text.where(f"{cel_text.ATTRIBUTES}.{name}", test.cel())
