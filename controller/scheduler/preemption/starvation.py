"""The last resort for a workload that has waited long: it reserves the GPUs that are nearest to free."""

import math

from controller.scheduler.decisions import MakeRoom
from controller.scheduler.forecast import Residents
from controller.scheduler.placement.neighbours import ORDINARY, PlacedPod
from controller.scheduler.preemption import search
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.outlooks import Outlook
from controller.scheduler.preemption.passes import Pass
from controller.scheduler.preemption.policy import PreemptionPolicy
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.victims import Harm, Victim, VictimSet
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.quota.teams import Team
from controller.scheduler.reservations import (
    Purpose,
    Reservation,
    ReservedSpot,
    gpus_under,
    starvation_seconds,
)
from controller.scheduler.state import ClusterState
from gpu_core.runtime.steps import Steps

_NODES_PER_RESERVATION = 8
_PART_OF_THE_GPUS = 8
# A pod that has run long is likely to run on. Below this age, that tells nothing.
_YOUNG_SECONDS = 600


class _NaturalEnds(PreemptionPolicy):
    """A policy under which every pod is a victim, since it only has to end by itself."""

    def __init__(self, base: PreemptionPolicy, beaten: list[Reservation]) -> None:
        super().__init__(base.state, base.prospects, base.preemptor, base.now, base.obstacles)
        self.this_pass, self.beaten, self.room = Pass(evicts=True), beaten, base.room

    def may_take(self, pod: PlacedPod) -> bool:
        return True

    def may_lose(self, team: Team) -> float:
        return math.inf

    def must_move(self, victim: Victim) -> bool:
        return False

    def last_resorts(self, residents: Residents) -> list[PlacedPod]:
        slow = (pod for pod in residents.last_resorts if pod.terminating)
        return [pod for pod in slow if pod.key not in self.forecast.leaving]

    def suspended_on(self, residents: Residents) -> list[PlacedPod]:
        """Such a pod does not end until it has resumed, which the reservation itself would prevent."""
        return []

    def plus(self, taken: VictimSet, victim: Victim, cost: Cost) -> VictimSet | None:
        age = max(_YOUNG_SECONDS, self.now - victim.since)
        work = taken.harm.work_lost + max(1, victim.cost.memory) * age
        return VictimSet((*taken.victims, victim), harm=Harm(work_lost=work))


def _outlook_of(_: PreemptionPolicy, residents: Residents, size: PodSize) -> Outlook:
    return Outlook(0, 0, ORDINARY, residents.evictions_for(size), (-residents.free_gpus,))


def nearest(
    policy: PreemptionPolicy,
    weaker: list[Reservation],
    avoid: frozenset[str] = frozenset(),
    effort: int | None = None,
) -> Steps[Draft | None]:
    """Where the fewest pods, and the youngest, have to end. Of reservations, only `weaker` may go."""
    ends = _NaturalEnds(policy, weaker)
    return search.find(ends, ends.victims(), Replacements(ends), avoid, effort, _outlook_of)


def most_gpus(state: ClusterState) -> int:
    """How many GPUs these reservations may keep in all: an eighth of them, or one node's."""
    cluster = state.quota.entitlements
    return max(cluster.capacity.total() // _PART_OF_THE_GPUS, *cluster.node_sizes, 0)


def has_vacancy(state: ClusterState, namespace: str, waiting_since: float, now: float) -> bool:
    """These reservations idle GPUs, so there are few: one for eight nodes, or one for each team.

    A large planned start idles GPUs too, so those of its team that came later wait for it.
    """
    by_namespace, nodes = state.reservations.starving_on_gpus, state.snapshot.node_count
    if now < state.reservations.starvation_rests_until:
        return False
    if state.timetable.has_large_for(namespace, waiting_since):
        return False
    if (count := by_namespace.total()) < max(1, nodes // _NODES_PER_RESERVATION):
        return True
    return count < nodes // 2 and state.teams.of(namespace) not in map(state.teams.of, by_namespace)


def _weaker(policy: PreemptionPolicy) -> list[Reservation]:
    """Two teams that are both within their guarantees do not take these from each other."""
    teams, starving = policy.state.teams, (r for r in policy.beaten if not r.is_promised)
    return [
        found
        for found in starving
        if teams.of(found.namespace) is policy.team
        or not policy.rights.is_guaranteed_to_owner(found)
    ]


def _may_displace(policy: PreemptionPolicy, yielded: list[Reservation], cost: Cost) -> bool:
    """Another team's gives way only to one within the guarantee, or it could be taken straight back."""
    teams = [policy.state.teams.of(found.namespace) for found in yielded]
    own = (found.cost for found, team in zip(yielded, teams, strict=True) if team is policy.team)
    levels = policy.account.minus(sum(own, FREE)).levels
    return all(
        any(
            level.guarantee.has_room(level.committed, cost)
            for level in levels[policy.team.shared_levels(team) :]
        )
        for team in teams
        if team is not policy.team
    )


def _is_rival(policy: PreemptionPolicy, held: Reservation) -> bool:
    """Whether it waits for the same limit. With a reservation each, the smaller would go first."""
    team = policy.state.teams.of(held.namespace)
    theirs, least = policy.state.quota.to_provision(team).levels, policy.preemptor.price.least
    shared = zip(policy.account.levels[: policy.team.shared_levels(team)], theirs, strict=False)
    return team is policy.team or any(
        own.team.refusal(own.committed, least) and own.team.refusal(other.committed, held.cost)
        for own, other in shared
    )


def _budget_alone(policy: PreemptionPolicy, weaker: list[Reservation]) -> MakeRoom | None:
    """For one that smaller workloads under the same limit starve. GPUs would only idle."""
    state, preemptor = policy.state, policy.preemptor
    starving = state.reservations.starving.values()
    rivals = [r for r in starving if not r.spots and _is_rival(policy, r)]
    if any(rival not in weaker for rival in rivals):
        return None
    if not _may_displace(policy, rivals, preemptor.price.least):
        return None
    places = tuple(ReservedSpot.of(member.workload, None) for member in preemptor.members)
    return MakeRoom(_reservation(policy, places, preemptor.price.least), yielded=tuple(rivals))


def reserve(policy: PreemptionPolicy) -> Steps[MakeRoom | None]:
    state, preemptor, least = policy.state, policy.preemptor, policy.preemptor.price.least
    before, backoff = (
        state.reservations.get(preemptor.key),
        state.reservations.starvation_backoff(preemptor.key),
    )
    if policy.now < backoff.not_before:
        policy.obstacles.note_retry(backoff.not_before)
        return None
    weaker, starving = _weaker(policy), state.reservations.starving.values()
    if not policy.account.affords(least):
        return None if before else _budget_alone(policy, weaker)
    weaker = [found for found in weaker if found.spots]
    # Only pods store their parts, so after a failover a gang's lacks those of its awaited members.
    is_partial = bool(before and before.spots and len(before.places) < len(preemptor.members))

    def is_vacant() -> bool:
        return is_partial or has_vacancy(
            state, preemptor.namespace, preemptor.waiting_since, policy.now
        )

    if policy.now < state.reservations.starvation_rests_until:
        policy.obstacles.note_retry(state.reservations.starvation_rests_until)
    if (before and before.spots and not is_partial) or not (weaker or is_vacant()):
        return None
    draft = yield from nearest(policy, weaker, backoff.failed_on)
    if draft is None and backoff.failed_on:
        draft = yield from nearest(policy, weaker)
    if draft is None:
        return None
    yielded = [victim.reservation for victim in draft.taken.victims if victim.reservation]
    if not yielded and not is_vacant():
        if not weaker:
            return None
        yielded = weaker[:1]
    if not _may_displace(policy, yielded, draft.cost):
        return None
    kept = [spot for other in starving if other not in (*yielded, before) for spot in other.spots]
    if gpus_under([*kept, *(a.plan.spot for a in draft.assignments)]) > most_gpus(state):
        return None
    return MakeRoom(_reservation(policy, draft.places, draft.cost), yielded=tuple(yielded))


def _reservation(
    policy: PreemptionPolicy, places: tuple[ReservedSpot, ...], cost: Cost
) -> Reservation:
    preemptor, now = policy.preemptor, policy.now
    lapses = policy.state.reservations.starvation_backoff(preemptor.key).lapses
    return Reservation(
        preemptor.key,
        preemptor.namespace,
        preemptor.priority,
        Purpose.STARVATION,
        places,
        cost,
        now,
        now + starvation_seconds(lapses, keeps_gpus=any(place.spot for place in places)),
        lapses,
    )
