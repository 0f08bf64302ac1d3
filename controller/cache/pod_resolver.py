"""Looks up all that a pod refers to, and says what it asks for."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import anyio

from controller.cache.ledger import Ledger
from controller.cache.limits import Limits
from controller.cache.other_devices import OtherDevices
from controller.cache.ownership import Ownership
from controller.cache.snapshot_keeper import SnapshotKeeper
from controller.cache.volumes import Volumes
from controller.cache.watches import Watches
from controller.scheduler import cycle, resuming
from controller.scheduler.placement import node_filters, pod_rules, resolve
from controller.scheduler.placement.demand import Demand, NodeNeeds, OtherNeeds
from controller.scheduler.placement.node_state import Booked
from controller.scheduler.placement.pod_rules import PodRules
from controller.scheduler.quota import ceilings, resource_quotas
from controller.scheduler.quota.teams import Teams
from controller.scheduler.shared_claims import Join
from controller.scheduler.workload import (
    Membership,
    MixedClaim,
    NodeHistory,
    PodClaims,
    Rank,
    Reach,
    SchedulingKey,
    Workload,
)
from gpu_core import names
from gpu_core.api import containers, gangs, mixed_claims, resource_names, time_limits
from gpu_core.api.config import Reference, read_spec
from gpu_core.api.policy import Policy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.api.settings import Settings
from gpu_core.api.suspension import Suspension
from gpu_core.api.topology import Topology
from gpu_core.k8s import node_selection, pod_resources
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import (
    Claim,
    DeviceToleration,
    Toleration,
)
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaint
from gpu_core.runtime.clock import Clock
from gpu_core.runtime.pacing import OverLimitError, Pacer
from gpu_core.runtime.steps import Steps, T

_MIX_SAMPLE = 300


class PodResolver:
    """Turns pods into workloads. Its methods raise InputError for what a user has to mend.

    They may let other work run meanwhile, so what they return can be a moment out of date.
    """

    def __init__(
        self,
        watches: Watches,
        ledger: Ledger,
        keeper: SnapshotKeeper,
        teams: Teams,
        policy: Policy,
        clock: Clock,
    ) -> None:
        self._teams = teams
        self._watches = watches
        self._ledger = ledger
        self._keeper = keeper
        self._policy = policy
        self._clock = clock
        self._pacer = Pacer(clock.cpu)
        self._ownership = Ownership(watches, keeper)
        self.volumes = Volumes(watches)
        self.other_devices = OtherDevices(watches)
        self._context = resolve.Context(
            watches.classes.items,
            self._parameters,
            lambda claim: watches.pods_by_claim[claim.key],
            policy,
            self._tolerated,
        )

    async def claims_of(self, pod: Pod, foretold: Mapping[str, Claim] = {}) -> PodClaims | None:
        """The pod's claims, or None while Kubernetes is still making them from their templates.

        `foretold` has, by key, those of a pod that does not exist yet.
        """
        return await self._run(self._claims_of(pod, foretold))

    async def is_ours(self, claim: Claim) -> bool:
        return bool(await self._run(self._ownership.ours_in(claim)))

    async def tolerations_to_add(self, pod: Pod, claims: PodClaims) -> tuple[Toleration, ...]:
        return await self._run(self._tolerations_to_add(pod, claims))

    async def workload_of(
        self, pod: Pod, claims: PodClaims, history: NodeHistory, membership: Membership | None
    ) -> Workload:
        return await self._run(self._workload_of(pod, claims, history, membership))

    def replacement_of(self, pod: Pod) -> Steps[Workload | None]:
        """What a placed pod's replacement would ask for, if that can be told."""
        try:
            claims = yield from self._claims_of(pod)
            # Another driver's devices may not be had anywhere else.
            if claims is None or claims.foreign or not claims.allocated:
                return None
            ours = [claim for claim, _ in claims.allocated]
            anew = PodClaims(claims.by_alias, ours, mixed=claims.mixed)
            unbound = pod.model_copy(update={"spec": pod.spec.model_copy(update={"node_name": ""})})
            return (yield from self._workload_of(unbound, anew, NodeHistory(), None))
        except InputError:
            return None

    def resuming_of(self, pod: Pod, found: Suspension) -> Workload | None:
        """What a suspended pod asks for, if it asks and its GPU is known. The snapshot must be fresh."""
        snapshot, claims = self._keeper.snapshot, filter(None, self._watches.claims_of(pod))
        ours = [(claim, allocated) for claim in claims if (allocated := self._ledger.get(claim))]
        placed, node = snapshot.neighbours.get(pod.key), snapshot.node(pod.spec.node_name)
        if not (ours and placed and node and found.waits_since):
            return None
        claim, allocated = ours[0]
        gpu, grant = next(allocated.on_gpus())
        own = Booked(gpu, self._keeper.booked_share(claim.key, grant))
        charge = resource_quotas.of_pod(pod, [claim], self._watches.classes.items.values())
        since = found.waits_since.timestamp()
        return resuming.workload_of(placed, node, claim, own, found.cause, since, charge)

    async def joins_of(self, pod: Pod, claims: PodClaims) -> tuple[Join, ...]:
        """What a pod that skips the cycle brings to its claims. It is checked as if it did not."""
        resolve.check_size(pod, claims.by_alias)
        containers.check_containers(pod, claims.granted_uses())
        return await self._run(self._joins_of(pod, claims))

    async def learn_the_mix(self, seconds: float = math.inf) -> None:
        """Shows the scorer what a sample of the placed pods asked for."""
        pods = [pod for pod in self._watches.pods.items.values() if pod.spec.resource_claims]
        with anyio.move_on_after(seconds):
            for pod in pods[:: len(pods) // _MIX_SAMPLE + 1]:
                if demand := await self._past_demand(pod):
                    self._keeper.snapshot.scorer.observe(demand)
                await self._pacer.breathe()

    async def _past_demand(self, pod: Pod) -> Demand | None:
        """What a pod that is placed already once asked for, if that can still be told."""
        try:
            claims = await self.claims_of(pod)
            if not claims or not claims.allocated:
                return None
            placed = [claim for claim, _ in claims.allocated]
            steps = resolve.resolve(pod, placed, claims.by_alias, [], self._context_of(pod))
            requests, _ = await self._run(steps)
        except InputError:
            return None
        return Demand(requests, node=NodeNeeds(pod_resources.requests_of(pod)))

    def seconds_until_tolerations_lapse(self, claims: PodClaims) -> float | None:
        """When the pod has to be resolved again though nothing has changed."""
        options = (o for claim in claims.by_alias.values() for o in claim.options().values())
        tolerations = [toleration for option in options for toleration in option.tolerations]
        return self._keeper.taint_rules.seconds_until_lapse(tolerations, self._clock.wall())

    def time_limit_of(self, pod: Pod) -> float | None:
        """The limit that a GPU pod gets if it starts now."""
        return time_limits.limit_of(pod, self.ceiling_of(pod), self.job_labels_of(pod))

    def ceiling_of(self, pod: Pod) -> time_limits.Ceiling | None:
        return ceilings.ceiling_of(self._teams, pod.metadata.namespace)

    def terms_of(self, pod: Pod) -> object:
        """All that its budgets add to what it asks for."""
        team = self._teams.of(pod.metadata.namespace)
        return team.name, team.mps_scope, ceilings.of_team(team)

    def job_labels_of(self, pod: Pod) -> Mapping[str, str]:
        """Those of its Job, if Kueue's time limit is among them. Kueue does not pass that on."""
        if (owner := pod.metadata.owner) is None:
            return {}
        job = self._watches.limited_jobs.get(f"{pod.metadata.namespace}/{owner.name}")
        return job.metadata.labels if job and job.metadata.uid == owner.uid else {}

    def needs_of(
        self, pod: Pod, claims: PodClaims, added: tuple[Toleration, ...] = ()
    ) -> NodeNeeds:
        """What the pod asks of a node by its own spec, once we have `added` these tolerations."""
        allocations = [claim.status.allocation for claim in claims.foreign]
        elsewhere = [a.node_selector for a in allocations if a and a.node_selector]
        resources, classes = pod_resources.requests_of(pod), self._watches.classes.items.values()
        return NodeNeeds(
            resources=resources,
            selectors=(*node_selection.selectors_of(pod), *elsewhere),
            tolerations=pod.spec.tolerations + added,
            pinned_to=pod.spec.node_name or next((found.node for _, found in claims.allocated), ""),
            bound=bool(pod.spec.node_name),
            features=node_filters.features_of(pod),
            by_class=resource_names.backed_by_classes(dict(resources), classes),
        )

    async def _run(self, steps: Steps[T]) -> T:
        try:
            return await self._pacer.run(steps, cycle.LIMIT_SECONDS)
        except OverLimitError as error:
            message = (
                f"reading its claims takes more than {cycle.LIMIT_SECONDS:g} s of work; "
                "use fewer claims and simpler selectors"
            )
            raise ReasonError(Reason.TOO_COSTLY, message) from error

    def _context_of(self, pod: Pod) -> resolve.Context:
        team = self._teams.of(pod.metadata.namespace)
        if not team.name:
            return self._context
        policy = self._policy.for_team(team.name, team.mps_scope)
        return dataclasses.replace(self._context, policy=policy)

    def _tolerated(self, tolerations: Sequence[DeviceToleration]) -> frozenset[DeviceTaint]:
        return self._keeper.taint_rules.tolerated(tolerations, self._clock.wall())

    def _parameters(self, namespace: str, reference: Reference) -> Settings:
        where = f"{reference.kind} {namespace}/{reference.name}"
        found = self._watches.parameters[reference.kind].get(f"{namespace}/{reference.name}")
        if found is None:
            message = f"{where} does not exist; create it, or correct the name"
            raise ReasonError(Reason.MISSING_PARAMETERS, message)
        return read_spec(reference.kind, found.spec, where)

    def _claims_of(self, pod: Pod, foretold: Mapping[str, Claim] = {}) -> Steps[PodClaims | None]:
        keys, found, ours = pod.claim_keys(), PodClaims(), dict[str | None, Claim]()
        mixed: dict[str, MixedClaim] = {}
        if None in keys.values():
            return None
        for key in dict.fromkeys(keys.values()):
            claim = foretold.get(key or "") or self._watches.claims.get(key or "")
            allocated = claim and self._ledger.get(claim)
            if claim is None or (claim.metadata.deletion_timestamp and not allocated):
                message = f"ResourceClaim {key} does not exist; create it"
                raise ReasonError(Reason.MISSING_CLAIM, message)
            for_gpus = yield from self._ownership.ours_in(claim)
            if for_gpus and (others := frozenset(claim.options().keys() - for_gpus)):
                mixed[claim.key] = MixedClaim(claim, others)
                claim = mixed_claims.with_requests(claim, for_gpus)
            if allocated:
                ours[key] = claim
                found.allocated.append((claim, allocated))
            elif for_gpus and not claim.status.allocation:
                ours[key] = claim
                found.unallocated.append(claim)
            else:
                found.foreign.append(claim)
            yield
        by_alias = {alias: ours[key] for alias, key in keys.items() if key in ours}
        promised = self._keeper.others.promised_to_others(found.foreign, pod.key)
        return dataclasses.replace(found, by_alias=by_alias, mixed=mixed, promised=promised)

    def _tolerations_to_add(self, pod: Pod, claims: PodClaims) -> Steps[tuple[Toleration, ...]]:
        if pod.spec.node_name:
            return ()
        wanted = [Toleration(key=names.GPU_TAINT, operator="Exists", effect="NoSchedule")]
        if key := self._policy.toleration_key:
            types = yield from resolve.gpu_types(claims.by_alias.values(), self._context)
            wanted += [Toleration(key=key, value=t, effect="NoSchedule") for t in sorted(types)]
        present = set(pod.spec.tolerations)
        return tuple(toleration for toleration in wanted if toleration not in present)

    def _limits_of(self, pod: Pod, claims: PodClaims, others: OtherNeeds | None) -> Steps[Limits]:
        by_volumes = yield from self.volumes.limits_of(pod)
        return Limits.of_all((by_volumes, self.other_devices.limits_of(claims, others)))

    def _is_unevictable(self, pod: Pod, claims: PodClaims) -> bool:
        if pod.is_system_critical or pod.belongs_to_node:
            return True
        # A claim that is reserved for a PodGroup stays allocated when its pods have gone.
        group = self._watches.pod_groups.get(gangs.pod_group_key(pod) or "")
        shared = (
            set(group.spec.resource_claims).intersection(pod.spec.resource_claims) if group else ()
        )
        return any(entry.name in claims.by_alias for entry in shared) or any(
            claim.is_for_a_group for claim in claims.by_alias.values()
        )

    def _joins_of(self, pod: Pod, claims: PodClaims) -> Steps[tuple[Join, ...]]:
        joins = []
        for claim, allocated in claims.allocated:
            tolerations = {r.request: r.tolerations for r in claim.results_of(names.DRIVER)}
            for grant in allocated.grants:
                clients = pod.clients_of(claim.key, grant.request)
                user = containers.user_of(pod, claim.key, grant.request)
                tolerated = self._tolerated(tolerations.get(grant.request, ()))
                joins.append(Join(claim.key, grant, clients, user, tolerated))
                yield
        return tuple(joins)

    def _reach_of(self, pod: Pod, limits: Limits) -> Reach:
        if limits.hindrance:
            return Reach.WAIT
        return Reach.RESERVE if pod.spec.preemption_policy == "Never" else Reach.EVICT

    def _workload_of(
        self, pod: Pod, claims: PodClaims, history: NodeHistory, membership: Membership | None
    ) -> Steps[Workload]:
        terms = self.terms_of(pod)
        requests, constraints = yield from resolve.resolve(
            pod, claims.unallocated, claims.by_alias, claims.granted_uses(), self._context_of(pod)
        )
        added = yield from self._tolerations_to_add(pod, claims)
        others = yield from self.other_devices.needs_of(pod, claims)
        limits = yield from self._limits_of(pod, claims, others)
        needs = self.needs_of(pod, claims, added)
        if limits.selectors:
            needs = dataclasses.replace(needs, selectors=needs.selectors + limits.selectors)
        is_bound, classes = bool(pod.spec.node_name), self._watches.classes.items.values()
        topology = membership.topology if membership else Topology()
        if membership and self.other_devices.has_channel(claims):
            # NVLink reaches only within a clique. Nodes that are in none work without it.
            topology = Topology.of_all(
                [topology, Topology(matching=(names.GFD_CLIQUE,))], topology.part
            )
        time_limit = self.time_limit_of(pod)
        asks = SchedulingKey(
            pod.metadata.namespace,
            Demand(requests, constraints, needs, others),
            # A bound pod is counted on its node and in its claims already, and cannot be moved.
            PodRules() if is_bound else pod_rules.rules_of(pod, self._watches.labels_of),
            () if is_bound else (yield from self._joins_of(pod, claims)),
            # A pod that has a GPU has passed its quota.
            None if claims.allocated else resource_quotas.of_pod(pod, claims.unallocated, classes),
            history,
            reach=self._reach_of(pod, limits),
            hindrance=limits.hindrance,
            is_unevictable=self._is_unevictable(pod, claims),
            topology=topology,
            gang=membership.gang if membership and topology else "",
            time_limit=time_limit,
            overtime=time_limits.overtime_of(pod, time_limit),
        )
        is_urgent = membership is not None and membership.is_short
        rank = Rank(-pod.spec.priority) if is_urgent else Rank.of(pod)
        return Workload(pod.key, rank, asks, pod, claims, added, membership, terms=terms)
