"""Reads a gang's owner, to learn what its late members will ask for before they exist."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import anyio
import structlog

from controller.admission import lookups, pods, translation
from controller.engine import LiveEngine
from controller.scheduler import awaited
from controller.scheduler.workload import NodeHistory, Workload
from gpu_core import names
from gpu_core.api import stages
from gpu_core.api.policy import Policy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.api.stages import LatePod
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, RefusedError
from gpu_core.client.resources import Resource, T
from gpu_core.k8s.model import InputError, parse
from gpu_core.k8s.objects import Claim, Metadata, Owner
from gpu_core.k8s.pod import Pod, PodClaim
from gpu_core.runtime.pacing import Pacer

log = structlog.get_logger()
Json = dict[str, Any]

FRESH_SECONDS = 30
_MAX_TEMPLATES = 32
_RESTORE_SECONDS = 2


class _Reading(NamedTuple):
    """What one gang's owner says. The gang's pods share it, and one of them reads it."""

    at: float
    lock: anyio.Lock
    found: tuple[Workload, ...] | InputError | None = None


def _as_stored(template: Json, first: Pod) -> Json:
    """The template with what the API server, and most likely other webhooks, will give its pods."""
    tree = copy.deepcopy(template)
    spec = tree.setdefault("spec", {})
    for container, _ in translation.containers_of(spec):
        given = container["resources"] = container.get("resources") or {}
        amounts = {**(given.get("limits") or {}), **(given.get("requests") or {})}
        given["requests"] = {name: str(amount) for name, amount in amounts.items()}
    spec["tolerations"] = [
        *(spec.get("tolerations") or ()),
        *(toleration.to_json() for toleration in first.spec.tolerations),
    ]
    spec |= {"priority": first.spec.priority, "preemptionPolicy": first.spec.preemption_policy}
    # A pod's own volumes are made with it, wherever it goes.
    spec["volumes"] = [v for v in spec.get("volumes") or () if "ephemeral" not in v]
    return tree


class LateMembers:
    """Gives a gang's first pods the awaited workloads that have to fit beside them."""

    def __init__(self, client: Client, engine: LiveEngine, policy: Policy) -> None:
        self._client = client
        self._engine = engine
        self._cache = engine.cache
        self._policy = policy
        self._pacer = Pacer(engine.cache.clock.cpu)
        self._readings: OrderedDict[str, _Reading] = OrderedDict()

    async def awaited_by(self, first: Workload) -> tuple[Workload, ...]:
        """Raises InputError if those could never start, since then neither should this one."""
        if not (first.pod and first.membership and stages.is_of_a_set(first.pod.metadata)):
            return ()
        if stages.LWS_NAME in first.labels and first.seat:
            return ()  # a worker waits for nobody who comes later
        gang = first.membership.gang
        async with self._reading_of(gang).lock:
            if (found := self._reading_of(gang).found) is None:
                late = await self._late_pods(first.pod.metadata, first.membership.size)
                if any(pod.template is None for pod in late):
                    return await self._workloads(late, first)  # they are this pod's alone
                try:
                    found = await self._workloads(late, first)
                except InputError as error:
                    found = error
                self._readings[gang] = self._reading_of(gang)._replace(found=found)
        if isinstance(found, InputError):
            raise found.with_traceback(None)
        return found

    def _reading_of(self, gang: str) -> _Reading:
        now, readings = self._cache.clock.now(), self._readings
        while readings and next(iter(readings.values())).at + FRESH_SECONDS <= now:
            readings.popitem(last=False)
        return readings.setdefault(gang, _Reading(now, anyio.Lock()))

    async def _get(self, resource: Resource[T], meta: Metadata, label: str) -> T | None:
        """None also where we may not read it, as under a role from an older chart."""
        with contextlib.suppress(RefusedError):
            return await self._client.get(resource, f"{meta.namespace}/{meta.labels[label] or '-'}")
        return None

    async def _late_pods(self, meta: Metadata, size: int) -> list[LatePod]:
        if stages.LWS_NAME in meta.labels:
            group = await self._get(resources.LEADER_WORKER_SETS, meta, stages.LWS_NAME)
            return list(stages.late_workers(meta, group, size))
        jobs = await self._get(resources.JOB_SETS, meta, stages.JOBSET_NAME)
        return list(stages.late_job_pods(meta, jobs, size))

    async def _workloads(self, late: Iterable[LatePod], first: Workload) -> tuple[Workload, ...]:
        models: dict[int, Workload | None] = {id(None): first}
        found = []
        for pod in late:
            if pod.template is not None and id(pod.template) not in models:
                if len(models) > _MAX_TEMPLATES:
                    text = f"its owner makes late pods from over {_MAX_TEMPLATES} templates"
                    raise ReasonError(Reason.TOO_COSTLY, f"{text}; split the gang")
                models[id(pod.template)] = await self._model(pod.template, pod.name, first)
            if model := models[id(pod.template)]:
                found.append(awaited.like(model, pod))
            await self._pacer.breathe()
        return tuple(found)

    async def _admitted(self, tree: Json, namespace: str, where: str) -> Json:
        """The pod as our webhook will rewrite it."""
        context = await lookups.context_for(self._client, self._policy, namespace, tree)
        tree, _ = pods.rewritten(tree, translation.serve_annotation, context, where)
        if self._cache.watches.labels_of(namespace).get(names.TRANSLATE_LABEL) == "true":
            tree, _ = pods.rewritten(tree, translation.translate, context, where)
        return tree

    async def _model(self, template: Json, name: str, first: Workload) -> Workload | None:
        """What the template's pods will ask for. None if that is no GPU."""
        assert first.pod
        meta = first.pod.metadata
        where = f"pod {meta.namespace}/{name}, which its gang is to get later"
        tree = await self._admitted(_as_stored(template, first.pod), meta.namespace, where)
        own = {
            key: (tree.get("metadata") or {}).get(key) or {} for key in ("labels", "annotations")
        }
        own |= {
            "name": name,
            "namespace": meta.namespace,
            "creationTimestamp": meta.creation_timestamp,
        }
        pod, claims = await self._with_claims(parse(Pod, tree | {"metadata": own}, where), where)
        found = await self._cache.resolver.claims_of(pod, claims)
        if found is None or not found.unallocated:
            return None
        return await self._cache.resolver.workload_of(pod, found, NodeHistory(), first.membership)

    async def _with_claims(self, pod: Pod, where: str) -> tuple[Pod, dict[str, Claim]]:
        """With the claims that its templates will make. One that it shares needs no room again."""
        meta, entries, claims = pod.metadata, [], {}
        for entry in (e for e in pod.spec.resource_claims if e.resource_claim_template_name):
            if (claim := await lookups.claim_of(self._client, meta.namespace, pod, entry)) is None:
                text = f"{where}: ResourceClaimTemplate {entry.resource_claim_template_name}"
                raise ReasonError(Reason.MISSING_CLAIM, f"{text} does not exist; create it")
            name = f"{meta.name}:{entry.name}"
            of_claim = Metadata(
                name=name,
                namespace=meta.namespace,
                uid=f"{meta.namespace}/{name}",
                annotations=claim.metadata.annotations,
                owner_references=(Owner(kind="Pod", name=meta.name, uid="", controller=True),),
            )
            claims[f"{meta.namespace}/{name}"] = claim.model_copy(update={"metadata": of_claim})
            entries.append(PodClaim(name=entry.name, resource_claim_name=name))
        spec = pod.spec.model_copy(update={"resource_claims": tuple(entries)})
        return pod.model_copy(update={"spec": spec}), claims

    async def restore(self) -> None:
        """Keeps room again for the gangs that an earlier leader started, and that still lack pods."""
        with anyio.move_on_after(_RESTORE_SECONDS):
            earliest = self._cache.clock.seconds() - awaited.KEEP_SECONDS
            for pod, since in self._cache.gangs.started_in_part(earliest):
                try:
                    await self._restore(pod, since)
                except (InputError, KubeError) as error:
                    log.warning("no room is kept for a gang", pod=pod.key, error=str(error))

    async def _restore(self, pod: Pod, since: float) -> None:
        cache = self._cache
        claims, membership = await cache.resolver.claims_of(pod), cache.gangs.membership(pod)
        if not (claims and membership):
            return
        first = await cache.resolver.workload_of(pod, claims, NodeHistory(), membership)
        # A pod that has its GPUs asks for none, and so is no model for others.
        late = [workload for workload in await self.awaited_by(first) if workload.demand.requests]
        seats = (stages.seat_of(member.metadata) for member in cache.gangs.running(membership.gang))
        if missing := awaited.still_missing(late, seats):
            await self._pacer.run(self._engine.keep_room_for(missing, since))
