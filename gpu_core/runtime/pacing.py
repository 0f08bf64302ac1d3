"""Runs long work on the event loop without holding the loop up."""

import math
from collections.abc import Callable

import anyio
import anyio.lowlevel

from gpu_core.runtime.steps import Job, Steps, T

# Most jobs end within this, and never wait.
_FIRST_SLICE_SECONDS = 0.002
# A real pause. Merely yielding would put a whole slice between any two turns of the loop, and one
# request takes dozens of turns.
_REST_SECONDS = 0.001


class OverLimitError(Exception):
    """The job has had all the time that it may take."""


class Pacer:
    """Runs jobs in slices. They take turns, so that many slow the loop no more than one does."""

    def __init__(self, clock: Callable[[], float], slice_seconds: float = 0.005) -> None:
        self._clock = clock
        self._slice_seconds = slice_seconds
        self._turn = anyio.Lock(fast_acquire=True)
        self._rested_at = clock()

    async def breathe(self) -> None:
        """For a loop that may never have to wait, such as one over a backlog of watch events."""
        if self._clock() - self._rested_at > self._slice_seconds:
            await anyio.lowlevel.checkpoint()
            self._rested_at = self._clock()

    async def run(self, steps: Steps[T], limit_seconds: float = math.inf) -> T:
        job = Job(steps, self._clock)
        job.advance(_FIRST_SLICE_SECONDS)
        while not job.done:
            if job.seconds > limit_seconds:
                raise OverLimitError
            async with self._turn:
                await anyio.sleep(_REST_SECONDS)
                job.advance(self._slice_seconds)
        return job.result
