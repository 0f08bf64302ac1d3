"""From a ResourceClaim to what this node is to prepare for it."""

from dra_driver.api import names
from dra_driver.api.grant import UnreadableGrantError, read_grants
from dra_driver.api.objects import Claim
from dra_driver.checkpoint import PreparedClaim
from dra_driver.errors import NodeError


def granted_here(claim: Claim, node_name: str) -> PreparedClaim:
    try:
        grants = read_grants(claim)
    except UnreadableGrantError as error:
        raise NodeError(str(error)) from error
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
        pod_uids=tuple(consumer.uid for consumer in claim.status.reserved_for),
    )
