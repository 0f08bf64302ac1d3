"""A plan in the making: who leaves, and where the preemptor's members and the moved pods go."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from controller.scheduler.gangs import Member
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.node_state import Spot
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.victims import Victim, VictimSet
from controller.scheduler.preferences import Preferences
from controller.scheduler.quota import accounts, costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.reservations import ReservedSpot
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Assignment, Workload
from gpu_core.runtime.steps import Steps


@dataclass(frozen=True)
class Draft:
    """The victims and the assignments that a search has chosen so far."""

    trial: Snapshot
    """The forecast, with all of the draft done in it."""
    taken: VictimSet = field(default_factory=VictimSet)
    assignments: tuple[Assignment, ...] = ()
    """For the members that are placed so far, in their order."""
    replacements: Mapping[Victim, Assignment] = field(default_factory=dict)
    cost: Cost = FREE
    """Of the whole preemptor: the real one for the members that are placed, the least for the rest."""
    members: tuple[Member, ...] = ()
    """Those of the assignments, each with the nodes of its domain."""
    suspended: frozenset[Victim] = frozenset()
    """The victims that need only be suspended. It is filled in last."""

    @classmethod
    def begin(cls, policy: PreemptionPolicy) -> "Draft":
        trial = policy.room.fork()
        if own := policy.state.reservations.get(policy.preemptor.key):
            own.lift_in(trial)
        return cls(trial, cost=policy.preemptor.price.least)

    @property
    def places(self) -> tuple[ReservedSpot, ...]:
        return tuple(ReservedSpot.of(workload, plan.spot) for workload, plan in self.assignments)

    @property
    def evicts(self) -> bool:
        return any(victim.pods for victim in self.taken.victims)

    def take_all(self, spots: Iterable[Spot]) -> bool:
        """Books the spots in the trial, one by one, for as long as they fit."""
        for spot in spots:
            node = self.trial.node(spot.node)
            if node is None or not node.has_room_for(spot):
                return False
            self.trial.take([spot])
        return True


def place_in_free_room(
    trial: Snapshot,
    workload: Workload,
    demand: Demand,
    affords: Callable[[Cost], bool],
    also_barred: Sequence[Veto] = (),
    among: Collection[str] | None = None,
    preferences: Preferences | None = None,
) -> Steps[Plan | None]:
    barred = [*also_barred, *(yield from workload.vetoes(trial.neighbours))]
    place = functools.partial(preferences.place, trial, workload) if preferences else trial.place
    steps = accounts.place_within(
        demand, lambda d: place(d, barred, among), lambda plan: affords(costs.of_plan(plan))
    )
    return (yield from steps)
