"""Turns a pod, and what we have decided for it, into what the scheduler knows of a placed pod."""

import dataclasses
import math

from controller.cache.ledger import Ledger
from controller.cache.pod_states import PodStates
from controller.cache.watches import Watches
from controller.scheduler.placement.neighbours import PlacedPod
from gpu_core.api import time_limits
from gpu_core.api.suspension import Step, Suspension
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock


def _with_suspension(placed: PlacedPod, found: Suspension) -> PlacedPod:
    # One that is being deleted frees its GPU by its end, which a guarantee may have to hurry.
    is_suspending = found.step is Step.SUSPENDING and not placed.terminating
    return dataclasses.replace(
        placed,
        suspends_by=(found.step_by or found.since).timestamp() if is_suspending else None,
        is_suspended=found.step is Step.SUSPENDED,
        resumed_at=found.resumed_at.timestamp() if found.resumed_at else -math.inf,
    )


class PlacedPods:
    """Makes placed pods, and remembers which claims they have left suspended."""

    def __init__(self, watches: Watches, ledger: Ledger, pods: PodStates, clock: Clock) -> None:
        self._watches = watches
        self._ledger = ledger
        self._pods = pods
        self._clock = clock
        self.suspended_claims: set[str] = set()
        """One stays here when its pod has gone, until it is freed, as its GPU may be another's."""
        watches.claims.subscribe(self._on_claim)

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and not (new and new.status.allocation):
            self.suspended_claims.discard(old.key)

    def resume(self, pod: Pod) -> None:
        """Its share is booked at once, as its node may be rebuilt before the pod is looked at again."""
        self.suspended_claims.difference_update(pod.used_claim_keys())

    def of(self, pod: Pod, before: PlacedPod | None) -> PlacedPod | None:
        """None if it is on no node, and not expected on one. It is `before` if nothing has changed."""
        if (node := self._destination(pod)) is None:
            return None
        placed, found = self._placed(pod, node, before), self._pods.suspension_of(pod)
        if found is None:
            return placed
        placed = _with_suspension(placed, found)
        self.suspended_claims.difference_update(placed.claim_keys)
        if placed.is_suspended:
            self.suspended_claims.update(placed.claim_keys)
        return placed

    def _destination(self, pod: Pod) -> str | None:
        if pod.spec.node_name or not pod.spec.resource_claims or not self._pods.is_admitted(pod):
            return pod.spec.node_name or None
        claims = self._watches.claims_of(pod)
        ours = self._ledger.of_claims(claims)
        has_all = all(a or (c and c.status.allocation) for c, a in zip(claims, ours, strict=True))
        # A pod that still waits for a claim is going nowhere yet, and must not count against itself.
        if not has_all and self._pods.get(pod).node is None:
            return None
        return next((allocated.node for allocated in ours if allocated), None)

    def _deleted_by(self, pod: Pod, before: PlacedPod | None) -> float | None:
        """The timestamp is read once, so that a clock which is set later does not move it."""
        if (deleted := pod.metadata.deletion_timestamp) is None:
            return None
        if before and before.pod.metadata.deletion_timestamp == deleted and before.deleted_by:
            return before.deleted_by
        grace_seconds = pod.metadata.deletion_grace_period_seconds
        latest = math.inf if grace_seconds is None else self._clock.seconds() + grace_seconds
        return min(deleted.timestamp(), latest)

    def _evicted_by(self, pod: Pod) -> float | None:
        """A pod that has joined the claim of evicted ones is to go when they have gone."""
        if (ends_by := self._pods.get(pod).ends_by) or not pod.spec.resource_claims:
            return ends_by
        return min(filter(None, map(self._ledger.vacated_by, pod.used_claim_keys())), default=None)

    def _placed(self, pod: Pod, node: str, before: PlacedPod | None) -> PlacedPod:
        before = before if before and before.pod.metadata.uid == pod.metadata.uid else None
        gang, deleted_by = self._watches.gang_of(pod), self._deleted_by(pod, before)
        ends_by = min(filter(None, (deleted_by, self._evicted_by(pod))), default=None)
        state = self._pods.get(pod)
        decided = state.time_limit if state.node else None
        limit = time_limits.least(pod.spec.active_deadline_seconds, decided)
        is_same = before and (before.node, before.gang, before.ends_by) == (node, gang, ends_by)
        is_current = before and before.pod is pod and not before.is_off_its_gpu
        if before and is_current and is_same and before.time_limit == limit:
            return before
        since, started = self._clock.seconds(), pod.status.start_time
        if before and before.pod.status.start_time == started:
            since = before.since
        elif started:
            since = min(since, started.timestamp())
        placed = PlacedPod.of(pod, node, since, gang)
        placed = placed.limited_to(decided, time_limits.overtime_of(pod, decided))
        return (
            dataclasses.replace(placed, ends_by=ends_by, deleted_by=deleted_by)
            if ends_by
            else placed
        )
