"""From a ResourceClaim to what this node is to prepare. Nothing past here knows who allocated it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError
from dra_driver.plugin.allocator import AllocatorMode
from gpu_core import names
from gpu_core.api.grant import Grant, UnreadableGrantError
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod


def _granted_here(claim: Claim, node_name: str, grants: tuple[Grant, ...]) -> PreparedClaim:
    results = [(r.request, r.pool, r.device) for r in claim.results_of(names.DRIVER)]
    if not results:
        raise NodeError("it holds no device of this driver")
    if sorted(results) != sorted((g.request, g.node, g.device) for g in grants):
        raise NodeError("it was not allocated by the GPU controller; recreate the pod")
    if elsewhere := {grant.node for grant in grants} - {node_name}:
        raise NodeError(
            f"it is granted on node {min(elsewhere)}, not {node_name}; recreate the pod"
        )
    return PreparedClaim(
        namespace=claim.metadata.namespace,
        name=claim.metadata.name,
        grants=grants,
        pod_uids=tuple(c.uid for c in claim.status.reserved_for if c.is_pod),
    )


def _clients_per_container(claim: PreparedClaim, pods: Sequence[Pod]) -> dict[str, int]:
    """A pod's own claim may book more clients than it has containers, for their processes."""
    shares = {}
    for grant in claim.grants:
        users = sum(pod.clients_of(claim.key, grant.request) for pod in pods)
        shares[grant.request] = grant.share.clients // max(1, users)
    return {request: clients for request, clients in shares.items() if clients > 1}


@dataclass(frozen=True)
class ClaimReader:
    """Reads a claim together with the pods that use it."""

    node_name: str
    pods_of: Callable[[str], list[Pod]]
    allocator: AllocatorMode

    async def read(self, claim: Claim) -> PreparedClaim:
        pods = self.pods_of(claim.key)
        try:
            grants = await self.allocator.grants(claim, pods)
        except (UnreadableGrantError, InputError) as error:
            raise NodeError(str(error)) from error
        prepared = _granted_here(claim, self.node_name, grants)
        if claim.belongs_to_a_pod and pods:
            clients = _clients_per_container(prepared, pods)
            prepared = prepared.model_copy(update={"clients_per_container": clients})
        return prepared.used_by(pod.metadata.uid for pod in pods)
