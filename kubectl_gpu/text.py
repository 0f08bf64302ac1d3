"""Terminal output. Everything that passes through here is escaped, since much of it is users' text."""

import io
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence

from gpu_core.k8s.model import printable

Row = Sequence[str] | str
"""Cells, or a line that stands outside the columns."""

_BAR_CELLS = 5
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "bold": 1}


def width() -> int:
    return shutil.get_terminal_size((80, 24)).columns


def say(line: str = "", colour: str = "") -> None:
    coloured = colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    encoding = sys.stdout.encoding or "utf-8"
    line = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    print(f"\x1b[{_COLOURS[colour]}m{line}\x1b[0m" if coloured else line)


def paragraph(text: str, prefix: str = "", colour: str = "") -> None:
    indent = " " * len(prefix)
    wrapper = textwrap.TextWrapper(
        width(), prefix, indent, break_long_words=False, break_on_hyphens=False
    )
    for line in wrapper.wrap(printable(text)):
        say(line, colour)


def note(message: str) -> None:
    """Tells the person, and not a program that reads the output, after all that was said so far."""
    sys.stdout.flush()
    print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def columns(rows: Sequence[Row]) -> list[str]:
    cells = [row for row in rows if not isinstance(row, str)]
    widths = [
        max(len(row[i]) for row in cells if i < len(row))
        for i in range(max(map(len, cells), default=0))
    ]
    return [
        row
        if isinstance(row, str)
        else "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=False)).rstrip()
        for row in rows
    ]


def table(rows: Sequence[Row]) -> None:
    for number, line in enumerate(columns(rows)):
        say(line, "red" if line.lstrip().startswith("!") else "" if number else "bold")


def figures(data: Mapping[str, object]) -> None:
    for line in columns([[f"{name.replace('_', ' ')}:", str(v)] for name, v in data.items()]):
        say(line)


def bar(fraction: float) -> str:
    """A small gauge: full only when nothing is left, and empty only when nothing is booked."""
    filled = _BAR_CELLS
    if fraction < 1:
        filled = min(_BAR_CELLS - 1, max(round(fraction * _BAR_CELLS), 1 if fraction > 0 else 0))
    return "#" * filled + "." * (_BAR_CELLS - filled)


def structured(data: object, output: str | None) -> bool:
    """Prints `data` if the output format is one for programs."""
    if output == "json":
        print(json.dumps(data, indent=2))
    elif output == "yaml":
        from ruamel.yaml import YAML

        writer, text = YAML(typ="safe"), io.StringIO()
        writer.default_flow_style = False
        writer.dump(json.loads(json.dumps(data)), text)
        print(text.getvalue(), end="")
    return output in ("json", "yaml")
