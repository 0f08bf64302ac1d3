"""Pods that come to a claim which is allocated already."""

import dataclasses

from controller.cluster import Cluster
from controller.ledger import Holding
from controller.placement import explain
from controller.placement.explain import NoFit
from dra_driver.api import booking, containers, names
from dra_driver.api.objects import Claim
from dra_driver.api.pod import Pod


def evicting_taint(claim: Claim, holding: Holding, cluster: Cluster) -> NoFit | None:
    """A taint for which Kubernetes would evict any pod that joined the claim.

    Each replacement would keep the claim on its device for the next one, without end. Held back,
    they let the claim be freed and allocated elsewhere.
    """
    node = cluster.placer().nodes.get(holding.node)
    taints = {card.gpu.name: card.site.taints for card in node.cards} if node else {}
    tolerations = {r.request: r.tolerations for r in claim.results_of(names.DRIVER)}
    for gpu_name, grant in holding.on_gpus():
        for found in taints.get(gpu_name, ()):
            if (
                found.taint.evicts
                and found.covers(grant.share.mig)
                and found.taint not in cluster.tolerated(tolerations.get(grant.request, ()))
            ):
                text = f"the GPU of claim {claim.key} is tainted with {found.taint.describe()}"
                return NoFit("DeviceTaint", (text,))
    return None


def no_room(pod: Pod, holding: Holding, cluster: Cluster) -> NoFit | None:
    """Why the claim cannot take this pod's containers on top of those that it has."""
    key, node = holding.claim_key, cluster.placer().nodes.get(holding.node)
    for gpu_name, grant in holding.on_gpus():
        own, share = pod.clients_of(key, grant.request), grant.share
        if own and share.user not in (None, containers.user_of(pod, key, grant.request)):
            text = f"the MPS daemon of claim {key} serves another runAsUser or image; use the same"
            return NoFit("UserMismatch", (text,))
        clients = own + cluster.live_clients(key, grant, besides=pod)
        index = (
            next((i for i, c in enumerate(node.cards) if c.gpu.name == gpu_name), None)
            if node
            else None
        )
        if not own or clients <= share.clients:
            continue
        if node is None or index is None:
            return NoFit(
                "NodeNotReady", (f"the GPU of claim {key} is not in its node's inventory",)
            )
        others = list(node.usages[index].held)
        if (booked := cluster.booked_share(key, grant)) in others:
            others.remove(booked)
        grown = dataclasses.replace(share, clients=clients)
        if refusal := booking.conflict(node.cards[index].gpu, others, grown):
            text = f"claim {key} cannot grow to {clients} clients: {explain.describe(refusal)}"
            return NoFit(refusal.reason, (text,))
    return None
