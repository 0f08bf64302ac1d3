"""Builds the driver's image from its Dockerfile, with no registry and no container engine."""

import hashlib
import os
import shutil
import ssl
import tempfile
from pathlib import Path

from gpu_sandbox import programs, sources

NAME = "localhost/gpu-dra-driver:sandbox"
_BASE = "localhost/gpu-sandbox-base"
_SUITE = "bookworm"
_PACKAGES = ("gpu_core", "dra_driver", "controller")
_FILES = ("Dockerfile", "LICENSE", "requirements/image.txt")


def _context_files(tree: Path | None) -> dict[Path, Path]:
    """From each file's path in the build context to where it is now."""
    packages, root = tree or sources.PACKAGES, tree or sources.ROOT
    code = (file for package in _PACKAGES for file in (packages / package).rglob("*.py"))
    found = {file.relative_to(packages): file for file in code}
    return found | {Path(name): root / name for name in _FILES}


def _tool_environment() -> dict[str, str]:
    tools = programs.debian_with_dependencies("image-tools", ["buildah", "debootstrap"])
    libraries = [str(folder) for folder in tools.glob("**/lib/*-linux-gnu")]
    return {
        **os.environ,
        "PATH": f"{tools}/usr/bin:{tools}/usr/sbin:{os.environ.get('PATH', '')}:/usr/sbin:/sbin",
        "LD_LIBRARY_PATH": ":".join(libraries),
        "BUILDAH_ISOLATION": "chroot",
        **(
            {"DEBOOTSTRAP_DIR": str(own)}
            if (own := tools / "usr/share/debootstrap").exists()
            else {}
        ),
    }


def _buildah(store: Path, *arguments: str | Path) -> str:
    # In a mount namespace of its own, so that no mount is left behind even if it is killed.
    # buildah runs itself with an empty environment, so its libraries go into a private cache.
    script = """set -e; mount -t tmpfs run /run; mount -t tmpfs lib /var/lib
        ldconfig -X -i -C /run/ld.so.cache $(echo "$LD_LIBRARY_PATH" | tr : ' ')
        mount --bind /run/ld.so.cache /etc/ld.so.cache; exec "$@"
    """
    storage = [f"--root={store}/storage", "--runroot=/run/buildah", "--storage-driver=vfs"]
    command: list[str | Path] = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "-",
        "buildah",
        *storage,
        *arguments,
    ]
    return programs.run(command, environment=_tool_environment()).strip()


def _make_base(store: Path) -> None:
    root, include = store / "root", "--include=python3,python3-venv"
    (store / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    debootstrap = [
        "debootstrap",
        "--variant=minbase",
        include,
        _SUITE,
        str(root),
        programs.debian_mirror(),
    ]
    programs.run(["unshare", "--mount", *debootstrap], environment=_tool_environment())
    for clutter in (
        "var/cache/apt",
        "var/lib/apt/lists",
        "usr/share/doc",
        "usr/share/locale",
        "usr/share/man",
    ):
        shutil.rmtree(root / clutter, ignore_errors=True)
    (store / "Dockerfile").write_text(
        "FROM scratch\nCOPY root /\nENV PATH=/usr/local/bin:/usr/bin:/bin\n"
    )
    _buildah(
        store,
        "build",
        f"--signature-policy={store}/policy.json",
        "--network=host",
        "-t",
        _BASE,
        "-f",
        store / "Dockerfile",
        store,
    )
    shutil.rmtree(root)


def _pip_settings() -> list[str]:
    """Lets the build reach whatever package index this machine reaches."""
    trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    options = (
        [f"--volume={trusted}:/run/ca.crt:ro", "--build-arg=PIP_CERT=/run/ca.crt"]
        if trusted
        else []
    )
    index = os.environ.get("PIP_INDEX_URL")
    return [*options, f"--build-arg=PIP_INDEX_URL={index}"] if index else options


def build(tree: Path | None = None) -> Path:
    """Returns the image of `tree`, or of our own sources, as an archive cached by their content."""
    files, digest = _context_files(tree), hashlib.sha256()
    for path, file in sorted(files.items()):
        digest.update(bytes(path) + file.read_bytes())
    store = programs.cached(
        f"image-store-{_SUITE}", "a Debian base image (about a minute)", _make_base
    )
    policy, name = (
        f"--signature-policy={store}/policy.json",
        f"driver-image-{digest.hexdigest()[:16]}",
    )

    def fill(folder: Path) -> None:
        # Every image has the same name in the store, so only one is built at a time.
        with programs.locked("image-build"), tempfile.TemporaryDirectory() as context:
            for relative, file in files.items():
                (context / relative).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, context / relative)
            options = [
                policy,
                "--layers",
                "--network=host",
                f"--build-arg=BASE={_BASE}",
                *_pip_settings(),
            ]
            _buildah(store, "build", *options, "-t", NAME, context)
            _buildah(store, "push", policy, NAME, f"docker-archive:{folder}/image.tar:{NAME}")
            # Each build leaves gigabytes of layers. The newest stay, as they spare the next its pip.
            for stage in _buildah(store, "images", "--quiet", "--filter=dangling=true").split()[2:]:
                _buildah(store, "rmi", "--force", stage)  # a killed build leaves its container
        for old in sorted(programs.cache_root().glob("driver-image-*/"), key=os.path.getmtime)[:-3]:
            shutil.rmtree(old)

    folder = programs.cached(name, "the driver's dependencies, to build its image", fill)
    folder.touch()  # the images that are kept are those last used, such as an earlier release's
    return folder / "image.tar"
