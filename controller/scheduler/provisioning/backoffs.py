"""Pauses asking for nodes where new ones have not helped, for longer each time."""

from collections.abc import Hashable
from typing import NamedTuple

_FIRST_PAUSE_SECONDS = 60
_GROWTH = 4
_LONGEST_PAUSE_SECONDS = 24 * 3600


class ProvisioningBackoff(NamedTuple):
    """The pause after a new node has not helped."""

    cause: str
    until: float
    pause_seconds: float


class ProvisioningBackoffs:
    """The backoffs, by subject: a shape's name, a workload, or a workload or tenant with a shape.

    After its pause a subject is on probation, until it succeeds or a day has passed.
    """

    def __init__(self) -> None:
        self._by_subject: dict[Hashable, ProvisioningBackoff] = {}

    def get(self, subject: Hashable) -> ProvisioningBackoff | None:
        return self._by_subject.get(subject)

    def note(self, subject: Hashable, cause: str, now: float) -> None:
        """Those that come during a pause had one cause with it, and count as one."""
        before = self.get(subject)
        if before is None or before.until <= now:
            seconds = before.pause_seconds * _GROWTH if before else _FIRST_PAUSE_SECONDS
            seconds = min(seconds, _LONGEST_PAUSE_SECONDS)
            self._by_subject[subject] = ProvisioningBackoff(cause, now + seconds, seconds)

    def clear(self, subject: Hashable) -> None:
        self._by_subject.pop(subject, None)

    def forget_old(self, now: float) -> None:
        self._by_subject = {
            subject: backoff
            for subject, backoff in self._by_subject.items()
            if now < backoff.until + _LONGEST_PAUSE_SECONDS
        }
