"""Where a proof of suspending can be tried, and what came of one.

`kubectl gpu` needs these too, and may be installed without NVML's bindings.
"""

import contextlib
import dataclasses
import json
from dataclasses import dataclass

from gpu_core.api.inventory import Gpu, Inventory
from gpu_core.k8s.version import parse_version

MODULE = "dra_driver.selftest.suspending"
"""The program that makes the proof."""
NO_FIGURES = "NVML does not report the GPU's memory"
_FIRST_SERIES = 580


@dataclass(frozen=True)
class Outcome:
    """What came of one proof."""

    size_mib: int = 0
    error: str | None = None
    obstacle: str | None = None
    """Why it was not tried."""

    def to_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "Outcome":
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError):
            return cls(error=f"the client failed: {text.strip()[-200:] or 'it said nothing'}")


def obstacle_on(inventory: Inventory, gpu: Gpu) -> str | None:
    """Why there is no use in trying."""
    with contextlib.suppress(ValueError):  # a version that cannot be read is left to the proof
        if parse_version(inventory.driver_version or "")[0] < _FIRST_SERIES:
            return (
                f"it needs driver R{_FIRST_SERIES} or later, and this is {inventory.driver_version}"
            )
    if gpu.mig and gpu.mig.enabled:
        return "the GPU is in MIG mode, where the driver cannot suspend a process"
    if not gpu.memory_mib:
        return NO_FIGURES
    return None
