"""The release of Kubernetes that a sandbox runs, and where its programs are."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from gpu_core.k8s.version import parse_version
from gpu_sandbox import go_modules, programs
from gpu_sandbox.errors import SandboxError

_OLDEST = (1, 34, 0)
_VERSION = re.compile(r"v?(1\.[0-9]{1,3}\.[0-9]{1,3}(?:-(?:alpha|beta|rc)\.[0-9]{1,3})?)")
_REQUIRED = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet")


@dataclass(frozen=True)
class Kubernetes:
    """One release's programs."""

    version: str
    folder: Path

    @property
    def minor(self) -> int:
        return parse_version(self.version)[1]

    def program(self, name: str) -> Path:
        """A program's path. A folder need not hold etcd or kubectl, as the packaged ones can serve."""
        own = self.folder / name
        return own if own.exists() else programs.packaged() / name


def _refuse_too_old(version: str) -> None:
    if parse_version(version) < _OLDEST:
        raise SandboxError(f"--kubernetes: the driver needs 1.34 or later, and this is {version}")


def _in_folder(folder: Path) -> Kubernetes:
    if missing := [name for name in _REQUIRED if not shutil.which(folder / name)]:
        raise SandboxError(
            f"--kubernetes: {folder} has no executable {', '.join(missing)}; "
            "give a folder such as server/bin of a release's server archive"
        )
    server = folder / "kube-apiserver"
    try:
        answer = programs.run([server, "--version"])
    except OSError as error:
        raise SandboxError(
            f"--kubernetes: {server} cannot run ({error.strerror}); is it built for this machine?"
        ) from error
    found = _VERSION.search(answer)
    if found is None:
        raise SandboxError(
            f"--kubernetes: {server} gives its version as {answer.strip()!r}; "
            "use a build that has its release's version stamped in"
        )
    _refuse_too_old(found[1])
    return Kubernetes(found[1], folder)


def find(choice: str) -> Kubernetes:
    """The release of a version or in a folder. A version is installed if it is not in the cache."""
    if found := _VERSION.fullmatch(choice):
        version = found[1]
        _refuse_too_old(version)
        if version == programs.PACKAGED_VERSION:
            return Kubernetes(version, programs.packaged())
        return Kubernetes(version, go_modules.install(version, [*_REQUIRED, "kubectl"]))
    folder = Path(choice).expanduser()
    if choice and folder.is_dir():
        return _in_folder(folder.absolute())
    raise SandboxError(
        f"--kubernetes: {choice!r} is neither a folder nor a whole version, "
        f"such as {programs.PACKAGED_VERSION} or 1.38.0-rc.0"
    )
