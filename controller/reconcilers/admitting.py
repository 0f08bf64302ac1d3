"""Turns the cycle's decision to start a pod into allocations, and lifts the pod's gate."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import anyio
import structlog

from controller.placement.placer import Plan
from controller.reconcilers.handle import Handle
from controller.report import metrics
from controller.scheduling.workload import Admit, Workload
from controller.state import scheduler_status
from dra_driver.api.grant import Grant
from dra_driver.api.objects import Claim, Node, Toleration
from dra_driver.api.pod import Pod
from dra_driver.api.version import parse_version
from dra_driver.kube.errors import (
    ConflictError,
    NotFoundError,
    RefusedError,
    ThrottledError,
    UnavailableError,
)

log = structlog.get_logger()

_RETRY_PAUSES_SECONDS = (0.05, 0.2, 1)
_SEVERAL_CLAIMS_FIXED = {34: 4, 35: 1}


@dataclass(frozen=True)
class _Booking:
    pod: Pod
    node: str
    granted: Sequence[tuple[Claim, tuple[Grant, ...]]]
    tolerations: Sequence[Toleration]


class Admitting:
    """A decision is booked at once, and stays booked until its writes have ended one way or another."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._unwritten: dict[str, _Booking] = {}

    def has_unwritten(self, key: str) -> bool:
        return key in self._unwritten

    def book(self, admit: Admit) -> None:
        handle, workload, plan = self._handle, admit.workload, admit.plan
        # The cycle has booked it in the snapshot, which is now rebuilt from what really holds.
        handle.cluster.recheck(workload.key, plan.node.name if plan else "")
        handle.pod_keys.add(workload.key)
        if (pod := self._unchanged_pod(workload)) is None:
            return
        if plan:
            self._book_plan(pod, workload, plan)
        handle.cluster.admit(pod)

    def _unchanged_pod(self, workload: Workload) -> Pod | None:
        """The pod as it is now, unless it or its claims have changed since it was resolved."""
        watches, ledger = self._handle.watches, self._handle.ledger
        pod, resolved = watches.pods.get(workload.key), workload.pod
        if pod is None or resolved is None or pod.finished or workload.key in self._unwritten:
            return None
        if (pod.metadata.uid, pod.spec.node_name) != (
            resolved.metadata.uid,
            resolved.spec.node_name,
        ):
            return None
        claims = workload.claims
        for claim, holding in (*claims.held, *((claim, None) for claim in claims.unallocated)):
            if ledger.is_being_written(claim) or ledger.get(claim) != holding:
                return None
        return pod if all(map(self._still_unallocated, claims.unallocated)) else None

    def _still_unallocated(self, claim: Claim) -> Claim | None:
        current = self._handle.watches.claims.get(claim.key)
        if current is None or current.metadata.uid != claim.metadata.uid:
            return None
        return None if current.status.allocation or current.metadata.deletion_timestamp else current

    def _book_plan(self, pod: Pod, workload: Workload, plan: Plan) -> None:
        handle, node = self._handle, plan.node.name
        granted = [(claim, plan.grants(i)) for i, claim in enumerate(workload.claims.unallocated)]
        for claim, grants in granted:
            handle.ledger.assume(claim, grants)
        attempts = handle.attempts.of(pod, handle.clock.now())
        attempts.expect_on(node, scheduler_status.failure(pod), handle.clock.now())
        if node in attempts.timed_out_on:
            attempts.timed_out_on.clear()  # all the others have had their turn
        if granted:
            self._unwritten[pod.key] = _Booking(pod, node, granted, workload.tolerations)

    async def write(self, key: str) -> None:
        """Writes what has been booked for the pod with this key, if anything has."""
        if (booking := self._unwritten.pop(key, None)) is None:
            return
        handle, pod = self._handle, booking.pod
        try:
            await self._allocate_all(booking)
        except Exception:
            handle.cluster.dismiss(pod)
            if attempts := handle.attempts.get(pod):
                attempts.fail(handle.clock.now())
            raise
        finally:
            for claim, _ in booking.granted:
                handle.ledger.settle(claim)
                handle.requeue_pods_of(claim)
        metrics.ALLOCATIONS.inc()
        if attempts := handle.attempts.get(pod):
            now = attempts.expected_since = handle.clock.now()
            metrics.ALLOCATION_SECONDS.observe(now - attempts.first_seen)
        self._announce(booking)
        if pod.gated:
            await handle.writes.let_through(pod, booking.tolerations)

    async def _allocate_all(self, booking: _Booking) -> None:
        if not booking.pod.gated:
            # kube-scheduler acts the moment it sees the allocation, and must accept the node.
            await self._handle.writes.let_through(booking.pod, booking.tolerations)
        writing = (self._allocate(claim, grants) for claim, grants in booking.granted)
        for error in filter(None, await asyncio.gather(*writing, return_exceptions=True)):
            is_stale = isinstance(error, ConflictError | NotFoundError)
            if isinstance(error, RefusedError) and not is_stale:
                message = f"the API server refused it: {error}"
                self._handle.events.warn(booking.pod, "AllocationRefused", message)
            raise error

    async def _allocate(self, claim: Claim, grants: Sequence[Grant]) -> None:
        """Keeps the booking through passing trouble, or a lower priority would take the room."""
        for pause in (*_RETRY_PAUSES_SECONDS, None):
            if (current := self._still_unallocated(claim)) is None:
                raise ConflictError(409, f"claim {claim.key} no longer needs this allocation")
            try:
                await self._handle.writes.allocate(current, grants)
                return
            except (ConflictError, ThrottledError, UnavailableError):
                if pause is None:
                    raise
                await anyio.sleep(pause)

    def _announce(self, booking: _Booking) -> None:
        pod, events = booking.pod, self._handle.events
        summary = "; ".join(
            f"{grant.describe()} (enforcement: {grant.enforcement})"
            for _, grants in booking.granted
            for grant in grants
        )
        log.info("allocated", pod=pod.key, grants=summary)
        events.note(pod, "Granted", summary)
        entries, node = pod.spec.resource_claims, self._handle.watches.nodes.get(booking.node)
        shares_one = len(entries) > 1 and any(entry.resource_claim_name for entry in entries)
        if node and shares_one and (warning := _old_kubelet_warning(node)):
            events.warn(pod, "OldKubelet", warning)


def _old_kubelet_warning(node: Node) -> str | None:
    try:
        _, minor, patch = parse_version(node.status.node_info.kubelet_version)
    except ValueError:
        return None
    if patch >= (fixed := _SEVERAL_CLAIMS_FIXED.get(minor, 0)):
        return None
    return (
        f"kubelet 1.{minor}.{patch} mishandles a pod that has several claims and shares one; "
        f"upgrade {node.key} to 1.{minor}.{fixed} or later"
    )
