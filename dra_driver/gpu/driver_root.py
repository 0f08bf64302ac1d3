"""Finds the GPU driver's files. Nothing is cached: a driver can be installed or swapped any time."""

import asyncio
import contextlib
import os
import platform
import re
from collections.abc import Mapping, Sequence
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
)
_PROGRAM_FOLDERS = ("", "opt/bin", "usr/bin", "bin", "usr/sbin", "sbin", "usr/local/bin")
_MAX_LINKS = 40


@dataclass(frozen=True)
class Library:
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


class DriverRoot(Root):
    def nvml(self) -> Path:
        for folder in _LIBRARY_FOLDERS:
            if found := self.resolve(Path(folder, NVML)):
                return found
        tried = ", ".join(str(self.on_host / folder) for folder in _LIBRARY_FOLDERS)
        raise TransientError(
            f"no GPU driver: {NVML} is in none of {tried}; install the driver or set driverRoot"
        )

    def libraries(self) -> list[Library]:
        """Everything beside NVML that carries the driver's version."""
        nvml = self.nvml()
        version = nvml.name.partition(".so.")[2]
        aliases: dict[str, list[str]] = {}
        for entry in os.scandir(nvml.parent):
            if not re.match(r"lib(cuda|nv|.*_nvidia)", entry.name):
                continue
            path = (
                self.resolve(Path(entry.path).relative_to(self.path))
                if entry.is_symlink()
                else Path(entry.path)
            )
            if (
                path
                and path.parent == nvml.parent
                and (
                    path.name.endswith(f".so.{version}")
                    or path.name.startswith("libnvidia-nvvm70.so")
                )
            ):
                aliases.setdefault(path.name, []).extend([entry.name] * entry.is_symlink())
        return [
            Library(nvml.parent / name, tuple(sorted(a))) for name, a in sorted(aliases.items())
        ]

    def environment(self, scratch: Path) -> dict[str, str]:
        """For running the driver's programs here. It needs no shell in the driver root.

        The library path holds links to NVIDIA's libraries only, because the folder that they are
        in may also hold another libc than ours.
        """
        links = scratch / "libraries"
        links.mkdir(parents=True, exist_ok=True)
        for library in self.libraries():
            for name in (library.path.name, *library.aliases):
                link = links / name
                if not link.is_symlink() or link.readlink() != library.path:
                    link.unlink(missing_ok=True)
                    link.symlink_to(library.path)
        # The control daemon finds its server through PATH, which must offer nothing else of theirs.
        programs = scratch / "programs"
        programs.mkdir(exist_ok=True)
        server, link = self.program("nvidia-cuda-mps-server"), programs / "nvidia-cuda-mps-server"
        if server and (not link.is_symlink() or link.readlink() != server):
            link.unlink(missing_ok=True)
            link.symlink_to(server)
        path = f"{programs}:{os.environ.get('PATH', os.defpath)}"
        return {**os.environ, "LD_LIBRARY_PATH": str(links), "PATH": path}

    def require(self, name: str) -> Path:
        if found := self.program(name):
            return found
        tried = ", ".join(str(self.on_host / folder) for folder in _PROGRAM_FOLDERS)
        raise NodeError(f"{name} is in none of {tried}; install it with the GPU driver")


async def run_program(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    stdin: str = "",
    seconds: float = 10,
) -> str:
    name = Path(command[0]).name
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        raise TransientError(f"{name} cannot be run: {error.strerror}") from error
    try:
        async with asyncio.timeout(seconds):
            out, errors = await process.communicate(stdin.encode())
    except TimeoutError as error:
        raise TransientError(f"{name} did not answer within {seconds:g} s") from error
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        raise TransientError(
            f"{name} failed: {(errors or out).decode(errors='replace').strip()[:300]}"
        )
    return out.decode(errors="replace")
