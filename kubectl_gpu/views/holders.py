"""Who holds a claim's devices, for a reader that has the claims and their pods."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from gpu_core import booking
from gpu_core.api import devices, suspension
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.grant import Grant
from gpu_core.api.inventory import GpuNode, PodActivity
from gpu_core.api.share import Role, Share
from gpu_core.api.suspension import Suspension
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views import suspensions


@dataclass(frozen=True)
class Holder:
    """One device of an allocated claim, with the pods that use it."""

    claim: str
    """Empty for another namespace's, in a tenant's view."""
    pods: tuple[str, ...]
    node: str
    device: str
    share: Share
    """Its role is SUSPENDED while its room is free for others."""
    suspension: Suspension | None = None
    """The one that is under way, at any step."""
    idle_since: Mapping[str, datetime] = field(default_factory=dict)
    """By the pod's name, as its node has published it."""
    may_be_suspended: bool = False
    """By its claim's grants. Its pod and its node have a say too."""

    @property
    def gpu_name(self) -> str:
        return devices.gpu_name_of(self.device)

    @property
    def label(self) -> str:
        pods = ",".join(self.pods[:2]) + (f" +{len(self.pods) - 2}" if len(self.pods) > 2 else "")
        return f"{self.share.namespace}/{pods}" if pods else f"{self.claim} (no pod yet)"

    def describe(self) -> str:
        """Its share, and what has become of it if its pod is suspended."""
        if self.suspension is None:
            return booking.describe(self.share)
        granted = booking.describe(dataclasses.replace(self.share, role=Role.USE))
        return f"{granted} ({suspensions.summary(self.suspension)})"

    def to_json(self) -> dict[str, Any]:
        return {
            "claim": self.claim,
            "pods": self.pods,
            "node": self.node,
            "device": self.device,
            "share": booking.describe(self.share),
            "enforcement": booking.enforcement(self.share),
            "suspension": suspensions.as_data(self.suspension),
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


def _activity_of(claim: Claim, node: GpuNode | None) -> dict[str, PodActivity]:
    """What the node says of the claim's pods, by their names."""
    by_uid = {entry.pod_uid: entry for entry in node.status.activity} if node else {}
    return {user.name: by_uid[user.uid] for user in claim.status.reserved_for if user.uid in by_uid}


def may_be_suspended(claim: Claim, allocated: AllocatedClaim, node: GpuNode | None) -> bool:
    """Only the pod tells for sure. Its node's word spares a large cluster the reading of all pods."""
    if suspension.obstacle_in(allocated.grants):
        return False
    return node is None or any(entry.serial for entry in _activity_of(claim, node).values())


def holders_of(
    claim: Claim, allocated: AllocatedClaim, pods: Sequence[Pod], node: GpuNode | None
) -> list[Holder]:
    """A holder for each of the claim's devices. `pods` are those that name the claim."""
    users = [pod for pod in pods if not pod.gated and not pod.finished]
    if claim.is_for_a_group:
        names = tuple(pod.metadata.name for pod in users if pod.spec.node_name)
    else:
        names = tuple(consumer.name for consumer in claim.status.reserved_for)
    under_way = suspension.current(users[0]) if len(users) == 1 else None
    activity = _activity_of(claim, node).items()
    idle_since = {name: entry.idle_since for name, entry in activity if entry.idle_since}
    holders, may_suspend = [], len(names) == 1 and not suspension.obstacle_in(allocated.grants)
    for grant in allocated.grants:
        share = grant.share.with_clients(sum(p.clients_of(claim.key, grant.request) for p in users))
        if node and _is_cooperative(claim, grant, node):
            share = dataclasses.replace(share, hard_limit=None)
        if under_way and suspension.is_suspended(users[0]):
            share = share.suspended()
        holders.append(
            Holder(
                claim.key,
                names,
                grant.node,
                grant.device,
                share,
                under_way,
                idle_since,
                may_suspend,
            )
        )
    return holders
