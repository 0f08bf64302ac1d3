"""Pods that have all their GPUs, and wait for a scheduler to bind them."""

import contextlib
from collections import deque
from typing import NamedTuple

import structlog

from controller.cache import Cache
from controller.cache.pod_states import PodState
from controller.reconcilers import metrics
from controller.reconcilers.writes import Writes
from controller.scheduler import shared_claims
from controller.scheduler.placement import node_filters
from controller.scheduler.workload import PodClaims
from gpu_core import names
from gpu_core.api.gangs import GangStart
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.client.errors import KubeError
from gpu_core.k8s import scheduler_status
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.scheduler_status import SchedulerStep
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()


class _Step(NamedTuple):
    scheduler: str
    expected_since: float
    at: float


class SchedulerProgress:
    """Tells a scheduler that is working through a backlog from one that has passed a pod over."""

    def __init__(self, release_after_seconds: float) -> None:
        self._release_after_seconds = release_after_seconds
        self._recent: deque[_Step] = deque()

    def note_step(self, pod: Pod, step: SchedulerStep, state: PodState, now: float) -> None:
        """Each step counts once, so that a binding which fails over and over is no progress."""
        while self._recent and self._recent[0].at < now - self._release_after_seconds:
            self._recent.popleft()
        if state.take_step(step):
            self._recent.append(_Step(pod.spec.scheduler_name, state.expected_since, now))

    def seconds_left(self, pod: Pod, state: PodState, now: float) -> float:
        """How much longer the pod may keep its GPUs without being bound.

        The time counts from when its scheduler last got further with this pod, or one that may be
        ahead of it. In a burst kube-scheduler falls minutes behind. It has chosen these pods' nodes
        already, so moving their claims would have it bind them away from their GPUs. It also works
        out of order, and queues a pod again if it saw it before its allocation, so pods allocated
        soon after this one count too. Later ones never do, or a steady stream of pods would keep
        this one's GPUs booked for good.
        """
        deadline = state.expected_since + self._release_after_seconds
        if deadline > now:
            return deadline - now
        ahead = (
            step.at
            for step in reversed(self._recent)
            if step.scheduler == pod.spec.scheduler_name and step.expected_since <= deadline
        )
        return next(ahead, state.expected_since) + self._release_after_seconds - now


def _says_it_waits(pod: Pod) -> bool:
    found = pod.condition(names.POD_CONDITION)
    return found is not None and found.status == "False" and found.reason != Reason.PREPARE_FAILED


def _gains_by_nomination(pod: Pod, claims: PodClaims) -> bool:
    """kube-scheduler then tries that node alone, and need not write the nomination itself.

    It would count the node's other nominated pods against a topology spread. It clears a
    nomination that has failed only when it looks for pods to preempt.
    """
    users = (user.uid for claim, _ in claims.allocated for user in claim.status.reserved_for)
    is_reserved_by_us = pod.gated and pod.metadata.uid in users
    spec = pod.spec
    return (
        is_reserved_by_us
        and not spec.topology_spread_constraints
        and spec.preemption_policy != "Never"
    )


class Binding:
    """Gives up on a pod that is not bound in time. Claims that no pod then expects are freed."""

    def __init__(self, cache: Cache, writes: Writes, release_after_seconds: float) -> None:
        self._cache = cache
        self._writes = writes
        self._release_after_seconds = release_after_seconds
        self._progress = SchedulerProgress(release_after_seconds)
        self._pacer = Pacer(cache.clock.cpu)
        cache.watches.pods.subscribe(self._on_pod)
        cache.watches.claims.subscribe(self._on_claim)

    def _note_step(self, pod: Pod, step: SchedulerStep) -> None:
        if not pod.gated:  # or else the step is our own
            self._progress.note_step(pod, step, self._cache.pods.get(pod), self._cache.clock.now())

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and new:
            for consumer in set(new.status.reserved_for) - set(old.status.reserved_for):
                pod = self._cache.watches.pods.get(f"{new.metadata.namespace}/{consumer.name}")
                if pod and pod.metadata.uid == consumer.uid:
                    self._note_step(pod, "reserved")

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new:
            if new.status.nominated_node_name and not old.status.nominated_node_name:
                self._note_step(new, "nominated")
            if new.spec.node_name and not old.spec.node_name:
                self._note_step(new, "bound")

    async def reconcile(self, pod: Pod, claims: PodClaims, state: PodState) -> float | None:
        """For a pod that the cycle has admitted, or that has no gate to hold it back."""
        cache, node = self._cache, claims.allocated[0][1].node
        is_newcomer = state.node is None
        if is_newcomer:
            await self._adopt(pod, claims, node, state)
        else:
            pod = await self._announce(pod, claims, node)
        if is_newcomer or pod.gated:
            await self._writes.let_through(
                pod, await cache.resolver.tolerations_to_add(pod, claims)
            )
        if _says_it_waits(pod):
            await self._writes.announce_start(pod, granted_on=node)
        if pod.spec.node_name:
            return None
        if (left := self._progress.seconds_left(pod, state, cache.clock.now())) > 0:
            return left
        await self._give_up(pod, node, state)
        return 0

    async def _announce(self, pod: Pod, claims: PodClaims, node: str) -> Pod:
        """Puts into one write all that the pod's status is to say. Returns the pod as it is then.

        A new leader reads from there in which gang the pod started.
        """
        start = self._cache.gangs.start_of(pod)
        start = None if start == GangStart.of(pod) else start
        nominates = _gains_by_nomination(pod, claims) and pod.status.nominated_node_name != node
        if not (start or nominates):
            return pod
        # The rest of the gang may be running, so this must not keep the pod at its gate.
        with contextlib.suppress(KubeError):
            await self._writes.announce_start(
                pod,
                granted_on=node if _says_it_waits(pod) else "",
                nominate=node if nominates else "",
                gang=start,
            )
        current = self._cache.watches.pods.get(pod.key)
        return current if current and current.metadata.uid == pod.metadata.uid else pod

    async def _adopt(self, pod: Pod, claims: PodClaims, node_name: str, state: PodState) -> None:
        """For a pod that skipped the gate, or that an earlier leader let through."""
        cache, keeper = self._cache, self._cache.keeper
        joins = await cache.resolver.joins_of(pod, claims)
        state.adopt(pod, node_name, cache.clock.now())
        await self._pacer.run(keeper.refresh())
        if problem := shared_claims.overbooking(joins, keeper.snapshot):
            message = f"it skipped the scheduling gate, and {problem.message}"
            self._writes.warn(pod, "Overbooked", message)
        # A pod that the node cannot take will not be bound, and must keep no room from others.
        node = keeper.snapshot.booked(node_name)
        if node and not pod.spec.node_name:
            needs = cache.resolver.needs_of(pod, claims)
            overflows = any(node.free.get(name, 0) < 0 for name, _ in needs.resources)
            if overflows or node_filters.too_small(node, needs):
                state.overflow()

    async def _give_up(self, pod: Pod, node: str, state: PodState) -> None:
        cache, seconds = self._cache, self._release_after_seconds
        failure = scheduler_status.failure(pod)
        no_fit = NoFit(
            Reason.NOT_BOUND if failure else Reason.NO_SCHEDULER,
            (
                scheduler_status.quote(pod),
                f"it was not bound to {node} within {seconds:g} s, so no GPU is kept for it",
            ),
        )
        # First, because the reply shows whether the pod has been bound since we last heard.
        await self._writes.set_condition(pod, False, no_fit.reason, no_fit.message)
        state.time_out(failure, seconds, cache.clock.now())
        metrics.REFUSALS.inc()
        log.info("the pod was not bound in time", pod=pod.key, node=node)
        self._writes.warn(pod, "Released", no_fit.message)
