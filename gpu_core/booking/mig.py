"""MIG: which instances can stand side by side. Sharing inside one follows the other modules."""

from collections.abc import Iterable, Sequence

from gpu_core.api.inventory import Gpu
from gpu_core.api.reasons import Reason
from gpu_core.api.share import MigPlacement, Share
from gpu_core.booking.rules import Refusal


def instances(shares: Iterable[Share]) -> set[MigPlacement]:
    return {share.mig for share in shares if share.mig}


def slice_count(gpu: Gpu) -> int:
    return max((profile.size for profile in gpu.mig.profiles), default=1) if gpu.mig else 1


def takes_media_engines(profile: str) -> bool:
    """A GPU has one JPEG and one optical-flow engine to give, whichever such profile asks."""
    return "+me" in profile


def conflict(gpu: Gpu, held: Sequence[Share], new: MigPlacement) -> Refusal | None:
    profile = gpu.mig.profile(new.profile) if gpu.mig else None
    if gpu.mig is None or profile is None:
        return Refusal(Reason.UNKNOWN_PROFILE, f"no MIG profile {new.profile}")
    others = (instances(held) | set(gpu.mig.instances)) - {new}
    with_engines = {other.profile for other in others if takes_media_engines(other.profile)}
    if takes_media_engines(new.profile) and with_engines - {new.profile}:
        return Refusal(Reason.NO_ROOM, "another instance has the media engines")
    full = sum(other.profile == new.profile for other in others) >= profile.max_instances
    if full or any(new.overlaps(other) for other in others):
        return Refusal(Reason.NO_ROOM, f"no free place for {new.profile}")
    return None
