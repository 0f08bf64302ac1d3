"""What each of the webhook's routes does: it looks things up, decides, and gives its answer."""

import base64
import contextlib
import copy
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import anyio
from pydantic import ValidationError

from controller.admission import (
    allocators,
    budgets,
    earmarked,
    kueue,
    lookups,
    manifests,
    outside,
    owners,
    pods,
    review,
    serving,
    suspending,
    time_limits,
    translation,
)
from controller.admission.mirror import Mirror
from controller.admission.translation import (
    choice,
    one_line,
    own_claims,
    refinements,
    templates,
    updates,
)
from controller.admission.translation.context import Ask, Context, Json
from gpu_core import names
from gpu_core.api import budget, containers, suspension
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, RefusedError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Allocation
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from gpu_core.scheduler_mode import requests

# Kubernetes warns on a pod whose template its own cache does not have yet.
_TEMPLATE_LEAD_SECONDS = 0.1
_TEMPLATE_PATIENCE_SECONDS = 2
# Each of a workload's templates costs look-ups. The pods of the rest are checked as they are made.
_MAX_TEMPLATES = 16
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


def _as_pod(tree: Json) -> Pod:
    """Without its amounts, which a custom resource may have as numbers."""
    spec = copy.deepcopy(tree["spec"]) | {"resources": {}, "overhead": {}}
    for container, _ in translation.containers_of(spec):
        container["resources"] = {"claims": (container.get("resources") or {}).get("claims") or ()}
    metadata = {"annotations": translation.annotations_of(tree)}
    try:
        return Pod.model_validate({"metadata": metadata, "spec": spec})
    except ValidationError:
        return Pod()  # the API server says what is wrong when the pod is made


@dataclass(frozen=True)
class Hooks:
    """The webhook's routes. Each returns fields for the response, or raises InputError to refuse."""

    policy: Policy
    mirror: Mirror

    @property
    def client(self) -> Client:
        return self.mirror.client

    async def gate(self, change: Change) -> Json:
        pod = change.item

        async def read_settings() -> list[Settings]:
            found = await lookups.requests_of(
                self.client, change.namespace, Pod.model_validate(pod)
            )
            return [requested.settings for requested in found]

        if not await allocators.of(self.policy).needs_gate(read_settings):
            return {}
        return _patched(pods.patch_between(pod, pods.gated(pod)))

    async def serve_annotation(self, change: Change) -> Json:
        return await self._serve(change, translating=False)

    async def translate(self, change: Change) -> Json:
        return await self._serve(change, translating=True)

    async def serve_again(self, change: Change) -> Json:
        """Once the other webhooks have had their turn. As a rule there is nothing to look up."""
        pod = change.item
        if serving.is_untouched(pod, change.where):
            return _patched(pods.patch_between(pod, pods.gated(pod)))
        return await self._serve(change, translating=False)

    async def _serve(self, change: Change, *, translating: bool) -> Json:
        context = await lookups.context_for(self.mirror, self.policy, change.namespace, change.item)
        suffix = secrets.token_hex(own_claims.SUFFIX_BYTES)
        try:
            pod, asks = serving.served(
                change.item, context, change.where, translating=translating, suffix=suffix
            )
        except choice.NoSuchContainerError:
            return {}  # the validating hook says so, unless another webhook has added it by then
        pod = pods.gated(pod) if asks else pod
        entries = pod["spec"].get("resourceClaims") or ()
        named = {entry.get("resourceClaimTemplateName") for entry in entries}
        asks = [ask for ask in asks if templates.template_name(ask) in named]
        await self._provide(asks, context, change, creates=not change.is_dry_run)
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
        spec, warnings = time_limits.kept(spec, change.old or change.item, change.where)
        patched = _patched(pods.patch_between(change.item, change.item | {"spec": spec}))
        return patched | ({"warnings": warnings} if warnings else {})

    async def limit(self, change: Change) -> Json:
        """Writes the time limit of a pod that may start before the controller has seen it."""
        pod, namespace, ceiling, bound = change.item, change.namespace, None, None
        has_claims = bool(pod["spec"].get("resourceClaims"))
        if has_claims and allocators.of(self.policy).starts_pods:
            if not await lookups.joins_our_claim(self.client, Pod.model_validate(pod)):
                return {}
            around = await lookups.budgets_around(self.client, namespace)
            if pod["spec"].get("nodeName"):
                budgets.check_halted(namespace, around, change.where)
            ceiling = time_limits.ceiling_in(namespace, *around)
        if ceiling or (has_claims and await self._asks_us(pod, namespace)):
            job_labels = await lookups.job_labels_of(self.client, namespace, pod)
            bound = time_limits.bound_on(pod, job_labels, ceiling)
        return _patched(pods.patch_between(pod, time_limits.limited(pod, bound)))

    async def check_time(self, change: Change) -> Json:
        """Holds a pod or a workload to its budget's maxRuntime."""
        item, old, where = change.item, change.old, change.where
        warnings = time_limits.check_edit(item, old, where) if old and owners.is_a_pod(item) else []
        # The controller holds them to it too, so a look-up that fails refuses nothing.
        with contextlib.suppress(KubeError):
            judged = time_limits.to_judge(item, old)
            if judged and (ceiling := await lookups.ceiling_for(self.client, change.namespace)):
                for pod in judged:
                    if await self._asks_us(pod, change.namespace):
                        warnings += time_limits.check(item, pod, old, ceiling, where)
        return {"warnings": list(dict.fromkeys(warnings))} if warnings else {}

    async def _asks_us(self, pod: Json, namespace: str) -> bool:
        """For a pod or a template that may have GPUs."""
        if serving.has_asked(pod):
            return True
        if pod["spec"].get("resourceClaims"):
            return await lookups.has_our_claim(self.client, namespace, _as_pod(pod))
        return await lookups.is_translated(self.client, namespace)

    async def check_annotation(self, change: Change) -> Json:
        return await self._check(change, translating=False)

    async def check_translation(self, change: Change) -> Json:
        return await self._check(change, translating=True)

    async def _check(self, change: Change, *, translating: bool) -> Json:
        item, old, where = change.item, change.old, change.where
        warnings = manifests.check_keys(item, old, where)
        if old and owners.is_a_pod(item):
            return {}
        if await self._asks_us_for_topology(change, translating=translating):
            warnings += manifests.check_topology(item, old, self.policy, where)
        if change.keeps_spec:
            return {}
        found = manifests.check_gang(item, old, self.policy, where)
        warnings += [f"{where}: {finding.message}" for finding in found]
        if owners.is_a_pod(item):
            await self._check_is_served(change, translating=translating)
            if not owners.is_made_by_another(item):  # nobody would read the warning
                warnings += await self._warn_of_suspending(change, item)
        else:
            before = owners.pods_in(old or {})[:_MAX_TEMPLATES]
            for pod in owners.pods_in(item)[:_MAX_TEMPLATES]:
                if pod not in before:
                    warnings += await self._check_template(change, pod, translating=translating)
        return {"warnings": warnings} if warnings else {}

    async def _asks_us_for_topology(self, change: Change, *, translating: bool) -> bool:
        """A workload whose devices are all another system's may say what it likes to that system."""
        if not manifests.asks_for_topology(change.item):
            return False
        found = owners.pods_in(change.item)
        written = (key for pod in found for key in translation.annotations_of(pod))
        if translating or any(key.startswith(names.GROUP) for key in written):
            return True
        for pod in found[:_MAX_TEMPLATES]:
            if await lookups.has_our_claim(self.client, change.namespace, _as_pod(pod)):
                return True
        return False

    async def _check_is_served(self, change: Change, *, translating: bool) -> None:
        """The last word on a new pod, which no webhook can change after this."""
        pod, where = change.item, change.where
        if pods.is_mirror(pod):
            return
        if translating or not serving.is_untouched(pod, where):
            if translating or serving.has_asked(pod):
                context = await lookups.context_for(self.mirror, self.policy, change.namespace, pod)
                wanted, _ = serving.served(pod, context, where, translating=translating)
                serving.check_is_as(pod, wanted, where)
            serving.check_claims_are_used(pod, where)
        serving.check_keeps_its_keys(pod, where)
        if problem := refinements.unserved(translation.annotations_of(pod)):
            raise InputError(f"{where}: {problem}")
        if allocators.of(self.policy).gate_holds(pod):
            serving.check_gate(pod, where)

    async def _check_template(self, change: Change, pod: Json, *, translating: bool) -> list[str]:
        """Tells a workload now what its pods would be told later, where few people look."""
        try:
            context = await lookups.context_for(self.mirror, self.policy, change.namespace, pod)
            pod, asks = serving.served(pod, context, change.where, translating=translating)
            problem = refinements.unserved(translation.annotations_of(pod))
            if problem and not await lookups.is_translated(self.client, change.namespace):
                raise InputError(f"{change.where}: {problem}")
        except one_line.UnknownNameError as error:
            return [str(error)]
        except KubeError:
            return []
        await self._provide(asks, context, change, creates=False)
        of_suspending = await self._warn_of_suspending(change, pod)
        return await self._warn_of_shm(change.namespace, pod) + of_suspending

    async def _warn_of_suspending(self, change: Change, tree: Json) -> list[str]:
        if not suspension.said_in(translation.annotations_of(tree)):
            return []
        by_request: dict[tuple[str, str], list[suspending.Wanted]] = {}
        for found in await lookups.requests_of(self.client, change.namespace, _as_pod(tree)):
            wanted = suspending.Wanted(found.settings, found.devices, found.is_mig)
            by_request.setdefault((found.alias, found.request), []).append(wanted)
        return suspending.check_pod(tree, by_request.values(), self.policy, change.where)

    async def warn(self, change: Change) -> Json:
        warnings = []
        for pod in [] if change.keeps_spec else owners.pods_in(change.item)[:_MAX_TEMPLATES]:
            warnings += await self._warn_of_shm(change.namespace, pod)
            warnings += filter(None, [outside.runtime_warning(pod)])
        return {"warnings": warnings} if warnings else {}

    async def warn_untranslated(self, change: Change) -> Json:
        """Unlike one that asks in its resources, a pod that asks in KAI's annotations would start."""
        found = owners.pods_in(change.item) if not change.keeps_spec else []
        warnings = (outside.unserved_warning(pod, change.namespace) for pod in found)
        return {"warnings": list(dict.fromkeys(filter(None, warnings)))}

    async def _warn_of_shm(self, namespace: str, tree: Json) -> list[str]:
        """Warns if MPS would replace a container's /dev/shm. The plugin warns on the pod too."""
        pod = _as_pod(tree)
        if not any(
            containers.shm_warning(c, host_ipc=pod.spec.host_ipc) for c in pod.spec.all_containers()
        ):
            return []
        found = await lookups.requests_of(self.client, namespace, pod)
        uses = ((r.alias, r.request) for r in found if r.settings.strategy is Strategy.MPS)
        return containers.shm_warnings(pod, uses)

    async def validate(self, change: Change) -> Json:
        item = change.item
        if change.keeps_spec:
            return {}
        classes = {}
        with contextlib.suppress(KubeError):
            classes = await lookups.classes_of_claim(self.client, item)
        review.validate(item, self.policy, classes=classes)
        if item.get("kind") == budget.KIND:
            name = item["metadata"].get("name", "")
            return {"warnings": await lookups.budget_warnings(self.client, name, item)}
        warnings = suspending.check_size(item, self.policy, change.where)
        return {"warnings": warnings} if warnings else {}

    async def warn_of_children(self, change: Change) -> Json:
        """For a budget that is being deleted. Nothing may keep that from happening."""
        with contextlib.suppress(KubeError):
            name = change.item["metadata"]["name"]
            return {"warnings": await lookups.budget_warnings(self.client, name, None)}
        return {}

    async def check_queue(self, change: Change) -> Json:
        kueue.check(change.item, change.old, change.where)
        return {}

    async def check_join(self, change: Change) -> Json:
        """For a pod with a nodeName, which no gate can hold back."""
        pod = Pod.model_validate(change.item)
        if (cost := await lookups.cost_of_joining(self.client, pod, change.where)).memory:
            around = await lookups.budgets_around(self.client, change.namespace)
            budgets.check_limit(change.namespace, cost, around, change.where)
        return {}

    async def check_allocation(self, change: Change) -> Json:
        """For a claim that something other than the controller is allocating."""
        allocation = Allocation.model_validate(change.item["status"]["allocation"])
        # Other drivers' pods must not depend on our look-ups.
        with contextlib.suppress(KubeError):
            await earmarked.check(self.client, allocation, Clock().seconds())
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
