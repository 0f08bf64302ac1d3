"""Finds the GPU driver's files. Nothing is cached: a driver can be installed or swapped any time."""

import os
import platform
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from dra_driver.errors import NodeError, TransientError

TRIPLET = f"{platform.machine()}-linux-gnu"
NVML = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = (
    "",
    "usr/lib64",
    "lib64",
    f"usr/lib/{TRIPLET}",
    f"lib/{TRIPLET}",
    f"usr/lib/{TRIPLET}/nvidia/current",
    "usr/lib",
    "usr/local/lib",
    "usr/local/glibc/usr/lib",
    "usr/bin/lib64",
)
_PROGRAM_FOLDERS = ("", "opt/bin", "usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin")
_NVIDIAS = re.compile(r"lib(cuda|nv|.*_nvidia)")
_OWN_VERSION = re.compile(r"libnvidia-(nvvm70|egl-[a-z0-9]+)\.so\.")
_MAX_LINKS = 40


@dataclass(frozen=True)
class Library:
    """One of the driver's shared libraries."""

    path: Path
    aliases: tuple[str, ...]
    """The names of its links, such as libcuda.so.1, by which programs ask for it."""


@dataclass(frozen=True)
class Root:
    """A folder of the host (`on_host`), as this process sees it (`path`)."""

    path: Path
    on_host: Path

    def resolve(self, relative: str | Path) -> Path | None:
        """Follows links as if this were `/`, since absolute ones would lead out of the mount."""
        current, rest, links = self.path, list(Path(relative).parts), 0
        while rest and links < _MAX_LINKS:
            part = rest.pop(0)
            if part == "/":
                current = self.path
            elif part == "..":
                current = current if current == self.path else current.parent
            elif (current / part).is_symlink():
                target = (current / part).readlink()
                if target.is_relative_to(self.on_host):
                    target = "/" / target.relative_to(self.on_host)
                rest, links = [*target.parts, *rest], links + 1
            else:
                current /= part
        return current if not rest and current.exists() else None

    def host_path(self, path: Path) -> str:
        return str(self.on_host / path.relative_to(self.path))

    def program(self, name: str) -> Path | None:
        found = (self.resolve(Path(folder, name)) for folder in _PROGRAM_FOLDERS)
        return next((path for path in found if path and path.is_file()), None)


def _point(link: Path, target: Path) -> None:
    if not link.is_symlink() or link.readlink() != target:
        link.unlink(missing_ok=True)
        link.symlink_to(target)


class DriverRoot(Root):
    """The folder under which the GPU driver is installed."""

    def nvml(self) -> Path:
        for folder in _LIBRARY_FOLDERS:
            if found := self.resolve(Path(folder, NVML)):
                return found
        tried = ", ".join(str(self.on_host / folder) for folder in _LIBRARY_FOLDERS)
        raise TransientError(
            f"no GPU driver: {NVML} is in none of {tried}; install the driver or set driverRoot"
        )

    def version(self) -> str:
        return self.nvml().name.partition(".so.")[2]

    def _library_folders(self) -> list[Path]:
        folders = [self.nvml().parent, *filter(None, map(self.resolve, _LIBRARY_FOLDERS))]
        folders += [folder / "vdpau" for folder in folders]
        return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]

    def libraries(self) -> list[Library]:
        """Those that carry the driver's version, and its few that have versions of their own."""
        suffix = f".so.{self.version()}"
        paths: dict[str, Path] = {}
        aliases: defaultdict[str, set[str]] = defaultdict(set)
        for entry in (entry for folder in self._library_folders() for entry in os.scandir(folder)):
            if not _NVIDIAS.match(entry.name):
                continue
            path: Path | None = Path(entry.path)
            if entry.is_symlink():
                path = self.resolve(Path(entry.path).relative_to(self.path))
            if path and (path.name.endswith(suffix) or _OWN_VERSION.match(path.name)):
                paths.setdefault(path.name, path)
                aliases[path.name] |= {entry.name} - {path.name}
        return [Library(paths[name], tuple(sorted(aliases[name]))) for name in sorted(paths)]

    def environment(self, scratch: Path) -> dict[str, str]:
        """For running the driver's programs here. It needs no shell in the driver root.

        The library path holds links to NVIDIA's libraries only, because the folder that they are
        in may also hold another libc than ours.
        """
        links = scratch / "libraries"
        links.mkdir(parents=True, exist_ok=True)
        for library in self.libraries():
            for name in (library.path.name, *library.aliases):
                _point(links / name, library.path)
        # The control daemon finds its server through PATH, which must offer nothing else of theirs.
        programs = scratch / "programs"
        programs.mkdir(exist_ok=True)
        if server := self.program("nvidia-cuda-mps-server"):
            _point(programs / "nvidia-cuda-mps-server", server)
        path = f"{programs}:{os.environ.get('PATH', os.defpath)}"
        return {**os.environ, "LD_LIBRARY_PATH": str(links), "PATH": path}

    def cuda_environment(self, scratch: Path) -> dict[str, str]:
        """For calling CUDA here, with none of this process's own CUDA settings."""
        inherited = self.environment(scratch)
        own = {name: value for name, value in inherited.items() if not name.startswith("CUDA_")}
        # No daemon listens in this folder, which keeps CUDA from an MPS daemon that someone else runs.
        return own | {"CUDA_MPS_PIPE_DIRECTORY": str(scratch)}

    def require(self, name: str) -> Path:
        if found := self.program(name):
            return found
        tried = ", ".join(str(self.on_host / folder) for folder in _PROGRAM_FOLDERS)
        raise NodeError(f"{name} is in none of {tried}; install it with the GPU driver")
