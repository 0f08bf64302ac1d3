"""Work that can be put down and taken up again.

A computation whose length depends on a tenant's input, or on the size of the cluster, is written
as a generator that yields after each short step. It stays a pure function, and its caller decides
when to let other work in, and when to give up.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]


def finish(steps: Steps[T]) -> T:
    """Runs all the steps at once, for a caller that keeps nobody waiting."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


class Job(Generic[T]):
    """Steps that are under way, and the time that they have taken so far."""

    result: T
    """Set once the job is done."""

    def __init__(self, steps: Steps[T], clock: Callable[[], float]) -> None:
        self._steps = steps
        self._clock = clock
        self.done = False
        self.seconds = 0.0

    def advance(self, seconds: float) -> float:
        """Takes steps until the job is done or these seconds have passed. Returns how many did."""
        started = self._clock()
        try:
            next(self._steps)
            while self._clock() - started < seconds:
                next(self._steps)
        except StopIteration as end:
            self.result, self.done = end.value, True
        spent = self._clock() - started
        self.seconds += spent
        return spent


def batches(items: Iterable[T], size: int = 128) -> Iterator[list[T]]:
    """For items that each take too little to be a step. They are copied first, so may change."""
    copied = list(items)
    return (copied[start : start + size] for start in range(0, len(copied), size))
