"""Hard limits: the GPU driver holds each container to its share's memory, whatever it runs."""

import dataclasses

from gpu_core.api.reasons import Reason
from gpu_core.api.settings import Settings
from gpu_core.api.share import Share, Strategy
from gpu_core.booking.rules import Refusal, Target

_NOT_HERE = Refusal(
    Reason.STRATEGY_UNAVAILABLE,
    "no hard memory limits, which enforcement: Hard and timeSlicingConfig.memory need (driver "
    "R615 or later, on cgroup v2); cGPU and MIG are hard too",
)
_NOTHING_TO_ENFORCE = Refusal(
    Reason.STRATEGY_UNAVAILABLE,
    "enforcement: Hard needs a memory limit; set timeSlicingConfig.memory or "
    "mpsConfig.defaultPinnedDeviceMemoryLimit",
)
_NOT_IN_MIG = Refusal(
    Reason.STRATEGY_UNAVAILABLE, "timeSlicingConfig.memory cannot be enforced inside a MIG instance"
)


def enforced(share: Share, settings: Settings, target: Target) -> Share | Refusal:
    """The share with the firmest limit that the device has, unless that is not firm enough."""
    if share.strategy not in (Strategy.MPS, Strategy.TIME_SLICING):
        return share
    insists, limited = settings.enforcement == "Hard", share.memory_mib is not None
    has_no_other_limit = limited and share.strategy is Strategy.TIME_SLICING
    if target.placement:
        if has_no_other_limit:
            return _NOT_IN_MIG
        # The instance's edge is hard, and nothing inside it is, so no other claim may come in.
        return dataclasses.replace(share, whole=True) if insists else share
    if insists and not limited:
        return _NOTHING_TO_ENFORCE
    if insists or has_no_other_limit:
        required = dataclasses.replace(share, hard_limit="Required")
        return required if target.gpu.hard_limits else _NOT_HERE
    has_neighbours = limited and not share.whole
    if has_neighbours and target.gpu.hard_limits and settings.enforcement == "BestEffort":
        return dataclasses.replace(share, hard_limit="Preferred")
    return share
