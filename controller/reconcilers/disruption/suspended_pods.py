"""Takes suspended pods through their steps, and tells those that ask whether they can be suspended."""

import math

import structlog

from controller.cache.suspendables import NOT_PROVED
from controller.engine import LiveEngine
from controller.reconcilers import metrics
from controller.reconcilers.disruption import suspension_steps
from controller.reconcilers.disruption.disruptor import RETRY_SECONDS, Disruptor
from controller.reconcilers.disruption.suspension_steps import Evict, Store, Wait
from controller.reconcilers.writes import Writes
from controller.scheduler.decisions import Eviction, EvictionReason
from controller.scheduler.explaining import clock_time
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.api.suspension import Cause, Step, Suspension, Wish
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()

# A node proves suspending as it prepares a pod's claim, and says so a moment after the pod has started.
_PROOF_LAG_SECONDS = 10
# The wall clock may be set meanwhile.
_LONGEST_SLEEP_SECONDS = 3600


class SuspendedPods:
    """Each step is stored in the pod before its node takes it, so a new leader simply goes on."""

    def __init__(self, engine: LiveEngine, writes: Writes, disruptor: Disruptor) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._writes = writes
        self._disruptor = disruptor
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._retry_at: dict[str, float] = {}
        """By pod, for the evictions that have just been refused."""

    async def reconcile(self, pod: Pod) -> float | None:
        """Returns when to look at the pod again."""
        cache, state = self._cache, self._cache.pods.get(pod)
        has_gpus = any(cache.ledger.of_claims(cache.watches.claims_of(pod)))
        if not (pod.started and has_gpus) or cache.pods.is_leaving(pod):
            return None
        if state.due_step:
            return await self._store_decided(pod, state.due_step)
        if state.proposed_step:
            return None  # it is due again once the disruptor has gone ahead, or called that off
        found, wish, now = suspension.read(pod), suspension.wish_of(pod), cache.clock.seconds()
        if found is None or found.is_over:
            is_wished = wish == Wish("suspend", found.serial + 1 if found else 1)
            return await (self._by_hand(pod, found) if is_wished else self._tell_if_it_can(pod))
        # While its room is on its way, to end its wait would have others disturbed in vain.
        kept = cache.state.reservations.of_pod(pod.key)
        limit = math.inf if kept and kept.is_promised else cache.state.tuning.suspend_limit_seconds
        match suspension_steps.next_for(found, cache.activities.of(pod), wish, limit, now):
            case Store() as following:
                await self._store(pod, following)
                return 0
            case Evict() as ending:
                return await self._evict(pod, found, ending)
            case Wait(until):
                moments = filter(None, (until, await self._queue(pod, found)))
                return min((min(_LONGEST_SLEEP_SECONDS, at - now) for at in moments), default=None)

    async def _store_decided(self, pod: Pod, decided: Suspension) -> float:
        """It stays decided, and a resuming pod's share booked, however often the write fails."""
        await self._writes.set_suspension(pod, decided)
        self._cache.pods.of(pod).see_stored(decided)
        return 0

    async def _store(self, pod: Pod, following: Store) -> None:
        step, event, message = following
        self._engine.withdraw(pod.key)  # or the cycle might resume it while this is on its way
        await self._writes.set_suspension(pod, step)
        if event:
            log.info("a suspension went on", pod=pod.key, outcome=event)
            tell = self._writes.warn if event == "CannotSuspend" else self._writes.note
            tell(pod, event, step.numbered(message))
        if event == "Suspended":
            metrics.SUSPENSIONS.labels(step.cause.value).inc()

    async def _evict(self, pod: Pod, found: Suspension, ending: Evict) -> float | None:
        """A disruption budget cannot keep a pod that hangs."""
        now, hangs = self._cache.clock.now(), ending.reason is EvictionReason.SUSPEND_FAILED
        eviction = Eviction((pod,), ending.reason, ending.cause, None, ending.ends_by, hangs)
        # A refusal can itself make the pod due again.
        self._retry_at = {key: at for key, at in self._retry_at.items() if at > now}
        if pod.key not in self._retry_at:
            if (refusal := await self._disruptor.evict([eviction])) is None:
                self._engine.withdraw(pod.key)
                return None
            self._writes.warn(pod, "EvictionBlocked", f"{ending.cause}, but: {refusal}")
        retry_at = self._retry_at.setdefault(pod.key, now + RETRY_SECONDS)
        await self._queue(pod, found)
        return retry_at - now

    async def _queue(self, pod: Pod, found: Suspension) -> float | None:
        """Submits a pod that asks for its GPU. Returns the moment at which that has to be redone."""
        cache, may_evict_at = self._cache, None
        if not found.is_waiting:
            return None
        await self._pacer.run(cache.keeper.refresh())
        current = cache.watches.pods.get(pod.key)
        if current is None or not cache.pods.asks_to_resume(current):
            return None
        if (workload := cache.resolver.resuming_of(current, found)) is None:
            return cache.clock.seconds() + RETRY_SECONDS
        if cache.clock.seconds() < (moment := found.displaces_from()):
            text = f"it had its turn a moment ago, so nobody gives way to it until {clock_time(moment)}"
            workload, may_evict_at = workload.only_waiting(text), moment
        self._engine.submit(workload, is_new=False)
        if no_fit := self._engine.queue.no_fit(pod.key):
            await self._writes.report(current, no_fit)
        return may_evict_at

    async def _by_hand(self, pod: Pod, last: Suspension | None) -> float:
        """A wish that is refused is used up too, or it would come true at some surprising moment."""
        obstacle, now = self._cache.suspendables.obstacle(pod), self._cache.clock.seconds()
        step = suspension.begin(last, Cause.ASKED, now, now + suspension.SUSPEND_SECONDS)
        if not obstacle:
            self._cache.pods.of(pod).decide_step(step)
        await self._tell(pod, obstacle)
        if obstacle and (current := self._cache.watches.pods.get(pod.key)):
            await self._writes.set_suspension(current, step.at(Step.RESUMED))
        return 0

    async def _tell_if_it_can(self, pod: Pod) -> float | None:
        cache, told = self._cache, pod.condition(names.SUSPENDABLE_CONDITION)
        if told is None and not cache.suspendables.asks(pod):
            return None
        obstacle, started = cache.suspendables.obstacle(pod), pod.status.start_time
        age = cache.clock.seconds() - started.timestamp() if started else _PROOF_LAG_SECONDS
        if obstacle == NOT_PROVED and 0 <= age < _PROOF_LAG_SECONDS:
            return _PROOF_LAG_SECONDS - age
        await self._tell(pod, obstacle)
        return None

    async def _tell(self, pod: Pod, obstacle: str | None) -> None:
        if obstacle:
            told = pod.condition(names.SUSPENDABLE_CONDITION)
            await self._writes.set_suspendable(pod, False, "CannotSuspend", obstacle)
            is_news = told is None or told.status == "True"
            # An outage passes, and nothing is evicted on a node that is closed.
            is_open = self._cache.activities.is_reporting(pod.spec.node_name)
            if is_news and is_open and self._cache.suspendables.asks(pod):
                text = f"it cannot be suspended, and would be evicted instead: {obstacle}"
                self._writes.warn(pod, "CannotSuspend", text)
            return
        text = f"it is suspended only by hand, unless it has the annotation {names.SUSPEND}"
        if self._cache.suspendables.asks(pod):
            text = "it is suspended wherever it would be evicted to free its GPU"
        await self._writes.set_suspendable(pod, True, "Suspendable", text)
