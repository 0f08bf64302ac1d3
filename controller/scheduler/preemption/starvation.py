"""The last resort for a workload that has waited long: it holds the GPUs that are nearest to free."""

from collections.abc import Collection

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.placement.node_state import positions
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.forecast import Residents
from controller.scheduler.preemption.policy import Harm, Outlook, Rights, Scope, Tally
from controller.scheduler.preemption.preemptor import MakeRoom
from controller.scheduler.preemption.replacements import Landings
from controller.scheduler.preemption.search import Search
from controller.scheduler.preemption.victims import Victim, Victims
from controller.scheduler.quota.costs import FREE, Cost, Shape
from controller.scheduler.reservations import Backoff, Hold, Place, Purpose
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import View
from gpu_core.runtime.steps import Steps

_NODES_PER_HOLD = 8
_FIRST_HOLD_SECONDS = 3600
_LONGEST_HOLD_SECONDS = 24 * 3600
# A pod that has run long is likely to run on. Below this age, that tells nothing.
_YOUNG_SECONDS = 600


class Patience(Rights):
    """Rights under which every pod is a victim, since it only has to end by itself."""

    def may_take(self, pod: PlacedPod) -> bool:
        return True

    def must_move(self, victim: Victim) -> bool:
        return False

    def outlook(self, residents: Residents, shape: Shape) -> Outlook | None:
        return 0, 0, residents.evictions_for(shape), -residents.free_gpus

    def affords(self, cost: Cost) -> bool:
        return self.team.affords(FREE, cost)

    def plus(self, tally: Tally, victim: Victim, cost: Cost) -> Tally | None:
        age = max(_YOUNG_SECONDS, self.now - victim.since)
        work = tally.harm.work_lost + max(1, victim.cost.memory) * age
        return Tally((*tally.victims, victim), harm=Harm(work_lost=work))


def nearest(
    rights: Rights, holds: list[Hold], avoid: Collection[str] = (), effort: int | None = None
) -> Steps[Draft | None]:
    """Where the fewest pods, and the youngest, have to end. Only `holds` may be counted on to go."""
    view = rights.view
    patience = Patience(view, rights.forecast, rights.claimant, rights.now, rights.obstacles)
    patience.scope, patience.beaten = Scope(evicts=True), holds
    return Search(patience, Victims(view.snapshot), Landings(patience), avoid, effort).run()


def load_under(hold: Hold, snapshot: Snapshot) -> float:
    """How much is still booked on the GPUs that are held."""
    load = 0.0
    for spot in hold.spots:
        if node := snapshot.booked(spot.node):
            gpus = {positions(node.cards).get(name) for name, _ in spot.shares} - {None}
            load += sum(usage.load for gpu, usage in enumerate(node.usages) if gpu in gpus)
    return load


def hold_seconds(lapses: int) -> float:
    """Each hold lasts twice as long as the last, so that in the end one outlasts the pods under it."""
    return min(_LONGEST_HOLD_SECONDS, _FIRST_HOLD_SECONDS * 2.0 ** min(lapses, 10))


def has_vacancy(view: View, namespace: str) -> bool:
    """Holds leave GPUs idle, so there are few: one for every eight nodes, or one for each team."""
    holds, nodes, team_of = view.holds.starving_on_gpus, view.snapshot.node_count, view.teams.of
    if (count := holds.total()) < max(1, nodes // _NODES_PER_HOLD):
        return True
    return count < nodes // 2 and team_of(namespace) not in map(team_of, holds)


def plan(rights: Rights) -> Steps[MakeRoom | None]:
    view, claimant, least = rights.view, rights.claimant, rights.claimant.price.least
    before = view.holds.get(claimant.key)
    weaker = [hold for hold in rights.beaten if hold.purpose is Purpose.STARVATION]
    if not rights.team.affords(rights.committed, least):
        # Its own team's smaller workloads starve it. GPUs would only idle, so it holds budget alone.
        holds = view.holds.starving.values()
        rivals = [h for h in holds if not h.spots and view.teams.of(h.namespace) is rights.team]
        if before or any(hold not in weaker for hold in rivals):
            return None
        places = tuple(Place(member.workload.pod, None) for member in claimant.members)
        return MakeRoom(_hold(rights, places, least), yielded=tuple(rivals))
    weaker = [hold for hold in weaker if hold.spots]
    if (before and before.spots) or not (weaker or has_vacancy(view, claimant.namespace)):
        return None
    failed_on = view.holds.backoffs.get(claimant.key, Backoff()).failed_on
    draft = yield from nearest(rights, weaker, failed_on)
    if draft is None and failed_on:
        draft = yield from nearest(rights, weaker)
    if draft is None:
        return None
    yielded = [victim.hold for victim in draft.tally.victims if victim.hold]
    if not yielded and not has_vacancy(view, claimant.namespace):
        if not weaker:
            return None
        yielded = weaker[:1]
    places = claimant.places([arrival.plan for arrival in draft.arrivals])
    return MakeRoom(_hold(rights, places, draft.cost), yielded=tuple(yielded))


def _hold(rights: Rights, places: tuple[Place, ...], cost: Cost) -> Hold:
    claimant, now = rights.claimant, rights.now
    lapses = rights.view.holds.backoffs.get(claimant.key, Backoff()).lapses
    return Hold(
        claimant.key,
        claimant.namespace,
        claimant.priority,
        Purpose.STARVATION,
        places,
        cost,
        now,
        now + hold_seconds(lapses),
        lapses,
    )
