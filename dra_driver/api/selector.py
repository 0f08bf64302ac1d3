"""The classic selector tree of GpuClaimParameters."""

import operator
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from dra_driver.api.inventory import Gpu, Inventory
from dra_driver.api.model import Input, WholeNumber
from dra_driver.api.quantity import MIB, parse_quantity
from dra_driver.api.version import parse_version

MAX_DEPTH = 8
_OPERATORS = {
    "Equals": operator.eq,
    "LessThan": operator.lt,
    "LessThanOrEqualTo": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanOrEqualTo": operator.ge,
}
Operator = Literal["Equals", "LessThan", "LessThanOrEqualTo", "GreaterThan", "GreaterThanOrEqualTo"]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def _checked(parser: Any) -> AfterValidator:
    return AfterValidator(lambda text: (parser(text), text)[1])


class MemoryComparison(Input):
    value: Annotated[str, BeforeValidator(_as_text), _checked(parse_quantity)] = Field(
        json_schema_extra={"type": "any"}
    )
    operator: Operator


class VersionComparison(Input):
    value: Annotated[str, BeforeValidator(_as_text), _checked(parse_version)] = Field(
        json_schema_extra={"type": "any"}
    )
    operator: Operator

    def holds_for(self, version: str | None) -> bool:
        compare = _OPERATORS[self.operator]
        return bool(version and compare(parse_version(version), parse_version(self.value)))


class Selector(Input):
    """Each node of the tree holds exactly one property, or one list of further nodes."""

    index: WholeNumber | None = None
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

    def matches(self, inventory: Inventory, gpu: Gpu, *, mig_enabled: bool) -> bool:
        """`mig_enabled` is the mode that the GPU would have under the grant being considered."""
        if self._children():
            combine = all if self.and_expression else any
            return combine(
                c.matches(inventory, gpu, mig_enabled=mig_enabled) for c in self._children()
            )
        (key,) = self.model_fields_set
        wanted = getattr(self, key)
        if isinstance(wanted, MemoryComparison):
            compare = _OPERATORS[wanted.operator]
            return bool(compare((gpu.memory_mib or 0) * MIB, parse_quantity(wanted.value)))
        if isinstance(wanted, VersionComparison):
            versions = {
                "cuda_compute_capability": gpu.compute_capability,
                "driver_version": inventory.driver_version,
            }
            return wanted.holds_for(versions.get(key, inventory.cuda_driver_version))
        if key in ("product_name", "brand", "architecture"):
            return _glob_found(wanted, getattr(gpu, key) or "")
        return bool(wanted == (mig_enabled if key == "mig_enabled" else getattr(gpu, key)))


def _glob_found(pattern: str, text: str) -> bool:
    """Unanchored and case-blind, as in the classic driver. Scans once: no backtracking."""
    text, position = text.lower(), 0
    for part in pattern.lower().split("*"):
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True
