"""What each team has borrowed over time."""

import math

from controller.scheduler.events import BudgetsChanged, Events, HistoryRead, UseChanged
from controller.scheduler.quota.accounts import Quota
from controller.scheduler.quota.teams import Team, Teams
from gpu_core.api.past_borrowing import PastBorrowing, Spell
from gpu_core.k8s.quantity import MIB

_READINGS_PER_HALF_LIFE = 8640
"""With a half-life of a day, the order goes by figures that are at most ten seconds old."""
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

    @property
    def next_reading_at(self) -> float:
        return self._read_at + self._half_life / _READINGS_PER_HALF_LIFE

    def _read_soon(self) -> None:
        self._read_at = -math.inf

    def advance(self, now: float) -> None:
        self._now = now
        if not self.is_kept or not (self._teams.budgeted or self._spells):
            return
        if not self._read_at <= now < self.next_reading_at:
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
        # Rounded, so that what has all but faded no longer goes before age.
        averages = {
            name: MIB * round(spell.average_at(self._now, self._half_life) / MIB)
            for name, spell in self._spells.items()
        }
        self._read_at, before, self._averages = self._now, self._averages, averages
        if averages != before:
            self._events.publish(HistoryRead())

    def record(self, level: Team, stored: PastBorrowing | None) -> PastBorrowing | None:
        """What its budget's status should have. That is `stored` for as long as it is near enough."""
        if (spell := self._spells.get(level.name)) is None:
            return None
        wanted = PastBorrowing.of(spell, self._half_life)
        if stored is None or stored.spell is None or stored.half_life_seconds != self._half_life:
            return wanted
        if stored.borrowing_mib != wanted.borrowing_mib:
            return wanted
        average = spell.average_at(self._now, self._half_life)
        leeway = _TOLERANCE * max(average, spell.borrowing, MIB / _TOLERANCE)
        return stored if abs(stored.average_at(self._now) - average) <= leeway else wanted

    def restore(self, level: Team, stored: PastBorrowing | None, now: float) -> None:
        """Takes over what an earlier leader has published. Its borrowing counts as having gone on."""
        if self.is_kept and stored and (spell := stored.spell):
            self._spells[level.name] = spell._replace(since=min(spell.since, now))
            self._read_soon()

    def shift(self, seconds: float) -> None:
        """For a wall clock that has been set."""
        self._spells = {n: s._replace(since=s.since + seconds) for n, s in self._spells.items()}
        self._now += seconds
        self._read_soon()
