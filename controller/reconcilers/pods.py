"""All the work for one pod. Only one worker has a pod at a time, so its writes never cross."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from anyio.abc import TaskGroup

from controller.engine import LiveEngine
from controller.reconcilers.allocation.allocator import AllocationWriter
from controller.reconcilers.allocation.time_limits import TimeLimits
from controller.reconcilers.disruption.disruptor import Disruptor
from controller.reconcilers.disruption.idle_warnings import IdleWarnings
from controller.reconcilers.disruption.joiners import Joiners
from controller.reconcilers.disruption.stuck_pods import StuckPods
from controller.reconcilers.disruption.suspended_pods import SuspendedPods
from controller.reconcilers.writes import Writes
from gpu_core import names
from gpu_core.api import resource_names, translating
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod


class AllocatorMode(ABC):
    """What the leader does differently under each value of the chart's `allocator`."""

    allocates: bool
    """Whether the controller chooses GPUs, and so has budgets, gangs and autoscaling."""

    @abstractmethod
    async def start(self, tasks: TaskGroup) -> None:
        """Does what must come before the first pod."""

    @abstractmethod
    async def reconcile(self, pod: Pod) -> float | None:
        """For a pod that has claims or our gate, and has not started."""

    def puts_off_telling(self, key: str) -> bool:
        """Whether a pod is not to be told yet why it waits. If so, it will be due when it is."""
        return False

    async def leave_to_scheduler(self, pod: Pod) -> bool:
        """Tells `kubectl gpu why` that the pod waits for kube-scheduler, if that is so."""
        return False


def _completed(pod: Pod, owned: Iterable[Claim]) -> dict[str, str] | None:
    """The whole list, from alias to claim name, if the pod's lacks one of the claims that it owns.

    kube-controller-manager (1.34 to 1.36, at least) writes only the entries that it finds missing,
    which drops the others. Once a lagging cache has set that off, a pod with several templates
    flips between partial lists for ever, and never starts. An entry that we write is ours, and stays.
    """
    listed = {s.name: s.resource_claim_name or "" for s in pod.status.resource_claim_statuses}
    missing = {alias for alias, key in pod.claim_keys().items() if key is None}
    if not listed or not missing:
        return None
    owned = [claim for claim in owned if claim.metadata.namespace == pod.metadata.namespace]
    found = {
        alias: claim.metadata.name
        for claim in sorted(owned, key=lambda claim: bool(claim.status.allocation))
        if (alias := claim.metadata.annotations.get(names.CLAIM_ALIAS)) in missing and alias
    }
    return {alias: name for alias, name in (listed | found).items() if name} if found else None


class Pods:
    """Reconciles pods. The claims of one that is no longer expected to use them go to `claim_keys`."""

    def __init__(
        self,
        engine: LiveEngine,
        writes: Writes,
        allocator: AllocationWriter,
        disruptor: Disruptor,
        mode: AllocatorMode,
        stuck: StuckPods,
        joiners: Joiners,
        idle: IdleWarnings,
        suspended: SuspendedPods,
        time_limits: TimeLimits,
        claim_keys: WorkQueue,
    ) -> None:
        self._engine = engine
        self._watches = engine.cache.watches
        self._writes = writes
        self._allocator = allocator
        self._disruptor = disruptor
        self._mode = mode
        self._stuck = stuck
        self._joiners = joiners
        self._idle = idle
        self._suspended = suspended
        self._time_limits = time_limits
        self._claim_keys = claim_keys

    async def reconcile(self, key: str) -> float | None:
        pods = self._watches.pods
        await self._disruptor.write(key)
        await self._allocator.write(key)
        pod = pods.get(key)
        if pod is None or pod.finished or self._has_its_gpus(pod):
            self._engine.withdraw(key)  # a worker may have put it back since the change was seen
        if pod is None or pod.finished:
            return None
        if retry_seconds := await self._disruptor.finish(pod):
            return retry_seconds
        await self._disruptor.store_reservation(pod)
        if (pod := pods.get(key)) is None:
            return None
        if claims := _completed(pod, self._watches.claims_by_owner[pod.metadata.uid]):
            await self._writes.list_claims(pod, claims)
            return 0
        if not pod.spec.node_name:
            await self._hint_at_translation(pod)
        delays = [await self._time_limits.reconcile(pod)]
        if not pod.started and (pod.spec.resource_claims or pod.gated):
            delays.append(await self._mode.reconcile(pod))
            if not self._engine.cache.pods.is_expected(pod):
                for claim_key in pod.used_claim_keys():
                    self._claim_keys.add(claim_key)
        if pod.spec.node_name and self._mode.allocates:
            delays.append(await self._joiners.reconcile(pods.get(key) or pod))
            delays.append(await self._idle.reconcile(pods.get(key) or pod))
            delays.append(await self._suspended.reconcile(pods.get(key) or pod))
        if pod.spec.node_name:
            delays.append(await self._stuck.reconcile(pods.get(key) or pod))
        return min((delay for delay in delays if delay is not None), default=None)

    def _has_its_gpus(self, pod: Pod) -> bool:
        return pod.started and not self._engine.cache.pods.asks_to_resume(pod)

    async def _hint_at_translation(self, pod: Pod) -> None:
        """Tells a pod that asks for a GPU in another system's words why nothing serves it."""
        failure, classes = scheduler_status.failure(pod), self._watches.classes.items
        if failure is None or failure.reason != "Unschedulable":
            return
        asked = resource_names.asked_by(pod, classes)
        by_class = resource_names.backed_by_classes(asked, classes.values())
        for name in asked:
            unknown = f"Insufficient {name}" in failure.message
            if name in by_class and not unknown and await self._mode.leave_to_scheduler(pod):
                return
            if unknown or name in by_class or "taint" in failure.message:
                namespace = pod.metadata.namespace
                is_on = translating.is_on(self._watches.labels_of(namespace), classes)
                hint = translating.hint(name, namespace, is_translated=is_on)
                self._writes.warn(pod, "NotTranslated", hint)
                return
