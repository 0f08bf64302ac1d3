"""Who holds a claim's devices, for a reader that has the claims and their pods."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpu_core import booking
from gpu_core.api import devices
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import GpuNode
from gpu_core.api.share import Share
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod


@dataclass(frozen=True)
class Holder:
    """One device of an allocated claim, with the pods that use it."""

    claim: str
    pods: tuple[str, ...]
    node: str
    device: str
    share: Share

    @property
    def gpu_name(self) -> str:
        return devices.gpu_name_of(self.device)

    @property
    def label(self) -> str:
        pods = ",".join(self.pods[:2]) + (f" +{len(self.pods) - 2}" if len(self.pods) > 2 else "")
        return f"{self.share.namespace}/{pods}" if pods else f"{self.claim} (no pod yet)"

    def to_json(self) -> dict[str, Any]:
        return {
            "claim": self.claim,
            "pods": self.pods,
            "node": self.node,
            "device": self.device,
            "share": booking.describe(self.share),
            "enforcement": booking.enforcement(self.share),
        }


def _is_cooperative(claim: Claim, grant: Grant, node: GpuNode) -> bool:
    """The hard limit that the share would have liked is not in force, by its node's word."""
    report = node.status.hard_limits
    lacking = report is None or claim.key in report.cooperative_claims
    return grant.share.hard_limit == "Preferred" and lacking


def needs_pods(claim: Claim, allocated: AllocatedClaim) -> bool:
    """Whether its pods can add anything: those that join a claim are booked on top of its grant."""
    may_be_joined = len(claim.status.reserved_for) > 1 or not claim.metadata.owner_references
    return claim.is_for_a_group or (may_be_joined and not allocated.grants[0].share.whole)


def holders_of(
    claim: Claim, allocated: AllocatedClaim, pods: Sequence[Pod], node: GpuNode | None
) -> list[Holder]:
    """A holder for each of the claim's devices. `pods` are those that name the claim."""
    users = [pod for pod in pods if not pod.gated and not pod.finished]
    if claim.is_for_a_group:
        names = tuple(pod.metadata.name for pod in users if pod.spec.node_name)
    else:
        names = tuple(consumer.name for consumer in claim.status.reserved_for)
    holders = []
    for grant in allocated.grants:
        share = grant.share.with_clients(sum(p.clients_of(claim.key, grant.request) for p in users))
        if node and _is_cooperative(claim, grant, node):
            share = dataclasses.replace(share, hard_limit=None)
        holders.append(Holder(claim.key, names, grant.node, grant.device, share))
    return holders
