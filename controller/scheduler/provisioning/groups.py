"""The waiting workloads that a new node might help."""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from controller.scheduler import endings
from controller.scheduler.backfill import Claimant, Window
from controller.scheduler.gangs import Member
from controller.scheduler.queue import order
from controller.scheduler.queue.classes import EquivalenceClass, RequeueOn
from controller.scheduler.queue.turns import Bid, Contest, Tally, Turn
from controller.scheduler.quota import users
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import NO_BUDGET, Team
from controller.scheduler.reservations import Reservation
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach, Workload
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import Steps, batches

Bundle = tuple[Member, ...]
"""Pods that have to share a node, as they share a claim. Nearly always it is one pod."""

# One round looks at this much. The rest get their turn as those before them start.
_MAX_CLASSES = 256
_MAX_CLASSES_OF_A_TENANT = 64
_MAX_PODS_OF_A_CLASS = 4096


@dataclass(frozen=True, eq=False)
class PendingGroup:
    """A gang, or the pods of one equivalence class."""

    subject: Hashable
    """What its backoffs are noted under. A pod's replacement has the same."""
    team: Team
    tenant: str
    """Its team's name, or its namespace's where that has no budget."""
    is_gang: bool
    bundles: Sequence[Bundle]
    pod_keys: Sequence[str]
    reservation: Reservation | None
    least_cost: Cost
    window: Window
    """The planned starts that it must not delay."""

    @property
    def subjects(self) -> list[Hashable]:
        """With its first pod's owner, since a replacement may ask for something a little different."""
        pod = self.bundles[0][0].workload.pod
        return [self.subject, *(owner_subjects(pod) if pod else ())]


def owner_subjects(pod: Pod) -> list[Hashable]:
    """A tenant can write any owner, so it counts only within the pod's namespace."""
    meta = pod.metadata
    return [("owner", meta.namespace, meta.owner.uid)] if meta.owner else []


def _lacks_only_room(eq_class: EquivalenceClass, state: ClusterState) -> bool:
    """Limits are left out here, since what a pod costs depends on the GPU that it gets."""
    asks, requeue_on = eq_class.asks, eq_class.failure.requeue_on
    if asks.demand is None or asks.demand.node.pinned_to or not asks.demand.requests:
        return False
    if requeue_on in (RequeueOn.NEVER, RequeueOn.HARDWARE) or not eq_class.is_whole:
        return False
    team = state.teams.of(asks.namespace)
    if eq_class.reach is Reach.WAIT or asks.history.refused or team.problem:
        return False
    reservation = state.reservations.get(eq_class.head_key)
    return not (reservation and reservation.is_promised)


def _gang_bundles(members: Sequence[Member]) -> list[Bundle]:
    bundles: dict[int, list[Member]] = {}
    for position, member in enumerate(members):
        first = position
        while (follows := members[first].follows) is not None:
            first = follows
        bundle = bundles.setdefault(first, [])
        bundle.append(member._replace(follows=0 if bundle else None))
    return [tuple(bundle) for bundle in bundles.values()]


def _lone_bundles(workloads: Iterable[Workload], brought: set[str]) -> list[Bundle]:
    """A claim that several pods name needs its GPUs only once."""
    bundles: list[Bundle] = []
    for workload in workloads:
        keys = [claim.key for claim in workload.claims.unallocated]
        if brought.isdisjoint(keys):
            brought.update(keys)
            bundles.append((Member(workload, workload.demand),))
    return bundles


def tenant_of(namespace: str, state: ClusterState) -> str:
    return state.teams.of(namespace).name or f"namespace/{namespace}"


def _window_of(eq_class: EquivalenceClass, state: ClusterState, now: float) -> Window:
    seconds = endings.seconds_of(member.workload for member in eq_class.front())
    claimant = Claimant.of(state, eq_class.namespace, eq_class.head.priority, eq_class.least_cost)
    return Window.from_now(state, now, seconds, eq_class.head_key).yielding_to(claimant)


def groups_of(
    classes: Iterable[EquivalenceClass], state: ClusterState, now: float
) -> Steps[list[PendingGroup]]:
    """The first few in the queue of each tenant, so that none can crowd out the others."""
    by_tenant: dict[str, list[EquivalenceClass]] = {}
    for eq_class in classes:
        has_failed = eq_class.is_inadmissible or eq_class.reported
        if eq_class.members and has_failed and _lacks_only_room(eq_class, state):
            by_tenant.setdefault(tenant_of(eq_class.namespace, state), []).append(eq_class)
    lines = {}
    for own in by_tenant.values():
        turns: dict[EquivalenceClass, Turn] = {}
        for batch in batches(own):
            turns |= {c: order.turn_of(c, state) for c in batch if c.members}
            yield
        if line := heapq.nsmallest(_MAX_CLASSES_OF_A_TENANT, turns, turns.__getitem__):
            lines[line[0]] = line
    heads = yield from order.first_in_order(lines, state, _MAX_CLASSES, heads_only=True)
    firsts = [lines[found.eq_class] for found in heads]
    chosen = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*firsts)))
    groups, brought = [], set[str]()
    for eq_class in itertools.islice(chosen, _MAX_CLASSES):
        yield
        if not eq_class.is_whole:
            continue
        asks, is_gang, window = eq_class.asks, eq_class.is_gang, _window_of(eq_class, state, now)
        team = state.teams.of(asks.namespace)
        if not (yield from window.allows(team, eq_class.least_cost)) or not eq_class.is_whole:
            continue
        if is_gang:
            bundles = _gang_bundles(eq_class.front())
        else:
            first = yield from order.first_in_order([eq_class], state, _MAX_PODS_OF_A_CLASS)
            bundles = _lone_bundles((found.workload for found in first), brought)
        if not bundles or not eq_class.members:
            continue
        group = PendingGroup(
            eq_class.owner if is_gang else (asks.namespace, asks.demand, asks.rules, asks.gang),
            team,
            tenant_of(eq_class.namespace, state),
            is_gang,
            bundles,
            list(eq_class.members),
            state.reservations.get(eq_class.head_key),
            eq_class.least_cost,
            window,
        )
        groups.append(group)
    return groups


def next_group(
    groups: Sequence[PendingGroup], packed: Mapping[str, Cost], state: ClusterState
) -> int:
    """The position of the one whose turn it is, with what each tenant has packed counted as used."""
    tally, teams = Tally(state, adds_nodes=True), state.teams
    team_of = {tenant: teams.named(tenant) for tenant in (*packed, *(g.tenant for g in groups))}
    for team in dict.fromkeys(team_of.values()):
        tally.start_from(state.quota.to_provision(team))
    for tenant, cost in packed.items():
        tally.count(team_of[tenant], cost)
    turns: dict[Team, list[tuple[Turn, int]]] = {}
    for position, group in enumerate(groups):
        first, team = group.bundles[0][0].workload, team_of[group.tenant]
        use = state.users.use_of(
            team.name, users.user_of(teams, first.asks.namespace, first.labels)
        )
        if team is NO_BUDGET:  # each of its tenants is one user
            use += packed.get(group.tenant, FREE).memory
        turn = Turn.of(first, tally.tier(team, group.least_cost), use)
        turns.setdefault(team, []).append((turn, position))
    contest = Contest(tally)
    for team, own in turns.items():
        turn, position = min(own)
        least = min((groups[n].least_cost for _, n in own), key=lambda cost: cost.memory)
        contest.put(team, Bid(team.name, turn, groups[position].least_cost, least))
    return min(turns[teams.named(bid.team)])[1] if (bid := contest.first()) else 0
