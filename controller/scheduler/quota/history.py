"""What each team has borrowed over time."""

import math
from collections.abc import Mapping
from typing import Any

from controller.scheduler.events import BudgetsChanged, Events, HistoryRead, UseChanged
from controller.scheduler.quota.accounts import Quota
from controller.scheduler.quota.teams import Team, Teams
from gpu_core.api import past_borrowing
from gpu_core.api.past_borrowing import PastBorrowing, Spell
from gpu_core.k8s.quantity import MIB

_READINGS_PER_HALF_LIFE = 8640
"""With a half-life of a day, the order goes by figures that are at most ten seconds old."""
_LOOKS_PER_HALF_LIFE = 288
_TOLERANCE = 0.01


class History:
    """The average that each of the teams' levels has borrowed, with older borrowing fading.

    It has no clock. What a level borrows at one call of `advance` counts until the next.
    """

    def __init__(
        self, half_life_seconds: float, teams: Teams, quota: Quota, events: Events
    ) -> None:
        """A half-life of 0 keeps no history."""
        self._half_life = half_life_seconds
        self._teams = teams
        self._quota = quota
        self._events = events
        self._spells: dict[str, Spell] = {}
        self._records: dict[str, PastBorrowing] = {}
        self._averages: dict[str, int] = {}
        """At the last reading. So all are of one moment, and the order does not change unseen."""
        self._now = self._read_at = -math.inf
        self._changed: set[str] = set()
        if half_life_seconds > 0:
            events.subscribe(UseChanged, lambda change: self._changed.add(change.team))
            events.subscribe(BudgetsChanged, lambda _: self._read_soon())

    def of(self, level: Team) -> int:
        """In bytes."""
        return self._averages.get(level.name, 0)

    def added_by(self, memory: int, seconds: float) -> float:
        """What borrowing so much, for so long, adds to an average."""
        return Spell(borrowing=memory).average_at(seconds, self._half_life) if self.is_kept else 0

    @property
    def is_kept(self) -> bool:
        return self._half_life > 0

    def next_look(self, now: float) -> float:
        """When what goes by these figures is worth another look, if nothing else has changed."""
        return now + self._half_life / _LOOKS_PER_HALF_LIFE if self._spells else math.inf

    def _read_soon(self) -> None:
        self._read_at = -math.inf

    def advance(self, now: float) -> None:
        self._now = now
        if not self.is_kept or now == -math.inf or not (self._teams.budgeted or self._spells):
            return
        if not self._read_at <= now < self._read_at + self._half_life / _READINGS_PER_HALF_LIFE:
            self._read()
        while self._changed:
            for level in self._teams.named(self._changed.pop()).levels:
                self._follow(level)

    def _borrowed(self, level: Team) -> int:
        """A budget that cannot be read has no known guarantee to measure against."""
        return 0 if level.problem else self._quota.of_subtree(level).borrowed()

    def _follow(self, level: Team) -> None:
        spell, borrowing = self._spells.get(level.name, Spell()), self._borrowed(level)
        if borrowing != spell.borrowing:
            average = spell.average_at(self._now, self._half_life)
            self._spells[level.name] = Spell(self._now, average, borrowing)

    def _read(self) -> None:
        levels = {own.name: own for team in self._teams.all() for own in (team, team.levels[-1])}
        for name in self._quota.used_by_team().keys() | self._spells.keys():
            if name in levels:
                self._follow(levels[name])
        self._spells = {name: spell for name, spell in self._spells.items() if name in levels}
        self._records = {name: kept for name, kept in self._records.items() if name in levels}
        # Rounded, so that what has all but faded no longer goes before age.
        averages = {
            name: MIB * round(spell.average_at(self._now, self._half_life) / MIB)
            for name, spell in self._spells.items()
        }
        self._read_at, before, self._averages = self._now, self._averages, averages
        if averages != before:
            self._events.publish(HistoryRead())

    def record(self, level: Team) -> PastBorrowing | None:
        """For its budget's status. It stays the same while it is near enough, to save writes."""
        self.advance(self._now)
        if (spell := self._spells.get(level.name)) is None:
            return None
        known, wanted = self._records.get(level.name), PastBorrowing.of(spell, self._half_life)
        average = spell.average_at(self._now, self._half_life)
        leeway = max(MIB, _TOLERANCE * average)
        if (
            known is None
            or known.borrowing_mib != wanted.borrowing_mib
            or known.half_life_seconds != wanted.half_life_seconds
            or abs(known.average_at(self._now) - average) > leeway
        ):
            self._records[level.name] = wanted
        return self._records[level.name]

    def restore(self, team: Team, status: Mapping[str, Any] | None, now: float) -> None:
        """Takes over what an earlier leader has published. Its borrowing counts as having gone on."""
        self._now = now
        self._read_soon()
        fields = {team.levels[-1].name: "ownPastBorrowing"} | {team.name: "pastBorrowing"}
        for name, field in fields.items() if self.is_kept else ():
            if (stored := past_borrowing.in_status(status, field)) and (spell := stored.spell):
                self._spells[name] = spell._replace(since=min(spell.since, now))
                if spell.since <= now:
                    self._records[name] = stored

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        self._spells = {n: s._replace(since=s.since + seconds) for n, s in self._spells.items()}
        self._records = {}
        self._now += seconds
        self._read_soon()
