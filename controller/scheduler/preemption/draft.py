"""A plan in the making: who leaves, and where the claimant's members and the moved pods go."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler import vetoes
from controller.scheduler.gangs import Member
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.placer import Plan
from controller.scheduler.preemption.policy import PreemptionPolicy, VictimSet
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.runtime.steps import Steps


class Assignment(NamedTuple):
    workload: Workload
    plan: Plan

    @property
    def _key(self) -> str:
        """A moved pod may be there twice: as it is, and as its replacement."""
        return f"{self.workload.key}:planned"

    def come(self, trial: Snapshot) -> None:
        trial.take([self.plan.spot])
        if placed := self.workload.placed_on(self.plan.node.name):
            trial.put_pod(self._key, dataclasses.replace(placed, key=self._key, claim_keys=()))

    def leave(self, trial: Snapshot) -> None:
        trial.free([self.plan.spot])
        trial.put_pod(self._key, None)


@dataclass(frozen=True)
class Draft:
    trial: Snapshot
    """The forecast, with all of the draft done in it."""
    victim_set: VictimSet = field(default_factory=VictimSet)
    assignments: tuple[Assignment, ...] = ()
    """For the members that are placed so far, in their order."""
    replacements: Mapping[Victim, Assignment] = field(default_factory=dict)
    cost: Cost = FREE
    """Of the whole claimant: the real one for the members that are placed, the least for the rest."""

    @classmethod
    def begin(cls, policy: PreemptionPolicy) -> "Draft":
        trial = policy.forecast.snapshot.fork()
        if own_reservation := policy.state.reservations.get(policy.preemptor.key):
            own_reservation.lift_in(trial)
        return cls(trial, cost=policy.preemptor.price.least)

    def demand_of(self, member: Member) -> Demand:
        if member.follows is None:
            return member.demand
        return member.demand.pinned_to(self.assignments[member.follows].plan.node.name)


def place_member(
    policy: PreemptionPolicy,
    trial: Snapshot,
    workload: Workload,
    demand: Demand,
    others: Cost,
    among: Collection[str] | None = None,
    avoid: Collection[str] = (),
) -> Steps[Plan | None]:
    """In room that is free in the trial. `others` is what the rest of the claimant costs."""
    barred = (yield from vetoes.all_for(workload, trial.neighbours)) + vetoes.avoiding(avoid)
    found = yield from costs.place_within(
        demand, lambda d: trial.place(d, barred, among), lambda cost: policy.affords(others + cost)
    )
    return found if isinstance(found, Plan) else None


def cost_of(assignments: Collection[Assignment]) -> Cost:
    return sum((costs.of_plan(assignment.plan) for assignment in assignments), FREE)
