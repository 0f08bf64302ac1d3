"""Fetches the cluster's programs into the user's cache. Nothing is installed on the machine."""

import contextlib
import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import anyio

from gpu_sandbox.errors import SandboxError

PACKAGED_VERSION = "1.34.3"
_CONDA_PACKAGES = (
    *(f"kubernetes-{part} =={PACKAGED_VERSION}" for part in ("server", "node", "client")),
    "kubernetes-helm 4.*",
    "etcd",
    "runc",
)
# The first Debian release whose containerd knows CDI.
_CDI_SUITE = "trixie"


def progress(message: str) -> None:
    print(f"gpu-sandbox: {message}", file=sys.stderr, flush=True)


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-sandbox"


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps other processes off one entry of the cache."""
    cache_root().mkdir(parents=True, exist_ok=True)
    with (cache_root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_cached(name: str) -> bool:
    return (cache_root() / name / ".complete").exists()


def cached(name: str, what: str, fill: Callable[[Path], None]) -> Path:
    """Returns the cache folder `name`, filling it first if no earlier run completed it."""
    folder = cache_root() / name
    if is_cached(name):
        return folder
    with locked(name):
        if not is_cached(name):
            progress(f"fetching {what} (once, into {cache_root()})")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    stdin: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    done = subprocess.run(
        command,
        cwd=cwd,
        input=stdin or "",
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        words = " ".join(map(str, command))[-300:]
        raise SandboxError(f"`{words}` failed:\n{(done.stderr or done.stdout)[-3000:].strip()}")
    return done.stdout


def conda(name: str, what: str, packages: Sequence[str]) -> Path:
    """The bin folder of a conda-forge environment."""

    def fill(folder: Path) -> None:
        # In a child: rattler's threads must not live on in a process that later forks.
        run([sys.executable, "-m", __name__, folder / "env", *packages])

    return cached(name, what, fill) / "env" / "bin"


def packaged() -> Path:
    """The packaged programs. Helm and runc come from here, whichever Kubernetes a sandbox runs."""
    what = f"Kubernetes {PACKAGED_VERSION}, etcd, Helm and runc"
    return conda(f"kubernetes-{PACKAGED_VERSION}", what, _CONDA_PACKAGES)


def debian_mirror() -> str:
    if mirror := os.environ.get("GPU_SANDBOX_DEBIAN_MIRROR"):
        return mirror
    for source in [
        *sorted(Path("/etc/apt").glob("sources.list.d/*")),
        Path("/etc/apt/sources.list"),
    ]:
        with contextlib.suppress(OSError):
            if found := re.search(
                r"(?m)^[^#\n]*?(https?://\S+/debian)/?(\s|$)", source.read_text()
            ):
                return found[1]
    raise SandboxError("apt names no Debian mirror; set GPU_SANDBOX_DEBIAN_MIRROR to one")


def _unpack(folder: Path, suite: str, status: Path | None, *action: str) -> None:
    """Runs apt with lists of its own, and unpacks what it downloads into `folder`."""
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise SandboxError("fetching Debian's packages needs apt-get and dpkg")
    work = folder / ".apt"
    for partial in ("lists/partial", "archives/partial"):
        (work / partial).mkdir(parents=True)
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    source = f"deb [signed-by={keyring}] {debian_mirror()} {suite} main non-free\n"
    (work / "sources.list").write_text(source)
    (work / "status").write_bytes(status.read_bytes() if status else b"")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": work / "status",
        "Dir::Cache": work,
        "Acquire::Languages": "none",
        "Acquire::Retries": "3",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qy", *(f"-o{key}={value}" for key, value in settings.items())]
    run([*apt, "update", "--error-on=any"])
    run([*apt, *action], cwd=work)
    for archive in work.rglob("*.deb"):
        run(["dpkg", "-x", archive, folder])
    shutil.rmtree(work)


def debian(name: str, packages: Sequence[str], suite: str = _CDI_SUITE) -> Path:
    """A folder holding the files of these Debian packages, without their dependencies."""
    what = f"Debian's {', '.join(packages)}"
    return cached(name, what, lambda folder: _unpack(folder, suite, None, "download", *packages))


def debian_with_dependencies(name: str, packages: Sequence[str]) -> Path:
    """The same from this machine's own release, with whatever they need and it lacks."""
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME", "stable")
    action = ("install", "--download-only", "--no-install-recommends", *packages)
    status = Path("/var/lib/dpkg/status")
    what = f"Debian's {', '.join(packages)}"
    return cached(name, what, lambda folder: _unpack(folder, suite, status, *action))


def node_runtime() -> Path:
    return debian("node-runtime", ["containerd", "containernetworking-plugins", "busybox-static"])


async def _install(prefix: str, packages: list[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(
        records, prefix, cache_dir=Path(prefix).parent / "packages", show_progress=False
    )


if __name__ == "__main__":
    anyio.run(_install, sys.argv[1], sys.argv[2:])
    shutil.rmtree(Path(sys.argv[1]).parent / "packages", ignore_errors=True)
    os._exit(0)  # rattler's runtime can crash the interpreter's own shutdown
