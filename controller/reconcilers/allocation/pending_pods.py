"""Pods that have claims and have not started: hands each to the cycle, or says why it cannot."""

from dataclasses import replace

import structlog

from controller.cache.pod_states import Attempts
from controller.reconcilers import metrics
from controller.reconcilers.allocation import releases
from controller.reconcilers.allocation.binding import Binding
from controller.reconcilers.allocation.succeeded_members import SucceededMembers
from controller.reconcilers.allocation.templates import RETRY_SECONDS, Templates
from controller.reconcilers.handle import Handle
from controller.reconcilers.scheduling_loop import SchedulingLoop
from controller.scheduler.workload import PodClaims, Reach
from gpu_core import names
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod

log = structlog.get_logger()

# Objects of one `kubectl apply` arrive a moment apart, which is not worth a warning.
_SETTLE_SECONDS = 1.0
_MISSING = (Reason.MISSING_CLAIM, Reason.MISSING_PARAMETERS, Reason.GANG_INCOMPLETE)


class PendingPods:
    """With the controller allocating. Each method returns when to look at the pod again."""

    def __init__(
        self,
        handle: Handle,
        loop: SchedulingLoop,
        binding: Binding,
        templates: Templates,
        succeeded: SucceededMembers,
    ) -> None:
        self._succeeded = succeeded
        self._handle = handle
        self._loop = loop
        self._binding = binding
        self._templates = templates

    async def reconcile(self, pod: Pod) -> float | None:
        handle, now = self._handle, self._handle.clock.now()
        attempts = handle.attempts.of(pod, now)
        if release := attempts.release:
            if not pod.spec.node_name and not release.is_over(scheduler_status.failure(pod), now):
                reason = Reason.NOT_BOUND if release.failure else Reason.NO_SCHEDULER
                handle.pending.set_aside(pod.key, reason)
                return release.retry_at - now if release.failure else None
            attempts.release = None
        if attempts.too_costly_until > now:
            handle.pending.set_aside(pod.key, Reason.TOO_COSTLY)
            return attempts.too_costly_until - now
        try:
            claims = await handle.resolver.claims_of(pod)
            if claims is None:
                return await self._await_templates(pod, attempts.first_seen + RETRY_SECONDS - now)
            return await self._route(pod, claims, attempts)
        except InputError as error:
            delay = await self._refuse(pod, NoFit.of(error), attempts)
            # Nothing tells us when a template that was refused would be taken.
            lacks_template = (
                names.TRANSLATED in pod.metadata.annotations and None in pod.claim_keys().values()
            )
            return delay or (RETRY_SECONDS if lacks_template else None)

    async def _route(self, pod: Pod, claims: PodClaims, attempts: Attempts) -> float | None:
        handle = self._handle
        if not claims.by_alias:
            await self._ungate_foreign_pod(pod)
            return None
        if self._loop.is_admitting(pod.key):
            return None
        if pod.other_gates or any(
            handle.ledger.is_being_written(claim) for claim in claims.by_alias.values()
        ):
            # The pod is reconciled again when that has changed.
            handle.pending.remove(pod.key)
            return None
        if len({allocated.node for _, allocated in claims.allocated}) > 1:
            if await releases.release_own(handle, pod, claims):
                return 0
            raise InputError(
                f"pod {pod.key}: its claims are in use on different nodes; use other claims"
            )
        if claims.unallocated and attempts.node and not pod.spec.node_name:
            return await self._start_over(pod, claims, attempts, attempts.node)
        if claims.unallocated or (pod.gated and attempts.node is None):
            return await self._submit(pod, claims, attempts)
        handle.pending.remove(pod.key)
        return await self._binding.reconcile(pod, claims, attempts)

    async def _submit(self, pod: Pod, claims: PodClaims, attempts: Attempts) -> float | None:
        handle, now = self._handle, self._handle.clock.now()
        if attempts.not_before > now:
            handle.pending.remove(pod.key)
            return attempts.not_before - now
        membership = handle.gangs.membership(pod)
        # What an earlier try has left allocated is a part of a gang, which must not be held.
        if membership and membership.needed and await releases.release_own(handle, pod, claims):
            return 0
        next_chance = attempts.forget_old_refusals(now)
        workload = await handle.resolver.workload_of(pod, claims, attempts.history(pod), membership)
        if attempts.is_forbidden:
            workload = replace(
                workload, scheduling_key=replace(workload.scheduling_key, reach=Reach.WAIT)
            )
        if not attempts.observed:
            attempts.observed = True
            if claims.unallocated and workload.scheduling_key.demand:
                handle.cluster.snapshot.scorer.observe(workload.scheduling_key.demand)
        self._loop.submit(workload)
        if no_fit := handle.pending.no_fit(pod.key):
            if no_fit.reason is Reason.TOO_COSTLY:
                return await self._refuse(pod, no_fit, attempts)
            if no_fit.reason is Reason.GANG_INCOMPLETE and membership:
                await self._succeeded.count(pod, membership.gang)
                if (left := attempts.first_seen + _SETTLE_SECONDS - now) > 0:
                    return left
            await handle.report(pod, no_fit)
        lapse = handle.resolver.seconds_until_tolerations_lapse(claims)
        return min(filter(None, (next_chance, lapse)), default=None)

    async def _start_over(
        self, pod: Pod, claims: PodClaims, attempts: Attempts, node: str
    ) -> float:
        log.info("kube-scheduler erased an allocation", pod=pod.key, node=node)
        metrics.REFUSALS.inc()
        attempts.refuse(node, self._handle.clock.now())
        self._handle.cluster.dismiss(pod)
        await releases.release_own(self._handle, pod, claims)
        return 0

    async def _refuse(self, pod: Pod, no_fit: NoFit, attempts: Attempts) -> float | None:
        """For a pod that no amount of room would help."""
        handle, now = self._handle, self._handle.clock.now()
        attempts.node = None
        handle.cluster.dismiss(pod)
        handle.pending.set_aside(pod.key, no_fit.reason)
        if no_fit.reason in _MISSING and (left := attempts.first_seen + _SETTLE_SECONDS - now) > 0:
            return left
        # Without our gate, a pod whose claim is missing may be none of our business.
        if pod.gated or no_fit.reason is not Reason.MISSING_CLAIM:
            await handle.report(pod, no_fit)
        if no_fit.reason is Reason.TOO_COSTLY:
            attempts.find_too_costly(now)
            return attempts.too_costly_until - now
        return None

    async def _await_templates(self, pod: Pod, patience_seconds: float) -> float | None:
        is_translated = names.TRANSLATED in pod.metadata.annotations
        if is_translated:
            await self._templates.provide(pod)
        if patience_seconds > 0:
            return patience_seconds
        if pod.gated:
            # Kubernetes makes no claim for a pod whose PodGroup is missing.
            self._handle.gangs.require_group(pod)
            alias = next(alias for alias, key in pod.claim_keys().items() if key is None)
            text = (
                f"no claim has been made for {alias}; check that its ResourceClaimTemplate exists"
            )
            self._handle.pending.set_aside(pod.key, Reason.MISSING_CLAIM)
            await self._handle.report(pod, NoFit(Reason.MISSING_CLAIM, (text,)))
        return RETRY_SECONDS if is_translated else None

    async def _ungate_foreign_pod(self, pod: Pod) -> None:
        handle = self._handle
        if pod.spec.node_name:
            handle.pending.remove(pod.key)
        else:
            # A class or a GPU that appears later may yet make the claims ours.
            is_news = not handle.pending.is_foreign(pod.key)
            handle.pending.set_aside(pod.key, None)
            if is_news and (gang := handle.watches.gang_of(pod)):
                handle.requeue_gang(gang)
        await handle.writes.let_through(pod, ())
        if pod.condition(names.POD_CONDITION):
            await handle.writes.set_condition(
                pod, True, "NotOurs", "its claims are another driver's"
            )
