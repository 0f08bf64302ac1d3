"""A team's use against its guarantee, as one bar for memory and one for each type that it is guaranteed."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_core.api.budget import TeamFigures
from gpu_core.k8s.quantity import stored_quantity


class BudgetBar(NamedTuple):
    """In bytes, or for a type in GPUs."""

    gpu_type: str
    """Empty for memory."""
    within: float
    borrowed: float
    guaranteed: float | None
    """None where no one line marks it, as part of it is by type."""


def _amount(text: str | None) -> float:
    return float(stored_quantity(text or "0"))


def _of_memory(team: TeamFigures) -> BudgetBar:
    used, borrowed = _amount(team.used.memory), _amount(team.borrowed.memory)
    if team.guaranteed.gpus:
        return BudgetBar("", max(0, used - borrowed), borrowed, None)
    # Closed GPUs can make it borrow while it uses less than it is guaranteed.
    guaranteed = _amount(team.guaranteed.memory)
    return BudgetBar("", guaranteed if borrowed else min(used, guaranteed), borrowed, guaranteed)


def bars_of(team: TeamFigures) -> list[BudgetBar]:
    """None while its use is unknown."""
    if team.used.memory is None:
        return []
    bars = []
    for name, count in (team.guaranteed.gpus or {}).items():
        used, borrowed = (_amount((a.gpus or {}).get(name)) for a in (team.used, team.borrowed))
        bars.append(BudgetBar(name, max(0, used - borrowed), borrowed, _amount(count)))
    named = {bar.gpu_type for bar in bars}
    has_more = _amount(team.guaranteed.memory) or (team.used.gpus or {}).keys() - named
    return [*bars, _of_memory(team)] if has_more or not bars else bars


def scales_of(bars: Iterable[BudgetBar]) -> dict[str, float]:
    """One for memory and one for each type, so that teams can be compared."""
    found: dict[str, float] = {}
    for bar in bars:
        longest = 1.25 * max(1, bar.within + bar.borrowed, bar.guaranteed or 0)
        found[bar.gpu_type] = max(found.get(bar.gpu_type, 0), longest)
    return found
