"""Turns the cycle's decision to start a pod into allocations, and lifts the pod's gate."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio
import structlog

from controller.reconcilers import metrics
from controller.reconcilers.allocation import releases
from controller.reconcilers.handle import Handle
from controller.scheduler.placement.placer import Plan
from controller.scheduler.workload import Admit, Workload
from gpu_core.api.grant import Grant, has_grants
from gpu_core.client.errors import (
    ConflictError,
    KubeError,
    NotFoundError,
    RefusedError,
    ThrottledError,
    UnavailableError,
)
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, Node, Toleration
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.version import parse_version
from gpu_core.runtime.steps import batches

log = structlog.get_logger()

_AT_ONCE = 16
_RETRY_PAUSES_SECONDS = (0.05, 0.2, 1)
_SEVERAL_CLAIMS_FIXED = {34: 4, 35: 1}


@dataclass(frozen=True)
class _Booking:
    pod: Pod
    node: str
    granted: Sequence[tuple[Claim, tuple[Grant, ...]]]
    tolerations: Sequence[Toleration]


@dataclass
class _Admission:
    """One pod's booking, or those of a whole gang."""

    bookings: list[_Booking]
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_written: bool = False


class Allocator:
    """A decision is booked at once, and stays booked until its writes have ended one way or another.

    A gang's allocations are all written before any gate is lifted, and all undone if one fails.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._unwritten: dict[str, _Admission] = {}

    def has_unwritten(self, key: str) -> bool:
        return key in self._unwritten

    def book(self, admit: Admit) -> None:
        handle = self._handle
        for workload, plan in admit.starts:
            # The cycle has booked it in the snapshot, which is now rebuilt from what really holds.
            handle.cluster.recheck(workload.key, plan.node.name if plan else "")
            handle.pod_keys.add(workload.key)
        pods = list(filter(None, (self._unchanged_pod(workload) for workload, _ in admit.starts)))
        if len(pods) < len(admit.starts):
            return
        bookings = []
        for pod, (workload, plan) in zip(pods, admit.starts, strict=True):
            if plan:
                bookings.append(self._book_plan(pod, workload, plan))
                if admit.purpose and admit.purpose.evicts:
                    handle.attempts.of(pod, handle.clock.now()).evicted_for = admit.purpose.value
            handle.cluster.admit(pod)
        if any(booking.granted for booking in bookings):
            self._unwritten |= dict.fromkeys((pod.key for pod in pods), _Admission(bookings))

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
        # Its gang may have been evicted since, and must then start again as a whole.
        if workload.membership and not workload.unstarted_gang:
            with contextlib.suppress(InputError):
                if (now := self._handle.gangs.membership(pod)) and now.needed:
                    return None
        claims = workload.claims
        for claim, allocated in (
            *claims.allocated,
            *((claim, None) for claim in claims.unallocated),
        ):
            if ledger.is_being_written(claim) or ledger.get(claim) != allocated:
                return None
        return pod if all(map(self._still_unallocated, claims.unallocated)) else None

    def _still_unallocated(self, claim: Claim) -> Claim | None:
        current = self._handle.watches.claims.get(claim.key)
        if current is None or current.metadata.uid != claim.metadata.uid:
            return None
        return None if current.status.allocation or current.metadata.deletion_timestamp else current

    def _book_plan(self, pod: Pod, workload: Workload, plan: Plan) -> _Booking:
        handle, node = self._handle, plan.node.name
        # A claim that members of a gang share has its grants in the first one's plan.
        numbered = enumerate(workload.claims.unallocated)
        granted = [(claim, grants) for n, claim in numbered if (grants := plan.grants(n))]
        for claim, grants in granted:
            handle.ledger.assume(claim, grants)
        attempts = handle.attempts.of(pod, handle.clock.now())
        attempts.expect_on(node, scheduler_status.failure(pod), handle.clock.now())
        if node in attempts.timed_out_on:
            attempts.timed_out_on.clear()  # all the others have had their turn
        return _Booking(pod, node, granted, workload.tolerations)

    async def write(self, key: str) -> None:
        """Writes what has been booked for the pod with this key, and for its gang, if anything has."""
        if (admission := self._unwritten.get(key)) is None:
            return
        async with admission.writing:
            if admission.is_written:
                return
            admission.is_written = True
            try:
                await self._allocate_together(admission.bookings)
            finally:
                for booking in admission.bookings:
                    del self._unwritten[booking.pod.key]
                    for claim, _ in booking.granted:
                        self._handle.ledger.settle(claim)
                        self._handle.requeue_pods_of(claim)
            for booking in admission.bookings:
                self._announce(booking)
        # The other members' gates are lifted by their own workers.
        own = next(booking for booking in admission.bookings if booking.pod.key == key)
        if own.pod.gated:
            await self._handle.writes.let_through(own.pod, own.tolerations)

    async def _allocate_together(self, bookings: Sequence[_Booking]) -> None:
        try:
            for batch in batches(bookings, _AT_ONCE):
                writing = map(self._allocate_all, batch)
                for error in filter(None, await asyncio.gather(*writing, return_exceptions=True)):
                    raise error
        except Exception:
            await self._undo(bookings)
            raise

    async def _undo(self, bookings: Sequence[_Booking]) -> None:
        handle = self._handle
        for booking in bookings:
            handle.cluster.dismiss(booking.pod)
            if attempts := handle.attempts.get(booking.pod):
                attempts.fail(handle.clock.now())
        claims = (claim for booking in bookings for claim, _ in booking.granted)
        for claim in claims if len(bookings) > 1 else ():
            current = handle.watches.claims.get(claim.key)
            if current and has_grants(current) and releases.is_unused(handle, current):
                # What cannot be freed now is freed when its pod is next reconciled.
                with contextlib.suppress(KubeError):
                    await releases.take_back(handle, current)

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
                if attempts := self._handle.attempts.get(booking.pod):
                    attempts.is_forbidden = True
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
        if attempts := self._handle.attempts.get(pod):
            attempts.expected_since = self._handle.clock.now()
            metrics.ALLOCATION_SECONDS.observe(attempts.expected_since - attempts.first_seen)
        if not booking.granted:
            return
        metrics.ALLOCATIONS.inc()
        gpu_node = self._handle.watches.gpu_nodes.get(booking.node)
        indexes = {gpu.uuid: gpu.index for gpu in gpu_node.status.gpus} if gpu_node else {}
        summary = "; ".join(
            f"{grant.describe(indexes.get(grant.gpu_uuid))} (enforcement: {grant.enforcement})"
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
