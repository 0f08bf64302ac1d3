"""Tells a table's rows of totals from its nodes or pods.

Adding up to the rows above proves nothing, since a large node may. Nor does a name, which can be in any
language. So a row is a total only by two signs, and one that has a single sign is not guessed at.
"""

import enum
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_WORD = re.compile(
    r"(?<![^\W_])((sub|grand|sous|sotto)?tot(al|als|ale|ali|aux|ales|ais|aal|alt)|sum|sums|suma|soma"
    r"|somme|somma|summa|(zwischen|gesamt|teil|end)?(summe|ergebnis)|(ins)?gesamt|razem|celkem"
    r"|toplam|yhteensä|összesen|итого?|всего|всього|разом|overall|average|mean|median|moyenne"
    r"|promedio|mittelwert|durchschnitt)(?![^\W_])|[合小总總総][计計]|[합소총]계|平均",
    re.IGNORECASE,
)
_OBJECT_NAME = re.compile(r"[a-z0-9][-a-z0-9._/]*")


class Verdict(enum.Enum):
    """What a row is."""

    ITEM = enum.auto()
    TOTAL = enum.auto()
    UNCLEAR = enum.auto()


class Entry(NamedTuple):
    """A row, as far as it matters here."""

    amounts: tuple[int | None, ...]
    """In the columns that people add up. None where there is no number."""
    name: str | None
    """None if the table has no names."""
    others: tuple[str, ...]
    """Its remaining cells."""
    label: str
    """Its first cell with letters."""
    section: int
    """Blank rows, notes and headers divide a table into these."""


@dataclass(frozen=True)
class _Habits:
    """What at least half of a table's rows have in common."""

    filled: tuple[int, ...]
    has_object_names: bool
    has_numbered_names: bool
    labels: Counter[str]

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> "_Habits":
        half, names = len(entries) / 2, [entry.name or "" for entry in entries]
        columns = zip(*(entry.others for entry in entries), strict=True)
        return cls(
            tuple(n for n, cells in enumerate(columns) if sum(map(bool, cells)) >= half),
            sum(bool(_OBJECT_NAME.fullmatch(name)) for name in names) >= half,
            sum(bool(re.search("[0-9]", name)) for name in names) >= half,
            Counter(entry.label for entry in entries),
        )

    def is_thin(self, entry: Entry) -> bool:
        return None in entry.amounts or not all(entry.others[n] for n in self.filled)

    def is_misnamed(self, entry: Entry) -> bool:
        name = entry.name
        if name is None:
            return False
        return not name or (self.has_object_names and not _OBJECT_NAME.fullmatch(name))

    def is_unnumbered(self, entry: Entry) -> bool:
        return self.has_numbered_names and not re.search("[0-9]", entry.name or "")


def _by_word(entry: Entry, habits: _Habits, summed: int) -> Verdict | None:
    """None if it has no word for a total, or that seems to be part of a real name."""
    if not _WORD.search(entry.label):
        return None
    is_thin, is_name = habits.is_thin(entry), _OBJECT_NAME.fullmatch(entry.label)
    if _WORD.fullmatch(entry.label.strip(" :*=")):
        is_heading = not is_name and (is_thin or entry.name is not None)
        if summed > 1 or (summed and is_thin) or is_heading or None in entry.amounts:
            return Verdict.TOTAL
        return Verdict.UNCLEAR if is_thin or entry.label == entry.name else None
    if is_name:
        return None
    if summed > 1 or (summed and is_thin) or None in entry.amounts:
        return Verdict.TOTAL
    is_apart = habits.is_misnamed(entry) or habits.labels[entry.label] == 1
    return Verdict.UNCLEAR if is_apart and (is_thin or " " in entry.label) else None


def _judge(
    entry: Entry, habits: _Habits, summed: int, *, ends_section: bool, follows_a_total: bool
) -> Verdict:
    """`summed` is the number of rows to which its amounts add up, if they do."""
    if verdict := _by_word(entry, habits, summed):
        return verdict
    is_thin, is_misnamed = habits.is_thin(entry), habits.is_misnamed(entry)
    if summed and ((is_thin and is_misnamed) or (entry.name == "" and not entry.label)):
        # Equal neighbours are common, so the sum of one row says little.
        return Verdict.TOTAL if summed > 1 or follows_a_total else Verdict.UNCLEAR
    if summed > 1:
        if is_thin and not entry.label:
            return Verdict.TOTAL
        has_only_a_name = not habits.filled and (entry.name is None or habits.is_unnumbered(entry))
        if is_thin or is_misnamed or (has_only_a_name and (ends_section or entry.name)):
            return Verdict.UNCLEAR
    # It may be an average, or a total from before the last rows were added.
    is_apart = is_misnamed and habits.is_unnumbered(entry) and None not in entry.amounts
    return Verdict.UNCLEAR if is_apart and (is_thin or not entry.label) else Verdict.ITEM


def _adds_up(entry: Entry, sums: Sequence[int]) -> bool:
    pairs = zip(entry.amounts, sums, strict=True)
    return any(entry.amounts) and all(amount in (None, total) for amount, total in pairs)


def verdicts(entries: Sequence[Entry]) -> Iterator[Verdict]:
    """One for each entry, of which there is at least one."""
    habits = _Habits.of(entries)
    running = [(0,) * len(entries[0].amounts)]
    after_total = section_start = 0
    for number, entry in enumerate(entries):
        items = len(running) - 1
        if number and entry.section != entries[number - 1].section:
            section_start = items
        runs = {
            items - start: [a - b for a, b in zip(running[-1], running[start], strict=True)]
            for start in (0, after_total, section_start)
        }
        if not number:  # a total may also head its table
            below = zip(*(other.amounts for other in entries), strict=True)
            runs = {len(entries) - 1: [sum(filter(None, column[1:])) for column in below]}
        summed = max((rows for rows, sums in runs.items() if _adds_up(entry, sums)), default=0)
        is_last = number + 1 == len(entries) or entries[number + 1].section != entry.section
        verdict = _judge(
            entry, habits, summed, ends_section=is_last, follows_a_total=after_total > 0
        )
        yield verdict
        if verdict is Verdict.TOTAL:
            after_total = items
        else:
            pairs = zip(running[-1], entry.amounts, strict=True)
            running.append(tuple(total + (amount or 0) for total, amount in pairs))
