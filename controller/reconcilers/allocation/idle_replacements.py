"""Knows the pods that replace those which were evicted for being idle.

Such a pod is likely to be idle too. If other idle pods gave way to it, their replacements would do
the same to the next, and a single workload that waits would have every idle pod evicted in turn.
If busy pods did, for its priority or its team's fair share, they would lose their work to it for ever.
"""

from collections import Counter

from controller.cache import Cache
from gpu_core import names
from gpu_core.api import idleness, suspension
from gpu_core.api.suspension import Cause, Step
from gpu_core.k8s.pod import Pod

HINDRANCE = (
    "it replaces a pod that was evicted for being idle, so only its team's guarantee makes room "
    "for it; delete it to ask anew"
)
# An owner makes the replacement once the pod has gone, at the latest, or makes none.
_EXPECTED_SECONDS = 3600


class IdleReplacements:
    """It takes an owner's next pods for the replacements, one for each that was evicted."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._expected: Counter[str] = Counter()
        self._evicted_at: dict[str, float] = {}
        """Both are by the owner's UID, and the oldest come first here."""
        self._uids: set[str] = set()
        cache.watches.pods.subscribe(self._on_pod)

    def __contains__(self, pod: Pod) -> bool:
        """Its condition tells a new leader."""
        told = pod.condition(names.IDLE_CONDITION)
        return pod.metadata.uid in self._uids or bool(told and told.reason == idleness.REPLACEMENT)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new is None:
            self._uids.discard(old.metadata.uid)
        if new is None or (owner := new.metadata.owner) is None or not new.spec.resource_claims:
            return
        self._forget_old()
        if old is None and self._expected[owner.uid]:
            self._expected[owner.uid] -= 1
            self._uids.add(new.metadata.uid)
        elif old and self._is_evicted_as_idle(old, new):
            self._expected[owner.uid] += 1
            self._evicted_at.pop(owner.uid, None)
            self._evicted_at[owner.uid] = self._cache.clock.now()

    def _is_evicted_as_idle(self, old: Pod, new: Pod) -> bool:
        is_deleted = new.metadata.deletion_timestamp and not old.metadata.deletion_timestamp
        if not is_deleted:
            return False
        is_ours = self._cache.pods.get(new).ends_by is not None
        if (found := suspension.current(new)) and found.cause is Cause.IDLE:
            # The eviction that follows a failed suspension may be seen before it is noted.
            is_asleep = found.step is Step.SUSPENDED and not found.is_waiting
            return found.step is Step.SUSPENDING or (is_ours and is_asleep)
        return is_ours and new.has_condition(names.IDLE_CONDITION)

    def _forget_old(self) -> None:
        while self._evicted_at:
            uid, at = next(iter(self._evicted_at.items()))
            if self._cache.clock.now() < at + _EXPECTED_SECONDS:
                return
            del self._evicted_at[uid], self._expected[uid]
