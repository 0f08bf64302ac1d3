"""Finds the least harmful victims for all of a preemptor's members, anywhere in the cluster.

Nodes are ranked by a quick estimate and searched in that order. Once a set is known, only a fixed
effort goes into a better one; until then, every node is searched.
"""

import bisect
import functools
from collections.abc import Collection, Sequence

from controller.scheduler import gang_placer, gangs
from controller.scheduler.domains import Site
from controller.scheduler.forecast import Residents
from controller.scheduler.gang_placer import Effort, Placing
from controller.scheduler.gangs import Member
from controller.scheduler.placement.demand import Demand
from controller.scheduler.placement.neighbours import ORDINARY
from controller.scheduler.placement.node_state import NodeState, Spot
from controller.scheduler.preemption.draft import Draft, place_in_free_room
from controller.scheduler.preemption.node_search import Choice, NodeSearch, Task
from controller.scheduler.preemption.outlooks import Outlook, Outlooks, outlook_of
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import Harm, PreemptionReason, Victims
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import PodSize
from controller.scheduler.quota.teams import Team
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.workload import Assignment, avoiding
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
# The victims of several domains are compared for as long as that places no more pods than this.
_MEMBERS_TO_COMPARE = 128
_MAX_DOMAINS_TO_COMPARE = 8
_MAX_FAILED_DOMAINS_FOR_MOVES = 3

_Ranked = tuple[Outlook, str, Residents]


def find(
    policy: PreemptionPolicy,
    victims: Victims,
    replacements: Replacements,
    avoid: frozenset[str],
    effort: int | None = None,
    outlooks: Outlooks = outlook_of,
) -> Steps[Draft | None]:
    """A draft in which all the preemptor's members have room, under the policy's present pass."""
    members, rankings = policy.preemptor.members, dict[PodSize, list[_Ranked]]()
    if effort is None:
        effort = _EFFORT_IF_LARGE if policy.state.snapshot.node_count > _LARGE_NODES else _EFFORT
    each = max(_LEAST_EFFORT, effort // len(members))

    def begin(also_avoid: frozenset[str]) -> _Search:
        return _Search(policy, victims, replacements, avoid | also_avoid, each, rankings, outlooks)

    choices = max(1, min(_MAX_DOMAINS_TO_COMPARE, _MEMBERS_TO_COMPARE // len(members)))
    failures = None if policy.this_pass.frees_room else _MAX_FAILED_DOMAINS_FOR_MOVES
    tries = yield from gang_placer.place_gang(
        members, begin, _site_of(policy), Effort(choices, failures)
    )
    if whole := [placing for placing in tries if placing.is_whole]:
        return min(whole, key=_harm_of).placer.draft
    # The best victims for one member may leave none that the policy permits for the next.
    firsts = {placing.domain: placing for placing in reversed(tries) if placing.placer.assignments}
    for placing in reversed(firsts.values()) if len(members) <= _BACKTRACKED_MEMBERS else ():
        if draft := (yield from placing.placer.backtrack(Draft.begin(policy), placing.members)):
            return draft
        if (choices := choices - 1) == 0:
            break
    return None


def _harm_of(placing: Placing["_Search"]) -> tuple[Harm, int, Harm]:
    """A gang is scattered over its preferred domains only if that spares pods."""
    harm, labels = placing.placer.draft.taken.harm, placing.domain.values if placing.domain else ()
    return harm._replace(minus_share=(), priority=0, busy_pods=0, work_lost=0), -len(labels), harm


def _site_of(policy: PreemptionPolicy) -> Site:
    own = policy.state.reservations.get(policy.preemptor.key)
    favoured = {spot.node for spot in own.spots} if own else ()
    at_best = functools.partial(_without_victims, policy)
    snapshot, room = policy.state.snapshot, policy.forecast.snapshot
    return Site(snapshot, room, at_best, favoured, _Yields(policy).are_enough)


class _Yields:
    """How much GPU memory some nodes could yield, where each team loses only what it has borrowed."""

    def __init__(self, policy: PreemptionPolicy) -> None:
        self._policy = policy
        self._known: dict[frozenset[str], float] = {}

    def are_enough(self, nodes: frozenset[str], members: Sequence[Member]) -> Steps[bool]:
        if nodes not in self._known:
            self._known[nodes] = yield from self._of(nodes)
        sizes = self._policy.preemptor.price.sizes
        return self._known[nodes] >= sum(sizes[member.demand].cost.memory for member in members)

    def _of(self, names: frozenset[str]) -> Steps[float]:
        policy, state = self._policy, self._policy.state
        free, by_team = 0.0, dict[Team, list[int]]()
        for node in filter(None, map(state.snapshot.node, names)):
            residents = state.forecaster.residents(node.name, node)
            free += residents.free_gpus * max(
                (costs.size_of(g.model) for g in node.gpus), default=0
            )
            for pod in filter(policy.may_take, residents.pods):
                shares = node.shares_of(pod.claim_keys)
                sizes = by_team.setdefault(state.teams.of(pod.namespace), [])
                sizes.append(costs.of_shares(node, shares).memory)
            yield
        return free + sum(_taken_of(sizes, policy.may_lose(t)) for t, sizes in by_team.items())


def _taken_of(sizes: list[int], most: float) -> int:
    """The pod that takes a team past what it has borrowed goes whole."""
    taken = 0
    for size in sorted(sizes, reverse=True):
        taken += size if taken < most else 0
    return taken


def _without_victims(policy: PreemptionPolicy, node: NodeState) -> NodeState:
    """The node of the forecast without its reservations, and all the pods that might be taken."""
    snapshot, name = policy.state.snapshot, node.name
    if (present := snapshot.node(name)) is None:
        return node
    residents = policy.state.forecaster.residents(name, present)
    pods = [p for p in (*residents.pods, *policy.last_resorts(residents)) if policy.may_take(p)]
    pods += policy.suspended_on(residents)
    shares = present.shares_of({key for pod in pods for key in pod.claim_keys})
    of_pods = (Spot(name, resources=pod.requests) for pod in pods)
    return node.minus([Spot(name, shares), *of_pods, *snapshot.reserved_on(name)])


class _Search:
    """Gives members their room one by one, each at the cost of the least harmful victims."""

    def __init__(
        self,
        policy: PreemptionPolicy,
        victims: Victims,
        replacements: Replacements,
        avoid: Collection[str],
        effort: int,
        rankings: dict[PodSize, list[_Ranked]],
        outlooks: Outlooks,
    ) -> None:
        """`rankings` are of all nodes, and shared by the searches of all domains."""
        self._policy = policy
        self._victims = victims
        self._replacements = replacements
        self._avoid = avoid
        self._effort = effort
        self._rankings = rankings
        self._outlooks = outlooks
        self._ranked: dict[tuple[PodSize, frozenset[str] | None], list[_Ranked]] = {}
        self._hopeless: dict[Demand, set[str]] = {}
        self._spent_backtracking = 0
        self.draft = Draft.begin(policy)

    @property
    def assignments(self) -> Sequence[Assignment]:
        return self.draft.assignments

    def place(self, member: Member, demand: Demand) -> Steps[bool]:
        if choices := (yield from self._choices(self.draft, member, demand, keeps_all=False)):
            if len(choices[-1].taken.victims) > len(self.draft.taken.victims):
                self._demote(choices[-1].assignment.node)
            self.draft = self._with(self.draft, member, choices[-1], self.draft.trial)
        return bool(choices)

    def _demote(self, name: str) -> None:
        """The node has lost its cheapest victims, so the next member will need more of them there."""
        for ranked in self._ranked.values():
            found = next((n for n, entry in enumerate(ranked) if entry[1] == name), None)
            if found is not None:
                outlook, _, residents = ranked.pop(found)
                bisect.insort(ranked, (outlook._replace(pods=outlook.pods + 1), name, residents))

    def backtrack(self, draft: Draft, members: Sequence[Member]) -> Steps[Draft | None]:
        if len(draft.assignments) == len(members):
            return draft
        member = members[len(draft.assignments)]
        demand = gangs.demand_of(member, draft.assignments)
        choices = yield from self._choices(draft, member, demand, keeps_all=True)
        for choice in sorted(choices, key=lambda choice: choice.taken.harm):
            if self._spent_backtracking > _MAX_BACKTRACK_CHECKS:
                break
            self._spent_backtracking += 1
            further = self._with(draft, member, choice, draft.trial.fork())
            if found := (yield from self.backtrack(further, members)):
                return found
        return None

    def _with(self, draft: Draft, member: Member, choice: Choice, trial: Snapshot) -> Draft:
        for victim in choice.taken.victims[len(draft.taken.victims) :]:
            victim.leave(trial)
        for assignment in (choice.assignment, *choice.replacements.values()):
            assignment.come(trial)
        least = self._policy.preemptor.price.sizes[member.demand].cost
        return Draft(
            trial,
            choice.taken,
            (*draft.assignments, choice.assignment),
            {**draft.replacements, **choice.replacements},
            draft.cost - least + self._policy.cost_of(choice.assignment.plan, choice.taken),
            (*draft.members, member),
        )

    def _choices(
        self, draft: Draft, member: Member, demand: Demand, *, keeps_all: bool
    ) -> Steps[list[Choice]]:
        policy, workload = self._policy, member.workload
        size = policy.preemptor.price.sizes[member.demand]
        effort = _MAX_BACKTRACK_CHECKS // 10 if keeps_all else self._effort
        victims, moves = self._victims, self._replacements
        task = Task(policy, victims, moves, draft, workload, demand, size, effort, keeps_all)
        plan = yield from place_in_free_room(
            draft.trial, workload, demand, task.affords, avoiding(self._avoid), member.among
        )
        if plan and policy.allows(draft.taken, task.others + policy.cost_of(plan, draft.taken)):
            task.offer(Choice(draft.taken, Assignment(workload, plan), {}))
            if not keeps_all:
                return task.choices
        barred = yield from workload.vetoes(draft.trial.neighbours)
        # In one chain of drafts room only gets scarcer, so a node that fails once stays out.
        hopeless = set() if keeps_all else self._hopeless.setdefault(demand, set())
        for _, name, residents in (yield from self._ranked_for(size, member.among, demand)):
            if name in hopeless or demand.node.pinned_to not in ("", name):
                continue
            if node := draft.trial.node(name):
                is_vetoed = any(veto(name) for veto in barred)
                if not (yield from NodeSearch(task, residents, node, is_vetoed).run()):
                    hopeless.add(name)
            yield
            if task.is_done or (not policy.this_pass.frees_room and task.spent > _MAX_MOVE_CHECKS):
                break
        self._spent_backtracking += task.spent if keeps_all else 0
        return task.choices

    def _ranked_for(
        self, size: PodSize, among: frozenset[str] | None, demand: Demand
    ) -> Steps[list[_Ranked]]:
        def allowed(ranked: list[_Ranked]) -> list[_Ranked]:
            return [
                e for e in ranked if e[1] not in self._avoid and (among is None or e[1] in among)
            ]

        snapshot, name = self._policy.state.snapshot, demand.node.pinned_to
        # Each suspended pod searches by itself, and can use only its own node. Moves go by all nodes.
        if name and self._policy.this_pass.frees_room and (node := snapshot.node(name)):
            return allowed((yield from self._rank(size, [(name, node)])))
        if size not in self._rankings:
            self._rankings[size] = yield from self._rank(size, snapshot.named_nodes())
        if (size, among) not in self._ranked:
            self._ranked[size, among] = allowed(self._rankings[size])
        return self._ranked[size, among]

    def _rank(self, size: PodSize, nodes: list[tuple[str, NodeState]]) -> Steps[list[_Ranked]]:
        policy, state = self._policy, self._policy.state
        # The estimates count all reserved room as taken, but the preemptor can have that of these.
        reservations = filter(None, (state.reservations.get(policy.preemptor.key), *policy.beaten))
        yielding = {spot.node for reservation in reservations for spot in reservation.spots}
        ranked: list[_Ranked] = []
        free_gpus = 0.0
        for batch in batches(nodes, 16):
            for name, node in batch:
                residents = state.forecaster.residents(name, node)
                if not policy.this_pass.frees_room:
                    free_gpus += residents.free_gpus
                if name in yielding:
                    ranked.append(
                        (Outlook(PreemptionReason.YIELD, 0, ORDINARY, 0), name, residents)
                    )
                elif outlook := self._outlooks(policy, residents, size):
                    ranked.append((outlook, name, residents))
            yield
        # Moves only rearrange, so they cannot help a cluster that is simply full.
        if not policy.this_pass.frees_room and free_gpus < size.devices * size.part - 1e-6:
            ranked = [entry for entry in ranked if entry[1] in yielding]
        return sorted(ranked)
