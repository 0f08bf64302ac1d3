"""Kubernetes quantities, parsed exactly. The client library's parser admits NaN, 1_0 and 1K."""

import decimal
import functools
import re
from fractions import Fraction

from gpu_core.k8s.model import quoted

MIB = 2**20
GIB = 2**30

_SUFFIXES: dict[str, Fraction] = {
    **{f"{letter}i": Fraction(1024**n) for n, letter in enumerate("KMGTPE", 1)},
    **{letter: Fraction(1000**n) for n, letter in enumerate("kMGTPE", 1)},
    **{letter: Fraction(1, 1000**n) for n, letter in enumerate("mun", 1)},
    "": Fraction(1),
}
_NUMBER = r"[+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_QUANTITY = re.compile(rf"({_NUMBER})(?:[eE]([+-]?[0-9]{{1,2}})|([KMGTPE]i|[numkMGTPE]|))")
_NEAR_MISS = re.compile(rf" *({_NUMBER}) *([KMGT])I?B? *", re.IGNORECASE)
_STORED = re.compile(r"([+-]?)([0-9]*+\.?[0-9]*+)(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE]|))")
_LARGEST = Fraction(2**63 - 1)
_MAX_EXPONENT = 40
_ROUNDING = decimal.Context(prec=40, Emax=_MAX_EXPONENT, Emin=-_MAX_EXPONENT, traps=[])


@functools.lru_cache(maxsize=4096)
def parse_quantity(text: str) -> Fraction:
    found = _QUANTITY.fullmatch(text)
    if found is None:
        near = _NEAR_MISS.fullmatch(text)
        hint = f"did you mean {near[1]}{near[2].upper()}i?" if near else "write it as 10Gi or 512Mi"
        raise ValueError(f"{quoted(text)} is not a quantity; {hint}")
    number, exponent, suffix = found.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix])


@functools.lru_cache(maxsize=4096)
def stored_quantity(text: str) -> Fraction:
    """Reads a quantity that the API server has accepted, which may have any size and exponent.

    Like Kubernetes, it counts a huge one as the largest 64-bit integer, and a tiny one as 1n.
    """
    found = _STORED.fullmatch(text.strip())
    if found is None:
        return _LARGEST
    sign, number, exponent, suffix = found.groups()
    amount = _ROUNDING.create_decimal(f"0{number}e{exponent or 0}")
    if amount.is_infinite():
        size = _LARGEST
    else:
        least = _SUFFIXES["n"] if number.strip("0.") else Fraction(0)
        size = min(_LARGEST, max(least, Fraction(amount) * _SUFFIXES[suffix or ""]))
    return -size if sign == "-" else size


def memory_bytes(value: object) -> int:
    """An amount of GPU memory. Under 1Mi it would round to zero, which MPS reads as unlimited."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{quoted(value)} is not a quantity; write it as 10Gi or 512Mi")
    amount = parse_quantity(str(value))
    if amount < MIB:
        digits = re.match(r"[1-9][0-9]*", str(value))
        hint = f"did you mean {digits[0]}Mi or {digits[0]}Gi?" if digits else "write it as 512Mi"
        raise ValueError(f"{quoted(value)} is less than 1Mi; {hint}")
    if amount > 2**50:
        raise ValueError(f"{quoted(value)} is more than any GPU has; write it as 10Gi or 512Mi")
    return int(amount)


def format_mib(mib: int) -> str:
    """For people. Rounds down, so that it never promises room that is not there.

    In a small amount a tenth of a Gi is a large part, so that stays in Mi unless it is exact.
    """
    if mib < 1024 or (mib < 4096 and mib % 512):
        return f"{mib}Mi"
    return f"{mib * 10 // 1024 / 10:g}Gi"
