"""What fits on a GPU. The controller books by these rules and the plugin checks by them."""

import dataclasses
from collections.abc import Sequence

from gpu_core.api.inventory import Gpu, Inventory, Mode
from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Scope, Share, Strategy
from gpu_core.booking import cgpu, exclusive, hard_limits, mig, mps, time_slicing, unowned
from gpu_core.booking.rules import Refusal, Rules, Target, booked_memory_mib
from gpu_core.k8s.quantity import format_mib

__all__ = ["Refusal", "Target"]


def _rules_of(strategy: Strategy) -> Rules:
    """A strategy that is missing here, or lacks a part of Rules, fails the type check."""
    match strategy:
        case Strategy.EXCLUSIVE:
            return exclusive
        case Strategy.MPS:
            return mps
        case Strategy.TIME_SLICING:
            return time_slicing
        case Strategy.CGPU:
            return cgpu


RULES = {strategy: _rules_of(strategy) for strategy in Strategy}
_TAKEN_WHOLE = Refusal(Reason.NO_ROOM, "taken whole")
_KEPT_OUT_OF_MIG = Refusal(
    Reason.STRATEGY_CONFLICT, "kept out of MIG mode for a pod that is suspended on it"
)
_OTHER_SCOPE = Refusal(
    Reason.SCOPE_CONFLICT,
    "shared by another namespace, and both claims need sharing.scope: Cluster, or Team in one budget",
)
_UNCAPPED_PEER = Refusal(
    Reason.NEIGHBOUR_CONFLICT,
    "shared by a claim that books no threads, and this one asks for capped neighbours",
)
_KEPT_CAPPED = Refusal(
    Reason.NEIGHBOUR_CONFLICT,
    "shared by a claim that asks for capped neighbours, and this one books no threads",
)
_NO_FLOOR = Refusal(
    Reason.STRATEGY_UNAVAILABLE,
    "the share would book no threads, which capped neighbours need; give it a percentage",
)


def mode_of(share: Share) -> Mode:
    """What the share makes of the whole GPU."""
    return "MIG" if share.mig or share.role is Role.MIG_PARENT else share.strategy.value


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    """Fills in the limits of `base` for this device, or says why it can never hold them."""
    share = RULES[settings.strategy].size(base, settings, target, inventory)
    if isinstance(share, Refusal):
        return share
    if settings.neighbours and not share.whole:
        if share.compute_percent is None:
            return _NO_FLOOR
        share = dataclasses.replace(share, neighbours=settings.neighbours)
    return hard_limits.enforced(share, settings, target)


def conflict(gpu: Gpu, held: Sequence[Share], new: Share) -> Refusal | None:
    """Why `new` cannot join the shares that `gpu` holds, or None if it can."""
    if not new.role.books_room:
        return None
    if mode_of(new) == "MIG" and any(share.role is Role.SUSPENDED for share in held):
        return _KEPT_OUT_OF_MIG
    held = [share for share in held if share.role.books_room]
    return _with_claims(gpu, held, new) or unowned.conflict(gpu, held, new)


def _with_claims(gpu: Gpu, held: Sequence[Share], new: Share) -> Refusal | None:
    if any(
        share.family != new.family or share.role is new.role
        for share in held
        if Role.MIG_PARENT in (share.role, new.role)
    ):
        return Refusal(Reason.NO_ROOM, "in use") if new.role is Role.MIG_PARENT else _TAKEN_WHOLE
    if new.role is Role.MIG_PARENT:
        return None
    held = [share for share in held if share.role is Role.USE]
    # Each is looked at, since room that is held for a waiting pod may be of another mode.
    if other := next((share for share in held if (share.mig is None) != (new.mig is None)), None):
        return _other_mode(other, mode_of(other))
    if new.mig and (refusal := mig.conflict(gpu, held, new.mig)):
        return refusal
    return _sharing_conflict(Target(gpu, new.mig), [s for s in held if s.mig == new.mig], new)


def _other_mode(holder: Share, mode: str) -> Refusal:
    if holder.whole and mode != "MIG":
        return _TAKEN_WHOLE
    return Refusal(Reason.STRATEGY_CONFLICT, f"in use with {mode}")


def _scopes_agree(one: Share, other: Share) -> bool:
    """For shares of two namespaces. Team never mixes with Cluster, whose shares name no team."""
    if one.scope == other.scope == "Team":
        return one.team is not None and one.team == other.team
    return one.scope == other.scope == "Cluster"


def joint_scope(peers: Sequence[Share]) -> Scope | None:
    """The widest scope within which a new share can join all of these. None if there is none."""
    if all(_scopes_agree(peers[0], peer) for peer in peers):
        return peers[0].scope
    return "Namespace" if len({peer.namespace for peer in peers}) == 1 else None


def _sharing_conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    for peer in peers:
        if new.mig and (peer.whole or new.whole):
            return Refusal(Reason.NO_ROOM, f"no free place for {new.mig.profile}")
        if peer.whole or new.whole or peer.strategy is not new.strategy:
            return _other_mode(peer, peer.strategy)
        if peer.namespace != new.namespace and not _scopes_agree(peer, new):
            return _OTHER_SCOPE
        if new.neighbours and peer.compute_percent is None:
            return _UNCAPPED_PEER
        if peer.neighbours and new.compute_percent is None:
            return _KEPT_CAPPED
    return RULES[new.strategy].conflict(target, peers, new)


def load(gpu: Gpu, held: Sequence[Share]) -> float:
    """How much of the GPU is booked, from 0 to 1."""
    held = [share for share in held if share.role.books_room]
    if any(share.role is Role.MIG_PARENT for share in held):
        return 1.0
    total = 0.0
    for placement in {share.mig for share in held}:
        shares = [share for share in held if share.mig == placement]
        rules = RULES[shares[0].strategy]
        used = 1.0 if shares[0].whole else min(1.0, rules.load(Target(gpu, placement), shares))
        total += used * (placement.size / mig.slice_count(gpu) if placement else 1)
    return min(1.0, total)


def booked_mib(gpu: Gpu, held: Sequence[Share]) -> int:
    """How much of the GPU's memory is promised."""
    held = [share for share in held if share.role.books_room]
    if any(share.role is Role.MIG_PARENT or (share.whole and not share.mig) for share in held):
        return gpu.bookable_mib
    in_instances = sum(Target(gpu, placement).memory_mib for placement in mig.instances(held))
    return min(gpu.bookable_mib, in_instances) or booked_memory_mib(held)


def enforcement(share: Share) -> str:
    """What holds the share to its limits, in words for people."""
    has_limits = share.memory_mib is not None or share.compute_percent is not None
    own = RULES[share.strategy].ENFORCEMENT if has_limits else ""
    if share.hard_limit:
        return "hard memory limit per container"
    if share.mig and share.whole:
        return "hardware, and per process inside it" if own else "hardware"
    return own or "none"


def _describe_sharing(share: Share) -> list[str]:
    parts = [share.strategy.value]
    if share.compute_percent is not None:
        parts.append(f"{share.compute_percent}%")
    if share.memory_mib is not None:
        # Under cGPU the user wrote another amount than the one that is booked.
        gib = share.cgpu_memory_gib
        parts.append(f"{gib}Gi" if gib else format_mib(share.memory_mib))
    if share.max_clients is not None:
        parts.append(f"{share.clients} of {share.max_clients} seats")
    elif share.clients > 1:
        parts.append(f"x {share.clients} clients")
    if share.neighbours:
        parts.append("(capped neighbours)")
    return parts


def describe(share: Share) -> str:
    if share.role is Role.SUSPENDED:
        return f"{describe(dataclasses.replace(share, role=Role.USE))} (suspended)"
    if share.role is not Role.USE:
        return "admin access" if share.role is Role.ADMIN else "parent of MIG instances"
    parts = [] if share.strategy is Strategy.EXCLUSIVE else _describe_sharing(share)
    if share.mig:
        parts.insert(0, f"MIG {share.mig.profile}")
    elif share.whole:
        parts.insert(0, "whole GPU")
    return " ".join(parts)
