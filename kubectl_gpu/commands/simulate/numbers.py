"""Whole numbers as spreadsheets write them, such as 2.0, 6,4E+04 or 262 144."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

_MAX_LENGTH = 40
_IN_THOUSANDS = r"[1-9][0-9]{0,2}(?P<mark>[.,'\u2019\s])(?:[0-9]{2,3}(?P=mark))*[0-9]{3}"
_GROUPED = re.compile(rf"(?P<whole>{_IN_THOUSANDS})(?:(?!(?P=mark))[.,](?P<part>[0-9]+))?")
_PLAIN = re.compile(r"\+?[0-9]+(?P<mark>[.,])?[0-9]*([eE][+-]?[0-9]{1,2})?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


def is_number(text: str) -> bool:
    return len(text) <= _MAX_LENGTH and bool(_PLAIN.fullmatch(text) or _GROUPED.fullmatch(text))


@dataclass(frozen=True)
class Notation:
    """What a file's points and commas mean before three digits, where its own numbers show that."""

    thousands: frozenset[str] = frozenset()
    decimals: frozenset[str] = frozenset()

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Notation":
        """The cells are meant as whole numbers, so 262.144 shows a mark between thousands."""
        thousands, decimals = set[str](), set[str]()
        for text in (text for text in cells if not text.isdecimal() and is_number(text)):
            if grouped := _GROUPED.fullmatch(text):
                if not (_EITHER.fullmatch(text) and text.endswith("000")):
                    thousands.add(grouped["mark"])
            elif (plain := _PLAIN.fullmatch(text)) and plain["mark"]:
                decimals.add(plain["mark"])
        return cls(frozenset(thousands - decimals), frozenset(decimals - thousands))

    def whole(self, text: str) -> int:
        """Raises ValueError, with words that follow the text in a message."""
        if not is_number(text):
            raise ValueError("is not a whole number")
        if text.isdecimal():
            return int(text)
        grouped = _GROUPED.fullmatch(text)
        if grouped and _EITHER.fullmatch(text) and grouped["mark"] not in self.thousands:
            if grouped["mark"] not in self.decimals:
                less, more = text[:-4], text[:-4] + text[-3:]
                less += "" if text.endswith("000") else f".{text[-3:]}"
                raise ValueError(f"may mean {more} or {less}; write plain digits")
            grouped = None
        if grouped:
            text = re.sub(r"[^0-9]", "", grouped["whole"]) + f".{grouped['part'] or 0}"
        if (value := Fraction(text.replace(",", "."))).denominator != 1:
            raise ValueError("is not a whole number")
        return int(value)
