"""What a pod counts for in ResourceQuotas, going by the watched objects."""

import contextlib
from collections.abc import Iterator, Sequence

from controller.cache.ledger import Ledger
from controller.cache.watches import Watches
from controller.scheduler.quota import charges
from controller.scheduler.quota.charges import Charge
from controller.scheduler.state import View
from gpu_core.api.inventory import Gpu
from gpu_core.api.policy import Policy
from gpu_core.api.share import Share
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.steps import finish


class PodCharges:
    def __init__(self, watches: Watches, ledger: Ledger, view: View, policy: Policy) -> None:
        self._watches = watches
        self._ledger = ledger
        self._view = view
        self._scheduler_allocates = policy.allocator == "scheduler"

    def of(self, pod: Pod) -> Charge | None:
        """By what it holds. Until kube-scheduler has allocated, by the most that it could get."""
        claims, classes = list(filter(None, self._watches.claims_of(pod))), self._watches.classes
        charge = charges.of_pod(pod, claims, classes.items.values())
        if charge is None or not charge.metered:
            return charge
        if any(map(self._ledger.get, claims)):
            return charges.granted(charge, self._shares_of(claims))
        if self._scheduler_allocates and self._view.quotas.meter(charge):
            with contextlib.suppress(InputError):
                demand = charges.demand_for_scheduler(claims, classes.items)
                return finish(charges.bound(charge, demand, self._view.snapshot.models(), max))
        return charge

    def _shares_of(self, claims: Sequence[Claim]) -> Iterator[tuple[int, Gpu, Share]]:
        for position, holding in enumerate(map(self._ledger.get, claims)):
            if holding and (gpu_node := self._watches.gpu_nodes.get(holding.node)):
                gpus = {gpu.name: gpu for gpu in gpu_node.status.gpus}
                known = ((name, grant) for name, grant in holding.on_gpus() if name in gpus)
                yield from ((position, gpus[name], grant.share) for name, grant in known)
