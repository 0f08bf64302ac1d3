"""The selftest's table, and its verdict on the node."""

from collections.abc import Sequence

from dra_driver.selftest.cases import Result
from gpu_core.k8s.model import printable

_WIDTHS = (3, 18, 7, 18, 14)


def _line(*cells: str) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, (*_WIDTHS, 0), strict=True))
    return printable("  ".join(padded).rstrip())


HEADING = _line("GPU", "STRATEGY", "RESULT", "MEMORY", "THREADS", "NOTE")


def line(result: Result) -> str:
    """The columns have fixed widths, so that each line can be shown as soon as it is known."""
    figures = (result.outcome, result.memory, result.threads, result.note)
    return _line(str(result.gpu), result.strategy, *figures)


def verdict(results: Sequence[Result]) -> str | None:
    """Why the node is not proved, or None if it is."""
    outcomes = [result.outcome for result in results]
    if "FAIL" in outcomes:
        return f"{outcomes.count('FAIL')} of {len(outcomes)} checks failed"
    return None if "ok" in outcomes else "nothing could be tested"
