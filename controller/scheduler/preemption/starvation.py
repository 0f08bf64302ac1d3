"""The last resort for a workload that has waited long: it holds the GPUs that are nearest to free."""

from collections.abc import Collection

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import positions
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.forecast import Residents
from controller.scheduler.preemption.policy import Harm, Outlook, PreemptionPolicy, Scope, VictimSet
from controller.scheduler.preemption.preemptor import MakeRoom
from controller.scheduler.preemption.replacements import Replacements
from controller.scheduler.preemption.search import Search
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota.costs import FREE, Cost, PodSize
from controller.scheduler.reservations import Backoff, Purpose, Reservation, ReservedSpot
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState
from gpu_core.runtime.steps import Steps

_NODES_PER_HOLD = 8
_FIRST_HOLD_SECONDS = 3600
_LONGEST_HOLD_SECONDS = 24 * 3600
# A pod that has run long is likely to run on. Below this age, that tells nothing.
_YOUNG_SECONDS = 600


class NaturalEnds(PreemptionPolicy):
    """Rights under which every pod is a victim, since it only has to end by itself."""

    def may_take(self, pod: PlacedPod) -> bool:
        return True

    def must_move(self, victim: Victim) -> bool:
        return False

    def outlook(self, residents: Residents, shape: PodSize) -> Outlook | None:
        return 0, 0, residents.evictions_for(shape), -residents.free_gpus

    def affords(self, cost: Cost) -> bool:
        return self.team.affords(FREE, cost)

    def plus(self, victim_set: VictimSet, victim: Victim, cost: Cost) -> VictimSet | None:
        age = max(_YOUNG_SECONDS, self.now - victim.since)
        work = victim_set.harm.work_lost + max(1, victim.cost.memory) * age
        return VictimSet((*victim_set.victims, victim), harm=Harm(work_lost=work))


def nearest(
    policy: PreemptionPolicy,
    reservations: list[Reservation],
    avoid: Collection[str] = (),
    effort: int | None = None,
) -> Steps[Draft | None]:
    """Where the fewest pods, and the youngest, have to end. Only `reservations` may be counted on to go."""
    state = policy.state
    patience = NaturalEnds(state, policy.forecast, policy.preemptor, policy.now, policy.obstacles)
    patience.scope, patience.beaten = Scope(evicts=True), reservations
    return Search(patience, Victims(state.snapshot), Replacements(patience), avoid, effort).run()


def load_under(reservation: Reservation, snapshot: Snapshot) -> float:
    """How much is still booked on the GPUs that are held."""
    load = 0.0
    for spot in reservation.spots:
        if node := snapshot.booked(spot.node):
            gpus = {positions(node.gpus).get(name) for name, _ in spot.shares} - {None}
            load += sum(
                occupancy.load for gpu, occupancy in enumerate(node.occupancies) if gpu in gpus
            )
    return load


def hold_seconds(lapses: int) -> float:
    """Each hold lasts twice as long as the last, so that in the end one outlasts the pods under it."""
    return min(_LONGEST_HOLD_SECONDS, _FIRST_HOLD_SECONDS * 2.0 ** min(lapses, 10))


def has_vacancy(state: ClusterState, namespace: str) -> bool:
    """Holds leave GPUs idle, so there are few: one for every eight nodes, or one for each team."""
    reservations, nodes, team_of = (
        state.reservations.starving_on_gpus,
        state.snapshot.node_count,
        state.teams.of,
    )
    if (count := reservations.total()) < max(1, nodes // _NODES_PER_HOLD):
        return True
    return count < nodes // 2 and team_of(namespace) not in map(team_of, reservations)


def plan(policy: PreemptionPolicy) -> Steps[MakeRoom | None]:
    state, preemptor, least = policy.state, policy.preemptor, policy.preemptor.price.least
    before = state.reservations.get(preemptor.key)
    weaker = [
        reservation for reservation in policy.beaten if reservation.purpose is Purpose.STARVATION
    ]
    if not policy.team.affords(policy.committed, least):
        # Its own team's smaller workloads starve it. GPUs would only idle, so it holds budget alone.
        reservations = state.reservations.starving.values()
        rivals = [
            h for h in reservations if not h.spots and state.teams.of(h.namespace) is policy.team
        ]
        if before or any(reservation not in weaker for reservation in rivals):
            return None
        places = tuple(ReservedSpot(member.workload.pod, None) for member in preemptor.members)
        return MakeRoom(_hold(policy, places, least), yielded=tuple(rivals))
    weaker = [reservation for reservation in weaker if reservation.spots]
    if (before and before.spots) or not (weaker or has_vacancy(state, preemptor.namespace)):
        return None
    failed_on = state.reservations.backoffs.get(preemptor.key, Backoff()).failed_on
    draft = yield from nearest(policy, weaker, failed_on)
    if draft is None and failed_on:
        draft = yield from nearest(policy, weaker)
    if draft is None:
        return None
    yielded = [victim.reservation for victim in draft.victim_set.victims if victim.reservation]
    if not yielded and not has_vacancy(state, preemptor.namespace):
        if not weaker:
            return None
        yielded = weaker[:1]
    places = preemptor.places([assignment.plan for assignment in draft.assignments])
    return MakeRoom(_hold(policy, places, draft.cost), yielded=tuple(yielded))


def _hold(policy: PreemptionPolicy, places: tuple[ReservedSpot, ...], cost: Cost) -> Reservation:
    preemptor, now = policy.preemptor, policy.now
    lapses = policy.state.reservations.backoffs.get(preemptor.key, Backoff()).lapses
    return Reservation(
        preemptor.key,
        preemptor.namespace,
        preemptor.priority,
        Purpose.STARVATION,
        places,
        cost,
        now,
        now + hold_seconds(lapses),
        lapses,
    )
