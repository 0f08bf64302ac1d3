"""Frees claims that no pod is going to use. Kubernetes frees only those whose reservations end."""

import structlog

from controller.reconcilers.allocation import releases
from controller.reconcilers.handle import Handle
from gpu_core.api.grant import has_grants
from gpu_core.k8s.objects import Claim

log = structlog.get_logger()


class OrphanedClaims:
    """It waits a little first, since a claim's next pod may be just about to come."""

    def __init__(self, handle: Handle, grace_seconds: float) -> None:
        self._handle = handle
        self._grace_seconds = grace_seconds
        self._orphaned_at: dict[str, float] = {}

    def _is_orphan(self, claim: Claim) -> bool:
        attempts, pods = self._handle.attempts, self._handle.watches.pods_by_claim[claim.key]
        if not has_grants(claim) or any(map(attempts.expects, pods)):
            return False
        # A scheduler may have reserved the claim, for a pod or its group, and then not bound it.
        released = {pod.metadata.uid for pod in pods if attempts.has_released(pod)}
        return all(
            consumer.uid in released if consumer.is_pod else bool(released)
            for consumer in claim.status.reserved_for
        )

    async def reconcile(self, key: str) -> float | None:
        handle = self._handle
        claim, now = handle.watches.claims.get(key), handle.clock.now()
        if claim is None or not self._is_orphan(claim):
            self._orphaned_at.pop(key, None)
            return None
        if handle.ledger.is_being_written(claim):
            return self._grace_seconds
        left = self._orphaned_at.setdefault(key, now) + self._grace_seconds - now
        # A released pod has had its time already.
        if left > 0 and not any(
            map(handle.attempts.has_released, handle.watches.pods_by_claim[key])
        ):
            return left
        log.info("freeing a claim that no pod is going to use", claim=key)
        await releases.take_back(handle, claim)
        return None
