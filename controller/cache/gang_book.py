"""Which gangs have started, and how many members each of the others waits for."""

from typing import NamedTuple

from controller.cache.ledger import Ledger
from controller.cache.pod_states import PodStates
from controller.cache.watches import Watches
from controller.scheduler.events import Events, GangChanged
from controller.scheduler.workload import Membership
from gpu_core import names
from gpu_core.api import gangs
from gpu_core.api.gangs import PodGroup
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.k8s.pod import Pod

_FRESH_SECONDS = 30


class _Succeeded(NamedTuple):
    pods: int
    counted_at: float


class GangBook:
    """Says what its gang means for each pod.

    A gang has started for as long as one of its pods has passed the gate, has GPUs and is staying.
    Gates are lifted only after all the allocations are written, so one such pod speaks for all.
    """

    def __init__(
        self, client: Client, watches: Watches, ledger: Ledger, pods: PodStates, events: Events
    ) -> None:
        self._client = client
        self._watches = watches
        self._ledger = ledger
        self._pods = pods
        self._events = events
        self._succeeded: dict[str, _Succeeded] = {}
        watches.pods.subscribe(self._on_pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if self._succeeded and old and (new is None or new.finished):
            self._succeeded.pop(gangs.key_of(old) or "", None)

    def _is_running(self, pod: Pod) -> bool:
        if pod.gated or not self._pods.is_admitted(pod) or self._pods.is_leaving(pod):
            return False
        is_marked = pod.condition(names.EVICTING_CONDITION)
        return not is_marked and any(self._ledger.of_claims(self._watches.claims_of(pod)))

    def running(self, gang: str) -> list[Pod]:
        return list(filter(self._is_running, self._watches.pods_by_gang[gang]))

    def require_group(self, pod: Pod) -> PodGroup | None:
        """The PodGroup that the pod names, if any. Raises InputError if it does not exist."""
        key = gangs.pod_group_key(pod)
        if key is None or not self._watches.pod_groups.is_served:
            return None
        if (group := self._watches.pod_groups.get(key)) is None:
            message = f"PodGroup {key} does not exist; create it, or correct the name"
            raise ReasonError(Reason.GANG_INCOMPLETE, message)
        return group

    def _size_of_group(self, pod: Pod) -> tuple[int, int] | None:
        """Its minCount, and how many of its pods count towards that without our GPUs."""
        group = self.require_group(pod)
        if group is None or (policy := group.spec.scheduling_policy.gang) is None:
            return None
        if policy.min_count > gangs.MAX_SIZE:
            message = f"PodGroup {group.key}: minCount is over {gangs.MAX_SIZE}; split the gang"
            raise ReasonError(Reason.TOO_COSTLY, message)
        members = self._watches.pods_by_gang[gangs.key_of_group(group.key)]
        others = (p for p in members if not p.spec.resource_claims or p.key in self._pods.foreign)
        return policy.min_count, sum(1 for _ in others)

    def membership(self, pod: Pod) -> Membership | None:
        """The pod's place in its gang. Raises InputError for a gang that is wrongly declared."""
        size = gangs.annotated_size(pod.metadata, f"pod {pod.key}")
        sizes = self._size_of_group(pod) if size is None else (size, 0)
        if sizes is None or (gang := self._watches.gang_of(pod)) is None:
            return None
        size, without_gpus = sizes
        needed = size - without_gpus - self._succeeded.get(gang, _Succeeded(0, 0)).pods
        running = len(self.running(gang))
        if running or needed <= 1:
            return Membership(gang, size, 0, is_short=0 < running < needed)
        return Membership(gang, size, needed)

    async def count_succeeded(self, pod: Pod, gang: str, now: float) -> None:
        """Counts the pods of a Job that have done their work, as its last wave may be smaller.

        Such pods are not watched, so they are listed, and only for a gang that lacks members.
        """
        before = self._succeeded.get(gang, _Succeeded(0, now - _FRESH_SECONDS))
        if not (labels := gangs.run_selector(pod)) or now < before.counted_at + _FRESH_SECONDS:
            return
        self._succeeded[gang], count = _Succeeded(before.pods, now), 0
        pages = self._client.pages(
            resources.PODS,
            namespace=pod.metadata.namespace,
            fields="status.phase=Succeeded",
            labels=",".join(f"{name}={value}" for name, value in labels.items()),
        )
        try:
            async for page in pages:
                done = (p for p in page.items if p.status.phase == "Succeeded")
                count += sum(gangs.key_of(p) == gang for p in done if p.spec.resource_claims)
                if count >= gangs.MAX_SIZE:
                    break
        except BaseException:
            self._succeeded.pop(gang, None)
            raise
        if count != before.pods and self._watches.pods_by_gang[gang]:
            self._succeeded[gang] = _Succeeded(count, now)
            self._events.publish(GangChanged(gang))
