"""Pods that come to a claim which is allocated already."""

import dataclasses

from controller.cluster import Cluster
from controller.ledger import Holding
from controller.placement import explain
from controller.placement.explain import NoFit
from dra_driver.api import booking, containers
from dra_driver.api.pod import Pod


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
