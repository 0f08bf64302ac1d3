"""Which gangs have started, and how many members each of the others waits for."""

from collections.abc import Callable

from controller.cache.cluster import Cluster
from controller.cache.ledger import Ledger
from controller.cache.watches import Watches
from controller.scheduler.workload import Membership
from gpu_core import names
from gpu_core.api import gangs
from gpu_core.api.gangs import PodGroup
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.k8s.pod import Pod


class GangBook:
    """A gang has started for as long as one of its pods has passed the gate, has GPUs and is staying.

    Gates are lifted only after all the allocations are written, so one such pod speaks for all.
    """

    def __init__(
        self, watches: Watches, ledger: Ledger, cluster: Cluster, is_foreign: Callable[[str], bool]
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._cluster = cluster
        self._is_foreign = is_foreign
        self.succeeded: dict[str, tuple[int, float]] = {}
        """By gang: how many of its pods have done their work, and when they were counted."""
        watches.pods.subscribe(self._on_pod)
        watches.pod_groups.subscribe(self._on_group)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if self.succeeded and old and (new is None or new.finished):
            self.succeeded.pop(gangs.key_of(old) or "", None)

    def _on_group(self, old: PodGroup | None, new: PodGroup | None) -> None:
        if group := new or old:
            for pod in self._watches.pods_by_gang[gangs.key_of_group(group.key)]:
                self._cluster.recheck(pod.key)

    def _has_gpus(self, pod: Pod) -> bool:
        return any(claim and self._ledger.get(claim) for claim in self._watches.claims_of(pod))

    def _is_running(self, pod: Pod) -> bool:
        cluster = self._cluster
        is_through = not pod.gated and cluster.is_admitted(pod) and not cluster.is_leaving(pod)
        return is_through and not pod.condition(names.EVICTING_CONDITION) and self._has_gpus(pod)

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
        others = (p for p in members if not p.spec.resource_claims or self._is_foreign(p.key))
        return policy.min_count, sum(1 for _ in others)

    def membership(self, pod: Pod) -> Membership | None:
        """Raises InputError for a gang that is wrongly declared."""
        size = gangs.annotated_size(pod.metadata, f"pod {pod.key}")
        sizes = self._size_of_group(pod) if size is None else (size, 0)
        if sizes is None or (gang := self._watches.gang_of(pod)) is None:
            return None
        size, without_gpus = sizes
        needed = size - without_gpus - self.succeeded.get(gang, (0, 0))[0]
        running = len(self.running(gang))
        if running or needed <= 1:
            return Membership(gang, size, 0, is_short=0 < running < needed)
        return Membership(gang, size, needed)
