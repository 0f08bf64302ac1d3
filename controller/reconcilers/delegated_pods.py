"""The controller's part for a waiting pod when kube-scheduler allocates."""

import contextlib

from controller.reconcilers.pending_pods import rank_of
from controller.reconcilers.templates import Templates
from controller.reconcilers.writes import Writes
from controller.scheduling import quotas
from controller.scheduling.queue import PendingQueue
from controller.state.cluster import Cluster
from controller.state.pod_resolver import PodResolver
from controller.state.watches import Watches
from dra_driver.api import names
from dra_driver.api.model import InputError
from dra_driver.api.objects import Toleration
from dra_driver.api.pod import Pod

_TEMPLATE_SECONDS = 5.0


class DelegatedPods:
    """Gives translated pods their templates, holds them to their quota, and adds tolerations."""

    def __init__(
        self,
        watches: Watches,
        cluster: Cluster,
        intake: PodResolver,
        writes: Writes,
        templates: Templates,
        waiting: PendingQueue,
    ) -> None:
        self._watches = watches
        self._cluster = cluster
        self._intake = intake
        self._writes = writes
        self._templates = templates
        self._waiting = waiting

    async def reconcile(self, pod: Pod) -> float | None:
        if names.TRANSLATED in pod.metadata.annotations and None in self._cluster.claims_of(pod):
            with contextlib.suppress(InputError):
                await self._templates.provide(pod)
                return _TEMPLATE_SECONDS
        if pod.gated and (
            no_fit := quotas.check(pod, self._watches, self._cluster, self._cluster.is_admitted)
        ):
            self._waiting.wait_for_room(pod.key, rank_of(pod), None, no_fit.reason, sociable=True)
            await self._writes.set_condition(pod, False, no_fit.reason, no_fit.message)
            return None
        tolerations: tuple[Toleration, ...] = ()
        with contextlib.suppress(InputError):
            if (claims := self._intake.claims_of(pod)) and claims.by_alias:
                tolerations = self._intake.tolerations_to_add(pod, claims)
        self._waiting.leave(pod.key)
        if pod.gated:
            self._cluster.admit(pod)
        await self._writes.let_through(pod, tolerations)
        if pod.condition(names.POD_CONDITION) and not pod.spec.node_name:
            await self.delegate(pod)
        return None

    async def delegate(self, pod: Pod) -> None:
        """Tells `kubectl gpu why` that the pod waits for kube-scheduler, and not for us."""
        await self._writes.set_condition(
            pod, True, "Delegated", "kube-scheduler allocates its claims"
        )
