"""Keeps kube-scheduler from putting shares together that their scopes keep apart.

A node says of each shared GPU whose shares it holds, and each claim selects the GPUs that it may join.
"""

import json
from collections.abc import Collection

from gpu_core.api import cel_text
from gpu_core.api.share import Scope, Share
from gpu_core.k8s.objects import Claim

HOLDER, _SCOPE = "holder", "scope"
_SEVERAL = "*"


def attributes(shares: Collection[Share]) -> dict[str, str]:
    """Of a GPU that holds these shares."""
    namespaces = {share.namespace for share in shares}
    if not namespaces:
        return {}
    is_closed = any(share.scope == "Namespace" for share in shares)
    return {
        HOLDER: min(namespaces) if len(namespaces) == 1 else _SEVERAL,
        _SCOPE: "Namespace" if is_closed else "Cluster",
    }


def selector(namespace: str, scope: Scope) -> str:
    holder = f"{cel_text.ATTRIBUTES}.{HOLDER}"
    own = f"!has({holder}) || {holder} == {json.dumps(namespace)}"
    return own if scope == "Namespace" else f"{own} || {cel_text.attribute_is(_SCOPE, 'Cluster')}"


def closes_a_gpu(claim: Claim) -> bool:
    """Whether the claim is for a share that other namespaces may not join."""
    wanted = selector(claim.metadata.namespace, "Namespace")
    selectors = (s for exact in claim.options().values() for s in exact.selectors)
    return any(s.cel and s.cel.expression == wanted for s in selectors)
