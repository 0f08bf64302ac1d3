"""Paces the evictions of pods whose replacements will be just as wrong.

With no webhook to refuse them, an owner makes such pods as fast as they are evicted.
"""

from typing import NamedTuple

from controller.cache import Cache
from gpu_core.k8s.pod import Pod

_ROUND_SECONDS = 10


class _Round(NamedTuple):
    ends_at: float
    pod_uids: frozenset[str]


class Rounds:
    """For each claim, a round takes in the pods that it had when the first of them was evicted."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_claim: dict[str, _Round] = {}

    def seconds_to_wait(self, claim_key: str, pod: Pod) -> float:
        """0 if the pod is to go now. One that came after the round began waits for the next."""
        now = self._cache.clock.now()
        self._by_claim = {key: each for key, each in self._by_claim.items() if now < each.ends_at}
        if claim_key not in self._by_claim:
            users = self._cache.watches.pods_by_claim[claim_key]
            uids = frozenset(user.metadata.uid for user in users)
            self._by_claim[claim_key] = _Round(now + _ROUND_SECONDS, uids)
        ends_at, pod_uids = self._by_claim[claim_key]
        return 0 if pod.metadata.uid in pod_uids else ends_at - now
