"""Runs the controller's own cycle on a copy of the cluster. Nothing is written."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from controller.cache.cluster import Budgets, Cluster
from controller.cache.gang_book import GangBook
from controller.cache.ledger import Ledger
from controller.cache.pod_resolver import PodResolver
from controller.cache.watches import Watches
from controller.reconcilers.status import stored_holds
from controller.scheduler.cycle import Scheduler
from controller.scheduler.preemption.preemptor import MakeRoom
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.teams import Team
from controller.scheduler.workload import Admit, NodeHistory, Reach, Workload, rank_of
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.client.client import Client
from gpu_core.client.informer import Store
from gpu_core.client.resources import T
from gpu_core.k8s import node_selection
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.steps import finish
from kubectl_gpu.commands.fit.surroundings import Installation

_MAX_OBSERVED = 300


@dataclass(frozen=True)
class Place:
    node: str
    gpus: tuple[str, ...]
    """As NODE/INDEX."""


def replace_in(store: Store[T], items: Iterable[T]) -> None:
    for item in items:
        old = store.get(item.key)
        if old is not item:
            # Budgets that name one namespace are judged by their age.
            created = old.metadata.creation_timestamp if old else Clock().wall()
            meta = item.metadata.model_copy(update={"creation_timestamp": created})
            store.remove(old or item)
            store.put(item.model_copy(update={"metadata": meta}))


class Rehearsal:
    """It is wired as a leader is, without the parts that write."""

    def __init__(self, client: Client, installation: Installation, clock: Clock) -> None:
        self._clock = clock
        self.watches = watches = Watches(client)
        self._ledger = ledger = Ledger(watches.claims, watches.gpu_nodes)
        policy = installation.policy
        self._cluster = cluster = Cluster(watches, ledger, policy, installation.tuning, clock)
        Budgets(watches, cluster)
        self._scheduler = Scheduler(cluster.state, clock.cpu)
        self._resolver = PodResolver(watches, ledger, cluster, policy, clock)
        self._gangs = GangBook(watches, ledger, cluster, self._scheduler.queue.is_foreign)
        self.places: dict[str, Place] = {}
        """By key, the pods that would start now."""
        self.evictions: dict[str, list[str]] = {}
        """By key, the pods for which room would be made, and those that would be evicted for each."""
        self._refusals: dict[str, NoFit] = {}

    async def load(self) -> None:
        for informer in self.watches.informers():
            if informer is not self.watches.standings:
                await informer.load()

    async def begin(self) -> None:
        """Call it once the stores hold all but the new pods."""
        finish(self._cluster.refresh())
        await self._resolver.learn_the_mix()
        # A leader learns from the pods that wait too, as it queues them.
        waiting = [pod for pod in self.watches.pods.items.values() if pod.gated]
        for pod in sorted(waiting, key=rank_of)[:_MAX_OBSERVED]:
            with contextlib.suppress(InputError):
                self._observe(await self._workload_of(pod))
        finish(stored_holds.restore(self.watches, self._cluster, self._clock.wall().timestamp()))

    def team_of(self, namespace: str) -> Team:
        return self._cluster.state.teams.of(namespace)

    def used_by(self, team: Team) -> Cost:
        finish(self._cluster.refresh())
        return self._cluster.state.teams.used(team)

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
        """With the claims that were made for it."""
        watches = self.watches
        self._scheduler.queue.remove(pod.key)
        for claim in watches.claims_by_owner[pod.metadata.uid]:
            self._ledger.settle(claim)
            watches.claims.remove(claim)
        watches.pods.remove(pod)

    async def _workload_of(self, pod: Pod) -> Workload:
        """Raises InputError."""
        found = await self._resolver.claims_of(pod)
        if found is None or not found.by_alias:
            raise InputError("its claims are not for this driver")
        membership = self._gangs.membership(pod)
        return await self._resolver.workload_of(pod, found, NodeHistory(), membership)

    def _observe(self, workload: Workload) -> None:
        if workload.claims.unallocated and workload.scheduling_key.demand:
            self._cluster.snapshot.scorer.observe(workload.scheduling_key.demand)

    async def add(self, pod: Pod, claims: Sequence[Claim], *, may_evict: bool = True) -> None:
        for claim in claims:
            self.watches.claims.put(claim)
        self.watches.pods.put(pod)
        try:
            workload = await self._workload_of(pod)
        except InputError as error:
            self._refusals[pod.key] = NoFit.of(error)
            return
        if may_evict:
            self._observe(workload)
        else:
            workload = replace(
                workload, scheduling_key=replace(workload.scheduling_key, reach=Reach.WAIT)
            )
        self._scheduler.queue.add(workload)
        self._decide()

    def _decide(self) -> None:
        finish(self._cluster.refresh())
        while self._scheduler.is_busy():
            for decision in self._scheduler.cycle(self._clock.wall().timestamp()):
                if isinstance(decision, Admit):
                    self._book(decision)
                elif isinstance(decision, MakeRoom):
                    self._make_room(decision)
            finish(self._cluster.refresh())

    def _book(self, admit: Admit) -> None:
        for workload, plan in admit.starts:
            if workload.pod is None or plan is None:
                continue
            for position, claim in enumerate(workload.claims.unallocated):
                if grants := plan.grants(position):
                    self._ledger.assume(claim, grants)
            spec = workload.pod.spec.model_copy(update={"scheduling_gates": ()})
            meta = workload.pod.metadata.model_copy(update={"resource_version": "1"})
            self.watches.pods.put(workload.pod.model_copy(update={"spec": spec, "metadata": meta}))
            self._cluster.admit(workload.pod)
            self._cluster.recheck(workload.key, plan.node.name)
            indexes = sorted({plan.node.gpus[pick.gpu].gpu.index for pick in plan.fit.picks})
            gpus = tuple(f"{plan.node.name}/{index}" for index in indexes)
            self.places[workload.key] = Place(plan.node.name, gpus)
            self.evictions.pop(workload.key, None)

    def _make_room(self, decision: MakeRoom) -> None:
        victims = [pod for eviction in decision.evictions for pod in eviction.pods]
        for victim in victims:
            self._cluster.expect_gone(victim.pod)
        for place in decision.reservation.places:
            if place.pod:
                self.evictions.setdefault(place.pod.key, []).extend(pod.key for pod in victims)

    def why_not(self, key: str) -> NoFit:
        while self._scheduler.queue.to_explain:
            list(self._scheduler.explain(self._clock.wall().timestamp()))
        unknown = NoFit(Reason.NO_ROOM, ("there is no room for it",))
        return self._refusals.get(key) or self._scheduler.queue.no_fit(key) or unknown
