"""Why a guarantee cannot be met, whoever borrows."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from controller.scheduler.quota.teams import Team, gpus_text, guaranteed_to
from gpu_core.api.budget import KIND, PARTS_PER_GPU, quantity_of


class Shortfall(NamedTuple):
    """The reason and the message of a budget's condition."""

    reason: str
    message: str


class Shortfalls:
    """Compares all budgets with the usable GPUs."""

    def __init__(self, teams: Iterable[Team], gpus: Mapping[tuple[str, int], int]) -> None:
        """`gpus` counts the usable ones by type and size."""
        self._memory, self._gpus = guaranteed_to(team for team in teams if team.above is None)
        self._usable, self._bytes = Counter[str](), Counter[str]()
        for (name, size), count in gpus.items():
            self._usable[name] += count * PARTS_PER_GPU
            self._bytes[name] += count * size

    def of(self, team: Team) -> Shortfall | None:
        if message := self._overcommitted(team):
            return Shortfall("Overcommitted", message)
        for limited in team.limited:
            if message := self._beyond_limit(team, limited):
                where = "" if limited is team else f"in {KIND} {limited.name}, "
                return Shortfall("BeyondLimit", f"{where}{message}")
        return None

    def _memory_of(self, gpus: Mapping[str, int]) -> int:
        """Of as many of these as are usable."""
        usable = self._usable.items()
        return sum(self._bytes[name] * min(n, gpus.get(name, 0)) // n for name, n in usable if n)

    def _overcommitted(self, team: Team) -> str | None:
        for name in team.guaranteed_gpus:
            if self._gpus[name] > self._usable[name]:
                return (
                    f"all budgets together guarantee {gpus_text(self._gpus[name])} {name}, and the "
                    f"cluster has {gpus_text(self._usable[name])} usable; lower some, or add GPUs"
                )
        spare = self._memory_of(self._usable - self._gpus)
        if not team.guaranteed or self._memory <= spare:
            return None
        which = " that are not guaranteed by type" if self._gpus else ""
        return (
            f"all budgets together guarantee {quantity_of(self._memory)}, and the usable GPUs"
            f"{which} have {quantity_of(spare)}; lower some, or add GPUs"
        )

    def _beyond_limit(self, team: Team, limited: Team) -> str | None:
        """`limited` is the team or an ancestor, whose guarantee includes the team's."""
        remedy, own = "raise that, or lower the guarantee", limited.guaranteed_gpus
        for name in team.guaranteed_gpus:
            if own[name] > (most := limited.gpu_limits.get(name, own[name])):
                return (
                    f"{gpus_text(own[name])} {name} are guaranteed, and spec.limit.gpus allows "
                    f"only {gpus_text(most)}; {remedy}"
                )
        total = limited.guaranteed + self._memory_of(own)
        is_guaranteed = team.guaranteed or team.guaranteed_gpus
        if is_guaranteed and limited.limit is not None and total > limited.limit:
            return (
                f"what is guaranteed adds up to {quantity_of(total)}, and spec.limit.memory is "
                f"{quantity_of(limited.limit)}; {remedy}"
            )
        allowed = dict(self._usable - self._gpus)
        for name, most in limited.gpu_limits.items():
            allowed[name] = min(allowed.get(name, 0), max(0, most - own.get(name, 0)))
        if team.guaranteed and limited.guaranteed > (memory := self._memory_of(allowed)):
            which = " that are not guaranteed by type" if self._gpus else ""
            return (
                f"spec.guaranteed.memory is {quantity_of(limited.guaranteed)}, and spec.limit.gpus "
                f"allows only {quantity_of(memory)} of the usable GPUs{which}; {remedy}"
            )
        return None
