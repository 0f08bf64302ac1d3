"""What the reconcilers of one term have in common."""

from dataclasses import dataclass

from controller.cache.cluster import Cluster
from controller.cache.dead_gpus import DeadGpus
from controller.cache.gang_book import GangBook
from controller.cache.ledger import Ledger
from controller.cache.pod_resolver import PodResolver
from controller.cache.pod_states import AttemptBook
from controller.cache.watches import Watches
from controller.reconcilers.writes import Writes
from controller.scheduler.queue.pending import PendingQueue
from gpu_core import names
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.client.events import Recorder
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock


@dataclass(frozen=True)
class Handle:
    clock: Clock
    watches: Watches
    ledger: Ledger
    cluster: Cluster
    resolver: PodResolver
    gangs: GangBook
    pending: PendingQueue
    attempts: AttemptBook
    pod_keys: WorkQueue
    """The pods that are due to be reconciled."""
    writes: Writes
    events: Recorder
    dead_gpus: DeadGpus

    def requeue_pods_of(self, claim: Claim) -> None:
        for pod in self.watches.pods_by_claim[claim.key]:
            if not pod.started:
                self.pod_keys.add(pod.key)

    def requeue_gang(self, gang: str) -> None:
        """For its members that wait."""
        for pod in self.watches.pods_by_gang[gang]:
            if not pod.spec.node_name and not self.attempts.is_placed(pod):
                self.pod_keys.add(pod.key)

    async def report(self, pod: Pod, no_fit: NoFit) -> None:
        """Tells a pod why it waits: in its condition, and in an event if the reason is new."""
        current = pod.condition(names.POD_CONDITION)
        is_new = current is None or current.reason != no_fit.reason
        if is_new or no_fit.reason is Reason.INVALID_PARAMETERS:
            self.events.warn(pod, no_fit.reason, no_fit.message)
        await self.writes.set_condition(pod, False, no_fit.reason, no_fit.message)
