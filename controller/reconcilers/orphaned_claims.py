"""Frees claims that no pod is going to use. Kubernetes frees only those whose reservations end."""

import time

import structlog

from controller.reconcilers.pending_pods import PendingPods
from controller.reconcilers.writes import Writes
from controller.state.ledger import Ledger
from controller.state.watches import Watches
from dra_driver.api.grant import has_grants
from dra_driver.api.objects import Claim

log = structlog.get_logger()


class OrphanedClaims:
    def __init__(
        self,
        watches: Watches,
        ledger: Ledger,
        allocator: PendingPods,
        writes: Writes,
        grace_seconds: float,
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._allocator = allocator
        self._writes = writes
        self._grace_seconds = grace_seconds
        self._orphaned_at: dict[str, float] = {}

    def _is_orphan(self, claim: Claim) -> bool:
        if not has_grants(claim) or self._ledger.is_being_written(claim):
            return False
        pods = self._watches.pods_by_claim[claim.key]
        if any(map(self._allocator.expects, pods)):
            return False
        # A scheduler may have reserved the claim, for a pod or its group, and then not bound it.
        released = {pod.metadata.uid for pod in pods if self._allocator.has_released(pod)}
        return all(
            consumer.uid in released if consumer.is_pod else bool(released)
            for consumer in claim.status.reserved_for
        )

    async def reconcile(self, key: str) -> float | None:
        claim, now = self._watches.claims.get(key), time.monotonic()
        if claim is None or not self._is_orphan(claim):
            self._orphaned_at.pop(key, None)
            return None
        left = self._orphaned_at.setdefault(key, now) + self._grace_seconds - now
        # A released pod has had its time already.
        if left > 0 and not any(
            map(self._allocator.has_released, self._watches.pods_by_claim[key])
        ):
            return left
        log.info("freeing a claim that no pod is going to use", claim=key)
        await self._writes.deallocate(claim)
        return None
