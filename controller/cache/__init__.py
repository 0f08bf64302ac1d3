"""Follows the API server, and keeps what the scheduler knows current. It writes nothing."""

from collections.abc import Sequence

from controller.cache.activities import Activities
from controller.cache.charges import Charges, DelegatedCharges
from controller.cache.dead_gpus import DeadGpus
from controller.cache.gang_book import GangBook
from controller.cache.ledger import Ledger
from controller.cache.pod_resolver import PodResolver
from controller.cache.pod_states import Phase, PodStates
from controller.cache.snapshot_keeper import SnapshotKeeper
from controller.cache.suspendables import Suspendables
from controller.cache.watches import Watches
from controller.scheduler.events import Events
from controller.scheduler.placement.fragmentation import Fragmentation
from controller.scheduler.placement.neighbours import Neighbours, PlacedPod
from controller.scheduler.snapshot import Snapshot
from controller.scheduler.state import ClusterState, Lookups, Spared, Tuning
from controller.scheduler.workload import Workload
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.k8s.disruption import DisruptionBudget
from gpu_core.k8s.objects import Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import Steps


class Cache(Lookups):
    """One copy of the cluster: the watched objects, and all that is worked out from them."""

    def __init__(self, client: Client, policy: Policy, tuning: Tuning, clock: Clock) -> None:
        self.clock = clock
        self.events = events = Events()
        self.watches = watches = Watches(client)
        self.ledger = ledger = Ledger(watches.claims, watches.gpu_nodes, events)
        self.pods = pods = PodStates(watches.pods, events, clock)
        neighbours = Neighbours(watches.nodes.items, watches.labels_of)
        self.state = ClusterState(Snapshot(Fragmentation(), neighbours, events), tuning, self)
        charging = Charges if policy.allocator == "controller" else DelegatedCharges
        self.charges = charging(watches, ledger, pods, self.state)
        self.keeper = SnapshotKeeper(watches, ledger, pods, self.charges, self.state, clock)
        self.activities = Activities(watches)
        self.suspendables = Suspendables(watches, ledger, self.activities, self.state.teams)
        self.others = self.keeper.others
        self.resolver = PodResolver(watches, ledger, self.keeper, self.state.teams, policy, clock)
        self.gangs = GangBook(client, watches, ledger, pods, events, clock)
        self.dead_gpus = DeadGpus(watches.gpu_nodes, events, clock)

    def resource_quotas(self, namespace: str) -> Sequence[Unparsed]:
        return self.watches.quotas_by_namespace[namespace]

    def disruption_budgets(self, namespace: str) -> Sequence[DisruptionBudget]:
        return self.watches.disruption_budgets_by_namespace[namespace]

    def spared(self, pod: Pod) -> Spared | None:
        return self.pods.get(pod).spared

    def is_waiting(self, pod: Pod) -> bool:
        current = self.watches.pods.get(pod.key)
        if current is None or current.metadata.uid != pod.metadata.uid or current.finished:
            return False
        if current.started:
            return self.pods.asks_to_resume(current)
        is_held_up = current.other_gates or current.metadata.deletion_timestamp
        return not is_held_up and self.pods.get(current).phase in (Phase.NEW, Phase.WAITING)

    def is_vacating(self, claim_key: str) -> bool:
        return self.ledger.vacated_by(claim_key) is not None

    def is_suspended(self, claim_key: str) -> bool:
        """It does not go by the snapshot, which may still show a suspension that is called off."""
        users = (pod for pod in self.watches.pods_by_claim[claim_key] if not pod.finished)
        steps = filter(None, map(self.pods.suspension_of, users))
        is_left = claim_key in self.keeper.placed_pods.suspended_claims
        return is_left or any(step.keeps_off_the_gpu for step in steps)

    def idle_since(self, pod: Pod) -> float | None:
        return self.activities.idle_since(self._latest(pod))

    def _latest(self, pod: Pod) -> Pod:
        """A search may have a pod from before its start, as that changes nothing about its node."""
        current = self.watches.pods.get(pod.key)
        return current if current and current.metadata.uid == pod.metadata.uid else pod

    def can_suspend(self, pod: Pod) -> bool:
        pod = self._latest(pod)
        if not (pod.started and self.suspendables.asks(pod)) or self.pods.is_leaving(pod):
            return False
        found = self.pods.suspension_of(pod)
        return not (found and found.keeps_off_the_gpu) and not self.suspendables.obstacle(pod)

    def replacement_of(self, placed: PlacedPod) -> Steps[Workload | None]:
        return self.resolver.replacement_of(placed.pod)
