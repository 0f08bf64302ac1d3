"""What every container gets of the driver: libraries, programs, and the files that name them."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from dra_driver.gpu.driver_root import TRIPLET, DriverRoot, Library, Root
from dra_driver.plugin.cdi import specs
from dra_driver.plugin.cdi.specs import Json, mount
from dra_driver.sharing.setup import Host

# glibc searches one of these with no cache and no variable: Debian's family, and Red Hat's.
_LOADER_FOLDERS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")
# CUDA images have this on their LD_LIBRARY_PATH, and GKE's own plugin puts the driver there.
_CUDA_FOLDER = "/usr/local/nvidia/lib64"
# Names that programs open, whether or not the host has a link for them.
_MORE_NAMES = {
    "libcuda": ("libcuda.so.1", "libcuda.so"),
    "libnvidia-ml": ("libnvidia-ml.so",),
    "libnvcuvid": ("libnvcuvid.so",),
    "libnvidia-encode": ("libnvidia-encode.so",),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so",),
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
    "libnvidia-allocator": ("gbm/nvidia-drm_gbm.so",),
}
_PROGRAMS = (
    *("smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server"),
    *("imex", "imex-ctl"),
)
_SOCKETS = ("run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket")
# From a folder of configuration files to where a container's loaders look for it.
_CONFIGS = {
    "glvnd/egl_vendor.d": "/usr/share",
    "egl/egl_external_platform.d": "/usr/share",
    "vulkan/icd.d": "/etc",
    "vulkan/implicit_layer.d": "/etc",
    "OpenCL/vendors": "/etc",
}
_CONFIG_ROOTS = ("etc", "usr/local/share", "usr/share", "share", "")
_OPTIX_WEIGHTS = "nvidia/nvoptix.bin"
_FORWARD_COMPATIBILITY = "enable-cuda-compat"
_TOOLKIT_HOOK = "nvidia-cdi-hook"
_TOOLKIT_FOLDERS = (
    "usr/bin",
    "usr/local/bin",
    "usr/local/nvidia/toolkit",
    "home/kubernetes/bin/nvidia/toolkit",
)


@functools.lru_cache(maxsize=8)
def _mentions(program: Path, changed_ns: int, word: str) -> bool:
    """The program is read and not run, because it may need the host's libc."""
    return word.encode() in program.read_bytes()


def _find_toolkit(root: Root) -> Path | None:
    """NVIDIA's nvidia-cdi-hook, which a host has if the container toolkit is installed."""
    found = (root.resolve(f"{folder}/{_TOOLKIT_HOOK}") for folder in _TOOLKIT_FOLDERS)
    return next(filter(None, found), None)


def _has_forward_compatibility(toolkit: Path) -> bool:
    # The GPU Operator installs a wrapper, with the program beside it.
    real = toolkit.with_name(f"{toolkit.name}.real")
    program = real if real.exists() else toolkit
    return _mentions(program, program.stat().st_ctime_ns, _FORWARD_COMPATIBILITY)


def _in_folder(library: Library, name: str) -> str:
    """The VDPAU driver is looked for in a folder of its own."""
    return f"vdpau/{name}" if library.path.name.startswith("libvdpau") else name


def _other_names(library: Library) -> list[str]:
    more = _MORE_NAMES.get(library.path.name.partition(".so")[0], ())
    return sorted({_in_folder(library, name) for name in (*library.aliases, *more)})


def _libraries_with_toolkit(host: Host, toolkit: Path) -> Json:
    root = host.driver_root
    hook = functools.partial(specs.hook, "createContainer", host.root.host_path(toolkit))
    folder, mounts, links = _LOADER_FOLDERS[0], [], []
    for library in root.libraries():
        target = f"{folder}/{_in_folder(library, library.path.name)}"
        mounts.append(mount(root.host_path(library.path), target))
        for name in _other_names(library):
            beside = PurePosixPath(folder, name).parent == PurePosixPath(target).parent
            links += ["--link", f"{library.path.name if beside else target}::{folder}/{name}"]
    steps = [hook("create-symlinks", *links)]
    if _has_forward_compatibility(toolkit):
        version = f"--host-driver-version={root.version()}"
        steps.append(hook(_FORWARD_COMPATIBILITY, version))
    steps.append(hook("update-ldcache", "--folder", folder))
    return {"mounts": mounts, "hooks": steps, "env": []}


def _libraries_by_mounts(root: DriverRoot) -> Json:
    """With no hook to make links or a cache, each name that programs ask for is a mount."""
    mounts = []
    for library in root.libraries():
        names, folders = _other_names(library), list(_LOADER_FOLDERS)
        if not library.aliases:
            names.append(_in_folder(library, library.path.name))
        if library.path.name.startswith("libcuda.so"):
            folders.append(_CUDA_FOLDER)
        source = root.host_path(library.path)
        mounts += [mount(source, f"{folder}/{name}") for folder in folders for name in names]
    # Triton looks for libcuda in the loader's cache, which is still the image's.
    return {"mounts": mounts, "hooks": [], "env": [f"TRITON_LIBCUDA_PATH={_CUDA_FOLDER}"]}


def _files_in(root: DriverRoot, folder: str, pattern: str) -> Iterator[str]:
    found = root.resolve(folder)
    return (file.name for file in sorted(found.glob(pattern) if found else ()))


def _other_files(root: DriverRoot) -> dict[str, str]:
    """From each path in the container to a path under the driver root, where it may be missing."""
    files = {f"/usr/share/{_OPTIX_WEIGHTS}": f"usr/share/{_OPTIX_WEIGHTS}"}
    for folder, base in _CONFIGS.items():
        for source in (str(PurePosixPath(top, folder)) for top in _CONFIG_ROOTS):
            for name in _files_in(root, source, "*nvidia*"):
                files.setdefault(f"{base}/{folder}/{name}", f"{source}/{name}")
    firmware = f"lib/firmware/nvidia/{root.version()}"
    for name in _files_in(root, firmware, "*.bin"):
        files[f"/{firmware}/{name}"] = f"{firmware}/{name}"
    return files


def common_edits(host: Host, prestart_hooks: Iterable[str]) -> Json:
    """A runtime applies these once, and a device's edits as often as the device is named."""
    root, toolkit = host.driver_root, _find_toolkit(host.root)
    edits = _libraries_with_toolkit(host, toolkit) if toolkit else _libraries_by_mounts(root)
    edits["hooks"] += [specs.hook("prestart", path, "prestart") for path in prestart_hooks]
    for name in (f"nvidia-{suffix}" for suffix in _PROGRAMS):
        if found := root.program(name):
            edits["mounts"].append(mount(root.host_path(found), f"/usr/bin/{name}"))
    for target, source in _other_files(root).items():
        if found := root.resolve(source):
            edits["mounts"].append(mount(root.host_path(found), target))
    for socket in _SOCKETS:
        if found := root.resolve(socket):
            options = (*specs.READ_ONLY, "noexec")
            edits["mounts"].append(mount(root.host_path(found), f"/{socket}", options))
    return specs.without_empty_parts(edits)
