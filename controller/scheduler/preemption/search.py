"""Finds the least harmful victims for all of a claimant's members, anywhere in the cluster.

Nodes are ranked by a quick estimate and searched in that order. Once a set is known, only a fixed
effort goes into a better one; until then, every node is searched.
"""

import bisect
from collections.abc import Collection

from controller.scheduler import vetoes
from controller.scheduler.placement.demand import Demand
from controller.scheduler.preemption import draft as drafts
from controller.scheduler.preemption.draft import Assignment, Draft
from controller.scheduler.preemption.forecast import Residents
from controller.scheduler.preemption.node_search import NodeSearch, Option, Task
from controller.scheduler.preemption.policy import Outlook, PreemptionPolicy
from controller.scheduler.preemption.preemptor import PreemptionReason
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import Victims
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import PodSize
from gpu_core.runtime.steps import Steps, batches

# Efforts are in checks of one node's state, and are shared among a gang's members. A large cluster
# needs less, since its best-ranked nodes are nearly always good ones.
_EFFORT = 1000
_EFFORT_IF_LARGE = 40
_LARGE_NODES = 100
_LEAST_EFFORT = 20
# Moves are only the first choice, so a search for them that keeps failing is cut short.
_MAX_MOVE_CHECKS = 3000
_BACKTRACKED_MEMBERS = 8
_MAX_BACKTRACK_CHECKS = 5000

_Ranked = tuple[Outlook, str, Residents]


class Search:
    """One pass, under the scope that the rights have now."""

    def __init__(
        self,
        policy: PreemptionPolicy,
        victims: Victims,
        replacements: Replacements,
        avoid: Collection[str] = (),
        effort: int | None = None,
    ) -> None:
        self._policy = policy
        self._victims = victims
        self._replacements = replacements
        self._avoid = avoid
        self._members = policy.preemptor.members
        if effort is None:
            effort = (
                _EFFORT_IF_LARGE if policy.state.snapshot.node_count > _LARGE_NODES else _EFFORT
            )
        self._effort = max(_LEAST_EFFORT, effort // len(self._members))
        self._ranked: dict[PodSize, list[_Ranked]] = {}
        self._hopeless: dict[Demand, set[str]] = {}
        self._spent = 0

    def run(self) -> Steps[Draft | None]:
        draft = Draft.begin(self._policy)
        for _ in self._members:
            if not (options := (yield from self._options(draft, keeps_all=False))):
                break
            if len(options[-1].victim_set.victims) > len(draft.victim_set.victims):
                self._demote(options[-1].assignment.plan.node.name)
            draft = self._with(draft, options[-1])
        else:
            return draft
        if not draft.assignments or len(self._members) > _BACKTRACKED_MEMBERS:
            return None
        # The best victims for one member may leave no lawful ones for the next.
        self._spent = 0
        return (yield from self._backtrack(Draft.begin(self._policy)))

    def _demote(self, name: str) -> None:
        """The node has lost its cheapest victims, so the next member will need more of them there."""
        for ranked in self._ranked.values():
            found = next((n for n, entry in enumerate(ranked) if entry[1] == name), None)
            if found is not None:
                (means, own_priority, count, *rest), _, residents = ranked.pop(found)
                bisect.insort(ranked, ((means, own_priority, count + 1, *rest), name, residents))

    def _backtrack(self, draft: Draft) -> Steps[Draft | None]:
        if len(draft.assignments) == len(self._members):
            return draft
        options = yield from self._options(draft, keeps_all=True)
        for option in sorted(options, key=lambda option: option.victim_set.harm):
            if self._spent > _MAX_BACKTRACK_CHECKS:
                break
            self._spent += 1
            if found := (yield from self._backtrack(self._with(draft, option, in_a_fork=True))):
                return found
        return None

    def _with(self, draft: Draft, option: Option, *, in_a_fork: bool = False) -> Draft:
        trial = draft.trial.fork() if in_a_fork else draft.trial
        for victim in option.victim_set.victims[len(draft.victim_set.victims) :]:
            victim.leave(trial)
        for assignment in (option.assignment, *option.replacements.values()):
            assignment.come(trial)
        least = self._policy.preemptor.price.shapes[
            self._members[len(draft.assignments)].demand
        ].cost
        return Draft(
            trial,
            option.victim_set,
            (*draft.assignments, option.assignment),
            {**draft.replacements, **option.replacements},
            draft.cost - least + costs.of_plan(option.assignment.plan),
        )

    def _options(self, draft: Draft, *, keeps_all: bool) -> Steps[list[Option]]:
        """For the next member."""
        policy, member = self._policy, self._members[len(draft.assignments)]
        workload, demand = member.workload, draft.demand_of(member)
        shape = policy.preemptor.price.shapes[member.demand]
        effort = _MAX_BACKTRACK_CHECKS // 10 if keeps_all else self._effort
        task = Task(
            policy,
            self._victims,
            self._replacements,
            draft,
            workload,
            demand,
            shape,
            effort,
            keeps_all,
            [],
        )
        plan = yield from drafts.place_member(
            policy, draft.trial, workload, demand, task.others, avoid=self._avoid
        )
        if plan and policy.allows(draft.victim_set, task.others + costs.of_plan(plan)):
            task.options.append(Option(draft.victim_set, Assignment(workload, plan), {}))
            if not keeps_all:
                return task.options
        barred = yield from vetoes.all_for(workload, draft.trial.neighbours)
        # In one line of drafts room only gets scarcer, so a node that fails once stays out.
        hopeless = set() if keeps_all else self._hopeless.setdefault(demand, set())
        for _, name, residents in (yield from self._rank(shape)):
            if name in hopeless or demand.node.pinned_to not in ("", name):
                continue
            if node := draft.trial.node(name):
                is_vetoed = any(veto(name) for veto in barred)
                if not (yield from NodeSearch(task, residents, node, is_vetoed).run()):
                    hopeless.add(name)
            yield
            if task.is_done or (not policy.scope.evicts and task.spent > _MAX_MOVE_CHECKS):
                break
        self._spent += task.spent
        return task.options

    def _rank(self, shape: PodSize) -> Steps[list[_Ranked]]:
        if shape in self._ranked:
            return self._ranked[shape]
        policy, state = self._policy, self._policy.state
        # The estimates count all held room as taken, and the claimant can have that of these holds.
        reservations = filter(None, (state.reservations.get(policy.preemptor.key), *policy.beaten))
        yielding = {spot.node for reservation in reservations for spot in reservation.spots}
        ranked: list[_Ranked] = []
        free_gpus = 0.0
        for batch in batches(state.snapshot.named_nodes(), 16):
            for name, node in batch:
                residents = state.forecaster.residents(name, node)
                if not policy.scope.evicts:
                    free_gpus += residents.free_gpus
                if name in self._avoid:
                    continue
                if name in yielding:
                    ranked.append(((PreemptionReason.YIELD, 0, 0), name, residents))
                elif outlook := policy.outlook(residents, shape):
                    ranked.append((outlook, name, residents))
            yield
        # Moves only rearrange, so they cannot help a cluster that is simply full.
        if not policy.scope.evicts and free_gpus < shape.devices * shape.part - 1e-6:
            ranked = [entry for entry in ranked if entry[1] in yielding]
        ranked.sort()
        self._ranked[shape] = ranked
        return ranked
