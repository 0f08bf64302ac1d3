"""What fits on a GPU. The controller books by these rules and the plugin checks by them."""

from collections.abc import Sequence

from dra_driver.api.booking import cgpu, exclusive, hard_limits, mig, mps, time_slicing, unowned
from dra_driver.api.booking.rules import Refusal, Rules, Target
from dra_driver.api.inventory import Gpu, Inventory, Mode
from dra_driver.api.settings import Settings
from dra_driver.api.share import Role, Share, Strategy

__all__ = ["RULES", "Refusal", "Target", "conflict", "load", "mode_of", "size"]

RULES: dict[Strategy, Rules] = {
    Strategy.EXCLUSIVE: exclusive,
    Strategy.MPS: mps,
    Strategy.TIME_SLICING: time_slicing,
    Strategy.CGPU: cgpu,
}
_HELD_WHOLE = Refusal("NoRoom", "held whole by another claim")


def mode_of(share: Share) -> Mode:
    """What the share makes of the whole GPU."""
    return "MIG" if share.mig or share.role is Role.MIG_PARENT else share.strategy.value


def size(base: Share, settings: Settings, target: Target, inventory: Inventory) -> Share | Refusal:
    """Fills in the limits of `base` for this device, or says why it can never hold them."""
    share = RULES[settings.strategy].size(base, settings, target, inventory)
    return share if isinstance(share, Refusal) else hard_limits.enforced(share, settings, target)


def conflict(gpu: Gpu, held: Sequence[Share], new: Share) -> Refusal | None:
    """Why `new` cannot join the shares that `gpu` holds, or None if it can."""
    if new.role is Role.ADMIN:
        return None
    held = [share for share in held if share.role is not Role.ADMIN]
    return _with_claims(gpu, held, new) or unowned.conflict(gpu, held, new)


def _with_claims(gpu: Gpu, held: Sequence[Share], new: Share) -> Refusal | None:
    if any(
        share.family != new.family or share.role is new.role
        for share in held
        if Role.MIG_PARENT in (share.role, new.role)
    ):
        return Refusal("NoRoom", "in use") if new.role is Role.MIG_PARENT else _HELD_WHOLE
    if new.role is Role.MIG_PARENT:
        return None
    held = [share for share in held if share.role is Role.USE]
    if held and (held[0].mig is None) != (new.mig is None):
        return _other_mode(held[0], mode_of(held[0]))
    if new.mig and (refusal := mig.conflict(gpu, held, new.mig)):
        return refusal
    return _sharing_conflict(Target(gpu, new.mig), [s for s in held if s.mig == new.mig], new)


def _other_mode(holder: Share, mode: str) -> Refusal:
    if holder.whole and mode != "MIG":
        return _HELD_WHOLE
    return Refusal("StrategyConflict", f"in use with {mode}")


def _sharing_conflict(target: Target, peers: Sequence[Share], new: Share) -> Refusal | None:
    for peer in peers:
        if new.mig and (peer.whole or new.whole):
            return Refusal("NoRoom", f"no free place for {new.mig.profile}")
        if peer.whole or new.whole or peer.strategy is not new.strategy:
            return _other_mode(peer, peer.strategy)
        if peer.namespace != new.namespace and "Namespace" in (peer.scope, new.scope):
            text = "shared by another namespace, and both claims need sharing.scope: Cluster"
            return Refusal("ScopeConflict", text)
    return RULES[new.strategy].conflict(target, peers, new)


def load(gpu: Gpu, held: Sequence[Share]) -> float:
    """How much of the GPU is booked, from 0 to 1."""
    held = [share for share in held if share.role is not Role.ADMIN]
    if any(share.role is Role.MIG_PARENT for share in held):
        return 1.0
    total = 0.0
    for placement in {share.mig for share in held}:
        shares = [share for share in held if share.mig == placement]
        rules = RULES[shares[0].strategy]
        used = 1.0 if shares[0].whole else min(1.0, rules.load(Target(gpu, placement), shares))
        total += used * (placement.size / mig.slice_count(gpu) if placement else 1)
    return min(1.0, total)
