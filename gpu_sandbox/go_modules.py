"""Installs a release of Kubernetes, or another project's programs, from their Go modules."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_sandbox import programs
from gpu_sandbox.errors import SandboxError
from gpu_sandbox.programs import progress

_KUBERNETES = "k8s.io/kubernetes"
# Kubernetes' module requires this one, so a release gets the etcd that it is tested with.
_ETCD = "go.etcd.io/etcd/server/v3"
_VERSION_PACKAGES = ("k8s.io/component-base/version", "k8s.io/client-go/pkg/version")
_BUILD_FLAGS = ("-tags=selinux,notest,grpcnotrace", "-gcflags=all=-dwarf=false")
_PROGRESS_SECONDS = 30


def _go(module: Path, *arguments: str, cgo: bool = False) -> str:
    """Runs Go in `module`, and gives signs of life while it works."""
    started = time.monotonic()
    with subprocess.Popen(
        ["go", *arguments],
        cwd=module,
        env={**os.environ, "CGO_ENABLED": str(int(cgo)), "GOWORK": "off"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as go:
        try:
            while True:
                try:
                    output, errors = go.communicate(timeout=_PROGRESS_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    progress(f"  still at it, after {time.monotonic() - started:.0f} s")
        finally:
            go.kill()  # it is still running only if we were interrupted
    if go.returncode:
        raise SandboxError(f"`go {arguments[0]}` failed:\n{errors[-3000:].strip()}")
    return output


def _require(module: Path, version: str, packages: Sequence[str]) -> None:
    """Makes `module` one whose tools are these packages of that release."""
    _go(module, "mod", "init", "gpu-sandbox.invalid/kubernetes")
    go_mod = _go(module, "list", "-m", "-f", "{{.GoMod}}", f"{_KUBERNETES}@v{version}").strip()
    required = json.loads(_go(module, "mod", "edit", "-json", go_mod))["Require"]
    # Kubernetes asks for its own libraries at v0.0.0, and publishes them as v0.MINOR.PATCH.
    twin = f"v0.{version.partition('.')[2]}"
    libraries = [entry["Path"] for entry in required if entry["Version"] == "v0.0.0"]
    _go(module, "mod", "edit", *(f"-replace={path}={path}@{twin}" for path in libraries))
    etcd = next(entry["Version"] for entry in required if entry["Path"] == _ETCD)
    _go(module, "get", "-tool", *(f"{p}@v{version}" for p in packages), f"{_ETCD}@{etcd}")


def _stamps(version: str) -> str:
    """The linker flags that tell a program its version, or it would call itself v0.0.0."""
    major, minor, _ = version.split(".", 2)
    values = {"gitVersion": f"v{version}", "gitMajor": major, "gitMinor": minor}
    return " ".join(
        f"-X {package}.{name}={value}"
        for package in _VERSION_PACKAGES
        for name, value in values.items()
    )


def install_programs(
    name: str,
    version: str,
    packages: Sequence[str],
    *,
    manifests: Sequence[str] = (),
    pinned: Sequence[str] = (),
) -> Path:
    """Returns a folder that holds the programs of these packages. They may use cgo.

    `manifests` names folders in the first package's module. Their files are copied to the
    subfolder `manifests`, because Go's own caches may be cleaned away.
    `pinned` names libraries as MODULE@VERSION, for a project that relies on replacing them.
    """

    def fill(folder: Path) -> None:
        (module := folder / "module").mkdir()
        _go(module, "mod", "init", f"gpu-sandbox.invalid/{name}")
        for library in pinned:
            _go(module, "mod", "edit", f"-replace={library.partition('@')[0]}={library}")
        _go(module, "get", "-tool", *(f"{package}@v{version}" for package in packages), cgo=True)
        _go(module, "build", "-o", f"{folder}/", *packages, cgo=True)
        source = Path(_go(module, "list", "-f", "{{.Module.Dir}}", packages[0], cgo=True).strip())
        for each in manifests:
            (folder / "manifests").mkdir(exist_ok=True)
            for file in (source / each).glob("*.yaml"):
                shutil.copyfile(file, folder / "manifests" / file.name)

    return programs.cached(f"{name}-{version}", f"{name} {version}, to build it with Go", fill)


def install(version: str, names: Sequence[str]) -> Path:
    """Returns a folder that holds these programs of that release, and etcd."""
    packages = {name: f"{_KUBERNETES}/cmd/{name}" for name in names}
    other_way = (
        "pass --kubernetes FOLDER with that release's programs, such as server/bin of its archive"
    )

    def fill(folder: Path) -> None:
        (module := folder / "module").mkdir()
        progress("downloading its Go modules")
        _require(module, version, list(packages.values()))
        builds = {**packages, "etcd": _ETCD}
        for number, (name, package) in enumerate(builds.items(), start=1):
            progress(f"building {name} ({number} of {len(builds)})")
            link = f"-ldflags=-s -w {_stamps(version)}"
            _go(module, "build", *_BUILD_FLAGS, link, "-o", str(folder / name), package)

    name = f"kubernetes-go-{version}"
    if not programs.is_cached(name) and not shutil.which("go"):
        raise SandboxError(
            f"Kubernetes {version} is not packaged, and installing it from its Go modules "
            f"needs Go, which is not on the PATH. Install Go, or {other_way}."
        )
    try:
        return programs.cached(name, f"Kubernetes {version}, to build it with Go", fill)
    except SandboxError as error:
        raise SandboxError(
            f"Kubernetes {version} could not be installed: {error}\n"
            f"Check that there is such a release and that your Go is new enough for it, "
            f"or {other_way}."
        ) from error
