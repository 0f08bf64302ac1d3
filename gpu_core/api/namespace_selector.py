"""A budget's `namespaceSelector`: Kubernetes' label selector, read as strictly as the rest of a budget."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from gpu_core.k8s.model import LABEL_VALUE, OBJECT_NAME, FieldError, Input, quoted
from gpu_core.k8s.objects import Requirement

MAX_TESTS = 16
MAX_VALUES = 1000


def _key(text: str) -> str:
    if not re.fullmatch(f"({OBJECT_NAME}/)?{LABEL_VALUE}", text):
        raise ValueError(f"{quoted(text)} is not a label's key; write it as example.com/team")
    return text


def _value(text: str) -> str:
    if text and not re.fullmatch(LABEL_VALUE, text):
        raise ValueError(f"{quoted(text)} is not a label's value; write one in full, as vision")
    return text


_Key = Annotated[str, AfterValidator(_key)]
_Value = Annotated[str, AfterValidator(_value)]


class LabelTest(Input):
    """One test of a namespace's label."""

    key: _Key
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[_Value, ...] = Field((), description="For In and NotIn.")

    @model_validator(mode="after")
    def _has_its_values(self) -> Self:
        if self.operator in ("In", "NotIn"):
            if not 1 <= len(self.values) <= MAX_VALUES:
                raise FieldError("values", f"list from 1 to {MAX_VALUES} for {self.operator}")
        elif self.values:
            raise FieldError("values", f"{self.operator} takes none; leave them out, or use In")
        return self


class NamespaceSelector(Input):
    """Tests that a namespace's labels must all pass."""

    match_labels: dict[_Key, _Value] | None = Field(None, description="Labels that it must have.")
    match_expressions: tuple[LabelTest, ...] | None = None

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        pairs, tests = (self.match_labels or {}).items(), self.match_expressions or ()
        return (
            *(Requirement(key=key, operator="In", values=(value,)) for key, value in pairs),
            *(Requirement(key=t.key, operator=t.operator, values=t.values) for t in tests),
        )

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        # Kubernetes reads an empty selector as everything, and a template with a value missing makes one.
        if not self.requirements:
            raise ValueError(
                "is empty; write it as {matchLabels: {team: vision}}, or to take every namespace, as "
                "{matchExpressions: [{key: kubernetes.io/metadata.name, operator: Exists}]}"
            )
        if len(self.requirements) > MAX_TESTS:
            raise ValueError(f"has more than {MAX_TESTS} tests; give the namespaces one label")
        return self


def _common_labels(rules: Sequence[Requirement]) -> dict[str, str] | None:
    """The fewest labels that pass all these tests, if any do."""
    found = {}
    for key in {rule.key: None for rule in rules if needs_label(rule)}:
        own = [rule for rule in rules if rule.key == key]
        allowed = [set(rule.values) for rule in own if rule.operator == "In"]
        barred = {value for rule in own if rule.operator == "NotIn" for value in rule.values}
        values = (set.intersection(*allowed) if allowed else {"*"}) - barred
        if not values or any(rule.operator == "DoesNotExist" for rule in own):
            return None
        found[key] = min(values)
    return found


def needs_label(rule: Requirement) -> bool:
    return rule.operator in ("In", "Exists")


def labels_for_both(
    one: Sequence[Requirement], other: Sequence[Requirement]
) -> dict[str, str] | None:
    """Labels that were meant for one selector, and that the other takes too.

    Selectors on unrelated keys can meet as well, but only if somebody gives a namespace both labels.
    """
    keys, other_keys = ({rule.key for rule in rules if needs_label(rule)} for rules in (one, other))
    is_related = one and other and (keys <= other_keys or other_keys <= keys)
    return _common_labels([*one, *other]) if is_related else None
