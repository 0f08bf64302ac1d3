"""What other teams are left with once they have lost some victims, and whether those were borrowed.

A pod that is being deleted counts for its team until it has gone. Still, it never makes the pods
that run into borrowers: it is the one that has to give way.
"""

from collections.abc import Callable, Collection, Sequence

from controller.scheduler.forecast import Forecast
from controller.scheduler.preemption.victims import Loss, Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.guarantees import Guarantee
from controller.scheduler.quota.teams import Team

TypesOf = Callable[[Victim], Collection[str]]
"""Of which types a victim has to have borrowed. With none, any will do."""


def _freed(forecast: Forecast, victim: Victim, gone: Sequence[Victim]) -> Cost:
    """A closed device is freed by the last of its victims."""
    if not victim.cost.closed.charged:
        return victim.cost
    freed = FREE
    for node in filter(None, map(forecast.snapshot.node, {spot.node for spot in victim.spots})):
        others = (other for other in gone if other is not victim)
        before = node.minus(spot for other in others for spot in other.on(node.name))
        freed += sum(costs.between(before.minus(victim.on(node.name)), before).values(), FREE)
    return freed


def _are_lent(
    guarantee: Guarantee,
    forecast: Forecast,
    left: Cost,
    victims: Sequence[Victim],
    types_of: TypesOf,
) -> bool:
    """Whether the team would still be borrowing with any one of the victims back."""
    by_types: dict[frozenset[str], bool] = {}
    for victim in reversed(victims):
        if (types := frozenset(types_of(victim))) not in by_types:
            by_types[types] = guarantee.lends(left, types)
            if by_types[types] and not guarantee.spare:
                return True
        if not (
            by_types[types] or guarantee.lends(left + _freed(forecast, victim, victims), types)
        ):
            return False
    return True


class Losses:
    """Adds up the losses of teams' levels."""

    def __init__(self, forecast: Forecast, settled: Forecast) -> None:
        """`settled` is also without the pods that are being deleted too slowly to be waited for."""
        self._forecast = forecast
        self._settled = settled

    def plus(self, level: Team, shared_levels: int, loss: Loss | None, victim: Victim) -> Loss:
        loss = loss or Loss(level, shared_levels, self._settled.used_by(level))
        if victim.is_terminating:
            return loss._replace(terminating=(*loss.terminating, victim))
        left = loss.left - _freed(self._settled, victim, loss.running)
        return Loss(level, shared_levels, left, (*loss.running, victim), loss.terminating)

    def is_all_lent(self, loss: Loss, guarantee: Guarantee, types_of: TypesOf) -> bool:
        if not _are_lent(guarantee, self._settled, loss.left, loss.running, types_of):
            return False
        if not loss.terminating:
            return True
        left = loss.left + self._forecast.used_by(loss.level) - self._settled.used_by(loss.level)
        for count, victim in enumerate(loss.terminating):
            left -= _freed(self._forecast, victim, loss.terminating[:count])
        return _are_lent(guarantee, self._forecast, left, loss.terminating, types_of)
