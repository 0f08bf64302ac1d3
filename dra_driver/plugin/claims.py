"""From a ResourceClaim to what this node is to prepare. Nothing past here knows who allocated it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from dra_driver.checkpoint import Checkpoint, PreparedClaim
from dra_driver.errors import NodeError, TransientError
from gpu_core import names
from gpu_core.api import containers
from gpu_core.api.grant import Grant, UnreadableGrantError, has_grants, read_grants
from gpu_core.api.inventory import Inventory
from gpu_core.api.policy import Policy
from gpu_core.client.client import Client
from gpu_core.client.resources import CLAIMS
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.scheduler_mode.results import grants_from


def granted_here(
    claim: Claim, node_name: str, grants: tuple[Grant, ...] | None = None
) -> PreparedClaim:
    """Uses the controller's grants unless others are given."""
    try:
        grants = grants or read_grants(claim)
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
        pod_uids=tuple(c.uid for c in claim.status.reserved_for if c.is_pod),
    )


def _clients_per_container(claim: PreparedClaim, pods: Sequence[Pod]) -> dict[str, int]:
    """A pod's own claim may book more clients than it has containers, for their processes."""
    shares = {}
    for grant in claim.grants:
        users = sum(pod.clients_of(claim.key, grant.request) for pod in pods)
        shares[grant.request] = grant.share.clients // max(1, users)
    return {request: clients for request, clients in shares.items() if clients > 1}


def _without_seat_limit(grant: Grant) -> Grant:
    """kube-scheduler books a seat as a fraction, so a half and two quarters share a GPU."""
    return grant.model_copy(update={"share": dataclasses.replace(grant.share, max_clients=None)})


class ClaimReader:
    """It takes the controller's grants, or works them out from kube-scheduler's results."""

    def __init__(
        self,
        node_name: str,
        client: Client,
        pods_of: Callable[[str], list[Pod]],
        inventory: Callable[[], Inventory],
        policy: Policy,
        checkpoint: Checkpoint,
    ) -> None:
        self._node_name = node_name
        self._client = client
        self._pods_of = pods_of
        self._inventory = inventory
        self._policy = policy
        self._checkpoint = checkpoint

    async def read(self, claim: Claim) -> PreparedClaim:
        pods, grants = self._pods_of(claim.key), None
        if self._policy.allocator == "scheduler" and not has_grants(claim):
            try:
                grants = self._in_force(claim) or await self._from_scheduler(claim, pods)
            except InputError as error:
                raise NodeError(str(error)) from error
        prepared = granted_here(claim, self._node_name, grants)
        if claim.belongs_to_a_pod and pods:
            clients = _clients_per_container(prepared, pods)
            prepared = prepared.model_copy(update={"clients_per_container": clients})
        return prepared.used_by(pod.metadata.uid for pod in pods)

    def _in_force(self, claim: Claim) -> tuple[Grant, ...]:
        """Worked out again, they could differ after an upgrade, and running pods would be undone."""
        known = self._checkpoint.state.claims.get(claim.metadata.uid)
        devices = [result.device for result in claim.results_of(names.DRIVER)]
        is_same = known and known.ready and [grant.device for grant in known.grants] == devices
        return known.grants if known and is_same else ()

    def _grants(self, claim: Claim, pod: Pod) -> tuple[Grant, ...]:
        user_of = functools.partial(containers.user_of, pod, claim.key)
        grants = grants_from(claim, self._inventory(), self._policy, user_of)
        return tuple(map(_without_seat_limit, grants))

    async def _from_scheduler(self, claim: Claim, pods: Sequence[Pod]) -> tuple[Grant, ...]:
        """Also makes the checks on containers that the controller would have made."""
        if not pods:
            raise TransientError("no pod on this node is known to use it")
        reserved = {consumer.uid for consumer in claim.status.reserved_for}
        pod = next((pod for pod in pods if pod.metadata.uid in reserved), pods[0])
        grants = self._grants(claim, pod)
        uses = containers.uses_of(claim.key, grants)
        for key in set(pod.claim_keys().values()) - {claim.key}:
            if key and (other := await self._client.get(CLAIMS, key)):
                uses += containers.uses_of(key, self._grants(other, pod))
        containers.check_containers(pod, uses)
        return grants
