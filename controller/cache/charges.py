"""What each pod counts for in ResourceQuotas, going by the watched objects."""

import contextlib
from collections.abc import Iterator, Sequence

from controller.cache.ledger import Ledger
from controller.cache.pod_states import PodStates
from controller.cache.watches import Watches
from controller.scheduler.quota import resource_quotas
from controller.scheduler.quota.resource_quotas import Charge
from controller.scheduler.state import ClusterState
from gpu_core.api.inventory import Gpu
from gpu_core.api.share import Share
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import finish


class Charges:
    """Charges pods by what their claims have. A pod counts from when it has GPUs."""

    def __init__(
        self, watches: Watches, ledger: Ledger, pods: PodStates, state: ClusterState
    ) -> None:
        self._watches = watches
        self._ledger = ledger
        self._pods = pods
        self._state = state

    def of(self, pod: Pod) -> Charge | None:
        claims = list(filter(None, self._watches.claims_of(pod)))
        charge = resource_quotas.of_pod(pod, claims, self._watches.classes.items.values())
        if charge is None or not charge.metered:
            return charge
        if any(map(self._ledger.get, claims)):
            return charge.granted(self._shares_of(claims))
        return self._before_allocation(charge, claims)

    def counts(self, pod: Pod) -> bool:
        return any(self._ledger.of_claims(self._watches.claims_of(pod)))

    def _before_allocation(self, charge: Charge, claims: Sequence[Claim]) -> Charge:
        return charge

    def _shares_of(self, claims: Sequence[Claim]) -> Iterator[tuple[int, Gpu, Share]]:
        for position, allocated in enumerate(map(self._ledger.get, claims)):
            if allocated and (gpu_node := self._watches.gpu_nodes.get(allocated.node)):
                gpus = {gpu.name: gpu for gpu in gpu_node.status.gpus}
                known = ((name, grant) for name, grant in allocated.on_gpus() if name in gpus)
                yield from ((position, gpus[name], grant.share) for name, grant in known)


class DelegatedCharges(Charges):
    """With kube-scheduler allocating, a pod counts once it is let through, by the most it could get."""

    def counts(self, pod: Pod) -> bool:
        return self._pods.is_admitted(pod)

    def _before_allocation(self, charge: Charge, claims: Sequence[Claim]) -> Charge:
        if self._state.quota.resource_quotas.meter(charge):
            with contextlib.suppress(InputError):
                demand = resource_quotas.demand_for_scheduler(claims, self._watches.classes.items)
                return finish(charge.bound(demand, self._state.snapshot.models(), max))
        return charge
