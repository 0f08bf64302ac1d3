"""The sets of victims that would let one pod onto one node.

Freed quota is not freed room, so each set is judged by placing the pod on the node without it.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from controller.scheduler import vetoes
from controller.scheduler.placement import node_filters, node_state, placer
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ChangedNeighbours, PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.scoring import FirstFit, Scorer
from controller.scheduler.preemption.draft import Assignment, Draft
from controller.scheduler.preemption.forecast import Residents
from controller.scheduler.preemption.policy import Harm, PreemptionPolicy, VictimSet
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import Cost, PodSize
from controller.scheduler.workload import Workload
from gpu_core.api.reasons import Reason
from gpu_core.runtime.steps import Steps

_MAX_CHECKS = 2000
"""On one node, for as long as no set has been found there."""
_MAX_MOVE_CHECKS = 100
"""The same where pods may only be moved. Most such sets fail, and each costs a look at all nodes."""
_ANY_FIT = FirstFit()


class Option(NamedTuple):
    """One way to place the next member."""

    victim_set: VictimSet
    assignment: Assignment
    replacements: dict[Victim, Assignment]


@dataclass
class Task:
    """The placing of one member, and how far it has got."""

    policy: PreemptionPolicy
    victims: Victims
    replacements: Replacements
    draft: Draft
    workload: Workload
    demand: Demand
    shape: PodSize
    effort: int
    """The checks that may be spent on finding a better set than the first."""
    keeps_all: bool
    options: list[Option]
    """Unless it keeps all, each is better than those before it."""
    spent: int = 0

    @functools.cached_property
    def others(self) -> Cost:
        return self.draft.cost - self.shape.cost

    @property
    def is_done(self) -> bool:
        return bool(self.options) and self.spent > self.effort

    def is_worthwhile(self, harm: Harm) -> bool:
        return self.keeps_all or not self.options or harm < self.options[-1].victim_set.harm


class _Branch(NamedTuple):
    position: int
    victim_set: VictimSet
    node: NodeState
    """Without the victims that are taken, and without all those from `position` on."""


class NodeSearch:
    """It spares each candidate in turn if it can, the dearest first, and then tries the other way."""

    def __init__(self, task: Task, residents: Residents, node: NodeState, is_vetoed: bool) -> None:
        self._task = task
        self._residents = residents
        self._node = node
        self._is_vetoed = is_vetoed
        self._policy = task.policy
        self._taken_before = set(task.draft.victim_set.victims)

    def run(self) -> Steps[bool]:
        """Adds to the task's options. Returns False if no set of victims here could ever do."""
        task, node = self._task, self._node
        candidates = yield from self._candidates()
        if candidates is None:
            return False
        is_complete = not task.options or task.keeps_all
        alone = {
            v: self._policy.plus(task.draft.victim_set, v, task.draft.cost) for v in candidates
        }
        candidates = self._promising(candidates, alone)
        if not (yield from self._fits(self._without(candidates), candidates)):
            return not is_complete
        if self._residents.evictions_for(task.shape) <= 1 and not task.keeps_all:
            for victim_set in sorted(
                filter(None, alone.values()), key=lambda victim_set: victim_set.harm
            ):
                victim = victim_set.victims[-1]
                if not task.is_worthwhile(victim_set.harm):
                    break
                if (yield from self._fits(left := node.minus(victim.on(node.name)), [victim])):
                    yield from self._offer(victim_set, left)
            candidates = self._promising(candidates, alone)
            if not (yield from self._fits(self._without(candidates), candidates)):
                return True
        candidates.sort(key=lambda victim: self._dearness(victim, alone[victim]), reverse=True)
        yield from self._branch_and_bound(candidates)
        return True

    def _without(self, victims: Collection[Victim]) -> NodeState:
        return self._node.minus(spot for victim in victims for spot in victim.on(self._node.name))

    def _promising(
        self, candidates: list[Victim], alone: dict[Victim, VictimSet | None]
    ) -> list[Victim]:
        """One that may not go alone stays if the claimant's own victims could make it fair."""
        team_of, team = self._policy.state.teams.of, self._policy.team
        has_own = any(team_of(victim.namespace) is team for victim in candidates)
        return [
            victim
            for victim in candidates
            if (
                self._task.is_worthwhile(victim_set.harm)
                if (victim_set := alone[victim])
                else has_own
            )
        ]

    def _candidates(self) -> Steps[list[Victim] | None]:
        task, policy, node = self._task, self._policy, self._node
        task.spent += 1
        refusal = node_filters.refusal(node, task.demand.node)
        if (refusal and refusal.reason is not Reason.NODE_RESOURCES) or not self._could_be_enough():
            return None
        found = [
            reservation for reservation in policy.beaten if reservation.owner in self._held_for()
        ]
        candidates = dict.fromkeys(map(task.victims.of_reservation, found))
        for pod in self._residents.pods:
            # A pod with no GPU is of use only where CPU, RAM or the like is short.
            if (pod.claim_keys or refusal) and policy.may_take(pod):
                task.spent += 1
                victim = task.victims.of_pod(pod)
                if victim and not any(map(self._is_needed, victim.pods)):
                    is_stuck = policy.must_move(victim) and not (
                        yield from task.replacements.is_possible(victim)
                    )
                    if not is_stuck and (victim.has_gpus or not pod.claim_keys):
                        candidates[victim] = None
                yield
        return [victim for victim in candidates if victim not in self._taken_before]

    def _held_for(self) -> Collection[str]:
        return self._policy.state.snapshot.reserved.get(self._node.name, ())

    def _could_be_enough(self) -> bool:
        shape, gpus = self._task.shape, self._node.gpus
        if shape.models is not None and not any(info.model in shape.models for info in gpus):
            return False
        if not shape.whole_gpus:
            return True
        clear = (all(map(self._policy.may_take, pods)) for pods in self._residents.on_gpu)
        return sum(clear) >= shape.whole_gpus

    def _is_needed(self, pod: PlacedPod) -> bool:
        """Whether the claimant is this pod, shares a claim or a gang with it, or must be near it."""
        workload = self._task.workload
        if pod.key == workload.key or (
            workload.membership and pod.gang == workload.membership.gang
        ):
            return True
        if any(join.claim_key in pod.claim_keys for join in workload.scheduling_key.joins):
            return True
        terms, labels_of = (
            workload.scheduling_key.rules.attracted_by,
            self._task.draft.trial.neighbours.labels_of,
        )
        return bool(terms) and all(t.picks(pod.namespace, pod.labels, labels_of) for t in terms)

    def _dearness(self, victim: Victim, alone: VictimSet | None) -> tuple[object, ...]:
        """Pods of one GPU stay together, so that the GPU which is easiest to free is left for last."""
        harm = alone.harm if alone else Harm()
        place_of, residents = node_state.positions(self._node.gpus), self._residents
        gpus = (
            place_of[name]
            for spot in victim.on(self._node.name)
            for name, _ in spot.shares
            if name in place_of
        )
        of_gpu = min(
            (
                (
                    residents.evictions_on(gpu, self._task.shape),
                    max((pod.priority for pod in residents.on_gpu[gpu]), default=0),
                    -sum(pod.since for pod in residents.on_gpu[gpu]),
                    gpu,
                )
                for gpu in gpus
            ),
            default=(),
        )
        is_own = self._policy.state.teams.of(victim.namespace) is self._policy.team
        return harm.means, harm.own_priority, is_own, of_gpu, -victim.cost.memory, harm

    def _branch_and_bound(self, candidates: list[Victim]) -> Steps[None]:
        task, name = self._task, self._node.name
        branches = [_Branch(0, task.draft.victim_set, self._without(candidates))]
        give_up_at = task.spent + (
            _MAX_CHECKS if self._policy.scope.evicts else len(candidates) + _MAX_MOVE_CHECKS
        )
        # The first way down is always finished, since it is the likeliest to be good.
        stop_at = task.spent + 2 * len(candidates) + task.effort // 4
        while branches and task.spent < give_up_at:
            if task.spent > stop_at and task.options and not task.keeps_all:
                return
            position, victim_set, node = branches.pop()
            if not task.is_worthwhile(victim_set.harm):
                continue
            if position == len(candidates):
                yield from self._offer(victim_set, node)
                continue
            victim = candidates[position]
            if more := self._policy.plus(victim_set, victim, task.draft.cost):
                branches.append(_Branch(position + 1, more, node))
            spared = node.plus(victim.on(name))
            if (
                yield from self._fits(
                    spared,
                    [*victim_set.victims, *candidates[position + 1 :]] if self._is_vetoed else (),
                )
            ):
                branches.append(_Branch(position + 1, victim_set, spared))

    def _place(
        self, scorer: Scorer, node: NodeState, victim_set: VictimSet | None = None
    ) -> Steps[Plan | None]:
        task, policy = self._task, self._policy

        def affords(cost: Cost) -> bool:
            total = task.others + cost
            return policy.affords(total) and (
                victim_set is None or policy.allows(victim_set, total)
            )

        place = functools.partial(placer.place_on, scorer, node)
        found = yield from costs.place_within(task.demand, place, affords)
        return found if isinstance(found, Plan) else None

    def _fits(self, node: NodeState, gone: Collection[Victim]) -> Steps[bool]:
        """`gone` is read only if other pods' rules keep the claimant off the node."""
        task = self._task
        task.spent += 1
        yield
        if not (yield from self._place(_ANY_FIT, node)):
            return False
        if not self._is_vetoed:
            return True
        keys = (pod.key for victim in gone for pod in victim.as_neighbours())
        around = ChangedNeighbours(task.draft.trial.neighbours, keys)
        return not any(
            veto(node.name) for veto in (yield from vetoes.all_for(task.workload, around))
        )

    def _offer(self, victim_set: VictimSet, node: NodeState) -> Steps[None]:
        task = self._task
        task.spent += 1
        if (plan := (yield from self._place(task.draft.trial.scorer, node, victim_set))) is None:
            return
        assignment, replacements = Assignment(task.workload, plan), dict[Victim, Assignment]()
        if len(victim_set.moved) > len(task.draft.victim_set.moved) or self._policy.scope.refills:
            probe = task.draft.trial.fork()
            for victim in victim_set.victims[len(task.draft.victim_set.victims) :]:
                victim.leave(probe)
            assignment.come(probe)
            task.spent += 4 * len(victim_set.victims)
            if (
                found := (
                    yield from task.replacements.find(probe, victim_set, task.draft.replacements)
                )
            ) is None:
                return
            replacements = found
        task.options.append(Option(victim_set, assignment, replacements))
