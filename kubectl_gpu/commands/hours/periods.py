"""The period of a report, as people write it."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime

from gpu_core.k8s import duration
from gpu_core.k8s.duration import DAY_SECONDS
from gpu_core.k8s.model import InputError, quoted

_MAX_DAYS = 3660


@dataclass(frozen=True)
class Period:
    """A stretch of time, in seconds since the epoch."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def days(self) -> list["Period"]:
        """It in parts of a day at most, so that no one query is large."""
        starts = (self.start + n * DAY_SECONDS for n in range(int(self.seconds // DAY_SECONDS) + 1))
        return [Period(s, min(self.end, s + DAY_SECONDS)) for s in starts if s < self.end]


def _moment(flag: str, given: str, now: float) -> float:
    text = given.strip()
    if text == "now":
        return now
    with contextlib.suppress(ValueError):
        return now - duration.parse(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError as error:
        raise InputError(
            f"{flag}: {quoted(given)} is not a time; write how long ago, as 90m, 12h, 7d or 2w, "
            "or a date, as 2026-03-01 or 2026-03-01T09:00+01:00"
        ) from error
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def read(since: str, until: str, now: float) -> Period:
    """Reads the two flags. A time with no zone is in UTC, and a period ends now at the latest."""
    period = Period(_moment("--since", since, now), min(now, _moment("--until", until, now)))
    if period.seconds < 1:
        raise InputError(f"--since {quoted(since)} has to be earlier than --until, and than now")
    if period.seconds > _MAX_DAYS * DAY_SECONDS or period.start < DAY_SECONDS:
        raise InputError(f"--since: a period has at most {_MAX_DAYS} days; choose a later time")
    return period
