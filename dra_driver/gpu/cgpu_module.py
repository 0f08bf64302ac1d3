"""The /proc tree of Alibaba's cGPU kernel module. Instances are the vendor's hook's to create."""

import contextlib
import os
from pathlib import Path

from gpu_core.api.inventory import GpuCgpu
from gpu_core.runtime.files import read_or_none

_INSTANCE_NAME_LENGTH = 12


class CgpuModule:
    """Reads the module's settings and instances, and sets its policy."""

    def __init__(self, proc_root: Path) -> None:
        self._tree = proc_root / "cgpu_km"

    def version(self) -> str | None:
        return read_or_none(self._tree / "version")

    def _number(self, *path: object) -> int | None:
        text = read_or_none(self._tree.joinpath(*map(str, path))) or ""
        return int(text) if text.isdigit() else None

    def settings(self, minor: int | None) -> GpuCgpu | None:
        policy, limit = self._number(minor, "policy"), self._number(minor, "max_inst")
        return GpuCgpu(policy=policy, max_instances=limit) if policy is not None and limit else None

    def is_idle(self, minor: int | None) -> bool:
        return not any(entry.is_dir() for entry in (self._tree / str(minor)).iterdir())

    def request_policy(self, minor: int | None, policy: int) -> None:
        """The module reports success even when it refuses, so callers read the policy back."""
        file = self._tree / str(minor) / "policy"
        with contextlib.suppress(OSError), os.fdopen(os.open(file, os.O_WRONLY), "wb") as stream:
            stream.write(str(policy).encode())

    def confines(
        self, minor: int | None, container_id: str, cap_mib: int, weight: int | None
    ) -> bool:
        name = container_id.rpartition("/")[2][:_INSTANCE_NAME_LENGTH]
        # The unit of memsize is undocumented. Bytes is the smallest, so this errs towards trust.
        size = self._number(minor, name, "memsize")
        return bool(size and size <= cap_mib * 2**20) and weight in (
            None,
            self._number(minor, name, "weight"),
        )
