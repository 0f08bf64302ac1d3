"""The idle rule: which pods give way to any workload that waits, whatever their rights."""

from collections.abc import Iterable, Iterator, Sequence

from controller.scheduler.placement.neighbours import PlacedPod
from controller.scheduler.preemption.preemptor import Preemptor
from controller.scheduler.preemption.rights import Rights
from controller.scheduler.preemption.victims import Victim, VictimSet
from controller.scheduler.quota import costs
from controller.scheduler.quota.costs import FREE, Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.state import ClusterState
from controller.scheduler.workload import Reach


class IdlePods:
    """The idle pods, as one preemptor sees them at one moment."""

    def __init__(
        self, state: ClusterState, rights: Rights, preemptor: Preemptor, now: float
    ) -> None:
        self._state = state
        self._rights = rights
        self._preemptor = preemptor
        self._now = now
        self._by_namespace = state.snapshot.neighbours.giving_way_in
        # The rule is the idle pod's team's, so it holds for one with preemptionPolicy Never too.
        takes_idle = preemptor.reach is not Reach.WAIT and not preemptor.replaces_idle
        namespaces = self._by_namespace if takes_idle else ()
        self.teams = dict.fromkeys(map(state.teams.of, namespaces))
        """Those that have any."""
        self.exist = bool(self.teams)

    def in_teams(self, teams: Iterable[Team]) -> Iterator[PlacedPod]:
        wanted = set(teams)
        for namespace in list(self._by_namespace):
            if self._state.teams.of(namespace) in wanted:
                yield from self._by_namespace.members(namespace)

    def is_due(self, pod: PlacedPod) -> bool:
        """For a pod that has been warned. It may be busy again, or its team's rule have changed."""
        if pod.terminating or pod.is_off_its_gpu or pod.permanent:
            return False
        after = self._state.teams.of(pod.namespace).idle_after_seconds
        since = self._state.lookups.idle_since(pod.pod)
        return after is not None and since is not None and since + after <= self._now

    def _cost_of(self, pods: Iterable[PlacedPod]) -> Cost:
        cost = FREE
        for pod in pods:
            if node := self._state.snapshot.node(pod.node):
                cost += costs.of_shares(node, node.shares_of(pod.claim_keys))
        return cost

    def would_come_back(self, pods: Sequence[PlacedPod], gone: Sequence[PlacedPod] = ()) -> bool:
        """Whether their replacements would take the room straight back, if they were evicted.

        They would then lose their state, and the preemptor gain nothing. `gone` are evicted too.
        """
        if not all(pod.pod.would_be_recreated for pod in pods):
            return False
        teams = self._state.teams
        if (team := teams.of(pods[0].namespace)) is teams.of(self._preemptor.namespace):
            return max(pod.priority for pod in pods) > self._preemptor.priority
        cost = self._cost_of(pods)
        account = self._rights.account_of(team).minus(cost + self._cost_of(gone))
        return account.guaranteed_levels(cost) > self._rights.shared_levels(team)

    def go_together(self, taken: VictimSet, victim: Victim, *, is_idle: bool) -> bool:
        """Another tree loses idle pods or busy ones. With the idle gone, it may borrow nothing."""
        own, team_of = self._state.teams.of(self._preemptor.namespace), self._state.teams.of
        kin = (*self._kin_of(victim, taken.victims), victim)
        others = (v for v in kin if v.pods and team_of(v.namespace) is not own)
        return len({is_idle if v is victim else v in taken.idle for v in others}) <= 1

    def _kin_of(self, victim: Victim, among: Iterable[Victim]) -> list[Victim]:
        """Those of its tree."""
        root = self._state.teams.of(victim.namespace).path[0]
        return [v for v in among if self._state.teams.of(v.namespace).path[0] is root]

    def is_evicted_in_vain(self, taken: VictimSet, victim: Victim) -> bool:
        gone = [pod for other in self._kin_of(victim, taken.idle) for pod in other.pods]
        return self.would_come_back(victim.pods, gone)
