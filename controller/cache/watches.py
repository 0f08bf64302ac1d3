"""The objects that the controller follows."""

from collections.abc import Callable, Iterable
from typing import Any, Generic

from gpu_core import names
from gpu_core.api import gangs, pod_trimming
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Informer, OptionalInformer, Store
from gpu_core.client.resources import T
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod

UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"


class Index(Generic[T]):
    """Finds a store's objects by something other than their key."""

    def __init__(self, store: Store[T], values: Callable[[T], Iterable[str | None]]) -> None:
        self._values = values
        self._found: dict[str, dict[str, T]] = {}
        store.subscribe(self._on_change)

    def _on_change(self, old: T | None, new: T | None) -> None:
        if old:
            for value in filter(None, set(self._values(old))):
                del self._found[value][old.key]
                if not self._found[value]:
                    del self._found[value]
        if new:
            for value in filter(None, self._values(new)):
                self._found.setdefault(value, {})[new.key] = new

    def __getitem__(self, value: str) -> list[T]:
        return list(self._found.get(value, {}).values())


def template_keys(pod: Pod) -> list[str]:
    """The templates that a translated pod needs us to make."""
    if names.TRANSLATED not in pod.metadata.annotations:
        return []
    namespace = pod.metadata.namespace
    return [f"{namespace}/{e.resource_claim_template_name}" for e in pod.spec.resource_claims]


class Watches:
    """The stores and their indexes. Indexes subscribe first, so other handlers find them current."""

    def __init__(self, client: Client) -> None:
        self.pods = Informer(
            client,
            resources.PODS,
            fields=UNFINISHED_PODS,
            trim=pod_trimming.trim,
        )
        self.claims = Informer(client, resources.CLAIMS)
        self.nodes = Informer(client, resources.NODES)
        self.gpu_nodes = Informer(client, resources.GPU_NODES)
        self.slices = Informer(client, resources.SLICES, fields=f"spec.driver={names.DRIVER}")
        self.classes = Informer(client, resources.CLASSES)
        self.taint_rules = OptionalInformer(client, resources.TAINT_RULES)
        self.parameters = {kind: Informer(client, r) for kind, r in resources.PARAMETERS.items()}
        self.templates = Informer(client, resources.TEMPLATES, labels=names.TRANSLATED)
        self.namespaces = Informer(client, resources.NAMESPACES)
        self.quotas = Informer(client, resources.QUOTAS)
        self.volume_claims = Informer(client, resources.VOLUME_CLAIMS)
        self.volumes = Informer(client, resources.VOLUMES)
        self.budgets = Informer(client, resources.BUDGETS)
        self.standings = Informer(client, resources.STANDINGS)
        self.disruption_budgets = Informer(client, resources.DISRUPTION_BUDGETS)
        self.pod_groups = OptionalInformer(client, resources.POD_GROUPS)

        self.pods_by_gang = Index(
            self.pods, lambda pod: () if pod.finished else [gangs.key_of(pod)]
        )
        self.disruption_budgets_by_namespace = Index(
            self.disruption_budgets, lambda budget: [budget.metadata.namespace]
        )
        self.pods_by_claim = Index(
            self.pods, lambda pod: () if pod.finished else pod.used_claim_keys()
        )
        self.pods_by_template = Index(self.pods, template_keys)
        self.unbound_pods_by_volume_claim = Index(
            self.pods, lambda pod: () if pod.spec.node_name else pod.volume_claim_keys()
        )
        self.claims_by_owner = Index(
            self.claims, lambda claim: [owner.uid for owner in claim.metadata.owner_references]
        )
        self.slices_by_node = Index(self.slices, lambda item: [item.spec.node_name])
        self.quotas_by_namespace = Index(self.quotas, lambda quota: [quota.metadata.namespace])

    def claims_of(self, pod: Pod) -> list[Claim | None]:
        """Each of the pod's claims once, with None for one that does not exist yet."""
        return [self.claims.get(key or "") for key in dict.fromkeys(pod.claim_keys().values())]

    def gang_of(self, pod: Pod) -> str | None:
        """The key of the pod's gang. A PodGroup need not be one."""
        if not pod.spec.resource_claims:
            return None
        if (size := pod.metadata.annotations.get(names.GANG_SIZE)) is not None:
            return None if size.strip() == "1" else gangs.key_of(pod)
        group = self.pod_groups.get(gangs.pod_group_key(pod) or "")
        return gangs.key_of(pod) if group and group.spec.scheduling_policy.gang else None

    def informers(self) -> list[Informer[Any]]:
        own = [value for value in vars(self).values() if isinstance(value, Informer)]
        return [*own, *self.parameters.values()]
