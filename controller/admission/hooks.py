"""What each of the webhook's routes does: it looks things up, decides, and gives its answer."""

import base64
import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

import anyio

from controller.admission import lookups, pods, review, translation
from controller.admission.review import Json
from controller.admission.translation import one_line, templates, updates
from controller.admission.translation.context import Context, Terms
from gpu_core import names
from gpu_core.api import budget, containers
from gpu_core.api.policy import Policy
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
class Asked:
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
        """An object that is already stored must stay editable, and deletable, as it is."""
        return self.old is not None and self.old.get("spec") == self.item.get("spec")


def _patched(patch: list[Json]) -> Json:
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"patchType": "JSONPatch", "patch": encoded} if patch else {}


@dataclass(frozen=True)
class Hooks:
    """Each public method returns fields for the response, or raises InputError to refuse."""

    policy: Policy
    client: Client

    async def gate(self, asked: Asked) -> Json:
        pod = asked.item
        if self.policy.allocator == "scheduler":
            # Namespaces take turns for these, so that no two get the same idle GPU.
            found = await lookups.requests_of(self.client, asked.namespace, Pod.model_validate(pod))
            shares = (r.settings for r in found if r.settings.strategy is not Strategy.EXCLUSIVE)
            if "Namespace" not in map(self.policy.scope_for, shares):
                return {}
        return _patched(pods.patch_between(pod, pods.gated(pod, asked.where)))

    async def serve_annotation(self, asked: Asked) -> Json:
        return await self._rewrite_pod(asked, translation.serve_annotation)

    async def translate(self, asked: Asked) -> Json:
        return await self._rewrite_pod(asked, translation.translate)

    async def _rewrite_pod(self, asked: Asked, rewrite: pods.Rewrite) -> Json:
        context = await lookups.context_for(self.client, self.policy, asked.namespace, asked.item)
        pod, claims = pods.rewritten(asked.item, rewrite, context, asked.where)
        pod = pods.gated(pod, asked.where) if claims else pod
        await self._provide(claims, context, asked, creates=not asked.is_dry_run)
        return _patched(pods.patch_between(asked.item, pod))

    async def _provide(
        self, claims: Iterable[Terms], context: Context, asked: Asked, *, creates: bool
    ) -> None:
        """Makes the templates ahead of their pod. The controller makes any that this could not."""
        made = False
        with anyio.move_on_after(_TEMPLATE_PATIENCE_SECONDS), contextlib.suppress(KubeError):
            for terms in claims:
                key = f"{asked.namespace}/{templates.template_name(terms)}"
                if await self.client.get(resources.TEMPLATES, key):
                    continue
                if self.policy.allocator == "scheduler":
                    await self._check_gate(terms, context, asked)
                if creates:
                    made, template = True, templates.owned_template(terms, asked.namespace)
                    await self.client.create(resources.TEMPLATES, template)
        if made:
            await anyio.sleep(_TEMPLATE_LEAD_SECONDS)

    async def _check_gate(self, terms: Terms, context: Context, asked: Asked) -> None:
        """Only a try shows whether the server keeps a share's capacity requests."""
        template = pods.for_scheduler(terms, context, asked.where)
        template["metadata"]["namespace"] = asked.namespace
        try:
            await self.client.try_creating(resources.TEMPLATES, template)
        except RefusedError as error:
            if reason := str(error).partition(_OUR_REFUSAL)[2]:
                raise InputError(f"{asked.where}: {reason.partition(': ')[2]}") from error

    async def keep(self, asked: Asked) -> Json:
        context = Context(self.policy, classes=await lookups.classes_for(self.client, asked.item))
        spec = updates.restored(asked.item, asked.old or asked.item, context, asked.where)
        return _patched(pods.patch_between(asked.item, asked.item | {"spec": spec}))

    async def check_annotation(self, asked: Asked) -> Json:
        pod = pods.pod_in(asked.item)
        if asked.old and _asks_of(asked.old) == _asks_of(asked.item):
            return {}
        pods.check_keys(asked.item, pod, asked.where)
        if pod is asked.item:
            return {}
        return await self._check_workload(asked, translation.serve_annotation)

    async def check_translation(self, asked: Asked) -> Json:
        if asked.old and pods.pod_in(asked.old) == pods.pod_in(asked.item):
            return {}
        return await self._check_workload(asked, translation.translate)

    async def _check_workload(self, asked: Asked, rewrite: pods.Rewrite) -> Json:
        """Says now what its pods would be told later, where few people look."""
        pod = pods.pod_in(asked.item)
        try:
            context = await lookups.context_for(self.client, self.policy, asked.namespace, pod)
            pod, claims = pods.rewritten(pod, rewrite, context, asked.where)
        except one_line.UnknownNameError as error:
            return {"warnings": [str(error)]}
        except KubeError:
            return {}
        if self.policy.allocator == "scheduler":
            await self._provide(claims, context, asked, creates=False)
        return await self._warn_of_shm(asked.namespace, pod)

    async def warn(self, asked: Asked) -> Json:
        if asked.keeps_spec:
            return {}
        return await self._warn_of_shm(asked.namespace, pods.pod_in(asked.item))

    async def _warn_of_shm(self, namespace: str, tree: Json) -> Json:
        """The plugin warns on the pod too."""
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

    async def validate(self, asked: Asked) -> Json:
        item = asked.item
        if asked.keeps_spec:
            return {}
        classes = {}
        with contextlib.suppress(KubeError):
            classes = await lookups.classes_of_claim(self.client, item)
        review.validate(item, self.policy, classes=classes)
        if item.get("kind") == budget.KIND:
            review.check_overlap(item, (await self.client.list(resources.BUDGETS))[0])
        return {}

    async def check_capacity(self, asked: Asked) -> Json:
        classes = await lookups.classes_of_claim(self.client, asked.item)
        return _patched(review.capacity_patch(asked.item, classes, self.policy))

    async def rewrite_claim(self, asked: Asked) -> Json:
        if asked.keeps_spec:
            return {}
        claim, specs = asked.item, {}
        for reference in review.references(claim):
            kind = resources.PARAMETERS[reference.kind]
            if found := await self.client.get(kind, f"{asked.namespace}/{reference.name}"):
                specs[reference] = found.spec
        classes = await lookups.classes_of_claim(self.client, claim)
        around = requests.ClaimContext(classes, asked.namespace, self.policy)
        return _patched(review.claim_patch(claim, specs, around))


def _asks_of(workload: Json) -> object:
    """A workload that is already stored can be scaled and deleted, whatever these are."""
    return pods.pod_in(workload), translation.annotations_of(workload).get(names.GPU)
