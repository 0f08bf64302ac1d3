"""Kubernetes' quantity and semver functions for CEL."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from cel_expr_python import cel

from gpu_core.cel.value_pb2 import Ordered
from gpu_core.k8s.model import parses
from gpu_core.k8s.quantity import parse_quantity

_NUMBER = r"(0|[1-9][0-9]{0,17})"
_SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")


def quantity(amount: Fraction | int) -> Ordered:
    return Ordered(kind="quantity", text=str(amount))


def semver(text: str, normalize: bool = False) -> Ordered:
    if normalize:
        core, rest = re.match(r"v?([0-9.]*)(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
        parts = [part.lstrip("0") or "0" for part in core.split(".")]
        text = ".".join([*parts, "0", "0"][: max(3, len(parts))]) + rest if core else text
    if not _SEMVER.fullmatch(text):
        raise ValueError(f"{text!r} is not a semantic version")
    return Ordered(kind="semver", text=text.partition("+")[0])


def _amount(value: Ordered | int) -> Fraction:
    if not isinstance(value, int) and value.kind != "quantity":
        raise ValueError("this function needs a quantity")
    return Fraction(value if isinstance(value, int) else value.text)


class _Version(NamedTuple):
    """In semver's order: a release follows its pre-releases, and a word follows any number."""

    major: int
    minor: int
    patch: int
    is_release: bool
    tags: list[tuple[bool, int | str]]


def _version(value: Ordered) -> _Version:
    found = _SEMVER.fullmatch(value.text) if value.kind == "semver" else None
    if found is None:
        raise ValueError("this function needs a version")
    tags = [
        (not t.isdigit(), int(t) if t.isdigit() else t) for t in (found[4] or "").split(".") if t
    ]
    return _Version(int(found[1]), int(found[2]), int(found[3]), not tags, tags)


def _compare(left: Ordered, right: Ordered) -> int:
    read: Any = _amount if left.kind == "quantity" else _version
    one, other = read(left), read(right)
    if one == other:
        return 0
    return 1 if one > other else -1


def _is_integer(value: Ordered) -> bool:
    return _amount(value).denominator == 1 and abs(_amount(value)) < 2**63


def _as_integer(value: Ordered) -> int:
    if not _is_integer(value):
        raise ValueError("the quantity is not an integer")
    return int(_amount(value))


def _table() -> list[tuple[str, list[cel.Type], cel.Type, Callable[..., Any]]]:
    """Each function's name, with a dot for a method, and its parameters, result and code."""
    ordered, types = cel.Type(Ordered.DESCRIPTOR.full_name), cel.Type
    one, two, with_int = [ordered], [ordered, ordered], [ordered, types.INT]
    text, text_and_flag = [types.STRING], [types.STRING, types.BOOL]
    return [
        ("quantity", text, ordered, lambda given: quantity(parse_quantity(given))),
        ("isQuantity", text, types.BOOL, partial(parses, parse_quantity)),
        ("semver", text, ordered, semver),
        ("semver", text_and_flag, ordered, semver),
        ("isSemver", text, types.BOOL, partial(parses, semver)),
        ("isSemver", text_and_flag, types.BOOL, partial(parses, semver)),
        ("sign", one, types.INT, lambda a: _compare(a, quantity(0))),
        (".compareTo", two, types.INT, _compare),
        (".isGreaterThan", two, types.BOOL, lambda a, b: _compare(a, b) > 0),
        (".isLessThan", two, types.BOOL, lambda a, b: _compare(a, b) < 0),
        (".isInteger", one, types.BOOL, _is_integer),
        (".asInteger", one, types.INT, _as_integer),
        (".asApproximateFloat", one, types.DOUBLE, lambda a: float(_amount(a))),
        (".add", two, ordered, lambda a, b: quantity(_amount(a) + _amount(b))),
        (".add", with_int, ordered, lambda a, b: quantity(_amount(a) + b)),
        (".sub", two, ordered, lambda a, b: quantity(_amount(a) - _amount(b))),
        (".sub", with_int, ordered, lambda a, b: quantity(_amount(a) - b)),
        (".major", one, types.INT, lambda a: _version(a).major),
        (".minor", one, types.INT, lambda a: _version(a).minor),
        (".patch", one, types.INT, lambda a: _version(a).patch),
    ]


NAMES = frozenset(name.lstrip(".") for name, *_ in _table())


def functions() -> list[cel.FunctionDecl]:
    overloads: dict[str, list[cel.Overload]] = {}
    for number, (name, parameters, result, impl) in enumerate(_table()):
        overload = cel.Overload(f"k8s_{number}", result, parameters, name.startswith("."), impl)
        overloads.setdefault(name.lstrip("."), []).append(overload)
    return [cel.FunctionDecl(name, listed) for name, listed in overloads.items()]
