"""Reads a table as a spreadsheet saves it, and says which lines it leaves out."""

import csv
import difflib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpu_core.k8s.model import InputError, printable, quoted, some
from kubectl_gpu.commands.convert.documents import decode
from kubectl_gpu.commands.simulate import numbers, totals
from kubectl_gpu.commands.simulate.numbers import Notation
from kubectl_gpu.commands.simulate.totals import Entry, Verdict

Note = Callable[[str], None]

_MAX_BYTES = 256 * 2**20
_MAX_ROWS_ABOVE_HEADER = 100
_MAX_NAMED_LINES = 10
_DELIMITERS = ",;\t|"
# What other schedulers' exports call these columns.
_ALSO = {
    "max_runtime": "maxruntime|timelimit|walltime|maxtime|deadline",
    "namespace": "namespace|account|queue|project|team",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Columns(NamedTuple):
    """Those that are read from a table."""

    amounts: tuple[str, ...]
    """Required, and what people add up."""
    times: tuple[str, ...] = ()
    """Required too."""
    optional: tuple[str, ...] = ()

    @property
    def required(self) -> tuple[str, ...]:
        return self.amounts + self.times


@dataclass(frozen=True)
class Row:
    """One node or pod."""

    file: str
    line: int
    cells: Mapping[str, str]
    notation: Notation

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str, most: int = 2**50) -> int:
        text = self.text(column)
        try:
            if (value := self.notation.whole(text)) > most:
                raise ValueError(f"is more than {most}")
        except ValueError as error:
            problem = f"{quoted(text)} {error}" if text else "is empty; write a whole number"
            raise InputError(f"{self.where}: {column}: {problem}") from error
        return value


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def shown(self) -> str:
        return quoted(", ".join(filter(None, self.cells)))


def tell_left_out(file: str, lines: Sequence[int], why: str, note: Note) -> None:
    if lines:
        listed = some([str(line) for line in lines], _MAX_NAMED_LINES)
        note(f"{file}: left out {why}: line{'s' if len(lines) > 1 else ''} {listed}")


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _lines(text: str, delimiter: str, file: str, *, strict: bool = True) -> Iterator[_Line]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    number = 1
    try:
        for cells in reader:
            yield _Line(number, [cell.strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}:{number}: not valid CSV: {error}; check its quotes") from error


def _missing(line: _Line, columns: Columns) -> list[str]:
    keys = set(map(_key, line.cells))
    return [column for column in columns.required if _key(column) not in keys]


def _find_header(text: str, file: str, columns: Columns) -> tuple[str, _Line]:
    """With the delimiter that makes it one."""
    candidates = (
        (delimiter, line)
        for delimiter in _DELIMITERS
        for line in itertools.islice(
            _lines(text, delimiter, file, strict=False), _MAX_ROWS_ABOVE_HEADER + 1
        )
    )
    delimiter, line = min(
        candidates, key=lambda found: len(_missing(found[1], columns)), default=("", _Line(1, []))
    )
    if missing := _missing(line, columns):
        where = f"{file}:{line.number}" if len(missing) < len(columns.required) else file
        raise InputError(
            f"{where} has no column {missing[0]}; the header must name {', '.join(columns.required)}"
        )
    return delimiter, line


def _positions(header: _Line, file: str, columns: Columns, note: Note) -> dict[str, int]:
    known = {_key(column): column for column in (*columns.required, *columns.optional)}
    keys, found = list(map(_key, header.cells)), dict[str, int]()
    absent = [key for key in known if key not in keys]
    for position, (heading, key) in enumerate(zip(header.cells, keys, strict=True)):
        if key in known and found.setdefault(known[key], position) != position:
            raise InputError(f"{file}:{header.number}: two columns are {known[key]}; delete one")
        like = [other for other in absent if re.search(_ALSO.get(known[other], other), key)]
        if key not in known and (like := like or difflib.get_close_matches(key, absent, 1, 0.7)):
            note(
                f"{file}:{header.number}: the column {quoted(heading)} is not read; "
                f"rename it if it is {known[like[0]]}"
            )
    return found


def _is_note(line: _Line, required: Sequence[int]) -> bool:
    """Words, which their commas may have split, and no number where a row has one."""
    filled = [position for position, cell in enumerate(line.cells) if cell]
    cells = [line.cells[position] for position in required if position in filled]
    if len(cells) == len(required) or any(map(numbers.is_number, cells)):
        return False
    return filled[-1] - filled[0] < len(filled)


def _body(
    lines: Iterator[_Line], header: _Line, file: str, columns: Columns, required: Sequence[int]
) -> Iterator[tuple[_Line, str]]:
    """Each line, with why it is no row of the table. A row is made as wide as the header."""
    width, keys = len(header.cells), list(map(_key, header.cells))
    for line in lines:
        if not any(line.cells) or line.number == header.number:
            yield _Line(line.number, []), "blank"
        elif line.number < header.number:
            yield line, "above the header"
        elif not any(map(str.isdecimal, line.cells)) and not _missing(line, columns):
            if any(a != _key(b) for a, b in itertools.zip_longest(keys, line.cells, fillvalue="")):
                raise InputError(
                    f"{file}:{line.number}: this header differs from that in line {header.number}; "
                    "give both tables the same columns in the same order"
                )
            yield line, "the header again"
        elif _is_note(line, required):
            yield line, "a note, with no amounts"
        elif any(line.cells[width:]):
            raise InputError(
                f"{file}:{line.number}: has more cells than the header in line {header.number}; "
                "put a number or a text that has a comma in quotes"
            )
        else:
            yield _Line(line.number, (line.cells + [""] * width)[:width]), ""


def _amount(text: str, notation: Notation) -> int | None:
    try:
        return notation.whole(text)
    except ValueError:
        return None


def _entries(
    rows: Sequence[tuple[_Line, int]], at: Mapping[str, int], columns: Columns, notation: Notation
) -> list[Entry]:
    amounts, width = [at[column] for column in columns.amounts], len(rows[0][0].cells)
    unread = (position for position in range(width) if position not in at.values())
    mostly_filled = (n for n in unread if 2 * sum(bool(r.cells[n]) for r, _ in rows) >= len(rows))
    name = next(mostly_filled, None)
    others = [position for position in range(width) if position not in (*amounts, name)]
    return [
        Entry(
            tuple(_amount(cells[position], notation) for position in amounts),
            None if name is None else cells[name],
            tuple(cells[position] for position in others),
            next((c for c in cells if any(map(str.isalpha, c)) and not numbers.is_number(c)), ""),
            section,
        )
        for (_, cells), section in rows
    ]


def _text_of(path: Path, file: str) -> str:
    with path.open("rb") as opened:
        data = opened.read(_MAX_BYTES + 1)
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{file} is a workbook, such as .xlsx, and not text; save it as CSV UTF-8")
    return decode(data, file, _MAX_BYTES)


def read(path: Path, columns: Columns, note: Note) -> list[Row]:
    """Raises InputError for a line that may or may not belong to the table."""
    file = printable(str(path))
    text = _text_of(path, file)
    delimiter, header = _find_header(text, file, columns)
    at = _positions(header, file, columns, note)
    required = [at[column] for column in columns.required]
    found, left_out, section = list[tuple[_Line, int]](), list[tuple[_Line, str]](), 0
    for line, why in _body(_lines(text, delimiter, file), header, file, columns, required):
        if why:
            section += 1
            left_out += [(line, why)] if line.cells else []
        else:
            found.append((line, section))
    notation = Notation.of(line.cells[at[c]] for line, _ in found for c in columns.amounts)
    verdicts = totals.verdicts(_entries(found, at, columns, notation)) if found else ()
    rows: list[Row] = []
    for (line, _), verdict in zip(found, verdicts, strict=True):
        if (
            verdict is not Verdict.TOTAL
            and not rows
            and not any(map(numbers.is_number, line.cells))
        ):
            raise InputError(
                f"{file}:{line.number}: {line.shown()} has no number; if it gives units, see that "
                "they are those of the header, and delete it"
            )
        if verdict is Verdict.UNCLEAR:
            raise InputError(
                f"{file}:{line.number}: {line.shown()} may be a row of totals; delete it if it is, "
                "or else fill it in like the others, with a name such as item-1 in a column `name`"
            )
        if verdict is Verdict.TOTAL:
            left_out.append((line, "a row of totals"))
        else:
            rows.append(Row(file, line.number, {c: line.cells[n] for c, n in at.items()}, notation))
    left_out.sort()
    for line, why in left_out[:_MAX_NAMED_LINES]:
        note(f"{file}:{line.number}: left out, as it is {why}: {line.shown()}")
    rest = [line.number for line, _ in left_out[_MAX_NAMED_LINES:]]
    tell_left_out(file, rest, "more titles, notes and totals", note)
    return rows
