"""What each of the webhook's routes does: it looks things up, decides, and gives its answer."""

import base64
import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

import anyio

from controller.admission import allocators, budgets, kueue, lookups, pods, review, translation
from controller.admission.translation import one_line, templates, updates
from controller.admission.translation.context import Ask, Context, Json
from gpu_core import names
from gpu_core.api import budget, containers
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, RefusedError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode import requests

# Kubernetes warns on a pod whose template its own cache does not have yet.
_TEMPLATE_LEAD_SECONDS = 0.1
_TEMPLATE_PATIENCE_SECONDS = 2
_OUR_REFUSAL = f'{names.GROUP}" denied the request: '


@dataclass(frozen=True)
class Change:
    """What the API server asks about: an object, and on an update what it was before."""

    item: Json
    old: Json | None = None
    is_dry_run: bool = False

    @property
    def namespace(self) -> str:
        return str(self.item["metadata"].get("namespace", ""))

    @property
    def where(self) -> str:
        return review.describe(self.item)

    @property
    def keeps_spec(self) -> bool:
        """Whether an update leaves the spec alone. What is stored must stay editable, and deletable."""
        return self.old is not None and self.old.get("spec") == self.item.get("spec")


def _patched(patch: list[Json]) -> Json:
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"patchType": "JSONPatch", "patch": encoded} if patch else {}


@dataclass(frozen=True)
class Hooks:
    """The webhook's routes. Each returns fields for the response, or raises InputError to refuse."""

    policy: Policy
    client: Client

    async def gate(self, change: Change) -> Json:
        pod = change.item

        async def read_settings() -> list[Settings]:
            found = await lookups.requests_of(
                self.client, change.namespace, Pod.model_validate(pod)
            )
            return [requested.settings for requested in found]

        if not await allocators.of(self.policy).needs_gate(read_settings):
            return {}
        return _patched(pods.patch_between(pod, pods.gated(pod, change.where)))

    async def serve_annotation(self, change: Change) -> Json:
        return await self._rewrite_pod(change, translation.serve_annotation)

    async def translate(self, change: Change) -> Json:
        return await self._rewrite_pod(change, translation.translate)

    async def _rewrite_pod(self, change: Change, rewrite: pods.Rewrite) -> Json:
        context = await lookups.context_for(self.client, self.policy, change.namespace, change.item)
        pod, claims = pods.rewritten(change.item, rewrite, context, change.where)
        pod = pods.gated(pod, change.where) if claims else pod
        await self._provide(claims, context, change, creates=not change.is_dry_run)
        return _patched(pods.patch_between(change.item, pod))

    async def _provide(
        self, claims: Iterable[Ask], context: Context, change: Change, *, creates: bool
    ) -> None:
        """Makes the templates ahead of their pod. The controller makes any that this could not."""
        made = False
        with anyio.move_on_after(_TEMPLATE_PATIENCE_SECONDS), contextlib.suppress(KubeError):
            for ask in claims:
                key = f"{change.namespace}/{templates.template_name(ask)}"
                trial = allocators.of(self.policy).trial_template(ask, context, change.where)
                if not (trial or creates) or await self.client.get(resources.TEMPLATES, key):
                    continue
                if trial:
                    await self._try(trial, change)
                if creates:
                    made, template = True, templates.owned_template(ask, change.namespace)
                    await self.client.create(resources.TEMPLATES, template)
        if made:
            await anyio.sleep(_TEMPLATE_LEAD_SECONDS)

    async def _try(self, template: Json, change: Change) -> None:
        """Creates the template as a dry run, and passes our own refusal of it on to the pod."""
        template["metadata"]["namespace"] = change.namespace
        try:
            await self.client.try_creating(resources.TEMPLATES, template)
        except RefusedError as error:
            if reason := str(error).partition(_OUR_REFUSAL)[2]:
                raise InputError(f"{change.where}: {reason.partition(': ')[2]}") from error

    async def keep(self, change: Change) -> Json:
        context = Context(self.policy, classes=await lookups.classes_for(self.client, change.item))
        spec = updates.restored(change.item, change.old or change.item, context, change.where)
        return _patched(pods.patch_between(change.item, change.item | {"spec": spec}))

    async def check_annotation(self, change: Change) -> Json:
        pod = pods.pod_in(change.item)
        if change.old and _asks_of(change.old) == _asks_of(change.item):
            return {}
        pods.check_keys(change.item, pod, change.where)
        if pod is change.item:
            return {}
        return await self._check_workload(change, translation.serve_annotation)

    async def check_translation(self, change: Change) -> Json:
        if change.old and pods.pod_in(change.old) == pods.pod_in(change.item):
            return {}
        return await self._check_workload(change, translation.translate)

    async def _check_workload(self, change: Change, rewrite: pods.Rewrite) -> Json:
        """Tells a workload now what its pods would be told later, where few people look."""
        pod = pods.pod_in(change.item)
        try:
            context = await lookups.context_for(self.client, self.policy, change.namespace, pod)
            pod, claims = pods.rewritten(pod, rewrite, context, change.where)
        except one_line.UnknownNameError as error:
            return {"warnings": [str(error)]}
        except KubeError:
            return {}
        await self._provide(claims, context, change, creates=False)
        return await self._warn_of_shm(change.namespace, pod)

    async def warn(self, change: Change) -> Json:
        if change.keeps_spec:
            return {}
        return await self._warn_of_shm(change.namespace, pods.pod_in(change.item))

    async def _warn_of_shm(self, namespace: str, tree: Json) -> Json:
        """Warns if MPS would replace a container's /dev/shm. The plugin warns on the pod too."""
        pod = Pod.model_validate(
            {**tree, "metadata": {"annotations": translation.annotations_of(tree)}}
        )
        if not any(
            containers.shm_warning(c, host_ipc=pod.spec.host_ipc) for c in pod.spec.all_containers()
        ):
            return {}
        found = await lookups.requests_of(self.client, namespace, pod)
        uses = ((r.alias, r.request) for r in found if r.settings.strategy is Strategy.MPS)
        return {"warnings": containers.shm_warnings(pod, uses)}

    async def validate(self, change: Change) -> Json:
        item = change.item
        if change.keeps_spec:
            return {}
        classes = {}
        with contextlib.suppress(KubeError):
            classes = await lookups.classes_of_claim(self.client, item)
        review.validate(item, self.policy, classes=classes)
        if item.get("kind") == budget.KIND:
            stored, _ = await self.client.list(resources.BUDGETS)
            review.check_overlap(item, stored)
            return {"warnings": await lookups.budget_warnings(self.client, item, stored)}
        return {}

    async def check_queue(self, change: Change) -> Json:
        kueue.check(change.item, change.old, change.where)
        return {}

    async def check_join(self, change: Change) -> Json:
        """For a pod with a nodeName, which no gate can hold back."""
        pod = Pod.model_validate(change.item)
        if (cost := await lookups.cost_of_joining(self.client, pod, change.where)).memory:
            stored, _ = await self.client.list(resources.BUDGETS)
            budgets.check_limit(change.namespace, cost, stored, change.where)
        return {}

    async def check_capacity(self, change: Change) -> Json:
        classes = await lookups.classes_of_claim(self.client, change.item)
        return _patched(review.capacity_patch(change.item, classes, self.policy))

    async def rewrite_claim(self, change: Change) -> Json:
        if change.keeps_spec:
            return {}
        devices, specs = change.item["spec"].get("devices") or {}, {}
        for reference in requests.references(devices, change.where):
            kind = resources.PARAMETERS[reference.kind]
            if found := await self.client.get(kind, f"{change.namespace}/{reference.name}"):
                specs[reference] = found.spec
        classes = await lookups.classes_of_claim(self.client, change.item)
        around = requests.ClaimContext(classes, change.namespace, self.policy)
        return _patched(allocators.claim_patch(devices, specs, around, change.where))


def _asks_of(workload: Json) -> object:
    """What a workload says of GPUs. While that stays, it can be scaled and deleted unchecked."""
    return pods.pod_in(workload), translation.annotations_of(workload).get(names.GPU)
