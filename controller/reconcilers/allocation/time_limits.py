"""Sees that a pod's time limit is written where the kubelet enforces it, and warns before it is reached.

The allocation writer does the first for the pods that the cycle starts. The others are dealt with here.
"""

import contextlib

from controller.cache import Cache
from controller.reconcilers.writes import Writes
from controller.scheduler.events import PodStateChanged
from controller.scheduler.explaining import clock_time
from controller.scheduler.quota import resource_quotas
from gpu_core import names
from gpu_core.api import time_limits
from gpu_core.api.reasons import SEPARATOR, Reason, ReasonError
from gpu_core.client.errors import ConflictError, NotFoundError, RefusedError
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod

_RETRY_SECONDS = 30
# The wall clock may be set meanwhile.
_LONGEST_SLEEP_SECONDS = 3600


class LimitRefusedError(ReasonError):
    """The API server will not store a pod's limit. Nothing tells us when it would."""


class TimeLimits:
    """Each method returns when to look at the pod again, if it does not say otherwise."""

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes

    async def _write(self, pod: Pod, seconds: float) -> Pod:
        try:
            await self._writes.limit_time(pod, seconds)
        except (ConflictError, NotFoundError):
            raise
        except RefusedError as error:
            text = (
                f"its time limit of {duration.exact(seconds)} cannot be written to "
                f"spec.activeDeadlineSeconds: {error}"
            )
            is_quota = "exceeded quota" in str(error)
            reason = Reason.QUOTA_EXCEEDED if is_quota else Reason.INVALID_PARAMETERS
            raise LimitRefusedError(reason, text) from error
        current = self._cache.watches.pods.get(pod.key)
        return current if current and current.metadata.uid == pod.metadata.uid else pod

    async def before_queueing(self, pod: Pod) -> Pod:
        """Writes a waiting pod's limit now if that could be refused, so that nobody is evicted in vain.

        Otherwise it is left until the pod starts, as it could not be raised with its budget's.
        Returns the pod as it is now. Raises InputError.
        """
        cache, stored = self._cache, pod.spec.active_deadline_seconds
        if (seconds := cache.resolver.time_limit_of(pod)) is None or seconds == stored:
            return pod
        quotas = cache.watches.quotas_by_namespace[pod.metadata.namespace]
        changes_scope = any(resource_quotas.depends_on_a_deadline(q, pod) for q in quotas)
        has_failed = cache.pods.get(pod).time_limit == seconds
        return await self._write(pod, seconds) if changes_scope or has_failed else pod

    def _has_gpus(self, pod: Pod) -> bool:
        claims = map(self._cache.watches.claims.get, pod.used_claim_keys())
        is_through = not pod.gated or self._cache.pods.get(pod).node is not None
        return is_through and any(self._cache.ledger.of_claims(claims))

    def _owed(self, pod: Pod, *, has_gpus: bool) -> float | None:
        """A pod that runs is held only to its annotation, so that no edit of a budget ends it."""
        own: float | None = None
        try:
            own = time_limits.asked(pod.metadata.annotations)
        except InputError as error:
            self._writes.warn(pod, Reason.INVALID_PARAMETERS, f"it is not honoured: {error}")
        if pod.started or not has_gpus:
            return own
        resolver = self._cache.resolver
        for labels in (pod.metadata.labels, resolver.job_labels_of(pod)):
            with contextlib.suppress(InputError):
                own = time_limits.least(own, time_limits.of_kueue(labels))
        ceiling = resolver.ceiling_of(pod)
        return time_limits.least(own, ceiling.seconds if ceiling else None)

    async def reconcile(self, pod: Pod) -> float | None:
        has_gpus = self._has_gpus(pod)
        if not has_gpus and (pod.gated or not pod.spec.node_name):
            return None
        retry_in, stored = None, pod.spec.active_deadline_seconds
        seconds = self._owed(pod, has_gpus=has_gpus)
        if seconds is not None and (stored is None or seconds < stored):
            try:
                pod = await self._write(pod, seconds)
            except LimitRefusedError as error:
                self._writes.warn(pod, "TimeLimitRefused", str(error))
                retry_in = _RETRY_SECONDS
        if has_gpus or names.MAX_RUNTIME in pod.metadata.annotations:
            return time_limits.least(retry_in, await self._warn(pod))
        return retry_in

    async def _warn(self, pod: Pod) -> float | None:
        cache, limit = self._cache, pod.spec.active_deadline_seconds
        ends_at = time_limits.ends_at(pod)
        if limit is None or ends_at is None or pod.metadata.deletion_timestamp:
            return None
        left = ends_at - cache.clock.seconds()
        if left > (notice := time_limits.notice_of(limit)):
            return min(_LONGEST_SLEEP_SECONDS, left - notice)
        # The condition is there so that a new leader does not warn again.
        when = f"its time limit of {duration.exact(limit)} ends it at {clock_time(ends_at)}"
        told = pod.condition(names.TIME_LIMIT_CONDITION)
        if told is None or not told.message.startswith(when):
            resolver = cache.resolver
            source = time_limits.source_of(
                pod, resolver.ceiling_of(pod), resolver.job_labels_of(pod)
            )
            grace = duration.exact(time_limits.grace_of(pod, limit - min(0, left)))
            lines = (when, source, f"it gets SIGTERM then, and has {grace} to stop")
            self._writes.warn(pod, time_limits.NEAR, "; ".join(lines))
            await self._writes.set_time_limit(pod, time_limits.NEAR, SEPARATOR.join(lines))
        if left > (last := time_limits.last_moments_of(limit)):
            return left - last
        cache.events.publish(PodStateChanged(pod.key))  # it no longer keeps its gang going
        return None
