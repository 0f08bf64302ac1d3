"""By when a workload within its team's guarantee has to start, and so borrowers have to be gone."""

import math
from collections.abc import Collection
from typing import NamedTuple

from controller.scheduler.events import DeadlinesChanged, Events

_LONGEST_MARGIN_SECONDS = 30
# About what a kubelet takes from killing one pod to running the next.
_KUBELET_SECONDS = 5
# A wait that is broken for less than this goes on. A new leader takes a moment to queue the pods.
_GAP_SECONDS = 10


class Deadline(NamedTuple):
    """The moment by which a workload is to start, and the two steps that lead up to it."""

    at: float
    margin: float

    @property
    def protections_end(self) -> float:
        """From now on nothing keeps a borrower's pod. It still has one margin in which to stop."""
        return self.at - 2 * self.margin

    def free_by(self, now: float) -> float:
        """When its room has to be free, so that it has one margin in which to start."""
        return max(self.at - self.margin, now + self.margin)

    def later(self, seconds: float) -> "Deadline":
        return Deadline(self.at + seconds, self.margin)


class _Wait(NamedTuple):
    since: float
    ended_at: float = math.inf
    trusts_pods: bool = True
    """False once the clock has been set, so that pods' own times are of no use."""


class Deadlines:
    """Since when each team has had a workload within its guarantee waiting.

    A workload's time runs from then, or from its own creation if that is later. So one that has
    long waited to borrow takes nobody by surprise when it comes to be guaranteed.
    """

    def __init__(self, seconds: float, events: Events) -> None:
        self._seconds = seconds
        self._events = events
        self._waits: dict[str, _Wait] = {}

    @property
    def is_idle(self) -> bool:
        return all(wait.ended_at < math.inf for wait in self._waits.values())

    def since(self, team: str) -> float | None:
        wait = self._waits.get(team)
        return wait.since if wait and wait.ended_at == math.inf else None

    def of(self, team: str, created_at: float, now: float) -> Deadline:
        """For a workload within this team's guarantee."""
        wait = self._waits.get(team)
        if wait is None or now > wait.ended_at + _GAP_SECONDS:
            return self.from_now(now)
        is_later = wait.trusts_pods and wait.since < created_at <= now
        return self.from_now(created_at if is_later else wait.since)

    def from_now(self, now: float) -> Deadline:
        margin = max(self._seconds / 10, min(_KUBELET_SECONDS, self._seconds / 4))
        return Deadline(now + self._seconds, min(_LONGEST_MARGIN_SECONDS, margin))

    def follow(self, waiting: Collection[str], now: float) -> None:
        """Takes the teams that have such a workload now."""
        before = {team for team in self._waits if self.since(team) is not None}
        known = {t: w for t, w in self._waits.items() if now <= w.ended_at + _GAP_SECONDS}
        self._waits = {t: w._replace(ended_at=min(w.ended_at, now)) for t, w in known.items()}
        for team in waiting:
            self._waits[team] = known.get(team, _Wait(now))._replace(ended_at=math.inf)
        if before != set(waiting):
            self._events.publish(DeadlinesChanged())

    def restore(self, team: str, since: float, now: float) -> None:
        """Takes over what an earlier leader has published."""
        self._waits[team] = _Wait(min(since, now))

    def shift(self, seconds: float) -> None:
        for team, wait in self._waits.items():
            self._waits[team] = _Wait(wait.since + seconds, wait.ended_at + seconds, False)
        self._events.publish(DeadlinesChanged())
