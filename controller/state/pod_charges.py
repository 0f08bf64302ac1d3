"""What a pod counts for in ResourceQuotas, going by the watched objects."""

import contextlib
from collections.abc import Iterator, Sequence

from controller.scheduling import charges
from controller.scheduling.charges import Charge
from controller.scheduling.view import View
from controller.state.ledger import Ledger
from controller.state.watches import Watches
from dra_driver.api.inventory import Gpu
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim
from dra_driver.api.pod import Pod
from dra_driver.api.policy import Policy
from dra_driver.api.share import Share
from dra_driver.steps import finish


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
