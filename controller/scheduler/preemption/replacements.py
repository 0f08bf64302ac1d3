"""Finds new room for the victims that must not simply lose theirs."""

from collections.abc import Mapping, Sequence

from controller.scheduler import vetoes
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.pod_filters import Veto
from controller.scheduler.preemption.draft import Assignment
from controller.scheduler.preemption.policy import PreemptionPolicy, VictimSet
from controller.scheduler.preemption.victims import Victim
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Workload
from gpu_core.runtime.steps import Steps

# Each different demand costs a look at every node.
_MAX_DEMANDS = 64


def book(
    trial: Snapshot, successor: Workload, team: Team, used: Cost, also_barred: Sequence[Veto] = ()
) -> Steps[Assignment | None]:
    """Books a replacement in the trial, if it fits and its team can afford it on top of `used`."""
    barred = [*also_barred, *(yield from vetoes.all_for(successor, trial.neighbours))]
    found = yield from costs.place_within(
        successor.scheduling_key.demand or Demand(),
        lambda demand: trial.place(demand, barred),
        lambda cost: team.affords(used, cost),
    )
    if not isinstance(found, Plan):
        return None
    assignment = Assignment(successor, found)
    assignment.come(trial)
    return assignment


class Replacements:
    """For one planning. It remembers what each victim's replacement would ask for."""

    def __init__(self, policy: PreemptionPolicy) -> None:
        self._policy = policy
        self._successors: dict[Victim, Workload | None] = {}
        self._has_room: dict[Demand, bool] = {}

    def _successor(self, victim: Victim) -> Steps[Workload | None]:
        if victim not in self._successors:
            pod, found = victim.pods[0], None
            # A pod with no owner is not replaced, and a gang cannot be promised its room pod by pod.
            if len(victim.pods) == 1 and pod.pod.would_be_recreated and not pod.gang:
                found = yield from self._policy.state.successor(pod)
            self._successors[victim] = found
        return self._successors[victim]

    def is_possible(self, victim: Victim) -> Steps[bool]:
        """Whether it would fit a second time, with nothing else changed."""
        successor = yield from self._successor(victim)
        if successor is None or (demand := successor.scheduling_key.demand) is None:
            return False
        if demand not in self._has_room and len(self._has_room) < _MAX_DEMANDS:
            self._has_room[demand] = bool((yield from self._policy.forecast.snapshot.place(demand)))
        return self._has_room.get(demand, False)

    def _land(
        self, trial: Snapshot, victim: Victim, victim_set: VictimSet
    ) -> Steps[Assignment | None]:
        """Books the victim's replacement in the trial, if it fits and its team's limit allows."""
        policy, teams = self._policy, self._policy.state.teams
        if (successor := (yield from self._successor(victim))) is None:
            return None
        team = teams.of(victim.namespace)
        used = policy.forecast.used_by(team) + teams.held(team) - victim.cost
        if team is policy.team:
            used = policy.committed - victim_set.own - victim.cost + policy.preemptor.price.least
        return (yield from book(trial, successor, team, used))

    def find(
        self, trial: Snapshot, victim_set: VictimSet, known: Mapping[Victim, Assignment]
    ) -> Steps[dict[Victim, Assignment] | None]:
        """Books the landings that the tally needs beyond the `known` ones. None if one has no room."""
        found = {}
        for victim in sorted(victim_set.moved, key=lambda victim: -victim.cost.memory):
            if victim not in known:
                if (assignment := (yield from self._land(trial, victim, victim_set))) is None:
                    return None
                found[victim] = assignment
        if self._policy.scope.refills:
            for name in victim_set.losses:
                if not (yield from self._refill(trial, victim_set, name, known, found)):
                    return None
        return found

    def _refill(
        self,
        trial: Snapshot,
        victim_set: VictimSet,
        name: str,
        known: Mapping[Victim, Assignment],
        found: dict[Victim, Assignment],
    ) -> Steps[bool]:
        """Lands a team's victims until none of the rest is within its guarantee.

        One that was would take its room back, and the two teams would evict each other for ever.
        """
        teams = self._policy.state.teams
        team = teams.named(name)
        lost = [v for v in victim_set.victims if v.pods and teams.of(v.namespace) is team]
        lost = [victim for victim in lost if victim.has_gpus and victim not in victim_set.moved]
        memory = self._policy.forecast.used_by(team).memory - victim_set.losses[name].memory
        memory += sum(costs.of_plan(known[v].plan).memory for v in lost if v in known)
        stranded = []
        for victim in sorted(lost, key=lambda victim: -victim.cost.memory):
            if victim not in known and team.covers(memory + victim.cost.memory):
                if assignment := (yield from self._land(trial, victim, victim_set)):
                    found[victim] = assignment
                    memory += costs.of_plan(assignment.plan).memory
                else:
                    stranded.append(victim)
        return not any(team.covers(memory + victim.cost.memory) for victim in stranded)
