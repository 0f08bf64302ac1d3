"""The arithmetic of an allowance, for shares that may close whole devices to other teams."""

from typing import NamedTuple


class Extent(NamedTuple):
    """How far some shares reach, all in one unit."""

    charged: int = 0
    open: int = 0
    """The part of that which closes no device."""
    closed: int = 0
    """The devices that the rest closes, in full."""
    largest: int = 0
    """Of those."""

    def __bool__(self) -> bool:
        return self.in_full > 0

    @property
    def in_full(self) -> int:
        return max(self.charged, self.open + self.closed)

    def against(self, allowance: int) -> int:
        """An allowance covers as many closed devices as it would fill, rounded up."""
        rounding = -max(0, allowance - self.open) % self.largest if self.largest else 0
        return max(self.charged, self.open + self.closed - rounding)

    def beyond(self, allowance: int) -> "Extent":
        room = max(0, allowance - self.open)
        return self._without(allowance, room + (-room % self.largest if self.largest else 0))

    def strictly_beyond(self, allowance: int) -> "Extent":
        """For an allowance that is not rounded up."""
        return self._without(allowance, max(0, allowance - self.open))

    def _without(self, charged: int, closed: int) -> "Extent":
        return Extent(
            max(0, self.charged - charged),
            max(0, self.open - charged),
            max(0, self.closed - closed),
            self.largest,
        )

    def plus(self, other: "Extent") -> "Extent":
        return Extent(
            self.charged + other.charged,
            self.open + other.open,
            self.closed + other.closed,
            max(self.largest, other.largest),
        )

    def minus(self, part: "Extent") -> "Extent":
        closed = self.closed - part.closed
        largest = self.largest if closed else 0
        return Extent(self.charged - part.charged, self.open - part.open, closed, largest)
