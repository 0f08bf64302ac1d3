"""What a team has borrowed over time, as its budget's status keeps it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import Field

from gpu_core.k8s.model import Record
from gpu_core.k8s.quantity import MIB

_VERSION = 1
_MOST_MIB = 2**50


class Spell(NamedTuple):
    """A stretch of time in which a team borrows the same. Amounts are in bytes."""

    since: float = 0
    average: float = 0
    """Of all its borrowing until then, with what is one half-life older counting half."""
    borrowing: int = 0

    def average_at(self, now: float, half_life_seconds: float) -> float:
        left: float = 0.5 ** (max(0, now - self.since) / half_life_seconds)
        return self.borrowing + left * (self.average - self.borrowing)


class PastBorrowing(Record):
    """It gives the average at any later time, so it holds until the team borrows another amount."""

    version: int = Field(_VERSION, description="The version of this record's format.")
    since: str = ""
    average_mib: int = Field(0, description="What the team had borrowed on average until then.")
    borrowing_mib: int = Field(0, description="What it has borrowed since.")
    half_life_seconds: float = 0

    @classmethod
    def of(cls, spell: Spell, half_life_seconds: float) -> "PastBorrowing":
        return cls(
            since=datetime.fromtimestamp(int(spell.since), UTC).isoformat(),
            average_mib=round(spell.average / MIB),
            borrowing_mib=round(spell.borrowing / MIB),
            half_life_seconds=half_life_seconds,
        )

    @property
    def spell(self) -> Spell | None:
        """None if it makes no sense, or a later release has written it."""
        amounts = (self.average_mib, self.borrowing_mib)
        if self.version != _VERSION or not all(0 <= mib < _MOST_MIB for mib in amounts):
            return None
        try:
            since = datetime.fromisoformat(self.since).timestamp()
        except (ValueError, OverflowError):
            return None
        return Spell(since, self.average_mib * MIB, self.borrowing_mib * MIB)

    def average_at(self, now: float) -> float:
        """In bytes."""
        if (spell := self.spell) is None or not self.half_life_seconds > 0:
            return 0
        return spell.average_at(now, self.half_life_seconds)


def in_status(status: Mapping[str, Any] | None, field: str) -> PastBorrowing | None:
    """Of a status that may be wrong in any way."""
    try:
        return PastBorrowing.model_validate((status or {})[field])
    except (KeyError, TypeError, ValueError):
        return None
