"""The controller's part for a waiting pod when kube-scheduler allocates."""

import contextlib

from controller.reconcilers.allocation.scope_turns import ScopeTurns
from controller.reconcilers.allocation.templates import RETRY_SECONDS, Templates
from controller.reconcilers.handle import Handle
from controller.reconcilers.scheduling_loop import SchedulingLoop
from controller.scheduler.workload import SchedulingKey, Workload, rank_of
from gpu_core import names
from gpu_core.api import resource_names
from gpu_core.api.reasons import NoFit
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Toleration
from gpu_core.k8s.pod import Pod

_RECHARGE_SECONDS = 30.0


async def delegate(handle: Handle, pod: Pod) -> None:
    """Tells `kubectl gpu why` that the pod waits for kube-scheduler, and not for us."""
    await handle.writes.set_condition(
        pod, True, names.DELEGATED, "kube-scheduler allocates its claims"
    )


def _warn_of_what_needs_the_controller(handle: Handle, pod: Pod) -> None:
    for name in (names.GANG_SIZE, names.MOVABLE):
        if name in pod.metadata.annotations:
            message = f"the annotation {name} does nothing here, as it needs allocator: controller"
            handle.events.warn(pod, "NeedsController", message)


class DelegatedPods:
    """Gives translated pods their templates, holds pods to quotas and turns, and adds tolerations."""

    def __init__(
        self, handle: Handle, loop: SchedulingLoop, templates: Templates, turns: ScopeTurns
    ) -> None:
        self._turns = turns
        self._handle = handle
        self._loop = loop
        self._templates = templates

    async def reconcile(self, pod: Pod) -> float | None:
        handle = self._handle
        _warn_of_what_needs_the_controller(handle, pod)
        if names.TRANSLATED in pod.metadata.annotations and None in handle.watches.claims_of(pod):
            try:
                await self._templates.provide(pod)
            except InputError as error:
                await handle.report(pod, NoFit.of(error))
            return RETRY_SECONDS
        if not handle.cluster.is_admitted(pod) and (charge := handle.cluster.charges.of(pod)):
            scheduling_key = SchedulingKey(pod.metadata.namespace, None, charge=charge)
            self._loop.submit(Workload(pod.key, rank_of(pod), scheduling_key, pod))
            if no_fit := handle.pending.no_fit(pod.key):
                await handle.writes.set_condition(pod, False, no_fit.reason, no_fit.message)
            # The most that it could be granted changes with the cluster's GPUs.
            return _RECHARGE_SECONDS if handle.cluster.quotas.meter(charge) else None
        handle.pending.remove(pod.key)
        if pod.gated:
            created = pod.metadata.creation_timestamp or handle.clock.wall()
            left = RETRY_SECONDS - (handle.clock.wall() - created).total_seconds()
            if None in handle.watches.claims_of(pod) and left > 0:
                return left  # its claims say whether it has to take turns
            if not self._turns.may_pass(pod):
                return None
        tolerations: tuple[Toleration, ...] = ()
        with contextlib.suppress(InputError):
            if (claims := await handle.resolver.claims_of(pod)) and claims.by_alias:
                tolerations = await handle.resolver.tolerations_to_add(pod, claims)
        await handle.writes.let_through(pod, tolerations)
        if pod.condition(names.POD_CONDITION) and not pod.spec.node_name:
            await delegate(handle, pod)
        return None


async def hint_at_translation(handle: Handle, pod: Pod, *, scheduler_allocates: bool) -> None:
    failure = scheduler_status.failure(pod)
    if failure is None or failure.reason != "Unschedulable":
        return
    classes = handle.watches.classes.items
    asked = resource_names.asked_by(pod, classes)
    by_class = resource_names.backed_by_classes(asked, classes.values())
    for name in asked:
        unknown = f"Insufficient {name}" in failure.message
        if name in by_class and scheduler_allocates and not unknown:
            await delegate(handle, pod)
            return
        if unknown or name in by_class or "taint" in failure.message:
            hint = resource_names.hint(name, pod.metadata.namespace)
            handle.events.warn(pod, "NotTranslated", hint)
            return
