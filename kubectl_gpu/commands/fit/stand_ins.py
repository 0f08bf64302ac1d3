"""Makes objects of a tenant's overview, so that the engine reads it as it would the real cluster."""

from collections.abc import Mapping

from controller.engine import Watches
from gpu_core import names
from gpu_core.api import devices, hold
from gpu_core.api.grant import Grant, allocation_for
from gpu_core.api.overview import NodeOverview, Occupant, Overview
from gpu_core.k8s.objects import Claim, ClaimStatus, Metadata, Slice
from gpu_core.k8s.pod import Pod, PodSpec, PodStatus, Resources

_REQUEST = {"name": "gpu", "exactly": {"deviceClassName": names.GPU_CLASS}}


def fill(watches: Watches, overview: Overview) -> None:
    """Puts in the cluster's own objects."""
    for told in overview.nodes:
        name = told.node.key
        watches.nodes.put(told.node)
        watches.gpu_nodes.put(told.gpu_node)
        if told.has_slices:
            spec = {"driver": names.DRIVER, "nodeName": name}
            watches.slices.put(Slice.model_validate({"metadata": {"name": name}, "spec": spec}))
    for rule in overview.taint_rules:
        watches.taint_rules.put(rule)
    for budget in overview.budgets:
        watches.budgets.put(budget)


def _claim(meta: Metadata, told: NodeOverview, occupant: Occupant) -> Claim:
    gpus = {gpu.name: gpu for gpu in told.gpu_node.status.gpus}
    grants = [
        Grant.of(
            held.share,
            node=told.node.key,
            request="gpu",
            device=devices.device_name(gpus[held.gpu], held.share.mig),
            gpu_uuid=gpus[held.gpu].uuid,
            group="gpu",
        )
        for held in occupant.shares
        if held.gpu in gpus
    ]
    claim = Claim.model_validate({"metadata": meta, "spec": {"devices": {"requests": [_REQUEST]}}})
    status = ClaimStatus.model_validate({"allocation": allocation_for(claim, grants, "")})
    return claim.model_copy(update={"status": status})


def _pod(meta: Metadata, node: str, requests: Mapping[str, int]) -> Pod:
    amounts = {name: f"{n}m" if name == "cpu" else str(n) for name, n in requests.items()}
    spec = PodSpec(node_name=node, resources=Resources(requests=amounts))
    return Pod(metadata=meta, spec=spec, status=PodStatus(phase="Running"))


def add_occupants(watches: Watches, overview: Overview) -> None:
    """Puts in what other namespaces have and hold. Listing the tenant's own would take it out again."""
    for told in overview.nodes:
        for number, occupant in enumerate(told.occupants):
            name = f"{told.node.key}#{number}"
            meta = Metadata(name=name, namespace=occupant.namespace, uid=name)
            if occupant.shares:
                watches.claims.put(_claim(meta, told, occupant))
            if occupant.requests:
                watches.pods.put(_pod(meta, told.node.key, occupant.requests))
    for found in overview.holds:
        watches.pods.put(hold.stand_in(found.namespace, found.record.as_stored()))
