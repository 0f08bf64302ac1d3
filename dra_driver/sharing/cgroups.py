"""The node's cgroup v2 tree. A cgroup is named as `/proc` names it, such as /kubepods/pod1."""

from pathlib import Path, PurePosixPath

from gpu_core.runtime.files import read_or_none


def _words(file: Path) -> list[str]:
    return (read_or_none(file) or "").split()


class Cgroups:
    """Reads the tree, enables controllers and moves processes."""

    def __init__(self, sys_root: Path) -> None:
        self._root = sys_root / "fs/cgroup"

    def folder(self, cgroup: str) -> Path:
        return self._root / cgroup.lstrip("/")

    def is_version_2(self) -> bool:
        return (self._root / "cgroup.controllers").exists()

    def gpu_controller(self) -> str:
        """The controller by which the GPU driver finds the cgroup to charge for a process."""
        # A kernel can have dmem while the driver is told not to use it.
        regions = _words(self._root / "dmem.capacity")
        return "dmem" if any(region.startswith("nvidia/") for region in regions) else "misc"

    def has(self, cgroup: str, controller: str) -> bool:
        return controller in _words(self.folder(cgroup) / "cgroup.controllers")

    def is_enabled_below(self, cgroup: str, controller: str) -> bool:
        return controller in _words(self.folder(cgroup) / "cgroup.subtree_control")

    def enable_down_to(self, cgroup: str, controller: str) -> None:
        """A cgroup has a controller only if each ancestor passes it on. Raises OSError."""
        for ancestor in map(str, reversed(PurePosixPath(cgroup).parents)):
            if not self.is_enabled_below(ancestor, controller):
                (self.folder(ancestor) / "cgroup.subtree_control").write_text(f"+{controller}")

    def add_process(self, cgroup: str, pid: int) -> None:
        (self.folder(cgroup) / "cgroup.procs").write_text(f"{pid}\n")

    def processes(self, cgroup: str) -> list[int]:
        return list(map(int, _words(self.folder(cgroup) / "cgroup.procs")))

    def starting_with(self, prefix: str) -> list[str]:
        """Of those directly below the root."""
        return [f"/{folder.name}" for folder in self.folder("/").glob(f"{prefix}*")]
