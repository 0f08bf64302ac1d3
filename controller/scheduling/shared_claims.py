"""Pods that come to a claim which is allocated already."""

import dataclasses

from controller.placement import explain
from controller.placement.explain import NoFit
from controller.state.cluster import Cluster
from controller.state.ledger import Holding
from dra_driver.api import booking, containers, mps_users, names
from dra_driver.api.booking import unowned
from dra_driver.api.objects import Claim
from dra_driver.api.pod import Pod
from dra_driver.api.share import Share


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


def _serves(share: Share, user: str) -> bool:
    # With the device to itself, a claim can hold up only its own pods by mixing images.
    by_images = mps_users.follows_image(share.user) and mps_users.follows_image(user)
    return share.user is None or mps_users.same(share.user, user) or (share.whole and by_images)


def no_room(pod: Pod, holding: Holding, cluster: Cluster) -> NoFit | None:
    """Why the claim cannot take this pod's containers on top of those that it has."""
    key, node = holding.claim_key, cluster.placer().nodes.get(holding.node)
    for gpu_name, grant in holding.on_gpus():
        own, share = pod.clients_of(key, grant.request), grant.share
        if own and not _serves(share, containers.user_of(pod, key, grant.request)):
            text = f"the MPS daemon of claim {key} serves another runAsUser or image; use one runAsUser"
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
        gpu = node.cards[index].gpu
        if share.whole or share.memory_mib is None:
            gpu = unowned.ignored_on(gpu)  # the claim books no more memory than it did
        if refusal := booking.conflict(gpu, others, grown):
            text = f"claim {key} cannot grow to {clients} clients: {explain.describe(refusal)}"
            return NoFit(refusal.reason, (text,))
    return None
