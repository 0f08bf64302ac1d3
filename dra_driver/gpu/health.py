"""Whether running work survives a GPU's fault, and when the GPU may be offered again."""

from gpu_core.api.share import MigPlacement
from gpu_core.k8s.model import Record

HARMLESS_XIDS = (8, 13, 31, 43, 45, 68, 94, 109)
"""Faults of one application, or contained to it."""
QUIET_SECONDS = 600
_FATAL_XIDS = frozenset(
    {46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
)
"""For these, NVIDIA's catalogue prescribes a reset of the GPU or a restart of the machine."""
# NVML's recovery actions: a reset of the GPU or its bus, and a reboot of the node or the system.
_FATAL_ACTIONS = frozenset({1, 2, 6, 7})
_DRAIN_AND_RESET = 4


def is_fatal(xid: int | None, recovery_action: int | None = None) -> bool:
    """Whether running work cannot go on. A driver that asks to be drained first says that it can."""
    if recovery_action == _DRAIN_AND_RESET:
        return False
    return recovery_action in _FATAL_ACTIONS or xid in _FATAL_XIDS


class XidFault(Record):
    """An Xid that keeps a GPU, or one of its MIG instances, withdrawn."""

    xid: int
    at: float
    seen_down: bool = False
    """The GPU has since been lost, or has asked for recovery. Its return then means a repair."""
    instance: MigPlacement | None = None
    """Set if the driver blamed one MIG instance. Only that place is then withdrawn."""

    def after(self, *, lost: bool, recovery_action: int | None, now: float) -> "XidFault | None":
        """`recovery_action` is None where the driver cannot tell (before R570)."""
        if lost or recovery_action:
            return self.model_copy(update={"seen_down": True})
        if self.seen_down or (recovery_action == 0 and now - self.at > QUIET_SECONDS):
            return None
        return self


def fault_key(gpu_uuid: str, instance: MigPlacement | None) -> str:
    return f"{gpu_uuid}/{instance.start}" if instance else gpu_uuid


def gpu_of(key: str) -> str:
    return key.partition("/")[0]
