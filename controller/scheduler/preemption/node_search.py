"""The sets of victims that would let one pod onto one node.

Freed quota is not freed room, so each set is judged by placing the pod on the node without it.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.scheduler.forecast import Residents
from controller.scheduler.placement import node_filters, node_state, placer
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ChangedNeighbours, PlacedPod
from controller.scheduler.placement.node_state import NodeState
from controller.scheduler.placement.placer import Plan
from controller.scheduler.placement.scoring import FirstFit, Scorer
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import Harm, Victim, Victims, VictimSet
from controller.scheduler.quota import accounts
from controller.scheduler.quota.costs import Cost, PodSize
from controller.scheduler.workload import Assignment, Workload
from gpu_core.api.reasons import Reason
from gpu_core.runtime.steps import Steps

_MAX_CHECKS = 2000
"""On one node, for as long as no set has been found there."""
_MAX_MOVE_CHECKS = 100
"""The same where pods may only be moved. Most such sets fail, and each costs a look at all nodes."""
_ANY_FIT = FirstFit()


class Choice(NamedTuple):
    """One way to place the next member."""

    taken: VictimSet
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
    size: PodSize
    effort: int
    """The checks that may be spent on finding a better set than the first."""
    keeps_all: bool
    choices: list[Choice] = field(default_factory=list)
    """Unless it keeps all, each is better than those before it."""
    spent: int = 0

    @functools.cached_property
    def others(self) -> Cost:
        return self.draft.cost - self.size.cost

    @property
    def is_done(self) -> bool:
        return bool(self.choices) and self.spent > self.effort

    def affords(self, cost: Cost) -> bool:
        return self.policy.affords(self.others + cost)

    def spend(self, checks: int = 1) -> None:
        self.spent += checks

    def offer(self, choice: Choice) -> None:
        self.choices.append(choice)

    def is_worthwhile(self, harm: Harm) -> bool:
        return self.keeps_all or not self.choices or harm < self.choices[-1].taken.harm


class _Crowding(NamedTuple):
    """How hard one GPU is to free."""

    evictions: int = -1
    top_priority: int = 0
    minus_starts: float = 0
    gpu: int = 0


class _Value(NamedTuple):
    """How much a candidate is worth sparing."""

    reason: int
    own_priority: float
    is_own: bool
    of_gpu: _Crowding
    minus_memory: int
    harm: Harm


class _Branch(NamedTuple):
    position: int
    taken: VictimSet
    node: NodeState
    """Without the victims that are taken, and without all those from `position` on."""


class NodeSearch:
    """Searches one node. It spares each candidate if it can, the most valued first, then backtracks."""

    def __init__(self, task: Task, residents: Residents, node: NodeState, is_vetoed: bool) -> None:
        self._task = task
        self._residents = residents
        self._node = node
        self._is_vetoed = is_vetoed
        self._policy = task.policy
        self._taken_before = set(task.draft.taken.victims)

    def run(self) -> Steps[bool]:
        """Adds to the task's choices. Returns False if no set of victims here could ever do."""
        task, node = self._task, self._node
        candidates = yield from self._candidates()
        if candidates is None:
            return False
        is_complete = not task.choices or task.keeps_all
        alone = {v: self._policy.plus(task.draft.taken, v, task.draft.cost) for v in candidates}
        candidates = self._promising(candidates, alone)
        if not (yield from self._fits(self._without(candidates), candidates)):
            return not is_complete
        if self._residents.evictions_for(task.size) <= 1 and not task.keeps_all:
            for taken in sorted(filter(None, alone.values()), key=lambda taken: taken.harm):
                victim = taken.victims[-1]
                if not task.is_worthwhile(taken.harm):
                    break
                if (yield from self._fits(left := node.minus(victim.on(node.name)), [victim])):
                    yield from self._offer(taken, left)
            candidates = self._promising(candidates, alone)
            if not (yield from self._fits(self._without(candidates), candidates)):
                return True
        candidates.sort(key=lambda victim: self._value_of(victim, alone[victim]), reverse=True)
        yield from self._branch_and_bound(candidates)
        return True

    def _without(self, victims: Collection[Victim]) -> NodeState:
        return self._node.minus(spot for victim in victims for spot in victim.on(self._node.name))

    def _promising(
        self, candidates: list[Victim], alone: dict[Victim, VictimSet | None]
    ) -> list[Victim]:
        """Those that could better the best set. The own team's victims can make a barred one fair."""
        team_of, team = self._policy.state.teams.of, self._policy.team
        has_own = any(team_of(victim.namespace) is team for victim in candidates)
        return [
            victim
            for victim in candidates
            if (self._task.is_worthwhile(taken.harm) if (taken := alone[victim]) else has_own)
        ]

    def _candidates(self) -> Steps[list[Victim] | None]:
        task, policy, node = self._task, self._policy, self._node
        task.spend()
        refusal = node_filters.refusal(node, task.demand.node)
        if (refusal and refusal.reason is not Reason.NODE_RESOURCES) or not self._could_be_enough():
            return None
        here = policy.state.snapshot.reserved.get(node.name, ())
        found = [reservation for reservation in policy.beaten if reservation.owner in here]
        candidates = dict.fromkeys(map(task.victims.of_reservation, found))
        others = (*policy.last_resorts(self._residents), *policy.awaiting_on(node.name))
        for pod in (*self._residents.pods, *others, *policy.suspended_on(self._residents)):
            # A pod with no GPU is of use only where CPU, RAM or the like is short.
            if (pod.claim_keys or refusal) and policy.may_take(pod):
                task.spend()
                victim = task.victims.of_pod(pod)
                if victim and not any(map(self._is_needed, victim.pods)):
                    is_stuck = policy.must_move(victim) and not (
                        yield from task.replacements.is_possible(victim)
                    )
                    frees_devices = task.demand.others and any(s.devices for s in victim.spots)
                    if not is_stuck and (victim.has_gpus or frees_devices or not pod.claim_keys):
                        candidates[victim] = None
                yield
        return [victim for victim in candidates if victim not in self._taken_before]

    def _could_be_enough(self) -> bool:
        size, gpus = self._task.size, self._node.gpus
        if size.models is not None and not any(info.model in size.models for info in gpus):
            return False
        if not size.whole_gpus:
            return True
        clear = (all(map(self._policy.may_take, pods)) for pods in self._residents.on_gpu)
        return sum(clear) >= size.whole_gpus

    def _is_needed(self, pod: PlacedPod) -> bool:
        """Whether the preemptor is this pod, shares a claim or a gang with it, or must be near it."""
        workload = self._task.workload
        is_of_its_gang = workload.membership and pod.gang == workload.membership.gang
        if pod.key == workload.key or is_of_its_gang:
            return True
        if any(join.claim_key in pod.claim_keys for join in workload.asks.joins):
            return True
        terms = workload.asks.rules.attracted_by
        labels_of = self._task.draft.trial.neighbours.labels_of
        return bool(terms) and all(t.picks(pod.namespace, pod.labels, labels_of) for t in terms)

    def _crowding(self, gpu: int) -> _Crowding:
        pods, size = self._residents.on_gpu[gpu], self._task.size
        top, starts = max((p.priority for p in pods), default=0), sum(p.since for p in pods)
        return _Crowding(self._residents.evictions_on(gpu, size), top, -starts, gpu)

    def _value_of(self, victim: Victim, alone: VictimSet | None) -> _Value:
        """Pods of one GPU stay together, so that the GPU which is easiest to free is left for last."""
        harm, place_of = alone.harm if alone else Harm(), node_state.positions(self._node.gpus)
        names = (name for spot in victim.on(self._node.name) for name, _ in spot.shares)
        of_gpus = (self._crowding(place_of[name]) for name in names if name in place_of)
        is_own = self._policy.state.teams.of(victim.namespace) is self._policy.team
        of_gpu = min(of_gpus, default=_Crowding())
        return _Value(harm.reason, harm.own_priority, is_own, of_gpu, -victim.cost.memory, harm)

    def _branch_and_bound(self, candidates: list[Victim]) -> Steps[None]:
        task, name = self._task, self._node.name
        branches = [_Branch(0, task.draft.taken, self._without(candidates))]
        give_up_at = task.spent + (
            _MAX_CHECKS if self._policy.this_pass.frees_room else len(candidates) + _MAX_MOVE_CHECKS
        )
        # The first way down is always finished, since it is the likeliest to be good.
        stop_at = task.spent + 2 * len(candidates) + task.effort // 4
        while branches and task.spent < give_up_at:
            if task.spent > stop_at and task.choices and not task.keeps_all:
                return
            position, taken, node = branches.pop()
            if not task.is_worthwhile(taken.harm):
                continue
            if position == len(candidates):
                yield from self._offer(taken, node)
                continue
            victim = candidates[position]
            if more := self._policy.plus(taken, victim, task.draft.cost):
                branches.append(_Branch(position + 1, more, node))
            spared = node.plus(victim.on(name))
            gone = [*taken.victims, *candidates[position + 1 :]] if self._is_vetoed else ()
            if (yield from self._fits(spared, gone)):
                branches.append(_Branch(position + 1, taken, spared))

    def _place(
        self, scorer: Scorer, node: NodeState, taken: VictimSet | None = None
    ) -> Steps[Plan | None]:
        task, policy = self._task, self._policy

        def allows(plan: Plan) -> bool:
            total = task.others + policy.cost_of(plan, taken or task.draft.taken)
            return policy.affords(total) and (taken is None or policy.allows(taken, total))

        place = functools.partial(placer.place_on, scorer, node)
        return accounts.place_within(task.demand, place, allows)

    def _fits(self, node: NodeState, gone: Collection[Victim]) -> Steps[bool]:
        """Whether the pod fits on the node. `gone` is read only if other pods' rules keep it off."""
        task = self._task
        task.spend()
        yield
        if not (yield from self._place(_ANY_FIT, node)):
            return False
        if not self._is_vetoed:
            return True
        keys = (pod.key for victim in gone for pod in victim.as_neighbours())
        around = ChangedNeighbours(task.draft.trial.neighbours, keys)
        return not any(veto(node.name) for veto in (yield from task.workload.vetoes(around)))

    def _offer(self, taken: VictimSet, node: NodeState) -> Steps[None]:
        task = self._task
        task.spend()
        if (plan := (yield from self._place(task.draft.trial.scorer, node, taken))) is None:
            return
        assignment, replacements = Assignment(task.workload, plan), dict[Victim, Assignment]()
        if len(taken.moved) > len(task.draft.taken.moved) or self._policy.this_pass.refills:
            probe = task.draft.trial.fork()
            for victim in taken.victims[len(task.draft.taken.victims) :]:
                victim.leave(probe)
            assignment.come(probe)
            task.spend(4 * len(taken.victims))
            found = yield from task.replacements.find(probe, taken, task.draft.replacements)
            if found is None:
                return
            replacements = found
        task.offer(Choice(taken, assignment, replacements))
