"""What other teams are left with once they have lost some victims, and whether those were borrowed.

A pod that is being deleted counts for its team until it has gone. Still, it never makes the pods
that run into borrowers: it is the one that has to give way.
"""

from collections.abc import Sequence

from controller.scheduler.forecast import Forecast
from controller.scheduler.preemption.victims import Loss, Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team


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


def _are_lent(team: Team, forecast: Forecast, left: Cost, victims: Sequence[Victim]) -> bool:
    """Whether the team would still be borrowing with any one of the victims back."""
    if team.borrowed(left):
        return True
    return all(team.borrowed(left + _freed(forecast, v, victims)) for v in reversed(victims))


class Losses:
    """Adds up teams' losses."""

    def __init__(self, forecast: Forecast, settled: Forecast) -> None:
        """`settled` is also without the pods that are being deleted too slowly to be waited for."""
        self._forecast = forecast
        self._settled = settled

    def plus(self, team: Team, loss: Loss | None, victim: Victim) -> Loss:
        left, running, terminating = loss or Loss(self._settled.used_by(team))
        if victim.is_terminating:
            return Loss(left, running, (*terminating, victim))
        return Loss(left - _freed(self._settled, victim, running), (*running, victim), terminating)

    def is_all_lent(self, team: Team, loss: Loss) -> bool:
        if not _are_lent(team, self._settled, loss.left, loss.running):
            return False
        if not loss.terminating:
            return True
        left = loss.left + self._forecast.used_by(team) - self._settled.used_by(team)
        for count, victim in enumerate(loss.terminating):
            left -= _freed(self._forecast, victim, loss.terminating[:count])
        return _are_lent(team, self._forecast, left, loss.terminating)
