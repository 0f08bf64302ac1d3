"""Bound pods that cannot start, or run without their limits: nothing stays stuck for good."""

import bisect

from controller.reconcilers.handle import Handle
from dra_driver.api import names
from dra_driver.api.pod import Pod
from dra_driver.api.reasons import Reason
from dra_driver.kube.errors import DisruptionBudgetError

_EVICTION_RETRY_SECONDS = 10.0
_REMINDER_SECONDS = (5, 10, 20, 40)  # after the binding


class StuckPods:
    """Evicts them, so that their owners make new ones. A bare pod goes only if it is unconfined."""

    def __init__(self, handle: Handle, evict_after_seconds: float) -> None:
        self._watches = handle.watches
        self._ledger = handle.ledger
        self._writes = handle.writes
        self._events = handle.events
        self._clock = handle.clock
        self._evict_after_seconds = evict_after_seconds

    async def reconcile(self, pod: Pod) -> float | None:
        gpu_node = self._watches.gpu_nodes.get(pod.spec.node_name)
        held = {
            c.metadata.uid: h
            for c in self._watches.claims_of(pod)
            if c and (h := self._ledger.get(c))
        }
        if not held or pod.metadata.deletion_timestamp:
            return None
        # A plugin can only accuse pods of its own node that hold our claims.
        if (
            gpu_node
            and gpu_node.status.cgpu
            and pod.metadata.uid in gpu_node.status.cgpu.unconfined_pods
        ):
            return await self._evict(pod, "it runs without its cGPU quota")
        hard_limits = gpu_node.status.hard_limits if gpu_node else None
        if hard_limits and pod.metadata.uid in hard_limits.unconfined_pods:
            return await self._evict(pod, "its node cannot give it the hard limit that it requires")
        if not pod.started and (away := {h.node for h in held.values()} - {pod.spec.node_name}):
            return await self._replace(
                pod, f"it is bound to {pod.spec.node_name}, but its GPUs are on {min(away)}"
            )
        failures = [
            f for f in (gpu_node.status.prepare_failures if gpu_node else ()) if f.claim_uid in held
        ]
        if failures and not pod.started:
            await self._writes.set_condition(pod, False, Reason.PREPARE_FAILED, failures[0].message)
            left = (
                failures[0].since.timestamp()
                + self._evict_after_seconds
                - self._clock.wall().timestamp()
            )
            if left <= 0:
                return await self._replace(pod, failures[0].message)
            return min(left, await self._remind(pod) or left)
        if (condition := pod.condition(names.POD_CONDITION)) and condition.status == "False":
            await self._writes.set_condition(
                pod, True, "Granted", f"its GPUs are on node {pod.spec.node_name}"
            )
        return await self._remind(pod)

    async def _remind(self, pod: Pod) -> float | None:
        """The kubelet waits over a minute after a failed prepare, unless the pod changes.

        A pod that arrives while the plugin restarts fails so, and only the kubelet knows.
        """
        bound, sandbox = pod.condition("PodScheduled"), pod.condition("PodReadyToStartContainers")
        if pod.started or not sandbox or sandbox.status == "True":
            return None
        if not bound or not bound.last_transition_time:
            return None
        age = self._clock.wall().timestamp() - bound.last_transition_time.timestamp()
        if due := bisect.bisect(_REMINDER_SECONDS, age):
            await self._writes.annotate(pod, names.REMINDED, str(due))
        return _REMINDER_SECONDS[due] - age if due < len(_REMINDER_SECONDS) else None

    async def _replace(self, pod: Pod, cause: str) -> float | None:
        if pod.metadata.owner_references:
            return await self._evict(pod, cause)
        self._events.warn(
            pod, "CannotStart", f"{cause}; it has no owner, so delete it and create it again"
        )
        return None

    async def _evict(self, pod: Pod, cause: str) -> float | None:
        try:
            await self._writes.evict(pod)
        except DisruptionBudgetError:
            self._events.warn(pod, "EvictionBlocked", f"{cause}, but a disruption budget keeps it")
            return _EVICTION_RETRY_SECONDS
        self._events.warn(pod, "Evicted", cause)
        return None
