"""Which pods ask to be suspended in place of being evicted, and which of them can be."""

from collections.abc import Iterator

from controller.cache.activities import Activities
from controller.cache.ledger import Ledger
from controller.cache.watches import Watches
from controller.scheduler.quota.teams import Teams
from gpu_core import names
from gpu_core.api import suspension
from gpu_core.client.informer import Index
from gpu_core.k8s.objects import Claim, KubeObject
from gpu_core.k8s.pod import Pod

NOT_PROVED = "its node has not yet proved that it can suspend, which takes a GPU that is not in use"
_SIZE_KIND = "GpuClaimParameters"


def is_asking(item: KubeObject | None) -> bool:
    """For a pod or a size, by its own annotations."""
    return item is not None and bool(
        suspension.said_in(item.metadata.annotations)
        or names.OWNER_ASKS in item.metadata.annotations
    )


def _if_asking(item: KubeObject) -> list[str]:
    return [names.SUSPEND] if is_asking(item) else []


class Suspendables:
    """It goes by the watched objects at the moment that it is asked."""

    def __init__(
        self, watches: Watches, ledger: Ledger, activities: Activities, teams: Teams
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._activities = activities
        self._teams = teams
        self._asking_pods = Index(watches.pods, _if_asking)
        self._asking_classes = Index(watches.classes, _if_asking)
        self._asking_parameters = Index(watches.parameters[_SIZE_KIND], _if_asking)

    @property
    def _has_asking_sizes(self) -> bool:
        indexes = (self._asking_classes, self._asking_parameters)
        return any(index.count(names.SUSPEND) for index in indexes)

    @property
    def is_asked_for(self) -> bool:
        """Whether anything in the cluster asks for suspending."""
        by_budgets = any(team.suspend for team in self._teams.budgeted.values())
        return by_budgets or self._has_asking_sizes or self._asking_pods.count(names.SUSPEND) > 0

    def _sizes_of(self, claim: Claim) -> Iterator[KubeObject | None]:
        for config in claim.spec.devices.config:
            given = config.parameters_for(names.DRIVER) or {}
            if given.get("kind") == _SIZE_KIND and (name := given.get("name")):
                yield self._watches.parameters[_SIZE_KIND].get(f"{claim.metadata.namespace}/{name}")
        for option in claim.options().values():
            yield self._watches.classes.get(option.device_class_name)

    def asks(self, pod: Pod) -> bool:
        """Its own word counts first, then that of its size, and then its budget's."""
        if (own := suspension.said_in(pod.metadata.annotations)) is not None:
            return own
        by_budget = self._teams.of(pod.metadata.namespace).suspend
        if not by_budget and not self._has_asking_sizes:
            return False
        claims = filter(None, self._watches.claims_of(pod))
        by_sizes = (
            suspension.said_in(size.metadata.annotations)
            for claim in claims
            for size in self._sizes_of(claim)
            if size
        )
        return next((said for said in by_sizes if said is not None), bool(by_budget))

    def obstacle(self, pod: Pod) -> str | None:
        """Why a running pod cannot be suspended as things stand, in words for its owner."""
        watches, node = self._watches, pod.spec.node_name
        ours = list(filter(None, self._ledger.of_claims(watches.claims_of(pod))))
        grants = [grant for allocated in ours for grant in allocated.grants]
        if lasting := suspension.obstacle_in(grants):
            return lasting
        if watches.gang_of(pod):
            return "it is one of a gang, whose other pods would time out waiting for it"
        claim = watches.claims.get(ours[0].claim_key)
        if claim is None or claim.is_for_a_group or watches.pods_by_claim.count(claim.key) > 1:
            return f"it shares claim {ours[0].claim_key}; give each pod a claim of its own"
        gpu_node = watches.gpu_nodes.get(node)
        if gpu_node is None or not self._activities.is_reporting(node):
            return f"the GPU plugin of node {node} is not serving"
        offer = gpu_node.status.suspending
        if offer is None or grants[0].gpu_uuid not in offer.proved:
            problem = offer and offer.problem
            return f"its node does not offer it: {problem}" if problem else NOT_PROVED
        found = self._activities.of(pod)
        return found.suspend_problem if found else None
