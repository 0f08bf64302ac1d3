"""Every kind of time, read through one object so that tests can stage it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True)
class Clock:
    """The three kinds of time that decisions depend on."""

    now: Callable[[], float] = time.monotonic
    """Seconds for timers. They pass as the event loop's do."""
    wall: Callable[[], datetime] = lambda: datetime.now(UTC)
    """For comparing with the timestamps in objects."""
    cpu: Callable[[], float] = time.thread_time
    """Seconds of work done. Limits use it, so that a busy machine makes nobody look costly."""

    def seconds(self) -> float:
        """The wall clock, in seconds since the epoch."""
        return self.wall().timestamp()
