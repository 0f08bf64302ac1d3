"""Runs the controller's own engine on a copy of the cluster. Nothing is written."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from controller.engine import (
    Account,
    Admit,
    Assignment,
    Cache,
    Cost,
    LiveEngine,
    MakeRoom,
    NodeHistory,
    Rank,
    Workload,
    cost_of_plan,
)
from gpu_core.api.grant import allocation_for
from gpu_core.api.overview import Overview
from gpu_core.api.reasons import START_UNKNOWN, NoFit, Reason
from gpu_core.client.client import Client
from gpu_core.client.informer import Informer, Store
from gpu_core.client.resources import T
from gpu_core.k8s import node_selection
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, ClaimStatus, Unparsed
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import finish
from kubectl_gpu.commands.fit import stand_ins
from kubectl_gpu.commands.fit.surroundings import Installation
from kubectl_gpu.session import unless_forbidden
from kubectl_gpu.views import holds

_MAX_OBSERVED = 300


@dataclass(frozen=True)
class Place:
    """Where a pod would start."""

    node: str
    gpus: tuple[str, ...]
    """As NODE/INDEX."""
    is_spread: bool
    """It asked for the emptiest GPU."""
    cost: Cost


def replace_in(store: Store[T], items: Iterable[T]) -> None:
    for item in items:
        old = store.get(item.key)
        if old is not item:
            # Budgets that name one namespace are judged by their age.
            created = old.metadata.creation_timestamp if old else Clock().wall()
            meta = item.metadata.model_copy(update={"creation_timestamp": created})
            store.remove(old or item)
            store.put(item.model_copy(update={"metadata": meta}))


def _write(store: Store[T], item: T, **fields: object) -> None:
    """Does to the copy what a write would do to the cluster."""
    version = str(int(item.metadata.resource_version or 0) + 1)
    meta = item.metadata.model_copy(update={"resource_version": version})
    store.put(item.model_copy(update={"metadata": meta, **fields}))


class Rehearsal:
    """The leader's engine, whose decisions are written only to its own copy of the cluster."""

    def __init__(self, client: Client, installation: Installation) -> None:
        self._cache = Cache(client, installation.policy, installation.tuning, Clock())
        self._engine = LiveEngine(self._cache)
        self._engine.keep_starts()
        self.watches = self._cache.watches
        self.places: dict[str, Place] = {}
        """By key, the pods that would start now."""
        self.evictions: dict[str, list[str]] = {}
        """By key, the pods for which room would be made, and those that would be evicted for each."""
        self.suspended: set[str] = set()
        """The keys of those among the latter that would only be suspended."""
        self._refusals: dict[str, NoFit] = {}
        self._budget_problem: str | None = None
        self.is_for_tenant = False
        """Other namespaces' pods are then unknown, and so are evictions and planned starts."""

    async def load(self) -> None:
        for informer in self.watches.informers():
            if informer in (self.watches.storage_classes, self.watches.standings):
                # Without them, only a pod with an unbound volume claim, or in a namespace that
                # budgets contend for, is judged less exactly.
                with unless_forbidden():
                    await informer.load()
            elif informer is not self.watches.limited_jobs:
                await informer.load()
        self._add_awaited()

    def _add_awaited(self) -> None:
        standings = {s.metadata.namespace: s.status for s in self.watches.standings.items.values()}
        for pod in holds.awaited_pods(standings):
            self.watches.pods.put(pod)

    async def load_for_tenant(self, overview: Overview, namespace: str) -> None:
        """Takes the tenant's own objects, and stand-ins for all that the tenant may not list."""
        watches, self.is_for_tenant = self.watches, True
        self._budget_problem = overview.budget_problem
        await watches.classes.load()
        stand_ins.fill(watches, overview)
        own: list[Informer[Any]] = [watches.claims, watches.pods, watches.standings]
        for informer in own:
            await informer.load_namespace(namespace)
        more: list[Informer[Any]] = [watches.quotas, watches.volume_claims, watches.pod_groups]
        for informer in [*more, *watches.parameters.values()]:
            with unless_forbidden():
                await informer.load_namespace(namespace)
        stand_ins.add_occupants(watches, overview)
        self._add_awaited()

    def add_volume_claims(self, claims: Iterable[Unparsed]) -> None:
        """Those that do not exist yet count as bound, as they mostly are a moment after they are made."""
        for claim in claims:
            if not self.watches.volume_claims.get(claim.key):
                name = claim.spec.get("volumeName") if isinstance(claim.spec, dict) else None
                self._cache.resolver.volumes.assume_bound(claim.metadata, str(name or ""))

    async def begin(self) -> None:
        """Does what a new leader does. Call it once the stores have all but the new pods."""
        finish(self._cache.keeper.refresh())
        await self._cache.resolver.learn_the_mix()
        # A leader learns from the pods that wait too, as it queues them.
        waiting = [pod for pod in self.watches.pods.items.values() if pod.gated]
        finish(self._engine.restore_reservations())
        for pod in sorted(waiting, key=Rank.of)[:_MAX_OBSERVED]:
            with contextlib.suppress(InputError):
                workload = await self._workload_of(pod)
                # Where starts are planned, those that wait already get theirs first.
                if self._cache.state.endings and not self.is_for_tenant:
                    self._engine.submit(workload)
                else:
                    self._engine.learn(workload)
        self._decide()

    def account_of(self, namespace: str) -> Account:
        """What its team uses, and the departments above that."""
        finish(self._cache.keeper.refresh())
        account = self._cache.state.quota.of_subtree(self._cache.state.teams.of(namespace))
        return account._replace(above=None) if self.is_for_tenant else account

    def nodes_for(self, pod: Pod) -> list[str]:
        """Those on which a DaemonSet would put it."""
        selectors = node_selection.selectors_of(pod)
        return [
            name
            for name, node in self.watches.nodes.items.items()
            if all(node_selection.selects(s, name, node.metadata.labels) for s in selectors)
            and not node_selection.untolerated(node.spec.taints, pod.spec.tolerations)
        ]

    def remove(self, pod: Pod) -> None:
        """Takes a pod away, with the claims that were made for it."""
        watches = self.watches
        self._engine.withdraw(pod.key)
        for claim in watches.claims_by_owner[pod.metadata.uid]:
            watches.claims.remove(claim)
        watches.pods.remove(pod)

    async def _workload_of(self, pod: Pod) -> Workload:
        found = await self._cache.resolver.claims_of(pod)
        if found is None or not found.by_alias:
            raise InputError("its claims are not for this driver")
        membership = self._cache.gangs.membership(pod)
        return await self._cache.resolver.workload_of(pod, found, NodeHistory(), membership)

    async def add(self, pod: Pod, claims: Sequence[Claim], *, may_evict: bool = True) -> None:
        for claim in claims:
            self.watches.claims.put(claim)
        self.watches.pods.put(pod)
        try:
            workload = await self._workload_of(pod)
        except InputError as error:
            self._refusals[pod.key] = NoFit.of(error)
            return
        if self._budget_problem:
            self._refusals[pod.key] = NoFit(Reason.INVALID_BUDGET, (self._budget_problem,))
            return
        only_waits = self.is_for_tenant or not may_evict
        self._engine.submit(workload.only_waiting() if only_waits else workload, is_new=may_evict)
        self._decide()

    def _decide(self) -> None:
        self._run_the_cycle()
        may_plan = self._cache.state.endings and not self.is_for_tenant
        if may_plan and not self._engine.queue.is_empty():
            finish(self._engine.plan(self._cache.clock.seconds()))
            self._run_the_cycle()

    def _run_the_cycle(self) -> None:
        finish(self._cache.keeper.refresh())
        while self._engine.is_busy():
            for decision, _ in self._engine.decide(self._cache.clock.seconds()):
                if isinstance(decision, Admit):
                    for assignment in decision.assignments:
                        self._start(assignment)
                elif isinstance(decision, MakeRoom):
                    victims = [victim.key for found in decision.evictions for victim in found.pods]
                    for key in decision.reservation.pod_keys:
                        self.evictions.setdefault(key, []).extend(victims)
                    self.suspended |= {e.pods[0].key for e in decision.evictions if e.suspends_by}
            finish(self._cache.keeper.refresh())

    def _start(self, assignment: Assignment) -> None:
        key, plan = assignment.workload.key, assignment.plan
        for for_gpus, grants in assignment.grants():
            claim = self.watches.claims.items[for_gpus.key]
            allocation = allocation_for(claim, grants, "", self._cache.others.additions(claim))
            status = ClaimStatus.model_validate({"allocation": allocation})
            _write(self.watches.claims, claim, status=status)
            self._cache.ledger.settle(claim)
        pod = self.watches.pods.items[key]
        _write(self.watches.pods, pod, spec=pod.spec.model_copy(update={"scheduling_gates": ()}))
        indexes = sorted({plan.node.gpus[pick.gpu].gpu.index for pick in plan.fit.picks})
        gpus = tuple(f"{assignment.node}/{n}" for n in indexes)
        self.places[key] = Place(assignment.node, gpus, plan.demand.spread, cost_of_plan(plan))
        self.evictions.pop(key, None)

    def start_of(self, key: str) -> float | None:
        planned = self._cache.state.timetable.of_pod(key)
        return planned.starts_by if planned else None

    def why_not(self, key: str) -> NoFit:
        while self._engine.queue.to_explain:
            self._engine.explain(self._cache.clock.seconds())
        unknown = NoFit(Reason.NO_ROOM, ("there is no room for it",))
        found = self._refusals.get(key) or self._engine.queue.no_fit(key) or unknown
        if not self.is_for_tenant:
            return found
        return NoFit(found.reason, tuple(n for n in found.lines if not n.startswith(START_UNKNOWN)))
