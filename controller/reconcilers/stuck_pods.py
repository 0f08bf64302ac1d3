"""Bound pods that cannot start, or run without their limits: nothing stays stuck for good."""

import bisect
import time

from controller.reconcilers.writes import Writes
from controller.state.cluster import Cluster
from controller.state.ledger import Ledger
from controller.state.watches import Watches
from dra_driver.api import names
from dra_driver.api.pod import Pod
from dra_driver.kube.errors import DisruptionBudgetError
from dra_driver.kube.events import Recorder

_EVICTION_RETRY_SECONDS = 10.0
_REMINDER_SECONDS = (5, 10, 20, 40)  # after the binding


class StuckPods:
    def __init__(
        self,
        watches: Watches,
        ledger: Ledger,
        cluster: Cluster,
        writes: Writes,
        events: Recorder,
        evict_after_seconds: float,
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._cluster = cluster
        self._writes = writes
        self._events = events
        self._evict_after_seconds = evict_after_seconds

    async def reconcile(self, pod: Pod) -> float | None:
        gpu_node = self._watches.gpu_nodes.get(pod.spec.node_name)
        held = {
            c.metadata.uid: h
            for c in self._cluster.claims_of(pod)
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
            await self._writes.set_condition(pod, False, "PrepareFailed", failures[0].message)
            left = failures[0].since.timestamp() + self._evict_after_seconds - time.time()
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
        age = time.time() - bound.last_transition_time.timestamp()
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
