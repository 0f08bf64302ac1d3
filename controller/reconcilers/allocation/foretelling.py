"""Works out from a template what a pod will ask for, before its owner has made it."""

import copy
from typing import Any

from controller.admission import lookups, serving, translation
from controller.admission.mirror import Mirror
from controller.cache import Cache
from controller.scheduler.workload import NodeHistory, Workload
from gpu_core import names
from gpu_core.api.policy import Policy
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.client.client import Client
from gpu_core.k8s.model import parse
from gpu_core.k8s.objects import Claim, Metadata, Owner
from gpu_core.k8s.pod import Pod, PodClaim

Json = dict[str, Any]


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


class Foreteller:
    """Takes a template through our own admission. What other webhooks will add is not known."""

    def __init__(self, client: Client, cache: Cache, policy: Policy) -> None:
        self._client = client
        self._unwatched = Mirror(client)
        self._cache = cache
        self._policy = policy

    async def _admitted(self, tree: Json, namespace: str, where: str) -> Json:
        """The pod as our webhook will rewrite it."""
        context = await lookups.context_for(self._unwatched, self._policy, namespace, tree)
        labels = self._cache.watches.labels_of(namespace)
        is_translated = labels.get(names.TRANSLATE_LABEL) == "true"
        tree, _ = serving.served(tree, context, where, translating=is_translated)
        return tree

    async def workload_of(self, template: Json, name: str, first: Workload) -> Workload | None:
        """What the template's pods will ask for. None if that is no GPU.

        `first` is a pod of the same gang. Raises InputError if they would be refused.
        """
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
