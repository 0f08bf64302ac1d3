"""Pods that come to a claim which is allocated already."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from controller.scheduler.placement import explain
from controller.scheduler.placement.node_state import (
    Booked,
    GpuInfo,
    NodeState,
    Occupancy,
    positions,
)
from controller.scheduler.snapshot import Snapshot
from gpu_core import booking
from gpu_core.api import devices, mps_users
from gpu_core.api.allocated import AllocatedClaim
from gpu_core.api.grant import Grant
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.api.share import Role, Share
from gpu_core.booking import unowned
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaint


@dataclass(frozen=True)
class Join:
    """What a pod brings to one grant of an allocated claim."""

    claim_key: str
    grant: Grant
    clients: int
    user: str
    tolerated: frozenset[DeviceTaint]


def _no_fit(reason: Reason, text: str) -> NoFit:
    return NoFit(reason, (text,))


def _out_of_use(join: Join, info: GpuInfo) -> NoFit | None:
    """Why no further pod may come to the GPU.

    Each replacement of an evicted pod would keep the claim on its GPU for the next one, without
    end. Held back, they let the claim be freed and allocated elsewhere.
    """
    subject = f"the GPU of claim {join.claim_key}"
    if info.gpu.problem:
        return _no_fit(Reason.UNHEALTHY, f"{subject} is withdrawn, as {info.gpu.problem}")
    if info.settings.cordoned:
        return _no_fit(Reason.CORDONED, f"{subject} is cordoned")
    for found in info.settings.taints:
        taint = found.taint
        if taint.evicts and found.covers(join.grant.share.mig) and taint not in join.tolerated:
            return _no_fit(Reason.DEVICE_TAINT, f"{subject} is tainted with {taint.describe()}")
    return None


def _serves(share: Share, user: str) -> bool:
    # With the device to itself, a claim can hold up only its own pods by mixing images.
    by_images = mps_users.follows_image(share.user) and mps_users.follows_image(user)
    return share.user is None or mps_users.same(share.user, user) or (share.whole and by_images)


def _grown(
    join: Join, info: GpuInfo, occupancy: Occupancy, booked: int, clients: int
) -> Occupancy | NoFit:
    """The GPU with `clients` in place of the claim's `booked` ones, or why it cannot take them."""
    share = join.grant.share
    if join.clients and not _serves(share, join.user):
        return _no_fit(
            Reason.USER_MISMATCH,
            f"the MPS daemon of claim {join.claim_key} serves another runAsUser or image; "
            "use one runAsUser",
        )
    if not join.clients or clients <= share.clients or share.role is not Role.USE:
        return occupancy
    before = share.with_clients(booked)
    others = occupancy.minus(before) if before in occupancy.shares else occupancy
    # A claim that books no more memory than it did is not put off by memory that nobody owns.
    books_more = not share.whole and share.memory_mib is not None
    gpu = info.gpu if books_more else unowned.ignored_on(info.gpu)
    if refusal := booking.conflict(gpu, others.shares, dataclasses.replace(share, clients=clients)):
        text = f"claim {join.claim_key} cannot grow to {clients} clients"
        return _no_fit(refusal.reason, f"{text}: {explain.describe(refusal)}")
    return others.plus(share.with_clients(clients))


def _locate(join: Join, snapshot: Snapshot) -> tuple[NodeState, int] | None:
    """The grant's node, and its GPU's place among the node's GPUs."""
    node, gpu_name = snapshot.node(join.grant.node), devices.gpu_name_of(join.grant.device)
    position = positions(node.gpus).get(gpu_name) if node else None
    return (node, position) if node and position is not None else None


def shares_for(allocated: AllocatedClaim, users: Sequence[Pod]) -> list[Booked]:
    """What a claim books while these pods use it."""
    shares = []
    for gpu, grant in allocated.on_gpus():
        clients = sum(pod.clients_of(allocated.claim_key, grant.request) for pod in users)
        shares.append(Booked(gpu, grant.share.with_clients(clients)))
    return shares


def evictable_gpus(joins: Iterable[Join], snapshot: Snapshot) -> list[GpuInfo]:
    """Those of the joined GPUs that evictions could free as things stand."""
    located = filter(None, (_locate(join, snapshot) for join in joins))
    return [
        node.gpus[gpu]
        for node, gpu in dict.fromkeys(located)
        if all(booked.gpu != node.gpus[gpu].gpu.name for booked in node.unevictable)
    ]


def join_all(joins: Iterable[Join], trial: Snapshot) -> NoFit | None:
    """Books a pod's clients in a fork, or says why one of its claims cannot take them."""
    for join in joins:
        if (found := _locate(join, trial)) is None:
            text = f"the GPU of claim {join.claim_key} is not in its node's inventory"
            return _no_fit(Reason.NODE_NOT_READY, text)
        node, gpu = found
        info, occupancies = node.gpus[gpu], list(node.occupancies)
        booked = trial.neighbours.clients(join.claim_key, join.grant.request)
        clients = booked + join.clients
        outcome = _out_of_use(join, info) or _grown(join, info, occupancies[gpu], booked, clients)
        if isinstance(outcome, NoFit):
            return outcome
        occupancies[gpu] = outcome
        trial.put_node(node.after(tuple(occupancies), ()))
    return None


def overbooking(joins: Iterable[Join], snapshot: Snapshot) -> NoFit | None:
    """For a pod whose clients are booked already: why they should not have been."""
    for join in joins:
        if (found := _locate(join, snapshot)) and (node := snapshot.booked(join.grant.node)):
            gpu = found[1]
            booked = snapshot.neighbours.clients(join.claim_key, join.grant.request)
            outcome = _grown(join, node.gpus[gpu], node.occupancies[gpu], booked, booked)
            if isinstance(outcome, NoFit):
                return outcome
    return None
