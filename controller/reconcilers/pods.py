"""All the work for one pod. Only one worker has a pod at a time, so its writes never cross."""

from collections.abc import Iterable

from controller.reconcilers.allocation.allocator import Allocator
from controller.reconcilers.allocation.delegated_pods import DelegatedPods, hint_at_translation
from controller.reconcilers.allocation.pending_pods import PendingPods
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.disruption.stuck_pods import StuckPods
from controller.reconcilers.handle import Handle
from controller.reconcilers.status import stored_holds
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod

_ALIAS = "resource.kubernetes.io/pod-claim-name"


def completed(pod: Pod, owned: Iterable[Claim]) -> dict[str, str] | None:
    """The whole list, from alias to claim name, if the pod's lacks one of the claims that it owns."""
    listed = {s.name: s.resource_claim_name or "" for s in pod.status.resource_claim_statuses}
    missing = {alias for alias, key in pod.claim_keys().items() if key is None}
    if not listed or not missing:
        return None
    owned = [claim for claim in owned if claim.metadata.namespace == pod.metadata.namespace]
    found = {
        alias: claim.metadata.name
        for claim in sorted(owned, key=lambda claim: bool(claim.status.allocation))
        if (alias := claim.metadata.annotations.get(_ALIAS)) in missing and alias
    }
    return {alias: name for alias, name in (listed | found).items() if name} if found else None


class Pods:
    """`claim_keys` gets the claims of each pod that is no longer expected to use them."""

    def __init__(
        self,
        handle: Handle,
        admitting: Allocator,
        evicting: Disruptor,
        unstarted: PendingPods | DelegatedPods,
        stuck: StuckPods,
        claim_keys: WorkQueue,
    ) -> None:
        self._handle = handle
        self._admitting = admitting
        self._evicting = evicting
        self._unstarted = unstarted
        self._stuck = stuck
        self._claim_keys = claim_keys

    async def reconcile(self, key: str) -> float | None:
        handle, pods = self._handle, self._handle.watches.pods
        await self._evicting.write(key)
        await self._admitting.write(key)
        pod = pods.get(key)
        if pod is None or pod.finished or pod.started:
            handle.pending.remove(key)  # a worker may have put it back since the change was seen
        if pod is None or pod.finished:
            return None
        if retry_seconds := await self._evicting.finish(pod):
            return retry_seconds
        await stored_holds.store(handle, pod)
        if (pod := pods.get(key)) is None:
            return None
        if claims := completed(pod, handle.watches.claims_by_owner[pod.metadata.uid]):
            await handle.writes.list_claims(pod, claims)
            return 0
        if not pod.spec.node_name:
            scheduler_allocates = isinstance(self._unstarted, DelegatedPods)
            await hint_at_translation(handle, pod, scheduler_allocates=scheduler_allocates)
        delays = []
        if not pod.started and (pod.spec.resource_claims or pod.gated):
            delays.append(await self._unstarted.reconcile(pod))
            if not handle.attempts.expects(pod):
                for claim_key in pod.used_claim_keys():
                    self._claim_keys.add(claim_key)
        if pod.spec.node_name:
            delays.append(await self._stuck.reconcile(pods.get(key) or pod))
        return min((delay for delay in delays if delay is not None), default=None)
