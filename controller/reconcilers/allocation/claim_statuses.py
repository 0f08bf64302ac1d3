"""Mends a pod's list of generated claims.

kube-controller-manager (1.34 to 1.36, at least) writes only the entries that it finds missing,
which drops the others. Once a lagging cache has set that off, a pod with several templates
flips between partial lists for ever, and never starts. An entry that we write is ours, and stays.
"""

from collections.abc import Iterable

from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod

_ALIAS = "resource.kubernetes.io/pod-claim-name"


def completed(pod: Pod, owned: Iterable[Claim]) -> dict[str, str] | None:
    """The whole list, from alias to claim name, if the pod's lacks one of the claims that it owns."""
    listed = {s.name: s.resource_claim_name or "" for s in pod.status.resource_claim_statuses}
    missing = {alias for alias, key in pod.claim_keys().items() if key is None}
    if not listed or not missing:
        return None
    owned = [claim for claim in owned if claim.metadata.namespace == pod.metadata.namespace]
    found = {
        alias: claim.metadata.name
        for claim in sorted(owned, key=lambda claim: bool(claim.status.allocation))
        if (alias := claim.metadata.annotations.get(_ALIAS)) in missing and alias
    }
    return {alias: name for alias, name in (listed | found).items() if name} if found else None
