"""Budgets in the making, from another scheduler's queues: what KAI's and Kueue's have in common."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from gpu_core import names
from gpu_core.api import budget, node_labels
from gpu_core.api.parameters import check_gpu_type
from gpu_core.k8s.model import OBJECT_NAME, InputError, printable, quoted
from gpu_core.k8s.quantity import MIB, memory_bytes, parse_quantity
from kubectl_gpu.commands.convert import budget_files
from kubectl_gpu.commands.convert.classic import Note
from kubectl_gpu.commands.convert.documents import plain

MEMORY = ""
"""Among amounts by GPU type, the key of an amount in bytes."""
_PARTS = 10_000

Amounts = dict[str, Fraction]


@dataclass(frozen=True)
class Hardware:
    """What the flags say of the GPUs that queues only count."""

    types: Mapping[str, str] = field(default_factory=dict)
    """By Kueue's flavor. The type under no name is for all that have none."""
    memory_bytes: int | None = None

    @classmethod
    def read(cls, types: Iterable[str], memory: str | None) -> "Hardware":
        try:
            pairs = (entry.rpartition("=") for entry in types)
            by_flavor = [(name, node_labels.type_key(check_gpu_type(t))) for name, _, t in pairs]
            if len(dict(by_flavor)) < len(by_flavor) or not all(t for _, t in by_flavor):
                raise ValueError("give one type, or one FLAVOR=TYPE for each of Kueue's flavors")
        except ValueError as error:
            raise InputError(f"--gpu-type: {error}") from error
        try:
            return cls(dict(by_flavor), None if memory is None else memory_bytes(memory))
        except ValueError as error:
            raise InputError(f"--gpu-memory: {error}") from error

    def size(self, where: str) -> int:
        if self.memory_bytes is None:
            raise InputError(
                f"{where}: counts GPUs of no particular type; say what they are, as in "
                "--gpu-type nvidia-h100-80gb, or what each is worth, as in --gpu-memory 80Gi"
            )
        return self.memory_bytes


@dataclass
class Draft:
    """One budget. A type that `limit` does not name is not limited."""

    name: str
    where: str
    parent: str = ""
    labels: Any = None
    namespaces: list[str] = field(default_factory=list)
    selector: Any = None
    guaranteed: Amounts = field(default_factory=dict)
    limit: Amounts = field(default_factory=dict)
    weight: Fraction = Fraction(1)
    min_runtime: str | None = None

    @classmethod
    def of(cls, item: Any, where: str, parent: object) -> "Draft":
        name = budget_files.name_of(item, where)
        return cls(name, where, str(parent or ""), plain(item["metadata"].get("labels")))


def amount(value: object, where: str) -> Fraction:
    try:
        if (found := parse_quantity(str(value).strip())) >= 0:
            return found
    except ValueError:
        pass
    raise InputError(f"{where}: {quoted(value)} is not a number from 0 up; write it as 4 or 0.5")


def _written(amounts: Amounts) -> dict[str, Any]:
    """Rounded down, so that nothing grows, and children never add up to more than their parent."""
    found: dict[str, Any] = {}
    for key, value in sorted(amounts.items()):
        if key == MEMORY:
            found["memory"] = budget.quantity_of(value // MIB * MIB)
        else:
            whole, part = divmod(parts := math.floor(value * _PARTS), _PARTS)
            found.setdefault("gpus", {})[key] = parts / _PARTS if part else whole
    return found


def _object_of(draft: Draft, weight: int) -> dict[str, Any]:
    spec = {
        "parent": draft.parent,
        "namespaces": sorted(draft.namespaces),
        "namespaceSelector": draft.selector,
        "guaranteed": _written({key: value for key, value in draft.guaranteed.items() if value}),
        "limit": _written(draft.limit),
        "weight": weight if weight > 1 else None,
        "minRuntime": draft.min_runtime,
    }
    return {
        "apiVersion": names.API_VERSION,
        "kind": budget.KIND,
        "metadata": {"name": draft.name} | ({"labels": draft.labels} if draft.labels else {}),
        "spec": {key: value for key, value in spec.items() if value},
    }


def children_of(drafts: Iterable[Draft]) -> dict[str, list[Draft]]:
    """By the parent's name. The roots are under the empty one."""
    children: dict[str, list[Draft]] = {}
    for draft in drafts:
        children.setdefault(draft.parent, []).append(draft)
    return children


def parents_first(drafts: Sequence[Draft]) -> list[Draft]:
    """Raises InputError unless they make a tree that budgets can."""
    for draft in drafts:
        if not re.fullmatch(OBJECT_NAME, draft.name):
            raise InputError(
                f"{draft.where}: {quoted(draft.name)} is not an object's name; "
                "write lower-case letters, digits and hyphens"
            )
    bare = (Draft(draft.name, draft.where, draft.parent) for draft in drafts)
    budget_files.teams_in([(_object_of(draft, 1), _place(draft)) for draft in bare], {})
    children = children_of(drafts)

    def below(name: str) -> list[Draft]:
        return [found for child in children.get(name, ()) for found in (child, *below(child.name))]

    return below("")


def _place(draft: Draft) -> str:
    return f"{draft.where}, as a {budget.KIND}"


def _weights(siblings: Sequence[Draft], note: Note) -> dict[str, int]:
    """Whole numbers in the same proportions, as far as there are such."""
    if not (largest := max(draft.weight for draft in siblings)):
        return {draft.name: 1 for draft in siblings}
    scale = Fraction(math.lcm(*(draft.weight.denominator for draft in siblings)))
    if largest * scale > budget.MAX_WEIGHT:
        scale = budget.MAX_WEIGHT / largest
    elif not all(draft.weight for draft in siblings):
        scale *= budget.MAX_WEIGHT // (largest * scale)
    weights = {draft.name: max(1, round(draft.weight * scale)) for draft in siblings}
    for draft in (draft for draft in siblings if weights[draft.name] != draft.weight * scale):
        note(
            f"{draft.where}: its weight of {float(draft.weight):g} against {float(largest):g} becomes "
            f"{weights[draft.name]} against {largest * scale}, as weights go from 1 to "
            f"{budget.MAX_WEIGHT}"
        )
    return weights


def budgets_of(drafts: Sequence[Draft], note: Note) -> list[tuple[Any, str]]:
    """The objects, each with the words that name it in an error."""
    weights: dict[str, int] = {}
    for siblings in children_of(drafts).values():
        weights |= _weights(siblings, note)
    return [(_object_of(draft, weights[draft.name]), _place(draft)) for draft in drafts]


def refuse_shared_namespaces(drafts: Iterable[Draft], remedy: str) -> None:
    owners: dict[str, Draft] = {}
    for draft in drafts:
        for namespace in draft.namespaces:
            if (other := owners.setdefault(namespace, draft)) is not draft:
                raise InputError(
                    f"{draft.where}: namespace {printable(namespace)} also uses {other.name}, and "
                    f"can be in only one budget; {remedy}"
                )


def how_to_join(label: str, queue: str) -> str:
    return f"kubectl label namespace NAME {label}={queue}"
