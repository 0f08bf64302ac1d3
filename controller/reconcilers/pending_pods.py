"""Takes a pod from created to placed: all its claims together, on one node."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

import structlog

from controller.placement import pod_filters
from controller.placement.demand import Demand
from controller.placement.explain import NoFit
from controller.placement.placer import Plan
from controller.placement.pod_filters import Veto
from controller.reconcilers import binding
from controller.reconcilers.attempts import Attempts
from controller.reconcilers.templates import Templates
from controller.reconcilers.writes import Writes
from controller.report import metrics
from controller.scheduling import quotas, shared_claims
from controller.scheduling.queue import PendingQueue
from controller.state import scheduler_status
from controller.state.cluster import Cluster
from controller.state.ledger import Ledger
from controller.state.pod_resolver import MissingError, PodClaims, PodResolver
from controller.state.watches import Watches
from dra_driver.api import containers, names
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, Toleration
from dra_driver.api.pod import Pod
from dra_driver.api.version import parse_version
from dra_driver.kube.errors import ConflictError, NotFoundError, RefusedError
from dra_driver.kube.events import Recorder
from dra_driver.kube.queue import Rank

log = structlog.get_logger()

# Objects of one `kubectl apply` arrive a moment apart, which is not worth a warning.
_SETTLE_SECONDS = 1.0
_TEMPLATE_SECONDS = 5.0
_SEVERAL_CLAIMS_FIXED = {34: 4, 35: 1}


def rank_of(pod: Pod | None) -> Rank:
    created = pod.metadata.creation_timestamp if pod else None
    return (-pod.spec.priority, created.timestamp()) if pod and created else (float("-inf"), 0)


class PendingPods:
    def __init__(
        self,
        watches: Watches,
        ledger: Ledger,
        cluster: Cluster,
        intake: PodResolver,
        writes: Writes,
        templates: Templates,
        waiting: PendingQueue,
        events: Recorder,
        release_after_seconds: float,
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._cluster = cluster
        self._intake = intake
        self._writes = writes
        self._templates = templates
        self._waiting = waiting
        self._events = events
        self._unbound = binding.Binding(writes, waiting, events, release_after_seconds)
        self._attempts: dict[str, Attempts] = {}
        watches.pods.subscribe(self._on_pod)
        watches.claims.subscribe(self._on_claim)

    def _note_step(self, pod: Pod, step: scheduler_status.SchedulerStep) -> None:
        if attempts := self._attempts.get(pod.metadata.uid):
            self._unbound.note_step(pod, step, attempts, time.monotonic())

    def _on_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old and new:
            for consumer in set(new.status.reserved_for) - set(old.status.reserved_for):
                pod = self._watches.pods.get(f"{new.metadata.namespace}/{consumer.name}")
                if pod and pod.metadata.uid == consumer.uid:
                    self._note_step(pod, "reserved")

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new:
            if new.status.nominated_node_name and not old.status.nominated_node_name:
                self._note_step(new, "nominated")
            if new.spec.node_name and not old.spec.node_name:
                self._note_step(new, "bound")
        if old and (new is None or new.finished or new.started):
            self._attempts.pop(old.metadata.uid, None)
            self._waiting.leave(old.key)

    def expects(self, pod: Pod) -> bool:
        """Whether the pod is bound or about to be. One that we have yet to look at may be."""
        attempts = self._attempts.get(pod.metadata.uid)
        return bool(pod.spec.node_name) or attempts is None or attempts.node is not None

    def has_released(self, pod: Pod) -> bool:
        attempts = self._attempts.get(pod.metadata.uid)
        return attempts is not None and attempts.release is not None

    async def reconcile(self, pod: Pod) -> float | None:
        """For a pod that has not started. Decisions are made and booked with no await between."""
        now = time.monotonic()
        attempts = self._attempts.setdefault(
            pod.metadata.uid, Attempts(now, release=binding.inherited_release(pod))
        )
        if release := attempts.release:
            if not pod.spec.node_name and not release.is_over(scheduler_status.failure(pod), now):
                return self._unbound.hold_back(pod, release, now)
            attempts.release = None
        try:
            claims = self._intake.claims_of(pod)
            if claims is None:
                return await self._await_templates(
                    pod, attempts.first_seen + _TEMPLATE_SECONDS - now
                )
            if any(self._ledger.is_being_written(claim) for claim, _ in claims.held):
                return 0.05  # by another pod that shares the claim
            if not claims.by_alias:
                await self._pass_on(pod)
                return None
            if len(pod.spec.scheduling_gates) > pod.gated:
                self._waiting.leave(pod.key)
                return None
            if claims.unallocated:
                return await self._place(pod, claims, attempts, now)
            return await self._see_through(pod, claims, attempts, now)
        except InputError as error:
            attempts.node = None
            missing = isinstance(error, MissingError)
            reason = error.reason if isinstance(error, MissingError) else "InvalidParameters"
            self._waiting.wait_for_objects(pod.key, reason)
            if missing and (left := attempts.first_seen + _SETTLE_SECONDS - now) > 0:
                return left
            if pod.gated or reason != "MissingClaim":  # else it may be none of our business
                await self._report(pod, NoFit(reason, (str(error),)))
            return None

    async def _await_templates(self, pod: Pod, patience_seconds: float) -> float | None:
        if names.TRANSLATED in pod.metadata.annotations:
            await self._templates.provide(pod)
        if patience_seconds > 0:
            return patience_seconds
        if pod.gated:
            missing = [a for a, key in pod.claim_keys().items() if key is None]
            text = f"no claim has been made for {missing[0]}; check that its ResourceClaimTemplate exists"
            self._waiting.wait_for_objects(pod.key, "MissingClaim")
            await self._report(pod, NoFit("MissingClaim", (text,)))
        return _TEMPLATE_SECONDS if names.TRANSLATED in pod.metadata.annotations else None

    async def _pass_on(self, pod: Pod) -> None:
        # A class or a GPU that appears later may yet make the claims ours.
        self._waiting.wait_for_objects(pod.key, "")
        if pod.spec.node_name:
            self._waiting.leave(pod.key)
        await self._writes.let_through(pod, ())
        if pod.condition(names.POD_CONDITION):
            await self._writes.set_condition(
                pod, True, "NotOurs", "its claims are another driver's"
            )

    async def _report(self, pod: Pod, no_fit: NoFit) -> None:
        current = pod.condition(names.POD_CONDITION)
        if (
            current is None
            or current.reason != no_fit.reason
            or no_fit.reason == "InvalidParameters"
        ):
            self._events.warn(pod, no_fit.reason, no_fit.message)
        await self._writes.set_condition(pod, False, no_fit.reason, no_fit.message)

    async def _wait(self, pod: Pod, no_fit: NoFit, line: Demand | None) -> None:
        self._waiting.wait_for_room(
            pod.key, rank_of(pod), line, no_fit.reason, sociable=line is None
        )
        await self._report(pod, no_fit)

    def _joining_problem(self, pod: Pod, claims: PodClaims) -> NoFit | None:
        for claim, holding in claims.held:
            if pod.gated and (taint := shared_claims.evicting_taint(claim, holding, self._cluster)):
                return taint
            if no_room := shared_claims.no_room(pod, holding, self._cluster):
                return no_room
        return None

    def _holds_a_gpu(self, pod: Pod) -> bool:
        return any(claim and self._ledger.get(claim) for claim in self._cluster.claims_of(pod))

    async def _place(
        self, pod: Pod, claims: PodClaims, attempts: Attempts, now: float
    ) -> float | None:
        if attempts.node and not pod.spec.node_name:
            log.info("kube-scheduler erased an allocation", pod=pod.key, node=attempts.node)
            return await self._start_over(pod, claims, attempts, attempts.node, now)
        if attempts.not_before > now:
            return attempts.not_before - now
        demand, tolerations = self._intake.demand_of(pod, claims)
        next_chance = attempts.forget_old_refusals(now)
        vetoes = [] if pod.spec.node_name else pod_filters.vetoes(pod, self._cluster.neighbours())
        vetoes += [attempts.veto] * bool(attempts.refusals)
        placer = self._cluster.placer()
        if not attempts.observed:
            attempts.observed = True
            placer.scorer.observe(demand)
            self._warn_of_group(pod)
        if blocked := (pod.gated and self._joining_problem(pod, claims)) or quotas.check(
            pod, self._watches, self._cluster, self._holds_a_gpu
        ):
            await self._wait(pod, blocked, None)
            return None
        with metrics.DECISION_SECONDS.time():
            plan = self._choose(pod, demand, vetoes, attempts)
        if plan is None:
            if claims.held and self._releasable(pod, claims):
                # Half of an earlier placement must not pin the pod to a node where the rest fails.
                await self._release(pod, claims)
                return 0
            await self._wait(pod, placer.explain(demand, vetoes), None if vetoes else demand)
            return next_chance
        await self._commit(pod, claims, plan, tolerations, attempts)
        metrics.ALLOCATION_SECONDS.observe(time.monotonic() - attempts.first_seen)
        return None

    def _choose(
        self, pod: Pod, demand: Demand, vetoes: Sequence[Veto], attempts: Attempts
    ) -> Plan | None:
        """Tries the nodes that kube-scheduler is likeliest to accept before the others."""
        placer = self._cluster.placer()
        # A scheduler that is about to bind the pod would not notice that its claims had moved.
        likely = pod.status.nominated_node_name or attempts.unanswered_on
        if likely and not demand.node.pinned_to:
            needs = replace(demand.node, pinned_to=likely)
            if plan := placer.place(replace(demand, node=needs), vetoes):
                return plan
        if attempts.timed_out_on:
            if plan := placer.place(demand, [*vetoes, attempts.veto_timed_out]):
                return plan
            attempts.timed_out_on.clear()
        return placer.place(demand, vetoes)

    async def _commit(
        self,
        pod: Pod,
        claims: PodClaims,
        plan: Plan,
        tolerations: Sequence[Toleration],
        attempts: Attempts,
    ) -> None:
        granted = [(claim, plan.grants(index)) for index, claim in enumerate(claims.unallocated)]
        for claim, grants in granted:
            self._ledger.assume(claim, grants)
        self._cluster.admit(pod)
        self._waiting.leave(pod.key)
        try:
            if not pod.gated:
                # kube-scheduler acts the moment it sees the allocation, and must accept the node.
                await self._writes.let_through(pod, tolerations)
            writing = (self._writes.allocate(claim, grants) for claim, grants in granted)
            outcomes = await asyncio.gather(*writing, return_exceptions=True)
        finally:
            for claim, _ in granted:
                self._ledger.settle(claim)
        for error in filter(None, outcomes):
            if isinstance(error, RefusedError) and not isinstance(
                error, ConflictError | NotFoundError
            ):
                self._events.warn(pod, "AllocationRefused", f"the API server refused it: {error}")
            raise error
        attempts.expect_on(plan.node.name, scheduler_status.failure(pod), time.monotonic())
        metrics.ALLOCATIONS.inc()
        if pod.gated:
            await self._writes.let_through(pod, tolerations)
        summary = "; ".join(
            f"{grant.describe()} (enforcement: {grant.enforcement})"
            for _, grants in granted
            for grant in grants
        )
        log.info("allocated", pod=pod.key, grants=summary)
        self._events.note(pod, "Granted", summary)
        self._warn_of_old_kubelet(pod, plan.node.name)

    def _warn_of_group(self, pod: Pod) -> None:
        if group := pod.spec.scheduling_group:
            message = (
                f"GPUs are allocated pod by pod, so if PodGroup {group.pod_group_name} is a gang, it "
                "may get only some of them and keep others waiting; leave room for all its pods"
            )
            self._events.warn(pod, "GangNotSupported", message)

    def _warn_of_old_kubelet(self, pod: Pod, node_name: str) -> None:
        entries, node = pod.spec.resource_claims, self._watches.nodes.get(node_name)
        if node and len(entries) > 1 and any(entry.resource_claim_name for entry in entries):
            _, minor, patch = parse_version(node.status.node_info.kubelet_version or "0")
            if patch < _SEVERAL_CLAIMS_FIXED.get(minor, 0):
                message = (
                    f"kubelet 1.{minor}.{patch} mishandles a pod that has several claims and shares "
                    f"one; upgrade {node_name} to 1.{minor}.{_SEVERAL_CLAIMS_FIXED[minor]} or later"
                )
                self._events.warn(pod, "OldKubelet", message)

    async def _see_through(
        self, pod: Pod, claims: PodClaims, attempts: Attempts, now: float
    ) -> float | None:
        """All its claims are allocated: let it through, and watch that it gets bound."""
        node = claims.held[0][1].node
        if attempts.node is None:
            if not await self._admit(pod, claims):
                return None
            attempts.expect_on(node, scheduler_status.failure(pod), now)
        elif pod.gated:
            await self._let_through(pod, claims)
        self._waiting.leave(pod.key)
        condition = pod.condition(names.POD_CONDITION)
        if condition and condition.status == "False" and condition.reason != "PrepareFailed":
            await self._writes.set_condition(pod, True, "Granted", f"its GPUs are on node {node}")
        if pod.spec.node_name:
            return None
        if await self._mend_timestamps(pod, claims, attempts):
            return 0
        return await self._unbound.watch(pod, node, attempts, now)

    async def _mend_timestamps(self, pod: Pod, claims: PodClaims, attempts: Attempts) -> bool:
        """For allocations from before an upgrade. Returns whether it has freed any to redo them."""
        lacking = binding.lacking_timestamp(pod, claims)
        unused = [] if attempts.redone else list(filter(self._may_release, lacking))
        for claim in unused:
            await self._take_back(claim)
        if unused:
            attempts.redone = True
            return True
        for claim in lacking:
            # One in use cannot be redone. kube-scheduler leaves it alone if the pod is listed.
            consumers = {consumer.uid for consumer in claim.status.reserved_for}
            if consumers and pod.metadata.uid not in consumers:
                await self._writes.reserve(claim, pod)
        return False

    async def _admit(self, pod: Pod, claims: PodClaims) -> bool:
        """For a pod whose claims were allocated for another pod, or by an earlier leader."""
        if len({holding.node for _, holding in claims.held}) > 1:
            if self._releasable(pod, claims):
                await self._release(pod, claims)
                return False
            raise InputError(
                f"pod {pod.key}: its claims are in use on different nodes; use other claims"
            )
        containers.check_containers(
            pod, [u for c, h in claims.held for u in containers.uses_of(c.key, h.grants)]
        )
        problem = self._joining_problem(pod, claims)
        if problem and not self._cluster.is_admitted(pod):
            await self._wait(pod, problem, None)
            return False
        if problem:
            self._events.warn(
                pod, "Overbooked", f"it skipped the scheduling gate, and {problem.message}"
            )
        self._cluster.admit(pod)
        await self._let_through(pod, claims)
        return True

    async def _let_through(self, pod: Pod, claims: PodClaims) -> None:
        tolerations = self._intake.tolerations_to_add(pod, claims)
        await self._writes.let_through(pod, tolerations)

    def _releasable(self, pod: Pod, claims: PodClaims) -> bool:
        return not pod.spec.node_name and any(self._may_release(claim) for claim, _ in claims.held)

    def _may_release(self, claim: Claim) -> bool:
        others = self._watches.pods_by_claim[claim.key]
        return not claim.status.reserved_for and not any(other.spec.node_name for other in others)

    async def _release(self, pod: Pod, claims: PodClaims) -> None:
        for claim, _ in claims.held:
            if self._may_release(claim):
                await self._take_back(claim)

    async def _take_back(self, claim: Claim) -> None:
        # The claim's other pods must not take this for a refusal by kube-scheduler.
        for pod in self._watches.pods_by_claim[claim.key]:
            if attempts := self._attempts.get(pod.metadata.uid):
                attempts.start_again(time.monotonic())
        await self._writes.deallocate(claim)

    async def _start_over(
        self, pod: Pod, claims: PodClaims, attempts: Attempts, node: str, now: float
    ) -> float:
        metrics.REFUSALS.inc()
        attempts.refuse(node, now)
        await self._release(pod, claims)
        return attempts.not_before - now
