"""The controller's part for a waiting pod when kube-scheduler allocates."""

import contextlib

from anyio.abc import TaskGroup

from controller.engine import LiveEngine
from controller.reconcilers.allocation.scope_turns import ScopeTurns
from controller.reconcilers.allocation.templates import RETRY_SECONDS, Templates
from controller.reconcilers.pods import AllocatorMode
from controller.reconcilers.writes import Writes
from controller.scheduler.workload import Rank, SchedulingKey, Workload
from gpu_core import names
from gpu_core.api.reasons import NoFit
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Toleration
from gpu_core.k8s.pod import Pod

_RECHARGE_SECONDS = 30.0


class DelegatedPods(AllocatorMode):
    """The mode `allocator: scheduler`. It sees to templates, quotas, turns and tolerations."""

    allocates = False

    def __init__(
        self, engine: LiveEngine, writes: Writes, templates: Templates, turns: ScopeTurns
    ) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._writes = writes
        self._templates = templates
        self._turns = turns

    async def start(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._turns.run)

    async def leave_to_scheduler(self, pod: Pod) -> bool:
        text = "kube-scheduler allocates its claims"
        await self._writes.set_condition(pod, True, names.DELEGATED, text)
        return True

    async def reconcile(self, pod: Pod) -> float | None:
        cache, writes, annotations = self._cache, self._writes, pod.metadata.annotations
        for name in filter(annotations.__contains__, (names.GANG_SIZE, names.MOVABLE)):
            message = f"the annotation {name} does nothing here, as it needs allocator: controller"
            writes.warn(pod, "NeedsController", message)
        if names.TRANSLATED in annotations and None in cache.watches.claims_of(pod):
            try:
                waited = cache.clock.now() - cache.pods.of(pod).first_seen
                return await self._templates.provide(pod, waited)
            except InputError as error:
                await writes.report(pod, NoFit.of(error))
            return RETRY_SECONDS
        if not cache.pods.is_admitted(pod) and (charge := cache.charges.of(pod)):
            asks = SchedulingKey(pod.metadata.namespace, None, charge=charge)
            self._engine.submit(Workload(pod.key, Rank.of(pod), asks, pod))
            if no_fit := self._engine.queue.no_fit(pod.key):
                await writes.set_condition(pod, False, no_fit.reason, no_fit.message)
            # The most that it could be granted changes with the cluster's GPUs.
            return _RECHARGE_SECONDS if cache.state.quota.resource_quotas.meter(charge) else None
        self._engine.withdraw(pod.key)
        if pod.gated:
            left = pod.metadata.created_at + RETRY_SECONDS - cache.clock.seconds()
            if None in cache.watches.claims_of(pod) and left > 0:
                return left  # its claims say whether it has to take turns
            if not self._turns.may_pass(pod):
                return None
        await writes.let_through(pod, await self._tolerations_for(pod))
        if pod.condition(names.POD_CONDITION) and not pod.spec.node_name:
            await self.leave_to_scheduler(pod)
        return None

    async def _tolerations_for(self, pod: Pod) -> tuple[Toleration, ...]:
        with contextlib.suppress(InputError):
            if (claims := await self._cache.resolver.claims_of(pod)) and claims.by_alias:
                return await self._cache.resolver.tolerations_to_add(pod, claims)
        return ()
