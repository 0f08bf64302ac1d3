"""What guarantees of memory keep of a type, where together they have more than is spare.

Each may cover all that is spare, so several may cover GPUs that are guaranteed by type to another
team. When that team comes for them, they all give way in the same proportion. What cannot be
evicted does not give way, and leaves the others that much less.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence

from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.entitlements import Entitlements, room_under
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.teams import Team, Teams


class Rations:
    """Of one type, by the names of the levels for which it is short."""

    def __init__(
        self,
        teams: Teams,
        entitlements: Entitlements,
        gpu_type: str,
        staying: Callable[[Team], Cost],
        present: Callable[[Team], Cost],
        fixed: Counter[str | None],
    ) -> None:
        """`present` is a level's use with the pods that are slow to leave, which get no ration.

        `fixed` is as `Lending.kept_for_good` gives it.
        """
        self._teams = teams
        self._entitlements = entitlements
        self._type = gpu_type
        self._fixed = fixed
        self._rations: dict[str, int] = {}
        roots = [team for team in teams.budgeted.values() if team.above is None]
        self._staying, self._present = self._kept(roots, staying), self._kept(roots, present)
        self._divide(roots, entitlements.spare[gpu_type] - fixed[None], None)

    def __bool__(self) -> bool:
        return bool(self._rations)

    def applied_to(self, level: Team, guarantee: Guarantee) -> Guarantee:
        if (ration := self._rations.get(level.name)) is None:
            return guarantee
        most = min(ration, guarantee.spare[self._type])
        return dataclasses.replace(guarantee, spare={**guarantee.spare, self._type: most})

    def _kept(self, levels: Sequence[Team], used_by: Callable[[Team], Cost]) -> dict[str, int]:
        """What each could keep by its memory. A parent's idle GPUs are no cover for a child's."""
        kept: dict[str, int] = {}
        for level in levels:
            if level.guaranteed and (used := used_by(level)) is not FREE:
                below = self._teams.below(level)
                kept |= self._kept(below, used_by)
                own = self._entitlements.of(level).on_memory(used, self._type)
                own = max(0, own - self._fixed[level.name])
                kept[level.name] = max(own, sum(kept.get(child.name, 0) for child in below))
        return kept

    def _divide(self, levels: Sequence[Team], room: int | None, part: float | None) -> None:
        """`part` is what their parent keeps of its own, if that is rationed."""
        room = None if room is None else max(0, room)
        if room is not None and sum(self._present.get(level.name, 0) for level in levels) > room:
            staying = sum(self._staying.get(level.name, 0) for level in levels)
            part = min(1 if part is None else part, room / staying if staying else 1)
        for level in (level for level in levels if self._present.get(level.name)):
            fixed, under = self._fixed[level.name], room_under(level, self._type)
            if part is not None:
                self._rations[level.name] = fixed + int(part * self._staying.get(level.name, 0))
            self._divide(self._teams.below(level), under and under - fixed, part)
