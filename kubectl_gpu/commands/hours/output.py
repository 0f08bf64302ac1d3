"""A report as a table, as JSON or YAML, or as CSV."""

import csv
import sys
from datetime import UTC, datetime

from gpu_core.k8s.model import printable
from kubectl_gpu import text
from kubectl_gpu.commands.hours.periods import Period
from kubectl_gpu.commands.hours.rows import Figures, Table
from kubectl_gpu.views.gpus import short_model

_HEADINGS = {
    "heldHours": "HELD",
    "guaranteedHours": "GUARANTEED",
    "borrowedHours": "BORROWED",
    "usedHours": "USED",
    "idleHours": "IDLE",
    "unmeasuredHours": "UNMEASURED",
    "cost": "COST",
    "idleCost": "IDLE COST",
    "lostHours": "FAULTY",
    "suspendedHours": "SUSPENDED",
    "wonBackHours": "WON BACK",
}
_DIGITS = 6


def _data(figures: Figures, table: Table) -> dict[str, float | None]:
    amounts = {"heldHours": figures.held, "usedHours": figures.used, "idleHours": figures.idle}
    amounts["unmeasuredHours"] = figures.unmeasured
    if table.has_prices:
        amounts |= {"cost": figures.cost, "idleCost": figures.idle_cost}
    amounts["lostHours"] = figures.lost
    amounts |= {"suspendedHours": figures.suspended, "wonBackHours": figures.won_back}
    amounts |= {"guaranteedHours": figures.guaranteed, "borrowedHours": figures.borrowed}
    return {name: None if n is None else round(n, _DIGITS) for name, n in amounts.items()}


def stamp(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _as_text(name: str) -> str:
    """Makes a name safe for CSV: a spreadsheet would run a cell that begins as a formula does."""
    cell = printable(name).replace(";", " ")  # in some languages, it ends a cell at a semicolon
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_csv(table: Table) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*table.keys, *_data(table.total, table)])
    for names, figures in table.rows.items():
        amounts = _data(figures, table).values()
        cells = ("" if amount is None else f"{amount:.{_DIGITS}f}" for amount in amounts)
        writer.writerow([*map(_as_text, names), *cells])


def _columns(figures: Figures, table: Table) -> dict[str, float | None]:
    """The table is wide as it is, so it tells of suspending only where there has been some."""
    unused = () if table.total.suspended else ("suspendedHours", "wonBackHours")
    data = _data(figures, table)
    return {name: data[name] for name in _HEADINGS if name in data and name not in unused}


def _cells(figures: Figures, table: Table) -> list[str]:
    digits = 2 if table.total.held >= 1 else 4
    return ["?" if n is None else f"{n:.{digits}f}" for n in _columns(figures, table).values()]


def _label(key: str, name: str) -> str:
    if key == "model":
        return short_model(name)
    return name or ("(unknown)" if key == "user" else "(no budget)")


def _write_table(table: Table, period: Period) -> None:
    text.say(f"GPU-hours from {stamp(period.start)} to {stamp(period.end)}")
    heading = [*map(str.upper, table.keys), *(_HEADINGS[k] for k in _columns(table.total, table))]
    rows = (
        [*map(_label, table.keys, names), *_cells(figures, table)]
        for names, figures in table.rows.items()
    )
    total = ["Total", *[""] * (len(table.keys) - 1), *_cells(table.total, table)]
    text.table([heading, *rows, total])


def show(table: Table, period: Period, covered_seconds: float, form: str | None) -> None:
    data = {
        "since": stamp(period.start),
        "until": stamp(period.end),
        "coveredSeconds": round(covered_seconds),
        "items": [
            dict(zip(table.keys, names, strict=True)) | _data(figures, table)
            for names, figures in table.rows.items()
        ],
        "total": _data(table.total, table),
    }
    if form == "csv":
        _write_csv(table)
    elif not text.structured(data, form):
        _write_table(table, period)
