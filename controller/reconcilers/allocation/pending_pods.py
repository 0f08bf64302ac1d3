"""Pods that have claims and have not started: hands each to the engine, or says why it cannot."""

import dataclasses
import math

import structlog
from anyio.abc import TaskGroup

from controller.cache.pod_states import Phase, PodState
from controller.engine import LiveEngine
from controller.reconcilers import metrics
from controller.reconcilers.allocation.allocator import AllocationWriter
from controller.reconcilers.allocation.arrivals import Arrivals
from controller.reconcilers.allocation.binding import Binding
from controller.reconcilers.allocation.fencing import Fencing
from controller.reconcilers.allocation.idle_replacements import HINDRANCE, IdleReplacements
from controller.reconcilers.allocation.late_members import LateMembers
from controller.reconcilers.allocation.own_claims import OwnClaims
from controller.reconcilers.allocation.owners import Owners
from controller.reconcilers.allocation.templates import RETRY_SECONDS, Templates
from controller.reconcilers.allocation.time_limits import LimitRefusedError, TimeLimits
from controller.reconcilers.pods import AllocatorMode
from controller.reconcilers.writes import Writes
from controller.scheduler.workload import PodClaims, Workload
from gpu_core import names
from gpu_core.api import idleness, stages
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

# A pod can be heard of before its new namespace, whose labels decide which limits it has.
_NAMESPACE_LAG_SECONDS = 0.1

# Objects of one `kubectl apply` arrive a moment apart, which is not worth a warning.
_SETTLE_SECONDS = 1.0
_MISSING = (Reason.MISSING_CLAIM, Reason.MISSING_PARAMETERS, Reason.GANG_INCOMPLETE)
_REFUSED = "no room is made for it while the API server refuses its allocation; its events say why"


class PendingPods(AllocatorMode):
    """The mode `allocator: controller`. Each method returns when to look at the pod again."""

    allocates = True

    def __init__(
        self,
        engine: LiveEngine,
        writes: Writes,
        allocator: AllocationWriter,
        templates: Templates,
        binding: Binding,
        owners: Owners,
        late_members: LateMembers,
        time_limits: TimeLimits,
    ) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._writes = writes
        self._allocator = allocator
        self._templates = templates
        self._binding = binding
        self._owners = owners
        self._late_members = late_members
        self._time_limits = time_limits
        self._idle_replacements = IdleReplacements(engine.cache)
        self._own_claims = OwnClaims(engine.cache, writes)
        self._arrivals = Arrivals(engine.cache)
        self._tasks: TaskGroup

    async def start(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        fencing = Fencing(self._cache, self._writes)
        await Pacer(self._cache.clock.cpu).run(fencing.find())
        tasks.start_soon(fencing.run)
        tasks.start_soon(self._arrivals.run)
        await self._cache.resolver.learn_the_mix(seconds=1)
        await fencing.wait()
        await Pacer(self._cache.clock.cpu).run(self._engine.restore_reservations())
        await self._late_members.restore()

    def puts_off_telling(self, key: str) -> bool:
        pod, no_fit = self._cache.watches.pods.get(key), self._engine.queue.no_fit(key)
        is_incomplete = no_fit is not None and no_fit.reason is Reason.GANG_INCOMPLETE
        return pod is not None and is_incomplete and self._arrivals.puts_off(pod)

    async def reconcile(self, pod: Pod) -> float | None:
        state, now = self._cache.pods.of(pod), self._cache.clock.now()
        if state.phase is Phase.NEW:
            state.take_up(pod.condition(names.POD_CONDITION), now)
        if state.is_paused(pod, now):
            return None if state.paused_until == math.inf else state.paused_until - now
        if state.phase is Phase.RELEASED:
            state.wait()
        try:
            if not await self._own_claims.provide(pod):
                return self._own_claims.seconds_to_next_try(pod)
            if (claims := await self._cache.resolver.claims_of(pod)) is None:
                return await self._await_templates(pod, state)
            return await self._route(pod, claims, state)
        except InputError as error:
            delay = await self._block(pod, NoFit.of(error), state)
            # Nothing tells us when a template that was refused would be taken.
            is_translated = names.TRANSLATED in pod.metadata.annotations
            lacks_template = is_translated and None in pod.claim_keys().values()
            # Nor do we watch the owner, whose later pods may be at fault.
            may_pass = lacks_template or stages.is_of_a_set(pod.metadata)
            may_pass |= isinstance(error, LimitRefusedError)
            retry_in = self._own_claims.seconds_to_next_try(pod)
            return delay or (RETRY_SECONDS if may_pass else retry_in)

    async def _route(self, pod: Pod, claims: PodClaims, state: PodState) -> float | None:
        if not claims.by_alias:
            await self._ungate_foreign_pod(pod, state)
            return None
        if state.phase is Phase.ASSUMED:
            return None
        is_being_written = any(map(self._cache.ledger.is_being_written, claims.by_alias.values()))
        if pod.other_gates or is_being_written:
            # The pod is reconciled again when that has changed.
            self._engine.withdraw(pod.key)
            if state.phase in (Phase.BLOCKED, Phase.FOREIGN):
                state.wait()
            return None
        if await self._allocator.yield_if_double(claims):
            return 0
        if len({allocated.node for _, allocated in claims.allocated}) > 1:
            if await self._allocator.release_own(pod, claims):
                return 0
            text = "its claims are in use on different nodes; use other claims"
            raise InputError(f"pod {pod.key}: {text}")
        if claims.unallocated and state.node and not pod.spec.node_name:
            log.info("kube-scheduler erased an allocation", pod=pod.key, node=state.node)
            metrics.REFUSALS.inc()
            state.fail(self._cache.clock.now(), erased_on=state.node)
            await self._allocator.release_own(pod, claims)
            return 0
        if claims.unallocated or (pod.gated and state.node is None):
            return await self._submit(pod, claims, state)
        self._engine.withdraw(pod.key)
        return await self._binding.reconcile(pod, claims, state)

    async def _submit(self, pod: Pod, claims: PodClaims, state: PodState) -> float | None:
        cache, now = self._cache, self._cache.clock.now()
        if state.phase is Phase.BACKING_OFF and state.paused_until > now:
            self._engine.withdraw(pod.key)
            return state.paused_until - now
        if not cache.keeper.teams.knows(pod.metadata.namespace):
            return _NAMESPACE_LAG_SECONDS
        await Pacer(cache.clock.cpu).run(cache.keeper.teams.refresh())
        membership = cache.gangs.membership(pod)
        # What an earlier try has left allocated is a part of a gang, which must not be kept.
        if membership and membership.needed and await self._allocator.release_own(pod, claims):
            return 0
        pod = await self._time_limits.before_queueing(pod)
        recheck_in = await self._allocator.recheck_refusal(pod)
        pause = await self._owners.pause_of(pod)
        history, history_lapses_in = state.history(pod, now)
        workload = await cache.resolver.workload_of(pod, claims, history, membership)
        if workload.unstarted_gang and (late := await self._late_members.awaited_by(workload)):
            workload = dataclasses.replace(workload, awaited=late)
        if state.phase is Phase.ASSUMED or (state.node and not pod.spec.node_name):
            return None  # the cycle has admitted it meanwhile
        state.wait()
        if state.refused_write or pause:
            workload = workload.only_waiting(pause.hindrance if pause else _REFUSED)
        self._queue(pod, workload, state)
        if no_fit := self._engine.queue.no_fit(pod.key):
            if no_fit.reason is Reason.TOO_COSTLY:
                return await self._block(pod, no_fit, state)
            if no_fit.reason is Reason.GANG_INCOMPLETE and membership:
                await cache.gangs.count_succeeded(pod, membership.gang, now)
                if self.puts_off_telling(pod.key):
                    return None
                if (left := state.first_seen + _SETTLE_SECONDS - now) > 0:
                    return left
            await self._report(pod, no_fit)
        tolerations_lapse_in = cache.resolver.seconds_until_tolerations_lapse(claims)
        return min(
            filter(
                None,
                (recheck_in, history_lapses_in, tolerations_lapse_in, pause and pause.seconds_left),
            ),
            default=None,
        )

    def _queue(self, pod: Pod, workload: Workload, state: PodState) -> None:
        if pod in self._idle_replacements:
            workload = workload.replacing_an_idle_pod(HINDRANCE)
        self._cache.gangs.note_submitted(pod, workload.membership)
        self._engine.submit(workload, is_new=not state.is_in_the_mix)
        if workload.unstarted_gang and not state.is_in_the_mix:
            self._arrivals.note(workload.unstarted_gang, pod.key)
        state.join_the_mix()

    async def _report(self, pod: Pod, no_fit: NoFit) -> None:
        await self._writes.report(pod, no_fit)
        await self._own_claims.drop_finalizers(pod)
        if pod in self._idle_replacements:
            await self._writes.set_idle(pod, idleness.REPLACEMENT, HINDRANCE)

    async def _block(self, pod: Pod, no_fit: NoFit, state: PodState) -> float | None:
        """For a pod that no amount of room would help."""
        now = self._cache.clock.now()
        self._engine.withdraw(pod.key)
        state.block(no_fit.reason, now)
        if no_fit.reason in _MISSING and (left := state.first_seen + _SETTLE_SECONDS - now) > 0:
            return left
        # Without our gate, a pod whose claim is missing may be none of our business.
        if pod.gated or no_fit.reason is not Reason.MISSING_CLAIM:
            await self._writes.report(pod, no_fit)
        await self._own_claims.drop_finalizers(pod)
        return state.paused_until - now if state.paused_until else None

    async def _await_templates(self, pod: Pod, state: PodState) -> float | None:
        waited, again_in = self._cache.clock.now() - state.first_seen, RETRY_SECONDS
        if is_translated := names.TRANSLATED in pod.metadata.annotations:
            again_in = await self._templates.provide(pod, waited)
        if waited < RETRY_SECONDS:
            return min(again_in, RETRY_SECONDS - waited)
        if pod.gated:
            # Kubernetes makes no claim for a pod whose PodGroup is missing.
            self._cache.gangs.require_group(pod)
            alias = next(alias for alias, key in pod.claim_keys().items() if key is None)
            text = (
                f"no claim has been made for {alias}; check that its ResourceClaimTemplate exists"
            )
            await self._block(pod, NoFit(Reason.MISSING_CLAIM, (text,)), state)
        return RETRY_SECONDS if is_translated else None

    async def _ungate_foreign_pod(self, pod: Pod, state: PodState) -> None:
        self._engine.withdraw(pod.key)
        if pod.spec.node_name:
            state.wait()
        elif state.phase is not Phase.FOREIGN:
            state.disown()  # a class or a GPU that appears later may yet make the claims ours
        # Our gate goes last, so that we decide when kube-scheduler may choose its devices.
        turns = self._allocator.turns
        if pod.gated and (pod.other_gates or not await turns.may_pass(pod, self._tasks)):
            return
        await self._writes.let_through(pod, ())
        if pod.condition(names.POD_CONDITION):
            await self._writes.set_condition(
                pod, True, "NotOurs", "its claims are another driver's"
            )
