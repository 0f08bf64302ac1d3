"""The objects that the controller follows."""

from collections.abc import Mapping
from typing import Any

from controller.cache import storage
from controller.cache.other_slices import OTHER_SLICES
from gpu_core import names
from gpu_core.api import gangs, pod_trimming, time_limits
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.client.informer import Index, Informer, OptionalInformer
from gpu_core.client.resources import UNFINISHED_PODS
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod

NO_NODE = "*"
"""Under this are the slices that are not of one node."""


def template_keys(pod: Pod) -> list[str]:
    """The templates that a translated pod needs us to make."""
    if names.TRANSLATED not in pod.metadata.annotations:
        return []
    named = (entry.resource_claim_template_name for entry in pod.spec.resource_claims)
    return [f"{pod.metadata.namespace}/{name}" for name in named if name]


def mounted_keys(pod: Pod | None) -> list[str]:
    """The volume claims that a pod has on its node."""
    return pod.volume_claim_keys() if pod and pod.spec.node_name and not pod.finished else []


def _classes_awaited(claim: Claim) -> list[str]:
    options = () if claim.status.allocation else claim.options().values()
    return [option.device_class_name for option in options]


class Watches:
    """The stores and their indexes. Indexes subscribe first, so other handlers find them current."""

    def __init__(self, client: Client) -> None:
        self.pods = Informer(client, resources.PODS, fields=UNFINISHED_PODS, trim=pod_trimming.trim)
        self.claims = Informer(client, resources.CLAIMS)
        self.nodes = Informer(client, resources.NODES)
        self.gpu_nodes = Informer(client, resources.GPU_NODES)
        self.slices = Informer(client, resources.SLICES, fields=f"spec.driver={names.DRIVER}")
        self.other_slices = Informer(client, OTHER_SLICES, fields=f"spec.driver!={names.DRIVER}")
        self.classes = Informer(client, resources.CLASSES)
        self.taint_rules = OptionalInformer(client, resources.TAINT_RULES)
        self.parameters = {kind: Informer(client, r) for kind, r in resources.PARAMETERS.items()}
        self.templates = Informer(client, resources.TEMPLATES, labels=names.TRANSLATED)
        self.namespaces = Informer(client, resources.NAMESPACES)
        self.quotas = Informer(client, resources.QUOTAS)
        self.volume_claims = Informer(client, storage.VOLUME_CLAIMS)
        self.volumes = Informer(client, storage.VOLUMES)
        self.storage_classes = Informer(client, storage.STORAGE_CLASSES)
        self.budgets = Informer(client, resources.BUDGETS)
        self.standings = Informer(client, resources.STANDINGS)
        self.disruption_budgets = Informer(client, resources.DISRUPTION_BUDGETS)
        self.limited_jobs = Informer(client, resources.BARE_JOBS, labels=time_limits.KUEUE_LABEL)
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
        self.bound_pods_by_volume_claim = Index(self.pods, mounted_keys)
        self.unbound_pods_by_group = Index(
            self.pods, lambda pod: () if pod.spec.node_name else [gangs.pod_group_key(pod)]
        )
        self.unbound_volume_claims_by_class = Index(
            self.volume_claims, lambda claim: () if claim.spec.volume_name else [claim.class_name]
        )
        self.available_volumes_by_class = Index(
            self.volumes, lambda volume: [volume.class_name] if volume.is_available else ()
        )
        self.volumes_by_claim = Index(self.volumes, lambda volume: [volume.claim_key])
        self.other_slices_by_pool = Index(self.other_slices, lambda item: [item.spec.pool_key])
        self.other_slices_by_node = Index(
            self.other_slices, lambda item: [item.spec.node_name or NO_NODE]
        )
        self.unallocated_claims_by_class = Index(self.claims, _classes_awaited)
        self.claims_by_owner = Index(
            self.claims, lambda claim: [owner.uid for owner in claim.metadata.owner_references]
        )
        self.slices_by_node = Index(self.slices, lambda item: [item.spec.node_name])
        self.quotas_by_namespace = Index(self.quotas, lambda quota: [quota.metadata.namespace])

    def claims_of(self, pod: Pod) -> list[Claim | None]:
        """Each of the pod's claims once, with None for one that does not exist yet."""
        return [self.claims.get(key or "") for key in dict.fromkeys(pod.claim_keys().values())]

    def still_unallocated(self, claim: Claim) -> Claim | None:
        """The claim as it is now, unless it has been allocated, deleted or replaced."""
        current = self.claims.get(claim.key)
        if current is None or current.metadata.uid != claim.metadata.uid:
            return None
        return None if current.status.allocation or current.metadata.deletion_timestamp else current

    def labels_of(self, namespace: str) -> Mapping[str, str]:
        found = self.namespaces.get(namespace)
        return found.metadata.labels if found else {}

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
