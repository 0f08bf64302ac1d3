"""When a GPU that raised an Xid may be offered again."""

from dra_driver.api.model import Record
from dra_driver.api.share import MigPlacement

HARMLESS_XIDS = (8, 13, 31, 43, 45, 68, 94, 109)
"""Faults of one application, or contained to it."""
QUIET_SECONDS = 600


class XidFault(Record):
    xid: int
    at: float
    seen_down: bool = False
    """The GPU has since been lost, or has asked for recovery. Its return then means a repair."""
    instance: MigPlacement | None = None
    """Set if the driver blamed one MIG instance. Only that place is then withdrawn."""

    def after(self, *, lost: bool, needs_recovery: bool | None, now: float) -> "XidFault | None":
        """`needs_recovery` is None where the driver cannot tell (before R570)."""
        if lost or needs_recovery:
            return self.model_copy(update={"seen_down": True})
        if self.seen_down or (needs_recovery is False and now - self.at > QUIET_SECONDS):
            return None
        return self


def fault_key(gpu_uuid: str, instance: MigPlacement | None) -> str:
    return f"{gpu_uuid}/{instance.start}" if instance else gpu_uuid


def gpu_of(key: str) -> str:
    return key.partition("/")[0]
